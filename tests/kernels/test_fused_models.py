"""Whole diffusion models: fused, they give the stock result, whatever is added and wherever they run."""

import contextlib
import copy
import gc
import pickle
from collections import Counter
from unittest import mock

import globalmode_kernels as gk
import pytest
import torch
from diffusers import ControlNetModel
from diffusers.models.attention_processor import IPAdapterAttnProcessor2_0
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor, FluxIPAdapterAttnProcessor
from globalmode_kernels.runtime.kernel import Kernel
from torch import nn

import globalmode as gm
from globalmode import global_mode, sbp
from tests.core.support import own_rows
from tests.harness import on_ranks
from tests.kernels import models
from tests.kernels.emulator import Emulator
from tests.kernels.models import KERNELS_OF, built, output
from tests.programs.support import WARM

DTYPES = [torch.float32, torch.bfloat16]
every_model = pytest.mark.parametrize("name", KERNELS_OF)
three_models = pytest.mark.parametrize("name", ["unet", "flux", "wan"])


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def distance(got, expected):
    assert got.shape == expected.shape
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()


def checker(model, args):
    """Accepts the stock result to float32's precision, or one as near to that as the stock model's own."""
    exact = output(copy.deepcopy(model).float(), [arg.float() for arg in args])
    stock = output(model, args)
    allowed = max(1.25 * distance(stock, exact), 3e-6)

    def check(got):
        assert got.dtype == stock.dtype and distance(got, exact) <= allowed < 0.05

    return check


@every_model
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_stock_result_comes_from_the_kernels_that_were_reported(emulator, name, dtype):
    model, args = built(getattr(models, name), dtype=dtype)
    check = checker(model, args)
    assert Counter(gk.fuse(model).fused.values()) == KERNELS_OF[name]
    first = output(model, args)
    check(first)
    assert emulator.calls() == KERNELS_OF[name]
    assert torch.equal(output(model, args), first)  # now from launch plans


@contextlib.contextmanager
def emulating(program):
    """In a rank: the emulator, and the shape of the first tensor of each of its launches."""
    emulator, shapes = Emulator(program), []
    launch = emulator.launch

    def noting(entry, blocks, block, args):
        shapes.append((entry.source.name, args[0].shape))
        launch(entry, blocks, block, args)

    emulator.launch = noting
    with (
        contextlib.closing(emulator),
        emulator.serving("cpu"),
        mock.patch.object(Kernel, "is_trusted", return_value=True),  # Other tests make that check.
    ):
        yield emulator, shapes


@on_ranks(2)
@every_model
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@torch.no_grad()
def test_each_rank_runs_the_kernels_on_its_own_samples(emulator_program, name, dtype):
    model, args = built(getattr(models, name), 3, dtype)
    check, ranks = checker(model, args), gm.placement("cpu")
    split = [gm.to_global(x, ranks, sbp.split(0)) if len(x) == 3 else x for x in args]
    with emulating(emulator_program) as (emulator, shapes), gk.fuse(model), gm.trace() as log:
        got = output(model, split)
        assert emulator.calls() == KERNELS_OF[name]
    assert got.sbp == (sbp.split(0),) and not log.fallbacks
    assert {shape[0] for _, shape in shapes} == {2 - gm.rank()}
    check(gm.gather(got))


@on_ranks(2)
@every_model
@torch.no_grad()
def test_a_block_splits_a_fused_model_unasked(name):
    model, args = built(getattr(models, name), 4)
    check, shares = checker(model, args), []
    for context in (contextlib.nullcontext, lambda: gk.fuse(model)):
        with context(), global_mode(), gm.trace() as log:
            check(gm.gather(output(model, args)))
        shares.append(log.split_fraction)
        assert not log.fallbacks
    assert shares[1] >= shares[0] - 0.01 > 0.8


@on_ranks(2)
@every_model
@pytest.mark.parametrize("batch", [1, 3])
@torch.no_grad()
def test_a_fused_model_is_replayed_with_its_kernels_until_it_is_unfused(emulator_program, name, batch):
    gc.collect()  # A fused model that is collected later would put back the code that a guard has seen.
    model, args = built(getattr(models, name), batch)
    check = checker(model, args)
    with global_mode():
        with gk.fuse(model):
            for _ in range(WARM):
                output(model, args)
            with emulating(emulator_program) as (emulator, shapes), gm.trace() as log:
                check(gm.gather(output(model, args)))
                assert emulator.calls() == KERNELS_OF[name]
        assert log.replays == [type(model).__name__]
        assert min(shape[0] for _, shape in shapes) == own_rows(batch) or batch == 1
        with emulating(emulator_program) as (emulator, _):
            check(gm.gather(output(model, args)))
            assert not emulator.calls()


