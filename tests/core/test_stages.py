"""Models on ranks of their own, against one process. Each case runs on every rank, and under a leader."""

import copy
import gc
import sys
import tempfile
import warnings
import weakref
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import globalmode as gm
from globalmode import global_mode, sbp
from globalmode.comm import world
from tests.core.support import same, spread
from tests.harness import on_leader, on_ranks
from tests.leader.support import on_each_rank

CASES = []


def case(function):
    CASES.append(function)
    return function


def on(*ranks):
    return gm.placement("cpu", list(ranks))


def at(value, *ranks, layout=sbp.broadcast):
    return gm.to_global(value, on(*ranks), layout)


def twins(*stages):
    """A model, and a copy of it with the first stage on rank 0 and the second on ranks 2 and 1."""
    plain = nn.Sequential(*stages)
    placed = copy.deepcopy(plain)
    at(placed[0], 0), at(placed[1], 2, 1)
    return plain, placed


def gradients(model):
    return [weight.grad for weight in model.parameters()]


def traced(function):
    with gm.trace() as log:
        function()
    return log


def bytes_held():
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
    storages = [t.untyped_storage() for t in tensors if t.layout == torch.strided and t.is_cpu]
    return sum({id(storage): storage.nbytes() for storage in storages}.values())


def megabytes_gained(before):
    return [round((now - then) / 2**20) for now, then in zip(on_each_rank(bytes_held), before)]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.query, self.value = nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        h = self.norm(x)
        return F.scaled_dot_product_attention(self.query(h), h, self.value(x)).tanh() + x


class Bare(nn.Module):
    """Uses its weights through views and a buffer, and in a method other than `forward`."""

    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(2, 4))
        self.register_buffer("positions", torch.randn(9, 4))

    def decode(self, x):
        return x @ self.matrix.T, x + self.positions[: x.shape[1]]


# Inputs follow weights


@case
def inputs_come_from_anywhere_and_gradients_go_back():
    plain, placed = twins(Residual(), Residual())
    whole = torch.randn(5, 3, 4, requires_grad=True)
    plain(whole).square().sum().backward()
    sources = [whole.detach().clone(), spread(whole.detach(), sbp.split(1)), at(whole.detach(), 1)]
    blocks = [nullcontext, global_mode, lambda: global_mode(on(0, 1, 2), sbp.split(0))]
    for x, block in zip(sources * 3, [block for block in blocks for _ in sources]):
        placed.zero_grad()
        x = x.detach().requires_grad_()
        with block():
            y = placed(x)
            y.square().sum().backward()
        assert y.placement == on(2, 1)
        assert getattr(x.grad, "placement", None) == getattr(x, "placement", None)
        assert all(weight.grad.placement == weight.placement for weight in placed.parameters())
        same(
            (y, x.grad, gradients(placed)), (plain(whole), whole.grad, gradients(plain)), atol=2e-5, rtol=1e-4
        )


@case
def each_stage_does_its_own_arithmetic_forward_and_backward():
    _, placed = twins(nn.Linear(4, 8), nn.Linear(8, 16))
    x = torch.randn(6, 4, requires_grad=True)
    with global_mode():
        log = traced(lambda: placed(x).square().sum().backward())
    first, second = 3 * 2 * 6 * 4 * 8, 3 * 2 * 6 * 8 * 16
    assert (log.flops, log.own_flops) == (first + second, [first, second / 2, second / 2][gm.rank()])


