import collections
import copy
import dataclasses
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import globalmode as gm
from globalmode import sbp
from tests.core.support import is_plain, own_rows, partial, same, spread
from tests.harness import on_ranks


@on_ranks(1, 2, 3, 4)
@pytest.mark.parametrize("rows", [0, 1, 3, 5])
def test_a_fresh_split_is_cut_like_tensor_split(rows):
    whole = torch.randn(rows, 2)
    x = spread(whole)
    assert (x.shape, x.sbp, x.placement) == (whole.shape, (sbp.split(0),), gm.placement("cpu"))
    assert torch.equal(x.to_local(), whole.tensor_split(gm.world_size())[gm.rank()])
    same(x, whole)


@on_ranks(3)
def test_the_first_rank_wins():
    same(spread(torch.full((4,), gm.rank() + 1.0)), torch.ones(4))
    on_later_ranks = gm.to_global(torch.full((4,), gm.rank()), gm.placement("cpu", [2, 1]), sbp.broadcast)
    same(on_later_ranks, torch.full((4,), 2))
    assert on_later_ranks.to_local().numel() == (0 if gm.rank() == 0 else 4)


@on_ranks(2)
@pytest.mark.parametrize("layout", [sbp.split(0), sbp.broadcast, sbp.partial_sum])
def test_conversions_copy(layout):
    whole = torch.ones(4)
    x = spread(whole, layout)
    x.add_(1)
    gm.gather(x).add_(1)
    x.to_global(sbp=sbp.split(0) if layout == sbp.broadcast else sbp.broadcast).add_(1)
    same(x, torch.full((4,), 2.0))
    assert whole.tolist() == [1, 1, 1, 1]


@on_ranks(3)
def test_uneven_pieces_join_and_stay_as_they_are():
    piece = torch.full(([4, 0, 1][gm.rank()], 2), float(gm.rank()))
    x = gm.from_local(piece, gm.placement("cpu"), sbp.split(0))
    same(x, torch.tensor([0.0, 0, 0, 0, 2])[:, None].expand(5, 2))
    assert (x @ torch.ones(2, 3)).to_local().shape == (len(piece), 3)
    piece += 1
    assert x.sum().item() == 14


@on_ranks(2)
def test_gradients_pass_through_pieces():
    piece = torch.ones(gm.rank() + 1, requires_grad=True)
    x = gm.from_local(piece, gm.placement("cpu"), sbp.split(0))
    (x * torch.tensor([1.0, 2, 3])).sum().backward()
    assert piece.grad.tolist() == [[1], [2, 3]][gm.rank()]

    whole = torch.ones(3, requires_grad=True)
    (spread(whole).to_local() * (gm.rank() + 1)).sum().backward()
    assert is_plain(whole.grad) and whole.grad.tolist() == [1, 1, 2]


@dataclasses.dataclass(frozen=True)
class Batch:
    x: object
    name: str


Pair = collections.namedtuple("Pair", "first second")


@on_ranks(2)
def test_containers_keep_their_types():
    x = torch.arange(4.0)
    converted = spread({"a": [Pair(x, 3)], "b": Batch(x * 2, "b"), "step": torch.tensor(1)})
    assert converted["a"][0].first.sbp == (sbp.split(0),) and converted["step"].sbp == (sbp.broadcast,)
    back = gm.gather(converted)
    assert is_plain(back["b"].x) and back["b"].x.tolist() == [0, 2, 4, 6]
    assert (back["a"][0].second, back["b"].name) == (3, "b")


@on_ranks(2)
@pytest.mark.parametrize("has_run", [False, True])
def test_a_module_is_converted_in_place_and_keeps_its_optimizer_and_ties(has_run):
    torch.manual_seed(gm.rank())
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    reference[1].weight = reference[0].weight

    live_graph = model(torch.ones(1, 3, requires_grad=True)) if has_run else None
    assert spread(model, sbp.broadcast) is model
    del live_graph
    assert isinstance(model[0].weight, gm.GlobalTensor) and model[1].weight is model[0].weight
    x = torch.randn(5, 3)
    model(spread(x)).square().sum().backward()
    optimizer.step()
    reference(x).square().sum().backward()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()
    assert model[0].weight.grad.sbp == (sbp.broadcast,)
    same(model.state_dict(), reference.state_dict())
    same(copy.deepcopy(model).double().state_dict(), reference.double().state_dict())


