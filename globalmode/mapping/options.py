"""The arguments of `map` and `imap`, checked."""

import os
from collections.abc import Iterable, Sized
from contextlib import suppress
from typing import Any


class Options:
    def __init__(
        self,
        function: Any,
        items: Any,
        checkpoint: str | os.PathLike[str] | None,
        progress: bool | str,
        read_ahead: int | None,
        is_lazy: bool,
    ) -> None:
        if not callable(function):
            raise TypeError(
                f"gm.map(function, items) needs a function first, not a {type(function).__name__}."
            )
        if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
            raise TypeError(
                f"gm.map(function, items) needs a list or a stream of items, not a {type(items).__name__}."
            )
        if read_ahead is not None and (type(read_ahead) is not int or read_ahead < 1):
            raise ValueError(f"gm.map's read_ahead is a number of items, 1 or more, not {read_ahead!r}.")
        if checkpoint is not None and not isinstance(checkpoint, str | os.PathLike):
            raise TypeError(f"gm.map's checkpoint is the path of a folder, not {checkpoint!r}.")
        self.checkpoint, self.progress, self.read_ahead = checkpoint, progress, read_ahead
        self.is_lazy, self.is_list = is_lazy, type(items) in (list, tuple, range)
        self.length: int | None = None
        """What the items say. A stream may be wrong about it."""
        with suppress(TypeError):  # A DataLoader has `__len__` even where its dataset has none.
            self.length = len(items) if isinstance(items, Sized) else None
