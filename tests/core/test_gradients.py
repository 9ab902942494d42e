"""A gradient is whole wherever it can be seen, and is never computed from overwritten values."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import globalmode as gm
from globalmode import global_mode, sbp
from tests.core.support import is_plain, same, spread
from tests.core.test_training import compare
from tests.harness import on_ranks

TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


def network(weights=None):
    """The middle weight is large enough for its gradient to live in a bucket."""
    model = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300), nn.Linear(300, 2))
    return spread(model, weights) if weights and gm.current_global_mode().is_enabled else model


def loss_of(model, look):
    """A loss whose backward pass calls `look` once the last two layers have their gradients."""
    hidden = model[0](torch.randn(6, 4))
    hidden.register_hook(lambda grad: look())
    return model[1:](hidden).square().sum()


@on_ranks(2, 3)
@pytest.mark.parametrize("weights", [None, sbp.broadcast])
@pytest.mark.parametrize("read", ["grad", "_grad"])
def test_a_hook_sees_other_layers_gradients_whole(weights, read):
    def program():
        model, seen = network(weights), []
        for _ in range(2):
            loss_of(
                model, lambda: seen.extend(getattr(p, read).clone() for p in model[1:].parameters())
            ).backward()
        return seen, [p.grad for p in model.parameters()]

    assert compare(program, **TOLERANCE).split_fraction == 1


@on_ranks(2)
@pytest.mark.parametrize("weights", [None, sbp.broadcast])
def test_a_hook_reads_and_changes_gradients_that_it_kept_from_an_earlier_pass(weights):
    def program():
        model, seen = network(weights), []
        loss_of(model, lambda: None).backward()
        kept = [p.grad for p in model[1:].parameters()]
        for look in (
            lambda: seen.extend(g.tolist() for g in kept),
            lambda: [g.mul_(0.5) for g in kept] and None,
        ):
            loss_of(model, look).backward()
        assert weights or all(map(is_plain, kept))
        return seen, kept

    compare(program, **TOLERANCE)


@on_ranks(2)
def test_gradients_that_are_views_of_one_flat_buffer():
    def program():
        model, seen = network(), []
        flat = torch.zeros(sum(p.numel() for p in model.parameters()))
        for p, part in zip(model.parameters(), flat.split([p.numel() for p in model.parameters()])):
            p.grad = part.view_as(p)
        loss_of(model, lambda: seen.append(flat.clone())).backward()
        return seen, flat

    compare(program, **TOLERANCE)


@on_ranks(2)
def test_kept_gradients_are_guarded_outside_a_block_too():
    def seen_by_hook(x):
        torch.manual_seed(0)
        layer, seen = nn.Linear(4, 2), []
        layer(x).sum().backward()
        kept, hidden = layer.weight.grad, x.detach().requires_grad_() * 1
        hidden.register_hook(lambda grad: seen.append(kept.clone()))
        layer(hidden).sum().backward()
        return seen

    x = torch.randn(6, 4)
    same(seen_by_hook(spread(x)), seen_by_hook(x))


@on_ranks(2)
def test_gradients_are_whole_after_a_backward_pass_that_failed():
    def program():
        model = network()
        with pytest.raises(ZeroDivisionError):
            loss_of(model, lambda: 1 / 0).backward()
        after_failure = [p.grad.clone() for p in model[1:].parameters()]
        with pytest.raises(ZeroDivisionError):
            loss_of(model, lambda: 1 / 0).backward()
        loss_of(model, lambda: None).backward()
        return after_failure, [p.grad for p in model.parameters()]

    compare(program, **TOLERANCE)
    assert "grad" not in vars(torch.Tensor)


@on_ranks(2)
def test_a_nested_pass_adds_a_plain_gradient_to_a_sum_that_is_under_way():
    def program():
        model, scale = network(), torch.ones((), requires_grad=True)
        penalty = checkpoint(
            lambda s: s * sum(p.square().sum() for p in model.parameters()), scale, use_reentrant=True
        )
        (model(torch.randn(6, 4)).sum() + penalty).backward()
        return [p.grad for p in model.parameters()]

    compare(program, **TOLERANCE)


def view_made_without_grad(x):
    with torch.no_grad():
        return [x.view(-1) for _ in range(2)][-1]  # the second comes from the fast path


WAYS_TO_OVERWRITE = {
    "the plain input": (lambda x: x, lambda x, used: x),
    "a view of it": (lambda x: x, lambda x, used: x[1]),
    "a view from the fast path": (spread, lambda x, used: view_made_without_grad(used)),
    "a local piece": (spread, lambda x, used: used.to_local()),
    "the source of from_local": (
        lambda x: gm.from_local(x, gm.placement("cpu"), sbp.split(0)),
        lambda x, used: x,
    ),
}


@on_ranks(2)
@pytest.mark.parametrize("way", WAYS_TO_OVERWRITE)
def test_an_input_that_is_overwritten_before_backward_is_an_error(way):
    convert, alias_of = WAYS_TO_OVERWRITE[way]
    layer, x = nn.Linear(2, 1), torch.ones(4, 2)
    used = convert(x)
    alias = alias_of(x, used)
    with global_mode():
        loss = layer(used).sum()
    alias.fill_(100)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_ranks(2)
def test_overwriting_either_side_of_to_or_a_data_parallel_result_is_an_error():
    everyone, weight = gm.placement("cpu"), torch.ones(2, requires_grad=True)
    model = gm.data_parallel(nn.Sequential(nn.Linear(2, 2), nn.Sigmoid()))
    for case in range(3):
        x = torch.ones(4, 2)
        with global_mode(everyone, sbp.split(0)):
            moved = x.to("cpu")
            result = [model(moved) for _ in range(2)][-1]
        loss, written = [(weight * moved, x), (weight * x, moved), (result * 1, result.detach())][case]
        written.fill_(100)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.sum().backward()


@on_ranks(2)
def test_a_write_through_data_is_no_error_as_in_torch():
    layer, x = nn.Linear(2, 1), torch.ones(4, 2)
    with global_mode():
        loss = layer(x).sum()
        x.data.mul_(1)
        loss.backward()
    assert layer.weight.grad.tolist() == [[4, 4]]


@on_ranks(2)
def test_profiling_some_steps_changes_nothing():
    def program():
        model = network()
        for step in range(20):
            with torch.profiler.profile() if step % 2 else contextlib.nullcontext() as profile:
                model(torch.randn(6, 4)).mean().backward()
            assert profile is None or any(event.key == "aten::addmm" for event in profile.key_averages())
        return [p.grad for p in model.parameters()]

    compare(program, **TOLERANCE)
