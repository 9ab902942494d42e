"""A process that undoes a run's changes if the launcher is killed before it can."""

import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from globalmode.check.journal import Journal

RANKS_END_SECONDS = 1
"""The kernel kills the ranks when the launcher has gone, which is after it has closed our pipe."""


@contextmanager
def standing_by(work: Path, folders: Sequence[Path]) -> Iterator[None]:
    command = [sys.executable, "-P", "-m", __name__, str(work), *map(str, folders)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    ) as process:
        try:
            yield
        finally:
            process.kill()


def main(work: Path, *folders: Path) -> None:
    sys.stdin.read()
    time.sleep(RANKS_END_SECONDS)
    failures = Journal(work, folders).undo().failures
    for failure in failures:
        print(f"globalmode: could not put back {failure}", file=sys.stderr)
    if not failures:
        shutil.rmtree(work, ignore_errors=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
