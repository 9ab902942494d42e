"""Memory that a global tensor hands out stays alive and right; saving and copying keep what is shared."""

import copy
import ctypes
import gc
import io

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.dlpack import from_dlpack, to_dlpack

import globalmode as gm
from globalmode import sbp
from tests.core.support import is_plain, own_rows, same, spread
from tests.harness import on_ranks

LAYOUTS = {
    "split": (None, sbp.split(0)),
    "columns": (None, sbp.split(1)),
    "broadcast": (None, sbp.broadcast),
    "partial": (None, sbp.partial_sum),
    "stage": ([1], sbp.broadcast),
    "split stage": ([1, 2], sbp.split(0)),
}


def placed(value, layout):
    ranks, entry = LAYOUTS[layout]
    return gm.to_global(value, gm.placement("cpu", ranks), entry)


def through_pointer(x):
    return np.ctypeslib.as_array((ctypes.c_float * x.numel()).from_address(x.data_ptr())).reshape(x.shape)


HANDLES = {
    "numpy": lambda x: x.numpy(),
    "data_ptr": through_pointer,
    "storage": lambda x: torch.empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape).numpy(),
    "capsule": lambda x: from_dlpack(to_dlpack(x)).numpy(),
    "protocol": np.from_dlpack,
}


@on_ranks(3)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_outlives_the_view_that_gave_it_and_follows_writes(layout):
    for name, handle in HANDLES.items():
        whole = torch.arange(12.0).view(4, 3)
        x = placed(whole.clone(), layout)
        memory = handle(x[1:])
        gc.collect(0)
        litter = [torch.full((12,), -1.0) for _ in range(50)]
        assert memory.tolist() == whole[1:].tolist(), name
        x.mul_(2)
        assert memory.tolist() == (whole[1:] * 2).tolist(), name
        if memory.flags.writeable:
            memory[0] = 7
            assert x[1].tolist() == [7] * 3, name
        assert litter[0].eq(-1).all()


@on_ranks(2)
def test_a_pointer_to_split_rows_is_a_fallback_and_native_code_gets_an_error():
    x = spread(torch.ones(4, 2))
    with torch._C.DisableTorchFunction(), pytest.raises(RuntimeError, match="data pointer"):
        torch._C.TensorBase.data_ptr(x)  # as a C++ extension asks
    with gm.trace() as log:
        x.data_ptr(), x.data_ptr()
    assert [fallback.op for fallback in log.fallbacks] == ["Tensor.data_ptr"]


@on_ranks(3)
@pytest.mark.parametrize("layout", ["split", "stage", "split stage"])
def test_savers_that_read_memory_write_the_weights_on_every_rank(layout):
    layer, x = nn.Linear(5, 7), torch.randn(2, 5)
    expected, state = layer(x), copy.deepcopy(layer.state_dict())
    before = placed(layer, layout).weight.global_layout
    for script in torch.jit.script(layer), torch.jit.trace(layer, x, check_trace=False):
        torch.jit.save(script, file := io.BytesIO())
        same(torch.jit.load(io.BytesIO(file.getvalue()))(x), expected)
    assert layer.weight.global_layout == before
    same(layer(x), expected)
    same(safetensors.torch.load(safetensors.torch.save(layer.state_dict())), state)


@on_ranks(2)
def test_a_traced_function_is_saved_with_its_global_constants():
    table = torch.randn(4, 2)
    constant = spread(table)
    function = torch.jit.trace(lambda x: x + constant, torch.ones(4, 2), check_trace=False)
    same(torch.jit.load(io.BytesIO(function.save_to_buffer()))(table), table * 2)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@on_ranks(3)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("duplicate", [reloaded, copy.deepcopy])
def test_views_are_still_views_after_saving_or_copying(layout, duplicate):
    def program(x):
        x.note = "kept"
        views = duplicate([x[3], x, x.t(), x.diagonal(), x[:1].expand(2, 3), x.detach()])
        views[1].add_(100)
        views[0].neg_()
        assert views[1].note == "kept"
        return x, views, [(view.stride(), view.storage_offset()) for view in views]

    whole = torch.arange(12.0).view(4, 3)
    same(program(placed(whole.clone(), layout)), program(whole))


@on_ranks(2)
def test_tied_weights_are_saved_once_and_a_copy_stays_split():
    model = nn.Sequential(nn.Embedding(1000, 10), nn.Linear(10, 1000, bias=False))
    model[1].weight = model[0].weight
    first, second = reloaded(spread(model).state_dict()).values()
    assert is_plain(first) and first.data_ptr() == second.data_ptr()
    with gm.trace() as log:
        twin = copy.deepcopy(model)
    assert twin[0].weight is twin[1].weight and isinstance(twin[0].weight, nn.Parameter)
    assert len(twin[0].weight.to_local()) == own_rows(1000) and not log.collectives


@on_ranks(2)
def test_a_second_save_holds_the_new_values_while_the_first_is_still_held():
    x = spread(torch.zeros(4, 2))
    held = x.__reduce_ex__(2)
    x += 1
    assert held and reloaded(x).eq(1).all()


@on_ranks(2)
def test_a_copy_of_a_plain_tensor_and_its_global_alias_still_share():
    plain = torch.zeros(4, 2)
    with gm.global_mode(gm.placement("cpu"), sbp.split(0)):
        alias = plain.to("cpu")
    alias_copy, plain_copy = copy.deepcopy([alias, plain])
    alias_copy += 1
    assert plain_copy.eq(1).all() and not plain.any() and not alias.any()
