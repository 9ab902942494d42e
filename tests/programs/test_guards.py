"""Whatever the Python read may change between two warm calls, and whatever it did must go on happening."""

import collections
import contextlib
import contextvars
import functools
import itertools
import os
import random
import threading
import time
import types
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import globalmode as gm
from tests.harness import on_ranks
from tests.programs.support import WARM, Net, compare

GAIN = 2.0
SETTINGS = types.SimpleNamespace(gains={"inner": [1.0, 2.0]})
VARIABLE, LOCAL = contextvars.ContextVar("gain", default=1.0), threading.local()


class Slotted:
    __slots__ = ("gain",)


def gained(hidden, gain=1.0):
    return hidden * gain


@functools.cache
def cached_gain():
    return GAIN


def reads_everything(net, hidden):
    from tests.programs import support

    gain = GAIN + SETTINGS.gains["inner"][-1] + VARIABLE.get() + getattr(LOCAL, "gain", 0) + net.slotted.gain
    gain += getattr(net, f"extra{1}", 0) + getattr(net.first.weight, "gain", 0) + cached_gain() + support.WARM
    gain += sum(vars(net.options).values()) + next(iter(net.ordered.values())) + net.queue[0] + net.closure()
    gain += float(os.environ.get("TEST_GAIN", "0")) + torch.are_deterministic_algorithms_enabled()
    return F.softplus(gained(hidden)) * gain / 20 + net.table[int(net.first.weight.dtype == torch.float32)]


def reader():
    net, cell = Net(reads_everything), [1.0]
    net.slotted, net.options = Slotted(), types.SimpleNamespace(a=1.0)
    net.slotted.gain, net.queue = 1.0, collections.deque([1.0, 2.0])
    net.ordered, net.table = collections.OrderedDict(a=1.0, b=2.0), torch.arange(2.0)
    net.closure, net.cell = lambda: cell[0], cell
    return net


class Doubled(nn.Module):
    def forward(self, weight):
        return weight * 2


def doubling(*hook_arguments):
    return hook_arguments[-1] * 2


@contextlib.contextmanager
def set_then_reset(put, value, before):
    put(value)
    try:
        yield
    finally:
        put(before)


@contextlib.contextmanager
def other_cached_gain():
    with mock.patch.dict(globals(), GAIN=5.0):
        cached_gain.cache_clear()
        cached_gain()
    yield
    cached_gain.cache_clear()


# Each makes a change. It is undone afterwards if the function returns a context manager.
CHANGES = {
    "a weight": lambda net: net.first.weight.data.mul_(2),
    "a weight's memory": lambda net: setattr(net.first.weight, "data", torch.randn(6, 4)),
    "a weight, replaced": lambda net: setattr(net.first, "weight", nn.Parameter(torch.randn(6, 4))),
    "a weight's shape": lambda net: [setattr(p, "data", p.data[:1].clone()) for p in net.second.parameters()],
    "a weight's attribute": lambda net: setattr(net.first.weight, "gain", 3),
    "a bias, removed": lambda net: setattr(net.first, "bias", None),
    "a buffer": lambda net: net.shift.add_(1),
    "a buffer, replaced": lambda net: setattr(net, "shift", torch.randn(6)),
    "a plain tensor": lambda net: net.table.add_(1),
    "an attribute of torch's layer": lambda net: setattr(net.act, "negative_slope", 0.7),
    "a child": lambda net: setattr(net, "act", nn.Tanh()),
    "a parametrization": lambda net: parametrize.register_parametrization(net.first, "weight", Doubled()),
    "a class attribute": lambda net: mock.patch.object(Net, "scale", 3.0),
    "a class attribute, hidden": lambda net: setattr(net, "scale", 3.0),
    "a child's class": lambda net: setattr(net.act, "__class__", nn.Tanh),
    "a global": lambda net: mock.patch.dict(globals(), GAIN=5.0),
    "a global that hides a builtin": lambda net: mock.patch.dict(globals(), sum=lambda values: 9.0),
    "a list in a dict": lambda net: mock.patch.dict(SETTINGS.gains, inner=[1.0, 2.0, 7.0]),
    "a closure's list": lambda net: net.cell.insert(0, 4.0),
    "a slot": lambda net: setattr(net.slotted, "gain", 4.0),
    "a deque": lambda net: net.queue.rotate(),
    "an order": lambda net: net.ordered.move_to_end("a"),
    "a computed name": lambda net: setattr(net, "extra1", 4.0),
    "an attribute read through vars": lambda net: setattr(net.options, "unnamed", 4.0),
    "an imported name": lambda net: mock.patch("tests.programs.support.WARM", 9),
    "a default": lambda net: set_then_reset(
        functools.partial(setattr, gained, "__defaults__"), (3.0,), (1.0,)
    ),
    "a cached function": lambda net: other_cached_gain(),
    "a context variable": lambda net: set_then_reset(VARIABLE.set, 4.0, 1.0),
    "a thread's local": lambda net: mock.patch.object(LOCAL, "gain", 4.0, create=True),
    "the environment": lambda net: mock.patch.dict(os.environ, TEST_GAIN="4"),
    "a setting of torch": lambda net: set_then_reset(torch.use_deterministic_algorithms, True, False),
    "a hook": lambda net: net.register_forward_hook(doubling),
    "a hook on a child": lambda net: net.first.register_forward_hook(doubling),
    "a pre-hook on a child": lambda net: net.second.register_forward_pre_hook(lambda _, given: given[0] * 2),
    "a hook on all modules": lambda net: nn.modules.module.register_module_forward_hook(doubling),
    "a child's forward": lambda net: setattr(net.act, "forward", torch.sin),
    "a class's forward": lambda net: mock.patch.object(nn.LeakyReLU, "forward", lambda self, x: x.sin()),
    "a class's __call__": lambda net: mock.patch.object(nn.LeakyReLU, "__call__", lambda self, x: x.sin()),
    "a function": lambda net: mock.patch.object(F, "softplus", torch.cos),
    "a tensor's method": lambda net: mock.patch.object(torch.Tensor, "tanh", torch.Tensor.cos),
    "training mode": lambda net: net.train(),
    "a child's training mode": lambda net: net.drop.train(),
    "autocast": lambda net: torch.autocast("cpu"),
    "the default dtype": lambda net: set_then_reset(torch.set_default_dtype, torch.bfloat16, torch.float32),
}


