"""What `speed.py` times. Each workload is the same job done in several ways, which must agree."""

import copy
import ctypes
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import PartialState
from transformers import (
    BertConfig,
    BertModel,
    LlamaConfig,
    LlamaForCausalLM,
    ResNetConfig,
    ResNetForImageClassification,
)

import globalmode as gm
from benchmarks import jobs
from examples import tiny_models
from globalmode import sbp

OURS, ALONE, BY_HAND, DDP, DTENSOR = "globalmode", "one process", "split by hand", "DDP", "DTensor"
PLAIN, OP_BY_OP, DATA_PARALLEL = "plain PyTorch", "op by op", "data_parallel"
THREADS = "one process with a thread per rank"
BUSY, ULYSSES = "one process beside another", "diffusers' Ulysses"


@dataclass
class Workload:
    """Each way returns a tensor that the first rank compares, within `tolerance` of its largest value."""

    name: str
    ways: dict[str, Callable[[], torch.Tensor]]
    rounds: int = 5
    calls: int = 1  # per timing
    tolerance: float = 1e-4


def data_parallel_ways(job, items):
    """`job(items)` in one process, split by hand with Accelerate, and unchanged in a block."""

    def alone():
        return job(items) if gm.rank() == 0 else None

    def threaded():
        torch.set_num_threads(gm.world_size())
        try:
            return alone()
        finally:
            torch.set_num_threads(1)

    def by_hand():
        with PartialState(cpu=True).split_between_processes(items) as own:
            own_result = job(own) if own else None
        parts = [None] * gm.world_size()
        dist.all_gather_object(parts, own_result)
        return torch.cat([part for part in parts if part is not None])

    def ours():
        with gm.global_mode():
            return gm.gather(job(items))

    return {ALONE: alone, THREADS: threaded, BY_HAND: by_hand, OURS: ours}


def tiny_unet():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.experimental import implicit_replication

    unet = tiny_models.unet(latent_size=4)
    marked = gm.data_parallel(copy.deepcopy(unet))
    whole = torch.randn(gm.world_size(), 4, 4, 4), torch.randn(gm.world_size(), 77, tiny_models.TEXT_WIDTH)
    own = [tensor.tensor_split(gm.world_size())[gm.rank()] for tensor in whole]
    split = gm.to_global(whole, gm.placement("cpu"), sbp.split(0))
    mesh = init_device_mesh("cpu", (gm.world_size(),))
    sharded = [distribute_tensor(tensor, mesh, [Shard(0)]) for tensor in whole]

    @torch.no_grad()
    def run(model, inputs):
        return model(inputs[0], 10, inputs[1]).sample

    def in_block(model):
        with gm.global_mode(data_parallel=False):
            return run(model, split).to_local()

    def dtensor():
        with implicit_replication():
            result = run(unet, sharded)
        return result.redistribute(placements=[Shard(0)]).to_local()

    ways = {OP_BY_OP: lambda: in_block(unet), DATA_PARALLEL: lambda: in_block(marked)}
    return Workload(
        "tiny UNet, one call", ways | {PLAIN: lambda: run(unet, own), DTENSOR: dtensor}, rounds=21, calls=5
    )


def ddpm():
    return Workload("DDPM, batch 8", data_parallel_ways(*jobs.ddpm()), tolerance=1e-3)


def embeddings():
    return Workload("MiniLM, 256 sentences", data_parallel_ways(*jobs.minilm()), rounds=7)


def generate():
    return Workload("distilgpt2 generate, batch 64", data_parallel_ways(*jobs.generate()), tolerance=0)


def stable_diffusion(count, steps):
    pipe = tiny_models.stable_diffusion((128, 256), latent_size=32)
    pipe.set_progress_bar_config(disable=True)

    def job(items):
        seeds, prompts = zip(*items)
        images = pipe(
            list(prompts), generator=jobs.generators(seeds), num_inference_steps=steps, output_type="np"
        ).images
        return torch.from_numpy(images)

    items = list(enumerate(["a red fox", "a lighthouse at dusk", "a bowl of ramen", "two owls"][:count]))
    return Workload(f"Stable Diffusion, {count} prompt{'s' * (count > 1)}", data_parallel_ways(job, items))


