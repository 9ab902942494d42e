"""What scripts do with a model. Each takes `shard`, and has to give the same with it as without."""

import copy
import io
import pickle

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS = 6  # enough for programs, and for weights to be gathered ahead
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


class Block(nn.Module):
    def __init__(self, width=10):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 14), nn.Linear(14, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Language(nn.Module):
    """Tied weights, a table that is sliced, and a weight that is read outside its module."""

    def __init__(self, call=lambda block, x: block(x)):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(13, 10), nn.Parameter(torch.randn(1, 16, 10))
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(3)), nn.Linear(10, 13, bias=False)
        self.head.weight, self.call = self.tokens.weight, call

    def forward(self, ids):
        x = self.tokens(ids) + self.positions[:, : ids.shape[1]]
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x) + x @ self.tokens.weight.T / 9


def loss_of(model, rows=5, length=4):
    ids = torch.randint(13, (rows, length))
    return F.cross_entropy(model(ids).flatten(0, 1).float(), ids.roll(1, 1).flatten())


def train(model, optimizer=None, loss=loss_of, before_step=lambda: None, steps=STEPS):
    optimizer = optimizer or torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.01, 0.9)
    seen = []
    for _ in range(steps):
        optimizer.zero_grad()
        value = loss(model)
        value.backward()
        seen.append((value.detach(), before_step()))
        optimizer.step()
    return seen, dict(model.state_dict()), [p.grad for p in model.parameters()]


@scenario
def inference(shard):
    model = shard(Language().eval())
    with torch.inference_mode():
        return [model(torch.randint(13, (rows, n))) for rows in (5, 2, 1) for n in (4, 4, 4, 4, 4, 6, 7, 3)]


@scenario
def training(shard):
    return train(shard(Language()))


@scenario
def few_rows_and_changing_lengths(shard):
    model, lengths = shard(Language()), iter([3, 4, 5, 6, 7, 8, 3, 9] * 3)
    return [train(model, loss=lambda m, n=n: loss_of(m, n, next(lengths)), steps=8)[:2] for n in (1, 2, 6)]


def _with_optimizer(name, **options):
    def run(shard):
        model = shard(Language())
        optimizer = getattr(torch.optim, name)(model.parameters(), **options)
        return train(model, optimizer), optimizer.state_dict()["state"]

    SCENARIOS["-".join([name, *options])] = run


for _options in {}, {"foreach": True}, {"fused": True}:
    _with_optimizer("AdamW", eps=1e-3, **_options)
_with_optimizer("SGD", momentum=0.9, fused=True)
_with_optimizer("Adagrad", eps=1e-2, fused=True)
_with_optimizer("Adafactor")
_with_optimizer("RMSprop", eps=1e-1, centered=True)


@scenario
def optimizer_from_before(shard):
    model = Language()
    optimizer = torch.optim.Adagrad(model.parameters(), eps=1e-2)
    train(model, optimizer, steps=1)
    return train(shard(model), optimizer), optimizer.state_dict()["state"]


class Listed(torch.optim.Optimizer):
    """It has its state from the start, also in a list. For vectors the state is a bare tensor."""

    def __init__(self, weights):
        super().__init__(weights := list(weights), {})
        self.pairs = [(p, torch.zeros_like(p)) for p in weights]
        self.state.update({p: {"sum": total} if p.ndim > 1 else total for p, total in self.pairs})

    @torch.no_grad()
    def step(self):
        for p, total in self.pairs:
            p.sub_(total.add_(p.grad), alpha=0.003)


@scenario
def state_and_gradients_that_the_script_holds(shard):
    model = Language()
    optimizer = Listed(model.parameters())
    loss_of(model).backward()
    grads = [p.grad for p in model.parameters()]
    loss_of(shard(model)).backward()
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    return grads, optimizer.state_dict()["state"]


@scenario
def clipping(shard):
    model = shard(Language())

    def clip():
        nn.utils.clip_grad_value_(model.parameters(), 0.3)
        return nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    return train(model, before_step=clip)


@scenario
def scaling(shard):
    """One element of one rank's slice overflows, and no rank may take that step."""
    results = []
    for fused in False, True:
        model, scaler = shard(Language()), torch.amp.GradScaler("cpu", 4.0)
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, fused=fused)
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of(model)).backward()
            if step == 1:
                model.blocks[0].up.weight.grad[-1, -1] = torch.inf
            scaler.step(optimizer)
            scaler.update()
        results += [scaler.get_scale(), dict(model.state_dict())]
    return results


@scenario
def micro_batches(shard):
    def loss(model):
        for _ in range(2):
            loss_of(model).backward()
        return loss_of(model) + 0.01 * sum(p.square().sum() for p in model.parameters())

    return train(shard(Language()), loss=loss)


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a, self.b = nn.Linear(base.in_features, 2, False), nn.Linear(2, base.out_features, False)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