@on_ranks(2)
@pytest.mark.parametrize(("name", "tokens"), [("sd35", 16), ("flux", 10), ("wan", 12)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@torch.no_grad()
def test_the_tokens_of_one_sample_stay_split(emulator_program, name, tokens, dtype):
    model, (sample, *others) = built(getattr(models, name), 1, dtype)
    check, ranks = checker(model, (sample, *others)), gm.placement("cpu")
    blocks = model.blocks if name == "wan" else model.transformer_blocks

    def split_tokens(block, args, keywords):
        x = gm.to_global(args[0] if args else keywords["hidden_states"], ranks, sbp.split(1))
        return ((x, *args[1:]), keywords) if args else (args, keywords | {"hidden_states": x})

    blocks[0].register_forward_pre_hook(split_tokens, with_kwargs=True)
    with gm.trace() as stock:
        output(model, (sample, *others))
    with emulating(emulator_program) as (_, shapes), gk.fuse(model), gm.trace() as log:
        got = output(model, (sample, *others))
    check(gm.gather(got))
    assert not log.fallbacks and log.split_fraction >= stock.split_fraction - 0.01
    assert {kernel for kernel, _ in shapes} == KERNELS_OF[name].keys()
    assert max(shape[1] for _, shape in shapes) < tokens and len(log.collectives) <= len(stock.collectives)


@three_models
def test_gradients_and_dropout_are_those_of_the_stock_model(name):
    model, args = built(getattr(models, name))
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.25

    def gradients():
        torch.manual_seed(1)
        with torch.enable_grad():
            loss = output(model.train(), args).square().mean()
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])

    expected, in_eval = gradients(), output(model.eval(), args)
    gk.fuse(model)
    assert distance(gradients(), expected) < 1e-5
    assert distance(output(model.eval(), args), in_eval) < 3e-6


@three_models
def test_autocast(emulator, name):
    model, args = built(getattr(models, name))
    exact = output(model, args)
    with torch.autocast("cpu"):
        stock = output(model, args)
        with gk.fuse(model):
            got = output(model, args)
    assert got.dtype == stock.dtype and distance(got, exact) < 1.25 * distance(stock, exact)
    assert emulator.calls()


def resnet(batch):
    block = ResnetBlock2D(in_channels=4, out_channels=8, temb_channels=3, groups=2)
    return block, (torch.randn(batch, 4, 3, 3), torch.randn(batch, 3))


@pytest.mark.parametrize("make", [resnet, models.flux])
def test_compilers_and_transforms(make):
    model, (x, *others) = built(make)

    def run(x):
        return output(model, (x, *others))

    def results():
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            halved = {key: weight / 2 for key, weight in model.named_parameters()}
            return [
                torch.func.grad(lambda x: run(x).square().sum())(x),
                torch.func.jvp(run, (x,), (x.flip(0),))[1],
                torch.func.vmap(run)(torch.stack([x, -x])),
                output(lambda *args: torch.func.functional_call(model, halved, args), (x, *others)),
            ]

    expected = [*results(), run(x)]
    gk.fuse(model)
    got = [*results(), torch.compile(run, backend="eager", fullgraph=True)(x)]
    assert max(map(distance, got, expected)) < 1e-5


def test_copies_and_loaded_weights(emulator):
    model, args = built(models.flux)
    other = {key: value * 1.1 for key, value in model.state_dict().items()}
    stock = copy.deepcopy(model)
    with gk.fuse(model):
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for fused, assign in zip(copies, (False, True)):
        output(fused, args)
        for each in (stock, fused):
            each.load_state_dict(other, assign=assign)
        emulator.calls()
        assert distance(output(fused, args), output(stock, args)) < 3e-6
        assert emulator.calls() == KERNELS_OF["flux"]


class LoRA(nn.Module):
    """Wraps a layer as peft does."""

    def __init__(self, layer):
        super().__init__()
        self.base_layer, self.update = layer, copy.deepcopy(layer)
        self.update.reset_parameters()

    def forward(self, x):
        return self.base_layer(x) + self.update(x) / 4


def layers_of(model, *classes):
    return [module for module in model.modules() if isinstance(module, classes)]


