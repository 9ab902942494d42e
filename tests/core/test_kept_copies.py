"""A small split tensor that is read again and again is gathered once, and no change to it goes unseen."""

import copy

import pytest
import torch
from torch import nn

import globalmode as gm
from globalmode import sbp
from globalmode.engine import commands
from globalmode.tensor.kept_copies import SMALL_BYTES
from tests.core.support import exchanges, own_rows, same, spread
from tests.harness import on_leader, on_ranks

STEPS = torch.tensor([6, 0, 3, 3])


def on_grid(whole):
    return gm.to_global(whole, gm.placement("cpu", [[2, 0, 1]]), (sbp.broadcast, sbp.split(0)))


def mirrored(whole):
    with gm.global_mode(gm.placement("cpu"), sbp.split(0)):
        return whole.to("cpu")


LAYOUTS = {
    "split": spread,
    "partial": lambda whole: spread(torch.stack([whole - 7, whole * 0 + 7])).sum(0),
    "mirror": mirrored,
    "stage": lambda whole: gm.to_global(whole, gm.placement("cpu", [1, 2]), sbp.split(0)),
    "grid": on_grid,
}

READS = {
    "element": lambda x, i: x[i].item(),
    "loop": lambda x, i: [int(t) for t in x],
    "slice": lambda x, i: x[i : i + 3].tolist(),
    "strided": lambda x, i: x.view(2, 4).t()[i % 4].tolist(),
    "other dtype": lambda x, i: x.view(torch.int32)[i].item(),
    "text": lambda x, i: str(x),
    "gather": lambda x, i: gm.gather(x).tolist(),
}
ARITHMETIC = "arithmetic", lambda x, i: float(x[i + 1] - x[i])
LOOKUPS = {
    "index": lambda x, i: x[STEPS.roll(i)].tolist(),
    "sorted index": lambda x, i: x[torch.tensor([i, 7])].tolist(),
    "index_select": lambda x, i: x.index_select(0, STEPS.roll(i)).tolist(),
    "search": lambda x, i: (x == x[i]).nonzero()[0].item(),
    "search for a number": lambda x, i: (x == 10.0 * i).nonzero().tolist(),
    "mask": lambda x, i: x[x == x[i]].tolist(),
}


def values():
    return torch.arange(8.0) * 10


def read_often(x):
    """Read it until it has a copy."""
    x[1].item(), x[0].item(), x.tolist()
    with gm.trace() as log:
        x.tolist(), x[1].item()
    assert not log.collectives
    return x


def check_reads():
    cases = [(layout, read) for layout in LAYOUTS for read in READS.items()]
    cases += [(layout, ARITHMETIC) for layout in ("split", "mirror")]
    cases += [(layout, read) for layout in ("split", "mirror", "grid") for read in LOOKUPS.items()]
    for layout, (name, read) in cases:
        x = LAYOUTS[layout](values())
        before, logs = x.global_layout, []
        for i in range(5):
            with gm.trace() as log:
                assert read(x, i) == read(values(), i), (layout, name)
            logs.append(len(exchanges(log)))
        assert 0 < sum(logs) <= 4 and not any(logs[3:]), (layout, name, logs)
        assert x.global_layout == before and not before.is_broadcast


@on_ranks(3)
def test_every_kind_of_read_soon_sends_nothing():
    check_reads()


@on_leader(3)
def test_every_kind_of_read_soon_sends_nothing_under_a_leader():
    check_reads()


def check_operands():
    table, weight, rows = spread(values()), spread(torch.randn(3, 3)), torch.randn(5, 3)
    expected = nn.functional.linear(rows, gm.gather(weight.clone()))
    batch, steps = spread(rows), [torch.randint(8, (5,)) for _ in range(6)]
    indices = list(map(spread, steps))
    with gm.trace() as log:
        picks = [table[index] for index in indices]
        results = [nn.functional.linear(batch, weight) for _ in range(6)]
    # Two for the first lookup, one for the table, and two for the weight.
    assert len(exchanges(log)) == 5 and len(picks[-1].to_local()) == own_rows(5)
    same((picks, results), ([values()[each] for each in steps], [expected] * 6))


@on_ranks(2)
def test_whole_operands_and_tables_for_split_indices_are_gathered_once():
    check_operands()