def mapped(is_even):
    draw, items = jobs.prompts(is_even)
    ways = {
        BY_HAND: data_parallel_ways(lambda own: torch.cat([draw(item) for item in own]), items)[BY_HAND],
        OURS: lambda: torch.cat(gm.map(draw, items, progress=False)),
    }
    return Workload(f"gm.map, 16 {'uneven ' * (not is_even)}prompts", ways, rounds=7 if is_even else 3)


def keep_freed_memory():
    """As a GPU's allocator does. Otherwise one way pays for the pages that glibc returns after the other."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def resnet(images_per_rank):
    keep_freed_memory()
    torch.manual_seed(0)
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).eval()  # eval() freezes BatchNorm
    wrapped = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    count = images_per_rank * gm.world_size()
    images, labels = torch.randn(count, 3, 224, 224), torch.randint(1000, (count,))
    optimizers = {net: torch.optim.SGD(net.parameters(), lr=1e-9) for net in (model, wrapped)}

    def step(net, x, y):
        optimizers[net].zero_grad()
        F.cross_entropy(net(x).logits, y).backward()
        optimizers[net].step()
        return list(net.parameters())[-2].grad

    def ours():
        with gm.global_mode():
            return step(model, images, labels)

    own = [tensor.tensor_split(gm.world_size())[gm.rank()] for tensor in (images, labels)]
    name = f"ResNet-50 step, {images_per_rank} per rank"
    return Workload(
        name,
        {DDP: lambda: step(wrapped, *own), OURS: ours},
        rounds={1: 15, 4: 9}.get(images_per_rank, 5),
        tolerance=1e-3,
    )


def narrow(name, model, inputs, output):
    """One call of a model so narrow that the host is the limit, beside the same call on a rank's own rows."""
    own = {key: value.tensor_split(gm.world_size())[gm.rank()] for key, value in inputs.items()}

    @torch.no_grad()
    def ours():
        with gm.global_mode():
            return output(model, inputs).to_local()

    ways = {BY_HAND: torch.no_grad()(lambda: output(model, own)), OURS: ours}
    return Workload(name, ways, rounds=21, calls=5)


def flux():
    model, inputs, ids = jobs.narrow_flux(gm.world_size())
    return narrow("narrow Flux, 57 blocks", model, inputs, lambda m, given: m(**given, **ids).sample)


def bert():
    torch.manual_seed(0)
    model = BertModel(BertConfig(vocab_size=100, hidden_size=32, num_attention_heads=2, intermediate_size=64))
    ids = torch.randint(100, (2 * gm.world_size(), 12))
    mask = (torch.arange(12) < torch.tensor([12, 7] * gm.world_size())[:, None]).long()
    inputs = {"input_ids": ids, "attention_mask": mask}
    return narrow("narrow BERT, padded", model.eval(), inputs, lambda m, given: m(**given).last_hidden_state)


class Block(torch.nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norms = torch.nn.ModuleList(torch.nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = torch.nn.Linear(width, 3 * width), torch.nn.Linear(width, width)
        self.up, self.down = torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width)

    def forward(self, x):
        rows, length, width = x.shape
        q, k, v = self.qkv(self.norms[0](x)).view(rows, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        scores = scores.masked_fill(torch.ones(length, length, dtype=torch.bool).triu(1), -math.inf)
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).reshape(rows, length, width))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


def transformer():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(100, 32), *(Block(32, 2) for _ in range(12)))
    inputs = {"input": torch.randint(100, (2 * gm.world_size(), 12))}
    return narrow("a hand-written transformer", model, inputs, lambda m, given: m(**given))


def narrow_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=100, num_hidden_layers=8, pad_token_id=0, eos_token_id=None, **sizes)
    return LlamaForCausalLM(config)


def llama_generate():
    model, prompts = narrow_llama().eval(), torch.randint(1, 100, (2 * gm.world_size(), 1000))
    lengths = {way: itertools.count(5, 3) for way in (BY_HAND, OURS)}

    def generated(way, rows):
        ids = rows[:, : next(lengths[way])].clone()
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=16)[:, -16:]

    def ours():
        with gm.global_mode():
            return gm.gather(generated(OURS, prompts)).tensor_split(gm.world_size())[gm.rank()]

    ways = {BY_HAND: lambda: generated(BY_HAND, prompts.tensor_split(gm.world_size())[gm.rank()]), OURS: ours}
    return Workload("narrow Llama generate, a new prompt length each call", ways, rounds=21, tolerance=0)


