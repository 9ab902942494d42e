import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, TensorDataset

import globalmode as gm
from globalmode import global_mode, sbp
from tests.core.support import is_plain, own_rows, same, spread
from tests.harness import on_ranks


def network():
    return nn.Sequential(
        nn.Conv1d(2, 4, 3, bias=False),
        nn.BatchNorm1d(4),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(16, 3),
    )


def compare(program, block=global_mode, **tolerances):
    """Run a program in one process and in a block, and return the block's trace."""
    torch.manual_seed(0)
    expected = program()
    torch.manual_seed(0)
    with block(), gm.trace() as log:
        result = program()
    same(result, expected, **({"atol": 2e-5, "rtol": 1e-4} | tolerances))
    return log


OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9),
    "adamw": lambda weights: torch.optim.AdamW(weights, lr=0.01, eps=1e-4),
    "foreach": lambda weights: torch.optim.Adam(weights, lr=0.01, eps=1e-4, foreach=True),
    "fused": lambda weights: torch.optim.Adam(weights, lr=0.01, eps=1e-4, fused=True),
}


@on_ranks(2, 4)
@pytest.mark.parametrize(
    ("optimizer", "weights"),
    [
        *((name, None) for name in OPTIMIZERS),
        ("adamw", sbp.broadcast),
        ("foreach", sbp.split(0)),
        ("fused", sbp.split(0)),
    ],
)
def test_a_loop_with_accumulation_clipping_and_scaling_trains_as_in_one_process(optimizer, weights):
    def program():
        model, losses = network(), []
        if weights is not None and gm.current_global_mode().is_enabled:
            spread(model, weights)
        steps, scaler = OPTIMIZERS[optimizer](model.parameters()), torch.amp.GradScaler("cpu")
        for step in range(3):
            steps.zero_grad(set_to_none=step != 1)
            for rows in 5, 3:  # on four ranks, one has no rows
                loss = F.cross_entropy(model(torch.randn(rows, 2, 6)), torch.randint(3, (rows,)))
                scaler.scale(loss).backward()
                losses.append(loss.item())
            assert weights is not None or all(is_plain(weight.grad) for weight in model.parameters())
            scaler.unscale_(steps)
            losses.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
            scaler.step(steps)
            scaler.update()
        return losses, model.state_dict(), steps.state_dict()["state"]

    log = compare(program)
    assert log.split_fraction > (0.5 if weights == sbp.split(0) else 0.99)


@on_ranks(2)
def test_gradients_are_summed_in_buckets():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(20)))
    reference, x, begun = copy.deepcopy(model), torch.randn(4, 512), []
    reference(x).square().sum().backward()
    with global_mode():
        loss = model(x).square().sum()
        with gm.trace() as log:
            model[0].weight.register_hook(lambda grad: begun.append(len(log.collectives)))
            loss.backward()
    assert begun == [1]  # summing overlaps the backward pass
    assert 1 < len(log.collectives) <= 3
    assert log.bytes_sent == sum(weight.nbytes for weight in model.parameters())
    same([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


@on_ranks(2)
def test_weights_behind_plain_ops_and_shared_gradients():
    def program():
        a, b = (torch.randn(3, 3, requires_grad=True) for _ in range(2))
        x = torch.randn(5, 3, requires_grad=True)
        scale = torch.ones((), requires_grad=True)
        ((x @ (a.t() + b.t()) @ a.exp()).sum() + scale).backward()
        grads = [tensor.grad for tensor in (a, b, x, scale)]
        assert all(map(is_plain, grads))
        return grads

    compare(program)


@on_ranks(2)
def test_hooks_see_whole_gradients():
    def program():
        layer, seen = nn.Linear(3, 2), []
        total = torch.zeros(2, 3)

        def clip(grad):
            total.add_(grad.detach())
            seen.append(total.clone())
            return grad.clamp(-1, 1)

        layer.weight.register_hook(clip)
        layer.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
        layer.register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0].norm()))
        layer(torch.randn(5, 3, requires_grad=True)).square().sum().backward()
        return seen, layer.weight.grad

    compare(program)


@on_ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("layout", [sbp.auto, sbp.split(0)])
def test_checkpointing_recomputes_under_the_block(reentrant, layout):
    def program():
        layer = nn.Linear(4, 4)
        x = torch.randn(5, 3, 4, requires_grad=True)

        def block(h):
            return F.dropout(layer(h + torch.randn(5, 3, 4)).tanh())

        checkpoint(
            block, checkpoint(block, x, use_reentrant=reentrant), use_reentrant=reentrant
        ).sum().backward()
        return x.grad, layer.weight.grad

    assert compare(program, lambda: global_mode(sbp=layout)).split_fraction == 1


