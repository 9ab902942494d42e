"""The kernels as PyTorch ops: references, gradients, tracing, and checks of arguments."""

import globalmode_kernels as gk
import pytest
import torch
from globalmode_kernels.runtime.kernel import KERNELS
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels import cases
from tests.kernels.cases import CASES, COEFFICIENTS, DTYPES, NOISY, arguments, expected_of, last, results


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_the_reference_matches_float64(case, dtype):
    args = arguments(case, dtype)
    got = case.function(*args)
    cases.assert_rounded_once(got, expected_of(case, args), dtype)
    cases.assert_laid_out(case, args, got)


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def small_calls(dtype):
    """For each kernel, arguments as its op takes them, with every tensor differentiable."""

    def draw(*shape):
        return leaf(*shape, dtype=dtype)

    def stream():
        return draw(1, 1, 2, 2), draw(1, 2, 2, 2), draw(2), draw(2)

    coefficients = torch.tensor([1.25, -0.75, 1.5, 0.875, 0.125, 0.375, 0.5], dtype=dtype, requires_grad=True)
    return [
        ("host_scalar_add", (draw(2, 3), draw(1))),
        ("geglu", (draw(2, 3, 4),)),
        ("group_norm_silu", (draw(2, 4, 3), 2, draw(4), draw(4), 1e-5)),
        ("group_norm_silu", (last(draw(2, 4, 2, 2).detach()).requires_grad_(), 2, None, draw(4), 1e-5)),
        ("guided_step", (draw(2, 3), draw(2, 3), draw(2, 3), draw(), coefficients, draw(2, 3))),
        ("fused_qkv_reshape", (draw(3, 2, 4), draw(3, 2, 4), draw(3, 2, 4), 2, True)),
        ("fused_qkv_reshape", (draw(3, 2, 4), draw(3, 2, 4), draw(3, 2, 4), 2, False)),
        ("group_norm_silu", (draw(2, 4, 3), 2, draw(4), None, 1e-5, draw(4), draw(2, 4, 1))),
        ("biased_residual", (draw(2, 3, 2), draw(2, 3, 2), draw(3), draw(3), 0.5)),
        ("gated_residual", (draw(2, 3, 2), draw(2, 3, 2), draw(2, 1, 2))),
        ("cat_gelu", (draw(2, 2, 1), draw(2, 2, 3), "tanh")),
        ("modulated_layer_norm", (draw(2, 2, 3), draw(2, 1, 3), draw(1, 2, 3), draw(3), draw(3), 1e-5, True)),
        ("prepare_qkv", (*stream(), *stream(), *stream()[:2], draw(3, 2), draw(3, 2), 1e-6, False)),
    ]


@pytest.mark.parametrize("index", range(13))
def test_first_and_second_derivatives(index):
    torch.manual_seed(0)
    name, args = small_calls(torch.float64)[index]
    assert torch.autograd.gradcheck(KERNELS[name], args)
    assert torch.autograd.gradgradcheck(KERNELS[name], args, fast_mode=True)


@pytest.mark.parametrize("index", range(13))
def test_passes_torchs_own_checks_of_custom_ops(emulator, index):
    name, args = small_calls(torch.float32)[index]
    torch.library.opcheck(KERNELS[name].op.overload, args)
    assert emulator.launches


def test_gradients_of_no_rows_are_zero():
    weight = leaf(4)
    gk.group_norm_silu(leaf(0, 4, 3), 2, weight, leaf(4)).sum().backward()
    assert weight.grad.tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("backend", ["aot_eager"])
def test_compiles_to_one_graph_that_reads_host_inputs_afresh(emulator, backend):
    def block(x, weight, scale, coefficients):
        x = gk.group_norm_silu(gk.host_scalar_add(x, scale), 2, weight)
        x = gk.gated_residual(x, gk.modulated_layer_norm(x, x[:, :1]), x[:, 1:2])
        x = gk.biased_residual(x, gk.cat_gelu(*x.chunk(2, -1)), weight)
        q, k, v = gk.fused_qkv_reshape(*gk.geglu(x).chunk(3, -1), 2, head_major=True)
        q, k = gk.prepare_qkv(q, k, weights=[weight[:2]])
        return gk.guided_step(q, k, v, scale, coefficients)

    compiled = torch.compile(block, backend=backend, fullgraph=True)
    x, weight = leaf(3, 4, 24, dtype=torch.float32), leaf(4, dtype=torch.float32)
    for scale in (torch.tensor(2.0), torch.tensor(3.0), 4.0, 5.5):
        emulator.launches.clear()
        got = compiled(x, weight, scale, COEFFICIENTS)
        assert {entry.source.name for entry, _ in emulator.launches} == set(KERNELS)
        expected = block(x, weight, scale, COEFFICIENTS)
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.square().sum(), (x, weight)) for y in (got, expected))
        )


