"""A converted module scripts, traces, exports and compiles, if the original does."""

import importlib.util
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from globalmode_rewriter import rewrite_source

import globalmode as gm
from globalmode.comm import objects
from tests.harness import on_ranks

SOURCE = b"""
import numpy as np
import torch
from torch import nn

method = 3.0  # a name that the decorator uses too

class Keywords(nn.Module):
    def forward(self, x, k=2.0, *, mask=None):
        return x * k

class Starred(nn.Module):
    def forward(self, x, *args, **kwargs):
        return x * 2

class Decorated(nn.Module):
    @torch.no_grad()
    def forward(self, x, k: float = 2.0):
        return x * k

def make():
    activation = torch.tanh

    class Local(nn.Module):
        def forward(self, x):
            return activation(x)

    return Local

Closure = make()

class Global(nn.Module):
    def forward(self, x):
        return x * method

class Child(Keywords):
    def forward(self, x, *, scale=3.0):
        return super().forward(x) * scale

class Autocast(nn.Module):
    def forward(self, x):
        with torch.autocast("cuda", enabled=False):
            return x * 2

class AutocastOfInput(nn.Module):
    def forward(self, x):
        with torch.amp.autocast(device_type=x.device.type, enabled=False):
            return x * 2

class Legacy(nn.Module):
    def forward(self, x):
        return x * torch.Tensor([2.0]) + torch.LongTensor([1])

class FromNumpy(nn.Module):
    def forward(self, x):
        return x + torch.from_numpy(np.arange(3, dtype=np.float32))

class OwnSave(nn.Module):
    def save(self, name: str, x):
        if not self.training:
            torch.save(x, name)
        return x + len(name)

    def forward(self, x):
        return self.save("name", x)

class Debugging(nn.Module):
    def __init__(self):
        super().__init__()
        self.debug = False

    def forward(self, x):
        if self.debug:
            torch.save(x, "x.pt")
        return x * 2

class Noisy(nn.Module):
    def forward(self, x, path):
        with open(path, "a") as file:
            file.write("once")
        return x * 2, np.random.default_rng().random()
"""
NAMES = "Keywords Starred Decorated Closure Global Child Autocast AutocastOfInput Legacy FromNumpy"
NAMES += " OwnSave Debugging"
TOOLS = {
    "script": lambda net, x: torch.jit.script(net),
    "trace": lambda net, x: torch.jit.trace(net, x),
    "fx": lambda net, x: torch.fx.symbolic_trace(net),
    "export": lambda net, x: torch.export.export(net, (x,)).module(),
    "strict export": lambda net, x: torch.export.export(net, (x,), strict=True).module(),
    "fullgraph": lambda net, x: torch.compile(net, backend="eager", fullgraph=True),
}


def load(source, path):
    path.write_bytes(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def compare(tool, folder):
    """Returns the names of the modules that the tool takes."""
    before = load(SOURCE, folder / "capture_before.py")
    after = load(rewrite_source(SOURCE).source, folder / "capture_after.py")
    x, taken, broken = torch.arange(6.0).reshape(2, 3), [], {}
    for name in NAMES.split():
        with warnings.catch_warnings(action="ignore"):
            torch.compiler.reset()
            try:
                expected = TOOLS[tool](getattr(before, name)(), x)(x)
            except Exception:
                continue
            taken.append(name)
            try:
                torch.testing.assert_close(TOOLS[tool](getattr(after, name)(), x)(x), expected)
            except Exception as error:
                broken[name] = repr(error)[:600]
    assert not broken
    return taken


@pytest.mark.parametrize("tool", TOOLS)
def test_in_one_process(tool, tmp_path):
    taken = compare(tool, tmp_path)
    assert {"Closure", "Autocast", "OwnSave", "Debugging"} <= set(taken)


@on_ranks(2)
def test_fullgraph_in_a_block():
    with tempfile.TemporaryDirectory() as folder, gm.global_mode():
        assert {"Autocast", "OwnSave", "FromNumpy"} <= set(compare("fullgraph", Path(folder)))


@on_ranks(2)
def test_effects_and_seeds_in_compiled_code_are_still_shared():
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        net = load(rewrite_source(SOURCE).source, Path(folder, "capture_after.py")).Noisy()
        path = Path(objects.broadcast_object(folder), "log.txt")
        _, draw = torch.compile(net, backend="eager")(torch.ones(2), str(path))
        assert objects.all_gather_object((path.read_text(), draw)) == [("once", draw)] * 2
