import copy
import pickle
import subprocess
import sys

import globalmode_kernels as gk
import numpy as np
import pytest
import torch
from diffusers.models.activations import GEGLU
from diffusers.models.resnet import ResnetBlock2D
from torch import nn

from tests.kernels.models import images_of, tiny_pipeline, tiny_unet


def block_and_inputs(cls=ResnetBlock2D, **options):
    torch.manual_seed(0)
    block = cls(in_channels=8, out_channels=16, temb_channels=4, groups=2, **options)
    return block, (torch.randn(2, 8, 4, 4), torch.randn(2, 4))


def test_a_fused_pipeline_gives_the_same_images_and_can_be_unfused(emulator):
    pipe = tiny_pipeline()
    expected, state = images_of(pipe, 1), pipe.unet.state_dict(keep_vars=True)
    report = gk.fuse(pipe)
    np.testing.assert_allclose(images_of(pipe, 1), expected, atol=1e-4, rtol=0)

    # Two steps of a UNet with 8 ResNet blocks and 4 transformers, and a decoder with 6 blocks.
    assert emulator.calls() == {
        "group_norm_silu": 2 * 17 + 13,
        "biased_residual": 2 * 12 + 6,
        "geglu": 2 * 4,
        "guided_step": 2,
    }
    assert str(report).startswith("fused 39 group_norm_silu, 22 biased_residual, 4 geglu and 1 guided_step")
    assert report.fused["unet.mid_block.resnets.0.norm2"] == "group_norm_silu"
    assert report.skipped["unet.mid_block.attentions.0.norm"] == "no SiLU follows it directly"
    after = pipe.unet.state_dict(keep_vars=True)
    assert list(after) == list(state) and all(after[name] is state[name] for name in state)

    report.undo()
    assert np.array_equal(images_of(pipe, 1), expected) and not emulator.calls()


def test_gradients_are_those_of_the_unfused_model():
    unet, inputs = tiny_unet(), (torch.randn(2, 4, 8, 8), 5, torch.randn(2, 5, 16))
    expected = torch.autograd.grad(unet(*inputs).sample.square().mean(), list(unet.parameters()))
    with gk.fuse(unet):
        unet.enable_gradient_checkpointing()
        got = torch.autograd.grad(unet(*inputs).sample.square().mean(), list(unet.parameters()))
    torch.testing.assert_close(got, expected, atol=1e-6, rtol=1e-4)
    assert type(unet.mid_block.resnets[0]) is ResnetBlock2D


class Doubling(ResnetBlock2D):
    def forward(self, x, temb):
        return 2 * super().forward(x, temb)


@pytest.mark.parametrize(
    ("options", "fused", "reason"),
    [
        ({"up": True}, 2, None),
        ({"down": True, "skip_time_act": True, "output_scale_factor": 2.0}, 2, None),
        ({"time_embedding_norm": "scale_shift"}, 1, "skipped norm2: no SiLU follows it directly"),
        ({"non_linearity": "mish"}, 0, "skipped norm1 and 1 more: the activation is Mish"),
        ({"cls": Doubling}, 2, None),
    ],
)
def test_only_what_the_kernel_computes_is_fused(emulator, options, fused, reason):
    block, inputs = block_and_inputs(**options)
    expected = block(*inputs)
    report = gk.fuse(block)
    torch.testing.assert_close(block(*inputs), expected)
    assert (
        emulator.calls()["group_norm_silu"] == list(report.fused.values()).count("group_norm_silu") == fused
    )
    assert reason in str(report) if reason else not report.skipped


def test_a_hook_added_later_still_sees_its_norm(emulator):
    block, inputs = block_and_inputs()
    stock = copy.deepcopy(block)
    gk.fuse(block)
    for module in (block, stock):
        module.norm1.register_forward_hook(lambda module, args, output: output + 1)
    torch.testing.assert_close(block(*inputs), stock(*inputs))
    assert emulator.calls()["group_norm_silu"] == 1


