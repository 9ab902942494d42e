"""`adapt` and `forward`: what the mode cannot see by itself."""

import inspect
import io
import os
import random
import time
import types
import warnings
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from globalmode_rewriter import rewrite_source

import globalmode as gm
from globalmode import sbp
from globalmode.comm import objects
from globalmode.script import adapt, forward
from tests.harness import on_ranks

SCRIPTS = Path(__file__).parent / "scripts"


def load(source, name="layers", **attributes):
    module = types.ModuleType(name)
    vars(module).update(attributes)
    exec(compile(source, attributes.get("__file__", name), "exec"), vars(module))
    return module


def split(tensor):
    return gm.to_global(tensor, gm.placement("cpu"), sbp.split(0))


def is_same_on_all_ranks(value):
    return all(other == value for other in objects.all_gather_object(value))


@on_ranks(1, 2)
def test_from_numpy_follows_the_block_and_shares_memory():
    array = np.arange(6.0).reshape(3, 2)
    assert type(adapt(torch.from_numpy)(array)) is torch.Tensor
    with gm.global_mode(gm.placement("cpu"), sbp.split(0)):
        tensor = adapt(torch.from_numpy)(array)
        array += 1
        assert tensor.sbp == (sbp.split(0),) and tensor.sum().item() == 21


@on_ranks(2)
def test_legacy_constructors():
    with gm.global_mode(gm.placement("cpu"), sbp.split(0)):
        listed, sized = adapt(torch.LongTensor)([1, 2, 3]), adapt(torch.Tensor)(4, 50)
        assert (listed.sbp, listed.dtype, listed.tolist()) == ((sbp.split(0),), torch.int64, [1, 2, 3])
        assert sized.shape == (4, 50) and sized.to_local().shape == (2, 50) and not sized.any()
        assert adapt(torch.FloatTensor)([listed.sum(), 1]).tolist() == [6, 1]
        assert adapt(torch.LongTensor)(listed).tolist() == [1, 2, 3]
        assert adapt(torch.Tensor)().shape == (0,)


@on_ranks(2)
@pytest.mark.parametrize(
    "draw",
    [
        lambda: adapt(np.random.default_rng)().random(),
        lambda: adapt(np.random.default_rng)(seed=None).random(),
        lambda: adapt(np.random.RandomState)().rand(),
        lambda: np.random.Generator(adapt(np.random.PCG64)()).random(),
        lambda: adapt(random.Random)().random(),
        lambda: (adapt(random.seed)(), random.random()),
        lambda: (adapt(np.random.seed)(None), np.random.rand()),
        lambda: (adapt(torch.seed)(), torch.rand(4).tolist()),
    ],
)
def test_unseeded_generators_agree_and_stay_random(draw):
    first, second = draw(), draw()
    assert first != second and is_same_on_all_ranks((first, second))


@on_ranks(2)
def test_a_given_seed_is_kept():
    assert adapt(np.random.default_rng)(0).random() == np.random.default_rng(0).random()


@on_ranks(2)
def test_unseeded_generators_agree_in_workers():
    def augment(_):
        return adapt(np.random.default_rng)().random()

    loader = torch.utils.data.DataLoader(
        range(4), batch_size=None, collate_fn=augment, num_workers=1, multiprocessing_context="fork"
    )
    draws = [*loader, *loader]
    assert len(set(draws)) == 8 and is_same_on_all_ranks(draws)


@on_ranks(1, 2)
def test_cuda_calls_on_cpu_ranks():
    os.environ["GLOBALMODE_DEVICE"] = "cpu"
    adapt(torch.cuda.set_device)(1)
    assert adapt(torch.Generator)("cuda:1").device == torch.device("cpu")
    start, end = (adapt(torch.cuda.Event)(enable_timing=True) for _ in range(2))
    with adapt(torch.cuda.device)(0), adapt(torch.cuda.stream)(adapt(torch.cuda.Stream)()):
        start.record()
        time.sleep(0.01)
        end.record()
    adapt(torch.cuda.synchronize)()
    assert start.elapsed_time(end) >= 10
    with adapt(torch.autocast)("cuda", dtype=torch.bfloat16):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16
    assert adapt(torch.amp.GradScaler)().is_enabled()
    assert adapt(torch.cuda.FloatTensor)([1, 2]).tolist() == [1, 2]
    assert adapt(lambda device_map: device_map)(device_map={"": 0}) == {"": "cpu"}


@on_ranks(1)
@pytest.mark.parametrize("location", [None, "cuda:0", torch.device("cuda"), {"cuda:3": "cuda:0"}])
def test_a_checkpoint_from_a_gpu_loads_on_cpu_ranks(location):
    buffer = io.BytesIO()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(torch.arange(3), buffer)
    buffer.seek(0)
    os.environ["GLOBALMODE_DEVICE"] = "cpu"
    assert adapt(torch.load)(buffer, location).tolist() == [0, 1, 2]


