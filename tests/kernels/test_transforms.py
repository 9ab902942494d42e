"""Ops, kernels and fused blocks under torch.func, forward-mode derivatives, autocast and the compiler."""

import copy

import globalmode_kernels as gk
import numpy as np
import pytest
import torch
from diffusers.models.activations import GEGLU
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, func
from torch.autograd import forward_ad
from torch.nn.functional import gelu, group_norm, silu
from torch.testing import assert_close

import globalmode as gm
from globalmode import global_mode, sbp
from tests.compiling.support import all_compiled
from tests.core.support import spread
from tests.harness import on_ranks
from tests.kernels import cases
from tests.kernels.cases import COEFFICIENTS, NOISY

pytestmark = pytest.mark.filterwarnings("error:There is a performance drop", "error:Warning only once")


def dual(f, x):
    """The tangent, and that of the gradient, without torch.func."""
    with forward_ad.dual_level():
        leaf = forward_ad.make_dual(x.detach().requires_grad_(), x.cos())
        y = f(leaf)
        (grad,) = torch.autograd.grad(y.square().sum(), leaf)
        return [forward_ad.unpack_dual(t).tangent.detach() for t in (y, grad)]


def total(f):
    return lambda x: f(x).square().sum()


def batch_of(x):
    return torch.stack([x, x.sin(), 2 * x], 1)