@on_ranks(2)
@pytest.mark.parametrize("width", [4, 300])
def test_a_weight_used_both_inside_and_after_a_reentrant_checkpoint(width):
    def program():
        layer, x = nn.Linear(width, width), torch.randn(4, width, requires_grad=True)
        layer(checkpoint(layer, x, use_reentrant=True)).square().sum().backward()
        return layer.weight.grad, layer.bias.grad

    compare(program)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x**3 * scale

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        return grad * 3 * x**2 * scale, (grad * x**3).sum()


@on_ranks(3)
@pytest.mark.filterwarnings("ignore:Using backward")
def test_custom_functions_and_second_derivatives():
    def program():
        layer, scale = nn.Linear(3, 2), torch.tensor(0.5, requires_grad=True)
        x = torch.randn(4, 3, requires_grad=True)
        (slope,) = torch.autograd.grad(Cube.apply(layer(x), scale).sum(), x, create_graph=True)
        for _ in range(2):
            slope.square().mean().backward(create_graph=True)
        assert is_plain(layer.weight.grad)
        return slope, layer.weight.grad, scale.grad

    compare(program)


@on_ranks(2)
def test_autocast_and_its_absence_do_not_share_decisions():
    def program():
        layer, x, results = nn.Linear(8, 8), torch.randn(4, 8), []
        for enabled in True, False, True, False:
            with torch.no_grad(), torch.autocast("cpu", enabled=enabled):
                results.append(layer(x))
        with torch.autocast("cpu"):
            layer(x).float().sum().backward()
        return results, layer.weight.grad

    compare(program, atol=2e-2, rtol=2e-2)


@on_ranks(2)
def test_forward_mode_and_sparse_gradients():
    def program():
        table = nn.Embedding(9, 3, sparse=True)
        rows = table(torch.randint(9, (4, 2)))
        rows.square().sum().backward()
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(rows.detach(), torch.ones(4, 2, 3))
            tangents = [torch.autograd.forward_ad.unpack_dual(dual.sin()).tangent for _ in range(2)]
        return table.weight.grad.to_dense(), tangents

    compare(program)


@on_ranks(2)
@pytest.mark.parametrize("layout", [sbp.auto, sbp.split(0)])
def test_function_transforms(layout):
    def program():
        rows = nn.Linear(4, 4)(torch.randn(5, 4)).detach()
        slope = torch.func.grad(lambda x: (x @ torch.ones(4, 4)).sin().sum())
        return slope(rows), torch.vmap(slope)(rows)

    compare(program, lambda: global_mode(sbp=layout))


@on_ranks(2)
def test_a_failed_backward_pass_leaves_nothing_behind():
    layer, x = nn.Linear(3, 3), torch.ones(4, 3, requires_grad=True)
    failing = x * 1
    failing.register_hook(lambda grad: 1 / 0)
    with global_mode():
        with pytest.raises(ZeroDivisionError):
            layer(failing).sum().backward()
        layer.zero_grad()
        layer(x).sum().backward()
    assert layer.weight.grad.tolist() == [[4.0] * 3] * 3


@on_ranks(2, 3)
def test_accuracy_counts_each_sample_once():
    layer, data = nn.Linear(3, 4), TensorDataset(torch.randn(21, 3), torch.randint(4, (21,)))
    expected = (layer(data.tensors[0]).argmax(1) == data.tensors[1]).sum().item()
    seen = correct = own = 0
    with global_mode():
        for x, y in DataLoader(data, batch_size=4):
            hits = layer(x).argmax(1) == y
            seen, correct = seen + len(hits), correct + hits.sum().item()
            own += len(hits.to_local()) if len(hits) > 1 else 0
    assert (seen, correct, own) == (21, expected, 5 * own_rows(4))


class Noisy(Dataset):
    def __init__(self, rows):
        self.held = {"rows": rows}

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.held["rows"][index] @ torch.eye(3) + torch.rand(3)


@on_ranks(2)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("layout", [sbp.auto, sbp.split(0)])
def test_data_loaders_over_split_tensors(workers, layout):
    def program():
        rows = nn.Linear(3, 3)(torch.randn(6, 3)).detach()
        context = "fork" if workers else None
        loader = DataLoader(
            Noisy(rows), 4, shuffle=True, num_workers=workers, multiprocessing_context=context
        )
        return list(loader)

    compare(program, lambda: global_mode(sbp=layout))