def test_a_dispatch_mode_sees_one_op():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs)

    seen, x = [], torch.ones(2, 4)
    with Recorder():
        gk.geglu(x)
    assert seen == [torch.ops.globalmode_kernels.geglu.default]


def test_meta_tensors_give_shapes():
    x = torch.empty(2, 4, 6, device="meta")
    assert gk.geglu(x).shape == (2, 4, 3)
    assert gk.guided_step(x, x, x, 7.5, COEFFICIENTS).is_meta
    assert all(t.shape == (4, 3, 2, 2) for t in results(cases.qkv(x, x, x, 3, True)))


X, META = torch.ones(2, 4, 6), torch.ones(2, 4, 6, device="meta")
Q = X[None]
MISUSES = [
    (lambda: gk.geglu([1.0, 2.0]), TypeError, "a tensor for x, not list"),
    (lambda: gk.geglu(X.long()), TypeError, "x is torch.int64"),
    (lambda: gk.geglu(X.to_sparse()), TypeError, "dense"),
    (lambda: gk.geglu(X[..., :5]), ValueError, r"must be even, but x is \[2, 4, 5\]"),
    (lambda: gk.geglu(X.sum()), ValueError, "must be even"),
    (
        lambda: gk.host_scalar_add(X, torch.ones(2)),
        ValueError,
        r"one element for scalar, not a tensor of shape \[2\]",
    ),
    (lambda: gk.host_scalar_add(X, "1"), TypeError, "not str"),
    (lambda: gk.host_scalar_add(X, torch.tensor(1j)), TypeError, "real values"),
    (lambda: gk.group_norm_silu(X[0, 0], 1), ValueError, r"\[batch, channels, ...\]"),
    (lambda: gk.group_norm_silu(X, 3), ValueError, "divisor of the number of channels, 4, but it is 3"),
    (lambda: gk.group_norm_silu(X, 0), ValueError, "positive divisor"),
    (lambda: gk.group_norm_silu(X, 2.0), TypeError, "an integer for num_groups"),
    (lambda: gk.group_norm_silu(X, 2, torch.ones(6)), ValueError, r"weight to be \[4\] .*, not \[6\]"),
    (
        lambda: gk.group_norm_silu(X, 2, embedding=X),
        ValueError,
        r"embedding to be \[2, 4, 1\] or \[1, 4, 1\]",
    ),
    (lambda: gk.biased_residual(X, X[:1]), ValueError, r"residual is \[1, 4, 6\]"),
    (lambda: gk.biased_residual(X, X, X[0, 0]), ValueError, r"bias to be \[4\]"),
    (lambda: gk.biased_residual(X, X, scale="2"), TypeError, "a number for scale"),
    (lambda: gk.gated_residual(X, X, X[:, 0]), ValueError, r"gate to be \[2, 1, 6\] or"),
    (lambda: gk.gated_residual(X, X, None), TypeError, "a tensor for gate"),
    (lambda: gk.gated_residual(X[0], X[0], X[0]), ValueError, r"\[batch, tokens, channels\] for x"),
    (lambda: gk.cat_gelu(X, X[:, :2]), ValueError, "one batch and number of tokens"),
    (lambda: gk.cat_gelu(X, X.half()), TypeError, "x is torch.float16"),
    (lambda: gk.cat_gelu(X, X, "fast"), ValueError, "'none' or 'tanh'"),
    (lambda: gk.modulated_layer_norm(X, X.half()), TypeError, "scale of torch.float16"),
    (lambda: gk.modulated_layer_norm(X, shift=META), ValueError, "shift is on meta"),
    (lambda: gk.modulated_layer_norm(X, eps=-1.0), ValueError, "eps"),
    (lambda: gk.prepare_qkv(X), ValueError, r"\[batch, tokens, heads, head_dim\] for q"),
    (lambda: gk.prepare_qkv(Q, None, Q), ValueError, "v without k"),
    (lambda: gk.prepare_qkv(Q, weights=[None, X[0, 0]]), ValueError, "but no k"),
    (lambda: gk.prepare_qkv(Q, weights=X[0, 0]), TypeError, "list or tuple"),
    (lambda: gk.prepare_qkv(Q, weights=[X[0, :, 0]]), ValueError, r"weight of q to be \[6\] or \[24\]"),
    (lambda: gk.prepare_qkv(Q, appended=[Q[:, :, :2]]), ValueError, r"appended q is \[1, 2, 2, 6\]"),
    (lambda: gk.prepare_qkv(Q, Q[:, :1], rotary=(X[:, 0],) * 2), ValueError, r"cos to be \[1, 6\]"),
    (lambda: gk.prepare_qkv(Q[..., :5], rotary=(X[:, 0, :5],) * 2), ValueError, "rotates pairs"),
    (lambda: gk.group_norm_silu(X, 2, None, torch.ones(4).half()), TypeError, "bias of torch.float16"),
    (lambda: gk.group_norm_silu(X, 2, META[0, :, 0]), ValueError, "x is on cpu and weight is on meta"),
    (lambda: gk.group_norm_silu(X, 2, eps=-1), ValueError, "eps"),
    (lambda: gk.group_norm_silu(X, 2, eps=None), TypeError, r"group_norm_silu\(\) takes a number for eps"),
    (lambda: gk.host_scalar_add(X, META[0, 0, 0]), ValueError, r"add\(\) reads scalar .* on meta"),
    (lambda: gk.host_scalar_add(X, torch.ones(1).to_sparse()), TypeError, "scalar is sparse"),
    (lambda: gk.host_scalar_add(X, 2**70), ValueError, "no tensor can hold"),
    (lambda: gk.guided_step(X, X, X, 1, COEFFICIENTS.to("meta")), ValueError, "reads coefficients"),
    (lambda: gk.fused_qkv_reshape(X, X, X, 2, head_major="no"), TypeError, "True or False for head_major"),
    (lambda: gk.fused_qkv_reshape(X, X[:1], X, 2), ValueError, r"q is \[2, 4, 6\] and k is \[1, 4, 6\]"),
    (lambda: gk.fused_qkv_reshape(X, X, X.half(), 2), TypeError, "v is torch.float16"),
    (lambda: gk.fused_qkv_reshape(X, META, X, 2), ValueError, "k is on meta"),
    (lambda: gk.fused_qkv_reshape(X[0], X[0], X[0], 2), ValueError, r"\[seq, batch, hidden\]"),
    (lambda: gk.fused_qkv_reshape(X, X, X, 4), ValueError, "the hidden size, 6, but it is 4"),
    (lambda: gk.guided_step(X, X, X[:1], 1, COEFFICIENTS), ValueError, r"cond is \[1, 4, 6\]"),
    (lambda: gk.guided_step(X, X, X, torch.ones(2), COEFFICIENTS), ValueError, "guidance_scale"),
    (lambda: gk.guided_step(X, X, X, 1, torch.ones(5, 7)), ValueError, r"7 elements .* \[5, 7\]"),
    (lambda: gk.guided_step(X, X, X, 1, NOISY), ValueError, "0.5 times a noise, but no noise"),
    (lambda: gk.guided_step(X, X, X, 1, NOISY, X.double()), TypeError, "noise is torch.float64"),
    # The dispatcher's entry is open to callers too.
    (
        lambda: torch.ops.globalmode_kernels.group_norm_silu(X, 2, X[0, 0, :1], None, 0.1),
        ValueError,
        "weight to be",
    ),
    (lambda: torch.ops.globalmode_kernels.fused_qkv_reshape(X, X[:1], X, 2, True), ValueError, "one shape"),
]


@pytest.mark.parametrize(("call", "error", "message"), MISUSES)
def test_misuse_is_refused_before_any_launch(emulator, call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert not emulator.launches
