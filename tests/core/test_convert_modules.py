"""`gm.to_global(module)` keeps what `Module.to` keeps."""

import copy
import io

import pytest
import torch
from torch import nn

import globalmode as gm
from globalmode import global_mode, sbp
from tests.core.support import is_plain, own_rows, same, spread
from tests.harness import on_ranks

LAYOUTS = [sbp.split(0), sbp.broadcast]
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


def compare(scenario, layout):
    """`scenario(convert)` gives with `to_global` what it gives with `Module.to`."""
    torch.manual_seed(0)
    expected = scenario(lambda module: module.to("cpu"))
    torch.manual_seed(0)
    same(scenario(lambda module: spread(module, layout)), expected)


def train(model, x, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        y = model(x)
        (y[0] if isinstance(y, tuple) else y).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.state_dict())


@on_ranks(2)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_hooks_and_their_handles_go_on_working(layout):
    def scenario(convert):
        layer, seen = nn.Linear(4, 3), []
        mask = layer.weight.register_hook(lambda grad: grad * torch.tensor([1.0, 0, 1, 0]))
        layer.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
        convert(convert(layer))
        layer.weight.register_hook(lambda grad: seen.append(grad.clone()))
        for _ in range(2):
            layer(torch.randn(5, 4)).square().sum().backward()
            mask.remove()
        assert len(seen) == 4
        return seen, layer.weight.grad

    compare(scenario, layout)


@on_ranks(3)
@pytest.mark.parametrize("layout", [*LAYOUTS, sbp.partial_sum], ids=str)
def test_gradients_momentum_and_an_unfinished_pass_survive(layout):
    def scenario(convert):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        train(model, torch.randn(5, 4), optimizer)
        model[0](torch.randn(5, 4)).sum().backward()
        model[1].bias.register_hook(lambda grad: grad * 3)
        unfinished = model(torch.randn(5, 4)).square().sum()
        convert(model)
        assert model[1].weight.grad is None
        unfinished.backward()
        grads = [weight.grad.clone() for weight in model.parameters()]
        return grads, train(model, torch.randn(5, 4), optimizer)

    compare(scenario, layout)


@on_ranks(2)
def test_the_first_rank_s_gradient_wins_and_follows_the_layout():
    layer = nn.Linear(2, 4)
    if gm.rank() == 0:
        layer.weight.grad = torch.arange(8.0).view(4, 2)
    else:
        layer.bias.grad = torch.ones(4)
    for layout in sbp.split(0), sbp.split(1):
        spread(layer, layout)
        assert layer.bias.grad is None and layer.weight.grad.sbp == layer.weight.sbp == (layout,)
        same(layer.weight.grad, torch.arange(8.0).view(4, 2))


@on_ranks(2)
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_tensors_stay_the_same_objects_with_their_attributes(context):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LSTM(4, 2))
    model[0].weight.no_decay, model[1].running_mean.note = True, "mean"
    model[0].bias.requires_grad_(False)
    model[1].register_buffer("scale", torch.ones(4, requires_grad=True))
    before = model.state_dict(keep_vars=True)
    with context():
        output, view = model[0](torch.randn(3, 4)), model[0].weight[0]  # noqa: F841
        spread(model)
    for name, tensor in model.state_dict(keep_vars=True).items():
        assert tensor is before[name] and type(tensor) is gm.GlobalTensor and not tensor.is_inference()
    assert (model[0].weight.no_decay, model[1].running_mean.note) == (True, "mean")
    assert not model[0].bias.requires_grad and model[1].scale.requires_grad
    assert isinstance(model[0].weight, nn.Parameter) and not isinstance(model[1].scale, nn.Parameter)
    train(model, torch.randn(3, 4))


@on_ranks(2)
@pytest.mark.parametrize("prepare", [lambda module: module, torch.jit.script], ids=["eager", "scripted"])
def test_layers_converted_one_by_one_stay_tied(prepare):
    def scenario(convert):
        embed, head = nn.Embedding(6, 4), nn.Linear(4, 6, bias=False)
        head.weight = embed.weight
        model, ids = nn.Sequential(prepare(embed), prepare(head)), torch.tensor([[1, 2], [3, 4]])
        output = model(ids)  # noqa: F841
        convert(model[0]), convert(model[1])
        assert model[0].weight is model[1].weight
        return train(model, ids)

    compare(scenario, sbp.split(0))


