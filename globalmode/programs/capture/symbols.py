"""Stand-ins for sizes and numbers, which record the arithmetic and the comparisons that Python does on them.

They are `torch.SymInt`s and `torch.SymFloat`s only so that torch's argument parser lets them through to the
recorder. Unlike a subclass of `int`, none can give its value away unseen, and each that does becomes a guard.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from globalmode.function_traits import words
from globalmode.programs.graph import Graph, Node, Ref


class Symbol:
    value: Any
    ref: Ref
    algebra: "Algebra"

    def __init__(self, algebra: "Algebra", ref: Ref, value: Any) -> None:
        self.algebra, self.ref, self.value = algebra, ref, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance(size, int)`."""
        return type(self.value)


class _Int(Symbol, torch.SymInt):
    pass


class _Float(Symbol, torch.SymFloat):
    pass


def is_symbol(value: Any) -> bool:
    return issubclass(type(value), Symbol)


def concrete(value: Any) -> Any:
    """Arguments with the value of each symbol in its place."""
    kind = type(value)
    if kind is tuple or kind is list or kind is torch.Size:
        return kind(map(concrete, value))
    if kind is dict:
        return {name: concrete(item) for name, item in value.items()}
    if kind is slice:
        return slice(*map(concrete, (value.start, value.stop, value.step)))
    return value.value if is_symbol(value) else value


class Algebra:
    """Adds the nodes on numbers to one graph. The same step on the same numbers is added once."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._done: dict[Any, Any] = {}

    def symbol(self, value: Any, index: int | None = None) -> Any:
        if index is None:
            index = len(self.graph.values)
            self.graph.values.append(None)
        return (_Int if type(value) is int else _Float)(self, Ref(index), value)

    def record(
        self, func: Callable[..., Any], args: tuple[Any, ...], value: Any, is_read: bool = False
    ) -> Any:
        """`value` is what `func` gave. If Python gets it as it is, a replay has to find the same."""
        key = func, repr(args), is_read
        if key not in self._done:
            if is_read or type(value) not in (int, float):
                self._done[key] = value
                self.graph.nodes.append(Node(func, args, {}, read=repr(value)))
            else:
                self._done[key] = self.symbol(value)
                self.graph.nodes.append(Node(func, args, {}, [self._done[key].ref.index]))
        return self._done[key]

    def apply(self, func: Callable[..., Any], *args: Any, is_read: bool = False) -> Any:
        value = func(*(each.value if is_symbol(each) else each for each in args))
        return self.record(
            func, tuple(each.ref if is_symbol(each) else each for each in args), value, is_read
        )


def _binary(func: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        return self.algebra.apply(func, *((other, self) if is_reflected else (self, other)))

    return method


def _unary(func: Callable[..., Any], is_read: bool) -> Callable[..., Any]:
    return lambda self, *rest: self.algebra.apply(func, self, *rest, is_read=is_read)


def _define() -> None:
    for name in words("add sub mul truediv floordiv mod pow lshift rshift and or xor"):
        func = getattr(operator, f"__{name}__")
        setattr(Symbol, f"__{name}__", _binary(func))
        setattr(Symbol, f"__r{name}__", _binary(func, is_reflected=True))
    for name in words("eq ne lt le gt ge"):
        setattr(Symbol, f"__{name}__", _binary(getattr(operator, name)))
    for func in operator.neg, operator.pos, abs, round, math.floor, math.ceil, math.trunc:
        setattr(Symbol, f"__{func.__name__}__", _unary(func, is_read=False))
    for func in bool, int, float, operator.index, hash, repr, str, format:
        setattr(Symbol, f"__{func.__name__}__", _unary(func, is_read=True))


_define()
