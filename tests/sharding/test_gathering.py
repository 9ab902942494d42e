"""What each rank stores, when weights travel, and what a weight that was gathered ahead assumes."""

import copy
import functools
import gc
from collections import Counter

import pytest
import torch
from torch import nn

import globalmode as gm
from globalmode import sbp
from tests.core.support import is_plain, own_rows, same
from tests.harness import on_leader, on_ranks
from tests.sharding.scenarios import STEPS, Language, loss_of, train

LAYERS = 100  # so that a group has two of them


def stack():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(6, 6, bias=False) for _ in range(LAYERS)))
    for layer in model:
        nn.init.orthogonal_(layer.weight)
    return model


def traffic(log):
    """The bytes that this rank sent for weights: at their use, ahead of it, and as gradients."""
    sent = Counter()
    for each in log.collectives:
        if "sharded" in each.detail:
            sent["ahead" if "ahead" in each.detail else each.name] += each.bytes_sent
    return sent


@on_ranks(2, 3)
def test_each_rank_stores_a_slice_of_weights_gradients_and_state():
    model = Language()
    before, optimizer = list(model.parameters()), torch.optim.AdamW(model.parameters())
    assert gm.shard_weights(model) is model
    assert all(p is q and isinstance(p, nn.Parameter) for p, q in zip(model.parameters(), before))
    assert model.head.weight is model.tokens.weight
    with gm.global_mode(), gm.trace() as log:
        train(model, optimizer)
    assert log.replays and not log.fallbacks
    resumed = torch.optim.AdamW(model.parameters())
    resumed.load_state_dict(gm.gather(optimizer.state_dict()))
    for p, twin in zip(model.parameters(), copy.deepcopy(model).double().parameters()):
        (dim,) = p.global_layout.cuts
        for tensor in p, p.grad, twin, optimizer.state[p]["exp_avg"], resumed.state[p]["exp_avg_sq"]:
            held = tensor.to_local().untyped_storage().nbytes()
            assert held == tensor.nbytes // p.shape[dim] * own_rows(p.shape[dim])
    with gm.trace() as log:
        optimizer.step()
    assert not log.collectives


@on_ranks(2)
def test_small_weights_and_buffers_stay_plain():
    model = gm.shard_weights(nn.Sequential(nn.Linear(2048, 8), nn.BatchNorm1d(8)))
    assert [name for name, t in model.state_dict().items() if not is_plain(t)] == ["0.weight"]


