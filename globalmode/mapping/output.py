"""What an item prints, warns and logs. The first rank shows it, in the order of the items."""

import io
import logging
import logging.handlers
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from types import SimpleNamespace
from typing import Any

from globalmode.comm import world

_shown_warnings: dict[Any, Any] = {}


class Output:
    def __init__(self) -> None:
        self.printed = b""
        self.warnings: list[tuple[str, type[Warning], str, int]] = []
        self.records: list[logging.LogRecord] = []

    @contextmanager
    def capturing(self, log_levels: dict[str, int]) -> Iterator[None]:
        text = io.TextIOWrapper(io.BytesIO(), "utf-8", "surrogateescape", "\n", write_through=True)
        with ExitStack() as stack:
            stack.enter_context(redirect_stdout(text))
            stack.callback(lambda: setattr(self, "printed", text.detach().getvalue()))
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
            print(self.printed.decode("utf-8", "surrogateescape"), end="", file=sys.stdout)
        for record in self.records:
            logging.getLogger(record.name).handle(record)
        for text, category, file, line in self.warnings:
            warnings.warn_explicit(text, category, file, line, registry=_shown_warnings)


def log_levels() -> dict[str, int]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {each.name: each.level for each in loggers if isinstance(each, logging.Logger) and each.level}