REVERSE = {
    "grad": lambda f, x: func.grad(total(f))(x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "grad of grad": lambda f, x: func.grad(total(func.grad(total(f))))(x),
    "vmap": lambda f, x: func.vmap(f, 1)(batch_of(x)),
    "vmap of vmap": lambda f, x: func.vmap(func.vmap(f, 1), 1)(batch_of(batch_of(x))),
    "vmap of grad": lambda f, x: func.vmap(func.grad(total(f)), 1)(batch_of(x)),
    "grad of vmap": lambda f, x: func.grad(total(func.vmap(f, 1)))(batch_of(x)),
    "backward of vmap": lambda f, x: torch.autograd.grad(
        total(func.vmap(f, 1))(batch_of(x.requires_grad_())), x
    ),
    "backward of grad": lambda f, x: torch.autograd.grad(total(func.grad(total(f)))(x.requires_grad_()), x),
}
FORWARD = {
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "jacfwd of jacfwd": lambda f, x: func.jacfwd(func.jacfwd(total(f)))(x),
    "hessian": lambda f, x: func.hessian(total(f))(x),
    "dual tensors": dual,
}
TRANSFORMS = REVERSE | FORWARD


def wavy(x, others, scale, *, dim=-1):
    return (x * others[0] * scale.item()).sin(), (x * others[1]).softmax(dim), x.argmax(dim)


def cube(x: Tensor, scale: float = 1.0) -> Tensor:
    return x**3 * scale


def with_backward(body):
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.scale = inputs[1]

    def backward(ctx, grad):
        return grad * 3 * ctx.saved_tensors[0] ** 2 * ctx.scale, None

    op = gm.op(rule="... -> ...")(body)
    op.register_autograd(backward, setup_context=setup_context)
    return op


def numpy_cube(x: Tensor, scale: float = 1.0) -> Tensor:
    return torch.from_numpy(np.power(x.detach().numpy(), 3) * scale)


def written_by(write):
    def function(x):
        y = x.sin()
        write(y)
        return y

    return function


SCALE = torch.tensor(0.5)


def uses(wavy):
    return lambda x: sum(wavy(x, [x.exp(), x], SCALE, dim=0)[:2])


def stepped(step):
    return lambda x: step(x, x.sin(), x.cos(), x.flatten()[0], COEFFICIENTS.to(x.dtype))


def reshaped(qkv):
    return lambda x: sum(t.sin() for t in qkv(x, x.exp(), x * x, 2, True))


NAMED = gm.op(name="globalmode_tests::named_cube")(cube)
PAIRS = {
    "derived": (uses(gm.op(host_inputs="scale")(wavy)), uses(wavy)),
    "registered": (with_backward(cube), cube),
    "by name": (torch.ops.globalmode_tests.named_cube, cube),
    "writing": (
        written_by(gm.op(mutates_args="x")(lambda x: x.sin_().mul_(2)[:0].numel() or None)),
        written_by(lambda x: x.sin_().mul_(2)),
    ),
    "geglu": (gk.geglu, lambda x: x[..., :1] * gelu(x[..., 1:])),
    "host_scalar_add": (lambda x: gk.host_scalar_add(x, x.sum()), lambda x: x + x.sum()),
    "group_norm_silu": (
        lambda x: gk.group_norm_silu(x, 1, x[0, 0], x[1, 1]),
        lambda x: silu(group_norm(x, 1, x[0, 0], x[1, 1])),
    ),
    "guided_step": (stepped(gk.guided_step), stepped(cases.stepped)),
    "fused_qkv_reshape": (reshaped(cases.qkv), reshaped(cases.headed)),
}


def sample():
    return torch.randn(2, 2, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", PAIRS)
def test_transforms_give_what_they_give_for_the_function(name, transform):
    try:
        expected = TRANSFORMS[transform](PAIRS[name][1], sample())
    except NotImplementedError as error:
        pytest.skip(f"torch cannot do this for the function itself: {error}")
    assert_close(TRANSFORMS[transform](PAIRS[name][0], sample()), expected)


@pytest.mark.parametrize("transform", REVERSE)
def test_a_registered_backward_serves_a_function_that_leaves_pytorch(transform):
    assert_close(*(REVERSE[transform](f, sample()) for f in (with_backward(numpy_cube), cube)))


def test_a_registered_backward_is_kept_where_it_differs_from_the_functions():
    @gm.op
    def rounded(tensors, *, step=1.0):
        return [(t / step).round() * step for t in tensors]

    rounded.register_autograd(lambda ctx, *grads: ([g * n for g, n in zip(grads, ctx.needs_input_grad[0])],))
    function = lambda x: sum(rounded([x, 2 * x, x.detach()], step=0.5)).sum()  # noqa: E731
    assert func.vmap(func.grad(function))(torch.randn(2, 3)).tolist() == [[3] * 3] * 2
    assert func.grad(lambda x: func.vmap(function)(x).sum())(torch.randn(2, 3)).tolist() == [[3] * 3] * 2


@pytest.mark.parametrize("transform", FORWARD)
@pytest.mark.parametrize("make", [gm.op, with_backward])
def test_a_tangent_that_would_be_lost_is_an_error(make, transform):
    with pytest.raises(gm.GlobalModeError, match=r"cannot follow the function of numpy_cube\(\)"):
        FORWARD[transform](make(numpy_cube), sample())


def test_an_op_that_is_not_differentiated_may_leave_pytorch():
    op, x, constant = gm.op(numpy_cube), sample(), sample().cos()
    for transform in ("grad", "jvp", "dual tensors"):
        assert_close(*(TRANSFORMS[transform](lambda x, f=f: x * x * f(constant), x) for f in (op, cube)))


def test_a_captured_tensor_keeps_its_derivative():
    constant = sample().cos()
    for transform in ("grad", "jvp", "vmap", "dual tensors"):
        got = TRANSFORMS[transform](lambda w: w + gm.op(lambda x: x * w)(constant), sample())
        assert_close(got, TRANSFORMS[transform](lambda w: w + constant * w, sample()))


def test_vmap_reads_host_inputs_sample_by_sample_and_heeds_a_registered_rule():
    op, x, scales = gm.op(host_inputs="s")(lambda x, s: x * s.item()), torch.ones(3, 2), torch.arange(3.0)
    assert_close(func.vmap(op)(x, scales), x * scales[:, None])
    op.register_vmap(lambda info, dims, x, s: (-x, 0))
    assert_close(func.vmap(op)(x, scales), -x)


def test_a_write_to_an_activation_is_differentiated():
    assert_close(*(torch.autograd.functional.jacobian(f, sample()) for f in PAIRS["writing"]))


def test_missing_noise_is_refused_under_transforms_too():
    x, step = sample(), lambda x, coefficients: gk.guided_step(x, x, x, 2.0, coefficients).sum()
    with pytest.raises(ValueError, match="but no noise"):
        func.vmap(func.grad(step, 1), (None, 0))(x, torch.stack([COEFFICIENTS, NOISY]))


def blocks():
    torch.manual_seed(0)
    resnet, temb = ResnetBlock2D(in_channels=4, temb_channels=4, groups=2), torch.randn(3, 4)
    stock = torch.nn.ModuleList([resnet, GEGLU(2, 2)])
    fused = copy.deepcopy(stock)
    gk.fuse(fused)
    return [lambda x, m=m: m[1](m[0](x, temb)) for m in (fused, stock)], torch.randn(3, 4, 2, 2)


@pytest.mark.parametrize("transform", ["jvp", "vmap of grad", "jacrev"])
def test_fused_blocks_under_transforms(transform):
    functions, x = blocks()
    assert_close(*(TRANSFORMS[transform](f, x) for f in functions), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("transform", ["grad", "vmap", "jvp"])
def test_transforms_compile(transform):
    def both(side):
        names = "derived", "registered", "geglu", "guided_step"
        return lambda x: [TRANSFORMS[transform](PAIRS[name][side], x) for name in names]

    torch.compiler.reset()
    assert_close(torch.compile(both(0), backend="aot_eager", fullgraph=True)(sample()), both(1)(sample()))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_dual_tensors_compile(backend):
    def tangent(f, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent

    for name in "registered", "geglu":
        compiled = torch.compile(tangent, backend=backend, fullgraph=True)
        assert_close(compiled(PAIRS[name][0], sample()), tangent(PAIRS[name][1], sample()))


@on_ranks(2)
def test_fused_blocks_compile_to_one_graph_in_a_block():
    (fused, stock), x = blocks()
    with all_compiled(), global_mode(), torch.no_grad():
        got = torch.compile(fused, backend="aot_eager", fullgraph=True)(x)
    assert got.sbp == (sbp.split(0),)
    assert_close(gm.gather(got), stock(x))


@on_ranks(2)
@pytest.mark.parametrize("transform", ["grad", "jvp", "vmap", "dual tensors"])
def test_transforms_of_global_tensors(transform):
    for name in "derived", "registered", "geglu":
        op, function = PAIRS[name]
        got = TRANSFORMS[transform](op, spread(sample()))
        assert_close(gm.gather(got), TRANSFORMS[transform](function, sample()))


# Autocast


def project(x, weight):
    return (x @ weight).tanh()


def outcome(function, x, weight, dtype):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        y = function(x, weight)
    return [y, *torch.autograd.grad(y.float().square().sum(), (x, weight))]


@on_ranks(2)
@pytest.mark.parametrize("way", ["split", "compiled", "no rule", "own fake"])
def test_autocast_reaches_the_function_on_pieces(way):
    op = gm.op(rule=None if way == "no rule" else "m _, _ _ -> m _")(project)
    if way == "own fake":
        op.register_fake(lambda x, weight: x.new_empty(len(x), weight.shape[1]))
    function = (
        torch.compile(lambda *a: op(*a), backend="aot_eager", fullgraph=True) if way == "compiled" else op
    )
    x, weight = torch.randn(4, 8), torch.randn(8, 2) / 4
    with all_compiled():
        for dtype in (torch.bfloat16, None, torch.float16):
            got, expected = outcome(function, spread(x), weight, dtype), outcome(project, x, weight, dtype)
            assert got[0].sbp == (sbp.broadcast if way == "no rule" else sbp.split(0),)
            assert_close(gm.gather(got[:2]), expected[:2])
            assert_close(gm.gather(got[2]), expected[2], atol=0.02, rtol=0.02)  # rounded on each rank
    with torch.inference_mode(), torch.autocast("cpu"):
        assert op(spread(x), weight).dtype == torch.bfloat16


def test_autocast_with_transforms_registrations_and_writes():
    op, x, weight = gm.op(project), torch.randn(4, 8), torch.randn(8, 2)
    with torch.autocast("cpu"):
        for transform in ("grad", "jvp", "vmap"):
            assert_close(*(TRANSFORMS[transform](lambda x, f=f: f(x, weight), x) for f in (op, project)))
        out = torch.zeros(4, 2)
        gm.op(mutates_args="out")(lambda out, x, w: out.copy_(x @ w)[:0].numel() or None)(out, x, weight)
        assert torch.equal(out, (x @ weight).float()) and out._version
    op.register_kernel("cpu", lambda x, weight: x @ weight)
    op.register_autograd(lambda ctx, grad: (torch.ones(4, 8), torch.ones(8, 2)))
    y, grad, _ = outcome(op, x, weight, torch.bfloat16)
    assert torch.equal(y, x.bfloat16() @ weight.bfloat16()) and grad.eq(1).all()
    op.register_autocast("cpu", torch.float32)
    assert torch.equal(outcome(op, x, weight, torch.bfloat16)[0], x @ weight)


def test_a_backward_under_autocast_recomputes_as_the_forward_ran():
    x, weight = torch.randn(4, 8, requires_grad=True), torch.randn(8, 2)
    y = gm.op(project)(x, weight)
    with torch.autocast("cpu"):
        (got,) = torch.autograd.grad(y.sum(), x)
    with torch.autocast("cpu", enabled=False):
        z = project(x, weight)
    with torch.autocast("cpu"):
        assert_close(got, torch.autograd.grad(z.sum(), x)[0])


def test_kernels_take_the_dtypes_that_autocast_mixes():
    x, weight = torch.randn(2, 4, 6), torch.randn(4).half()
    low = x.sin().bfloat16()
    with torch.autocast("cpu"):
        got = gk.guided_step(x, low, -low, 2.0, COEFFICIENTS)
        assert_close(got, gk.guided_step(x, low.float(), -low.float(), 2.0, COEFFICIENTS))
        assert_close(gk.fused_qkv_reshape(x, x, low, 2), tuple(t.view(2, 4, 2, 3) for t in (x, x, low)))
        assert_close(gk.group_norm_silu(x, 2, weight), silu(group_norm(x, 2, weight.float())))


# Numbers as host inputs


@pytest.mark.parametrize("number", [0.1, 3, 0.1j, True])
@pytest.mark.parametrize(
    "function",
    [lambda x, s: x * s, lambda x, s: (s + 1) * x.sum() + s, lambda x, s: torch.where(x > 1, x, s)],
)
def test_a_number_promotes_as_it_does_in_the_function(function, number):
    op = gm.op(host_inputs="s")(function)
    for dtype in (torch.int32, torch.bfloat16, torch.float32, torch.float64):
        for x in (torch.arange(4).to(dtype), torch.tensor(2).to(dtype)):
            tolerance = {"atol": 0, "rtol": 1e-15} if dtype == torch.float64 else {}
            assert_close(op(x, number), function(x, number), **tolerance)


@on_ranks(2)
def test_a_number_keeps_its_value_and_a_tensor_its_dtype():
    @gm.op(rule="n -> n", host_inputs="s")
    def scale(x: Tensor, s: Tensor) -> Tensor:
        return x * s + (s.item() == 0.1)

    x = torch.arange(4)
    compiled = torch.compile(lambda x, s: scale(x, s), backend="aot_eager", fullgraph=True)
    with all_compiled():
        for function in (scale, compiled):
            for s in (0.1, torch.tensor(0.1, dtype=torch.float64)):
                assert_close(gm.gather(function(spread(x), s)), x * s + 1)
    assert scale.overload.name() == "globalmode_ops::scale_op"