@on_ranks(2, 3)
@pytest.mark.parametrize("convert", [spread, partial, lambda t: spread(t, sbp.split(1))])
def test_reading_gives_the_whole_value(convert):
    whole = torch.arange(12.0).view(3, 4)
    x = convert(whole)
    assert (repr(x), str(x), f"{x}", x.tolist()) == (repr(whole), str(whole), f"{whole}", whole.tolist())
    assert (f"{x.sum():.2f}", x.sum().item(), int(x[2, 3]), bool(x[0, 0]), len(x)) == (
        "66.00",
        66,
        11,
        False,
        3,
    )
    assert [row.tolist() for row in x] == whole.tolist()
    assert torch.equal(x, whole) and torch.allclose(whole, x) and 5.0 in x
    assert torch.tensor([x[0, 1], x[2, 0]]).tolist() == [1, 8]
    loaded = pickle.loads(pickle.dumps(x))
    assert is_plain(loaded) and torch.equal(loaded, whole)
    assert np.array_equal(np.asarray(x), whole) and np.array_equal(convert(whole).numpy(), whole)


@on_ranks(2)
def test_printing_shows_the_graph_as_in_one_process():
    whole = torch.randn(3, 2, requires_grad=True)
    assert repr(spread(whole) * 2) == repr(whole * 2)
    assert repr(spread(whole.detach()).requires_grad_()) == repr(whole)
    with pytest.raises(RuntimeError, match="requires grad"):
        spread(whole).numpy()


@on_ranks(2)
def test_saved_files_hold_plain_tensors():
    from safetensors.torch import load, save

    whole = torch.randn(3, 4)
    file = io.BytesIO()
    torch.save({"x": spread(whole), "layer": spread(nn.Linear(2, 3)).state_dict()}, file)
    assert b"globalmode" not in file.getvalue()
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True)["x"], whole)
    assert torch.equal(load(save({"x": spread(whole)}))["x"], whole)


@on_ranks(2)
def test_bad_layouts_name_the_value_and_the_way_out():
    everyone, x = gm.placement("cpu"), torch.zeros(3, 2)
    with pytest.raises(
        gm.LayoutError, match=r"split\(2\) does not fit a tensor of shape \[3, 2\].*broadcast"
    ):
        gm.to_global(x, everyone, sbp.split(2))
    with pytest.raises(gm.LayoutError, match=r"has 2 entries.*has 1 axis.*one sbp per axis"):
        gm.to_global(x, everyone, (sbp.split(0), sbp.broadcast))
    with pytest.raises(gm.LayoutError, match=r"auto is for global_mode"):
        gm.to_global(x, everyone, sbp.auto)
    with pytest.raises(gm.PlacementError, match=r"'cpu' is not a placement.*gm.placement"):
        gm.to_global(x, "cpu", sbp.broadcast)
    with pytest.raises(gm.LayoutError, match=r"rank 0: float32\[2, 1\], rank 1: float32\[2, 2\]"):
        gm.from_local(torch.zeros(2, gm.rank() + 1), everyone, sbp.split(0))
    with pytest.raises(gm.LayoutError, match=r"passed a GlobalTensor.*global_mode\(False\)"):
        gm.from_local(spread(x), everyone, sbp.split(0))


@on_ranks(3)
def test_an_op_without_a_rule_is_a_recorded_fallback():
    whole = torch.rand(5, 3)
    x = spread(whole)
    with gm.trace() as log:
        counts = torch.histc(x, bins=4)
    same(counts, torch.histc(whole, bins=4))
    (fallback,) = log.fallbacks
    assert "histc" in fallback.op and fallback.source.file == __file__
    assert log.bytes_sent == own_rows(5) * 3 * 4 * 2


