"""Deciding, for each call of a module, whether to replay it, to record it, or to leave it to its children.

A guard may fail on one rank only, and each rank has its own clock. So where a call needs all ranks they vote
on replaying it, and tell each other what came of a call that they did not replay. Whether there is a
vote depends only on what they have agreed.
"""

import os
import sys
import threading
import warnings
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn

from globalmode import _torch
from globalmode._torch import guards
from globalmode.comm import tracing, world
from globalmode.comm.source_lines import caller
from globalmode.engine import commands
from globalmode.mode.block import Block, OpenBlocks, current_global_mode
from globalmode.programs import budget
from globalmode.programs.capture.state import PROGRAMS
from globalmode.programs.capture.tracer import Reads
from globalmode.programs.graph import Refused
from globalmode.programs.program import Call, Program, Recording
from globalmode.programs.replay import runner
from globalmode.programs.replay.pieces import Miss
from globalmode.tensor.global_tensor import GlobalTensor

MOST_PROGRAMS = 8
"""For each site. The one that was used longest ago goes first."""
MOST_SITES = 16
MOST_DEBT = 8.0
"""A call that is not replayed adds 1 to a site's debt, and a replay takes off `_REPAID`."""
_REPAID = 0.25
FEWEST_CALLS = 6
"""A module of fewer torch functions is no quicker as a program."""
_GRAPH_COST = 7  # A recording that builds a graph costs about this many times what the first one does.
_TOO_SMALL = "it is too small"


class _Thread(threading.local):
    is_decided = False
    """Whether a module further out may be replayed on another rank, so that this one must not vote."""


thread = _Thread()
_recording = threading.Lock()
"""Under a leader any thread may replay, but a recording patches what all threads share."""


@dataclass(eq=False)
class _Site:
    """The calls of one module that are alike in ways that no rank can see otherwise than the rest."""

    is_new: bool = True
    is_shared: bool = False  # whether the last call that ran the Python needed all ranks
    programs: list[Program] = field(default_factory=list)
    reads: Reads = field(default_factory=Reads)
    debt: float = 0.0
    was_refused: bool = False
    rest: int = 0  # how many calls to leave to the module's children before another try
    rests: int = 0
    cost: float = 0.0  # the seconds to have left before the next recording
    stays_static: bool = False
    missed: deque[Any] = field(default_factory=lambda: deque(maxlen=32))
    reason: str = ""
    restarts: int | None = None


class Sites(dict[Any, _Site]):
    """Kept in the module itself, so that they go with it. A copy or a pickle of the module has none."""

    def __init__(self, module: nn.Module | None, is_marked: bool = False) -> None:
        # The guards hold the module's `__dict__`, which holds these. So they have to let go when it does.
        self.owner = None if module is None else ref(module, lambda _: self.clear())
        self.is_marked = is_marked
        self.said: set[str] = set()

    def __deepcopy__(self, memo: Any) -> "Sites":
        return Sites(None, self.is_marked)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # Unlike `dict`, `torch.load` allows it.


def sites_of(module: nn.Module) -> Sites:
    sites = vars(module).get(PROGRAMS)
    if type(sites) is not Sites or sites.owner is None or sites.owner() is not module:
        sites = vars(module)[PROGRAMS] = Sites(module, is_marked(module))
    return sites


def is_marked(module: nn.Module) -> bool:
    return bool(getattr(vars(module).get(PROGRAMS), "is_marked", False))


def is_candidate(module: nn.Module) -> bool:
    """Asked at every call of every module, so the quick answers come first."""
    if thread.is_decided:
        return False
    if not is_marked(module) and (not current_global_mode().replays or guards.is_opaque(module)):
        return False
    link = world.started()
    return not (
        (threading.main_thread().ident if link is None else link.thread) not in (threading.get_ident(), None)
        or world.is_child
        or _torch.in_backward()
        or _torch.is_recording()
        or _torch.saved_tensor_hooks()  # Checkpointing has to save the same tensors when it recomputes.
        or _torch.call_context() is _torch.TRANSFORMED
    )


