"""`globalmode run`."""

import argparse
import os
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from globalmode.cli.options import add_job_arguments, count, job_from
from globalmode.launch import leader
from globalmode.launch.job import Cluster, Job, LaunchError
from globalmode.launch.launcher import signals
from globalmode.launch.launcher.supervise import launch, local_ranks
from globalmode.launch.report.page import require_writable, write_report
from globalmode.launch.report.summary import summarize
from globalmode.launch.report.tally import Tally
from globalmode.launch.way import with_way


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument(
        "--report", type=Path, metavar="FILE", help="write an HTML page on what was split and what moved"
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="leave out the closing summary")
    parser.add_argument(
        "--all-output", action="store_true", help="show what every rank prints, not only the first"
    )
    several = parser.add_argument_group("several machines", "Run the same command on each machine.")
    several.add_argument("--nnodes", type=count, default=1, metavar="M", help="how many machines")
    several.add_argument(
        "--node-rank", "--node_rank", type=int, metavar="I", help="this machine's number, from 0"
    )
    several.add_argument(
        "--rdzv-endpoint", "--rdzv_endpoint", metavar="HOST:PORT", help="where machine 0 listens"
    )


@signals.unwinding()
def main(args: argparse.Namespace) -> int | Callable[[], int]:
    cluster = Cluster.from_flags(args.nnodes, args.node_rank, args.rdzv_endpoint)
    job = with_way(replace(job_from(args), cluster=cluster, all_output=args.all_output))
    report = args.report if cluster.index == 0 else None
    if report:
        require_writable(report)
        if report.resolve() == Path(job.target).resolve():
            raise LaunchError(f"--report {report} would overwrite the script. Name a page, as in out.html.")
    finish = partial(_finish, job, args.quiet, report and report.absolute(), os.getcwd())
    if job.is_led:
        return partial(leader.run, job, local_ranks(job), finish)
    outcome = launch(job)
    print(outcome.message, end="", file=sys.stderr)
    if not (outcome.status or cluster.index):
        finish(outcome.tallies)
    return outcome.status


def _finish(job: Job, is_quiet: bool, report: Path | None, folder: str, tallies: list[Tally]) -> None:
    with suppress(OSError):  # A leader's script may have left it, and lines are shown from there.
        os.chdir(folder)
    if not is_quiet:
        print(f"globalmode: {summarize(tallies)}", file=sys.__stderr__)
    if report:
        write_report(report, shlex.join(job.words), tallies)