@case
@torch.no_grad()
def layers_of_every_kind_run_where_their_weights_are():
    rows, ids = torch.randn(4, 3, 4), torch.randint(9, (4, 3))
    for layer, inputs in [
        (nn.Embedding(9, 4, max_norm=1.0), [ids]),
        (nn.BatchNorm1d(3, affine=False), [rows]),
        (nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 1, 1)), [rows]),
        (nn.MultiheadAttention(4, 2, batch_first=True), [rows, rows + 1, rows + 2]),
        (nn.GRU(4, 2, batch_first=True), [rows]),
        (nn.Bilinear(4, 4, 1), [rows, rows + 1]),
        (torch.jit.script(nn.Linear(4, 1)), [rows]),
    ]:
        for block in nullcontext, global_mode:
            twin = copy.deepcopy(layer)
            placed = at(copy.deepcopy(layer), 1, 2)
            with block():
                result = placed(*(at(x, rank % 2) for rank, x in enumerate(inputs)))
            assert (result[0] if isinstance(result, tuple) else result).placement == on(1, 2), layer
            same((result, placed.state_dict()), (twin(*inputs), twin.state_dict()))
    bare = Bare()
    placed, x = at(copy.deepcopy(bare), 2), at(rows, 0, 1, layout=sbp.split(0))
    for module in placed, placed, copy.deepcopy(placed):  # From the second on, the fast path makes the views.
        results = module.decode(x)
        assert [result.placement for result in results] == [on(2)] * 2
        same(results, bare.decode(rows))
    assert placed.double().decode(x.double())[0].placement == on(2)


@case
def tensors_of_different_placements_mix():
    a, b, index = torch.randn(4, 3), torch.randn(4, 3), torch.tensor([3, 0, 3])
    grid = gm.placement("cpu", [[1], [2]])
    for function in [
        lambda a, b, i: a - 0.5 * (b - a),
        lambda a, b, i: torch.cat([a, b, a]).chunk(3)[1],
        lambda a, b, i: torch.stack([a.norm(), b.sum(), a.max(), b.mean()]),
        lambda a, b, i: F.mse_loss(a, b) + a.sum(0) @ b[i].T,
        lambda a, b, i: torch.atan2(a, b) * torch.cdist(b, a).mean(),
        lambda a, b, i: a.clone().index_add_(0, i, b[:3]).mul_(b),
        lambda a, b, i: a[0].expand_as(b).type_as(b) * torch.broadcast_tensors(a[:1], b)[0],
    ]:
        for left, right in [
            (at(a, 0), at(b, 1, 2, layout=sbp.split(1))),
            (spread(a), gm.to_global(b, grid, (sbp.split(0), sbp.broadcast))),
        ]:
            results = []
            for x, y, i in (left, right, at(index, 1)), (a.clone(), b.clone(), index):
                result = function(x.requires_grad_(), y.requires_grad_(), i)
                results.append([result, torch.autograd.grad(result.sum(), [x, y], materialize_grads=True)])
            same(*results)


@case
def writes_and_views_never_land_in_a_copy():
    def run(x, y, row):
        x += y
        x[row].mul_(2)
        x[:, 0] = y[:, 1]
        torch.mul(y, 3, out=x[:2].new_empty(4, 3)).add_(x)
        torch.add(y, y, out=(out := torch.empty_like(x)))
        x.view_as(y)[3].zero_()
        x <<= y.clamp(max=1)
        return x, y, out

    values = torch.arange(12).view(4, 3), torch.arange(12).view(4, 3) % 5, torch.tensor(1)
    results = run(at(values[0], 0), at(values[1], 1, 2, layout=sbp.split(0)), at(values[2], 2))
    assert [result.placement for result in results] == [on(0), on(1, 2), on(0)]
    same(results, run(*values))


@case
def writing_to_two_placements_at_once_is_refused():
    x, mean, variance = torch.randn(4, 3), at(torch.zeros(3), 0), at(torch.ones(3), 1)
    with pytest.raises(gm.LayoutError, match=r"(?s)batch_norm.*ranks \[0\].*ranks \[1\].*to_global"):
        F.batch_norm(x, mean, variance, training=True)
    with pytest.raises(gm.LayoutError, match=r"(?s)different ranks.*ranks \[0\].*ranks \[1\].*to_global"):
        torch.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5)
    same((mean, variance), (torch.zeros(3), torch.ones(3)))


