"""torch.func, forward mode, tracers, TorchScript and foreign subclasses, on the split output of a layer."""

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

import globalmode as gm
from globalmode import global_mode
from tests.core.support import same, spread
from tests.core.test_training import compare
from tests.harness import on_ranks


def in_place(v):
    v = v.clone()
    v[0] += 1
    return v.mul_(2).t().reshape(-1)


def tangent(function, primal, direction):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(primal, direction))).tangent


def per_sample(net, h):
    def loss(weights, row):
        return func.functional_call(net, weights, row).square().sum()

    return func.vmap(func.grad(loss), (None, 0))({k: v.detach() for k, v in net.named_parameters()}, h)


# `h` is split and `p` is plain.
TRANSFORMS = {
    "jvp": lambda net, h, p: [func.jvp(net, (a,), (b,)) for a, b in [(h, p), (p, h), (h, h)]],
    "jvp of views": lambda net, h, p: func.jvp(in_place, (h[1:],), (p[1:],)),
    "dual": lambda net, h, p: [
        tangent(f, a, b) for f in (net, in_place) for a, b in [(h, p), (p, h), (h[1:], p[1:])]
    ],
    "jacobians": lambda net, h, p: [func.jacrev(net)(h), func.jacfwd(net)(h)],
    "hessian": lambda net, h, p: func.hessian(lambda v: net(v).square().sum())(h),
    "per sample": lambda net, h, p: per_sample(net, h),
    "closure": lambda net, h, p: func.grad(lambda v: (v * h * h[0, 0].item() * h.tolist()[1][0]).sum())(p),
    "random": lambda net, h, p: func.vmap(lambda v: v + torch.randn_like(v), randomness="different")(h),
    "linearize": lambda net, h, p: func.linearize(net, h)[1](p),
    "make_fx": lambda net, h, p: [make_fx(lambda v: net(v) + net(h))(a)(p * 2) for a in (h, p)],
    "script": lambda net, h, p: [script(h) for script in [torch.jit.script(net)] * 3],
    "trace": lambda net, h, p: [torch.jit.trace(net, a)(h * 2) for a in (h, p)],
}


@on_ranks(2)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_the_one_process_answer(name):
    def program():
        net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.LayerNorm(8), nn.Linear(8, 2))
        return TRANSFORMS[name](net, nn.Linear(4, 4)(torch.randn(3, 4)).detach(), torch.randn(3, 4))

    compare(program)


@on_ranks(2)
def test_make_fx_refuses_to_write_to_a_global_tensor_that_it_does_not_trace():
    x = spread(torch.zeros(4))
    with pytest.raises(gm.GlobalModeError, match="make_fx cannot record add_"):
        make_fx(lambda v: x.add_(v))(torch.ones(4))


@on_ranks(2)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_torchscript_counts_as_split_only_on_global_inputs(context):
    script = torch.jit.script(nn.Linear(8, 8))
    with global_mode(), context():
        for rows, convert, share in [
            (6, torch.clone, 0),
            (6, torch.clone, 0),
            (4, torch.clone, 0),
            (4, spread, 1),
        ]:
            x = convert(torch.randn(rows, 8))
            with gm.trace() as log:
                script(x)
            assert (log.flops, log.split_fraction) == (2 * rows * 64, share)


class Quantized(torch.Tensor):
    """As torchao's weights: no memory of its own, few ops, and a `linear` that looks at the whole batch."""

    def __new__(cls, weight):
        self = cls._make_wrapper_subclass(cls, weight.shape, dtype=weight.dtype)
        self.steps = (weight * 64).round().to(torch.int8)
        return self

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            return args[0] / args[0].abs().max() @ args[1].steps.t().float()
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is not torch.ops.aten.add_.Tensor:
            raise NotImplementedError(op)
        return op(*tree_map_only(cls, lambda x: x.steps.float(), args))


class Tagged(torch.Tensor):
    pass


@on_ranks(2)
def test_a_subclass_gets_whole_operands_and_its_work_is_not_called_split():
    def program():
        x, weight, layer = torch.randn(4, 8), Quantized(torch.randn(4, 8) / 4), nn.Linear(8, 8)
        y = F.linear(layer(x), weight)
        y.sum().backward()
        return F.linear(x, weight), y, layer.weight.grad, layer(x).detach().add_(weight)

    log = compare(program, atol=1e-3)
    assert "linear of a Quantized" in [fallback.op for fallback in log.fallbacks]
    assert log.flops - log.split_flops >= 2 * (2 * 4 * 8 * 4)


@on_ranks(2)
def test_results_keep_the_class_of_a_simple_subclass():
    x, layer = torch.randn(4, 8), nn.Linear(8, 8)
    with global_mode():
        results = [layer(x.as_subclass(Tagged)), layer(x) + x.as_subclass(Tagged)]
    assert [type(result) for result in results] == [Tagged] * 2
    same([r.as_subclass(torch.Tensor) for r in results], [layer(x), layer(x) + x])


@on_ranks(2, 3)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences_train_as_in_one_process(kind):
    def program():
        embed, layer = nn.Embedding(9, 4), kind(4, 5, 2, batch_first=True, bidirectional=True)
        lengths = torch.randint(1, 6, (7,))
        packed = nn.utils.rnn.pack_padded_sequence(embed(torch.randint(9, (7, 5))), lengths, True, False)
        output, lengths = nn.utils.rnn.pad_packed_sequence(layer(packed)[0], batch_first=True)
        output.square().sum().backward()
        return output, lengths, embed.weight.grad, layer.weight_hh_l0.grad

    assert compare(program).fallbacks
