"""Models that are larger than the simulated device."""

import gc
import io

import pytest
import torch
from torch import nn

import globalmode as gm
from tests.core.support import same
from tests.devices import on_devices
from tests.simulated_device import capped

LAYERS, WIDTH = 96, 48
BYTES = LAYERS * WIDTH * WIDTH * 4


def stack():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    for layer in model:
        nn.init.orthogonal_(layer.weight)
    return model


def steps(model, optimizer, count):
    for _ in range(count):
        optimizer.zero_grad()
        (loss := model(torch.randn(4, WIDTH).to("sim"))[:, 0].square().mean()).backward()
        optimizer.step()
    return loss.item()


@on_devices(4)
def test_training_saving_and_resuming_hold_a_slice_of_everything():
    def run(shard):
        model = shard(stack()).to("sim")
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
        with gm.global_mode(), gm.trace() as log:
            losses = [steps(model, optimizer, 4)]
            torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
            weights, state = torch.load(io.BytesIO(file.getvalue()))
            optimizer = torch.optim.SGD(model.parameters(), 1.0)
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
            return [*losses, steps(model, optimizer, 1)], log

    model = stack().to("sim")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    expected = [steps(model, optimizer, count) for count in (4, 1)]
    with capped(BYTES):  # a third of what weights, gradients and momenta take
        actual, log = run(gm.shard_weights)
    same(actual, expected, atol=1e-5, rtol=1e-3)
    assert log.replays and log.split_fraction == 1


@on_devices(2)
@pytest.mark.parametrize("how", ["backward", "grad"])
def test_a_weight_that_is_used_twice_has_no_whole_gradient_for_long(how):
    def gradients(model):
        loss = sum(model(torch.randn(2, WIDTH).to("sim"))[:, 0].sum() for _ in range(2))
        if how == "grad":
            return torch.autograd.grad(loss, list(model.parameters()))
        loss.backward()
        return [weight.grad for weight in model.parameters()]

    expected = gradients(stack()[:30].to("sim"))[-1].cpu()
    with capped(BYTES * 30 // LAYERS * 1.3), gm.global_mode():  # Slices of weights and gradients take 1.
        same(gradients(gm.shard_weights(stack()[:30]).to("sim"))[-1].cpu(), expected, atol=1e-5, rtol=1e-4)


@on_devices(2)
def test_running_out_of_memory_names_the_flag_where_it_would_help():
    def notes(work):
        with pytest.raises(torch.OutOfMemoryError) as caught, gm.global_mode():
            work()
        return " ".join(getattr(caught.value, "__notes__", ()))

    gc.collect()  # Other tests' models would count.
    with capped(BYTES // 2):
        assert "--shard-weights" in notes(lambda: stack().to("sim"))
    with capped(BYTES * 3 // 2):
        model = stack().to("sim")
        # Not in backward: on a device that is written in Python, an error there can abort torch.
        assert "1/2 of them" in notes(lambda: model(torch.randn(400, WIDTH, device="sim")))
    with capped(BYTES * 200):
        assert not notes(lambda: torch.empty(BYTES * 51, device="sim"))