@case
def an_input_is_sent_once_and_its_residual_follows():
    _, placed = twins(nn.Linear(4, 4), Residual())
    for has_grad in False, True:
        with torch.set_grad_enabled(has_grad):
            h = placed[0](at(torch.randn(4, 3, 4), 0))
            assert len(traced(lambda h=h: placed[1](h)).collectives) == 1
    for add in torch.add, lambda x, branch: branch + x:  # Here the stage is sent only what is made from it.
        assert add(h, placed[1](h * 2)).placement == on(2, 1)
    h = weakref.ref(h)
    gc.collect()
    assert h() is None
    leaf = at(torch.randn(4, 3, 4), 0).requires_grad_()
    placed[1](leaf)
    leaf = weakref.ref(leaf)
    gc.collect()
    assert leaf() is None


@case
def an_input_that_has_changed_is_sent_again():
    layer, whole = nn.Linear(3, 2), torch.randn(4, 3)
    placed = at(copy.deepcopy(layer), 1)

    def through_piece(x):
        if gm.rank() == 0:
            x.to_local().add_(1)

    def rebind(x):
        x.data = x + 1

    for change in [
        lambda x: x.add_(1),
        lambda x: x[:].add_(1),
        lambda x: x.data.add_(1),
        lambda x: x.numpy().__iadd__(1),
        through_piece,
        rebind,
    ]:
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                x = at(whole, 0)
                same(placed(x), layer(whole))
                change(x)
                same(placed(x), layer(whole + 1))

    leaf = at(whole, 0).requires_grad_()
    x = leaf * 1
    for mode in torch.inference_mode, torch.no_grad:
        with mode():
            placed(x)
    placed(x).sum().backward()
    placed(x.detach_().requires_grad_()).sum().backward()
    same([leaf.grad, x.grad], [layer.weight.sum(0).expand(4, 3)] * 2)


@case
def checkpointing_and_autocast_cross_stages():
    plain, placed = twins(Residual(), Residual())
    x = torch.randn(4, 3, 4, requires_grad=True)
    for is_reentrant in False, True:
        for model, block in (plain, nullcontext), (placed, global_mode):
            model.zero_grad()
            with block():
                checkpoint(model[1], model[0](x), use_reentrant=is_reentrant).square().mean().backward()
        same(gradients(placed), gradients(plain))
    plain, placed = twins(nn.Linear(4, 4), nn.Linear(4, 1))
    with torch.autocast("cpu", torch.bfloat16):
        y, expected = placed(x), plain(x)
    assert y.placement == on(2, 1)
    same(y, expected)


@case
@torch.no_grad()
def stages_are_replayed_as_programs():
    class Rewriting(Residual):
        def forward(self, x):
            x = x * 2
            before = self.value(x)
            return before + super().forward(x.add_(1))

    plain, placed = twins(Residual(), Rewriting())
    for module, twin, give in (placed, plain, torch.clone), (placed[1], plain[1], lambda x: at(x, 0)):
        for _ in range(5):
            whole = torch.randn(4, 3, 4)
            x = give(whole)
            with global_mode(), gm.trace() as log:
                y = module(x)
            assert y.placement == on(2, 1)
            same(y, twin(whole))
        assert log.replays == [type(module).__name__], log.refusals
        assert len([step for step in log.collectives if "small plain" not in step.detail]) == 2
    assert log.own_flops == [0, 0.5, 0.5][gm.rank()] * log.flops


@case
def a_compiled_stage_takes_its_inputs_from_anywhere():
    plain, placed = twins(nn.Linear(4, 8), nn.Linear(8, 2))
    x = torch.randn(6, 4)
    with torch.no_grad(), global_mode(), gm.trace() as log:
        y = torch.compile(placed, backend="aot_eager", fullgraph=True)(x)
    assert y.placement == on(2, 1) and log.own_flops == [2 * 6 * 4 * 8, 6 * 8 * 2, 6 * 8 * 2][gm.rank()]
    same(y, plain(x))


