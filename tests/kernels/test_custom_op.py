"""`gm.op` and `gm.register_rule` on plain tensors."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import Tensor

import globalmode as gm
from globalmode.rules.table import find_rule


@gm.op(rule="n _, _ -> n _", host_inputs="power")
def sharpen(x, bias, power, dim=-1):
    """Keeps its docstring."""
    return (x * power.item() + bias).softmax(dim)


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def rule_of(op, *args):
    metas = [torch.empty(arg.shape, device="meta") if isinstance(arg, Tensor) else arg for arg in args]
    return find_rule(op, metas, {})


def test_a_plain_function_needs_nothing_else():
    x, bias = leaf(3, 4), leaf(4)
    torch.testing.assert_close(sharpen(x, bias, 2.0), (2 * x + bias).softmax(-1))
    torch.testing.assert_close(
        sharpen(x, power=torch.tensor([3]), dim=0, bias=bias), (3 * x + bias).softmax(0)
    )
    assert torch.autograd.gradcheck(lambda x, bias: sharpen(x, bias, 2.0), (x, bias))
    assert torch.autograd.gradgradcheck(lambda x, bias: sharpen(x, bias, 2.0), (x, bias))
    assert sharpen.__doc__ == "Keeps its docstring."
    assert pickle.loads(pickle.dumps(sharpen)) is copy.deepcopy(sharpen) is sharpen


def test_an_unannotated_input_may_change_type_between_calls():
    @gm.op
    def shift(x, by=None, *, dims=(0,), how="add"):
        return x.flip(dims) + (0 if by is None else by if how == "add" else -by)

    x = torch.arange(3.0)
    assert shift(x).tolist() == [2, 1, 0]
    assert shift(x, 1).tolist() == [3, 2, 1]
    assert shift(x, 0.5, how="sub").tolist() == [1.5, 0.5, -0.5]
    assert shift(x, x, dims=[]).tolist() == [0, 2, 4]
    assert torch.autograd.gradcheck(lambda x, by: shift(x, by, how="sub"), (leaf(3), leaf(3)))
    with pytest.raises(TypeError, match="got a dict for by"):
        shift(x, {})
    with pytest.raises(TypeError, match=r"shift\(\): missing a required argument: 'x'"):
        shift(by=1)


def test_several_results_lists_and_repeated_inputs():
    @gm.op
    def extremes(tensors, weight):
        stacked = torch.stack(tensors) * weight
        return stacked.amin(0), stacked.argmax(0), stacked.amax(0)

    @gm.op(rule="..., ... -> ...")
    def product(a: Tensor, b: Tensor, scale: float = 1.0, sizes: list[int] | None = None) -> Tensor:
        return a * b.exp() * scale

    assert torch.autograd.gradcheck(lambda a, b, w: extremes([a, b], w)[::2], (leaf(3), leaf(3), leaf(3)))
    assert torch.autograd.gradcheck(lambda a: product(a, a), leaf(3))
    assert torch.autograd.gradcheck(lambda a: product(a, a.detach().round(), 2.0, [1]), leaf(3))


def test_the_derived_backward_runs_under_the_forwards_autocast():
    def project(x, weight):
        return (x @ weight).square()

    x, weight = torch.randn(4, 8, requires_grad=True), torch.randn(8, 8)
    with torch.autocast("cpu"):
        outputs = gm.op(project)(x, weight), project(x, weight)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in outputs))


WEIGHT = torch.ones(3, requires_grad=True)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda x: torch.from_numpy(np.sin(x.detach().numpy())), "not a differentiable PyTorch function"),
        (lambda x: torch.from_numpy(np.sin(x.numpy())), "running it with autograd raised"),
        (lambda x: torch.dropout(x, 0.5, True), "draws random numbers"),
        (lambda x: x * WEIGHT, "not one of its inputs"),
    ],
)
def test_a_backward_that_would_be_wrong_is_refused(body, reason):
    y = gm.op(body)(torch.ones(3, requires_grad=True))
    with pytest.raises(gm.GlobalModeError, match=f"{reason}.*register_autograd"):
        y.sum().backward()


def test_registrations_hold_for_definitions_made_later():
    @gm.op(rule="... -> ...")
    def sine(x, scale=1):
        raise AssertionError("replaced below")

    @sine.register_kernel("cpu")
    def _(x, scale):
        return torch.from_numpy(np.sin(x.detach().numpy()) * scale)

    def setup_context(ctx, inputs, output):
        ctx.x, ctx.scale = inputs

    sine.register_fake(lambda x, scale: torch.empty_like(x))
    sine.register_autograd(
        lambda ctx, grad: (grad * ctx.x.cos() * ctx.scale, None), setup_context=setup_context
    )
    assert torch.autograd.gradcheck(sine, leaf(3))
    assert torch.autograd.gradcheck(lambda x: sine(x, 2.5), leaf(3))
    assert sine(torch.empty(2, 5, device="meta")).shape == (2, 5)


def test_closures_of_one_function_stay_apart():
    def times(factor):
        return gm.op(lambda x: x * factor)

    double, triple = times(2), times(3)
    assert [op(torch.tensor(1)).item() for op in (double, triple, double)] == [2, 3, 2]


def test_an_op_may_write_to_an_input():
    @gm.op(rule="... -> ", mutates_args="x", host_inputs="limit")
    def cap(x, limit):
        x.clamp_(max=limit.item())

    x = torch.arange(4.0)
    assert cap(x, 2.0) is None
    assert x.tolist() == [0, 1, 2, 2] and x._version > 0


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_without_annotations_or_a_fake(backend):
    @gm.op(rule="... -> ...", host_inputs="scale")
    def scaled(x, scale):
        return x * float(scale)

    compiled = torch.compile(lambda x, scale: scaled(x, scale), backend=backend, fullgraph=True)
    x = torch.arange(3.0, requires_grad=backend == "aot_eager")
    for scale in (2.0, 5.0):
        y = compiled(x, torch.tensor(scale))
        assert y.tolist() == [0, scale, 2 * scale]
        if x.requires_grad:
            assert torch.autograd.grad(y.sum(), x)[0].tolist() == [scale] * 3


def test_compiled_code_tells_ops_apart():
    compiled = torch.compile(lambda op, x: op(x), backend="eager", fullgraph=True)
    ops = [gm.op(lambda x: x + 1), gm.op(lambda x: x + 2)]
    assert [compiled(op, torch.zeros(())).item() for op in ops * 2] == [1, 2, 1, 2]


def test_a_shape_that_depends_on_a_host_value_needs_a_fake():
    @gm.op(host_inputs="count")
    def first(x, count):
        return x[: count.item()].clone()

    assert first(torch.arange(5), 3).tolist() == [0, 1, 2]
    with pytest.raises(Exception, match=r"depends on a value(.|\n)*register_fake"):
        torch.compile(lambda x, n: first(x, n), backend="aot_eager", fullgraph=True)(
            torch.ones(5), torch.tensor(3)
        )


def test_a_pattern_may_leave_out_host_inputs_and_name_absent_ones():
    @gm.op(rule=gm.Rule("n c, c -> n c", linear=[(0, 1)]), host_inputs="table")
    def affine(x: Tensor, table: Tensor, bias: Tensor | None = None) -> Tensor:
        return x * table.sum() + (0 if bias is None else bias)

    x, table, bias = torch.ones(3, 4), torch.ones(4), torch.ones(4)
    with_bias, without = rule_of(affine.overload, x, table, bias), rule_of(affine.overload, x, table, None)
    assert (with_bias.inputs, with_bias.linear) == ((("n", "c"), ("_",), ("c",)), ({0, 2},))
    assert (without.inputs, without.linear) == ((("n", "c"), ("_",)), ({0},))


def test_register_rule_takes_an_existing_op_in_any_spelling():
    @torch.library.custom_op("globalmode_tests::negate", mutates_args=())
    def negate(x: Tensor) -> Tensor:
        return -x

    packet = torch.ops.globalmode_tests.negate
    for name, spelling in zip("abcd", (negate, packet, packet.default, "globalmode_tests::negate")):
        gm.register_rule(spelling, f"{name} -> {name}")
        assert rule_of(packet.default, torch.ones(2)).inputs == ((name,),)
    gm.register_rule(negate, lambda x: "n -> n" if x.ndim == 1 else None)
    assert rule_of(packet.default, torch.ones(2)).outputs == (("n",),)
    assert rule_of(packet.default, torch.ones(2, 2)) is None


def two(x: Tensor, y: Tensor, count: int) -> Tensor:
    return x + y


MISTAKES = [
    (lambda: gm.op("n -> n"), TypeError, r"@gm.op\(rule='n -> n'\)"),
    (lambda: gm.op(rule="n, n"), gm.LayoutError, "needs one '->'"),
    (lambda: gm.op(rule=3), TypeError, "a rule is a pattern"),
    (lambda: gm.op(rule="... a ... -> a"), gm.LayoutError, "twice"),
    (lambda: gm.op(rule="(a b) -> a b"), gm.LayoutError, "is not a dimension"),
    (lambda: gm.op(rule=gm.Rule("a -> a", sums="k")), gm.LayoutError, "names 'k', which no input"),
    (lambda: gm.op(rule=gm.Rule("a -> a", linear=[(1,)])), gm.LayoutError, "names input 1"),
    (lambda: gm.op(rule="n -> n")(two), gm.LayoutError, "names 1 tensor inputs, but .* takes 2: x, y"),
    (lambda: gm.op(rule="n, n -> n, n")(two), gm.LayoutError, "names 2 results, but .* returns 1"),
    (lambda: gm.op(rule="n -> n")(lambda x: (-x, -x))(torch.ones(1)), gm.LayoutError, "1 tensor.* expected"),
    (lambda: gm.op(host_inputs=("z",))(two), ValueError, "names 'z', but two.* Its inputs are x, y, count"),
    (lambda: gm.op(host_inputs="count")(two), TypeError, "must be a Tensor"),
    (lambda: gm.op(host_inputs="y")(two)(torch.ones(1), [1], 1), TypeError, "a tensor or a number for y"),
    (lambda: gm.op(host_inputs="y", mutates_args="y")(two), ValueError, "not a host input"),
    (lambda: gm.op(name="my op")(two), ValueError, "not an op's name"),
    (lambda: gm.op(lambda *tensors: None), TypeError, "need names"),
    (lambda: gm.register_rule(two, "n, n -> n"), TypeError, "For a plain function, use @gm.op"),
    (lambda: gm.register_rule("nowhere::nothing", "n -> n"), ValueError, "there is no op"),
]


def loose(x, y=None, *, k=1):
    return x + k


def unknown_type(x: Tensor, options: dict):
    return x + 1


def unresolved(x: "Nowhere") -> Tensor:  # noqa: F821
    return x + 1


def wrong_result(x: Tensor) -> Tensor:
    return x.sum().item()


def lazy(x):
    yield x


def defining(function=loose, **options):
    return lambda: gm.op(**options)(function)


def with_rule(*args, **options):
    return lambda: gm.op(loose).register_rule(gm.Rule(*args, **options) if options else args[0])


def decorating():
    @gm.op(
        rule="n, n",
    )
    def loose(x):
        return -x


NAMED_MISTAKES = [
    (decorating, "needs one '->'"),
    (lambda: gm.op(rule=3)(loose), "a rule is a pattern"),
    (lambda: gm.op(loose, rule="n .. -> n"), "'..' in .* is not a dimension"),
    (with_rule("a; b -> a"), "commas between tensors"),
    (with_rule("n _ -> ..."), "no input has"),
    (with_rule("n _ -> n", sums="_"), "names '_'"),
    (with_rule("n -> n", batch=["n"]), r"names \['n'\]"),
    (with_rule("n -> n", linear=["x"]), "names input 'x'"),
    (with_rule("n -> n", resize=3), "resize= must be a function"),
    (with_rule("n -> n", flops="many"), "not a count"),
    (defining(rule=lambda x: None), r"the rule will be called with \(x, y, k=\)"),
    (defining(host_inputs=1), "host_inputs takes the name of an input"),
    (defining(host_inputs="k"), "cannot follow the"),
    (defining(mutates_args=None), "mutates_args takes the name"),
    (defining(mutates_args="z"), "no such input"),
    (defining(name=3), "not a string"),
    (defining(name="aten::add"), "namespace of torch"),
    (lambda: gm.op(loose).register_fake(lambda x: x), "the fake will be called with"),
    (lambda: gm.op(loose).register_kernel("gpu"), "gpu"),
    (lambda: gm.op(loose).register_kernel("cuda:0"), "Leave out its index"),
    (lambda: gm.op(loose).register_kernel("cpu", 3), "must be a function"),
    (lambda: gm.op(loose).register_autograd(None), "must be a function"),
    (lambda: gm.op(loose).register_autograd(print, setup_context=lambda ctx: 0), "setup_context will be"),
    (lambda: gm.op(mutates_args="x")(loose).register_autograd(print), "takes no backward"),
    (lambda: gm.op(loose).register_autocast("cpu", "half"), "must be a dtype"),
    (lambda: gm.op(loose).register_vmap(0), "must be a function"),
    (lambda: gm.op(rule="n, n, n -> n")(loose)(torch.ones(1)), "names 3 tensor inputs"),
    (lambda: gm.op(host_inputs="y")(loose)(torch.ones(1), 2**70), "no tensor can hold"),
]
MISTAKES += [(mistake, Exception, rf"(?=.*loose\(\)).*{text}") for mistake, text in NAMED_MISTAKES]
MISTAKES += [
    (lambda: type("Layer", (), {"f": gm.op(lambda self, x: -x)})().f, TypeError, "an op has no self"),
    (defining(3), TypeError, "takes a function, not 3"),
    (defining(unknown_type), ValueError, r"unknown_type\(\).*options has unsupported type"),
    (defining(unresolved), NameError, r"unresolved\(\).*Nowhere"),
    (defining(lazy), TypeError, r"lazy\(\): it is a generator"),
    (defining(torch.sin), ValueError, r"sin\(\) has no signature"),
    (defining(two, mutates_args="count"), ValueError, r"two\(\).*count"),
    (lambda: gm.op(wrong_result)(torch.ones(1)), gm.LayoutError, r"wrong_result\(\) returned \(float\)"),
    (lambda: gm.Rule("n -> n", linear=(0,)), TypeError, r"linear=\(0,\)\) is malformed"),
    (lambda: gm.register_rule("aten::hypot", "n -> n"), gm.LayoutError, "aten::hypot.* takes 2"),
]


def test_a_refused_rule_leaves_the_old_one():
    op = gm.op(rule="n, n -> n")(two)
    with pytest.raises(gm.LayoutError):
        op.register_rule("m -> m")
    assert rule_of(op.overload, torch.ones(2), torch.ones(2), 1).outputs == (("n",),)


def test_an_op_outlives_another_that_takes_its_name():
    def times(factor):
        def scaled(x: Tensor) -> Tensor:
            return x * factor

        return gm.op(name="globalmode_tests::scaled")(scaled)

    ops = times(2), times(3), torch.ops.globalmode_tests.scaled
    assert [op(torch.tensor(1)).item() for op in ops] == [2, 3, 3]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
