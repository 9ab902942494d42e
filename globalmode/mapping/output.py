"""What an item prints, warns and logs. The first rank shows it, in the order of the items."""

import logging
import logging.handlers
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from types import SimpleNamespace
from typing import Any

from globalmode.comm import world

_shown_warnings: dict[Any, Any] = {}


class _Stdout:
    """Somebody may keep it beyond the item, as a log handler does."""

    def __init__(self, parts: list[str]) -> None:
        self.parts: list[str] | None = parts
        self._real = sys.stdout

    def write(self, text: str) -> int:
        if self.parts is None:
            return (self._real if sys.stdout is self else sys.stdout).write(text)
        self.parts.append(text + "")  # Bytes are refused, as by any text stream.
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class Output:
    def __init__(self) -> None:
        self.printed: list[str] = []
        self.warnings: list[tuple[str, type[Warning], str, int]] = []
        self.records: list[logging.LogRecord] = []

    @contextmanager
    def capturing(self, log_levels: dict[str, int]) -> Iterator[None]:
        stdout: Any = _Stdout(self.printed)
        with ExitStack() as stack:
            stack.enter_context(redirect_stdout(stdout))
            stack.callback(setattr, stdout, "parts", None)
            if world.rank():
                stack.enter_context(warnings.catch_warnings())
                warnings.showwarning = self._keep_warning
            if world.rank() and world.is_led:  # Only the leader has the script's filters and handlers.
                warnings.simplefilter("default")
                for name, level in log_levels.items():
                    logging.getLogger(name).setLevel(level)
                handler = logging.handlers.QueueHandler(SimpleNamespace(put_nowait=self.records.append))
                logging.root.addHandler(handler)
                stack.callback(logging.root.removeHandler, handler)
            yield

    def _keep_warning(
        self, message: Any, category: Any, filename: str, lineno: int, *_: Any, **__: Any
    ) -> None:
        """A follower's copy of a class of the user's cannot be pickled."""
        builtin = next(kind for kind in category.__mro__ if kind.__module__ == "builtins")
        self.warnings.append((str(message), builtin, filename, lineno))

    def show(self) -> None:
        if self.printed:
            print(*self.printed, sep="", end="")
        for record in self.records:
            logging.getLogger(record.name).handle(record)
        for text, category, file, line in self.warnings:
            warnings.warn_explicit(text, category, file, line, registry=_shown_warnings)


def log_levels() -> dict[str, int]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {each.name: each.level for each in loggers if isinstance(each, logging.Logger) and each.level}
