"""`globalmode rewrite`: convert files and trees. Nothing here imports torch."""

import argparse
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

UNCHANGED, WOULD_CHANGE, FAILED = 0, 1, 2
_STDIN = Path("-")
_BYTES_FOR_A_PROCESS = 50_000  # With less to do, starting a process takes longer than the work.


@dataclass(frozen=True)
class _Outcome:
    """`before` is None for a file that could not be read."""

    path: Path
    before: bytes | None
    after: bytes | None
    messages: list[str]
    failed: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="a file, a folder, or - to filter stdin"
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--write", action="store_true", help="change the files, instead of printing a diff")
    action.add_argument("-o", "--output", type=Path, metavar="DIR", help="write a converted copy into DIR")
    action.add_argument(
        "--check", action="store_true", help="change nothing; exit 1 if anything would change"
    )
    parser.add_argument(
        "--scripts-only",
        action="store_true",
        help="leave modules alone, so that a library gains no dependency",
    )
    parser.add_argument(
        "-j", "--jobs", type=int, metavar="N", help="processes to use (default: one per core)"
    )


def main(args: argparse.Namespace) -> int:
    if problem := _usage_problem(args):
        _say(f"globalmode rewrite: {problem}")
        return FAILED
    errors: list[OSError] = []
    sources, others = _find(args.paths, args.output, errors)
    base = _base(args.paths) if args.output else Path()
    if args.output and (clash := _overwritten([*sources, *others], base, args.output)):
        _say(f"globalmode rewrite: -o {args.output} would overwrite {clash}. Use another folder, or --write.")
        return FAILED

    changed = failed = 0
    for outcome in _rewrite_all(sources, args.jobs, args.scripts_only):
        for message in outcome.messages:
            _say(message)
        try:
            _deliver(outcome, args, base)
        except BrokenPipeError:  # As in `globalmode rewrite . | head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return FAILED
        except OSError as error:
            _say(f"{outcome.path}:1: cannot write the result: {error}")
            failed += 1
        else:
            changed += outcome.before != outcome.after
            failed += outcome.failed
    for path in others if args.output else []:
        try:
            _copy(path, _destination(path, base, args.output))
        except OSError as error:
            errors.append(error)
    for problem_found in errors:
        _say(f"{problem_found.filename}:1: {problem_found.strerror}")
    failed += len(errors)

    verb = (
        "rewritten"
        if args.write or args.output or (args.paths == [_STDIN] and not args.check)
        else "would be rewritten"
    )
    _say(f"{changed} of {len(sources)} files {verb}" + (f", {failed} failed" if failed else ""))
    return FAILED if failed else WOULD_CHANGE if changed and args.check else UNCHANGED


def _usage_problem(args: argparse.Namespace) -> str | None:
    if args.jobs is not None and args.jobs < 1:
        return f"--jobs {args.jobs} is not a number of processes. Give 1 or more."
    if _STDIN in args.paths and (len(args.paths) > 1 or args.output):
        return "- reads one file from stdin, and goes with no other path and no -o."
    if args.output and args.output.exists() and not args.output.is_dir():
        return f"-o {args.output} is a file. Give a folder."
    return None


def _find(paths: list[Path], output: Path | None, errors: list[OSError]) -> tuple[list[Path], list[Path]]:
    """The files to rewrite, and the other files of the trees. A file that is named is always rewritten."""
    from globalmode_rewriter.files import walk

    sources: dict[str, Path] = {}
    others: list[Path] = []
    copy = output.resolve() if output else None
    for root in paths:
        if root == _STDIN or not os.path.isdir(root):
            sources.setdefault(os.path.abspath(root), root)
            continue
        holds_copy = copy is not None and not root.resolve().is_relative_to(copy)
        for path in walk(root, errors.append):
            if copy and holds_copy and path.parent.resolve().is_relative_to(copy):
                continue
            # A link may lead out of the tree, where --write has no business.
            if path.suffix == ".py" and os.path.isfile(path) and (output or not path.is_symlink()):
                sources.setdefault(os.path.abspath(path), path)
            else:
                others.append(path)
    return list(sources.values()), others


def _base(paths: list[Path]) -> Path:
    """The folder that `-o DIR` stands for: the deepest that holds every path."""
    folders = (os.path.abspath(path if os.path.isdir(path) else path.parent) for path in paths)
    return Path(os.path.commonpath(list(folders)))


def _destination(path: Path, base: Path, output: Path) -> Path:
    return output / os.path.relpath(path, base)


def _overwritten(paths: list[Path], base: Path, output: Path) -> Path | None:
    def place(path: Path) -> Path:
        return path.parent.resolve() / path.name

    inputs = {place(path): path for path in paths}
    targets = (place(_destination(path, base, output)) for path in paths)
    return next((inputs[target] for target in targets if target in inputs), None)


def _rewrite_all(paths: list[Path], jobs: int | None, scripts_only: bool) -> Iterator[_Outcome]:
    rewrite = partial(_rewrite, scripts_only=scripts_only)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    size = sum(path.stat().st_size for path in paths if os.path.isfile(path))
    workers = min(len(paths), jobs or min(cores, size // _BYTES_FOR_A_PROCESS))
    if workers < 2:
        yield from map(rewrite, paths)
        return
    from concurrent.futures import ProcessPoolExecutor

    pool = ProcessPoolExecutor(workers, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN))
    try:
        yield from pool.map(rewrite, paths)
    finally:
        pool.shutdown(cancel_futures=True)


def _rewrite(path: Path, scripts_only: bool) -> _Outcome:
    from globalmode_rewriter import RewriteError, rewrite_source

    try:
        source = sys.stdin.buffer.read() if path == _STDIN else path.read_bytes()
    except OSError as error:
        return _Outcome(path, None, None, [f"{path}:1: cannot be read: {error.strerror}"], failed=True)
    try:
        result = rewrite_source(source, _label(path), scripts_only=scripts_only)
    except RewriteError as error:
        return _Outcome(path, source, source, [str(error)], failed=True)
    return _Outcome(path, source, result.source, [str(note) for note in result.notes])


def _deliver(outcome: _Outcome, args: argparse.Namespace, base: Path) -> None:
    from globalmode_rewriter.files import replace
    from globalmode_rewriter.lines import unified_diff

    path, before, after = outcome.path, outcome.before, outcome.after
    if before is None or after is None:
        return
    if args.output:
        target = _destination(path, base, args.output)
        target.parent.mkdir(parents=True, exist_ok=True)
        replace(target, after, like=path)
    elif path == _STDIN and not args.check:
        _print(after)
    elif before == after:
        return
    elif args.write:
        replace(path.resolve(), after, like=path)
    elif args.check:
        _print(os.fsencode(f"would rewrite {_label(path)}\n"))
    else:
        _print(unified_diff(before, after, os.fsencode(_label(path))))


def _copy(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    if path.is_symlink():
        target.symlink_to(os.path.realpath(path))
    else:
        shutil.copy2(path, target)


def _label(path: Path) -> str:
    return "<stdin>" if path == _STDIN else str(path)


def _print(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _say(message: str) -> None:
    print(message, file=sys.stderr)