def llama_training():
    model, ids = narrow_llama(), torch.randint(1, 100, (2 * gm.world_size(), 12))
    wrapped = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    optimizers = {net: torch.optim.AdamW(net.parameters(), lr=1e-9) for net in (model, wrapped)}

    def step(net, rows):
        optimizers[net].zero_grad()
        net(rows, labels=rows).loss.backward()
        optimizers[net].step()
        return list(net.parameters())[-1].grad

    def ours():
        with gm.global_mode():
            return step(model, ids)

    ways = {DDP: lambda: step(wrapped, ids.tensor_split(gm.world_size())[gm.rank()]), OURS: ours}
    return Workload("narrow Llama, an AdamW step", ways, rounds=21, calls=5, tolerance=1e-3)


def one_sample(name, model, call):
    """Each rank runs the plain model at once, since a core is slower while the other is busy."""

    @torch.no_grad()
    def plain(net=model):
        return call(net)

    def ours():
        with gm.global_mode():
            return gm.gather(plain())

    model.eval()
    return Workload(f"one sample: {name}", {BUSY: plain, OURS: ours}, rounds=11, tolerance=1e-3)


def one_flux():
    from diffusers import ContextParallelConfig, FluxTransformer2DModel

    torch.manual_seed(0)
    sizes = {"num_layers": 2, "num_single_layers": 4, "attention_head_dim": 64, "num_attention_heads": 8}
    model = FluxTransformer2DModel(
        joint_attention_dim=256, pooled_projection_dim=64, axes_dims_rope=(8, 28, 28), **sizes
    )
    inputs = torch.randn(1, 1024, 64), torch.randn(1, 128, 256), torch.randn(1, 64), torch.tensor([0.5])
    inputs += torch.rand(1024, 3) * 32, torch.zeros(128, 3)
    peer = copy.deepcopy(model).eval()
    peer.set_attention_backend("native")
    with mock.patch("torch.accelerator.device_count", lambda: 1):
        peer.enable_parallelism(config=ContextParallelConfig(ulysses_degree=gm.world_size()))
    work = one_sample("Flux, 1,152 tokens", model, lambda net: net(*inputs, return_dict=False)[0])
    work.ways[ULYSSES] = functools.partial(work.ways[BUSY], peer)
    return work


def one_unet(*widths):
    model, inputs = tiny_models.unet(widths, 64), (torch.randn(1, 4, 64, 64), 10, torch.randn(1, 77, 32))
    return one_sample(
        f"a UNet, {widths[0]}/{widths[1]} wide, 64x64 latents", model, lambda net: net(*inputs).sample
    )


def one_decoder():
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
    model, latents = AutoencoderKL(block_out_channels=(64, 128, 256), **blocks), torch.randn(1, 4, 48, 48)
    return one_sample("a VAE decoder, 192x192 pixels", model, lambda net: net.decode(latents).sample)


def one_prompt(width, tokens):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 4}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=1024, num_attention_heads=8, num_key_value_heads=4, **sizes)
    )
    ids = torch.randint(1024, (1, tokens))
    return one_sample(f"Llama, {width} wide, {tokens:,} tokens", model, lambda net: net(ids).logits)


WORKLOADS = {
    "flux": flux,
    "bert": bert,
    "transformer": transformer,
    "llama-generate": llama_generate,
    "llama-training": llama_training,
    "unet": tiny_unet,
    "ddpm": ddpm,
    "sd4": functools.partial(stable_diffusion, 4, steps=2),
    "sd1": functools.partial(stable_diffusion, 1, steps=8),
    "minilm": embeddings,
    "generate": generate,
    **{f"resnet{count}": functools.partial(resnet, count) for count in (1, 4, 16)},
    "one-flux": one_flux,
    "one-unet": functools.partial(one_unet, 320, 640),
    "one-narrow-unet": functools.partial(one_unet, 128, 256),
    "one-decoder": one_decoder,
    "one-prompt": functools.partial(one_prompt, 512, 2048),
    "one-small": functools.partial(one_prompt, 128, 256),
    "map": functools.partial(mapped, is_even=True),
    "uneven": functools.partial(mapped, is_even=False),
}