def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    function, block = guards.module_call(module), current_global_mode()
    # The compiler is switched off within `is_candidate`, which therefore cannot tell whether it was on.
    if guards.is_under_compiler() or os.environ.get("GLOBALMODE_DATA_PARALLEL") == "0":
        return function(*args, **kwargs)
    sites = sites_of(module)
    with _torch.no_torch_function():
        outlines = [_outline(value) for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        key = (block, world.world_size(), world.is_led, torch.is_grad_enabled(), module.training, *outlines)
    site = sites.get(key)
    if site is None:
        if len(sites) >= MOST_SITES:
            sites.clear()
        site = sites[key] = _Site()
    # An error stops the ranks at different calls, and so may leave their sites in different states.
    restarts = commands.restarts()
    is_steady = site.programs and not site.rests
    if is_stale := not is_steady and site.restarts not in (None, restarts):
        site = sites[key] = _Site(programs=site.programs, reads=site.reads)
    site.restarts = restarts
    if site.rest or is_stale or (site.is_new and not sites.is_marked):
        digest = commands.digest()
        result = function(*args, **kwargs)
        is_shared = commands.digest() != digest
        site.rest = max(site.rest - 1, 0) if is_shared == site.is_shared else 0
        site.is_new, site.is_shared = False, is_shared
        return result
    thread.is_decided = True
    try:
        return _replay_or_run(module, sites, site, block, args, kwargs)
    finally:
        thread.is_decided = False


def _outline(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.is_nested:
        return ()
    sizes = [size if size < 2 else 2 for size in tensor.shape]
    return *sizes, tensor.sbp if isinstance(tensor, GlobalTensor) else None


def _replay_or_run(module: nn.Module, sites: Sites, site: _Site, block: Block, args: Any, kwargs: Any) -> Any:
    call, refusal, is_watched = None, None, _is_watched()
    with _torch.unseen() if is_watched else _torch.no_torch_function():
        try:
            call = None if is_watched else Call(module, block, args, kwargs)
        except Refused as refused:
            refusal = str(refused)
        try:
            for program in tuple(site.programs) if call is not None else ():
                assert call is not None
                if program.fits(call) and _holds(program, call, site):
                    try:
                        result = program.replay(call)
                    except runner.Outvoted:
                        raise
                    except Miss:
                        site.reason = "it takes another path for other values"
                        continue
                    site.programs = [program, *(other for other in site.programs if other is not program)]
                    site.debt, site.was_refused = max(site.debt - _REPAID, 0), False
                    return result
            if site.is_shared and not world.is_led:
                commands.replay(runner.vote_for_python)
        except runner.Outvoted:
            pass
    if not _recording.acquire(blocking=False):
        return guards.module_call(module)(*args, **kwargs)
    try:
        return _run(module, sites, site, call, refusal, args, kwargs)
    finally:
        _recording.release()


def _is_watched() -> bool:
    """Whether a debugger, a profiler, anomaly detection or another library's mode wants to see the Python."""
    if sys.gettrace() or sys.getprofile() or torch.is_anomaly_enabled() or _torch.count_dispatch_modes():
        return True
    modes = _torch.function_modes()
    return not all(isinstance(mode, OpenBlocks) or guards.is_default_device_mode(mode) for mode in modes)


def _holds(program: Program, call: Call, site: _Site) -> bool:
    arguments, snapshot = call.arguments, program.snapshot
    if program.replayer.graph.is_shared != site.is_shared:
        return False
    if (changed := snapshot.change(call.module)) is not None:
        site.reason = f"{changed} keeps changing"
        return False
    return not snapshot.holds_any(arguments.tensors, arguments.objects)


class _Outcome(NamedTuple):
    """What one rank has to tell of a call whose Python ran."""

    fingerprint: int | None
    refusal: str | None
    would_rehearse: bool
    has_time: bool


def _run(
    module: nn.Module,
    sites: Sites,
    site: _Site,
    call: Call | None,
    refusal: str | None,
    args: Any,
    kwargs: Any,
) -> Any:
    digest, recording = commands.digest(), None
    has_time = budget.seconds_left() > site.cost
    if call is not None and has_time and _is_worth_recording(site, call):
        recording = Recording(call, site.reads, [program.snapshot for program in site.programs])
        before, only_traces = budget.spent, not site.reads.codes
        result = recording.run()
        refusal = recording.refusal
        is_cut_short = refusal is not None and refusal.startswith(budget.OUT_OF_TIME)
        site.cost = (budget.spent - before) * (_GRAPH_COST if only_traces else 2 if is_cut_short else 1.5)
        refusal = None if is_cut_short else refusal
    else:
        result = guards.module_call(module)(*args, **kwargs)
    site.is_new, site.is_shared = False, commands.digest() != digest

    program = None if recording is None else recording.program
    earlier = None
    if program is not None:
        graph = program.replayer.graph
        if graph.is_shared != site.is_shared or (len(graph.calls) < FEWEST_CALLS and not sites.is_marked):
            program, refusal = None, _TOO_SMALL
        elif not (site.stays_static or program.replayer.writes_outside):
            earlier = _at_other_sizes(site, program)
    can_rehearse = (
        recording is not None and earlier is not None and budget.seconds_left() > 2 * recording.seconds
    )
    own = _Outcome(None if program is None else program.replayer.fingerprint, refusal, can_rehearse, has_time)
    outcomes = _of_all_ranks(site, own)
    if program is not None and all(outcome.fingerprint == own.fingerprint for outcome in outcomes):
        site.programs.insert(0, program)
        if all(outcome.would_rehearse for outcome in outcomes):
            assert recording is not None and earlier is not None
            dynamic = recording.rehearse(earlier)
            fingerprint = dynamic and dynamic.replayer.fingerprint
            site.stays_static = set(_of_all_ranks(site, fingerprint)) != {fingerprint} or dynamic is None
            site.programs[1:1] = [] if site.stays_static or dynamic is None else [dynamic]
        del site.programs[MOST_PROGRAMS:]

    # A first refusal may be for something that happens once, such as a cache being filled or a warning.
    refusal = next((outcome.refusal for outcome in outcomes if outcome.refusal), None)
    if not all(outcome.has_time for outcome in outcomes):  # Its children would cost no less to record.
        _report(module, sites, budget.OUT_OF_TIME)
        return result
    site.debt += 1
    if (refusal and site.was_refused) or refusal == _TOO_SMALL or site.debt > MOST_DEBT:
        _rest(module, sites, site, refusal or site.reason or "its arguments keep changing")
    else:
        site.was_refused = refusal is not None
    return result


def _of_all_ranks(site: _Site, value: Any) -> list[Any]:
    with _torch.unseen():
        return commands.exchange(value) if site.is_shared and not world.is_led else [value]


def _is_worth_recording(site: _Site, call: Call) -> bool:
    # If sizes cannot be left open, only a call that has come before is likely to come again.
    is_fixed = site.stays_static or any(program.replayer.writes_outside for program in site.programs)
    key = call.structure, call.forms, call.numbers
    if is_fixed and key not in site.missed and not any(program.fits(call) for program in site.programs):
        site.missed.append(key)
        site.reason = "its shapes or numbers keep changing"
        return False
    return True


def _at_other_sizes(site: _Site, program: Program) -> Program | None:
    """An earlier program that differs from this one only in sizes, or in numbers among its arguments."""
    for other in site.programs:
        is_alike = other.structure == program.structure and other.open_forms == program.open_forms
        if is_alike and (other.forms != program.forms or other.numbers != program.numbers):
            return other
    return None


def _rest(module: nn.Module, sites: Sites, site: _Site, reason: str) -> None:
    """Drop the site's programs, and try again after ever more calls, since the cause may go away."""
    site.rests += 1
    site.rest = 2**site.rests if sites.is_marked else 8 * 4**site.rests
    site.programs, site.reads, site.reason = [], Reads(), ""
    site.debt, site.was_refused, site.stays_static = 0.0, False, False
    if reason == _TOO_SMALL:
        site.rest *= 1024
    else:
        _report(module, sites, reason)


def _report(module: nn.Module, sites: Sites, reason: str) -> None:
    name = type(module).__name__
    tracing.emit(tracing.Refusal(name, reason, caller()))
    if sites.is_marked and reason not in sites.said:
        sites.said.add(reason)
        warnings.warn(f"data_parallel({name}) stays op by op: {reason}.", stacklevel=2)
