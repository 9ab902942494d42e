"""The private APIs of `torch.compile`. Call these only once `torch._dynamo` has been imported."""

import dataclasses
import importlib.util
import operator
import sys
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterator, Sequence, Set
from contextlib import contextmanager
from functools import cache, partial, reduce, wraps
from typing import Any, TypeAlias

import torch
import torch.utils._contextlib
import torch.utils._python_dispatch

from globalmode._torch import current_node, no_torch_function, untraced


def _dynamo(name: str) -> Any:
    return importlib.import_module(f"torch._dynamo.{name}")


def hide_from_compiler(paths: Sequence[str], entries: Sequence[Any]) -> None:
    """Never trace code under `paths`, nor anything that one of the functions in `entries` calls."""
    rules, frames = _dynamo("trace_rules"), _dynamo("eval_frame")
    rules.SKIP_DIRS.extend(paths)
    rules._recompile_re()
    skip = frames.FrameAction.SKIP
    for function in entries:
        frames.set_code_exec_strategy(function.__code__, frames.FrameExecStrategy(skip, skip))


def compile_as_plain(
    cls: type[torch.Tensor], stand_in: Callable[[Any], torch.Tensor], to_plain: Callable[[Any], torch.Tensor]
) -> None:
    """Have the compiler trace a subclass as a plain tensor with the geometry of its meta `stand_in`.

    A graph that was compiled for plain tensors can only take a plain gradient, which `to_plain` gives.
    """
    builder: Any = _dynamo("variables.builder")
    describer: Any = torch._subclasses.meta_utils.MetaTensorDescriber
    wrap, infer, describe = (
        builder.VariableBuilder._wrap,
        builder.infer_subclass_type,
        describer.describe_tensor,
    )

    def describe_whole(self: Any, t: Any, **options: Any) -> Any:
        if not isinstance(t, cls):
            return describe(self, t, **options)
        # An input is described at its first use, which may be inside torch.func.grad.
        with no_torch_function(), untraced(), torch._C._DisableFuncTorch():
            grad = t.grad if t.is_leaf else None
            return dataclasses.replace(
                describe(self, stand_in(t), **options),
                id=self.get_tensor_id(t),
                device=t.device,
                is_leaf=t.is_leaf,
                requires_grad=t.requires_grad,
                is_parameter=isinstance(t, torch.nn.Parameter),
                grad=None if grad is None else self.describe_tensor(grad),
            )

    def as_tangent(grad: Any, *_: Any) -> Any:
        graph = getattr(getattr(current_node(), "_forward_cls", None), "_aot_id", None)
        return grad if graph in _own_graphs else to_plain(grad)

    builder.VariableBuilder._wrap = lambda self, v: (
        self.wrap_tensor(v) if issubclass(type(v), cls) else wrap(self, v)
    )
    builder.infer_subclass_type = lambda value: None if issubclass(type(value), cls) else infer(value)
    describer.describe_tensor = describe_whole
    cls.__coerce_same_metadata_as_tangent__ = as_tangent  # type: ignore[attr-defined]
    _break_graph_at({name for name in vars(cls) if not hasattr(torch.Tensor, name)})


