"""The commands are the only way into the engine: a record of them is enough to repeat a program's work."""

import copy
import io
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import globalmode as gm
from globalmode import global_mode, sbp
from globalmode.comm import agreement, tracing
from globalmode.comm.agreement import digest
from globalmode.comm.link import Link
from globalmode.engine import commands
from tests.core.support import spread
from tests.harness import on_ranks


def inference():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 2, 3, padding=2))
    with global_mode(), torch.no_grad():
        latents = model(torch.randn(3, 2, 6, 6))
        for _ in range(3):
            plain, guided = model(torch.cat([latents] * 2)).chunk(2)
            latents = latents + 0.1 * (plain + 2 * (guided - plain)) + torch.randn_like(latents)
        latents.numpy()


def training():
    model = nn.Sequential(nn.Embedding(9, 300), nn.Linear(300, 300), nn.BatchNorm1d(300), nn.Linear(300, 3))
    model[1].weight.register_hook(lambda grad: grad * 2)
    model[3].bias.register_post_accumulate_grad_hook(lambda bias: None)
    with global_mode():
        for _ in range(2):
            tokens = spread(torch.randint(9, (5,)))
            loss = F.cross_entropy(model(tokens), tokens % 3)
            loss.backward()
            loss.item()


def global_weights():
    layer = gm.to_global(nn.Linear(4, 6), sbp=sbp.broadcast)
    optimizer = torch.optim.Adam(layer.parameters())
    for _ in range(2):
        layer(spread(torch.randn(5, 4))).square().mean().backward()
        optimizer.step()
    torch.save(copy.deepcopy(layer).state_dict(), io.BytesIO())


def layouts_and_views():
    everyone = gm.placement("cpu")
    with global_mode(everyone, sbp.split(0)):
        x = torch.arange(24.0).view(6, 4) + torch.ones(6, 4) + torch.randn(6, 4)
    x.diagonal().add_(1)
    x[4].mul_(2)
    x.data = x.flip(0)
    own = x.to_global(sbp=sbp.split(1)).to_local()
    y = gm.from_local(own * 2, everyone, sbp.split(1))
    repr(y.to_global(gm.placement("cpu", [1]), sbp.broadcast).cumsum(0))
    gm.gather(torch.linalg.det(y[:4]))
    y[y > 5].tolist()


PROGRAMS = [inference, training, global_weights, layouts_and_views]


def without_lines(log):
    return (
        [(c.name, c.detail, c.bytes_sent) for c in log.collectives],
        [f.op for f in log.fallbacks],
        log.flops,
    )


@dataclass
class Handle:
    """Stands for a global tensor by its shard, since one tensor may have several Python objects in turn."""

    shard: object


def frozen(values):
    def freeze(value):
        if isinstance(value, gm.GlobalTensor):
            return Handle(value._shard)
        return value.detach().clone() if isinstance(value, torch.Tensor) else value

    return tree_map(freeze, values)


@on_ranks(2, 3)
@pytest.mark.parametrize("program", PROGRAMS)
def test_repeating_the_commands_gives_the_same_collectives_and_values(program):
    record = []

    def keep(command):
        rng_state, args = torch.get_rng_state(), frozen(command.args)
        result = command.run()
        if not isinstance(result, commands.Declined):  # then its ops follow
            record.append((command._replace(args=args), rng_state, frozen((result, command.args))))
        return result

    with gm.trace() as first, commands.intercepted(keep):
        program()

    twins, values_read = {}, 0
    with gm.trace() as second, torch.no_grad():
        for command, rng_state, outcome in record:
            torch.set_rng_state(rng_state)
            args = tree_map(lambda v: twins[v.shard] if isinstance(v, Handle) else v, command.args)
            if command.name == "deep_copy":  # the memo holds the first run's copies
                args, outcome = (args[0], {}), outcome[:1]
            result = command._replace(args=args).run()
            pairs = zip(tree_leaves(outcome), tree_leaves((result, args)))
            twins.update({old.shard: new for old, new in pairs if isinstance(old, Handle)})
            if command.name == "read":
                torch.testing.assert_close(result, outcome[0], rtol=0, atol=0)
                values_read += 1
    assert first.collectives and without_lines(second) == without_lines(first)
    assert values_read


@on_ranks(2)
@pytest.mark.parametrize("program", PROGRAMS)
def test_nothing_is_sent_hashed_or_traced_outside_a_command(program):
    running, outside = [], []

    def run(command):
        running.append(command)
        try:
            return command.run()
        finally:
            running.pop()

    def watched(owner, name):
        function = getattr(owner, name)

        def call(*args, **kwargs):
            outside.extend([] if running else [name])
            return function(*args, **kwargs)

        return mock.patch.object(owner, name, call)

    def between_commands(command):
        outside.extend(["digest"] if digest.signature("") != last[0] else [])
        result = run(command)
        last[0] = digest.signature("")
        return result

    last = [digest.signature("")]
    with (
        watched(Link, "post"),
        watched(Link, "transfer"),
        watched(tracing.Trace, "add"),
        gm.trace() as log,
        commands.intercepted(between_commands),
    ):
        program()
    assert log.collectives and outside == []
    agreement.check()


@on_ranks(2)
def test_no_property_communicates():
    x = spread(torch.randn(6, 4, dtype=torch.complex64))
    names = [
        name for name in dir(x) if not name.startswith("_") and not callable(getattr(type(x), name, len))
    ]
    assert {"shape", "sbp", "T", "real", "data", "grad"} <= set(names)
    for tensor in x, x.diagonal(), x.sum(0):
        with mock.patch.object(Link, "post", side_effect=AssertionError("it communicated")):
            for name in set(names) - {"volatile"}:
                if tensor.ndim == 2 or name not in ("H", "mH", "mT"):
                    getattr(tensor, name)


@on_ranks(2)
def test_only_outermost_commands_are_handed_over():
    x, outer, inner = spread(torch.randn(6, 4, requires_grad=True)), [], []
    with (
        commands.intercepted(lambda command: (outer.append(command.name), command.run())[1]),
        commands.intercepted(lambda command: (inner.append(command.name), command.run())[1]),
    ):
        x.var(0)  # a decomposition, which runs several ops
    x.var(0)
    assert outer == inner == ["call_function", "run_op"]