@on_leader(2)
def test_whole_operands_and_tables_for_split_indices_are_gathered_once_under_a_leader():
    check_operands()


def in_inference_mode(x):
    with torch.inference_mode():
        x.mul_(3)


def with_fused_optimizer(x):
    weight = nn.Parameter(x)
    weight.grad = torch.ones_like(x)
    torch.optim.Adam([weight], lr=1.0, fused=True).step()


def by_batch_norm(x):
    nn.functional.batch_norm(torch.arange(16.0).view(2, 8), x, torch.ones_like(x), training=True)


def by_backward(x):
    weight = nn.Parameter(torch.zeros_like(x))
    weight.grad = x
    rows = torch.ones(4, 8)
    (
        weight * (gm.to_global(rows, x.placement, x.sbp) if isinstance(x, gm.GlobalTensor) else rows)
    ).sum().backward()


WRITES = {
    "in place": lambda x: x.add_(1),
    "view": lambda x: x[5:].neg_(),
    "element": lambda x: x[6].fill_(-1),
    "crossing view": lambda x: x.view(2, 4)[:, 1].zero_(),
    "subscript": lambda x: x.__setitem__(torch.tensor([1, 7]), -3.0),
    "mask": lambda x: x.__setitem__(x > 35, 0.5),
    "out": lambda x: torch.mul(values(), 3, out=x),
    "data": lambda x: x.data.sub_(2),
    "new data": lambda x: setattr(x, "data", x * 2),
    "numpy": lambda x: x.numpy().__imul__(5),
    "draw": lambda x: x.uniform_(generator=torch.Generator().manual_seed(1)),
    "fallback": lambda x: x.put_(torch.tensor([7]), torch.tensor([9.0])),
    "foreach": lambda x: torch._foreach_add_([x], 4),
    "inference mode": in_inference_mode,
    "fused optimizer": with_fused_optimizer,
    "batch norm": by_batch_norm,
    "returned value": lambda x: (
        gm.gather(x.detach()).clone() if type(x) is torch.Tensor else gm.gather(x)
    ).zero_(),
    "result": lambda x: (x[STEPS].zero_(), x[3].clone().zero_(), copy.deepcopy(x).zero_()),
}


def check_writes():
    cases = [
        (layout, write) for layout in ("split", "partial", "mirror", "stage") for write in WRITES.items()
    ]
    for layout, (name, write) in [*cases, ("split", ("backward", by_backward))]:
        x, expected = read_often(LAYOUTS[layout](values())), values()
        element, mask = x[6], x == 60
        write(x), write(expected)
        for _ in range(4):
            assert x.tolist() == pytest.approx(expected.tolist()), (layout, name)
        assert element.item() == pytest.approx(60 if name == "new data" else expected[6].item()), (
            layout,
            name,
        )
        assert mask.nonzero().tolist() == [[6]], (layout, name)


@on_ranks(3)
def test_every_kind_of_write_is_seen():
    check_writes()


@on_leader(3)
def test_every_kind_of_write_is_seen_under_a_leader():
    check_writes()


def check_plain_writes():
    plain = values()
    x = read_often(mirrored(plain))
    for write in lambda: plain.add_(1), lambda: plain.numpy().__imul__(0), lambda: plain.data.neg_():
        write()
        assert str(x) == str(plain) and str(read_often(x)) == str(plain)  # The last changes only signs.


@on_ranks(2)
def test_a_write_to_the_plain_tensor_that_it_stands_for_is_seen():
    check_plain_writes()


@on_leader(2)
def test_a_write_to_the_plain_tensor_that_it_stands_for_is_seen_under_a_leader():
    check_plain_writes()


def check_piece_writes(reads_before, writer, callers):
    x, expected = spread(values()), values()
    for _ in range(reads_before):
        x.tolist()
    piece = x.to_local().numpy() if gm.rank() in callers else None
    for _ in range(5):
        if gm.rank() == writer:
            piece += 1
        expected.chunk(2)[writer].add_(1)
        assert x.tolist() == expected.tolist()


@on_ranks(2)
def test_a_write_to_one_rank_s_piece_is_seen():
    for reads_before in range(5):
        check_piece_writes(reads_before, writer=1, callers=[0, 1])
        check_piece_writes(reads_before, writer=1, callers=[1])


