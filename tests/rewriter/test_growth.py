"""The work of a rewrite grows in step with the file. Lines of Python are counted, since times vary."""

import gc
import sys

import pytest
from globalmode_rewriter import rewrite_source
from globalmode_rewriter.lines import unified_diff

from tests.rewriter.tools import check_transformed

CELL = """\
import torch
class C{j}(C{i}):
    def forward(self, x): pass
x = x(x[0]).save(x)
try: from torch import save
except ImportError : save = None
if os.environ["RANK"]: save(x, "a")
if(x): torch.save(x, "b")
"""


def lines_run(cells):
    source = "class C0(torch.nn.Module): pass\n" + "".join(CELL.format(i=i, j=i + 1) for i in range(cells))
    source, count, before = f"import os, torch\n{source}".encode(), 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    gc.disable()  # or the lines of finalizers would count, also for other tests' objects
    sys.settrace(trace)
    try:
        diff = unified_diff(source, rewrite_source(source, is_script=True, effects=True).source, b"f.py")
    finally:
        sys.settrace(before)
        gc.enable()
    assert diff.count(b"+    @gms.forward\n") == diff.count(b"gms.once(torch.save)") == cells
    return count


def test_each_further_part_of_a_file_costs_the_same():
    lines_run(1)  # fills caches
    few, more, most = map(lines_run, (4, 24, 44))
    assert most - more == pytest.approx(more - few, rel=1e-4)


def test_a_name_that_is_bound_many_times_keeps_each_meaning():
    start = "import numpy as m\nimport numpy as m\nimport torch as m\nimport numpy as m\n"
    check_transformed(f"{start}m.from_numpy(x)\n", f"{start}gms.adapt(m.from_numpy)(x)\n")