def test_importing_changes_nothing_in_torch():
    program = """
import torch
before = dict(vars(torch)), dict(vars(torch.Tensor)), dict(vars(torch.nn.Module))
from globalmode import *
after = vars(torch), vars(torch.Tensor), vars(torch.nn.Module)
assert all(new[name] is value for old, new in zip(before, after) for name, value in old.items())
assert before[1].keys() == after[1].keys() and not torch.distributed.is_initialized()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


@on_ranks(4)
def test_pieces_must_be_equal_along_a_broadcast_axis():
    grid, rank = gm.placement("cpu", [[0, 1], [2, 3]]), gm.rank()
    row, column = (torch.full((1,), float(index)) for index in divmod(rank, 2))
    assert gm.from_local(row, grid, (sbp.split(0), sbp.broadcast)).tolist() == [0, 1]
    assert gm.from_local(column, grid, (sbp.broadcast, sbp.partial_sum)).tolist() == [1]
    assert gm.from_local(row, gm.placement("cpu", [3, 2]), sbp.broadcast).tolist() == [1]
    with pytest.raises(gm.RankMismatchError, match=r"from_local.*ranks 0 and 2.*to_global"):
        gm.from_local(row, grid, (sbp.broadcast, sbp.split(0)))
    with pytest.raises(gm.RankMismatchError, match="ranks 3 and 2"):
        gm.from_local(column, gm.placement("cpu", [3, 2]), sbp.broadcast)


MALFORMED = [
    (lambda x, p: gm.global_mode(sbp.split(0)), r"global_mode\(\): split\(0\) is not a placement.*sbp=\."),
    (lambda x, p: gm.global_mode([sbp.broadcast], p), r"global_mode\(\): \[broadcast\] is not a pl.*first"),
    (lambda x, p: gm.global_mode("cuda:0"), r"global_mode\(\): 'cuda:0'.*gm.placement\('cuda'\)"),
    (lambda x, p: gm.global_mode([1, 0]), r"global_mode\(\): \[1, 0\].*ranks=\[1, 0\]"),
    (lambda x, p: gm.global_mode(p, sbp.split), r"global_mode\(\): sbp.split needs a dimension.*split\(0\)"),
    (lambda x, p: gm.global_mode(p, np.arange(2)), r"global_mode\(\): array.* is not an sbp"),
    (lambda x, p: gm.global_mode(p, placement=p), r"global_mode\(\) takes at most one placement.*cpu"),
    (lambda x, p: gm.global_mode()(nn.Linear), r"global_mode\(\) decorates a function, not .*Linear"),
    (lambda x, p: gm.global_mode(gm.Placement("cpu", [0, 7])), r"global_mode\(\): rank 7 .* does not exist"),
    (lambda x, p: gm.to_global(x, gm.Placement("tpu", [0])), r"to_global\(\): 'tpu' is not a device type"),
    (lambda x, p: gm.to_global(x, sbp.broadcast), r"to_global\(\): broadcast is not a placement"),
    (lambda x, p: gm.to_global(p, x), r"to_global\(\) takes the value first, not placement"),
    (lambda x, p: gm.to_global({}, p, 0), r"to_global\(\): 0 is not an sbp"),
    (lambda x, p: gm.to_global(x, p, sbp.split(4)), r"^to_global\(\): sbp split\(4\) does not fit"),
    (lambda x, p: spread(x).to_global(sbp.broadcast), r"to_global\(\): broadcast is not a placement"),
    (lambda x, p: spread(x).to_global(sbp="split"), r"to_global\(\): 'split' is not an sbp"),
    (lambda x, p: gm.from_local(x, None, sbp.broadcast), r"from_local\(\): None is not a placement"),
    (lambda x, p: gm.from_local(x, p, sbp.auto), r"from_local\(\): sbp.auto is for global_mode"),
    (lambda x, p: gm.from_local([1], p, sbp.split(0)), r"from_local\(\).*rank 0 passed a list. Make it a"),
    (lambda x, p: gm.placement("cpu", [0, -1]), r"placement\(\): -1 in ranks=\[0, -1\] is not a rank"),
    (lambda x, p: sbp.split(x), r"sbp.split\(\) takes a dimension, not tensor"),
    (lambda x, p: sbp.broadcast(0), r"sbp.broadcast takes no arguments, but got 0"),
]


@on_ranks(2)
def test_malformed_arguments_are_refused_with_the_function_the_value_and_the_way_out():
    for call, message in MALFORMED:
        with pytest.raises((TypeError, ValueError), match=message):
            call(torch.ones(2), gm.placement("cpu"))
