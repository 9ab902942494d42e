"""Layers whose kernels need more than a rule."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import globalmode as gm
from globalmode import sbp
from tests.harness import on_ranks
from tests.ops.compare import compare, spread

aten = torch.ops.aten
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@on_ranks(3)
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_keep_the_batch_split(kind, batch_first):
    layout = sbp.split(0 if batch_first else 1)
    for samples, options in [(2, {"bias": False}), (5, {"num_layers": 2, "bidirectional": True})]:
        layer = kind(4, 6, batch_first=batch_first, **options)
        names, parameters = zip(*((name, value.detach()) for name, value in layer.named_parameters()))
        x = torch.randn((samples, 7, 4) if batch_first else (7, samples, 4))

        def forward(x, *parameters, layer=layer, names=names):
            return torch.func.functional_call(copy.deepcopy(layer), dict(zip(names, parameters)), x)

        (output, *_), log = compare(forward, [x, *parameters], [layout, *[None] * len(names)], **CLOSE)
        assert (output.sbp, log.fallbacks, log.split_fraction) == ((layout,), [], 1.0)
        for context in (torch.no_grad, torch.inference_mode):
            with context(), gm.global_mode(), gm.trace() as log:
                output = layer(x)[0]
            assert (output.sbp, log.collectives) == ((layout,), [])
            torch.testing.assert_close(gm.gather(output), layer(x)[0].detach(), **CLOSE)


@on_ranks(2)
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_recurrent_cells_keep_the_batch_split(kind):
    cell = kind(4, 6)
    (hidden, *_), log = compare(lambda x: cell(x, cell(x)), [torch.randn(3, 4)], [sbp.split(0)], **CLOSE)
    assert (hidden.sbp, log.collectives) == ((sbp.split(0),), [])


@on_ranks(2)
def test_packed_sequences():
    layer = nn.LSTM(4, 6, batch_first=True)

    def forward(x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [3, 5, 2], batch_first=True, enforce_sorted=False)
        output, state = layer(packed)
        return nn.utils.rnn.pad_packed_sequence(output)[0], state

    compare(forward, [torch.randn(3, 5, 4)], [sbp.split(0)], **CLOSE)


@contextmanager
def cudnn_stand_in():
    """CPU kernels for cuDNN's one-layer LSTM. Their workspace fits only the call that made it."""

    def lstm(x, weights, hx, cx, batch_first):
        for step in (steps := list(x.unbind(int(batch_first)))):
            gates = F.linear(step, weights[0], weights[2]) + F.linear(hx, weights[1], weights[3])
            i, f, g, o = gates.chunk(4, -1)
            cx = f.sigmoid() * cx + i.sigmoid() * g.tanh()
            hx = o.sigmoid() * cx.tanh()
            steps = [*steps[1:], hx[0]]
        return torch.stack(steps).transpose(0, int(batch_first)), hx, cx

    def forward(x, weights, stride, flat, hx, cx, *settings):
        reserve = x.contiguous().view(-1).view(torch.uint8).clone() if settings[6] else x.new_empty(0).byte()
        return *lstm(x, weights, hx, cx, settings[4]), reserve, flat

    def backward(x, weights, stride, flat, hx, cx, output, *rest):
        assert torch.equal(rest[-2], x.contiguous().view(-1).view(torch.uint8))
        # Autograd is off inside a kernel, but only for this thread.
        with ThreadPoolExecutor() as pool:
            return pool.submit(gradients, [x, hx, cx, *weights], rest[:3], rest[7]).result()

    def gradients(inputs, grads, batch_first):
        x, hx, cx, *weights = inputs = [value.detach().requires_grad_() for value in inputs]
        found = torch.autograd.grad(lstm(x, weights, hx, cx, batch_first), inputs, grads)
        return *found[:3], list(found[3:])

    library = torch.library.Library("aten", "IMPL")
    library.impl("_cudnn_rnn", forward, "CPU")
    library.impl("_cudnn_rnn_backward", backward, "CPU")
    try:
        yield
    finally:
        library._destroy()


@on_ranks(3)
@pytest.mark.parametrize("batch_first", [False, True])
def test_cudnn_recurrence_on_a_stand_in_kernel(batch_first):
    weights = [parameter.detach() for parameter in nn.LSTM(4, 6).parameters()]
    flat, layout = torch.cat([weight.flatten() for weight in weights]), sbp.split(0 if batch_first else 1)
    x, state = torch.randn((2, 5, 4) if batch_first else (5, 2, 4)), torch.randn(1, 2, 6)

    def forward(x, hx, cx, *weights, training=True):
        settings = 2, 6, 0, 1, batch_first, 0.0, training, False, [], None
        return aten._cudnn_rnn(x, weights, 4, flat, hx, cx, *settings)[:3]

    with cudnn_stand_in():
        (output, *_), log = compare(forward, [x, state, -state, *weights], [layout, *[None] * 6], **CLOSE)
        frozen = forward(spread(x, layout), state, -state, *weights, training=False)[0]
    assert (output.sbp, frozen.sbp, log.fallbacks) == ((layout,), (layout,), [])
    torch.testing.assert_close(gm.gather(frozen), gm.gather(output).detach())


@on_ranks(2)
def test_cudnn_grid_sampling_is_served_by_the_native_kernel():
    def sample(x, grid):
        if isinstance(x, gm.GlobalTensor):
            return aten.cudnn_grid_sampler(x, grid)
        return F.grid_sample(x, grid, align_corners=True)

    _, log = compare(sample, [torch.randn(3, 2, 4, 4), torch.randn(3, 5, 5, 2)], [sbp.split(0)] * 2)
    assert not log.collectives


@on_ranks(3)
@pytest.mark.parametrize("ends", [[2, 2, 7], [0, 0, 2]], ids=str)
def test_grouped_products_of_split_tokens(ends):
    def experts(x, weights):
        return torch._grouped_mm(x, weights, torch.tensor(ends, dtype=torch.int32))

    _, log = compare(experts, [torch.randn(ends[-1], 8), torch.randn(3, 8, 4)], [sbp.split(0), None])
    assert (log.fallbacks, log.split_fraction) == ([], 1.0)
