"""libcst's names, loaded on first use. Importing it is slow, and many files have nothing to convert."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from libcst import *  # noqa: F403
    from libcst import metadata as metadata
else:

    def __getattr__(name: str) -> Any:
        if name.startswith("__"):  # The import system asks for `__path__`.
            raise AttributeError(name)
        value = globals()[name] = getattr(import_module("libcst"), name)
        return value
