"""Putting rewritten code into a method, for as long as some fused object holds the patch.

The function object stays, and only its code is swapped. So classes, decorators and bound methods that
offloading has put aside are all as before, and whoever replaces the method replaces the rewritten code too.
"""

import inspect
import weakref
from collections.abc import Collection
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from globalmode_kernels.fusion import calls, rewrite
from globalmode_kernels.fusion.source import Definition, Site, definition_of


class Method(NamedTuple):
    """`owner` is the position of the parameter that is the fused module: 1 for an attention processor."""

    cls: type
    name: str
    owner: int = 0

    @property
    def function(self) -> Any:
        """The Python function within any decorators, or None."""
        found = vars(self.cls).get(self.name)
        found = inspect.unwrap(found) if isinstance(found, FunctionType) else None
        return found if isinstance(found, FunctionType) else None

    @property
    def definition(self) -> Definition | None:
        if (function := self.function) is None:
            return None
        patch = _PATCHES.get(function)
        return patch.definition if patch and patch.is_in_place else definition_of(function.__code__)


class Patch:
    """Copies of a fused module share its patches, and loading a pickled one makes them again."""

    def __init__(self, method: Method, function: FunctionType, definition: Definition) -> None:
        self.method, self.function, self.definition = method, function, definition
        self.sites: frozenset[Site] = frozenset()
        self._installed = [function.__code__]
        weakref.finalize(self, _restore, function, function.__code__, self._installed)

    @property
    def is_in_place(self) -> bool:
        return self.function.__code__ is self._installed[0]

    def extend(self, sites: Collection[Site]) -> None:
        if not self.sites.issuperset(sites):
            self.sites = self.sites.union(sites)
            calls.reach_from(self.function)
            # SD3's tokens lie transposed from its first layer on, and diffusers does not depend on that.
            keeps_strides = not str(self.function.__module__).startswith("diffusers.")
            self._installed[0] = rewrite.rewritten(
                self.definition, self.method.owner, self.sites, keeps_strides
            )
            self.function.__code__ = self._installed[0]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Patch":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return patched, (self.method, self.sites, self.definition.fingerprint())


_PATCHES: weakref.WeakValueDictionary[FunctionType, Patch] = weakref.WeakValueDictionary()


def patched(method: Method, sites: Collection[Site], fingerprint: str | None = None) -> Patch | None:
    """The method's patch, now with these sites too. None if its source is no longer what was pickled."""
    function, definition = method.function, method.definition
    if function is None or definition is None or fingerprint not in (None, definition.fingerprint()):
        return None
    patch = _PATCHES.get(function)
    if patch is None or not patch.is_in_place:
        patch = _PATCHES[function] = Patch(method, function, definition)
    patch.extend(sites)
    return patch


def _restore(function: FunctionType, stock: CodeType, installed: list[CodeType]) -> None:
    if function.__code__ is installed[0]:
        function.__code__ = stock
