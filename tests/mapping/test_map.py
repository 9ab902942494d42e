"""`gm.map` and `gm.imap`: results, draws and who does the work."""

import dataclasses
import gc
import io
import itertools
import random
import sys
import warnings
import weakref
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from random import gauss

import numpy as np
import pytest
import torch

import globalmode as gm
from globalmode.comm import objects, world
from tests.core.support import spread
from tests.harness import on_ranks
from tests.mapping.support import as_on_one_rank, both_ways, first_rank_warns, on_all_ranks, wait_for

quietly = partial(gm.map, progress=False)


def seed(number):
    torch.manual_seed(number), np.random.seed(number), random.seed(number)


def draws(*_):
    return torch.rand(()).item(), np.random.rand(), random.random(), gauss(0, 1)


class Cases:
    def test_each_item_runs_once_and_results_come_in_order(self, tmp_path):
        net, rows = torch.nn.Linear(4, 2), torch.randn(20, 4)

        def work(i):
            with open(tmp_path / "log", "a") as log:
                print(i, file=log)
            return {"y": net(rows[i]), "i": i}

        with gm.global_mode():
            results = quietly(work, range(20))
        assert [result["i"] for result in results] == list(range(20))
        assert all(type(each["y"]) is torch.Tensor and not each["y"].requires_grad for each in results)
        torch.testing.assert_close(torch.stack([result["y"] for result in results]), net(rows))
        assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(20))
        assert quietly(work, []) == [] and quietly(str, iter([7])) == ["7"]

    @pytest.mark.parametrize("slow_rank", [0, 1])
    def test_free_ranks_take_all_that_a_busy_one_leaves(self, tmp_path, slow_rank):
        def work(i):
            if gm.world_size() > 1 and gm.rank() == slow_rank:
                (tmp_path / "busy").touch()
                wait_for(lambda: len(list(tmp_path.glob("done*"))) == 99)
            elif gm.world_size() > 1:
                wait_for((tmp_path / "busy").exists)
            (tmp_path / f"done{i}").touch()
            return gm.rank()

        ranks = quietly(work, range(100))
        assert ranks.count(slow_rank) == 1 or ranks == [0] * 100

    def test_draws_depend_on_the_seed_and_the_position_alone(self):
        def job(map):
            seed(1)
            stream = (draws() for _ in range(9))
            return (
                list(map(lambda item: (item, draws()), stream)),
                draws(),
                list(map(draws, range(9))),
                draws(),
            )

        with as_on_one_rank():
            expected = job(quietly)
        assert job(quietly) == job(partial(gm.imap, progress=False, read_ahead=4)) == expected
        numbers = np.concatenate([np.ravel(part) for part in expected])
        assert len(set(numbers)) == len(numbers)
        seed(1)
        first = quietly(draws, range(9))
        seed(1)
        assert quietly(lambda i: i % 2 and draws(), range(6))[1::2] == first[1:6:2]
        seed(1)
        np.random.seed(2)
        other = quietly(draws, range(9))
        assert all(a[0] == b[0] and a[1] != b[1] for a, b in zip(first, other))

    def test_a_generator_that_all_items_share_gives_each_other_numbers(self):
        def job():
            torchs, numpys, pythons = (
                torch.Generator().manual_seed(3),
                np.random.default_rng(3),
                random.Random(3),
            )

            def work(_, options={"generator": torchs}):  # noqa: B006
                return torch.rand((), **options).item(), numpys.random(), pythons.random()

            return [*quietly(work, range(8)), *quietly(work, range(2)), work(None)]

        with as_on_one_rank():
            expected = job()
        assert job() == expected and len(set(np.ravel(expected))) == 33

    def test_generators_of_single_items_keep_their_seeds(self):
        expected = [torch.rand((), generator=torch.Generator().manual_seed(i)).item() for i in range(6)]
        generators = [torch.Generator().manual_seed(i) for i in range(6)]
        assert quietly(lambda i: torch.rand((), generator=generators[i]).item(), range(6)) == expected
        assert quietly(lambda generator: torch.rand((), generator=generator).item(), generators) == expected
        with first_rank_warns("items 0 and 2 of gm.map start from the same state"):
            quietly(lambda i: torch.rand((), generator=generators[i % 2]).item(), range(6))
        with first_rank_warns("items 0 and 1 of gm.map start from the same state"):
            quietly(lambda generator: torch.rand((), generator=generator).item(), generators[:1] * 3)

    def test_the_lazy_form_reads_only_so_far_ahead(self):
        read, buffer = [], torch.zeros(2)

        def stream():
            for i in itertools.count():
                read.append(i)
                yield buffer.fill_(i)

        results = gm.imap(lambda x: (int(x[0]), gm.rank()), stream(), progress=False, read_ahead=5)
        assert not read
        ranks = set()
        for i, (value, rank) in zip(range(30), results):
            assert value == i and len(read) <= i + 5
            ranks.add(rank)
        results.close()
        assert ranks >= set(range(1, gm.world_size())) and bool(read) == (gm.rank() == 0)

    def test_global_work_between_results_and_maps_of_maps(self):
        net, x = torch.nn.Linear(3, 3), torch.randn(6, 3)
        doubled = gm.imap(lambda i: 2 * i, range(12), progress=False, read_ahead=4)
        sums = gm.imap(lambda i: sum(quietly(abs, [-i, 1])), doubled, progress=False, read_ahead=4)
        for i, (total, other) in enumerate(zip(sums, gm.imap(str, range(12), progress=False), strict=True)):
            with gm.global_mode(), gm.trace() as log:
                y = net(x * total)
            torch.testing.assert_close(gm.gather(y), net(x * (2 * i + 1)))
            assert other == str(i) and (log.split_flops or gm.world_size() == 1)

    def test_global_tensors_reach_the_function_whole(self, tmp_path):
        net, x = torch.nn.Linear(3, 2), torch.randn(5, 3)
        expected, split = net(x + x.sum(0)).detach(), spread(x)
        gm.to_global(net, gm.placement("cpu", [gm.world_size() - 1]), gm.sbp.broadcast)
        for items in split, list(split), (row for row in split.unbind()):
            torch.testing.assert_close(
                torch.stack(quietly(lambda row: net(row + split.sum(0)), items)), expected
            )
        assert on_all_ranks(lambda: type(split), tmp_path) == [torch.Tensor] * gm.world_size()
        assert isinstance(net.weight, gm.GlobalTensor)

    def test_items_are_plain_pytorch_under_the_callers_modes(self, tmp_path):
        net = torch.nn.Linear(2, 2)

        def work():
            with gm.global_mode(sbp=gm.sbp.split(0)):
                y = net(torch.ones(4, 2))
            seen = type(y), y.dtype, y.requires_grad, torch.get_default_dtype()
            torch.set_default_dtype(torch.float64)
            return seen

        with torch.no_grad(), torch.autocast("cpu"), gm.global_mode(sbp=gm.sbp.split(0)):
            assert set(on_all_ranks(work, tmp_path / "1")) == {
                (torch.Tensor, torch.bfloat16, False, torch.float32)
            }
        assert set(on_all_ranks(work, tmp_path / "2")) == {(torch.Tensor, torch.float32, True, torch.float32)}

    def test_results_keep_their_classes_strides_and_ties(self, tmp_path):
        @dataclasses.dataclass
        class Answer:
            value: object

        def work():
            net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
            net[1].weight = net[0].weight
            big = torch.arange(120_000).view(2, 3, 100, 200).contiguous(memory_format=torch.channels_last)
            return Answer((net, big, torch.eye(2).to_sparse(), torch.empty(0, 3, dtype=torch.bfloat16)))

        method = Answer.__init__
        for answer in on_all_ranks(work, tmp_path):
            assert type(answer) is Answer and Answer.__init__ is method
            net, big, sparse, empty = answer.value
            assert net[1].weight is net[0].weight and net[0].weight.requires_grad
            assert big.stride(1) == 1 and big.flatten().equal(torch.arange(120_000))
            assert sparse.to_dense().equal(torch.eye(2)) and empty.shape == (0, 3)

    def test_output_comes_in_the_order_of_the_items(self, tmp_path):
        def work(i):
            print("item", i, "é", file=vars(work).setdefault("kept", sys.stdout))
            if gm.rank() == gm.world_size() - 1:
                warnings.warn("mind this", stacklevel=1)

        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as bar:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                gm.map(work, range(12), progress="prompts")
            for _ in gm.imap(lambda i: print("lazy", i), range(6), progress=False):
                print("taken")
        if gm.rank() == 0:
            lines = [f"item {i} é\n" for i in range(12)] + [f"lazy {i}\ntaken\n" for i in range(6)]
            assert out.getvalue() == "".join(lines) and str(caught[0].message) == "mind this"
            assert "prompts: 100%" in bar.getvalue() and "12/12" in bar.getvalue()
            assert "item/s" in bar.getvalue() or "s/item" in bar.getvalue()
        else:
            assert out.getvalue() == "taken\n" * 6 and not bar.getvalue()

    def test_nothing_keeps_the_model_afterwards(self):
        net = torch.nn.Linear(2, 2)
        weight = weakref.ref(net.weight)
        gc.disable()
        try:
            quietly(net, torch.ones(6, 2))
            del net
            assert weight() is None
        finally:
            gc.enable()

    def test_a_change_that_stays_on_one_rank_is_not_silent(self):
        if gm.world_size() == 1:
            pytest.skip("one rank has all changes")
        seen, out, net = [], torch.zeros(6), torch.nn.Linear(2, 2)
        with first_rank_warns("'seen' changed"):
            quietly(lambda i: seen.append(i), range(6))
        with first_rank_warns("'out' changed"):
            quietly(lambda i: out[i].fill_(1), range(6))
        with first_rank_warns("weights changed"), torch.no_grad():
            quietly(lambda i: net.weight.add_(1), range(6))


