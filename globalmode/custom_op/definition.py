"""`gm.op`: a function as one op of torch's dispatcher."""

import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, overload

import torch

from globalmode._torch import Op, constant_when_compiled, library, no_torch_function, overloads, untraced
from globalmode._torch.traceable import is_in_dual_level
from globalmode.custom_op import arguments, autocast
from globalmode.custom_op.arguments import check_callable, naming
from globalmode.custom_op.derived import Body, Recomputed, StandIn, fake_from, tensors_in
from globalmode.custom_op.host import promoting_as_numbers, refuse_capture, to_host
from globalmode.custom_op.patterns import RuleLike, check_counts, install, parsed
from globalmode.custom_op.schemas import kind_of, schema_of, signature_of
from globalmode.custom_op.transforms import Transforms
from globalmode.errors import LayoutError
from globalmode.rules.rule import Rule

F = TypeVar("F", bound=Body)
Kinds = tuple[str, ...]
Positions = tuple[int, ...]
Registration = Callable[[Any, Positions], object]
"""Takes a definition, and the positions at which it gets numbers for host inputs."""

SHORTCUTS: dict[Any, Body] = {}
"""For an op, a function that does the same to plain tensors without the dispatcher. Programs call that."""

_NAMESPACE = "globalmode_ops"
_OPS: dict[str, "CustomOp"] = {}
_TAKEN: set[str] = set()


@overload
def op(function: Body, /) -> "CustomOp": ...
@overload
def op(
    *,
    rule: RuleLike | None = None,
    host_inputs: str | Iterable[str] = (),
    name: str | None = None,
    mutates_args: str | Iterable[str] = (),
    fixed_dtypes: bool = False,
) -> Callable[[Body], "CustomOp"]: ...
def op(
    function: Body | None = None,
    /,
    *,
    rule: RuleLike | None = None,
    host_inputs: str | Iterable[str] = (),
    name: str | None = None,
    mutates_args: str | Iterable[str] = (),
    fixed_dtypes: bool = False,
) -> "CustomOp | Callable[[Body], CustomOp]":
    """Make a function one op, which global tensors enter as plain pieces.

    `rule` says how the op may be split (see `Rule`); without one it runs whole on every rank.
    `host_inputs` names the inputs that the function always gets as CPU tensors, so that reading them
    never waits for a device. `name` is "namespace::name" or just a name. `mutates_args` names the inputs
    that the function writes to. `fixed_dtypes` promises that the results' dtypes depend neither on autocast
    nor on whether a host input was a number, which spares such calls definitions of their own.
    Annotations, a fake implementation and a backward are optional.

    >>> @op(rule="n _ -> n _", host_inputs="power")
    ... def sharpen(x, power):
    ...     return (x * power.item()).softmax(-1)
    >>> sharpen(torch.zeros(1, 2), 3.0)
    tensor([[0.5000, 0.5000]])
    """
    if function is not None and not callable(function):
        raise TypeError(f"gm.op() takes keywords only. Write @gm.op(rule={function!r}).")
    try:
        checked = None if rule is None else parsed(rule)
    except (TypeError, LayoutError):
        with naming(
            getattr(function, "__name__", None) or name or arguments.decorated_name(sys._getframe(1))
        ):
            raise

    def decorate(body: Body) -> CustomOp:
        return CustomOp(body, checked, host_inputs, name, mutates_args, fixed_dtypes=fixed_dtypes)

    return decorate if function is None else decorate(function)


