"""What an op says about its layouts: which dimensions go together, and what may be partial."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from globalmode.errors import LayoutError

UNSPLIT = "_"
Dims = tuple[str, ...]


class Rule:
    """An op's legal layouts along one placement axis. All-broadcast is always legal and never listed.

    `pattern` names the dimensions of each tensor operand, in argument order (lists flattened, None left
    out), and of each tensor result: "m k, k n -> m n". It may also be a pair of lists of names.
    Dimensions that share a name are a *factor*: they have one size, and the op may run on matching
    slices of them, while operands that lack the factor are whole. `_` is never split. `...` stands for
    leading or middle dimensions, matched from the right as in broadcasting.

    Splitting a factor in `sums` leaves each result that lacks the factor a partial sum. A result that
    lacks a factor which is not in `sums` must not depend on it.

    Each entry of `linear` lists operands, by position, that may be partial sums together while the
    others are broadcast; the results are then partial sums.

    `resize` is for ops that take a factor's size as an argument. It gets the size of this rank's slice
    of each split factor, and returns the arguments to replace, by name.

    `batch` marks heavy work and names its sample factor, which stays split if it is, and is evened out
    if slicing left it lopsided. `flops` is the arithmetic of the whole op, for reports.

    >>> Rule("m k, k n -> m n", sums="k").outputs
    (('m', 'n'),)
    """

    __slots__ = ("batch", "flops", "inputs", "linear", "op", "outputs", "resize", "sums", "unsplit")

    def __init__(
        self,
        pattern: str | tuple[Iterable[Sequence[str]], Iterable[Sequence[str]]],
        *,
        sums: str | Iterable[str] = (),
        linear: Iterable[Iterable[int]] = (),
        resize: Callable[[Mapping[str, int]], Mapping[str, Any]] | None = None,
        batch: str | None = None,
        flops: int = 0,
    ) -> None:
        try:
            inputs, outputs = _parse(pattern) if isinstance(pattern, str) else pattern
            self.inputs: tuple[Dims, ...] = tuple(map(tuple, inputs))
            self.outputs: tuple[Dims, ...] = tuple(map(tuple, outputs))
            self.sums = frozenset(sums.split() if isinstance(sums, str) else sums)
            self.linear = tuple(frozenset(group) for group in linear)
        except LayoutError:
            raise
        except (TypeError, ValueError):
            raise TypeError(
                f"Rule({pattern!r}, sums={sums!r}, linear={linear!r}) is malformed. "
                "Write it as in Rule('m k, k n -> m n', sums='k', linear=[(0,), (1,)])."
            ) from None
        self.op: str | None = None  # the name of a user's op, for messages
        self.unsplit: frozenset[str] = frozenset()  # factors that are never split, although they have names
        self.resize = resize
        self.batch = batch
        self.flops = flops

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        self.op, self.unsplit = None, frozenset()  # which the first release's pickles lack
        for name, value in state[1].items():
            setattr(self, name, value)

    def replace(self, **changes: Any) -> "Rule":
        """A copy with other values for some attributes."""
        result = Rule.__new__(Rule)
        for name in self.__slots__:
            setattr(result, name, changes.get(name, getattr(self, name)))
        return result

    def bind(self, shapes: Sequence[Sequence[int]]) -> "Rule":
        """The rule for operands of these shapes: `...` spelled out, and broadcast dimensions made `_`."""
        if len(shapes) != len(self.inputs):
            raise LayoutError(f"{self} names {len(self.inputs)} tensor inputs, but the op got {len(shapes)}.")
        spans = [len(shape) - len(dims) + ("..." in dims) for dims, shape in zip(self.inputs, shapes)]
        for dims, shape, span in zip(self.inputs, shapes, spans):
            if span < 0 or (span and "..." not in dims):
                raise LayoutError(
                    f"'{' '.join(dims)}' in {self} does not fit a tensor of shape {list(shape)}."
                )
        inputs = [_spell(dims, span) for dims, span in zip(self.inputs, spans)]
        outputs = [_spell(dims, max(spans, default=0)) for dims in self.outputs]
        sizes: dict[str, set[int]] = {}
        for dims, shape in zip(inputs, shapes):
            for name, size in zip(dims, shape):
                sizes.setdefault(name, set()).add(size)
        # A factor is never split if its sizes clash, or if one tensor has it twice.
        barred = {name for name, seen in sizes.items() if len(seen - {1}) > 1}
        barred |= {name for dims in (*inputs, *outputs) for name in dims if dims.count(name) > 1}
        barred.update(_spell_each(self.unsplit, max(spans, default=0)))
        inputs = [
            tuple(
                UNSPLIT if name in barred or size == 1 < len(sizes[name]) else name
                for name, size in zip(*pair)
            )
            for pair in zip(inputs, shapes)
        ]
        outputs = [tuple(UNSPLIT if name in barred else name for name in dims) for dims in outputs]
        sums = frozenset(_spell_each(self.sums, max(spans, default=0)))
        return self.replace(inputs=tuple(inputs), outputs=tuple(outputs), sums=sums)

    def __repr__(self) -> str:
        sides = ([" ".join(map(str, dims)) for dims in side] for side in (self.inputs, self.outputs))
        pattern = " -> ".join(map(", ".join, sides))
        return f"Rule('{pattern}')" + (f" of {self.op}()" if self.op else "")


def _parse(pattern: str) -> tuple[list[list[str]], list[list[str]]]:
    if pattern.count("->") != 1:
        raise LayoutError(f"the rule {pattern!r} needs one '->', as in 'm k, k n -> m n'.")
    inputs, outputs = ([operand.split() for operand in side.split(",")] for side in pattern.split("->"))
    return inputs, outputs


def _spell(dims: Dims, span: int) -> Dims:
    if "..." not in dims:
        return dims
    at = dims.index("...")
    return (*dims[:at], *(f".{i}" for i in range(span, 0, -1)), *dims[at + 1 :])


def _spell_each(names: Iterable[str], span: int) -> list[str]:
    return [spelled for name in names for spelled in _spell((name,), span)]
