"""The dispatcher's schema for a Python function: from its annotations, or else from a call's values."""

import inspect
from collections.abc import Callable, Collection, Sequence
from numbers import Integral, Real
from typing import Any, get_args

import torch

_KINDS: dict[str, Any] = {
    "tensor": torch.Tensor,
    "none": torch.Tensor | None,
    "bool": bool,
    "int": int,
    "float": float,
    "str": str,
    "dtype": torch.dtype,
    "device": torch.device,
    "tensors": Sequence[torch.Tensor],
    "bools": Sequence[bool],
    "ints": Sequence[int],
    "floats": Sequence[float],
}
_TYPES: list[tuple[Any, str]] = [
    (torch.Tensor, "tensor"),
    ((bool, torch.SymBool), "bool"),
    ((Integral, torch.SymInt), "int"),
    ((Real, torch.SymFloat), "float"),
    (str, "str"),
    (torch.dtype, "dtype"),
    (torch.device, "device"),
]


def signature_of(
    function: Callable[..., Any], host_inputs: Collection[str], mutates_args: Collection[str], op: str
) -> inspect.Signature:
    """The function's signature, with annotations evaluated and host inputs marked as tensors."""
    try:
        signature = inspect.signature(function, eval_str=True)
    except ValueError:
        raise ValueError(
            f"{op}() has no signature to read. Wrap it in a function written in Python."
        ) from None
    for argument, names in (("host_inputs", host_inputs), ("mutates_args", mutates_args)):
        for name in names:
            if name not in signature.parameters:
                raise ValueError(
                    f"{argument} names {name!r}, but {op}() has no such input. "
                    f"Its inputs are {', '.join(signature.parameters)}."
                )
            if signature.parameters[name].kind is inspect.Parameter.KEYWORD_ONLY:
                raise TypeError(f"{argument} names {name!r}, but a tensor cannot follow the * in {op}().")
    for name in set(mutates_args) & set(host_inputs):
        raise ValueError(
            f"mutates_args names {name!r}, which must be an input of {op}() and not a host input, since "
            "that may be a copy."
        )
    parameters = []
    for parameter in signature.parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"{op}() takes {parameter}, but an op's inputs need names. Pass a list instead.")
        if parameter.kind is parameter.POSITIONAL_ONLY:
            parameter = parameter.replace(kind=parameter.POSITIONAL_OR_KEYWORD)
        if parameter.name in host_inputs:
            if parameter.annotation not in (parameter.empty, torch.Tensor, torch.Tensor | None):
                raise TypeError(
                    f"the host input '{parameter}' of {op}() must be a Tensor. Callers may still pass a "
                    "number; an input that is always a number needs no entry in host_inputs."
                )
            if parameter.annotation is parameter.empty:
                parameter = parameter.replace(
                    annotation=_KINDS["none" if parameter.default is None else "tensor"]
                )
        parameters.append(parameter)
    signature = signature.replace(parameters=parameters)
    # The annotations that are there can be checked now, before a call supplies the others.
    kinds = ["tensor" for parameter in parameters if parameter.annotation is parameter.empty]
    schema_of(signature, kinds, 0, mutates_args)
    return signature


def kind_of(value: Any, name: str, op: str) -> str:
    """What stands in for the missing annotation of the input `name`."""
    if value is None:
        return "none"
    for types, kind in _TYPES:
        if isinstance(value, types):
            return kind
    if isinstance(value, list | tuple):
        kinds = {kind_of(item, name, op) + "s" for item in value} or {"ints"}
        for kind in ("tensors", "bools", "ints", "floats"):
            if kinds == {kind} or (kind == "floats" and kinds == {"ints", "floats"}):
                return kind
    raise TypeError(
        f"{op}() got a {type(value).__name__} for {name}. An op takes tensors, numbers, flat lists of "
        "either, strings, dtypes, devices and None."
    )


def schema_of(
    signature: inspect.Signature, kinds: Sequence[str], results: int, mutates_args: Collection[str]
) -> str:
    """The schema, where `kinds` replace the missing annotations, in order, and `results` a missing return."""
    missing = iter(kinds)
    parameters = []
    for parameter in signature.parameters.values():
        if parameter.annotation is parameter.empty:
            parameter = parameter.replace(annotation=_KINDS[next(missing)])
        parameters.append(parameter)
    # Calls arrive with their defaults filled in. Only those that a schema can spell are kept in it.
    spelled = True
    for at, parameter in reversed(list(enumerate(parameters))):
        spelled &= not kinds and _is_spelled(parameter)
        if not spelled:
            parameters[at] = parameter.replace(default=parameter.empty)
    returns = signature.return_annotation
    if returns is signature.empty:
        tensors: Any = (torch.Tensor,) * results
        returns = None if results == 0 else torch.Tensor if results == 1 else tuple[tensors]

    def prototype() -> None: ...

    complete = signature.replace(parameters=parameters, return_annotation=returns)
    prototype.__signature__ = complete  # type: ignore[attr-defined]
    return torch.library.infer_schema(prototype, mutates_args=mutates_args)


def _is_spelled(parameter: inspect.Parameter) -> bool:
    if parameter.default is None:
        return type(None) in get_args(parameter.annotation)
    return parameter.annotation in (bool, int, float, str) and type(parameter.default) is parameter.annotation
