"""The rewriter on the model code of the installed diffusers and transformers.

    python benchmarks/rewriter.py          # time beside libcst's own parse and metadata pass
    python benchmarks/rewriter.py --growth # time on generated files of two sizes
    python benchmarks/rewriter.py --all    # every file rewrites, keeps its bytes and compiles

Times are CPU times, and the two sides alternate file by file.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import libcst
from globalmode_rewriter import RewriteError, rewrite_source
from globalmode_rewriter.lines import unified_diff
from libcst.metadata import MetadataWrapper, QualifiedNameProvider, ScopeProvider


def model_files():
    folders = (Path(find_spec(package).origin).parent / "models" for package in ("diffusers", "transformers"))
    return sorted(file for folder in folders for file in folder.rglob("*.py"))


def cpu_time(function, *args):
    start = time.process_time()
    result = function(*args)
    return time.process_time() - start, result


def resolver(provider):
    return lambda source: MetadataWrapper(libcst.parse_module(source)).resolve(provider)


def compare(count):
    peers = {"scopes": resolver(ScopeProvider), "qualified names": resolver(QualifiedNameProvider)}
    files, totals, timed, size = model_files(), Counter(), 0, 0
    for file in random.Random(0).sample(files, len(files)):
        source = file.read_bytes()
        seconds, result = cpu_time(rewrite_source, source)
        if not result.changed:
            continue
        totals["ours"] += seconds
        for name, peer in peers.items():
            totals[name] += cpu_time(peer, source)[0]
        timed, size = timed + 1, size + len(source)
        if timed == count:
            break
    print(f"{timed} files that need work, {size / 1e6:.1f} MB: rewritten in {totals['ours']:.1f} s")
    for name in peers:
        print(
            f"  libcst's parse and {name}: {totals[name]:.1f} s; ours is {totals['ours'] / totals[name]:.2f}x"
        )


def small_file():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "small.py")
        file.write_text("import torch\ntorch.save(torch.rand(3), 'x.pt')\n")
        times = []
        for _ in range(5):
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "globalmode", "rewrite", file], check=True, capture_output=True
            )
            times.append(time.perf_counter() - start)
    print(
        f"`globalmode rewrite` on one small file: {statistics.median(times):.2f} s of wall time, median of 5"
    )


# A file's first lines, and the lines that it repeats.
SHAPES = {
    "functions": ("", "def f{i}(x):\n    y = x + {i}\n    torch.save(y, 'a')\n    return y\n\n"),
    "reused variables": ("", "x = x(x[0]) + 1\nwith open('a', 'w') as f:\n    f.save(x)\n"),
    "notebook cells": (
        "",
        "import torch\nclass Net(torch.nn.Module):\n    def forward(self): pass\ntorch.save(Net(), 'a')\n",
    ),
    "subclasses": ("class C0(torch.nn.Module): pass\n", "class C{j}(C{i}):\n    def forward(self): pass\n"),
    "tests of the rank": (
        "import os\n",
        "if os.environ['RANK']:\n    torch.save(1, 'a')\ntorch.save(1, 'b')\n",
    ),
    "odd spacing": ("try: pass\nexcept OSError : pass\n", "if(x): torch.save({i}, 'a')\npass\n"),
    "shadowed imports": (
        "",
        "x{i} = 1\ntry: from torch import save\nexcept ImportError: save = None\nsave(1, 'a')\n",
    ),
}


def growth(lines=(2500, 20000)):
    def convert(source):
        return unified_diff(source, rewrite_source(source, effects=True).source, b"big.py")

    print(f"Microseconds per line to rewrite and diff, at {lines[0]:,} and {lines[1]:,} lines")
    for name, (start, unit) in SHAPES.items():
        times = []
        for count in lines:
            body = "".join(unit.format(i=i, j=i + 1) for i in range(count // unit.count("\n")))
            times.append(cpu_time(convert, f"import torch\n{start}{body}".encode())[0] / count * 1e6)
        print(f"  {name}: {times[0]:.0f}, {times[1]:.0f}", flush=True)


def check_all():
    counts = Counter()
    for file in model_files():
        source = file.read_bytes()
        try:
            result = rewrite_source(source, str(file))
            compile(result.source, file, "exec")
        except (RewriteError, SyntaxError) as error:
            print(error, flush=True)
            counts["failed"] += 1
            continue
        remaining = iter(result.source)
        if not all(byte in remaining for byte in source):
            print(f"{file}: bytes were lost", flush=True)
            counts["failed"] += 1
            continue
        counts[
            "changed" if result.changed else "left alone" if result.left_alone else "nothing to convert"
        ] += 1
    print(f"{counts.total()} files:", ", ".join(f"{count} {name}" for name, count in counts.most_common()))
    return counts["failed"] > 0


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--all", action="store_true", help="check every file instead of timing a sample")
    parser.add_argument("--growth", action="store_true", help="time generated files of two sizes")
    parser.add_argument("--files", type=int, default=40, help="how many files to time")
    args = parser.parse_args()
    if args.all:
        return check_all()
    if args.growth:
        return growth()
    compare(args.files)
    small_file()


if __name__ == "__main__":
    sys.exit(main())