@on_ranks(2)
def test_stages_that_share_a_buffer_can_go_to_different_ranks():
    stages, mask = [nn.Linear(2, 2), nn.Linear(2, 2)], torch.tensor([1.0, 0])
    for stage in stages:
        stage.register_buffer("mask", mask)
    for rank, stage in enumerate(stages):
        gm.to_global(stage, gm.placement("cpu", [rank]))
    assert [(stage.mask.placement.ranks, stage.mask.tolist()) for stage in stages] == [
        ([0], [1, 0]),
        ([1], [1, 0]),
    ]


@on_ranks(2)
def test_weights_that_a_profile_pins_are_replaced_everywhere():
    def scenario(convert):
        model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(5, 4)
        model[1].weight = model[0].weight
        model[0].weight.register_hook(lambda grad: grad * 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        with torch.profiler.profile(record_shapes=True) as profile:  # noqa: F841
            train(model, x, optimizer)
        unfinished = model(x).sum()
        convert(model[0])
        unfinished.backward()
        assert model[1].weight is model[0].weight and isinstance(model[0].weight, nn.Parameter)
        return train(model, x, optimizer)

    compare(scenario, sbp.split(0))


@on_ranks(2)
@pytest.mark.filterwarnings("ignore:data_parallel")
def test_a_data_parallel_module_notices_that_its_weights_are_split():
    def scenario(convert):
        model, x = gm.data_parallel(nn.Linear(4, 4)), torch.randn(5, 4)
        with global_mode():
            train(model, x)
            return train(convert(model), x)

    compare(scenario, sbp.split(0))


@on_ranks(2)
def test_pieces_of_shared_memory_are_in_shared_memory():
    assert spread(nn.Linear(2, 2).share_memory()).weight.to_local().is_shared()
    assert not spread(nn.Linear(2, 2)).weight.to_local().is_shared()


ALIASES = {
    "same": lambda w: (w, w),
    "transposed": lambda w: (w.t(), w),
    "rows": lambda w: (w, w[1:4]),
    "element": lambda w: (w[2, 1], w),
    "overlapping": lambda w: (w[:4], w[2:]),
}


@on_ranks(3)
@pytest.mark.parametrize("alias", ALIASES)
def test_tensors_that_share_memory_go_on_sharing_it(alias):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = map(nn.Parameter, ALIASES[alias](torch.randn(6, 4)))
            self.register_buffer("third", self.second.data[-1])

        def forward(self, x):
            return x * self.first.sin().sum() + self.second.square().sum()

    def scenario(convert):
        model = convert(Pair())
        if isinstance(model.first, gm.GlobalTensor):
            if alias != "overlapping":
                whole = max(model.parameters(), key=torch.numel)
                assert whole.to_local().numel() == whole.numel() // 3
            gm.to_global(model, gm.placement("cpu", [2, 0]), sbp.split(1))
        model.third.mul_(0.5)
        return train(model, torch.tensor(0.1), torch.optim.SGD(model.parameters(), 1e-3))

    compare(scenario, sbp.split(0))


@on_ranks(2)
def test_neighbours_in_one_buffer_get_the_layout_asked_for():
    whole = torch.randn(4, 6)
    model = spread(nn.ParameterList(whole.chunk(3, dim=1)), sbp.split(1))
    assert [tuple(weight.to_local().shape) for weight in model] == [(4, 1)] * 3
    same(torch.cat(list(model), 1), whole)


class Scaled(nn.Parameter):
    def __new__(cls, data, requires_grad=True):
        self = super().__new__(cls, data, requires_grad)
        self.scale = 3
        return self

    def effective(self):
        return self * self.scale


@on_ranks(2)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.filterwarnings("ignore:torch.compile. a graph runs op by op")
def test_a_parameter_subclass_keeps_its_class_and_is_split(layout):
    class Layer(nn.Linear):
        def forward(self, x):
            return super().forward(x) + x @ self.weight.effective().T + self.weight.view(-1)[:3]

    def scenario(convert):
        layer, x = Layer(4, 3), torch.randn(5, 4)
        layer.weight = Scaled(layer.weight.data)
        twin = copy.deepcopy(convert(layer))
        assert isinstance(layer.weight, Scaled) and isinstance(twin.weight, Scaled)
        with global_mode():
            state = train(layer, x)
            with torch.no_grad():
                outputs = [twin(x), twin(x), torch.compile(twin, backend="aot_eager")(x)]
            outputs += [torch.zeros_like(twin.weight), twin.double()(x.double())]
        for weight in layer.weight, twin.weight:
            assert type(weight) is Scaled or len(weight.to_local()) == (own_rows(3) if layout.dim == 0 else 3)
        return state, outputs

    compare(scenario, layout)


@on_ranks(2)
def test_a_subclass_with_ops_of_its_own_stays_plain_with_the_first_rank_s_value():
    class Tagged(torch.Tensor):
        pass

    layer = nn.Linear(2, 2)
    layer.weight = nn.Parameter(torch.full((2, 2), gm.rank() + 1.0).as_subclass(Tagged))
    spread(layer)
    assert type(layer.weight) is Tagged and layer.weight.tolist() == [[1, 1], [1, 1]]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 2)

    def forward(self, x):
        return self.gru(x[:, None])[0]


