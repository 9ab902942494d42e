"""The planner alone: plans are played out on paper, with no processes."""

import math
import random
from collections import defaultdict, deque

import pytest
import torch

from globalmode import LayoutError
from globalmode.boxing import plan
from globalmode.boxing.geometry import volume
from globalmode.layouts import Layout, Placement
from globalmode.sbp import broadcast, partial_sum, split
from tests.boxing.layouts import assembled, piece_of, random_pair, slices, term_of

B, P, S0, S1 = broadcast, partial_sum, split(0), split(1)
FOUR, GRID = [0, 1, 2, 3], [[0, 1], [2, 3]]


def layout(ranks, *sbp, shape=(1536, 1536)):
    return Layout.of(Placement("cpu", ranks), sbp, shape)


def within(region, box):
    assert all(low <= start and stop <= high for (start, stop), (low, high) in zip(region, box))
    return slices((start - low, stop - low) for (start, stop), (low, _) in zip(region, box))


def play(steps, pieces):
    """Every rank's result, with messages passed through a queue for each pair of ranks."""
    ranks = range(len(pieces))
    results = [torch.zeros(steps.target.piece_shape(rank), dtype=torch.int64) for rank in ranks]
    boxes, wanted = [list(map(side.box, ranks)) for side in (steps.source, steps.target)]
    is_built = [torch.zeros_like(result, dtype=torch.bool) for result in results]
    for step in steps.steps:
        moves, queues = [step.moves(rank) for rank in ranks], defaultdict(deque)
        for rank in ranks:
            for peer, region in moves[rank].sends:
                assert peer != rank and volume(region) > 0
                queues[rank, peer].append((region, pieces[rank][within(region, boxes[rank])].clone()))
        assert steps.is_local == (not queues)
        for rank in ranks:
            for region, sources in moves[rank].builds:
                built = is_built[rank][within(region, wanted[rank])]
                assert not built.any()  # the executor would overwrite it
                built.fill_(True)
                for source in sources:
                    if source == rank:
                        term = pieces[rank][within(region, boxes[rank])]
                    else:
                        sent, term = queues[source, rank].popleft()
                        assert sent == region
                    results[rank][within(region, wanted[rank])] += term
        assert not any(queues.values())
        pieces, boxes = results, wanted
    return results


def fewest_elements(source, target, world_size):
    """A lower bound for a target without partial axes, counted element by element.

    All terms but one must move to be added, and then each rank that wants the value but did not add it up
    needs a message. With one term, that is each rank that does not hold it.
    """
    wanting, both = torch.zeros(source.shape, dtype=torch.int64), torch.zeros(source.shape, dtype=torch.int64)
    for rank in range(world_size):
        if rank in target.placement:
            wanting[slices(target.box(rank))] += 1
            if rank in source.placement:
                spans = zip(source.box(rank), target.box(rank))
                both[slices((max(a, c), min(b, d)) for (a, b), (c, d) in spans)] += 1
    _, terms = term_of(source, source.placement.flat[0])
    return int((wanting - both if terms == 1 else terms - 1 + wanting - both.clamp(max=1)).sum())


@pytest.mark.parametrize(("world_size", "count"), [(2, 150), (4, 600), (6, 300), (12, 150), (64, 40)])
def test_random_plans_give_the_value_with_the_fewest_bytes(world_size, count):
    for seed in range(count):
        source, target = random_pair(random.Random(seed), world_size)
        whole = torch.randint(-50, 50, source.shape, generator=torch.Generator().manual_seed(seed))
        steps = plan(source, target)
        results = play(steps, [piece_of(whole, source, rank) for rank in range(world_size)])
        assert torch.equal(assembled(results, target), whole), steps
        if not target.is_partial:
            sent = sum(map(steps.elements_sent, range(world_size)))
            assert sent == fewest_elements(source, target, world_size), steps


