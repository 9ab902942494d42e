"""`__torch_function__`: the fast path, and the place where host data is checked as it meets global tensors.

The first call with given forms goes through the router. If that sent nothing, later calls that need no
gradient skip both the dispatcher's trip into Python and the decisions.
"""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from globalmode import _torch
from globalmode._torch import any_requires_grad, call_context, no_subclass_function
from globalmode.comm import agreement
from globalmode.comm.agreement import fold_call
from globalmode.dispatch import replays, sequences, tape
from globalmode.dispatch.arguments import Args, Kwargs, number_key, operands, replaced
from globalmode.dispatch.cache import Cache
from globalmode.dispatch.fingerprints import MARK, compare_once, weight_key
from globalmode.dispatch.functions import TRAITS, Traits, traits_of
from globalmode.tensor.base import GlobalTensor
from globalmode.tensor.crossings import keep_backward_on_this_thread
from globalmode.tensor.form import KNOWN_WEIGHTS, Form, describe
from globalmode.tensor.window import Window

_NO_KWARGS: dict[str, Any] = {}
_ATOMS = frozenset([type(None), type(...), str, torch.dtype, torch.memory_format, torch.layout])
_UNKNOWN = "?"  # in a key, stands for an argument that the key does not pin down


@dataclass(slots=True)
class _Call:
    digest: int | None
    replay: replays.Replay | None = None
    is_learnt: bool = False


_CALLS: Cache[tuple[Any, ...], _Call] = Cache()