@on_ranks(2)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_warm_calls_takes_effect(change):
    def script():
        net, x = reader(), torch.randn(5, 4)
        with gm.trace() as log:
            before = [net(x) for _ in range(WARM + 1)]
        assert len(log.replays) == 2 * gm.current_global_mode().is_enabled, log.refusals
        made = CHANGES[change](net)
        with made if hasattr(made, "__enter__") else contextlib.nullcontext(), gm.trace() as log:
            after = [net(x) for _ in range(WARM + 1)]
        assert log.replays or not gm.current_global_mode().is_enabled, log.refusals
        assert after[0].shape != before[0].shape or not torch.equal(after[0].float(), before[0])
        return before, after, net(x)

    with torch.no_grad():
        assert compare(script).split_fraction == 1


class Adapted(nn.Module):
    """A LoRA layer whose scale a call sets and takes back, as diffusers does."""

    def __init__(self):
        super().__init__()
        self.base, self.down, self.up = nn.Linear(4, 4), nn.Linear(4, 2), nn.Linear(2, 4)
        self.scaling = {"default": 1.0}

    def forward(self, x, options):
        scale = dict(options).pop("scale")
        self.scaling["default"] *= scale
        result = self.base(x) + self.up(self.down(x)) * self.scaling["default"]
        self.scaling["default"] /= scale
        return result.tanh()


@on_ranks(2)
def test_a_lora_scale_that_is_set_inside_or_between_calls():
    def script():
        net, x = Adapted(), torch.randn(4, 4)
        results = [net(x, {"scale": scale}) for scale in [0.5] * WARM + [2.0, 0.25, 4.0, 0.5]]
        net.scaling["default"] = 3.0
        return results, net(x, {"scale": 0.5}), net.scaling["default"]

    assert len(compare(script).replays) >= 2


def count(net, hidden):
    net.calls += 1
    return hidden * net.calls


def count_on_class(net, hidden):
    Net.scale += 1
    return hidden


def count_in_global(net, hidden):
    global GAIN
    GAIN += 1
    return hidden * GAIN


class Negated(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: -x)