def test_a_pickle_of_the_first_release_loads_fused(emulator):
    block, inputs = block_and_inputs()
    gated, x = GEGLU(4, 8), torch.randn(2, 3, 4)
    expected = block(*inputs), gated(x)
    # That release fused a block by giving it a class of the same name from a module of its own.
    saved = pickle.dumps([block, gated], protocol=2)
    for name in b"resnet\nResnetBlock2D", b"activations\nGEGLU":
        old = b"globalmode_kernels.fusion.blocks\n" + name.split()[1]
        saved = saved.replace(b"diffusers.models." + name, old)
    block, gated = pickle.loads(saved)
    assert type(block) is ResnetBlock2D and type(gated) is GEGLU
    torch.testing.assert_close((block(*inputs), gated(x)), expected)
    assert emulator.calls() == {"group_norm_silu": 2, "biased_residual": 1, "geglu": 1}


def test_copies_are_fused_and_independent(emulator):
    block, inputs = block_and_inputs()
    first, second = gk.fuse(block), gk.fuse(block)
    assert first.fused == second.fused
    copies = copy.deepcopy(block), pickle.loads(pickle.dumps(block))
    gk.unfuse(block)
    expected = block(*inputs)
    nn.init.zeros_(block.norm1.weight)
    assert not emulator.calls()
    for other in copies:
        torch.testing.assert_close(other(*inputs), expected)
    assert emulator.calls()["group_norm_silu"] == 4


def test_fused_blocks_run_under_autocast_channels_last_and_compile(emulator):
    block, (x, temb) = block_and_inputs()
    expected = block(x, temb)
    gk.fuse(block)
    with torch.autocast("cpu"):
        torch.testing.assert_close(block(x, temb).float(), expected, atol=0.03, rtol=0)
    torch.testing.assert_close(block(x.contiguous(memory_format=torch.channels_last), temb), expected)
    assert emulator.calls()["group_norm_silu"] == 4
    torch.testing.assert_close(torch.compile(block, backend="aot_eager", fullgraph=True)(x, temb), expected)
    assert not emulator.calls()  # The compiler gets the code as it was written.


def test_other_targets():
    assert str(gk.fuse(nn.Linear(2, 2))) == "fused nothing"
    with pytest.raises(TypeError, match=r"pipeline or a torch\.nn\.Module, not str"):
        gk.fuse("unet")


def test_fuse_all_reaches_old_and_new_models(emulator, capsys):
    old, inputs = block_and_inputs()
    expected = old(*inputs)
    gk.fuse_all()
    try:
        gk.fuse_all()
        torch.testing.assert_close(old(*inputs), expected)
        GEGLU(4, 8)(torch.randn(3, 4))
        assert emulator.calls() == {"group_norm_silu": 2, "biased_residual": 1, "geglu": 1}
    finally:
        gk.unfuse_all()
    assert torch.equal(old(*inputs), expected) and not emulator.calls()
    assert capsys.readouterr().err.count("fused group_norm_silu and geglu") == 1


def test_run_fuses_a_script_that_imports_diffusers_later(tmp_path):
    (tmp_path / "script.py").write_text("""
import sys, torch, globalmode
assert "diffusers" not in sys.modules
from diffusers.models.attention import FeedForward
with torch.profiler.profile() as profile:
    FeedForward(4)(torch.ones(1, 4))
print("geglu ran:", any(event.name == "globalmode_kernels::geglu" for event in profile.events()))

import globalmode_kernels as gk
class Own(torch.nn.Module):
    def forward(self, x):
        a, b = x.chunk(2, -1)
        return a * torch.nn.functional.gelu(b)
print(gk.fuse(Own()))
""")
    command = [sys.executable, "-m", "globalmode", "run", "-n", "1", "--fuse", "script.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert "geglu ran: True\nfused 1 geglu" in result.stdout, result.stderr
    assert "fused group_norm_silu and geglu" in result.stderr
