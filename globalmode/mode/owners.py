"""Finding the generator or coroutine that a new block belongs to.

Python tells nobody when a generator yields, so a block remembers its generator's frame, and holds while that
frame is on the call stack.
"""

import dis
import inspect
from types import FrameType

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR | inspect.CO_COROUTINE
_FIXTURE_RUNNERS = ("_pytest.", "pluggy.", "pytest_asyncio.", "pytest_trio.")


def owner_of(frame: FrameType | None, *, past_modules: bool) -> FrameType | None:
    """The nearest frame, from this one outwards, that can be suspended with a block open.

    Without `past_modules` the search ends at top-level code, such as a notebook's cell.
    """
    while frame is not None:
        code = frame.f_code
        if code.co_flags & _SUSPENDABLE and _keeps_its_blocks(frame):
            return frame
        if code.co_name == "<module>" and not past_modules:
            break
        frame = frame.f_back
    return None


def is_coroutine(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_COROUTINE)


def _keeps_its_blocks(frame: FrameType) -> bool:
    # These enter blocks only for their caller. A generator expression can do so through an ExitStack.
    if frame.f_code.co_name in ("__aenter__", "enter_async_context", "<genexpr>"):
        return False
    return is_coroutine(frame) or not _is_context_manager(frame)


def _is_context_manager(generator: FrameType) -> bool:
    """Whether the generator yields in order to lend its blocks to the caller, as a fixture does."""
    driver = generator.f_back
    while driver is not None and _passes_yields_on(driver):
        driver = driver.f_back
    if driver is None:
        return False
    name, module = driver.f_code.co_name, driver.f_globals.get("__name__", "")
    is_anyio = module.startswith("anyio.") and name == "_run_tests_and_fixtures"
    return name in ("__enter__", "__aenter__") or module.startswith(_FIXTURE_RUNNERS) or is_anyio


def _passes_yields_on(frame: FrameType) -> bool:
    """Whether this is a generator in a `yield from`, or the wrapper of a decorator such as `no_grad`."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_GENERATOR:
        return False
    opcodes = code.co_code[: frame.f_lasti + 1 : 2].rstrip(b"\0")  # zeros are inline caches
    return opcodes[-1] == dis.opmap["SEND"] or code.co_name == "generator_context"