@on_ranks(2)
def test_data_parallel_keeps_its_keys_and_leaves_the_split_to_the_ranks():
    linear, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    wrapped = adapt(torch.nn.DataParallel)(linear, device_ids=[0, 1])
    assert wrapped.module is linear and list(wrapped.state_dict()) == ["module.weight", "module.bias"]
    result = wrapped(split(x))
    assert result.to_local().shape == (2, 2)
    torch.testing.assert_close(gm.gather(result), linear(x))


@on_ranks(2)
def test_a_trace_records_the_graph_of_one_process():
    linear, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    with gm.global_mode(), warnings.catch_warnings(action="ignore"):
        traced = adapt(torch.jit.trace)(linear, split(x))
    torch.testing.assert_close(traced(x), linear(x))


class Probe(torch.nn.Module):
    @forward
    def forward(self, batch):
        return torch.zeros(4), gm.current_global_mode()


@on_ranks(2)
def test_forward_follows_its_inputs_or_the_block():
    first, everyone = gm.placement("cpu", [0]), gm.placement("cpu")
    x = gm.to_global(torch.ones(4), first, sbp.split(0))
    made, _ = Probe()(batch={"inputs": [x]})
    assert (made.placement, made.sbp) == (first, (sbp.broadcast,))
    assert not gm.current_global_mode().is_enabled
    with gm.global_mode(everyone, sbp.split(0)):
        made, _ = Probe()(x)
    assert (made.placement, made.sbp) == (everyone, (sbp.split(0),))
    with gm.global_mode(False):
        made, mode = Probe()(x)
    assert type(made) is torch.Tensor and not mode.is_enabled
    cycle = [torch.ones(4)]
    cycle.append(cycle)
    made, mode = Probe()(cycle)
    assert type(made) is torch.Tensor and not mode.is_enabled


class Scaled(torch.nn.Module):
    @forward
    def forward(self, x: torch.Tensor, scale: float = 2.0) -> torch.Tensor:
        return torch.relu(x) * scale


@pytest.mark.parametrize(
    "convert",
    [torch.jit.script, torch.fx.symbolic_trace, lambda m: torch.compile(m, backend="eager", fullgraph=True)],
)
def test_a_decorated_forward_still_works_with_torchs_tools(convert):
    assert inspect.getfullargspec(Scaled.forward).args == ["self", "x", "scale"]
    with warnings.catch_warnings(action="ignore"):
        assert convert(Scaled())(torch.tensor([-1.0, 3.0])).tolist() == [0, 6]


@on_ranks(2, 3)
def test_rewritten_layers_on_a_split_batch_outside_any_block():
    source = (SCRIPTS / "_noisy_layers.py").read_bytes()
    x, t = torch.randn(5, 6, 8), torch.rand(5)

    def run(source, *inputs):
        torch.manual_seed(1)
        return load(source).NoisyMixer(8, 3)(*inputs), torch.rand(1)

    expected, rewritten = run(source, x, t), rewrite_source(source).source
    result = run(rewritten, split(x), split(t))
    assert isinstance(result[0], gm.GlobalTensor)
    torch.testing.assert_close(gm.gather(result), expected)
    torch.testing.assert_close(run(rewritten, x, t), expected, rtol=0, atol=0)


def unet(module):
    model = module.UNet2DModel(
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    return lambda x: model(x, 7).sample, torch.randn(3, 3, 8, 8)


def gpt2(module):
    model = module.GPT2LMHeadModel(module.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)).eval()
    return lambda x: model(x).logits, torch.randint(50, (3, 5))


@on_ranks(2, timeout=240)
@pytest.mark.parametrize(
    ("name", "build"),
    [("diffusers.models.unets.unet_2d", unet), ("transformers.models.gpt2.modeling_gpt2", gpt2)],
)
def test_rewritten_library_models_give_their_outputs(name, build):
    original = import_module(name)
    source = rewrite_source(Path(original.__file__).read_bytes()).source
    assert b"@gms.forward" in source
    rewritten = load(source, name, __package__=original.__package__, __file__=original.__file__)
    torch.manual_seed(0)
    model, x = build(original)
    expected = model(x)
    torch.manual_seed(0)
    model, x = build(rewritten)
    assert torch.equal(model(x), expected)
    with gm.trace() as log:
        result = model(split(x))
    assert log.split_fraction > 0.9
    torch.testing.assert_close(gm.gather(result), expected, rtol=1e-4, atol=1e-5)
