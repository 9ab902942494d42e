"""The commands: the only way into the engine.

Everything that computes on a global tensor's pieces, or that communicates for one, is a call of a function in
this file. Ranks that are given the same commands make the same collectives. So this is also where the ranks'
agreement is hashed, and where `trace()` gets its events from.

    compute      call_function  run_op  replay
    make         create  from_local  scatter  redistribute  deep_copy
    read         read
    gradients    sum_gradient  finish_gradients
    bookkeeping  compare  exchange  report  forget_decisions

A command is not differentiable; `dispatch` puts autograd around it. Keep the set small: a new kind of op
needs a rule or a decomposition, not a command.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from globalmode._torch import (
    Op,
    any_requires_grad,
    count_dispatch_modes,
    frames,
    is_jit_tracing,
    no_torch_function,
    unseen,
)
from globalmode.arguments import Args, Kwargs, operands
from globalmode.comm import agreement, objects, tracing, world
from globalmode.comm.agreement import fold_call
from globalmode.engine import (
    call_digests,
    fast_path,
    op_log,
    placements,
    plain_tensors,
    router,
    sharded_gradients,
)
from globalmode.engine.buckets import PendingGradient, buckets, is_bucket
from globalmode.engine.known_calls import KNOWN_CALLS
from globalmode.engine.propagation import decisions
from globalmode.function_traits import BACKWARD, TRAITS, traits_of
from globalmode.layouts import Layout, Placement
from globalmode.tensor import half_terms, pieces, wrapping
from globalmode.tensor.cache_keys import Call
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import is_foreign, spec_of, stamp_of
from globalmode.tensor.resharding import reshard
from globalmode.tensor.sharding import Sharding, everywhere
from globalmode.tensor.spec import TensorSpec, make_spec, spec_like

P = ParamSpec("P")
R = TypeVar("R")


class Command(NamedTuple):
    """One call of a command, as `intercepted` hands it over."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Kwargs

    @property
    def name(self) -> str:
        return self.function.__name__

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def run_unless_declined(self, on_accept: Callable[[], None]) -> Any:
        """Run a `call_function`, and call back before it does any work, unless it declines."""
        _thread.on_accept = on_accept
        try:
            return self.function(*self.args)
        finally:
            _thread.on_accept = None


class _Thread(threading.local):
    is_in_command = False
    on_accept: Callable[[], None] | None = None
    led = 0  # how many commands it has sent to followers

    def __init__(self) -> None:
        self.postponed: deque[Callable[[], object]] = deque()


_thread = _Thread()
_interceptor: Callable[[Command], Any] | None = None