@on_leader(2)
def test_a_write_to_the_leader_s_piece_is_seen():
    for reads_before in range(5):
        check_piece_writes(reads_before, writer=0, callers=[0])


@on_ranks(2)
def test_a_piece_that_the_user_gave_is_read_afresh():
    piece = torch.zeros(2)
    x = gm.from_local(piece, gm.placement("cpu"), sbp.split(0))
    for step in range(1, 6):
        piece += gm.rank()
        assert x.tolist() == [0, 0, step, step]


class Counter(nn.Module):
    def forward(self, x, counts):
        counts += 1
        return x * 2


def check_replays():
    module, x, counts = gm.data_parallel(Counter()), spread(torch.ones(4, 2)), spread(values())
    with torch.no_grad(), gm.trace() as log:
        for step in range(1, 7):
            with gm.global_mode():
                module(x, counts)
            assert read_often(counts).tolist() == (values() + step).tolist()
    assert log.replays


@on_ranks(2)
def test_a_write_by_a_replayed_program_is_seen():
    check_replays()


@on_leader(2)
def test_a_write_by_a_replayed_program_is_seen_under_a_leader():
    check_replays()


def check_errors():
    @gm.op(rule="n -> n")
    def checked(x: torch.Tensor) -> torch.Tensor:
        if x.max() > 50:
            raise ValueError("too large")
        return x.clone()

    x = read_often(spread(values()))
    with pytest.raises(ValueError, match="too large"):
        checked(x).tolist()
    with gm.trace() as log:
        assert x.tolist() == values().tolist()
    assert log.collectives and read_often(x).tolist() == values().tolist()


@on_ranks(2)
def test_no_copy_outlives_an_error_in_one_rank_s_rows():
    check_errors()


@on_leader(2)
def test_no_copy_outlives_an_error_in_one_rank_s_rows_under_a_leader():
    check_errors()


@on_ranks(2)
def test_a_half_precision_sum_is_still_rounded_once():
    rows = torch.tensor([[6e4, 1.0], [6e4, 2.0], [-6e4, 3.0], [-5e4, 4.0]], dtype=torch.float16)
    assert read_often(spread(rows).sum(0)).tolist() == rows.sum(0).tolist()


@on_ranks(2)
def test_a_larger_tensor_keeps_no_copy():
    x = spread(torch.arange(SMALL_BYTES // 4 + 1.0))
    with gm.trace() as log:
        assert [x[i].item() for i in range(6)] == list(range(6))
    assert len(log.collectives) == 6 and log.bytes_sent <= 6 * 4


@on_ranks(2)
def test_diffusers_schedulers_make_fewer_collectives_than_steps():
    import diffusers

    def sample(name, steps):
        scheduler = getattr(diffusers, f"{name}Scheduler")()
        scheduler.set_timesteps(steps, device="cpu")
        x = torch.randn(4, 2, 3, 3, generator=(generator := torch.Generator().manual_seed(0)))
        options = {"generator": generator} if name == "DDPM" else {}
        for t in scheduler.timesteps:
            x = scheduler.step(scheduler.scale_model_input(x, t).tanh(), t, x, **options).prev_sample
        return x

    for name in "DDIM", "DDPM", "EulerDiscrete", "DPMSolverMultistep":
        with gm.trace() as log, gm.global_mode(gm.placement("cpu"), sbp.split(0)):
            x = sample(name, 12)
        assert len(log.collectives) <= 7 and len(x.to_local()) == 2, name
        same(x, sample(name, 12), rtol=1e-4, atol=1e-4)


@on_ranks(2)
@pytest.mark.parametrize("dim", [0, 1])
def test_ranks_agree_on_a_copy_though_only_one_has_the_call_cached(dim):
    whole, weight = torch.randn(4, 3, 5), torch.randn(2, 5)
    x = spread(whole, sbp.split(dim))
    nn.functional.linear(x, weight)
    if gm.rank():  # There the result is now a view of a matrix, and on the first rank it is a base.
        commands.forget_decisions()
    result = read_often(nn.functional.linear(x, weight)[:, 1, 0])
    same(result, (whole @ weight.T)[:, 1, 0])
