"""The leader's end: what the followers are told of each command, and what it does without them."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from globalmode import _torch, arguments
from globalmode._torch import Op
from globalmode.arguments import Args, Kwargs, operands, substituted
from globalmode.comm import agreement, objects, tracing, world
from globalmode.comm.link import Link
from globalmode.engine import buckets, commands
from globalmode.engine.commands import Access, Command, Declined, Sharing
from globalmode.errors import GlobalModeError, Unsendable
from globalmode.function_traits import TRAITS
from globalmode.layouts import Layout, Placement
from globalmode.leader.ops import is_builtin
from globalmode.leader.sending import Order, Sender
from globalmode.programs.replay import led
from globalmode.rules.table import has_rule
from globalmode.tensor import replicas
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import is_stored, spec_of
from globalmode.tensor.pieces import piece_of
from globalmode.tensor.sharding import Sharding

_WAY_OUT = (
    "Plain tensors, such as weights that are not sharded, are unharmed and can still be saved. "
    "gm.start() starts new followers."
)
_MEMO = "the followers' memo"
_COPY = torch.ops.aten.copy_.default


class Leader:
    """Takes the commands of all threads in turn. `on_failure` ends the followers, and gives their fate."""

    def __init__(self, link: Link, on_failure: Callable[[GlobalModeError], str]) -> None:
        self.link, self.sender = link, Sender(link)
        self.failure: GlobalModeError | None = None
        self._on_failure = on_failure
        self._lock = threading.Lock()

    def __call__(self, command: Command) -> Any:
        name = command.function.__name__
        if world.is_child or name in ("compare", "report"):
            return command.run()
        world.require_others()
        with self._lock:
            if world.started() is not self.link:  # Another thread has stopped the followers meanwhile.
                return command.run()
            try:
                return getattr(self, f"_{name}", self._as_it_is)(command, *command.args, **command.kwargs)
            except Exception as error:
                if self.link.broken is None or isinstance(error, Unsendable):
                    raise
            raise self.explain_failure()

    def explain_failure(self) -> GlobalModeError:
        if self.failure is None:
            cause = self.link.broken
            assert cause is not None
            text = str(cause).removesuffix(" The cause is in the output of the rank that ended first.")
            self.failure = type(cause)(" ".join(filter(None, [text, self._on_failure(cause), _WAY_OUT])))
        return type(self.failure)(*self.failure.args)

    def _run(self, command: Command, order: Order) -> Any:
        return self.sender.run(order, command.run)

    def _as_it_is(self, command: Command, *args: Any, **kwargs: Any) -> Any:
        return self._run(command, Order(command.name, args, kwargs))

    # One method for each command that needs more than `_as_it_is`

    def _call_function(self, command: Command, func: Any, args: Args, kwargs: Kwargs) -> Any:
        is_dropout = func is F.scaled_dot_product_attention or getattr(func, "__name__", "") == "dropout"
        order = Order(
            "call_function",
            command.args,
            written=operands([kwargs["out"]]) if "out" in kwargs else (),
            draws=is_dropout and _may_drop(func, args, kwargs),
            can_wait=True,
            is_view=getattr(TRAITS.get(func), "bare_name", "") in _VIEWS,
        )
        if any(type(tensor) is not GlobalTensor for tensor in order.written):
            return Declined.NEEDS_DISPATCH
        try:
            return self.sender.run_when_ready(order, command.run_unless_declined)
        except Unsendable:
            return Declined.NEEDS_DISPATCH

    def _run_op(self, command: Command, op: Op, args: Args, kwargs: Kwargs) -> Any:
        may_write, draws, is_view, takes_memory = _kind_of(op)
        written, once = [], dict[int, Sharding | None]()
        if may_write:
            tensors = operands(args, kwargs)
            written = [tensors[position] for position in arguments.written(op, args, kwargs)]
            once = dict.fromkeys(map(id, tensors)) if takes_memory else {}
            if op is _COPY and is_stored(args[0]) and args[0].shape == args[1].shape:  # `load_state_dict`
                once = _rows_for(args[1], spec_of(args[0]).sharding)
            # Batch norm's statistics are the one kind of plain tensor that a split op writes to.
            if "batch_norm" not in op.__name__ and not all(isinstance(t, GlobalTensor) for t in written):
                return self._alone(op, args, kwargs, is_fallback=False)
        try:
            if op.namespace == "aten" or has_rule(op):
                order = Order("run_op", command.args, {}, once, written, draws, True, is_view)
                return self._run(command, order)
        except Unsendable:
            pass
        return self._alone(op, args, kwargs, is_fallback=True)

    def _alone(self, op: Op, args: Args, kwargs: Kwargs, is_fallback: bool) -> Any:
        """Gather the operands here, and run the op as one process would. Its results are plain."""
        tensors = operands(args, kwargs)
        targets = [tensors[position] for position in arguments.written(op, args, kwargs)]
        spread = {id(tensor): tensor for tensor in tensors if isinstance(tensor, GlobalTensor)}
        if is_fallback and not all(tensor.global_layout.is_broadcast for tensor in spread.values()):
            tracing.record_fallback(str(op))
        access = Access.MEMORY if _kind_of(op)[3] else Access.COPY
        wholes = {key: self._issue(commands.read, tensor, access) for key, tensor in spread.items()}
        new_args, new_kwargs = substituted(args, kwargs, [wholes.get(id(t), t) for t in tensors])
        with _torch.no_torch_function():
            result = op(*new_args, **new_kwargs)
            for target in (target for target in targets if id(target) in spread):
                whole = wholes[id(target)]
                self._issue(commands.run_op, torch.ops.aten.resize_.default, (target, whole.shape), {})
                self._issue(commands.run_op, _COPY, (target, whole), {})
        originals = {id(whole): spread[key] for key, whole in wholes.items()}
        return arguments.replaced(result, lambda tensor: originals.get(id(tensor), tensor))

    def _issue(self, function: Callable[..., Any], *args: Any) -> Any:
        return getattr(self, f"_{function.__name__}")(Command(function, args, {}), *args)

    def _replay(self, command: Command, program: Any, *args: Any) -> Any:
        if getattr(program, "__self__", None) is self:
            return command.run()
        if program is led.forward:
            replayer, inputs, state = args[:3]
            given = [*inputs, *state] if replayer.written else []
            written = [given[position] for position in replayer.written]
            once, draws = led.rows_of(replayer, inputs), bool(replayer.generators)
            return self._run(command, Order("replay", command.args, {}, once, written, draws))
        return self._run(command, Order("replay", command.args, draws=program is not led.backward))

    def _from_local(self, command: Command, *_: Any) -> None:
        world.require_every_rank("from_local")

    def _scatter(self, command: Command, tensor: Tensor, *rest: Any) -> Any:
        with _torch.unseen():
            blank = tensor.detach().new_empty(0)
        return self._run(command, Order("scatter", (blank, *rest)))

    def _redistribute(self, command: Command, tensor: Tensor, to: Sharding, sharing: Sharing, *_: Any) -> Any:
        once = _rows_for(tensor, None if sharing is Sharing.MIRROR else to)
        return self._run(command, Order("redistribute", command.args, command.kwargs, once, can_wait=True))

    def _deep_copy(self, command: Command, tensor: GlobalTensor, memo: dict[Any, Any]) -> Any:
        return self._run(command, Order("deep_copy", (tensor, memo.setdefault(_MEMO, _Memo()))))

    def _read(self, command: Command, tensor: GlobalTensor, access: Access = Access.VALUE) -> Any:
        if access is not Access.MEMORY and replicas.is_at_hand(tensor):
            return command.run()
        if access in (Access.VALUE, Access.COPY):  # Nobody else needs it.
            spec = spec_of(tensor)
            here = Sharding(Layout.whole(Placement(spec.device.type, [0]), spec.shape))
            sharing = Sharing.COPY if access is Access.COPY else Sharing.BORROW
            whole = piece_of(self._issue(commands.redistribute, tensor, here, sharing))
        else:
            whole = self._as_it_is(command, tensor, access)
        if self.link.nccl_is_open and whole.is_cuda:  # An aborted collective ends without an error.
            torch.cuda.current_stream(whole.device).synchronize()
            if self.link.broken is not None:
                raise self.link.broken
        return whole

    def _sum_gradient(
        self,
        command: Command,
        grad: Any,
        spec: Any,
        is_global: bool,
        into: Any = None,
        overwrite: bool = False,
    ) -> Any:
        if not is_global and into is not None:
            with _torch.no_torch_function():
                if not buckets.is_own_memory(into):
                    return None
            into = None
        written = [] if into is None else [into]
        order = Order(
            "sum_gradient", (grad, spec, is_global, into, overwrite), written=written, can_wait=True
        )
        return self._run(command, order)

    def _finish_gradients(self, command: Command) -> Any:
        return command.run() if self.link.broken is not None else self._as_it_is(command)

    def _exchange(self, command: Command, value: Any) -> list[Any]:
        return [value] * self.link.size

    def _forget_decisions(self, command: Command) -> None:
        self.sender.ops.forget()
        self._as_it_is(command)

    # Outside commands

    def adopt(self, group: list[GlobalTensor]) -> None:
        """Give the followers broadcast tensors that are older than they are, and that share their memory."""
        commands.replay(self._adopt, group)

    def _adopt(self, group: list[GlobalTensor]) -> None:
        with _torch.unseen():
            whole, *rest = replicas.outline(group)
        self.sender.run(Order("rebuild", (whole, *rest), once={id(whole): None}), lambda: group)

    def lend(self, work: Any) -> None:
        """All ranks call `work.begin()`, the followers on what `work.for_followers()` makes.

        They stay in that call, with the script's present folder and environment, until `Link.reclaim`.
        """
        self.sender.has_greeted = False
        commands.replay(_begin, work)

    def reports(self) -> list[Any]:
        return commands.replay(self._reports)

    def _reports(self) -> list[Any]:
        everyones: list[Any] = self.sender.run(Order("report", ()), lambda: objects.all_gather_object(None))
        return everyones[1:]


def _rows_for(tensor: Tensor, to: Sharding | None) -> dict[int, Sharding | None]:
    """`Order.once` for a tensor of which followers read only their pieces in `to`, or all without it."""
    if isinstance(tensor, GlobalTensor):
        return {}
    if to is None or to.cycles > 1 or to.layout.is_partial:
        return {id(tensor): None}
    return {id(tensor): Sharding(to.layout.on(tensor.device.type))}


def _begin(work: Any) -> None:
    agreement.check()  # A follower that has failed skips this, and the leader must not count on it.
    work.begin()


_VIEWS = frozenset(["view", "transpose", "permute", "t", "squeeze", "unsqueeze", "expand", "chunk", "split"])


class _Memo:
    """Stands in a `deepcopy`'s memo for the one that each follower has."""

    def for_followers(self) -> tuple[Any, ...]:
        return (dict,)


def _may_drop(func: Any, args: Args, kwargs: Kwargs) -> bool:
    if func is F.scaled_dot_product_attention:
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    return not (func is F.dropout and not (kwargs["training"] and kwargs["p"]))


@functools.cache
def _kind_of(op: Op) -> tuple[bool, bool, bool, bool]:
    """Whether it may write, may draw, makes a view, and makes one tensor use another's memory."""
    name = arguments.name_of(op)
    return (
        _torch.schema(op).is_mutable or "batch_norm" in name,
        torch.Tag.nondeterministic_seeded in op.tags or not is_builtin(op),
        op.is_view,
        name in ("set_", "set_data"),
    )
