"""Running a function inside a block, whichever of Python's four kinds of function it is."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager
from typing import Any

from globalmode import _torch


def decorate(context: AbstractContextManager[Any], function: Callable[..., Any]) -> Any:
    """`function` under a context that can be entered many times. A generator enters it for each step."""
    if isinstance(function, staticmethod):
        return staticmethod(decorate(context, function.__func__))

    async def run(start: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with context:
            return await start(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await run(function, *args, **kwargs)

    async def generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        steps = function(*args, **kwargs)
        resume, given = steps.asend, None
        while True:
            try:
                item = await run(resume, given)
            except StopAsyncIteration:
                return
            try:
                resume, given = steps.asend, (yield item)
            except GeneratorExit:
                await run(steps.aclose)
                raise
            except BaseException as error:
                resume, given = steps.athrow, error

    if inspect.isasyncgenfunction(function):
        return functools.wraps(function)(generator)
    if inspect.iscoroutinefunction(function):
        return functools.wraps(function)(coroutine)
    return _torch.decorate(lambda: context, function)
