"""The arguments that `run` and `check` share."""

import argparse
import math

from globalmode.launch.job import Job, LaunchError

_WAYS = {
    "leader": "run the script once, with followers that share its work (the default for one-device scripts)",
    "every-rank": "run the script on every rank, as torchrun does",
}


def count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"needs a whole number of 1 or more, not {text!r}")
    return int(text)


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < 1e9:
        raise argparse.ArgumentTypeError(f"needs a positive number of seconds, not {text!r}")
    return value


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module) [args ...]"
    parser.add_argument(
        "-n",
        "--nproc-per-node",
        dest="ranks",
        type=count,
        metavar="N",
        help="ranks on this machine (default: one per GPU; on CPUs, one per core up to 4)",
    )
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        help="cpu: run on CPU ranks, even code that asks for CUDA; cuda: insist on GPUs",
    )
    way = parser.add_mutually_exclusive_group()
    for name, purpose in _WAYS.items():
        way.add_argument(f"--{name}", dest="way", action="store_const", const=name, help=purpose)
    parser.add_argument(
        "--shard-weights",
        action="store_true",
        help="store a slice of the weights, gradients and optimizer state on each rank",
    )
    parser.add_argument(
        "--within-samples",
        choices=["auto", "on", "off"],
        help="cut a sample's tokens, rows or frames if the batch is too small (default: auto, where it pays)",
    )
    parser.add_argument("--fuse", action="store_true", help="use the fused kernels in diffusers models")
    parser.add_argument(
        "--timeout", type=seconds, metavar="S", help="give up when a rank has waited S seconds for another"
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does"
    )
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, help="the script; every argument after it is the script's"
    )


def job_from(args: argparse.Namespace) -> Job:
    is_module = args.module is not None
    words = [*(args.module or []), *args.script]  # argparse ends -m's share at a "--"
    if words[:1] == ["--"]:
        del words[0]
    if not words:
        raise LaunchError(f"name a script or a module, as in: globalmode {args.subcommand} -n 2 script.py")
    job = Job(
        target=words[0],
        args=words[1:],
        is_module=is_module,
        ranks=args.ranks,
        device=args.device,
        fuse=args.fuse,
        timeout=args.timeout,
        way=args.way,
        within_samples=args.within_samples,
        shards_weights=args.shard_weights,
    )
    job.require_target()
    return job
