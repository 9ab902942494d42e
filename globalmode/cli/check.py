"""`globalmode check`."""

import argparse
import math
import re
import shutil
import sys
import tempfile
from pathlib import Path

from globalmode.check.compare import COARSE_TOLERANCES, DEFAULT_TOLERANCE, Comparer
from globalmode.check.diagnosis import Diagnosis, diagnose
from globalmode.check.runs import Runs, differences
from globalmode.check.sandbox import unlock
from globalmode.cli.options import add_job_arguments, job_from
from globalmode.launch.job import LaunchError
from globalmode.launch.launcher import signals
from globalmode.launch.launcher.supervise import local_ranks
from globalmode.launch.report.summary import plural, summarize
from globalmode.launch.way import with_way

MOST_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    coarse = ", ".join(f"{value:g} for {name}" for name, value in COARSE_TOLERANCES.items())
    parser.add_argument(
        "--tolerance",
        type=_tolerance,
        metavar="T",
        help=f"floats may differ by T * (1 + |value|) "
        f"(default: {DEFAULT_TOLERANCE:g}; {coarse}; more where the script amplifies rounding)",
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
    job = with_way(job_from(args))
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
            _say(f"the backups of your files are kept in {work / 'journal'}")
        else:
            unlock(work)
            shutil.rmtree(work, ignore_errors=True)
    return status


def _check(runs: Runs, ranks: int, comparer: Comparer) -> int:
    if not runs.sees_all_writes:
        _say(
            "this system does not let check watch system calls. What a subprocess or a native library (HDF5, "
            "OpenCV) writes through an absolute path or a link will not be undone."
        )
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
    compared = f"{plural(lines, 'line')} of stdout, {plural(len(one.outputs.files), 'file')}"
    if not found and (lines or one.outputs.files):
        print(f"SAME in one process and on {ranks} ranks ({given}): {compared}.")
        return 0
    if not found:
        _say("the script prints and writes nothing")

    _say("running both again to compare each module's output")
    diagnosis = diagnose(runs, one, many, ranks, comparer, _say)
    if not diagnosis.outputs and not diagnosis.culprit:
        if not found and not diagnosis.matched:
            _say("the script calls no module either, so there is nothing to check. Print or save a result.")
            return 2
        compared = f"{compared}, " * bool(found) + plural(diagnosis.matched, "module call")
        if not diagnosis.spread:
            print(f"SAME in one process and on {ranks} ranks ({given}): {compared}.")
            return 0
        print(f"SAME in one process and on {ranks} ranks, up to amplified rounding: {compared}.")
        print(
            f"Values differ by up to {diagnosis.spread.largest_excused:.2g}; other rounding in one process "
            f"moves them by up to {diagnosis.spread.largest:.2g}." + f" Past the {given}:" * bool(found)
        )
        _show(found, runs)
        return 0
    print(f"DIFFERENT in one process and on {ranks} ranks ({given}){':' if diagnosis.outputs else '.'}")
    _show(diagnosis.outputs, runs)
    _explain(diagnosis, runs)
    return 1


def _show(found: dict[str, str], runs: Runs) -> None:
    for name, problem in list(found.items())[:MOST_SHOWN]:
        print(runs.at_home(f"  {name}: {problem}").encode(errors="replace").decode())
    if len(found) > MOST_SHOWN:
        print(f"  and {plural(len(found) - MOST_SHOWN, 'more file')}")


def _explain(diagnosis: Diagnosis, runs: Runs) -> None:
    if diagnosis.culprit:
        print(f"First module whose output differs: {runs.at_home(diagnosis.culprit)}")
    elif diagnosis.matched and not diagnosis.sensitive:
        calls = plural(diagnosis.matched, "call")
        print(f"No module's output differs ({calls} compared): look at the code outside them.")
    if diagnosis.unsteady:
        print(
            f"{', '.join(diagnosis.unsteady[:MOST_SHOWN])} also differed between two runs in one process. "
            "Does the script use a clock, a process id or a seed of its own choosing? "
            "--ignore REGEX skips lines and files."
        )
    if diagnosis.sensitive:
        print(
            f"{', '.join(diagnosis.sensitive[:MOST_SHOWN])} also changed in one process when its sums were "
            "rounded differently, but that does not account for the above. A shorter run amplifies less."
        )


def _say(text: str) -> None:
    print(f"globalmode: {text}", file=sys.stderr)
