"""Hand-written code. `fuse` computes some ops later than they were written, which must not show."""

import copy
import importlib.util
import inspect
import pickle
import sys

import globalmode_kernels as gk
import pytest
import torch
import torch.nn.functional as F
from diffusers.models import embeddings
from globalmode_kernels.fusion import layers, source
from globalmode_kernels.fusion.shortcuts import shortened
from torch import nn


def modulate(x, shift, scale):
    return x * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)


class Block(nn.Module):
    """A DiT block with grouped heads."""

    def __init__(self):
        super().__init__()
        self.norm, self.q_norm, self.k_norm = nn.LayerNorm(8), nn.RMSNorm(4, 1e-6), nn.RMSNorm(4, 1e-6)
        self.qkv, self.out, self.mlp = nn.Linear(8, 16), nn.Linear(8, 8), nn.Linear(8, 16)
        self.ada, self.act = nn.Linear(8, 24), nn.GELU()

    def forward(self, x, c):
        shift, scale, gate = self.ada(c).chunk(3, dim=1)
        heads = self.qkv(modulate(self.norm(x), shift, scale)).unflatten(2, (4, 4)).transpose(1, 2)
        q, k, v = heads.split([2, 1, 1], 1)
        q = self.q_norm(q)
        k = self.k_norm(k)
        y = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        x = x + gate.unsqueeze(1) * self.out(y.transpose(1, 2).flatten(2))
        value, opening = self.mlp(x).chunk(2, dim=-1)
        return value * self.act(opening)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv1d(4, 4, 1), nn.GroupNorm(2, 4), nn.SiLU(inplace=True))
        self.norm, self.conv = nn.GroupNorm(2, 4), nn.Conv1d(4, 4, 3, padding=1)
        self.drop = nn.Dropout().eval()

    def forward(self, x, c):
        x = self.first(x)
        return (x + self.conv(self.drop(F.silu(self.norm(x))))) / 2


def built(cls):
    torch.manual_seed(0)
    model = cls()
    for weight in model.parameters():
        nn.init.normal_(weight, 0.2, 0.5)
    return model.requires_grad_(False)


def run(model, dtype=torch.float32):
    torch.manual_seed(1)
    return model(torch.randn(2, 4, 8, dtype=dtype), torch.randn(2, 8, dtype=dtype))


@pytest.mark.parametrize(
    ("cls", "kernels"),
    [
        (Block, {"modulated_layer_norm": 1, "prepare_qkv": 1, "gated_residual": 1, "geglu": 1}),
        (Residual, {"group_norm_silu": 2, "biased_residual": 1}),
    ],
)
def test_hand_written_models_are_fused(emulator, cls, kernels):
    model, other, stock_code = built(cls), built(cls), cls.forward.__code__
    expected = run(model)
    with gk.fuse(model) as report:
        torch.testing.assert_close(run(model), expected)
        assert emulator.calls() == kernels and set(report.fused.values()) == kernels.keys()
        assert torch.equal(run(other), expected) and not emulator.calls()
        torch.testing.assert_close(run(torch.compile(model, backend="eager", fullgraph=True)), expected)
        if cls is Residual:
            torch.testing.assert_close(run(torch.fx.symbolic_trace(model)), expected)
        torch.testing.assert_close(run(model.double(), torch.float64), run(other.double(), torch.float64))
    assert cls.forward.__code__ is stock_code


class Layers(nn.Module):
    """Each subclass has something between two ops that a kernel would do together."""

    def __init__(self):
        super().__init__()
        self.norm, self.group, self.linear = nn.LayerNorm(8), nn.GroupNorm(2, 4), nn.Linear(8, 8)
        self.conv, self.relu = nn.Conv1d(4, 4, 1), nn.ReLU(inplace=True)


class WritesByMethod(Layers):
    def forward(self, x, c):
        h = self.group(x)
        x.mul_(c[:, None])
        return F.silu(h) + F.silu(self.group(x))


class WritesByStatement(Layers):
    def forward(self, x, c):
        scale = c[:, None]
        h = self.norm(x) * scale
        scale += 1
        g = self.norm(x) * scale
        x[:, :, 0] = 3
        return (h + scale) * (g + scale) + F.silu(self.group(x))


class WritesByLayerAndKeyword(Layers):
    def forward(self, x, c):
        h = self.group(x)
        self.relu(x)
        g = self.group(x)
        torch.cat([c[:, None]] * 4, 1, out=x)
        return F.silu(h) + F.silu(g) + F.silu(self.group(x))


class WritesInLoops(Layers):
    def forward(self, x, c):
        h = self.group(x)
        [row.sin_() for row in x]
        total = F.silu(h)
        for _ in map(torch.Tensor.cos_, [x, x, x]):
            total = total + F.silu(h)
            h = self.group(x)
        return total + F.silu(self.group(x))


class WritesToWeights(Layers):
    def forward(self, x, c):
        h = self.conv(x)
        self.conv.bias.add_(1)
        g = self.group(x)
        self.group.eps = 0.5
        return h + F.silu(g) + (self.conv(x) + x)


class WritesToAnAlias(Layers):
    def forward(self, x, c):
        y = self.linear(x)
        alias = y
        h = F.gelu(y)
        alias.zero_()
        return torch.cat([x, h], dim=2) + torch.cat([x, F.gelu(self.linear(x))], dim=2)


class KeepsIntermediates(Layers):
    def forward(self, x, c):
        h = self.group(x)
        kept = [h]
        g = self.norm(x)
        later = lambda: g  # noqa: E731
        total = F.silu(h) + (g * c[:, None] + c[:, None])
        return total + kept[0] + later() + F.silu(self.group(x))


class SwitchesModes(Layers):
    def forward(self, x, c):
        x.requires_grad_()
        h = self.group(x)
        with torch.no_grad():
            g = self.group(x * x)
            inside = F.silu(h)
        return torch.autograd.grad((F.silu(g) + inside + F.silu(self.group(x))).sum(), x)[0]


class CatchesErrors(Layers):
    def forward(self, x, c):
        h = self.group(x)
        try:
            h = F.silu(h) @ c
        except RuntimeError:
            h = h * 2
        return h + F.silu(self.group(x))


class BroadcastsAndPromotes(Layers):
    def forward(self, x, c):
        wider = self.norm(x) * c[:, None].double() + c[:, None]
        larger = x[:, :1] + c[:, None] * self.linear(x)
        by_number = self.norm(x) * 2 + 1
        a, b = x[..., :7].chunk(2, -1)
        uneven = a[..., :3] * F.gelu(b)
        return wider + larger + by_number + uneven.sum() + (self.conv(x) + c[:, None]) + F.silu(self.group(x))


class TakesOtherChunksAndLayouts(Layers):
    def forward(self, x, c):
        a, b = x.chunk(2, dim=1)
        total = (a * F.gelu(b)).sum()
        a, b = x.chunk(chunks=2, dim=2)
        total = total + (a * F.gelu(b)).sum()
        a, b = x.chunk(2, -1)
        return total + (b * F.gelu(a)).sum() + self.linear(c.relu().to_sparse_csr())


class BreaksGraphs(Layers):
    def forward(self, x, c):
        for _ in range(2):
            h = self.group(x)
            torch.compiler.disable(x.mul_)(2)
            x = F.silu(h) + F.silu(self.group(x))
        return x


@pytest.mark.parametrize("cls", Layers.__subclasses__())
def test_code_between_two_ops_has_its_effect(emulator, cls):
    expected, model = run(built(cls)), built(cls)
    gk.fuse(model)
    torch.testing.assert_close(run(model), expected, atol=1e-5, rtol=1e-5)
    assert emulator.calls()


class Strided(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.group, self.linear = nn.LayerNorm(8), nn.GroupNorm(2, 4), nn.Linear(8, 8)
        self.conv = nn.Conv2d(4, 4, 1)

    def forward(self, x, y, image, other):
        a, b = x.chunk(2, -1)
        return (
            x + y * self.linear(y),
            (1 + y) * self.norm(x) + x,
            a * F.gelu(b),
            F.silu(self.group(image)),
            (other + self.conv(image)) / 2,
        )


@pytest.mark.parametrize("tokens", [(0, 1, 2), (0, 2, 1), (1, 0, 2)])
@pytest.mark.parametrize("image", [(0, 1, 2, 3), (0, 2, 3, 1), (0, 1, 3, 2)])
def test_results_have_the_strides_of_the_ops(emulator, tokens, image):
    """They decide whether a later `view` works, and which mask dropout draws."""
    model = built(Strided)
    x, pixels = (
        torch.empty_permuted((2, 4, 8), tokens).normal_(),
        torch.empty_permuted((2, 4, 3, 5), image).normal_(),
    )
    usual_x, usual_pixels = x.contiguous(), pixels.contiguous()
    for args in (
        (x, usual_x, pixels, usual_pixels),
        (usual_x, x, usual_pixels, pixels),
        (x, x, pixels, pixels),
    ):
        expected = model(*args)
        with gk.fuse(model):
            torch.testing.assert_close(model(*args), expected, check_stride=True)
        calls = emulator.calls()
    assert ("gated_residual" in calls) == x.is_contiguous()
    assert ("biased_residual" in calls) == (image != (0, 1, 3, 2))


def test_a_frame_that_the_compiler_gives_up_on():
    expected, model = run(built(BreaksGraphs)), built(BreaksGraphs)
    gk.fuse(model)
    torch.testing.assert_close(run(torch.compile(model, backend="eager")), expected)


def doubled(function):
    return lambda *args, **keywords: 2 * function(*args, **keywords)


@pytest.mark.parametrize(
    ("cls", "owner", "name"),
    [
        *[(Block, layer, "forward") for layer in (Block, nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.GELU)],
        *[(Block, F, name) for name in ("linear", "layer_norm", "rms_norm", "gelu")],
        *[
            (Residual, layer, "forward")
            for layer in (nn.Sequential, nn.Conv1d, nn.GroupNorm, nn.SiLU, nn.Dropout)
        ],
        *[(Residual, F, name) for name in ("conv1d", "group_norm", "silu", "dropout")],
        (Block, nn.Linear, "_call_impl"),
        (Residual, nn.Conv1d, "_conv_forward"),
        (Residual, nn.Module, "__call__"),
        (Block, sys.modules[__name__], "modulate"),
    ],
)
def test_a_patch_between_two_calls_has_its_effect(monkeypatch, cls, owner, name):
    stock, model = built(cls), built(cls)
    gk.fuse(model)
    before = run(model)
    monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    torch.testing.assert_close(run(model), run(stock), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(run(model), before, atol=0.01)


def test_a_hook_on_all_modules_and_new_code_in_a_helper_have_their_effect(monkeypatch):
    stock, model = built(Block), built(Block)
    gk.fuse(model)
    before = run(model)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: y * 2):
        assert torch.equal(run(model), run(stock))
    monkeypatch.setattr(modulate, "__code__", (lambda x, shift, scale: x * 3).__code__)
    torch.testing.assert_close(run(model), run(stock))
    assert not torch.allclose(run(model), before, atol=0.01)


def test_a_submodule_that_is_replaced_or_hidden_between_two_calls(monkeypatch):
    stock, model = built(Residual), built(Residual)
    gk.fuse(model)
    results, find = [run(model)], nn.Module.__getattr__
    changes = [
        lambda m: setattr(m, "conv", nn.Identity()),
        lambda m: vars(m).update(conv=torch.sin),
        lambda m: vars(m.norm).update(weight=torch.ones(4)),
        lambda m: monkeypatch.setattr(Residual, "norm", nn.Tanh(), raising=False),
        lambda m: monkeypatch.setattr(
            Residual, "__getattr__", lambda s, n: nn.ReLU() if n == "first" else find(s, n)
        ),
    ]
    for change in changes:
        change(stock), change(model)
        results.append(run(model))
        torch.testing.assert_close(results[-1], run(stock))
        assert not torch.allclose(*results[-2:], atol=0.01)


def test_a_remembered_signature_follows_its_method():
    class Processor:
        def __call__(self, x: int, scale=1): ...

    function, remembered = Processor.__call__, shortened(inspect.signature)
    changes = {
        "__defaults__": (2,),
        "__annotations__": {"x": float},
        "__code__": (lambda self, y, z: 0).__code__,
        "__wrapped__": lambda self, other: 0,
    }
    for name, changed in changes.items():
        before = remembered(Processor().__call__)
        setattr(function, name, changed)
        assert before != remembered(Processor().__call__) == inspect.signature(Processor().__call__)


@pytest.mark.parametrize("cls", [Block, Residual])
def test_norms_that_autocast_widens_are_left_to_torch(cls):
    """A GPU's autocast runs norms in float32. The meta device stands in for the GPU."""
    model = built(cls).to("meta", torch.bfloat16)
    gk.fuse(model)
    for is_autocast in (False, True):
        with (
            torch.device("meta"),
            torch.autocast("cpu", enabled=is_autocast),
            torch.profiler.profile() as log,
        ):
            run(model, torch.bfloat16)
        names = {event.name.removeprefix("globalmode_kernels::") for event in log.events()}
        assert names.isdisjoint(["group_norm_silu", "modulated_layer_norm", "prepare_qkv"]) == is_autocast


class Lists(Residual):
    def forward(self, x, c):
        h = self.norm(x)
        return F.silu(h) + locals()["h"]


class Doubling(nn.GroupNorm):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("change", "name", "reason"),
    [
        (lambda m: m.norm.register_forward_hook(lambda *_: None), "norm", "it has hooks"),
        (lambda m: setattr(m, "norm", Doubling(2, 4)), "norm", "Doubling is a subclass"),
        (lambda m: setattr(m.conv, "forward", doubled(m.conv.forward)), "conv", "forward has been replaced"),
        (lambda m: setattr(m, "forward", doubled(m.forward)), "", "its forward has been replaced"),
        (lambda m: setattr(m, "conv", torch.jit.script(m.conv)), "conv", "it is TorchScript"),
        (lambda m: m.norm.compile(backend="eager"), "norm", "it has been compiled or patched"),
        (lambda m: setattr(m, "__class__", Lists), "", "Lists.forward uses `locals`"),
    ],
)
def test_the_report_says_what_was_skipped_and_why(change, name, reason):
    model = built(Residual)
    change(model)
    expected, report = run(model), gk.fuse(model)
    assert reason in report.skipped[name] and reason in str(report)
    torch.testing.assert_close(run(model), expected)


SOURCE = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.GroupNorm(2, 4)
    def forward(self, x, c):
        return torch.nn.functional.silu(self.norm(x)) * 2
"""


def imported(path, text, monkeypatch):
    path.write_text(text)
    spec = importlib.util.spec_from_file_location("edited", path)
    monkeypatch.setitem(sys.modules, "edited", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def test_a_file_that_was_edited_after_its_import_is_not_believed(tmp_path, monkeypatch):
    model = imported(tmp_path / "net.py", SOURCE, monkeypatch).Net()
    expected = run(model)
    (tmp_path / "net.py").write_text(SOURCE.replace("* 2", "* 3"))
    assert "is not what Python runs" in gk.fuse(model).skipped[""]
    assert torch.equal(run(model), expected)


def test_a_pickle_follows_the_code_that_loads_it(emulator, tmp_path, monkeypatch):
    model = imported(tmp_path / "old.py", SOURCE, monkeypatch).Net()
    gk.fuse(model)
    expected, saved = run(model), pickle.dumps(model)
    for name, factor, is_fused in (("same", 2, True), ("new", 4, False)):
        imported(tmp_path / f"{name}.py", SOURCE.replace("* 2", f"* {factor}"), monkeypatch)
        emulator.calls()
        torch.testing.assert_close(run(copy.deepcopy(pickle.loads(saved))), expected * factor / 2)
        assert bool(emulator.calls()) == is_fused


def test_a_function_of_diffusers_is_known_by_its_source(tmp_path, monkeypatch):
    function = embeddings.apply_rotary_emb
    assert layers.kind_of(function) == "rotary"
    text = "import torch\n" + inspect.getsource(function)
    for name, edited, kind in (("same", text, "rotary"), ("new", text.replace("-x_imag", "x_imag"), None)):
        code = imported(tmp_path / f"{name}.py", edited, monkeypatch).apply_rotary_emb.__code__
        monkeypatch.setattr(function, "__code__", code)
        assert source.definition_of(code) and layers.kind_of(function) == kind
