"""Whole models on the device under `global_mode`: one process's values, split rows, and no waiting."""

import contextlib
import copy
import threading

import globalmode_kernels as gk
import numpy as np
import pytest
import torch
from torch import nn

import globalmode as gm
from globalmode import global_mode, sbp
from tests.devices import on_devices, on_gpus
from tests.gpu import ranks
from tests.kernels import models
from tests.simulated_device import watch


def blocks():
    return {
        "auto": global_mode(),
        "placed": global_mode(gm.placement("sim")),
        "split": global_mode(gm.placement("sim"), sbp.split(0)),
    }


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.MaxPool2d(2)
        )
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
        self.position = nn.Embedding(4, 8)
        self.head = nn.Linear(8, 5)

    def forward(self, images):
        tokens = self.stem(images).flatten(2).transpose(1, 2)
        tokens = tokens + self.position(torch.arange(4, device=tokens.device))
        return self.head(self.encoder(tokens).mean(1))


@on_devices(2)
@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("block", ["auto", "placed", "split"])
def test_a_forward_pass_never_waits(block, grad_mode):
    model, batches = Classifier().to("sim").eval(), torch.randn(3, 5, 3, 4, 4).pin_memory()
    with grad_mode():
        expected = [model(batch.to("sim")).cpu() for batch in batches]
        with blocks()[block], gm.trace() as log:
            for step, batch in enumerate(batches):
                with watch() as device:
                    logits = model(batch.to("sim", non_blocking=True))
                if step:  # The first step also tries ops out, to learn their results' strides.
                    # An explicit split cuts `arange` too, and gloo gathers that through host memory.
                    assert not device.syncs or block == "split"
                    assert set(device.syncs) <= {"download"} and len(device.syncs) <= 2
                    assert device.shapes("convolution") == [(3 - gm.rank(), 3, 4, 4)]
                np.testing.assert_allclose(logits.cpu().numpy(), expected[step].numpy(), atol=1e-5)
    assert not log.fallbacks


def train(model, batches, block):
    """Each step's loss and what the device did in it."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    steps = []
    torch.manual_seed(1)
    with block:
        for images, labels in batches:
            with watch() as forward:
                logits = model(images.to("sim", non_blocking=True))
            with watch() as backward, gm.trace() as log:
                loss = nn.functional.cross_entropy(logits, labels.to("sim", non_blocking=True))
                loss.backward()
            with watch() as update:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            steps.append((loss.item(), forward, backward, update, log))
    return steps


@on_devices(1, 2)
@pytest.mark.parametrize("block", ["auto", "placed", "split"])
def test_training_waits_only_to_hand_gradients_to_gloo(block):
    model = Classifier().to("sim")
    batches = [(torch.randn(5, 3, 4, 4).pin_memory(), torch.randint(5, (5,)).pin_memory()) for _ in range(3)]
    alone = copy.deepcopy(model)
    expected, steps = train(alone, batches, contextlib.nullcontext()), train(model, batches, blocks()[block])

    np.testing.assert_allclose([step[0] for step in steps], [step[0] for step in expected], rtol=1e-5)
    for got, wanted in zip(model.parameters(), alone.parameters()):
        assert type(got) is nn.Parameter and got.device.type == "sim"
        torch.testing.assert_close(got.cpu(), wanted.cpu(), atol=1e-5, rtol=1e-4)
    for _, forward, backward, update, log in steps[1:]:
        assert (not forward.syncs or block == "split") and not update.syncs and not log.fallbacks
        assert forward.shapes("convolution")[0][0] == len(
            torch.arange(5).tensor_split(gm.world_size())[gm.rank()]
        )
        # Gloo works in host memory, so a collective copies down and up. NCCL would not.
        assert set(backward.syncs) <= {"download", "upload"}
        assert len(backward.syncs) <= 2 * len(log.collectives) <= 8, (backward.syncs, str(log))
        assert all(collective.source.file == __file__ for collective in log.collectives)


@on_devices(2)
@pytest.mark.parametrize("loss_is", ["global", "plain", "in a block"])
def test_backward_runs_the_nodes_of_both_devices_on_one_thread(loss_is):
    """On two, the ranks would reach the collectives of the two branches in any order."""
    torch.autograd.set_multithreading_enabled(True)
    threads, total = set(), 0
    for type in ("sim", "cpu"):
        weight = torch.ones(3, device=type, requires_grad=True)
        y = gm.to_global(torch.ones(4, 3), gm.placement(type), sbp.split(0)) * weight
        y.register_hook(lambda grad: threads.add(threading.get_ident()))
        total = total + (gm.gather(y) if loss_is == "plain" else y).sum().cpu()
    with global_mode() if loss_is == "in a block" else contextlib.nullcontext():
        total.backward()
    assert threads == {threading.get_ident()} and weight.grad.tolist() == [4, 4, 4]


@on_devices(2)
@pytest.mark.parametrize("prompts", [1, 3])
@pytest.mark.parametrize("block", ["auto", "placed", "split"])
def test_stable_diffusion_on_the_device(block, prompts):
    pipe = models.tiny_pipeline().to("sim")
    expected, inside = models.images_of(pipe, prompts), []
    forward = pipe.unet.forward

    def watched(*args, **kwargs):
        with watch() as device:
            result = forward(*args, **kwargs)
        inside.append(device)
        return result

    pipe.unet.forward = watched
    with gk.fuse(pipe), blocks()[block], gm.trace() as log:
        images = models.images_of(pipe, prompts)
    np.testing.assert_allclose(images, expected, atol=1e-4, rtol=0)
    assert not log.fallbacks
    (rows,) = {shape[0] for shape in inside[-1].shapes("convolution")}
    assert rows < 2 * prompts
    # An explicit split also cuts the `arange` of the time embedding, which gloo then gathers.
    assert not inside[-1].syncs or block == "split"


@on_devices(2)
@pytest.mark.parametrize("check", ranks.CHECKS)
def test_what_the_gpu_tests_ask_of_two_ranks(check):
    check("sim")


@on_gpus(4)
def test_halos_and_moments_pass_between_gpus():
    net = torch.nn.Sequential(
        *(
            layer
            for _ in range(3)
            for layer in (torch.nn.Conv2d(2, 2, 3, padding=1), torch.nn.GroupNorm(1, 2))
        )
    )
    x = torch.randn(1, 2, 16, 5)
    expected = net(x)
    with gm.global_mode(within_samples=True), gm.trace() as log:
        actual = net.to("cuda")(x.to("cuda")).cpu()
    torch.testing.assert_close(gm.gather(actual), expected, atol=1e-4, rtol=1e-4)
    assert log.own_flops * 4 == log.flops and "halo" in {collective.name for collective in log.collectives}