EFFECTS = {
    "counter": (count, "it changes Net.calls"),
    "class counter": (count_on_class, "it changes Net.scale"),
    "global counter": (count_in_global, "GAIN"),
    "list": (lambda net, h: net.seen.append(len(h)) or h, "it changes Net.seen"),
    "kept tensor": (lambda net, h: setattr(net, "last", h) or h, "it changes Net.last"),
    "iterator": (lambda net, h: h * next(net.steps), "itertools.count"),
    "array": (lambda net, h: h * float(net.array.__iadd__(1)[0]), "ndarray"),
    "random": (lambda net, h: h * random.random(), "random()"),
    "numpy's random": (lambda net, h: h * np.random.rand(), "np.random.rand"),
    "clock": (lambda net, h: h * (time.time() > 0), "time.time()"),
    "print": (lambda net, h: print(end="") or h, "print()"),
    "from_numpy": (lambda net, h: h + torch.from_numpy(np.arange(6.0, dtype="float32")), "from_numpy"),
    "seed": (lambda net, h: torch.default_generator.manual_seed(1) and h, "Generator"),
    "tensor hook": (lambda net, h: h.register_hook(torch.neg) and h, "register_hook"),
    "checkpoint": (lambda net, h: checkpoint(torch.sin, h, use_reentrant=False), "checkpoint.py|test_guards"),
    "function": (lambda net, h: Negated.apply(h), "autograd.Function"),
    "gather": (lambda net, h: gm.gather(h), "gather"),
    "reshaped in place": (lambda net, h: h.unsqueeze_(0), "in place"),
}


@on_ranks(2)
@pytest.mark.parametrize("effect", EFFECTS)
def test_python_with_an_effect_really_runs_and_the_trace_says_why(effect):
    twist, reason = EFFECTS[effect]

    def script():
        random.seed(0), np.random.seed(0)
        net, x = Net(twist), torch.randn(5, 4)
        net.calls, net.seen, net.last, net.steps, net.array = 0, [], 0, itertools.count(), np.zeros(1)
        with mock.patch.object(Net, "scale", 1.0), mock.patch.dict(globals()):
            return [net(x * step) for step in range(8)], net.calls, net.seen, net.last, GAIN

    log = compare(script)
    assert not log.replays and log.split_fraction == 1
    assert log.refusals[0].module == "Net"
    assert any(part in log.refusals[0].reason for part in reason.split("|")), log.refusals


@on_ranks(2)
def test_the_largest_children_that_qualify_are_replayed():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.pair, self.calls = nn.Sequential(Net(), nn.Linear(2, 4), Net()), 0

        def forward(self, x):
            self.calls += 1
            return self.pair(x) * self.calls

    def script():
        net, x = Outer(), torch.randn(4, 4)
        return [net(x) for _ in range(8)]

    assert set(compare(script).replays) == {"Sequential"}


@on_ranks(2)
def test_a_child_that_recurs_within_one_call_is_replayed():
    class Loop(nn.Module):
        def forward(self, net, x):
            return [net(x + step) for step in range(6)]

    assert compare(lambda: Loop()(Net(), torch.randn(4, 4))).replays == ["Net"] * 3


@on_ranks(2)
def test_an_argument_that_the_module_remembers():
    def script():
        net, x = Net(), torch.randn(4, 4)
        net.known = weakref.ref(net)
        net.register_forward_pre_hook(lambda net, given: given[0] * (2 if net.known() is given[0] else 1))
        results = [net(x) for _ in range(WARM)]
        net.known = weakref.ref(x)
        return results, [net(given) for given in [x + 1] * WARM + [x] * WARM]

    assert compare(script).replays


@on_ranks(2)
def test_an_attribute_that_the_call_does_not_read_may_change():
    def script():
        net, x = Net(), torch.randn(4, 4)
        return [setattr(net, "step", step) or net(x) for step in range(8)]

    assert len(compare(script).replays) == 8 - WARM + 1


@on_ranks(2)
def test_a_warning_is_skipped_only_while_it_is_hidden():
    net, x = Net(lambda net, h: warnings.warn("old", stacklevel=1) or h), torch.randn(4, 4)
    with gm.global_mode(), gm.trace() as log, warnings.catch_warnings(record=True) as shown:
        for action in "default", "always":
            warnings.simplefilter(action)
            for _ in range(WARM + 1):
                net(x)
    assert log.replays == ["Net"] * 2 and len(shown) == 1 + WARM + 1


def attend(net, hidden):
    """Attention's kernel decides the strides, and they whether `flatten` copies and where draws land."""
    heads = torch.stack([hidden, hidden.sin(), hidden.cos()], 1).unflatten(2, (2, 3)).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads)
    mixed.flatten(1).mul_(2)
    return F.dropout(mixed).contiguous().view(-1, 3, 6).sum(1)


@on_ranks(2)
@pytest.mark.parametrize("has_programs", [True, False])
@pytest.mark.parametrize("order", [1, -1])
@torch.no_grad()
def test_another_attention_kernel_between_two_warm_calls(order, has_programs):
    def script():
        net, results = Net(attend), []
        for backend in [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION][::order]:
            with sdpa_kernel(backend):
                results += [net(torch.randn(4, 4)) for _ in range(WARM + 1)]
        return results

    log = compare(script, lambda: gm.global_mode(data_parallel=has_programs))
    assert bool(log.replays) == has_programs
