"""`globalmode check`."""

import argparse
import math
import re
import shutil
import sys
import tempfile
from pathlib import Path

from globalmode.cli.options import add_job_arguments, job_from
from globalmode.launch import signals
from globalmode.launch.check.compare import COARSE_TOLERANCES, DEFAULT_TOLERANCE, Comparer
from globalmode.launch.check.runs import Run, Runs, differences
from globalmode.launch.job import LaunchError
from globalmode.launch.summary import plural, summarize
from globalmode.launch.supervise import local_ranks

MOST_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    coarse = ", ".join(f"{value:g} for {name}" for name, value in COARSE_TOLERANCES.items())
    parser.add_argument(
        "--tolerance",
        type=_tolerance,
        metavar="T",
        help=f"floats may differ by T * (1 + |value|) (default: {DEFAULT_TOLERANCE:g}; {coarse})",
    )
    parser.add_argument(
        "--ignore",
        type=_pattern,
        metavar="REGEX",
        help="skip lines and file names that match, such as timings",
    )
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep both runs' outputs in this new folder")


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"needs a number of 0 or more, such as 1e-3, not {text!r}")


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


@signals.unwinding()
def main(args: argparse.Namespace) -> int:
    job = job_from(args)
    if job.ranks == 1:
        raise LaunchError("check compares one process with several ranks, so -n 1 shows nothing. Use -n 2.")
    if args.keep and args.keep.exists() and not (args.keep.is_dir() and not any(args.keep.iterdir())):
        raise LaunchError(f"--keep {args.keep} exists already. Name a new or empty folder.")
    ranks = max(2, local_ranks(job))
    work = Path(tempfile.mkdtemp(prefix="globalmode-check-")).resolve()
    status = None
    try:
        status = _check(Runs(job, work), ranks, Comparer(args.tolerance, args.ignore))
        if args.keep or status == 1:
            kept = args.keep or Path(tempfile.mkdtemp(prefix="globalmode-outputs-"))
            kept.mkdir(parents=True, exist_ok=True)
            for name in {"one", "ranks"} & {path.name for path in work.iterdir()}:
                shutil.move(work / name, kept / name)
            print(f"The outputs are in {kept / 'one'} and {kept / 'ranks'}.")
    finally:
        if (work / "journal").exists() and any((work / "journal").iterdir()):
            _say(f"not all of your files could be put back; their copies are in {work / 'journal'}")
        else:
            shutil.rmtree(work, ignore_errors=True)
    return status


def _check(runs: Runs, ranks: int, comparer: Comparer) -> int:
    _say("running in one process")
    one = runs.run("one", ranks=1)
    if one.outcome.status:
        print(runs.at_home(one.outcome.message), end="", file=sys.stderr)
        _say(
            f"the script ends with status {one.outcome.status} in one process, so there is nothing to check."
        )
        return 2
    _say(f"running on {ranks} ranks")
    many = runs.run("ranks", ranks=ranks)
    if many.outcome.status:
        print(runs.at_home(many.outcome.message), end="", file=sys.stderr)
        print(f"DIFFERENT: the script works in one process, and fails on {ranks} ranks.")
        return 1
    _say(runs.at_home(summarize(many.outcome.tallies)))

    given = "tolerance " + (
        f"{DEFAULT_TOLERANCE:g}" if comparer.tolerance is None else f"{comparer.tolerance:g}"
    )
    found = differences(one.outputs, many.outputs, comparer)
    lines = len(one.outputs.stdout.read_bytes().splitlines())
    if not found and (lines or one.outputs.files):
        compared = f"{plural(lines, 'line')} of stdout, {plural(len(one.outputs.files), 'file')}"
        print(f"SAME in one process and on {ranks} ranks ({given}): {compared}.")
        return 0
    if found:
        print(f"DIFFERENT in one process and on {ranks} ranks ({given}):")
        for name, problem in list(found.items())[:MOST_SHOWN]:
            print(runs.at_home(f"  {name}: {problem}").encode(errors="replace").decode(), flush=True)
        if len(found) > MOST_SHOWN:
            print(f"  and {plural(len(found) - MOST_SHOWN, 'more file')}")
    else:
        _say("the script prints and writes nothing")

    _say("running both again to compare each module's output")
    matched, culprit, unsteady = _compare_modules(runs, one, ranks, comparer)
    if not found and not culprit:
        if not matched:
            _say("the script calls no module either, so there is nothing to check. Print or save a result.")
            return 2
        print(f"SAME in one process and on {ranks} ranks ({given}): {plural(matched, 'module call')}.")
        return 0
    if not found:
        print(f"DIFFERENT in one process and on {ranks} ranks ({given}).")
    if culprit:
        print(f"First module whose output differs: {culprit}")
    elif matched:
        print(
            f"No module's output differs ({plural(matched, 'call')} compared): look at the code outside them."
        )
    if unsteady := [name for name in unsteady if name in found]:
        print(
            f"{', '.join(unsteady[:MOST_SHOWN])} also differed between two runs in one process. "
            "Does the script use a clock, a process id or a seed of its own choosing? "
            "--ignore REGEX skips lines and files."
        )
    return 1


def _compare_modules(
    runs: Runs, first: Run, ranks: int, comparer: Comparer
) -> tuple[int, str | None, list[str]]:
    """Hooks change how modules are run, so they are kept out of the runs whose outputs are judged."""
    from globalmode.launch.check.probe import first_difference

    one = runs.run("probed-one", ranks=1, probe=True)
    many = runs.run("probed-ranks", ranks=ranks, probe=True)
    for run in (one, many):
        if run.outcome.status:
            _say(f"with hooks on its modules, the script failed:\n{runs.at_home(run.outcome.message)}")
    matched, culprit = first_difference(one.recording, many.recording, comparer)
    unsteady = [] if one.outcome.status else list(differences(first.outputs, one.outputs, comparer))
    return matched, culprit and runs.at_home(culprit), unsteady


def _say(text: str) -> None:
    print(f"globalmode: {text}", file=sys.stderr)