LEAVES = (nn.Linear, nn.Conv2d, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm, nn.SiLU, nn.GELU, nn.Dropout)


def add_lora(model):
    for parent in list(model.modules()):
        for key, child in parent.named_children():
            if isinstance(child, nn.Linear | nn.Conv2d):
                setattr(parent, key, LoRA(child))


def add_hooks(model):
    for layer in layers_of(model, *LEAVES):
        layer.register_forward_hook(lambda layer, args, y: y * 1.05)


def add_pre_hooks(model):
    for layer in layers_of(model, *LEAVES):
        layer.register_forward_pre_hook(lambda layer, args: args[0] + 0.05 * args[0].sin())


def replace_forwards(model):
    for layer in layers_of(model, *LEAVES):
        layer.forward = lambda x, forward=layer.forward: forward(x) * 1.05


def parametrize_weights(model):
    for layer in layers_of(model, nn.Linear, nn.Conv2d, nn.GroupNorm, nn.RMSNorm):
        nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())


def change_settings(model):
    for at, norm in enumerate(layers_of(model, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)):
        norm.eps = 0.1 * (1 + at % 3)
    for conv in layers_of(model, nn.Conv2d):
        conv.padding_mode = "circular"
        conv.bias.data.add_(0.1)


def store_in_bfloat16(model):
    model.enable_layerwise_casting(torch.bfloat16, torch.float32)


CHANGES = [add_lora, add_hooks, add_pre_hooks, replace_forwards, parametrize_weights, change_settings]


@three_models
@pytest.mark.parametrize("change", [*CHANGES, store_in_bfloat16])
def test_a_change_has_its_effect_before_and_after_fusing(name, change):
    stock, args = built(getattr(models, name))
    early, late = copy.deepcopy(stock), copy.deepcopy(stock)
    gk.fuse(late)
    unchanged = output(late, args)
    for model in (stock, early, late):
        torch.manual_seed(1)
        change(model)
    gk.fuse(early)
    expected = output(stock, args)
    assert distance(unchanged, expected) > 1e-4
    assert max(distance(output(model, args), expected) for model in (early, late)) < 3e-6


def test_a_controlnet_keeps_its_effect(emulator):
    unet, args = built(models.unet)
    control = ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4,)).eval()
    for conv in (*control.controlnet_down_blocks, control.controlnet_mid_block):
        conv.reset_parameters()
    picture = torch.randn(2, 3, 8, 8)

    def controlled():
        down, mid = control(*args, picture, return_dict=False)
        return output(unet, args, down_block_additional_residuals=down, mid_block_additional_residual=mid)

    expected = controlled()
    assert distance(output(unet, args), expected) > 0.01
    with gk.fuse(unet), gk.fuse(control):
        assert distance(controlled(), expected) < 3e-6
    assert emulator.calls()["group_norm_silu"] == 17 + 8


class Sharper(FluxAttnProcessor):
    def __call__(self, attn, hidden_states, *others):
        return super().__call__(attn, hidden_states * 3, *others)


def with_ip_adapter(name, model, args):
    if name == "unet":
        for attention in (block.attn2 for block in model.modules() if hasattr(block, "attn2")):
            attention.set_processor(IPAdapterAttnProcessor2_0(attention.query_dim, 16))
        return (*args[:2], (args[2], [torch.randn(2, 1, 4, 16)])), {}
    model.transformer_blocks[0].attn.set_processor(FluxIPAdapterAttnProcessor(32, 12))
    return args, {"joint_attention_kwargs": {"ip_hidden_states": [torch.randn(2, 4, 12)]}}


def with_own_processor(name, model, args):
    model.set_attn_processor(Sharper())
    return args, {}


@pytest.mark.parametrize(
    ("name", "adapt"), [("unet", with_ip_adapter), ("flux", with_ip_adapter), ("flux", with_own_processor)]
)
def test_attention_processors_keep_their_effect(emulator, name, adapt):
    results = []
    for when in ("never", "before", "after"):
        model, args = built(getattr(models, name))
        if when == "before":
            gk.fuse(model)
        plain = output(model, args)
        args, keywords = adapt(name, model, args)
        if when == "after":
            gk.fuse(model)
        emulator.calls()
        results.append(output(model, args, **keywords))
        assert distance(results[-1], plain) > 1e-3 and distance(results[-1], results[0]) < 3e-6
        assert bool(emulator.calls()) == (when != "never")
