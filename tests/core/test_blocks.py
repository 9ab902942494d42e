"""A block belongs to the thread, task or generator that opens it."""

import asyncio
import contextlib
import gc
import inspect
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import globalmode as gm
from globalmode import _torch, global_mode, sbp
from tests.core.support import own_rows, same
from tests.harness import on_ranks


def split(dim):
    return global_mode(gm.placement("cpu"), sbp.split(dim))


def where():
    """The dimension that a source op splits here, or None; `current_global_mode` has to say the same."""
    made, block = torch.ones(2, 2, 2), gm.current_global_mode()
    assert getattr(made, "sbp", ()) == block.sbp
    return block.sbp[0].dim if block.is_enabled else None


def steps(block):
    with block:
        while True:
            yield where()


@pytest.fixture(autouse=True)
def no_mode_is_left():
    yield
    gc.collect()
    assert not _torch.function_modes()


def test_a_suspended_generator_neither_leaks_nor_loses_its_block():
    first, local = steps(split(0)), steps(global_mode(False))
    assert (next(first), where()) == (0, None)
    with split(1):
        assert (next(local), where(), next(first), where()) == (None, 1, 0, 1)
        local.close()
        assert where() == 1
    assert (where(), next(first)) == (None, 0)


def test_the_innermost_block_wins_among_generators_and_their_callees():
    def outer(inner):
        with split(1):
            yield next(inner), where(), split(2)(where)(), next(inner), where()
        yield where()

    inner = steps(split(0))
    next(inner)  # the inner block is the older one
    assert list(outer(inner)) == [(0, 1, 2, 0, 1), None]


def test_one_block_object_can_be_open_in_several_places():
    block = split(0)

    def stacked():
        with contextlib.ExitStack() as stack:
            stack.enter_context(block)
            yield where()
        yield where()

    first, second = stacked(), stacked()
    assert (next(first), next(second), next(first), where(), next(second)) == (0, 0, None, None, None)
    first = steps(block)
    with block:
        next(first)
    assert (where(), next(first)) == (None, 0)


def test_a_generator_can_be_closed_in_another_thread():
    generator = steps(split(0))
    next(generator)
    with split(1):
        thread = threading.Thread(target=generator.close)
        thread.start()
        thread.join()
        assert where() == 1


def test_a_generator_s_block_does_not_disturb_other_modes():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result * 2 if func is torch.ones else result

    generator = steps(split(0))
    torch.set_default_device("cpu")
    with Doubling(), torch.device("cpu"):
        next(generator)
        assert torch.ones(1).item() == 2
    torch.set_default_device(None)
    assert (torch.ones(1).item(), next(generator)) == (1, 0)


def lending():
    with split(1):
        yield


def delegating():
    yield from lending()


class ByHand:
    def __enter__(self):
        self.generator = lending()
        next(self.generator)

    def __exit__(self, *exception):
        self.generator.close()


@pytest.mark.parametrize(
    "manager", [*map(contextlib.contextmanager, [lending, delegating, torch.no_grad()(lending)]), ByHand]
)
def test_a_context_manager_lends_its_block_to_the_caller(manager):
    with manager():
        assert where() == 1
    generator = steps(manager())
    assert (where(), next(generator), where()) == (None, 1, None)


def test_a_context_manager_does_not_lend_the_block_of_a_generator_that_it_reads():
    @contextlib.contextmanager
    def first_batch():
        for batch in steps(split(0)):
            yield batch
            break

    with first_batch() as batch:
        assert (batch, where()) == (0, None)


@pytest.fixture
def in_block():
    with split(1):
        yield


def test_a_fixture_lends_its_block_to_the_test(in_block):
    assert where() == 1


def test_tasks_keep_their_own_blocks_and_inherit_their_parent_s():
    async def task(block):
        with block:
            seen = [where()]
            await asyncio.sleep(0)
            seen.append(where())
        return [*seen, where()]

    async def main():
        blocks = split(0), global_mode(False), contextlib.nullcontext()
        assert await asyncio.gather(*map(task, blocks)) == [[0, 0, 2], [None, None, 2], [2, 2, 2]]
        with split(1):
            assert await asyncio.gather(*map(task, blocks)) == [[0, 0, 1], [None, None, 1], [1, 1, 1]]
            late = asyncio.create_task(task(contextlib.nullcontext()))
            assert await asyncio.to_thread(where) is None
        assert (where(), await late, where()) == (2, [1, 1, 1], 2)

    with split(2):
        asyncio.run(main())

    def inside_a_generator():
        with split(2):
            yield asyncio.run(main())

    list(inside_a_generator())


def test_async_generators_and_context_managers():
    async def lent(dim=1):
        with split(dim):
            yield

    async def stream():
        async with contextlib.asynccontextmanager(lent)(0):
            for _ in range(2):
                await asyncio.sleep(0)
                yield where()

    async def main():
        assert [(item, where()) async for item in stream()] == [(0, None)] * 2
        items = stream()
        assert [await asyncio.ensure_future(anext(items)) for _ in range(2)] == [0, 0]
        await items.aclose()
        async with contextlib.asynccontextmanager(lent)():
            assert where() == 1
        assert where() is None

    asyncio.run(main())


def test_the_decorator_takes_every_kind_of_function():
    seen = []

    @split(0)
    async def coroutine(start):
        await asyncio.sleep(0)
        return start, where()

    @split(1)
    async def echo():
        try:
            sent = yield where()
            await asyncio.sleep(0)
            yield sent, where()
        except KeyError:
            yield "caught", where()
        finally:
            seen.append(where())

    @split(0)
    def generator():
        with split(2):
            yield where()
            yield where()
        yield where()

    async def main():
        assert await coroutine(start=5) == (5, 0)
        items = echo()
        assert (await anext(items), where(), await items.asend(7)) == (1, None, (7, 1))
        assert await items.athrow(KeyError()) == ("caught", 1)
        await items.aclose()
        assert len([item async for item in echo()]) == 2

    asyncio.run(main())
    assert seen == [1, 1] and [(item, where()) for item in generator()] == [(2, None), (2, None), (0, None)]
    assert inspect.iscoroutinefunction(coroutine) and inspect.isasyncgenfunction(echo)


def test_a_block_entered_in_a_notebook_s_cell_holds_for_later_cells():
    names = {"block": split(0)}

    async def cell(code):
        exec(code, names)

    asyncio.run(cell("block.__enter__()"))
    assert where() == 0
    asyncio.run(cell("block.__exit__()"))


@on_ranks(2)
@pytest.mark.parametrize("kind", ["generator", "task"])
def test_training_and_compiling_follow_the_block_of_the_running_code(kind):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(5, 4)
    expected = torch.autograd.grad(model(x).square().sum(), model[0].weight)[0]
    compiled = torch.compile(model, backend="eager", fullgraph=True)

    def step():
        model.zero_grad()
        checkpoint(model, x, use_reentrant=False).square().sum().backward()
        same(model[0].weight.grad, expected)
        return [
            len(y.to_local()) if isinstance(y, gm.GlobalTensor) else None for y in (model(x), compiled(x))
        ]

    def generator():
        with global_mode():
            while True:
                yield step()

    async def task(block):
        with block:
            first = step()
            await asyncio.sleep(0)
            return first + step()

    async def main():
        return await asyncio.gather(task(global_mode()), task(contextlib.nullcontext()))

    if kind == "generator":
        inside = generator()
        assert [next(inside), step(), next(inside)] == [[own_rows(5)] * 2, [None] * 2, [own_rows(5)] * 2]
        inside.close()
    else:
        assert asyncio.run(main()) == [[own_rows(5)] * 4, [None] * 4]
