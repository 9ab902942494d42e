"""The deferred ops between the projections and attention, which `prepare_qkv` does in one launch."""

from typing import Any, NamedTuple

from torch import Tensor

from globalmode._torch.fusion import parameter
from globalmode_kernels.fusion.deferred import Deferred, Frame, Op, args_of, resolve, value
from globalmode_kernels.fusion.matches import CAT
from globalmode_kernels.ops import prepare_qkv
from globalmode_kernels.ops.prepare_qkv import Stream

_ABSENT = Stream(None)
_NO_TABLES = (None, None, False)


class _Match(NamedTuple):
    """One of q, k and v. `tables` is cos, sin and `per_pair`."""

    op: Deferred
    stream: Stream
    eps: float | None
    tables: tuple[Any, Any, bool]


def prepare_together(frame: Frame, is_head_major: bool) -> None:
    """Compute those of the frame's ops that are queries, keys and values on their way to attention.

    Results always lie token by token in memory. Only torch's own attention is known to take such a tensor as
    a `[batch, heads, tokens, head_dim]` view, so for other code those views are left to the stock ops.
    """
    token_dim = 2 if is_head_major else 1
    found = []
    for x in tuple(frame):
        is_candidate = x.op is CAT or x.op is ROTARY or x.op is RMS_NORM or x.op is UNFLATTEN
        if is_candidate and (match := _match(frame, x, token_dim)) is not None:
            found.append(match)
    if not found:
        return
    found.sort(key=lambda match: match.eps is None and match.tables[0] is None)  # values come last
    if not _run(frame, found, token_dim) and len(found) > 1:
        for match in found:
            _run(frame, [match], token_dim)


def _run(frame: Frame, matches: list[_Match], token_dim: int) -> bool:
    cos, sin, per_pair = matches[0].tables
    epsilons = {match.eps for match in matches if match.eps is not None}
    if len(matches) > 3 or len(epsilons) > 1:
        return False
    if len(matches) > 1:
        tables = matches[1].tables
        if tables[0] is not cos or tables[1] is not sin or tables[2] != per_pair:
            return False
    if len(matches) == 3 and (matches[2].eps is not None or matches[2].tables[0] is not None):
        return False
    streams = [match.stream for match in matches] + [_ABSENT] * (3 - len(matches))
    results = prepare_qkv.run(streams, cos, sin, epsilons.pop() if epsilons else 0.0, per_pair, or_none=True)
    for match, result in zip(matches, results or ()):
        resolve(frame, match.op, result if token_dim == 1 else result.transpose(1, 2))
    return results is not None


def _match(frame: Frame, op: Deferred, token_dim: int) -> _Match | None:
    x, tables = op, _NO_TABLES
    if (rotary := args_of(x, ROTARY)) is not None:
        _, x, cos, sin, per_pair, dim = rotary
        if dim != token_dim:
            return None
        tables = cos, sin, per_pair
    joined = args_of(x, CAT)
    if joined is not None and joined[2] in (token_dim, token_dim - 4):
        first, second = _run_of(frame, joined[0], token_dim), _run_of(frame, joined[1], token_dim)
    elif joined is not None and x is op:
        return None
    else:
        first, second = _run_of(frame, x, token_dim), (None, None, None)
    if first is None or second is None or (None not in (first[2], second[2]) and first[2] != second[2]):
        return None
    eps = second[2] if first[2] is None else first[2]
    return _Match(op, Stream(first[0], second[0], first[1], second[1]), eps, tables)


def _run_of(frame: Frame, x: Any, token_dim: int) -> tuple[Any, Any, Any] | None:
    """Tokens before their norm as `[batch, tokens, heads, head_dim]`, and the norm's weight and eps."""
    if type(x) is Tensor and x.ndim == 4:
        return x if token_dim == 1 else x.transpose(1, 2), None, None
    view = args_of(x, UNFLATTEN)
    norm = args_of(x if view is None else view[0], RMS_NORM)
    if norm is None:
        x, weight, eps = value(frame, x), None, None
    else:
        x, weight, eps = norm[1], parameter(norm[0], "weight"), norm[0].eps
        if weight.shape != x.shape[-1:]:
            return None
        if view is not None:  # the norm spans all heads
            if token_dim != 1 or x.ndim != 3 or view[1] not in (2, -1):
                return None
            x = x.unflatten(2, view[2])
    if not isinstance(x, Tensor) or x.ndim != 4:
        return None
    return x if token_dim == 1 else x.transpose(1, 2), weight, eps


def _rotated_alone(frame: Frame, *args: Any) -> Any:
    alone = Deferred()
    alone.op, alone.args = ROTARY, args
    match = _match(frame, alone, 1)
    return alone.result if match is not None and _run(frame, [match], 1) else None


def _rotated(function: Any, x: Tensor, cos: Tensor, sin: Tensor, per_pair: bool, dim: int) -> Any:
    return function(x, cos, sin) if per_pair else function(x, (cos, sin), sequence_dim=dim)


RMS_NORM = Op(lambda module, x: module(x))
UNFLATTEN = Op(lambda x, dim, sizes: x.unflatten(dim, sizes))
ROTARY = Op(_rotated, _rotated_alone)