@pytest.mark.parametrize(
    ("source", "target", "names", "total", "busiest"),
    [
        (layout(FOUR, S0), layout(FOUR, S1), "all_to_all", 0.75, 3 / 16),
        (layout(FOUR, S0), layout(FOUR, B), "all_gather", 3, 0.75),
        (layout(FOUR, P), layout(FOUR, S0), "reduce_scatter", 3, 0.75),
        (layout(FOUR, P), layout(FOUR, B), "reduce_scatter, all_gather", 6, 1.5),
        (layout([0, 1], P), layout([0, 1], B), "all_reduce", 2, 1),
        (layout([0, 1], S0), layout([1, 2, 3], B), "all_gather", 2.5, 1.5),
        (layout([0, 1], B), layout([2], B), "send", 1, 0.5),
        (layout([0, 1, 2], B), layout([2, 3], B), "broadcast", 1, 1 / 3),
        (layout([0], B), layout(FOUR, B), "scatter, all_gather", 3, 1),
        (layout([0], B), layout(range(1, 9), B), "scatter, all_gather", 8, 1),
        (layout([0, 1], P), layout([2, 3], B), "reduce_scatter, all_gather", 3, 1),
        (layout([0, 1], P), layout([1, 2], P), "send", 1, 1),
        (layout([0, 1], S0), layout([1, 0], S0), "all_to_all", 1, 0.5),
        (layout(GRID, P, S0), layout(GRID, P, B), "all_gather", 2, 0.5),
        (layout(GRID, P, P), layout(GRID, P, B), "reduce_scatter, all_gather", 4, 1),
        (layout(GRID, S0, P), layout(GRID, S0, B), "all_reduce", 2, 0.5),
        (layout(FOUR, B), layout(FOUR, S1), "slice", 0, 0),
        (layout(FOUR, B), layout([3, 1], B), "keep", 0, 0),
        (layout(FOUR, S1), layout(FOUR, P), "pad", 0, 0),
        (layout([0, 1], P), layout([2, 1, 0], P), "pad", 0, 0),
        (layout(GRID, S0, S0), layout(FOUR, S0), "keep", 0, 0),
    ],
    ids=str,
)
def test_known_cases_in_whole_tensors(source, target, names, total, busiest):
    steps = plan(source, target)
    sent = [steps.elements_sent(rank) / math.prod(source.shape) for rank in range(9)]
    assert repr(steps) == f"Plan({names})"
    assert (sum(sent), max(sent)) == pytest.approx((total, busiest))


def test_an_axis_talks_only_along_itself():
    (step,) = plan(layout(GRID, B, S0), layout(GRID, B, B)).steps
    assert [[send.peer for send in step.moves(rank).sends] for rank in FOUR] == [[1], [0], [3], [2]]


@pytest.mark.parametrize(
    ("source", "target"),
    [((S0, S0), (B, B)), ((P, P), (B, B)), ((S0, S0), (S1, S1)), ((P, S0), (S1, B)), ((S0, B), (P, S1))],
)
def test_a_rank_has_no_more_messages_than_twice_the_ranks(source, target):
    ranks = torch.arange(1024).view(32, 32)
    steps = plan(layout(ranks, *source, shape=(4096, 4096)), layout(ranks, *target, shape=(4096, 4096)))
    assert 0 < sum(len(step.moves(77).sends) for step in steps.steps) < 2 * 1024 or steps.is_local


def test_plans_are_cached_within_a_bound_and_print():
    steps = plan(layout([0, 1], S0, shape=(3, 4)), layout([1, 2], B, shape=(3, 4)))
    assert steps is plan(layout([0, 1], S0, shape=(3, 4)), layout([1, 2], B, shape=(3, 4)))
    assert (
        str(steps)
        == "[3, 4] split(0) on cpu ranks [0, 1] -> [3, 4] broadcast on cpu ranks [1, 2]: all_gather"
    )
    for size in range(300):
        plan(layout([0, 1], S0, shape=(size,)), layout([0, 1], B, shape=(size,)))
    assert plan.cache_info().currsize < 300


def test_shapes_must_be_equal():
    with pytest.raises(LayoutError, match=r"\[3\].*\[4\]"):
        plan(layout([0], B, shape=(3,)), layout([0], B, shape=(4,)))