def reloaded(module, x):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(module), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@on_ranks(2)
@pytest.mark.parametrize("compile", [lambda m, x: torch.jit.script(m), torch.jit.trace, reloaded])
@pytest.mark.parametrize("recurrent", [False, True])
def test_scripted_modules_train(compile, recurrent):
    def scenario(convert):
        x = torch.randn(5, 4)
        model = compile(Recurrent() if recurrent else nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), x)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        convert(model)
        assert len({type(weight) is gm.GlobalTensor for weight in model.parameters()}) == 1
        return train(model, x, optimizer), model(x)

    compare(scenario, sbp.split(0))
    assert not any(map(is_plain, spread(compile(nn.Linear(2, 2), torch.ones(2))).parameters()))


@on_ranks(2)
def test_a_scripted_twin_follows_its_eager_module():
    layer, x = nn.Linear(2, 2), torch.ones(3, 2)
    twin = torch.jit.script(layer)
    train(spread(layer), x)
    same(twin(x), gm.gather(layer(x)))


@on_ranks(2)
def test_containers_and_children_are_matched_by_name():
    def ordered(items):
        return dict(items[:: -1 if gm.rank() else 1])

    keys = ["a", 1, ("a", 2), frozenset("xyz"), torch.float32]
    converted = spread(ordered([(key, torch.full((4,), i)) for i, key in enumerate(keys)]))
    assert list(converted) == keys[:: -1 if gm.rank() else 1]
    back = gm.gather(converted)
    assert [back[key].tolist() for key in keys] == [[i] * 4 for i in range(5)]

    layers = [("x", nn.Linear(2, 2)), ("y", nn.Linear(2, 2))]
    expected = layers[0][1].weight.detach().clone()
    same(spread(nn.ModuleDict(ordered(layers)))["x"].weight, expected)
    by_object = spread({object(): torch.zeros(2), torch.rand(gm.rank() + 1): torch.ones(2)})
    assert [value.tolist() for value in by_object.values()] == [[0, 0], [1, 1]]


@on_ranks(2)
def test_ranks_that_pass_different_things_all_raise_and_nothing_changes():
    layer, x = nn.Linear(2, 2), torch.ones(2)
    with pytest.raises(gm.LayoutError, match=r"value\['b0'\] is plain on rank 0 and missing on rank 1"):
        spread({"a": layer, f"b{gm.rank()}": x})
    with pytest.raises(gm.LayoutError, match=r"value\[0\] is missing on rank 0"):
        spread([x, x.clone() if gm.rank() else x])
    with pytest.raises(gm.LayoutError, match=r"split\(0\).* on rank 0, but .*split\(1\).* on rank 1"):
        spread(layer, sbp.split(gm.rank()))
    with pytest.raises(gm.LayoutError, match="auto is for global_mode"):
        gm.to_global(layer, sbp=sbp.auto)
    assert all(map(is_plain, layer.parameters()))