@scenario
def frozen_with_lora(shard):
    model = shard(Language().requires_grad_(False))
    for block in model.blocks:
        block.up = Lora(block.up)
    trained = copy.deepcopy(train(model)[:2]), train(shard(model))[0]
    for block in model.blocks:
        block.up.base.weight.data += block.up.b.weight.data @ block.up.a.weight.data
        block.up = block.up.base
    return trained, loss_of(model)


@scenario
def moving_averages(shard):
    plain = copy.deepcopy(model := Language())
    twin = copy.deepcopy(shard(model))
    averaged = torch.optim.swa_utils.AveragedModel(
        model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
    )

    def update():
        averaged.update_parameters(model)
        for p, first, second in zip(model.parameters(), plain.parameters(), twin.parameters()):
            first.data.lerp_(p.data, 0.5)
            second.data = 0.5 * second.data + 0.5 * p.data
        return [loss_of(each).detach() for each in (plain, twin, averaged)]

    return train(model, before_step=update)


@scenario
def checkpointing(shard):
    calls = [lambda b, x, r=r: checkpoint(b, x, use_reentrant=r) for r in (False, True)]
    return [train(shard(Language(call))) for call in calls]


@scenario
def autocast(shard):
    def loss(model):
        with torch.autocast("cpu", torch.bfloat16):
            return loss_of(model)

    model = shard(Language())
    model.blocks[0].requires_grad_(False)
    return train(model, loss=loss)[:2]


@scenario
def half_and_double(shard):
    model = shard(Language()).double()
    return train(model)[0], loss_of(model.half().float())


@scenario
def hooks_and_second_derivatives(shard):
    model, seen = shard(Language()), []
    model.blocks[0].up.weight.register_hook(lambda grad: grad * 2)
    model.blocks[1].up.weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.sum()))

    def loss(model):
        grads = torch.autograd.grad(loss_of(model), list(model.blocks[2].parameters()), create_graph=True)
        return loss_of(model) + 0.01 * sum(grad.square().sum() for grad in grads)

    return train(model, loss=loss), seen


@scenario
def saving_and_loading(shard):
    model = shard(Language(call=None))
    model.call = nn.Module.__call__
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
    train(model, optimizer)
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    assert weights["head.weight"].data_ptr() == weights["tokens.weight"].data_ptr()
    other = shard(Language())
    resumed = torch.optim.AdamW(other.parameters())
    other.load_state_dict(weights)
    resumed.load_state_dict(state)
    return weights, train(other, resumed), pickle.loads(pickle.dumps(model.blocks))[0].up.weight


@scenario
def initialising_and_reading(shard):
    model = shard(Language())
    for p in model.parameters():
        nn.init.trunc_normal_(p, std=0.3) if p.ndim != 2 else nn.init.orthogonal_(p)
    with torch.no_grad():
        model.tokens.weight[3].zero_()
        model.blocks[0].up.weight[:, 2] = 1
    weight = model.blocks[1].up.weight
    weight.detach().numpy()[0] += 1
    reads = (
        weight.abs().max(),
        weight[2, 3].item(),
        weight.T[1].tolist(),
        model.head.weight[torch.tensor([7, 1])],
    )
    return reads, train(model), repr(model.blocks[2].down.bias.detach().round())


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        parametrizations = nn.utils.parametrizations
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.PReLU(8))
        self.mix = nn.Sequential(
            parametrizations.weight_norm(nn.Conv2d(8, 8, 1, groups=2)),
            nn.GroupNorm(2, 8),
            nn.ConvTranspose2d(8, 8, 2),
        )
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.1, batch_first=True)
        self.recurrent, self.head = (
            nn.LSTM(8, 6, batch_first=True),
            parametrizations.spectral_norm(nn.Linear(6, 2)),
        )

    def forward(self, images):
        x = self.mix(self.stem(images)).flatten(2).mT
        x = self.layer(torch.cat([self.token.expand(len(x), -1, -1), x], 1))
        return self.head(self.recurrent(x)[0][:, -1])


@scenario
def many_kinds_of_layer(shard):
    model = shard(Vision().to(memory_format=torch.channels_last))
    trained = train(model, loss=lambda model: model(torch.randn(6, 3, 4, 4)).square().mean())
    with torch.no_grad():
        return trained, [model.eval()(torch.randn(4, 3, 4, 4)) for _ in range(STEPS)]


@scenario
def weights_that_share_memory(shard):
    model = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6))
    model[2].weight = nn.Parameter(model[0].weight.detach().T)
    return train(shard(model), loss=lambda model: model(torch.randn(6, 6)).square().mean())


@scenario
def tables(shard):
    model = shard(
        nn.ModuleList(
            [nn.Embedding(13, 6, max_norm=1.0), nn.EmbeddingBag(13, 6), nn.Embedding(13, 6, sparse=True)]
        )
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return train(model, optimizer, lambda m: sum(t(torch.randint(13, (4, 3))).square().sum() for t in m))[:2]


@scenario
def compiled(shard):
    model = shard(Language())
    return train(torch.compile(model, backend="aot_eager"), steps=3)