# Blocks


@case
def heavy_work_runs_on_the_ranks_of_its_block():
    layers = nn.ModuleList([nn.Sequential(Residual(), Residual()) for _ in range(3)])
    for rows, shares in (4, [1 / 3, 1 / 3 + 1 / 6, 1 / 6]), (1, [1 / 3, 2 / 3, 1 / 3]):
        x = torch.randn(rows, 3, 4)
        expected = layers[2](layers[1](layers[0](x)))
        wanted = torch.autograd.grad(expected.square().mean(), list(layers.parameters()))
        for has_grad in [False] * 5 + [True]:
            y = x
            with gm.trace() as log, torch.set_grad_enabled(has_grad):
                for layer, ranks in zip(layers, [(0,), (1, 2), (1,)]):
                    with global_mode(on(*ranks)):
                        y = layer(y)
            assert y.placement == on(1) and log.own_flops == pytest.approx(shares[gm.rank()] * log.flops)
            same(y, expected)
        layers.zero_grad()
        y.square().mean().backward()
        same(gradients(layers), list(wanted))


@case
def a_model_that_is_not_placed_runs_on_all_ranks():
    first, second, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(6, 4)
    expected = second(first(x))
    at(first, 0)
    with global_mode():
        y = second(first(x))
    assert len(y.to_local()) == 2
    same(y, expected)


# Training


def trained(model, make_optimizer, prepare=None, scaler=None, spoilt_step=None):
    optimizer, seen = make_optimizer(model.parameters()), []
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in range(3):
        optimizer.zero_grad()
        with global_mode() if isinstance(model[0].weight, gm.GlobalTensor) else nullcontext():
            scaler.scale(model(torch.arange(16.0).view(4, 4).sin() + step).square().sum()).backward()
        if step == spoilt_step:
            model[1].bias.grad[0] = torch.inf
        if prepare is not None:
            scaler.unscale_(optimizer)
            seen.append(prepare(list(model.parameters())))
        scaler.step(optimizer)
        scaler.update()
        seen.append((copy.deepcopy(model.state_dict()), scaler.get_scale()))
    return seen, optimizer.state_dict()["state"]


def three_stages():
    """The last is not placed."""
    return twins(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))


@case
def clipping_spans_stages():
    for foreach in False, True:
        for clip in [
            lambda weights, f=foreach: nn.utils.clip_grad_norm_(weights, 0.1, foreach=f),
            lambda weights, f=foreach: nn.utils.clip_grad_norm_(weights, 0.1, torch.inf, True, f),
            lambda weights, f=foreach: nn.utils.clip_grad_value_(weights, 0.01, f) or 0,
        ]:
            expected, actual = (trained(m, lambda w: torch.optim.SGD(w, 0.5), clip) for m in three_stages())
            same(actual, expected)
    _, placed = twins(Residual(), Residual())
    placed(torch.randn(2, 3, 4)).sum().backward()
    log = traced(lambda: nn.utils.clip_grad_norm_(placed.parameters(), 0.1))
    assert len(log.collectives) == 2


@case
def optimizers_span_stages():
    optim = torch.optim
    for kind in {"fused": True}, {"foreach": True}:
        for make in [
            lambda weights, k=kind: optim.Adam(weights, 0.1, eps=1e-3, amsgrad=True, **k),
            lambda weights, k=kind: optim.AdamW(weights, 0.1, eps=1e-3, **k),
            lambda weights, k=kind: optim.SGD(weights, 0.01, momentum=0.9, **k),
            lambda weights, k=kind: optim.Adagrad(weights, 0.1, eps=1e-3, **k),
        ]:
            expected, actual = (trained(model, make) for model in three_stages())
            same(actual, expected, rtol=1e-4, atol=1e-5)