def check_traffic(replays, dtype=torch.float32):
    model, ranks = gm.shard_weights(stack()), gm.world_size()
    once = LAYERS * 6 * 6 * 4 * (ranks - 1) // ranks

    def loss(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype is torch.bfloat16):
            return model(torch.randn(6, 6, requires_grad=True)).square().mean()

    with gm.global_mode(data_parallel=replays):
        train(model, loss=loss, steps=4)
        with gm.trace() as log:
            train(model, loss=loss, steps=1)
    sent = traffic(log)
    assert bool(log.replays) == replays and log.split_fraction == 1
    assert sent["reduce_scatter"] in (once, once * dtype.itemsize // 4)
    once = once * dtype.itemsize // 4
    assert sent["ahead"] + sent["all_gather"] == 2 * once  # The backward pass has kept none.
    assert sent["all_gather"] <= 0.03 * once


@on_ranks(3)
@pytest.mark.parametrize("replays", [False, True])
def test_weights_are_gathered_ahead_in_both_passes(replays):
    check_traffic(replays)


@on_leader(2)
@pytest.mark.parametrize("replays", [False, True])
def test_weights_are_gathered_ahead_under_a_leader(replays):
    check_traffic(replays)


@on_ranks(2)
@pytest.mark.parametrize("replays", [False, True])
def test_autocasts_copies_travel_ahead_and_in_half_precision(replays):
    check_traffic(replays, dtype=torch.bfloat16)


@on_ranks(2)
@pytest.mark.parametrize("changed", ["weight", "cast", "weight's piece"])
def test_a_cast_counts_as_its_weight_only_while_both_are_unchanged(changed):
    x = torch.randn(6, 6, dtype=torch.float64)

    def run(model):
        results = []
        for step in range(6):
            if step == 4 and changed == "weight's piece":
                through_one_piece(model)
            first, *casts = [layer.weight.double() for layer in model]
            if step == 4 and changed != "weight's piece":
                (first if changed == "cast" else model[0].weight).mul_(2)
            results.append(functools.reduce(nn.functional.linear, [first, *casts], x))
        return results

    with torch.no_grad():
        expected = run(stack())
        with gm.global_mode(), gm.trace() as log:
            same(run(gm.shard_weights(stack())), expected)
    assert traffic(log)["ahead"]


def through_one_piece(model):
    weight = model[0].weight
    if is_plain(weight) or gm.rank() == 0:
        (weight if is_plain(weight) else weight.to_local())[0].zero_()


def replace_layer(model):
    model[0] = copy.deepcopy(model[1])
    gc.collect()


CHANGES = {
    "in place": lambda model: model[0].weight.mul_(2),
    "data": lambda model: model[0].weight.data[2:4].zero_(),
    "new data": lambda model: setattr(model[0].weight, "data", model[1].weight.data * 2),
    "loaded": lambda model: model[0].load_state_dict({"weight": torch.eye(6)}),
    "numpy": lambda model: model[0].weight.detach().numpy().fill(0.25),
    "one rank's piece": through_one_piece,
    "another layer": replace_layer,
    "another order": lambda model: model.insert(0, model[5]),
}


def check_change(name):
    x = torch.randn(6, 6)

    def run(model):
        results = [model(x) for _ in range(5)]
        with gm.trace() as log:
            model(x)
        CHANGES[name](model)
        return [*results, *(model(x) for _ in range(3))], log

    with torch.no_grad():
        expected, _ = run(stack())
        with gm.global_mode():
            actual, log = run(gm.shard_weights(stack()))
    assert traffic(log)["ahead"] and not traffic(log)["all_gather"]  # so the first layer was waiting
    same(actual, expected, atol=1e-4, rtol=1e-4)


@on_ranks(2)
@pytest.mark.parametrize("name", CHANGES)
def test_a_weight_changes_after_it_was_gathered_ahead(name):
    check_change(name)


@on_leader(2)
@pytest.mark.parametrize("name", ["in place", "numpy", "one rank's piece", "another layer"])
def test_a_weight_changes_under_a_leader(name):
    check_change(name)


def check_error_in_one_ranks_rows():
    def run(model):
        train(model, steps=STEPS)
        with pytest.raises(IndexError):
            model(torch.tensor([[1, 2, 3, 4]] * 4 + [[1, 2, 3, 99]])).sum().item()
        return train(model, steps=2)

    torch.manual_seed(0)
    expected = run(Language())
    torch.manual_seed(0)
    with gm.global_mode():
        same(run(gm.shard_weights(Language())), expected, atol=1e-4, rtol=1e-4)


@on_ranks(2)
def test_training_goes_on_after_an_error():
    check_error_in_one_ranks_rows()


@on_leader(2)
def test_training_goes_on_after_a_followers_error():
    check_error_in_one_ranks_rows()


@on_ranks(2)
def test_a_write_between_forward_and_backward_is_torchs_error():
    model = gm.shard_weights(Language())
    with gm.global_mode():
        for _ in range(STEPS):
            with gm.trace() as log:
                loss = loss_of(model)
            with torch.no_grad():
                model.blocks[2].down.weight.add_(0.1)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
    assert log.replays


@on_ranks(3)
def test_a_stage_is_sharded_over_its_own_ranks():
    torch.manual_seed(0)
    expected = train(Language(), steps=2)
    torch.manual_seed(0)
    model = gm.shard_weights(gm.to_global(Language(), gm.placement("cpu", [1, 2])))
    assert model.tokens.weight.sbp == (sbp.split(0),)
    assert model.tokens.weight.to_local().numel() == [0, 70, 60][gm.rank()]
    with gm.global_mode():
        same(train(model, steps=2), expected, atol=1e-4, rtol=1e-4)


@on_ranks(1)
def test_one_rank_and_wrong_arguments():
    assert all(map(is_plain, gm.shard_weights(Language()).parameters()))
    for wrong in torch.ones(2), "unet", [], None:
        with pytest.raises(TypeError, match=r"shard_weights\(\) found no module"):
            gm.shard_weights(wrong)