class CustomOp:
    """What `gm.op` returns: callable, and open to the registrations of `torch.library.custom_op`.

    A function with full annotations is defined as an op at once. Any other is defined at its first call,
    and once more for each new mix of argument types; registrations hold for all of these definitions.
    """

    def __init__(
        self,
        body: Body,
        rule: RuleLike | None,
        host_inputs: str | Iterable[str],
        name: str | None,
        mutates_args: str | Iterable[str],
        *,
        fixed_dtypes: bool = False,
    ) -> None:
        functools.update_wrapper(self, body, updated=())
        self.label: str = getattr(body, "__name__", type(body).__name__)
        self._body, self._fixed_dtypes = body, fixed_dtypes
        with naming(self.label):
            arguments.check_body(body)
            if name is not None:
                arguments.check_name(name)
            self.host_inputs = host_inputs = arguments.input_names("host_inputs", host_inputs)
            self._mutates_args = arguments.input_names("mutates_args", mutates_args)
            self._signature = signature_of(body, host_inputs, self._mutates_args, self.label)
        parameters = self._signature.parameters
        self._positional = tuple(n for n, p in parameters.items() if p.kind is not p.KEYWORD_ONLY)
        if self._positional[:1] == ("self",):
            self.__class__ = _TakesSelf
        self._host_positions = tuple(pair for pair in enumerate(self._positional) if pair[1] in host_inputs)
        self._keyword_only = tuple(n for n in parameters if n not in self._positional)
        self._defaults = {n: p.default for n, p in parameters.items() if p.default is not p.empty}
        self._untyped = tuple(n for n, p in parameters.items() if p.annotation is p.empty)
        self._is_complete = (
            not self._untyped and self._signature.return_annotation is not self._signature.empty
        )
        self._rule = None if rule is None else self._checked(rule)
        self._qualname = _qualified(name, self.label)
        self._definitions: dict[tuple[Kinds, Positions], Any] = {}
        self._registrations: list[Registration] = []
        self._key = f"op{len(_OPS)}"
        self._only: Op | None = None
        for older in [other for other in _OPS.values() if other._qualname == self._qualname]:
            older._start(_free(self._qualname))  # torch gives a name to the op that was defined last
        self._start(self._qualname)
        _OPS[self._key] = self

    def _start(self, qualname: str) -> None:
        self._qualname, self._definitions = qualname, {}
        self._only = overloads(self._define((), (), None))[0] if self._is_complete else None

    def __call__(self, /, *given: Any, **kwargs: Any) -> Any:
        args, kwargs = self._bound(given, kwargs)
        numbers = self._numbers(args) if self.host_inputs and not self._fixed_dtypes else ()
        args = self.on_host(args)
        if torch.compiler.is_compiling() and is_in_dual_level():  # which an op in a graph cannot tell
            return self._body(*args, **kwargs)
        if self._only is not None and not numbers:
            return self._only(*args, **kwargs)
        values = dict(zip(self._positional, args)) | kwargs
        kinds = tuple(kind_of(values[name], name, self.label) for name in self._untyped)
        if torch.compiler.is_compiling():
            # Calling a method on the key makes the compiler read it, and guard on it.
            key = self._key.lower()
            outline = _outline((*args, *kwargs.values())) if _needs_outline(key, kinds, numbers) else None
            namespace, name = _defined_name(key, kinds, numbers, outline)
            return getattr(getattr(torch.ops, namespace), name).default(*args, **kwargs)
        definition = self._definitions.get((kinds, numbers))
        definition = definition or self._define(kinds, numbers, _outline((*args, *kwargs.values())))
        return definition(*args, **kwargs)

    def __reduce__(self) -> str:
        """Pickled and copied as a function is: by its name."""
        return str(getattr(self, "__qualname__", self.label))

    def __repr__(self) -> str:
        return f"<gm.op {self._qualname}>"

    @property
    def overload(self) -> Op:
        """The op as the dispatcher knows it, for `torch.library.opcheck` and the like."""
        if self._only is None and len(self._definitions) != 1:
            raise TypeError(f"{self.label}() has no single schema. Annotate its inputs and its result.")
        return overloads(next(iter(self._definitions.values())))[0]

    def register_rule(self, rule: RuleLike) -> None:
        checked = self._checked(rule)
        for definition in self._definitions.values():
            check_counts(checked, overloads(definition)[0], self.host_inputs, self.label)
        self._rule = checked
        for definition in self._definitions.values():
            install(overloads(definition)[0], checked, self.host_inputs, self.label)

    def register_fake(self, fake: F, /) -> F:
        """Give the shapes and dtypes of the results, where the body cannot run without values."""
        self._check_takes_inputs("the fake", fake)
        self._register(lambda definition, numbers: definition.register_fake(self._adapted(fake, numbers)))
        return fake

    def register_autograd(self, backward: Body, /, *, setup_context: Body | None = None) -> None:
        """Give a backward, in place of running the body again under autograd."""
        with naming(self.label):
            if self._mutates_args:
                raise RuntimeError("an op that writes to an input takes no backward. Return a new tensor.")
            if not callable(backward):
                raise TypeError(f"the backward must be a function, not {backward!r}.")
            if setup_context is not None:
                names = ["ctx", "inputs", "output"] + ["keyword_only_inputs"] * bool(self._keyword_only)
                check_callable("setup_context", setup_context, **dict.fromkeys(names))
        self._register(
            lambda definition, _: definition.register_autograd(backward, setup_context=setup_context)
        )

    def register_kernel(self, device_types: str | Sequence[str] | None, kernel: Body | None = None, /) -> Any:
        """Give an implementation for some types of device, or for all (None). Also a decorator.

        The body still serves the other devices, `torch.func`, and the derived fake and backward.
        """
        if device_types is not None:
            with naming(self.label):
                arguments.check_device_types(device_types)
        if kernel is None:
            return functools.partial(self.register_kernel, device_types)
        self._check_takes_inputs("the kernel", kernel)
        self._register(lambda d, numbers: d.register_kernel(device_types, self._guarded(kernel, numbers)))
        return kernel

    def register_autocast(self, device_type: str, cast_inputs: torch.dtype) -> None:
        """Under autocast, cast the inputs and run the op with autocast off."""
        with naming(self.label):
            arguments.check_device_types([device_type])
            if not torch.amp.is_autocast_available(device_type):
                raise ValueError(f"there is no autocast on {device_type!r}.")
            if not isinstance(cast_inputs, torch.dtype):
                raise TypeError(f"cast_inputs must be a dtype such as torch.float32, not {cast_inputs!r}.")
        self._register(lambda definition, _: definition.register_autocast(device_type, cast_inputs))

    def register_vmap(self, function: F) -> F:
        if not callable(function):
            raise TypeError(f"{self.label}(): the rule for vmap must be a function, not {function!r}.")
        self._register(lambda definition, _: definition.register_vmap(function))
        return function

    def _register(self, registration: Registration) -> None:
        with library.replacing_kernels():
            for (_, numbers), definition in self._definitions.items():
                registration(definition, numbers)
        self._registrations.append(registration)

    def _checked(self, rule: RuleLike) -> RuleLike:
        with naming(self.label):
            rule = parsed(rule)
        if not isinstance(rule, Rule):
            self._check_takes_inputs("the rule", rule)
        return rule

    def _check_takes_inputs(self, what: str, function: Any) -> None:
        with naming(self.label):
            check_callable(what, function, *self._positional, **dict.fromkeys(self._keyword_only))

    def _define(self, kinds: Kinds, numbers: Positions, outline: Any) -> Any:
        results = 0 if self._is_complete else self._count_results(outline)
        qualname = _free(self._qualname) if self._definitions else self._qualname
        function = _returning(self._body, results, self)
        with naming(self.label):
            schema = schema_of(self._signature, kinds, results, self._mutates_args)
            tags = (torch.Tag.cudagraph_unsafe,) if self.host_inputs else ()
            options: dict[str, Any] = {"mutates_args": self._mutates_args, "schema": schema, "tags": tags}
            definition = torch.library.custom_op(qualname, self._guarded(function, numbers), **options)
        if self._rule is not None:
            install(overloads(definition)[0], self._rule, self.host_inputs, self.label, is_new=True)
        body, backward = self._adapted(self._body, numbers), None
        fake = fake_from(body, self.label)
        definition.register_fake(fake)
        if not self._mutates_args:
            derived = Recomputed(body, self.label)
            if self.host_inputs:
                derived.hide_from_compiler(f"{qualname}_derived_backward", schema)
            backward = derived.backward
            definition.register_autograd(backward, setup_context=derived.setup_context)
        transforms = Transforms(definition, self._adapted(function, numbers), backward, self.label)
        transforms.install()
        if not self._fixed_dtypes:
            autocast.install(transforms, fake, options)
        with library.replacing_kernels():
            for registration in self._registrations:
                registration(definition, numbers)
        self._definitions[kinds, numbers] = definition
        return definition

    def _results_in_rule(self) -> int | None:
        return len(self._rule.outputs) if isinstance(self._rule, Rule) and not self._mutates_args else None

    def _count_results(self, outline: Any) -> int:
        """How many tensors a function without a return annotation returns."""
        if (count := self._results_in_rule()) is not None:
            return count
        # If the body needs real values, guess. A wrong guess is reported once it has really run.
        with suppress(Exception), untraced(), no_torch_function(), StandIn(1):
            values = _without_values(outline)
            named = dict(zip(self._keyword_only, values[len(self._positional) :]))
            return len(tensors_in(self._body(*values[: len(self._positional)], **named)))
        return 0 if self._mutates_args else 1

    def _bound(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Every argument, by position where it has one."""
        if len(args) == len(self._positional) and not kwargs and not self._keyword_only:
            return args, kwargs
        given = dict(zip(self._positional, args)) | kwargs
        values = self._defaults | given
        if len(given) != len(args) + len(kwargs) or set(values) != {*self._positional, *self._keyword_only}:
            try:
                self._signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{self.label}(): {error}") from None
        return tuple(values[n] for n in self._positional), {n: values[n] for n in self._keyword_only}

    def prepared(self, args: Sequence[Any]) -> Sequence[Any]:
        """All positional arguments as a kernel must get them. This raises if the kernel may not run now."""
        self.refuse_capture(args)
        return self.on_host(args)

    def refuse_capture(self, args: Sequence[Any]) -> None:
        """Raise if the op has host inputs, and a graph is being captured."""
        if self.host_inputs:
            refuse_capture(args, self.host_inputs, self.label)

    def on_host(self, args: Sequence[Any]) -> Sequence[Any]:
        """All positional arguments, with the host inputs as CPU tensors."""
        moved = list(args)
        for at, name in self._host_positions:
            moved[at] = to_host(moved[at], name, self.label)
        return moved

    def _numbers(self, args: Sequence[Any]) -> Positions:
        """Where a host input is a number. Truth values promote alike as tensors."""
        return tuple(
            at for at, _ in self._host_positions if not isinstance(args[at], (torch.Tensor, bool, type(None)))
        )

    def _adapted(self, function: Body, numbers: Positions) -> Body:
        """The dispatcher drops arguments that equal their defaults, which `function` need not repeat."""
        promoting = promoting_as_numbers(function, numbers)

        @functools.wraps(function)
        def call(*given: Any, **kwargs: Any) -> Any:
            args, kwargs = self._bound(given, kwargs)
            return promoting(*args, **kwargs)

        return call

    def _guarded(self, kernel: Body, numbers: Positions) -> Body:
        """Keep the promise about host inputs also in compiled code, which does not pass `__call__`."""
        promoting = promoting_as_numbers(kernel, numbers)

        @functools.wraps(kernel)
        def call(*given: Any, **kwargs: Any) -> Any:
            args, kwargs = self._bound(given, kwargs)
            return promoting(*self.prepared(args), **kwargs)

        return call


class _TakesSelf(CustomOp):
    """Only these have `__get__`, since torch 2.11 cannot compile an attribute whose value has one."""

    def __get__(self, instance: object, owner: type | None = None) -> CustomOp:
        if instance is not None:
            raise TypeError(f"{self.label}() is a method, but an op has no self. Pass its tensors as inputs.")
        return self


@constant_when_compiled
def _needs_outline(key: str, kinds: Kinds, numbers: Positions) -> bool:
    """An outline fixes the graph's shapes, so it is made only where the results have yet to be counted."""
    custom = _OPS[key]
    is_annotated = custom._signature.return_annotation is not custom._signature.empty
    return (kinds, numbers) not in custom._definitions and not is_annotated and not custom._results_in_rule()


@constant_when_compiled
def _defined_name(key: str, kinds: Kinds, numbers: Positions, outline: Any) -> tuple[str, ...]:
    """torch.compile runs this instead of tracing it, so an op can be defined in the middle of a graph."""
    custom = _OPS[key]
    definition = custom._definitions.get((kinds, numbers)) or custom._define(kinds, numbers, outline)
    return tuple(overloads(definition)[0].name().split("::"))


def _returning(body: Body, results: int, custom: CustomOp) -> Body:
    """The body, with a check that it returns `results` tensors, or the one that its annotation promises."""
    if custom._signature.return_annotation is torch.Tensor:
        results = 1
    elif custom._signature.return_annotation is not custom._signature.empty:
        return body

    @functools.wraps(body)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = body(*args, **kwargs)
        items = () if result is None else tuple(result) if isinstance(result, list | tuple) else (result,)
        if len(items) != results or not all(isinstance(item, torch.Tensor) for item in items):
            raise LayoutError(
                f"{custom.label}() returned ({', '.join(type(item).__name__ for item in items)}) where "
                f"{results} tensor(s) were expected. Name each result in its rule, or annotate them."
            )
        return items if results > 1 else items[0] if items else None

    return call


def _outline(value: Any) -> Any:
    """Arguments as constants, which the compiler can pass on: a tuple stands for a tensor."""
    if isinstance(value, torch.Tensor):
        return value.dtype, _outline(value.shape)
    if isinstance(value, list | tuple):
        return [_outline(item) for item in value]
    if torch.compiler.is_compiling() and isinstance(value, int | float):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value


def _without_values(outline: Any) -> Any:
    if isinstance(outline, tuple):
        return torch.empty(outline[1], dtype=outline[0], device="meta")
    return list(map(_without_values, outline)) if isinstance(outline, list) else outline


def _qualified(name: str | None, label: str) -> str:
    if name is None:
        # Two closures of one function are two ops, and torch lets the second replace the first.
        return _free(f"{_NAMESPACE}::" + re.sub(r"\W", "_", label, flags=re.ASCII).strip("_") + "_op")
    qualname = name if "::" in name else f"{_NAMESPACE}::{name}"
    _TAKEN.add(qualname)
    return qualname


def _free(qualname: str) -> str:
    candidates = itertools.chain([qualname], (f"{qualname}_{n}" for n in itertools.count(2)))
    free = next(candidate for candidate in candidates if candidate not in _TAKEN)
    _TAKEN.add(free)
    return free