@case
def an_infinity_in_one_stage_skips_the_step_in_all():
    for fused, prepare in (
        (False, None),
        (True, None),
        (True, lambda w: nn.utils.clip_grad_norm_(w, 1).isinf()),
    ):
        expected, actual = (
            trained(
                model,
                lambda weights, f=fused: torch.optim.Adam(weights, 0.1, eps=1e-3, fused=f),
                prepare,
                torch.amp.GradScaler("cpu", init_scale=8.0),
                spoilt_step=1,
            )
            for model in three_stages()
        )
        same(actual, expected, rtol=1e-4, atol=1e-5)
        states = [entry for entry in actual[0] if isinstance(entry, tuple)]
        assert [scale for _, scale in states] == [8, 4, 4]
        same(states[1][0], gm.gather(states[0][0]), rtol=0, atol=0)


@case
def a_step_sends_neither_weights_nor_gradients():
    _, placed = twins(nn.Linear(64, 64), nn.Linear(64, 64))
    optimizer, scaler = torch.optim.Adam(placed.parameters(), fused=True), torch.amp.GradScaler("cpu")
    scaler.scale(placed(torch.randn(2, 64)).sum()).backward()
    assert traced(lambda: scaler.step(optimizer)).bytes_sent < 256


# Loading and saving


@case
def checkpoints_pass_between_one_process_and_stages():
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(2, 4)).square().sum().backward()
        optimizer.step()

    models = [*three_stages(), *three_stages()]
    optimizers = [torch.optim.Adam(model.parameters(), 0.1, eps=1e-3, fused=True) for model in models]
    with tempfile.TemporaryFile() as file:
        for pair in zip(models[:2], optimizers):
            step(*pair)
        torch.save([models[1].state_dict(), optimizers[1].state_dict()], file)
        for model, optimizer in zip(models[2:], optimizers[2:]):
            file.seek(0)
            weights, state = torch.load(file)
            model.load_state_dict(weights), optimizer.load_state_dict(state)
    for model, optimizer in zip(models, optimizers):
        step(model, optimizer)
        same(model.state_dict(), models[0].state_dict())
    assert [layer.weight.placement for layer in models[3][:2]] == [on(0), on(2, 1)]
    moments = [optimizers[3].state[layer.weight]["exp_avg"] for layer in models[3]]
    assert [getattr(moment, "placement", None) for moment in moments] == [on(0), on(2, 1), None]
    models[3][0].load_state_dict(models[1][1].state_dict())
    assert models[3][0].weight.placement == on(0)
    same(models[3][0].state_dict(), models[0][1].state_dict())


@case
def only_its_own_ranks_hold_a_stage_even_after_saving():
    from safetensors.torch import load_file, save_file

    before = on_each_rank(bytes_held)
    model = nn.Sequential(nn.Linear(512, 512, bias=False), nn.Linear(512, 1024, bias=False))
    with global_mode(), torch.no_grad():
        model(torch.ones(3, 512)).sum().item()  # Under a leader, the followers now have copies.
    expected = [weight.sum().item() for weight in model.parameters()]
    at(model[0], 1), at(model[1], 2)
    assert megabytes_gained(before) == [0, 1, 2]
    with tempfile.TemporaryDirectory() as folder:
        save_file(dict(model.named_parameters()), path := Path(folder, "weights"))
        assert [weight.sum().item() for weight in load_file(path).values()] == expected
    with global_mode(), torch.no_grad():
        model(torch.ones(3, 512))
        at(torch.ones(512, 512), 0).add_(model[0].weight)
    assert megabytes_gained(before) == [0, 1, 2]


# What to_global takes


@case
def what_cannot_be_converted_is_refused():
    class Holder:
        def __init__(self):
            self.model = nn.Linear(2, 2)

    for value, advice in (
        (Holder(), "value.model"),
        (torch.ones(2).numpy(), "from_numpy"),
        (object(), "a module"),
    ):
        with pytest.raises(TypeError, match=f"cannot convert.*{advice}"):
            at(value, 0)
    mixed = {"x": torch.ones(2), "name": "text", "other": (other := object())}
    assert at(mixed, 0)["other"] is other and at(None, 0) is None and at(3, 0) == 3
    with pytest.warns(UserWarning, match=r"Pass value\[0\]\.model"):
        at([Holder()], 0)
    with pytest.warns(UserWarning, match="leaves value.bias as it is.*meta"):
        at(nn.Linear(2, 2, device="meta"), 0)


@case
def a_pipeline_gives_the_same_pictures_from_three_placements():
    pytest.importorskip("diffusers")
    from examples import tiny_models

    def pictures():
        with gm.trace() as log:
            generator = torch.Generator().manual_seed(0)
            return pipe(
                ["a fox", "owls"], generator=generator, num_inference_steps=2, output_type="pt"
            ).images, log

    def counting(name, method):
        def call(*args, **kwargs):
            with gm.trace() as log:
                result = method(*args, **kwargs)
            logs.append((name, log))
            return result

        return call

    pipe, logs = tiny_models.stable_diffusion((32, 32), latent_size=4), []
    pipe.set_progress_bar_config(disable=True)
    expected, _ = pictures()
    shares = {"text_encoder": [1, 0, 0], "unet": [0, 0.5, 0.5], "vae": [0, 0, 1]}
    assert at(pipe, 2) is pipe and pipe.unet.conv_in.weight.placement == on(2)
    at(pipe.text_encoder, 0), at(pipe.unet, 1, 2)
    for name, method in ("text_encoder", "forward"), ("unet", "forward"), ("vae", "decode"):
        setattr(pipe.components[name], method, counting(name, getattr(pipe.components[name], method)))
    with global_mode():
        images, log = pictures()
    same(images, expected, rtol=0, atol=2e-5)
    assert not log.fallbacks and {name for name, _ in logs} == set(shares)
    for name, log in logs:
        assert log.flops and log.own_flops == shares[name][gm.rank()] * log.flops
    with tempfile.TemporaryDirectory() as folder:
        pipe.save_pretrained(folder)
        for name, share in shares.items():
            model = pipe.components[name]
            weights = gm.gather(model.state_dict())
            if gm.rank() == 0:  # transformers writes on no other
                same(type(model).from_pretrained(Path(folder, name)).state_dict(), weights, rtol=0, atol=0)
            held = sum(weight.to_local().nbytes for weight in model.state_dict().values())
            assert held == bool(share[gm.rank()]) * sum(weight.nbytes for weight in weights.values())


# OneFlow's spellings


@case
def oneflows_names():
    x = gm.to_global(torch.arange(6.0), gm.placement.all("cpu"), sbp.split(0))
    assert x.placement == on(0, 1, 2) and x.is_global and not x.is_local
    assert not hasattr(torch.ones(1), "is_global")
    plain, own = torch.ones(1), torch.arange(6.0).chunk(3)[gm.rank()]
    local = gm.to_local({"x": [x, "text"], "plain": plain})
    assert local["plain"] is plain and local["x"][1] == "text" and type(local["x"][0]) is torch.Tensor
    gm.to_local(x, copy=True).zero_()
    assert torch.equal(local["x"][0], own)
    local["x"][0].zero_()
    assert not x.to_local().any()
    with pytest.raises(TypeError, match="state_dict"):
        gm.to_local(nn.Linear(1, 1))


@case
def grad_sbp_lays_out_the_gradient_on_its_way_back():
    whole, seen = torch.randn(4, 6), []
    for layout in sbp.broadcast, sbp.split(1), sbp.partial_sum:
        for convert in [
            lambda h, g=layout: h.to_global(on(1), sbp.broadcast, grad_sbp=g),
            lambda h, g=layout: h.to_global(grad_sbp=g),
            lambda h, g=layout: gm.to_global([h], sbp=sbp.broadcast, grad_sbp=g)[0],
        ]:
            leaf = spread(whole).requires_grad_()
            hidden = leaf * 2
            hidden.register_hook(lambda grad: seen.append((grad.placement, grad.sbp)))
            convert(hidden).square().sum().backward()
            assert seen.pop() == (on(0, 1, 2), (layout,))
            same(leaf.grad, 8 * whole)
    with pytest.raises(gm.LayoutError, match=r"split\(2\) does not fit"):
        leaf.to_global(grad_sbp=sbp.split(2))
    with pytest.raises(TypeError, match="no grad_sbp for a module"):
        gm.to_global(nn.Linear(1, 1), grad_sbp=sbp.broadcast)


@on_ranks(3)
@pytest.mark.parametrize("run", CASES, ids=lambda run: run.__name__)
def test_on_every_rank(run):
    run()


@on_leader(3)
@pytest.mark.parametrize("run", CASES, ids=lambda run: run.__name__)
def test_under_a_leader(run):
    assert world.is_led
    run()


# Only where every rank runs the program


@on_ranks(3)
@pytest.mark.parametrize("ranks", [(0, 1, 2), (2, 0), (1,)])
def test_weights_are_needed_on_the_first_rank_only(ranks):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Dropout())
        model[2].weight, model[2].bias = model[0].weight, nn.Parameter(model[0].weight.data[1])
        model.table = torch.rand(4)
        return model

    def run(model):
        y = model(torch.randn(6, 4)) + model.table
        y.square().sum().backward()
        return y, gradients(model), model.state_dict()

    expected = run(build())
    torch.manual_seed(0)
    with torch.device("cpu" if gm.rank() == ranks[0] else "meta"):
        model, x = build(), torch.ones(3, requires_grad=True)
    weight = model[0].weight
    at(model, *ranks)
    assert model[2].weight is weight and weight.to_local().numel() == 16 * (gm.rank() in ranks)
    with global_mode():
        same(run(model), expected, rtol=1e-4, atol=1e-4)
    at(x, *ranks, layout=sbp.split(0)).square().sum().backward()
    assert x.is_meta or x.grad.tolist() == [2, 2, 2]


@on_ranks(3)
@torch.no_grad()
def test_a_rank_may_record_a_stage_while_another_does_not():
    plain, placed = twins(Residual(), Residual())
    sys.setprofile((lambda *_: None) if gm.rank() == 1 else None)
    try:
        for x in torch.randn(4, 2, 3, 4):
            with global_mode(), gm.trace() as log:
                y = placed(x)
            same(y, plain(x))
    finally:
        sys.setprofile(None)
    assert not log.replays


@on_ranks(3)
def test_weights_on_another_rank_than_the_first_are_refused():
    model = nn.Linear(2, 2, device="cpu" if gm.rank() == 0 else "meta")
    with pytest.raises(gm.LayoutError, match=r"first rank, 1, where value\.bias is on the meta device"):
        at(model, 1, 0)
    assert type(model.weight) is nn.Parameter


@on_ranks(3)
def test_pieces_given_to_to_global_get_a_warning():
    for piece in torch.full((3,), float(gm.rank())), torch.zeros(3 + gm.rank()):
        with pytest.warns(
            UserWarning, match=r"different value\['x'\] on ranks 0 and 1.*from_local"
        ) as caught:
            x = gm.to_global({"x": piece}, on(0, 1, 2), sbp.split(0))["x"]
        assert caught[0].filename == __file__ and x.tolist() == [0, 0, 0]
    torch.manual_seed(gm.rank())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        at(torch.randn(3), 0, 1, 2)
        at(nn.Linear(3, 3), 0, 1, 2, layout=sbp.split(0))
        at(torch.full((3,), float(gm.rank() == 1)), 0, 2, layout=sbp.split(0))
        at(torch.ones(3, device="meta" if gm.rank() else "cpu"), 0, 1, 2, layout=sbp.split(0))