def _command(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function a command. The two that run for every op do this by hand, to save a Python call."""

    def issue(*args: Any, **kwargs: Any) -> Any:
        if _interceptor is not None and not _thread.is_in_command:
            return _hand_over(Command(function, args, kwargs))
        return function(*args, **kwargs)

    return wraps(function)(issue)


def _hand_over(command: Command) -> Any:
    _thread.is_in_command = True
    try:
        return (_interceptor or Command.run)(command)  # another thread may just have removed it
    finally:
        _thread.is_in_command = False
        while _thread.postponed:
            _thread.postponed.popleft()()


def between_commands(callback: Callable[[], object]) -> None:
    """Call back now or, if this thread is in an intercepted command, as soon as that is over."""
    if _thread.is_in_command:
        _thread.postponed.append(callback)
    else:
        callback()


@contextmanager
def intercepted(interceptor: Callable[[Command], Any]) -> Iterator[None]:
    """Hand each command, from any thread, to `interceptor`, which has to return `command.run()`.

    The engine may issue commands while it runs one, as a decomposition does. Those are not handed over.
    """
    global _interceptor
    outer = _interceptor

    def through_both(command: Command) -> Any:
        assert outer is not None
        through_outer = wraps(command.function)(lambda *a, **k: outer(Command(command.function, a, k)))
        return interceptor(command._replace(function=through_outer))

    _interceptor = interceptor if outer is None else through_both
    try:
        yield
    finally:
        _interceptor = outer


# Compute


class Declined(Enum):
    """Why `call_function` has no result."""

    NEEDS_DISPATCH = auto()  # let torch take the call through autograd, down to `run_op`
    HAS_SUBCLASS = auto()  # another library's tensor is among the arguments
    IS_APART = auto()  # bring the operands to the same ranks, and call again


_NEEDS_DISPATCH = Declined.NEEDS_DISPATCH


def call_function(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Have the ranks agree on a call of a torch function, and make it if it is one for the fast path.

    The call is hashed here, and not its aten ops, so that ranks agree whether or not each has it cached.
    """
    if _interceptor is not None and not _thread.is_in_command:
        return _hand_over(Command(call_function, (func, args, kwargs), {}))
    traits = TRAITS.get(func) or traits_of(func)
    if is_jit_tracing():  # It records even questions about a tensor, and wants the same record from each run.
        with unseen():
            plain = [t for t in operands(args, kwargs) if not isinstance(t, GlobalTensor)]
            plain_tensors.compare_operands(plain, traits, args, kwargs)
        return _NEEDS_DISPATCH
    call = Call(func, traits, args, kwargs)
    known = KNOWN_CALLS.get(call.key)
    if known is None and placements.must_meet_first(call, args, kwargs):
        return Declined.IS_APART
    if call.uncompared:
        if func not in BACKWARD and any(map(is_foreign, call.uncompared)):
            return Declined.HAS_SUBCLASS
        if not world.is_led:  # Its plain tensors all come from one rank.
            plain_tensors.compare_operands(call.uncompared, traits, args, kwargs)
    if call.numbers and not world.is_led:
        agreement.note(f"{traits.name}() with {call.numbers}")
    if known is None:
        known = KNOWN_CALLS.keep(call.key, fast_path.describe(call, call_digests.hash_new_call(call)))
    elif known.call_hash is not None:
        fold_call(known.call_hash, call.stamps)

    if not known.is_for_fast_path or (known.minds_grad and any_requires_grad(*call.tensors)):
        return _NEEDS_DISPATCH
    if _interceptor is not None and (on_accept := _thread.on_accept) is not None:
        _thread.on_accept = None
        on_accept()
    # A dispatch mode, such as a FLOP counter, has to see whole ops.
    if known.shortcut is None or op_log.current.log is not None or count_dispatch_modes():
        return fast_path.run_op_by_op(known, func, call, args, kwargs)
    return known.shortcut(args, call.pieces, call.named_pieces)


def run_op(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run an aten op or a user's op. It adds nothing to the digest: it follows from a call that did."""
    if _interceptor is not None and not _thread.is_in_command:
        return _hand_over(Command(run_op, (op, args, kwargs), {}))
    with no_torch_function():
        return router.route(op, args, kwargs)


@_command
def replay(program: Callable[..., R], *args: Any) -> R:
    """Run many ops at once, by code that was prepared for them: a compiled graph, or a module's program.

    The program works on pieces, and has to hash its inputs and report its arithmetic itself.
    """
    return program(*args)


# Make


class Arange(NamedTuple):
    start: float
    step: float


@_command
def create(spec: TensorSpec, values: complex | Arange | None = None) -> GlobalTensor:
    """A new tensor, of which each rank allocates only its piece: uninitialised, filled or counting up."""
    with no_torch_function():
        if not isinstance(values, Arange):
            return wrapping.wrap(spec.empty() if values is None else spec.empty().fill_(values), spec)
        ((first, last),) = spec.layout.region(world.rank()) or ((0, 0),)
        exact = torch.float64 if spec.dtype.is_floating_point else torch.int64
        positions = torch.arange(first, last, dtype=exact, device=spec.device)
        return wrapping.wrap((positions * values.step + values.start).to(spec.dtype), spec)


@_command
def from_local(piece: Tensor, layout: Layout) -> GlobalTensor:
    """A tensor made of each rank's `piece`, sharing its memory if that is contiguous."""
    with no_torch_function():
        return wrapping.wrap_users_piece(piece, layout)


@_command
def scatter(tensor: Tensor, rank: int, spec: TensorSpec) -> GlobalTensor:
    """A copy of the plain `tensor` of one rank. Of the other ranks' tensors, only the device counts."""
    agreement.note("to_global()")
    with no_torch_function():
        holder = Sharding(Layout.whole(Placement(tensor.device.type, [rank]), spec.shape))
        whole = tensor.detach() if world.rank() == rank else tensor.new_empty(0, dtype=spec.dtype)
        return wrapping.wrap(wrapping.owned(reshard(whole, holder, spec.sharding), spec, tensor), spec)


class Sharing(Enum):
    """Whether the result of `redistribute` shares memory with its source."""

    COPY = auto()  # never
    BORROW = auto()  # on some ranks perhaps, so it is for reading only
    MIRROR = auto()  # in effect always: a write to either reaches the other. The source is plain


@_command
def redistribute(
    tensor: Tensor, sharding: Sharding, sharing: Sharing, stride: Sequence[int] | None = None
) -> GlobalTensor:
    """The value of a plain or global tensor in another sharding. A copy may be given a `stride`."""
    _hash_identity(tensor)
    with no_torch_function():
        if sharing is Sharing.MIRROR:
            return wrapping.wrap_mirror(tensor, sharding)
        spec = spec_like(tensor, sharding) if stride is None else make_spec(sharding, tensor.dtype, stride)
        if sharing is Sharing.COPY:
            return wrapping.wrap(pieces.copy_in(tensor, spec), spec)
        return wrapping.wrap(wrapping.owned(pieces.piece_in(tensor, sharding), spec, None), spec)


@_command
def deep_copy(tensor: GlobalTensor, memo: dict[Any, Any]) -> GlobalTensor:
    """The values for `copy.deepcopy`. Tensors that share memory get copies that do."""
    with no_torch_function():
        return wrapping.wrap_deep_copy(tensor, memo)


# Read


class Access(Enum):
    """What `read` returns."""

    VALUE = auto()  # the whole value, not to be written to
    COPY = auto()  # the whole value, in new memory
    MEMORY = auto()  # the whole value, in memory through which a write reaches the tensor
    SAVED = auto()  # the whole value, sharing a storage with what its views gave
    PIECE = auto()  # this rank's piece, through which a write reaches the tensor


@_command
def read(tensor: GlobalTensor, access: Access = Access.VALUE) -> Tensor:
    """The tensor's values as a plain tensor, on every rank of the world."""
    with no_torch_function():
        if access is Access.PIECE:  # One rank alone may ask for this.
            return pieces.expose_piece(tensor)
        _hash_identity(tensor)
        if access is Access.VALUE:
            return pieces.whole_of(tensor)
        if access is Access.MEMORY:
            return pieces.expose_whole(tensor)
        if access is Access.SAVED:
            return pieces.whole_for_saving(tensor)
        spec = spec_of(tensor)
        return pieces.copy_in(
            tensor, spec.with_sharding(everywhere(spec.layout.placement.type, spec.layout.shape))
        )


def _hash_identity(tensor: Tensor) -> None:
    """Have the ranks check that they all mean this tensor, before its pieces are put together."""
    if isinstance(tensor, GlobalTensor) and not tensor.global_layout.is_broadcast:
        agreement.fold(stamp_of(tensor))


# Gradients


@_command
def sum_gradient(
    grad: GlobalTensor, spec: TensorSpec, is_global: bool, into: Tensor | None = None, overwrite: bool = False
) -> PendingGradient | None:
    """Begin to add up a partial gradient, in a bucket or to its slices. `finish_gradients` completes the sum.

    It goes into a new plain or global tensor laid out as `spec`, or `into` an existing one. If that one
    cannot wait for its sum, nothing is done and the result is None.
    """
    with no_torch_function():
        if spec.sharding.is_stored:
            if not sharded_gradients.can_start(spec, into):
                return None
            terms = half_terms.unrounded_terms(grad)
            term = pieces.piece_of(grad) if terms is None else terms
            return PendingGradient(sharded_gradients.start(term, spec, into, overwrite), is_in_bucket=False)
        if into is not None:
            return buckets.add(grad, spec, into, overwrite)
        pending = buckets.start(grad, spec, is_global)
        return pending._replace(tensor=wrapping.wrap(pending.tensor, spec)) if is_global else pending


@_command
def finish_gradients() -> None:
    sharded_gradients.finish()
    buckets.finish()


# Bookkeeping


@_command
def compare(value: str | Tensor, name: str | None = None, *, is_random: bool = False) -> None:
    """Have the ranks check, by their next collective, that they have the same text or plain tensor.

    A tensor without a `name` is an input or a weight, and is compared once for as long as its memory lives.
    One with a name has just been made. If it `is_random`, `name` is the op that drew it.
    """
    if isinstance(value, str):
        agreement.note(value)
    elif name is None:
        plain_tensors.compare_once(value)
    elif is_random:
        plain_tensors.compare_draw(value, name)
    else:
        agreement.note_tensor(value, name)


@_command
def exchange(value: Any) -> list[Any]:
    """Every rank's small picklable `value`, in the order of the ranks. It raises if they have disagreed."""
    return objects.all_gather_object(value)


@_command
def report(*, fallback: str | None = None, flops: int = 0, spread: str | None = None) -> None:
    """Tell `trace()` of work that ran whole outside the engine, or of how some is spread. Ask `is_traced`."""
    if spread is not None:
        tracing.emit(tracing.Spread(frames.outermost_module(), spread))
    if fallback is not None:
        tracing.record_fallback(fallback)
    if flops:
        tracing.record_work(flops, flops, is_split=False)


def digest() -> int:
    """It changes with each command that all ranks have to issue together."""
    return _thread.led if world.is_led else agreement.stamp()


def restarts() -> int:
    """It changes with each error that has stopped the ranks' programs, perhaps at different places."""
    return 0 if world.is_led else agreement.restarts()


def count_as_led() -> None:
    _thread.led += 1


def is_in_bucket(grad: Tensor) -> bool:
    return is_bucket(grad.untyped_storage())


def is_traced() -> bool:
    return bool(tracing.listeners)


@_command
def forget_decisions() -> None:
    """Decide every op afresh, since its rule may have changed."""
    for cache in KNOWN_CALLS, router.HANDLERS, decisions.DECISIONS:
        cache.clear()