def _break_graph_at(methods: Container[str]) -> None:
    """torch 2.11 puts a method that its stand-in lacks into the graph, and then fails to run it."""
    variable = _dynamo("variables.tensor").TensorVariable
    call_method = variable.call_method

    def call(self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if name in methods and not hasattr(traced_value(self.proxy.node), name):
            _dynamo("exc").unimplemented(
                gb_type="Method of a global tensor",
                context=name,
                explanation=f"{name}() needs the real tensor, and cannot be part of a graph.",
                hints=[f"Call {name}() outside the compiled function, or allow graph breaks."],
            )
        return call_method(self, tx, name, *args, **kwargs)

    variable.call_method = call


TracedCall: TypeAlias = tuple[Any, Sequence[Any], dict[str, Any]]


def compile_mode_as(cls: type, translate: Callable[..., list[TracedCall]], functions: Set[Any]) -> None:
    """Have the compiler look through a function mode, but for `functions`.

    For those, `translate(mode, func, args, kwargs)` gives the calls to trace. Each call after the first
    also takes the result of the one before. Devices are passed by value, and tensors as meta tensors.
    """
    variables: Any = _dynamo("variables")
    variable = _dynamo("variables.torch_function").TorchFunctionModeVariable
    inline = variable.call_torch_function
    # The compiler shows a mode only the functions that it lists, and that list lacks some factories.
    torch_variables = _dynamo("variables.torch")
    listed = torch_variables.get_overridable_functions
    torch_variables.get_overridable_functions = cache(lambda: listed() | functions)
    _hide_from_methods(cls, but=functions)

    def call(self: Any, tx: Any, fn: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if type(self.value) is not cls:
            return inline(self, tx, fn, types, args, kwargs)
        func = fn.as_python_constant() if fn.is_python_constant() else None
        if not isinstance(func, Hashable) or func not in functions:
            return fn.call_function(tx, list(args), kwargs)
        traced = {}

        def plain(given: Any) -> Any:
            value = torch.empty(0, device="meta") if given.is_tensor() else given
            value = given.as_python_constant() if given.is_python_constant() else value
            traced[id(value)] = value, given
            return value

        def build(value: Any) -> Any:
            return traced[id(value)][1] if id(value) in traced else variables.VariableTracker.build(tx, value)

        traced[id(func)] = func, fn
        results: list[Any] = []
        for step, rest, named in translate(
            self.value, func, tuple(map(plain, args)), {name: plain(v) for name, v in kwargs.items()}
        ):
            given, named = [*results, *map(build, rest)], {name: build(v) for name, v in named.items()}
            if step is func:
                results = [fn.call_function(tx, given, named)]
            else:
                results = [given[0].call_method(tx, step.__name__, given[1:], named)]
        return results[0]

    variable.call_torch_function = call


def _hide_from_methods(mode_class: type, but: Set[Any]) -> None:
    """Have tensors' methods and operators traced as if the mode were not there.

    Under any mode the compiler takes another way, which steps into the methods that torch writes in Python,
    fails in some (`unflatten`), and takes NumPy arrays for tensors.
    """
    tensor, builtin = _dynamo("variables").TensorVariable, _dynamo("variables").BuiltinVariable
    call_method, call_operator = tensor.call_method, builtin._handle_insert_op_in_graph
    seen = {name for name in dir(torch.Tensor) if any(getattr(torch.Tensor, name) is f for f in but)}

    def unseen(call: Callable[..., Any], self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        state = tx.symbolic_torch_function_state
        stack = state.mode_stack
        others = [mode for mode in stack if type(mode.value) is not mode_class]
        if len(others) == len(stack):
            return call(self, tx, *args, **kwargs)
        state.mode_stack = deque(others)
        try:
            return call(self, tx, *args, **kwargs)
        finally:
            state.mode_stack = stack

    def method(self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        call = call_method if name in seen else partial(unseen, call_method)
        return call(self, tx, name, *args, **kwargs)

    tensor.call_method = method
    builtin._handle_insert_op_in_graph = lambda *args, **kwargs: unseen(call_operator, *args, **kwargs)
    builtin.call_function_handler_cache.clear()


def intercept_backends(mode_class: type, compile: Callable[..., Any]) -> None:
    """Call `compile(graph, inputs, backend, mode, guard)` wherever the compiler would call a backend.

    `mode` is the active `mode_class`, if any. `guard("a.b")` ties the result to the value of `mode.a.b`.
    """
    cls, sources, guards = _dynamo("output_graph").OutputGraph, _dynamo("source"), _dynamo("guards")
    call = cls.call_user_compiler

    def call_through(self: Any, graph: Any, inputs: Any) -> Any:
        if self.export:
            return call(self, graph, inputs)
        backend = self.compiler_fn
        stack = [] if torch._C._is_torch_function_all_disabled() else self.torch_function_mode_stack
        position = next((i for i, mode in enumerate(stack) if type(mode) is mode_class), None)

        def guard(path: str) -> None:
            source = reduce(
                sources.AttrSource, path.split("."), sources.TorchFunctionModeStackSource(position)
            )
            guards.install_guard(source.make_guard(guards.GuardBuilder.CONSTANT_MATCH))

        @wraps(backend)
        def through(graph: Any, inputs: Any) -> Any:
            return compile(graph, inputs, backend, None if position is None else stack[position], guard)

        self.compiler_fn = through
        try:
            return call(self, graph, inputs)
        finally:
            self.compiler_fn = backend

    cls.call_user_compiler = call_through


def backend_name(backend: Any) -> str | None:
    """The name of one of torch's own backends."""
    inner = without_debugging(backend)
    function = getattr(inner, "compiler_fn", inner)
    return "eager" if function is _dynamo("backends.debugging").eager else None


def without_debugging(backend: Any) -> Any:
    """The backend inside the wrapper that `torch.compile` puts around each one."""
    return _dynamo("eval_frame").innermost_backend(backend)


def inductor_config() -> bytes | None:
    """Among much else, it says how random numbers are drawn."""
    config = sys.modules.get("torch._inductor.config")
    return None if config is None else config.save_config()


def adopt_inductor_config(saved: bytes | None) -> None:
    _dynamo("config")
    if saved is not None:
        importlib.import_module("torch._inductor.config").load_config(saved)


def recompile_limit() -> int:
    return int(_dynamo("config").recompile_limit)


def traced_value(node: Any) -> Any:
    """The fake tensor or symbol that a graph's node stands for."""
    meta = getattr(node, "meta", {})
    return meta.get("example_value", meta.get("val"))


def is_boxed_number(node: Any) -> bool:
    """Whether a graph's input is a Python number that the compiler has put into a tensor."""
    is_boxed = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return is_boxed and all(user.target == "item" for user in node.users)


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def serve_higher_order(cls: type, names: Container[str], rule: Callable[..., Any]) -> None:
    """Have these higher-order ops call `rule(op, *args, **kwargs)` when they meet a tensor subclass."""
    for name, op in torch._ops._higher_order_ops.items():
        if name in names and cls not in op.python_key_table:
            op.py_impl(cls)(partial(rule, op))


def is_about_values(error: Exception) -> bool:
    fakes = torch._subclasses.fake_tensor
    return isinstance(error, fakes.DataDependentOutputException | fakes.DynamicOutputShapeException)


def pose_as_parameter(traced: Any) -> None:
    """Make `isinstance(traced, nn.Parameter)` hold."""
    traced._is_param = True


def was_written(traced: Any) -> bool:
    """For an input of the function given to `ahead_of_time`."""
    return bool(torch._functionalize_has_data_mutation(traced.elem))  # type: ignore[attr-defined]


no_autocast = torch._C._DisableAutocast
_own_graphs: set[int] = set()


def ahead_of_time(
    function: Callable[..., Any],
    holder: torch.nn.Module,
    fakes: Callable[[], list[torch.Tensor]],
    inspect: Callable[[Any], None],
    runner: Callable[[Any, bool], Any],
) -> Callable[..., Any]:
    """`function` of tensors, and of those in `holder`, as a functional forward and backward graph.

    `inspect` sees all their ops first, and may raise. `runner(graph, is_backward)` must return a function
    from a list to a list. The result takes care of autograd, writes to inputs and aliases among outputs.
    """
    aot: Any = importlib.import_module("torch._functorch.aot_autograd")
    module = torch.nn.Module()
    module.holder, module.forward = holder, function

    def partition(joint: Any, *args: Any, **kwargs: Any) -> Any:
        inspect(joint)
        for node in joint.graph.nodes:  # under checkpointing, keep a draw instead of rewinding a generator
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                for kept in node, *(user for user in node.users if user.target is operator.getitem):
                    kept.meta.pop("recompute", None)
        return aot.default_partition(joint, *args, **kwargs)

    def run(graph: Any, is_backward: bool) -> Any:
        if not is_backward:
            inspect(graph)
        boxed = _dynamo("decorators").disable(runner(graph, is_backward).__call__)
        boxed._boxed_call = True
        return boxed

    has_grad, first = torch.is_grad_enabled(), next(aot.AOT_COUNTER)
    with (
        aot.config.patch(donated_buffer=False, guess_tangent_strides_as_outputs=False),
        torch.inference_mode(False),
        torch.set_grad_enabled(has_grad),
    ):
        mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
        with mode:
            inputs = fakes()
        with torch._guards.tracing(torch._guards.TracingContext(mode)):
            compiled = aot.aot_module_simplified(
                module, inputs, lambda g, _: run(g, False), lambda g, _: run(g, True), partition
            )
    _own_graphs.update(range(first, next(aot.AOT_COUNTER)))
    return compiled  # type: ignore[no-any-return]


def record_graph(
    function: Callable[..., Any], fakes: Callable[[], list[torch.Tensor]], replacements: dict[Any, Any]
) -> Any:
    """The aten ops that `function` runs on fake tensors, as a graph."""
    from torch.fx.experimental.proxy_tensor import make_fx

    mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    with torch._guards.tracing(None), torch.inference_mode(False), torch.no_grad(), mode:
        return make_fx(function, replacements)(*fakes())


@contextmanager
def fresh_compilation() -> Iterator[None]:
    """A context in which to call a backend, on static shapes, from outside the compiler."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = torch._subclasses.FakeTensorMode(
        shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True
    )
    with (
        torch._guards.tracing(torch._guards.TracingContext(mode)),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield
