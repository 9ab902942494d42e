"""A weight reaches the followers once, and again whenever it has changed, however that was done."""

import ctypes
import gc
import os
import threading
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.dlpack import to_dlpack

import globalmode as gm
from globalmode import sbp
from globalmode.leader import freshness
from tests.core.support import same, spread
from tests.harness import on_leader
from tests.leader.support import bytes_sent, on_each_rank
from tests.programs.support import WARM

WIDTH = 128
WEIGHT = WIDTH * WIDTH * 4


def stack():
    return nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))


def fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], 0.1, fused=True).step()


def in_thread(weight):
    thread = threading.Thread(target=weight.data.neg_)
    thread.start()
    thread.join()


def through_pointer(weight):
    ctypes.memset(weight.data_ptr(), 0, weight.nbytes)


# Each is called before the weight is first sent, and returns what changes it afterwards.
WRITES = {
    "in place": lambda w: w.detach().neg_,
    "data": lambda w: lambda: w.data.copy_(torch.randn_like(w)),
    "new data": lambda w: lambda: setattr(w, "data", -w.data),
    "one element of a view": lambda w: w.data[5, 7:8].add_(9).neg_,
    "fused optimizer": lambda w: lambda: fused_step(w),
    "another thread": lambda w: lambda: in_thread(w),
    "a new NumPy alias": lambda w: lambda: w.detach().numpy().fill(0),
    "an old NumPy alias": lambda w: partial(w.detach().numpy().fill, 0),
    "an old DLPack alias": lambda w: partial(np.from_dlpack(w.detach()).fill, 0),
    "an old capsule": lambda w: torch.from_dlpack(to_dlpack(w.detach())).zero_,
    "a new pointer": lambda w: lambda: through_pointer(w),
    "shared memory": lambda w: w.share_memory_().data.neg_,
}


@on_leader(2)
@pytest.mark.parametrize("replays", [False, True])
@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
def test_a_weight_is_sent_once_and_again_after_a_write(write, replays):
    net, x = stack(), torch.randn(4, WIDTH)
    change = WRITES[write](net[2].weight)

    def weights_sent():
        return bytes_sent(lambda: net(x), data_parallel=replays) // WEIGHT

    assert [weights_sent() for _ in range(WARM + 1)] == [3] + [0] * WARM
    change()
    assert [weights_sent(), weights_sent()] == [1, 0]


@on_leader(2)
@torch.no_grad()
def test_weights_that_swap_their_memory():
    net, x = stack(), torch.randn(4, WIDTH)
    flat = torch.randn(2, WIDTH, WIDTH) / 9
    for step in range(WARM + 3):
        net[0].weight.data, net[2].weight.data = net[2].weight.data, net[0].weight.data
        net[4].weight.data = flat[step % 2]
        assert bytes_sent(lambda: net(x)) < WEIGHT or step == 0


@on_leader(2)
@torch.no_grad()
def test_memory_that_numpy_or_a_file_owns(tmp_path):
    save_file({"weight": torch.randn(WIDTH, WIDTH)}, tmp_path / "weights")
    np.save(tmp_path / "array.npy", np.ones((WIDTH, WIDTH), np.float32))
    array, x = np.load(tmp_path / "array.npy", mmap_mode="c"), torch.randn(4, WIDTH)
    loaded, mapped = nn.Parameter(load_file(tmp_path / "weights")["weight"]), torch.from_numpy(array)

    def weights_sent():
        return bytes_sent(lambda: F.linear(F.linear(x, loaded), mapped) / WIDTH) // WEIGHT

    assert [weights_sent(), weights_sent()] == [2, 0]
    assert freshness.stamp_of(loaded).is_armed  # It needs no checksum at each call.
    array[3] = 2
    assert weights_sent() == 1
    loaded.data.neg_()
    assert weights_sent() == 1


@on_leader(2)
def test_statistics_that_all_ranks_update_and_the_script_puts_back():
    norm, x = nn.BatchNorm1d(2048), torch.randn(6, 2048) + 5
    mean = np.zeros(2048, np.float32)
    norm.running_mean, norm.running_var = torch.from_numpy(mean), torch.ones(2048)
    norm(spread(x))
    mean.fill(0)
    same(norm.eval()(spread(x)), norm(x))


class Merged(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.down, self.up = nn.Parameter(torch.randn(WIDTH, 2)), nn.Parameter(torch.randn(WIDTH, 2))

    def forward(self, x):
        return F.linear(x, self.weight + 0.1 * (self.up @ self.down.T), self.bias)


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


DERIVING = {
    "weight_norm by a hook": lambda: nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "pruning": lambda: prune.l1_unstructured(nn.Linear(WIDTH, WIDTH), "weight", 0.5),
    "merged LoRA": Merged,
    "attention": lambda: SelfAttention(WIDTH, 2),
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
}


@on_leader(2)
@pytest.mark.parametrize("setting", ["no_grad", "autocast", "frozen under autocast"])
@pytest.mark.parametrize("kind", DERIVING)
def test_followers_derive_what_comes_from_weights(kind, setting):
    with warnings.catch_warnings(action="ignore"):
        layer, is_frozen = DERIVING[kind](), setting.startswith("frozen")
    x = torch.randn(2, 2, WIDTH, requires_grad=is_frozen)
    layer.requires_grad_(not is_frozen)

    def call():
        with torch.autocast("cpu", enabled="autocast" in setting), torch.set_grad_enabled(is_frozen):
            return layer(x)

    for _ in range(2):
        sent = [bytes_sent(call, data_parallel=False) for _ in range(3)]
        assert sent[0] >= WEIGHT > 4 * max(sent[1:])
        for weight in layer.parameters():
            weight.data.mul_(-1.5)


@on_leader(2)
@pytest.mark.parametrize("change", ["the weight", "the result", "a step between", "the weight is gone"])
@torch.no_grad()
def test_a_derived_tensor_whose_recipe_no_longer_holds(change):
    weight, x = nn.Parameter(torch.randn(WIDTH, WIDTH)), torch.randn(4, WIDTH)
    with gm.global_mode():
        doubled = weight * 2
        if change == "a step between":
            doubled.data.neg_()
        derived = doubled + 1
        if change == "the weight is gone":
            del weight
        elif change != "a step between":
            (weight if change == "the weight" else derived).data.neg_()
    bytes_sent(lambda: F.linear(x, derived))


@on_leader(2, 3)
@torch.no_grad()
def test_a_follower_gets_only_its_rows_of_a_batch():
    net, data = stack(), torch.randn(4, 1200, WIDTH)
    bytes_sent(lambda: net(data[0]))
    share = data[0].nbytes * (gm.world_size() - 1) // gm.world_size()
    assert [bytes_sent(lambda: net(batch)) for batch in (*data, data[0])] == [share] * 5  # noqa: B023


@on_leader(2)
@pytest.mark.parametrize("rows", [4, 4096])
def test_a_write_through_numpy_reaches_the_followers(rows):
    whole, everyone = torch.zeros(rows, 2), gm.placement("cpu")
    x, ones = spread(whole), spread(torch.ones(rows, 2))
    with gm.global_mode(everyone, sbp.split(1)):
        mirror = whole.to("cpu")
    array = x.numpy()
    for value in 1, 2, 2:
        array[:], whole.numpy()[:] = value, value
        assert (x * ones).sum().item() == (mirror * ones).sum().item() == 2 * rows * value
        x.add_(1), mirror.add_(1)
    x.data = whole
    (x * ones).sum()
    whole.data.fill_(7)
    assert (x * ones).sum().item() == 14 * rows


def held_by_followers():
    gc.collect()
    return on_each_rank(lambda: sum(type(each).__name__ in ("Copy", "Shard") for each in gc.get_objects()))[1]


@on_leader(2)
def test_followers_drop_what_the_leader_has_dropped():
    before, net = held_by_followers(), stack()
    with gm.global_mode():
        for rows in range(2, 12):
            net(torch.randn(rows, WIDTH)).sum().backward()
    assert held_by_followers() >= before + 6
    net.double()  # Its programs live on, but the weights that they were given do not.
    assert held_by_followers() <= before


@on_leader(2)
@torch.no_grad()
def test_verifying_finds_a_write_through_a_pointer_that_was_kept():
    net, x = stack(), torch.randn(4, WIDTH)
    pointer = net[2].weight.data_ptr()
    os.environ["GLOBALMODE_VERIFY_COPIES"] = "1"
    for _ in range(WARM):
        bytes_sent(lambda: net(x))
    ctypes.memset(pointer, 0, 64)
    with pytest.raises(gm.GlobalModeError, match=r"copy .* is stale.*data_ptr"):
        bytes_sent(lambda: net(x))
    net[2].weight.data_ptr()
    bytes_sent(lambda: net(x))
