"""The first call with a key goes through the router. If that sent nothing, later ones are replayed."""

from typing import Any

from globalmode._torch import no_subclass_function
from globalmode.arguments import Args, Kwargs
from globalmode.engine import op_log
from globalmode.engine.fast_path import replays
from globalmode.engine.known_calls import KnownCall
from globalmode.tensor.cache_keys import Call


def describe(call: Call, digest: int | None) -> KnownCall:
    """Whether the fast path takes a call follows from the call alone, and not from what a rank has cached."""
    traits = call.traits
    is_for_fast_path = (traits.is_piecewise or traits.is_chain) and not call.is_transformed
    return KnownCall(digest, is_for_fast_path, minds_grad=call.has_grad or traits.is_chain)


def run_unreplayed(known: KnownCall, func: Any, call: Call, args: Args, kwargs: Kwargs) -> Any:
    """Make the call op by op. The first time, learn to replay it if that is possible."""
    with no_subclass_function():
        if known.is_tried:
            return func(*args, **kwargs)
        with op_log.recording() as log:
            result = func(*args, **kwargs)
        known.is_tried = True
        if call.is_pinned_down and call.traits.is_piecewise:
            known.replay = replays.on_pieces(func, call.tensors, log, result)
        elif call.is_pinned_down and (len(call.tensors) == 1 or call.traits.second_is_pattern):
            # Autograd has to know of a view if a later write to it may need a gradient.
            known.replay = replays.as_chain(
                args[0] if args else None, log, result, may_view=not call.has_grad
            )
    return result
