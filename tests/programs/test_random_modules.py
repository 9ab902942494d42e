"""Random modules of ops, views and writes. GLOBALMODE_PROGRAMS sets how many run on each world size."""

import os
import random

import pytest
import torch
from torch import nn

import globalmode as gm
from tests.core.random_ops import random_op, random_placement, random_sbp, random_view, random_write
from tests.harness import on_ranks

COUNT, PER_TEST = 2 * int(os.environ.get("GLOBALMODE_PROGRAMS", "20")), 40


class Steps(nn.Module):
    def __init__(self, steps, returned):
        super().__init__()
        self.steps, self.returned = steps, returned

    def forward(self, *inputs):
        values = [value * 1 for value in inputs] + list(inputs)
        for function, positions in self.steps:
            values.append(function(*[values[position] for position in positions]))
        return [values[position] for position in self.returned]


def random_module(rng, inputs, has_grad):
    steps, values = [], [value.clone() for value in inputs * 2]
    while len(steps) < 12:
        first, kind = rng.randrange(len(values)), rng.random()
        shape = tuple(values[first].shape)
        second = rng.choice([at for at, value in enumerate(values) if value.shape == shape])
        maker = random_view if kind < 0.45 else random_op if kind < 0.85 or has_grad else random_write
        step = maker(rng, shape), [first] if maker is random_view else [first, second]
        is_shared = values[first].untyped_storage() is values[second].untyped_storage()
        if "numpy" in step[0].__code__.co_names or (maker is random_write and is_shared):
            continue
        result = step[0](*[values[position] for position in step[1]])
        if result is not None and result.numel() < 500:
            steps.append(step), values.append(result)
        elif result is None:
            values[first].copy_(values[first].clone())
    return Steps(steps, rng.sample(range(len(values)), 4))


def run(module, inputs, has_grad):
    """The results, what later writes to them do, the gradients, and the next random number."""
    torch.manual_seed(0)
    with torch.set_grad_enabled(has_grad):
        results = module(*[value.requires_grad_(has_grad) for value in inputs])
        seen = [[result.tolist() for result in results]]
        if has_grad and any(result.requires_grad for result in results):
            sum((result * (at + 1)).sum() for at, result in enumerate(results)).backward()
            seen.append([None if value.grad is None else value.grad.tolist() for value in inputs])
    with torch.no_grad():
        results[0].add_(1), inputs[0].mul_(2)
    return seen, [value.tolist() for value in (*results, *inputs)], torch.rand(()).item()


@on_ranks(2, 3, 4)
@pytest.mark.parametrize("first", range(0, COUNT, PER_TEST))
@pytest.mark.filterwarnings("ignore:data_parallel")
def test_random_modules_match_one_process(first):
    replayed = 0
    for seed in range(first, first + PER_TEST):
        rng = random.Random(1000 * seed + gm.world_size())
        torch.manual_seed(seed)
        shape, has_grad = [rng.randint(2, 7) for _ in range(rng.randint(1, 3))], seed % 3 == 0
        inputs = [torch.randint(-5, 6, shape).double() for _ in range(2)]
        placement = gm.placement("cpu") if has_grad else random_placement(rng)
        layouts = [random_sbp(rng, placement, len(shape)), rng.choice([None, None, 0])]
        layouts[1] = (
            None if layouts[1] == 0 else rng.choice([layouts[0], random_sbp(rng, placement, len(shape))])
        )
        module = random_module(rng, inputs, has_grad)
        marked = gm.data_parallel(Steps(module.steps, module.returned))
        with gm.trace() as log:
            for call in range(4):
                plain = [value.roll(call) if call == 3 else value.clone() for value in inputs]
                ours = [
                    x.clone() if sbp is None else gm.to_global(x, placement, sbp)
                    for x, sbp in zip(plain, layouts)
                ]
                try:
                    expected = run(module, plain, has_grad)
                except (
                    RuntimeError,
                    IndexError,
                ):  # A mask has given another shape than the steps were made for.
                    continue
                assert run(marked, ours, has_grad) == expected, f"module {seed}, call {call}"
        replayed += bool(log.replays)
    assert replayed >= PER_TEST // 2
