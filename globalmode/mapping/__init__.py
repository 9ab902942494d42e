"""`gm.map`: each item runs once, as plain PyTorch, on whichever rank is free.

`job` is the caller's view. On the first rank, `coordinator` reads the items and `dispatcher` hands them out;
`worker` takes them on the others. `task` runs one item, the same way on any rank: with `seeds` for its draws,
and its `output` kept. Under a leader, `followers` first sends the function.
"""

from collections.abc import Callable, Iterable, Iterator
from os import PathLike
from typing import TypeVar

from globalmode.mapping.job import Job
from globalmode.mapping.options import Options

T = TypeVar("T")
R = TypeVar("R")


def map(
    function: Callable[[T], R],
    items: Iterable[T],
    *,
    checkpoint: str | PathLike[str] | None = None,
    progress: bool | str = True,
    read_ahead: int | None = None,
) -> list[R]:
    """`[function(item) for item in items]`, with each call on one rank, and the same on any number of ranks.

    An item's random draws depend on the generators' state at this call, and on its position. An item's error
    is raised here, with its position in `.map_position` and what has finished in `.map_results`.

    `checkpoint` is a folder in which each result is kept at once, so that a rerun does only the rest.
    `progress` is False for no bar, or a title. A stream is read `read_ahead` items ahead, 8 for each rank.
    """
    options = Options(function, items, checkpoint, progress, read_ahead, is_lazy=False)
    return Job(function, items, options).results()


def imap(
    function: Callable[[T], R],
    items: Iterable[T],
    *,
    checkpoint: str | PathLike[str] | None = None,
    progress: bool | str = True,
    read_ahead: int | None = None,
) -> Iterator[R]:
    """`map`, but it yields the results in order, and holds at most `read_ahead` items and results."""
    options = Options(function, items, checkpoint, progress, read_ahead, is_lazy=True)
    return Job(function, items, options).lazily()