def torch_function(cls: type, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    return call(func, args, kwargs)


def call(func: Any, args: Args, kwargs: Kwargs | None) -> Any:
    """Make a call that has a global tensor among its arguments."""
    traits = TRAITS.get(func) or traits_of(func)
    if traits.is_question:
        with no_subclass_function():
            return func(*args, **(kwargs or _NO_KWARGS))

    has_grad = is_grad_enabled()
    key: list[Any] = [func, has_grad, call_context()]
    tensors: list[Tensor] = []
    unchecked: list[Tensor] = []
    numbers: list[Any] = []
    stamps: list[int] = []
    pieces = _scan(args, traits, key, tensors, unchecked, numbers, stamps)
    if kwargs:
        key += kwargs
        named_pieces = dict(
            zip(kwargs, _scan(kwargs.values(), traits, key, tensors, unchecked, numbers, stamps))
        )
    else:
        kwargs = named_pieces = _NO_KWARGS
    if unchecked:
        _compare(unchecked, traits, args, kwargs)
    if numbers:
        agreement.note(f"{traits.name}() with {numbers}")

    frozen = tuple(key)
    known = _CALLS.get(frozen)
    if known is None:
        digest = agreement.note(_text(traits, key)) if _counts(traits, key) else None
        known = _CALLS.keep(frozen, _Call(digest))
        if digest is not None:
            fold_call(None, stamps)
    elif known.digest is not None:
        fold_call(known.digest, stamps)

    needs_autograd = (has_grad or traits.is_chain) and any_requires_grad(*tensors)
    if known.replay is not None and not needs_autograd and tape.current.tape is None:
        return known.replay(args, kwargs, pieces, named_pieces)
    with no_subclass_function():
        if traits.name in ("backward", "grad"):
            keep_backward_on_this_thread()
        if traits.reads_memory:
            args, kwargs = _with_plain_integers(traits, args, kwargs)
        if traits.has_state:
            args = sequences.with_split_state(traits.name, args)
        if known.is_learnt or needs_autograd or not (traits.is_piecewise or traits.is_chain):
            return func(*args, **kwargs)
        with tape.recording() as entries:
            result = func(*args, **kwargs)
        known.is_learnt = True
        if any(entry is _UNKNOWN for entry in key) or key[2] is _torch.TRANSFORMED:
            return result
        if traits.is_piecewise:
            known.replay = replays.on_pieces(func, tensors, entries, result)
        elif len(tensors) == 1 or traits.second_is_pattern:
            # Autograd has to know of a view if a later write to it may need a gradient.
            known.replay = replays.as_chain(args[0] if args else None, entries, result, may_view=not has_grad)
        return result


def _scan(
    values: Iterable[Any],
    traits: Traits,
    key: list[Any],
    tensors: list[Tensor],
    unchecked: list[Tensor],
    numbers: list[Any],
    stamps: list[int],
) -> list[Any]:
    """The values with pieces in place of global tensors. The lists are filled in the same pass."""
    pieces = []
    for value in values:
        kind = type(value)
        if kind is GlobalTensor:
            part = value._part
            key.append(part.window or part.form if traits.is_chain else part.form)
            tensors.append(value)
            stamps.append(part.stamp)
            value = part.piece
            if value is None:
                key.append(_UNKNOWN)
        elif kind is Parameter:
            tensors.append(value)
            try:
                key.append(value.untyped_storage().__dict__[KNOWN_WEIGHTS][id(value)])
            except KeyError:
                unchecked.append(value)
                key.append(weight_key(value))
            except RuntimeError:  # sparse
                key.append(_UNKNOWN)
        elif kind is int or kind is float:
            if traits.any_number:
                key.append(number_key(value))
                numbers.append(value)
            else:
                key.append(value if kind is int else repr(value))
        elif kind in _ATOMS:
            key.append(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
            try:
                if getattr(value.untyped_storage(), MARK, None) is not True:
                    unchecked.append(value)
                key.append((value.dtype, value.shape, value.stride(), value.is_cpu, value.is_meta))
            except (RuntimeError, ValueError):  # sparse, lazy, or wrapped by torch.func
                key.append(_UNKNOWN)
        elif kind is tuple or kind is list or kind is torch.Size:
            key += (kind is list, len(value))
            value = kind(_scan(value, traits, key, tensors, unchecked, numbers, stamps))
        elif kind is bool:
            key.append("True" if value else "False")
        elif kind is slice:
            key.append(slice)
            _scan((value.start, value.stop, value.step), traits, key, tensors, unchecked, numbers, stamps)
        elif kind is torch.device:
            key.append(value)
        else:
            key.append(_UNKNOWN)
            if isinstance(value, np.ndarray) and value.dtype != object:
                numbers.append(f"an array with checksum {zlib.crc32(value.tobytes()):08x}")
            elif isinstance(value, np.generic | complex):
                numbers.append(value)
        pieces.append(value)
    return pieces


def _compare(unchecked: list[Tensor], traits: Traits, args: Args, kwargs: Kwargs) -> None:
    """Compare the plain tensors whose values the call reads. The others may well be uninitialised."""
    unread = operands([kwargs.get("out")])
    if traits.writes_first or (traits.first_is_scaled and kwargs.get("beta") == 0):
        unread += operands(args[:1])
    if traits.second_is_pattern:
        unread += operands(args[1:])
    for tensor in unchecked:
        if not any(tensor is other for other in unread):
            compare_once(tensor)


def _counts(traits: Traits, key: list[Any]) -> bool:
    """Whether all ranks must make the call. One alone may read or copy broadcast tensors, as to save them."""
    forms = [entry.form if isinstance(entry, Window) else entry for entry in key[3:]]
    return traits.writes_first or not all(
        form.layout.is_broadcast if isinstance(form, Form) else type(form) is not int for form in forms
    )


def _text(traits: Traits, key: list[Any]) -> str:
    """The call in words that are the same on all ranks that agree."""
    words = []
    for entry in key[3:]:
        if isinstance(entry, Window):
            words.append(f"{entry.form} at {entry.offset}")
        elif isinstance(entry, tuple):
            words.append(describe(*entry[:2]))
        elif isinstance(entry, Form | int | str) and not isinstance(entry, bool):
            words.append(str(entry))
    return f"{traits.name}({', '.join(words)})"


def _with_plain_integers(traits: Traits, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    def plain(tensor: GlobalTensor) -> Tensor:
        return tensor if tensor.dtype.is_floating_point or tensor.dtype.is_complex else tensor._part.whole()

    keep = 0 if traits.name.startswith("sparse") else 1
    new_args = (*args[:keep], *replaced(tuple(args[keep:]), plain, GlobalTensor))
    return new_args, {name: replaced(value, plain, GlobalTensor) for name, value in kwargs.items()}
