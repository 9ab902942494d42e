"""`globalmode run`."""

import argparse
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from globalmode.cli.options import add_job_arguments, count, job_from
from globalmode.launch.job import Cluster, LaunchError
from globalmode.launch.launcher import signals
from globalmode.launch.launcher.supervise import launch
from globalmode.launch.report.page import require_writable, write_report
from globalmode.launch.report.summary import summarize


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
def main(args: argparse.Namespace) -> int:
    cluster = Cluster.from_flags(args.nnodes, args.node_rank, args.rdzv_endpoint)
    job = replace(job_from(args), cluster=cluster, all_output=args.all_output)
    report = args.report if cluster.index == 0 else None
    if report:
        require_writable(report)
        if report.resolve() == Path(job.target).resolve():
            raise LaunchError(f"--report {report} would overwrite the script. Name a page, as in out.html.")
    outcome = launch(job)
    print(outcome.message, end="", file=sys.stderr)
    if outcome.status or cluster.index:
        return outcome.status
    if not args.quiet:
        print(f"globalmode: {summarize(outcome.tallies)}", file=sys.stderr)
    if report:
        write_report(report, shlex.join(job.words), outcome.tallies)
    return 0