TestEveryRank, TestLeader = both_ways(Cases)


@on_ranks(2)
def test_ranks_that_have_other_items_are_told():
    for items in range(gm.rank() + 2), ["a", "b", "c", "d"][gm.rank() :: 2]:
        with pytest.raises(gm.RankMismatchError, match=r"gm\.map\(\) over"):
            quietly(str, items)


@on_ranks(2)
def test_the_first_ranks_generators_count():
    seed(gm.rank())
    results = quietly(draws, range(6))
    seed(0)
    with as_on_one_rank():
        assert quietly(draws, range(6)) == results


@on_ranks(2)
def test_weights_that_items_have_changed_are_compared_again(tmp_path):
    net = torch.nn.Linear(2, 2)
    with gm.global_mode():
        net(torch.ones(4, 2))
        on_all_ranks(lambda: net.weight.data.add_(gm.rank()), tmp_path)
        with pytest.raises(gm.RankMismatchError):
            net(torch.ones(4, 2)).tolist()


@on_ranks(2)
def test_a_stream_of_split_tensors_cannot_be_read_by_one_rank():
    rows = spread(torch.ones(4, 2)).unbind()
    with pytest.raises(gm.GlobalModeError, match="pass the items as a list"):
        list(gm.imap(torch.sum, (row for row in rows), progress=False))
    assert objects.all_gather_object(world.rank()) == [0, 1]


@pytest.mark.parametrize(
    ("args", "options", "kind", "text"),
    [
        (([1], str), {}, TypeError, "a function first, not a list"),
        ((str, 3), {}, TypeError, "a list or a stream of items, not a int"),
        ((str, [1]), {"read_ahead": 0}, ValueError, "1 or more, not 0"),
        ((str, [1]), {"checkpoint": True}, TypeError, "path of a folder, not True"),
    ],
)
def test_bad_arguments(args, options, kind, text):
    for function in gm.map, gm.imap:
        with pytest.raises(kind, match=text):
            function(*args, **options)


def test_importing_all_names_leaves_the_built_in_map():
    assert "map" not in gm.__all__ and "map" in dir(gm)
