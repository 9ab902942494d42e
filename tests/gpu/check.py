"""Everything that needs a GPU, in parts that each end within nine minutes, and one table of the results.

This is `make gpu-check`. It needs only the standard library and pip, and runs the checkout in place.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PART_SECONDS = 540
KERNELS = ["fused_qkv_reshape", "group_norm_silu", "geglu", "guided_step", "host_scalar_add"]
KERNELS += ["prepare_qkv", "modulated_layer_norm", "gated_residual", "cat_gelu", "biased_residual"]
MODELS = ["unet", "vae", "sd3", "flux", "wan"]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "install", "--quiet", "--no-index"]
DESCRIBE = """
import json, torch
gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(json.dumps([torch.__version__, gpus]))
"""
# What a part says for the table: a benchmark's summary, and pytest's failures and closing count.
NOTABLE = re.compile(
    r"summary: (.*)|((?:FAILED|ERROR) \S+)|(\d+ (?:passed|failed|skipped|error).*) in [\d.]+s"
)


class Result(NamedTuple):
    part: str
    outcome: str
    seconds: float
    details: list


def parts(device, gpus):
    """Each part's arguments for python. On a CPU the tests skip, and the benchmarks run small."""
    tests = ["-m", "pytest", "-q", "-rfE", "-p", "no:cacheprovider"]
    unet = ["-m", "benchmarks.unet", "--device", device]
    bench = ["-m", "benchmarks.kernels", "--device", device]
    fused = ["-m", "benchmarks.fused_models", "--device", device]
    if device == "cpu":
        unet += ["--latent", "8", "--rounds", "1", "--warm-up", "1", "--batch", "2"]
        bench += ["--rows", "1", "--rounds", "1"]
    run = ["-m", "globalmode", "run", "-q", "--device", device, "-n"]
    return {
        "kernels": [*tests, "tests/gpu/test_kernels.py"],
        "ranks": [*tests, "tests/gpu/test_ranks.py"],
        "unet": [*run, "1", *unet],
        "unet-ranks": [*run, str(max(2, gpus)), *unet],
        **{name: [*bench, "--only", name] for name in KERNELS},
        **{f"fused-{name}": [*fused, "--only", name] for name in MODELS},
    }


def install_missing(wheels, site, requirements):
    """Put into `site` what this Python lacks, or has too old. Its own packages are left as they are."""
    asked = [*PIP, "--find-links", wheels, "--dry-run", "--report", "-", "-r", requirements]
    plan = subprocess.run(asked, capture_output=True, text=True)
    if plan.returncode:
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        sys.exit(
            f"{plan.stderr}The wheels in {wheels} do not complete this Python. On a machine with a package "
            f"index, run `make gpu-wheels GPU_PYTHON={version} GPU_ARCH={os.uname().machine}`, and copy them."
        )
    shutil.rmtree(site, ignore_errors=True)
    if files := [each["download_info"]["url"] for each in json.loads(plan.stdout)["install"]]:
        subprocess.run([*PIP, "--no-deps", "--root-user-action=ignore", "--target", site, *files], check=True)


def run_part(name, arguments, folder, environment, limit):
    start, log = time.monotonic(), folder / f"{name}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            outcome = "FAILED" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "TIMED OUT"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    lines = [line for line in log.read_text(errors="replace").splitlines() if line.strip()]
    details = [match[match.lastindex] for line in lines if (match := NOTABLE.match(line))]
    if outcome == "passed" and details and re.fullmatch(r"\d+ skipped(, \d+ warnings?)?", details[-1]):
        outcome = "skipped"
    if len(details) > 8:
        details[7:-1] = ["..."]
    if outcome == "FAILED" and process.returncode < 0:
        details.append(f"killed by {signal.Signals(-process.returncode).name}")
    return Result(name, outcome, time.monotonic() - start, details or [line[:200] for line in lines[-1:]])


def table(results):
    rows = [["part", "result", "seconds", "details"]]
    for result in results:
        first, *rest = [detail.replace("|", "\\|") for detail in result.details] or [""]
        rows += [
            [result.part, result.outcome, f"{result.seconds:.0f}", first],
            *(["", "", "", x] for x in rest),
        ]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    rows.insert(1, ["-" * width for width in (*widths, 7)])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, (*widths, 0)))} |" for row in rows)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts('cuda', 1))}; by default all")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this command"
    )
    parser.add_argument("--wheels", type=Path, help="a folder from `make gpu-wheels`")
    parser.add_argument("--out", type=Path, default=ROOT / "out/gpu-check", help="for the logs and the table")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.parts if name not in parts(args.device, 1)]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from {', '.join(parts(args.device, 1))}.")

    folder = args.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    path = [ROOT, ROOT / "kernels", ROOT / "rewriter"]
    if args.wheels:
        install_missing(args.wheels, folder / "site", ROOT / "tests/gpu/requirements.txt")
        path.append(folder / "site")
    path += filter(None, [os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "HF_HUB_OFFLINE": "1"}

    described = subprocess.run(
        [sys.executable, "-c", DESCRIBE], env=environment, capture_output=True, text=True
    )
    if described.returncode:
        sys.exit(f"{described.stderr}{sys.executable} cannot start torch. Name another with PYTHON=.")
    version, gpus = json.loads(described.stdout.splitlines()[-1])
    if args.device == "cuda" and not gpus:
        sys.exit("PyTorch finds no GPU. Without one, `make test` runs these paths on stand-ins.")
    hardware = (
        f"{len(gpus)} x {gpus[0]}" if args.device == "cuda" else "CPU only: this shows nothing of a GPU"
    )

    available, results = parts(args.device, len(gpus)), []
    try:
        for name in args.parts or available:
            print(f"{name}: running, with its output in {folder / name}.log", flush=True)
            results.append(run_part(name, available[name], folder, environment, PART_SECONDS))
    except KeyboardInterrupt:
        results.append(Result(name, "INTERRUPTED", 0, []))
    text = f"{hardware}, torch {version}\n\n{table(results)}\n"
    (folder / "table.md").write_text(text)
    print(f"\n{text}", end="")
    return int(any(result.outcome not in ("passed", "skipped") for result in results))


if __name__ == "__main__":
    sys.exit(main())
