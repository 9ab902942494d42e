"""`gm.op`: a function as one op of torch's dispatcher."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, overload

import torch

from globalmode._torch import Op, constant_when_compiled, overloads, tree_map
from globalmode.custom_op.derived import Body, Recomputed, fake_from, tensors_in
from globalmode.custom_op.host import refuse_capture, to_host
from globalmode.custom_op.patterns import RuleLike, install, parsed
from globalmode.custom_op.schemas import kind_of, schema_of, signature_of
from globalmode.errors import LayoutError
from globalmode.rules.rule import Rule

F = TypeVar("F", bound=Body)
Registration = Callable[[Any], object]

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
) -> Callable[[Body], "CustomOp"]: ...
def op(
    function: Body | None = None,
    /,
    *,
    rule: RuleLike | None = None,
    host_inputs: str | Iterable[str] = (),
    name: str | None = None,
    mutates_args: str | Iterable[str] = (),
) -> "CustomOp | Callable[[Body], CustomOp]":
    """Make a function one op, which global tensors enter as plain pieces.

    `rule` says how the op may be split (see `Rule`); without one it runs whole on every rank.
    `host_inputs` names the inputs that the function always gets as CPU tensors, so that reading them
    never waits for a device. `name` is "namespace::name" or just a name. `mutates_args` names the inputs
    that the function writes to. Annotations, a fake implementation and a backward are optional.

    >>> @op(rule="n _ -> n _", host_inputs="power")
    ... def sharpen(x, power):
    ...     return (x * power.item()).softmax(-1)
    >>> sharpen(torch.zeros(1, 2), 3.0)
    tensor([[0.5000, 0.5000]])
    """
    if function is not None and not callable(function):
        raise TypeError(f"gm.op() takes keywords only. Write @gm.op(rule={function!r}).")
    checked = None if rule is None else parsed(rule)

    def decorate(body: Body) -> CustomOp:
        return CustomOp(body, checked, _names(host_inputs), name, _names(mutates_args))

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
        host_inputs: tuple[str, ...],
        name: str | None,
        mutates_args: tuple[str, ...],
    ) -> None:
        functools.update_wrapper(self, body, updated=())
        self.label: str = getattr(body, "__name__", type(body).__name__)
        self.host_inputs = host_inputs
        self._body = body
        self._rule = None if rule is None else parsed(rule)
        self._mutates_args = mutates_args
        self._signature = signature_of(body, host_inputs, self.label)
        parameters = self._signature.parameters
        for written in mutates_args:
            if written not in parameters or written in host_inputs:
                raise ValueError(
                    f"mutates_args names {written!r}, which must be an input of {self.label}() and not a "
                    "host input, since that may be a copy."
                )
        self._positional = tuple(n for n, p in parameters.items() if p.kind is not p.KEYWORD_ONLY)
        self._host_positions = tuple(pair for pair in enumerate(self._positional) if pair[1] in host_inputs)
        self._keyword_only = tuple(n for n in parameters if n not in self._positional)
        self._defaults = {n: p.default for n, p in parameters.items() if p.default is not p.empty}
        self._untyped = tuple(n for n, p in parameters.items() if p.annotation is p.empty)
        self._is_complete = (
            not self._untyped and self._signature.return_annotation is not self._signature.empty
        )
        self._qualname = _qualified(name, self.label)
        self._definitions: dict[tuple[str, ...], Any] = {}
        self._registrations: list[Registration] = []
        self._key = f"op{len(_OPS)}"
        _OPS[self._key] = self
        self._only: Op | None = overloads(self._define((), None))[0] if self._is_complete else None

    def __call__(self, /, *given: Any, **kwargs: Any) -> Any:
        args, kwargs = self._bound(given, kwargs)
        args = self._on_host(args)
        if self._only is not None:
            return self._only(*args, **kwargs)
        values = dict(zip(self._positional, args)) | kwargs
        kinds = tuple(kind_of(values[name], name, self.label) for name in self._untyped)
        if torch.compiler.is_compiling():
            # Calling a method on the key makes the compiler read it, and guard on it.
            namespace, name = _defined_name(self._key.lower(), kinds)
            return getattr(getattr(torch.ops, namespace), name).default(*args, **kwargs)
        definition = self._definitions.get(kinds) or self._define(kinds, (args, kwargs))
        return definition(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "CustomOp":
        if instance is not None and self._positional[:1] == ("self",):
            raise TypeError(f"{self.label}() is a method, but an op has no self. Pass its tensors as inputs.")
        return self

    def __reduce__(self) -> str:
        """Pickled and copied as a function is: by its name."""
        return str(getattr(self, "__qualname__", self.label))

    def __repr__(self) -> str:
        return f"<gm.op {self._qualname}>"

    @property
    def overload(self) -> Op:
        """The op as the dispatcher knows it, for `torch.library.opcheck` and the like."""
        if len(self._definitions) != 1:
            raise TypeError(f"{self.label}() has no single schema. Annotate its inputs and its result.")
        return overloads(next(iter(self._definitions.values())))[0]

    def register_rule(self, rule: RuleLike) -> None:
        checked = self._rule = parsed(rule)
        for definition in self._definitions.values():
            install(overloads(definition)[0], checked, self.host_inputs)

    def register_fake(self, fake: F, /) -> F:
        """Give the shapes and dtypes of the results, where the body cannot run without values."""
        self._register(lambda definition: definition.register_fake(self._with_defaults(fake)))
        return fake

    def register_autograd(self, backward: Body, /, *, setup_context: Body | None = None) -> None:
        """Give a backward, in place of running the body again under autograd."""
        self._register(lambda definition: definition.register_autograd(backward, setup_context=setup_context))

    def register_kernel(self, device_types: str | Sequence[str] | None, kernel: Body | None = None, /) -> Any:
        """Give an implementation for some types of device, or for all (None). Also a decorator.

        The body still serves the other devices, and the derived fake implementation and backward.
        """
        if kernel is None:
            return functools.partial(self.register_kernel, device_types)
        self._register(lambda definition: definition.register_kernel(device_types, self._guarded(kernel)))
        return kernel

    def register_autocast(self, device_type: str, cast_inputs: torch.dtype) -> None:
        self._register(lambda definition: definition.register_autocast(device_type, cast_inputs))

    def register_vmap(self, function: F) -> F:
        self._register(lambda definition: definition.register_vmap(function))
        return function

    def _register(self, registration: Registration) -> None:
        for definition in self._definitions.values():
            registration(definition)
        self._registrations.append(registration)

    def _define(self, kinds: tuple[str, ...], call: Any) -> Any:
        results = 0 if self._is_complete else self._count_results(call)
        qualname = _free(self._qualname) if self._definitions else self._qualname
        body = self._with_defaults(self._body)
        schema = schema_of(self._signature, kinds, results, self._mutates_args)
        definition = torch.library.custom_op(
            qualname,
            self._guarded(self._body if self._is_complete else _returning(self._body, results, self)),
            mutates_args=self._mutates_args,
            schema=schema,
            tags=(torch.Tag.cudagraph_unsafe,) if self.host_inputs else (),
        )
        if self._rule is not None:
            install(overloads(definition)[0], self._rule, self.host_inputs, is_new=True)
        definition.register_fake(fake_from(body, self.label))
        if not self._mutates_args:
            derived = Recomputed(body, self.label)
            if self.host_inputs:
                derived.hide_from_compiler(f"{qualname}_derived_backward", schema)
            definition.register_autograd(derived.backward, setup_context=derived.setup_context)
        for registration in self._registrations:
            registration(definition)
        self._definitions[kinds] = definition
        return definition

    def _count_results(self, call: Any) -> int:
        """How many tensors a function without a return annotation returns."""
        if isinstance(self._rule, Rule) and not self._mutates_args:
            return len(self._rule.outputs)
        if call is not None:
            try:
                args, kwargs = tree_map(_without_values, call)
                return len(tensors_in(self._body(*args, **kwargs)))
            except Exception:
                pass  # The body needs values. A wrong guess is reported once it has really run.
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
        if self.host_inputs:
            refuse_capture(args, self.host_inputs, self.label)
        return self._on_host(args)

    def _on_host(self, args: Sequence[Any]) -> Sequence[Any]:
        moved = list(args)
        for at, name in self._host_positions:
            moved[at] = to_host(moved[at], name, self.label)
        return moved

    def _with_defaults(self, function: Body) -> Body:
        """The dispatcher drops arguments that equal their defaults, which `function` need not repeat."""

        @functools.wraps(function)
        def call(*given: Any, **kwargs: Any) -> Any:
            args, kwargs = self._bound(given, kwargs)
            return function(*args, **kwargs)

        return call

    def _guarded(self, kernel: Body) -> Body:
        """Keep the promise about host inputs also in compiled code, which does not pass `__call__`."""

        def call(*given: Any, **kwargs: Any) -> Any:
            args, kwargs = self._bound(given, kwargs)
            args = self.prepared(args)
            # Autocast would keep a cast made here, outside autograd, and give it to later ops on that weight.
            was_caching = torch.is_autocast_cache_enabled()
            torch.set_autocast_cache_enabled(False)
            try:
                return kernel(*args, **kwargs)
            finally:
                torch.set_autocast_cache_enabled(was_caching)

        return functools.wraps(kernel)(call)


@constant_when_compiled
def _defined_name(key: str, kinds: tuple[str, ...]) -> tuple[str, ...]:
    """torch.compile runs this instead of tracing it, so an op can be defined in the middle of a graph."""
    custom = _OPS[key]
    definition = custom._definitions.get(kinds) or custom._define(kinds, None)
    return tuple(overloads(definition)[0].name().split("::"))


def _returning(body: Body, results: int, custom: CustomOp) -> Body:
    if custom._signature.return_annotation is not custom._signature.empty:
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
        return items if results > 1 else result

    return call


def _without_values(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return value


def _names(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _qualified(name: str | None, label: str) -> str:
    if name is None:
        # Two closures of one function are two ops, and torch lets the second replace the first.
        return _free(f"{_NAMESPACE}::" + re.sub(r"\W", "_", label, flags=re.ASCII).strip("_") + "_op")
    if not re.fullmatch(r"([A-Za-z_]\w*::)?[A-Za-z_]\w*", name, flags=re.ASCII):
        raise ValueError(f"name={name!r} is not an op's name. Write 'mylib::myop' or 'myop'.")
    qualname = name if "::" in name else f"{_NAMESPACE}::{name}"
    _TAKEN.add(qualname)
    return qualname


def _free(qualname: str) -> str:
    candidates = itertools.chain([qualname], (f"{qualname}_{n}" for n in itertools.count(2)))
    free = next(candidate for candidate in candidates if candidate not in _TAKEN)
    _TAKEN.add(free)
    return free
