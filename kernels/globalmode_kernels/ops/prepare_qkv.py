"""All that happens to queries, keys and values between their projections and attention, in one launch."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import globalmode as gm
from globalmode import Rule
from globalmode_kernels.ops.checks import (
    check_eps,
    check_flag,
    check_floats,
    check_operand,
    check_same_device,
    check_same_dtype,
    widened,
)
from globalmode_kernels.runtime.kernel import Draw, Kernel
from globalmode_kernels.runtime.plan import Plan
from globalmode_kernels.runtime.program import (
    Entry,
    Source,
    ceil_div,
    float_bits,
    pack_width,
    row_block,
    row_strides,
)

SOURCE = Source("prepare_qkv", packed=("prepare_qkv",))
_OP = "prepare_qkv"
Maybe = Tensor | None


class Stream(NamedTuple):
    """One of q, k and v: its tokens, those that follow them, and the RMSNorm weight of each run."""

    first: Any
    second: Any = None
    first_weight: Any = None
    second_weight: Any = None


def prepare_qkv(
    q: Tensor,
    k: Maybe = None,
    v: Maybe = None,
    *,
    weights: Sequence[Maybe] = (),
    appended: Sequence[Maybe] = (),
    appended_weights: Sequence[Maybe] = (),
    eps: float = 1e-6,
    rotary: tuple[Tensor, Tensor] | None = None,
    per_pair: bool = False,
) -> tuple[Tensor, ...]:
    """A contiguous `[batch, tokens, heads, head_dim]` for each such view that is given, after three steps.

    1. RMSNorm of `q` and `k`, by `weights`. A weight of `[head_dim]` norms each head, and one of
       `[heads * head_dim]` all heads together.
    2. The tokens of the `appended` q, k and v follow, normed by `appended_weights`.
    3. With `rotary=(cos, sin)`, each `[tokens, head_dim]`, neighbours `a, b` in a head of `q` and `k` become
       `a * cos[0] - b * sin[0], b * cos[1] + a * sin[1]`. With `per_pair`, both take `cos[0]` and `sin[1]`.

    `k` and `v` may differ from `q` in heads and, without `rotary`, in tokens.

    >>> text, image = torch.zeros(3, 1, 2, 4, 8), torch.ones(3, 1, 5, 4, 8)
    >>> prepare_qkv(*text, appended=list(image))[0].shape
    torch.Size([1, 7, 4, 8])
    """
    seconds = _padded("appended", appended, 3)
    norms = [
        (*_padded(*given, 2), None)
        for given in (("weights", weights), ("appended_weights", appended_weights))
    ]
    cos, sin = _padded("rotary", () if rotary is None else rotary, 2)
    return tuple(run(list(map(Stream, (q, k, v), seconds, *norms)), cos, sin, eps, per_pair))


def _padded(name: str, values: Any, length: int) -> tuple[Any, ...]:
    if not isinstance(values, list | tuple) or len(values) > length:
        raise TypeError(f"{_OP}() takes a list or tuple of up to {length} tensors for {name}.")
    return (*values, *[None] * (length - len(values)))


def run(
    streams: Sequence[Stream], cos: Maybe, sin: Maybe, eps: float, per_pair: bool, or_none: bool = False
) -> Any:
    """The op on three streams, of which the last two may be `Stream(None)`."""
    q, k, v = streams
    args = (*q, *k, v.first, v.second, cos, sin, eps, per_pair)
    if q.second is None or not (_has_split_tokens(q.first) or _has_split_tokens(q.second)):
        return KERNEL.call(args, or_none)
    if or_none and not KERNEL.takes(args):
        return None
    _check(*args)
    # No rule can say where joined tokens lie, but `torch.cat` keeps each on its rank.
    joined = [Stream(None if s.first is None else torch.cat(_normed_runs(s, eps), 1)) for s in streams]
    if cos is None:
        return [stream.first for stream in joined if stream.first is not None]
    rotated = run([*joined[:2], Stream(None)], cos, sin, eps, per_pair)
    return rotated if v.first is None else [*rotated, joined[2].first]


def _has_split_tokens(x: Any) -> bool:
    return isinstance(x, gm.GlobalTensor) and not torch.compiler.is_compiling() and gm.sbp.split(1) in x.sbp


def _normed_runs(stream: Stream, eps: float) -> list[Tensor]:
    runs = [(x, weight) for x, weight in zip(stream[:2], stream[2:]) if x is not None]
    return [x if weight is None else prepare_qkv(x, weights=[weight], eps=eps)[0] for x, weight in runs]


def _streams(args: Sequence[Any]) -> dict[str, Stream]:
    return {"q": Stream(*args[:4]), "k": Stream(*args[4:8]), "v": Stream(*args[8:10])}


def _shape(stream: Stream) -> tuple[int, ...]:
    batch, tokens, heads, head_dim = stream.first.shape
    return batch, tokens + (0 if stream.second is None else stream.second.shape[1]), heads, head_dim


def _check(*args: Any) -> None:
    q, (cos, sin, eps, per_pair) = args[0], args[10:]
    if args[4] is None and args[8] is not None:
        raise ValueError(f"{_OP}() got v without k.")
    for name, stream in _streams(args).items():
        if stream.first is None and name != "q":
            if any(value is not None for value in stream):
                raise ValueError(f"{_OP}() got a weight or appended tokens for {name}, but no {name}.")
            continue
        _check_stream(name, stream, q)
        if name != "v" and (cos is not None or sin is not None):
            _, tokens, _, head_dim = _shape(stream)
            if head_dim % 2:
                raise ValueError(f"{_OP}() rotates pairs, but a head of {name} has {head_dim} elements.")
            for table_name, table in (("cos", cos), ("sin", sin)):
                check_floats(_OP, table_name, table)
                check_operand(_OP, table_name, table, q, (tokens, head_dim), (1, tokens, 1, head_dim))
    check_eps(_OP, eps)
    check_flag(_OP, "per_pair", per_pair)


def _check_stream(name: str, stream: Stream, q: Tensor) -> None:
    for label, x in [
        (name, stream.first),
        *[(f"appended {name}", stream.second)] * (stream.second is not None),
    ]:
        check_floats(_OP, label, x)
        check_same_dtype(_OP, label, x, "q", q)
        check_same_device(_OP, label, x, "q", q)
        if x.ndim != 4:
            raise ValueError(
                f"{_OP}() takes [batch, tokens, heads, head_dim] for {label}, not {list(x.shape)}."
            )
        if x.shape[0] != q.shape[0] or x.shape[2:] != stream.first.shape[2:]:
            raise ValueError(
                f"{_OP}() needs one batch, and appended tokens like those before them, but q is "
                f"{list(q.shape)}, {name} is {list(stream.first.shape)} and {label} is {list(x.shape)}."
            )
    heads, head_dim = stream.first.shape[2:]
    shapes = [(head_dim,), (heads * head_dim,)]
    check_operand(_OP, f"the weight of {name}", stream.first_weight, q, *shapes)
    if stream.second is None and stream.second_weight is not None:
        raise ValueError(f"{_OP}() got a weight for appended {name}, but no such tokens.")
    shapes = shapes if stream.first_weight is None else [stream.first_weight.shape]
    check_operand(_OP, f"the weight of appended {name}", stream.second_weight, q, *shapes)


def reference(
    q: Tensor,
    appended_q: Tensor | None,
    q_weight: Tensor | None,
    appended_q_weight: Tensor | None,
    k: Tensor | None,
    appended_k: Tensor | None,
    k_weight: Tensor | None,
    appended_k_weight: Tensor | None,
    v: Tensor | None,
    appended_v: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    eps: float,
    per_pair: bool,
) -> list[Tensor]:
    results = []
    args = (
        q,
        appended_q,
        q_weight,
        appended_q_weight,
        k,
        appended_k,
        k_weight,
        appended_k_weight,
        v,
        appended_v,
    )
    for name, stream in _streams(args).items():
        if stream.first is None:
            continue
        y = torch.cat(
            [_normed(x, weight, eps) for x, weight in zip(stream[:2], stream[2:]) if x is not None], 1
        )
        if name != "v" and cos is not None and sin is not None:
            y = _rotated(y, cos, sin, per_pair)
        results.append(y.to(q.dtype).contiguous())
    return results


def _normed(x: Tensor, weight: Maybe, eps: float) -> Tensor:
    if weight is None:
        return widened(x)
    rows = widened(x) if weight.shape[0] == x.shape[3] else widened(x).flatten(2)
    return (rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).reshape(x.shape)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, per_pair: bool) -> Tensor:
    cos, sin = (table if table.ndim == 4 else table[:, None] for table in (cos, sin))
    a, b = x[..., 0::2], x[..., 1::2]
    first = a * cos[..., 0::2] - b * sin[..., int(per_pair) :: 2]
    second = b * cos[..., int(not per_pair) :: 2] + a * sin[..., 1::2]
    return torch.stack([first, second], -1).flatten(3)


def _fake(*args: Any) -> list[Tensor]:
    return [
        args[0].new_empty(_shape(stream)) for stream in _streams(args).values() if stream.first is not None
    ]


def _launch(plan: Plan, *args: Any) -> list[Tensor]:
    q, (cos, sin, eps, per_pair) = args[0], args[10:]
    outs: list[Tensor] = []
    pointers: list[Maybe] = []
    sizes: list[list[int]] = []
    for stream in _streams(args).values():
        out = None if stream.first is None else plan.empty(_shape(stream))
        outs += [] if out is None else [out]
        if out is None or not out.numel():
            pointers += [None] * 5
            sizes.append([0] * 10)
            continue
        runs = [_with_dense_tokens(plan, x) if x is not None and x.numel() else None for x in stream[:2]]
        weights = [None if weight is None else plan.copied(weight) for weight in stream[2:]]
        _, tokens, heads, head_dim = out.shape
        span = next((len(weight) for weight in weights if weight is not None), head_dim)
        pointers += [*runs, *weights, out]
        strides = [stride for x in runs for stride in row_strides(x)]
        rows = out.numel() // span
        sizes.append(
            [rows, stream.first.shape[1], tokens, heads * head_dim, span, *strides, float_bits(*weights)]
        )
    if any(rows for rows, *_ in sizes):
        tables = [None if table is None else plan.copied(table) for table in (cos, sin)]
        steps = [step for own in sizes for step in own[4:9]]
        width = pack_width((outs[0], *pointers, *tables), q.shape[3], *steps)
        block = row_block(max(own[4] for own in sizes) // width or 1)
        for own in sizes:
            own[0] = ceil_div(own[0], block[1])
        numbers = [
            *sizes[0],
            *sizes[1],
            *sizes[2],
            len(q),
            q.shape[3],
            float_bits(*tables),
            per_pair,
            float(eps),
        ]
        entry = Entry(SOURCE, "prepare_qkv", q.dtype, width)
        plan.launch(entry, sum(own[0] for own in sizes), block, (*pointers, *tables), *numbers)
    return outs


def _with_dense_tokens(plan: Plan, x: Tensor) -> Tensor:
    return x if x[0, 0].is_contiguous() else plan.copied(x)


def _rule(*args: Any) -> Rule:
    """Tokens may be split unless some are appended, and heads unless a norm spans them."""
    inputs: list[tuple[str, ...]] = []
    outputs: list[tuple[str, ...]] = []
    cos, sin = args[10:12]
    streams = [stream for stream in _streams(args).values() if stream.first is not None]
    for stream in streams:
        weights = [weight for weight in stream[2:] if weight is not None]
        is_like_q = (
            stream.second is None and streams[0].second is None and _shape(stream)[1] == args[0].shape[1]
        )
        is_per_head = all(len(weight) == stream.first.shape[3] for weight in weights)
        has_q_heads = stream.first.shape[2] == args[0].shape[2]
        dims = ("b", "t" if is_like_q else "_", "h" if is_per_head and has_q_heads else "_", "_")
        inputs += [dims for x in stream[:2] if x is not None] + [("_",)] * len(weights)
        outputs.append(dims)
    # q and k share the tables, so the tokens of both are split, or of neither.
    if cos is not None and any(dims[1] == "_" for dims in outputs[:2]):
        inputs, outputs = (
            [tuple("_" if d == "t" else d for d in dims) for dims in side] for side in (inputs, outputs)
        )
    tokens = outputs[0][1]
    inputs += [(tokens, "_") if t.ndim == 2 else ("_", tokens, "_", "_") for t in (cos, sin) if t is not None]
    return Rule((inputs, outputs))


def _samples(draw: Draw) -> Iterator[tuple[Any, ...]]:
    for head_dim, per_pair in ((64, False), (6, True)):
        text, image = draw(2, 3, 3, 2, head_dim).unbind(2), draw(3, 2, 7, 2, head_dim)
        q, k = ((text[at], image[at], draw(head_dim), draw(head_dim).float()) for at in (0, 1))
        yield *q, *k, text[2], image[2], draw(10, head_dim).float(), draw(10, head_dim), 1e-6, per_pair
    wide = draw(1, 3, 12, 128), None, draw(12 * 128), None
    yield *wide, *[None] * 8, 1e-6, False


KERNEL = Kernel(
    SOURCE, check=_check, reference=reference, launch=_launch, fake=_fake, rule=_rule, samples=_samples
)
