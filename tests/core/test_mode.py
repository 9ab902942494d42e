import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import globalmode as gm
from globalmode import global_mode, sbp
from tests.core.support import is_plain, own_rows, same, spread
from tests.harness import on_ranks

PATTERN = torch.ones(5, 3)
SOURCES = {
    "randn": lambda: torch.randn(5, 7),
    "rand": lambda: torch.rand((5, 2), dtype=torch.float64),
    "randint": lambda: torch.randint(9, (5, 2)),
    "randperm": lambda: torch.randperm(5),
    "normal": lambda: torch.normal(1.0, 2.0, (5,)),
    "generator": lambda: torch.randn(5, 7, generator=torch.Generator().manual_seed(3), device="cpu"),
    "zeros": lambda: torch.zeros(size=(5, 2)),
    "ones": lambda: torch.ones(5, dtype=torch.bool),
    "full": lambda: torch.full((5, 2), 7),
    "empty": lambda: torch.empty(5, 2).uniform_(),
    "empty_strided": lambda: torch.empty_strided((5, 20), (1, 5)).normal_(),
    "arange": lambda: torch.arange(5),
    "arange with a step": lambda: torch.arange(1, 0, -0.2),
    "arange by name": lambda: torch.arange(start=2, end=12, step=2, dtype=torch.int16),
    "linspace": lambda: torch.linspace(0, 1, 5),
    "logspace": lambda: torch.logspace(0, 1, 5),
    "eye": lambda: torch.eye(5),
    "window": lambda: torch.hann_window(5),
    "tensor": lambda: torch.tensor([[1, 2]] * 5),
    "as_tensor": lambda: torch.as_tensor(np.arange(5)),
    "randn_like": lambda: torch.randn_like(PATTERN),
    "new_full": lambda: PATTERN.new_full((5,), 2),
    "to": lambda: PATTERN.to("cpu", torch.float64),
    "cpu": lambda: PATTERN.cpu(),
}


@on_ranks(1, 3)
@pytest.mark.parametrize("source", SOURCES)
def test_source_ops_give_the_block_s_layout_and_one_process_s_values(source):
    torch.manual_seed(0)
    expected, state = SOURCES[source](), torch.get_rng_state()
    for layout in sbp.split(0), sbp.broadcast:
        torch.manual_seed(0)
        with global_mode(gm.placement("cpu"), layout), gm.trace() as log:
            x = SOURCES[source]()
        assert x.sbp == (layout,) and not log.collectives
        assert len(x.to_local()) == (own_rows(5) if layout.dim == 0 else 5)
        assert torch.equal(torch.get_rng_state(), state)
        same(x, expected)


@on_ranks(2)
def test_split_constants_allocate_only_the_piece():
    with global_mode(gm.placement("cpu"), sbp.split(0)):
        made = [torch.empty(1000), torch.zeros(1000), torch.full((1000,), 2.0), torch.arange(1000.0)]
    assert [x.to_local().untyped_storage().nbytes() for x in made] == [2000] * 4


@on_ranks(2)
def test_source_ops_at_the_edges():
    with global_mode(gm.placement("cpu"), sbp.split(1)):
        assert torch.ones(4).sbp == torch.tensor(1.0).sbp == (sbp.broadcast,)
        leaf = torch.ones(2, 4, requires_grad=True)
        (leaf * leaf).sum().backward()
        assert leaf.is_leaf and leaf.grad.sbp == (sbp.split(1),) and leaf.grad.sum().item() == 16
        assert is_plain(torch.empty(2, 2, device="meta"))
        assert is_plain(torch.eye(2).to_sparse())
        assert leaf.device == torch.device("cpu")
    with global_mode(gm.placement("cpu"), sbp.partial_sum):
        ones = torch.ones(3)
    assert ones.sbp == (sbp.partial_sum,) and ones.tolist() == [1, 1, 1]


@on_ranks(2)
def test_every_spelling_of_the_block():
    everyone, first = gm.placement("cpu"), gm.placement("cpu", [0])
    assert not gm.current_global_mode().is_enabled
    with global_mode(True, placement=everyone, sbp=[sbp.split(0)]):
        with global_mode(False):
            assert is_plain(torch.ones(2)) and not gm.current_global_mode().is_enabled
        with pytest.raises(KeyError), global_mode(first, sbp=sbp.broadcast):
            assert torch.ones(2).placement == first
            raise KeyError
        with global_mode():
            assert gm.current_global_mode().sbp == (sbp.auto,)
        current = gm.current_global_mode()
        assert (current.is_enabled, current.placement, current.sbp) == (True, everyone, (sbp.split(0),))

        seen = []
        thread = threading.Thread(
            target=lambda: seen.extend([gm.current_global_mode().is_enabled, torch.ones(2)])
        )
        thread.start()
        thread.join()
        assert not seen[0] and is_plain(seen[1])
    assert is_plain(torch.ones(2))

    @global_mode(everyone, sbp.broadcast)
    def recursive(depth):
        return recursive(depth - 1) if depth else torch.ones(2)

    @global_mode(everyone, sbp.split(0))
    def generator():
        yield torch.ones(2)

    steps = generator()
    assert recursive(2).sbp == (sbp.broadcast,) and next(steps).sbp == (sbp.split(0),)
    assert not gm.current_global_mode().is_enabled


@on_ranks(2)
def test_bad_blocks_are_refused():
    with pytest.raises(gm.LayoutError, match="one sbp per axis"):
        global_mode(gm.placement("cpu", [[0, 1]]), sbp.split(0))
    with pytest.raises(gm.LayoutError, match="'split' is not an sbp"):
        global_mode(gm.placement("cpu"), "split")
    with pytest.raises(gm.PlacementError, match="not a placement"):
        global_mode("cuda")
    with pytest.raises(TypeError, match=r"@global_mode\(\)"):
        global_mode(lambda: None)


@on_ranks(2)
def test_weights_and_optimizer_state_stay_plain_under_an_explicit_split():
    with global_mode(gm.placement("cpu"), sbp.split(0)):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to("cpu", torch.float64)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(6, 4, dtype=torch.float64)).square().sum().backward()
        optimizer.step()
    state = [value for entry in optimizer.state.values() for value in entry.values()]
    assert all(map(is_plain, [*model.state_dict().values(), *state]))


HEAVY = {
    "linear": lambda: (nn.Linear(4, 3), torch.randn(3, 5, 4)),
    "convolution": lambda: (nn.Conv2d(2, 3, 3), torch.randn(3, 2, 5, 5)),
    "transposed convolution": lambda: (nn.ConvTranspose1d(2, 3, 3), torch.randn(3, 2, 5)),
    "embedding": lambda: (nn.Embedding(9, 4), torch.randint(9, (3, 5))),
    "matmul": lambda: (lambda x: torch.ones(5, 5) @ x, torch.randn(3, 5, 4)),
    "einsum": lambda: (lambda x: torch.einsum("ij,bjk->bik", torch.ones(5, 5), x), torch.randn(3, 5, 4)),
    "attention": lambda: (lambda x: F.scaled_dot_product_attention(x, x, x), torch.randn(3, 2, 5, 4)),
    "flattened": lambda: (
        lambda x: torch.addmm(torch.ones(2), x.view(-1, 4), torch.ones(4, 2)).view(3, 5, 2),
        torch.randn(3, 5, 4),
    ),
    "encoder layer": lambda: (
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(),
        torch.randn(3, 5, 4),
    ),
    "lstm": lambda: (lambda x, lstm=nn.LSTM(4, 3, batch_first=True): lstm(x)[0], torch.randn(3, 5, 4)),  # noqa: B008
}


@on_ranks(2, 4)
@pytest.mark.parametrize("work", HEAVY)
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_heavy_work_splits_the_batch_with_no_traffic(work, grad_mode):
    function, x = HEAVY[work]()
    with grad_mode():
        expected = function(x)
        for _ in range(2):  # the second call takes the fast path
            with global_mode(), gm.trace() as log:
                y = function(x)
            # In training, the CPU's LSTM has a workspace whose size the ranks tell each other.
            assert not log.fallbacks and log.bytes_sent <= (64 if work == "lstm" else 0)
            assert y.sbp == (sbp.split(0),) and len(y.to_local()) == own_rows(3)
            same(y, expected, atol=1e-5, rtol=1e-5)


@on_ranks(2)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("padding", [[0, 0, 1, 1], [0, 1, 0, 0]])
def test_an_encoder_s_padded_positions_hold_what_they_hold_in_one_process(padding):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)).eval(), torch.randn(3, 4, 8)
    nn.init.normal_(encoder.norm.bias)
    mask = torch.tensor([[0, 0, 0, 0], padding, [0, 0, 0, 1]]).bool()
    for grad_mode in torch.no_grad, torch.enable_grad:
        with grad_mode():
            expected = encoder(x, src_key_padding_mask=mask)
            with global_mode():
                y = encoder(x, src_key_padding_mask=mask)
        assert len(y.to_local()) == own_rows(3)
        same(y, expected)


@on_ranks(2)
def test_one_sample_is_not_cut_up():
    with global_mode(), gm.trace() as log:
        flat = torch.randn(1, 6, 4).view(-1, 4)
        assert is_plain(flat @ torch.ones(4, 4)) and is_plain(nn.Conv1d(2, 2, 1)(torch.ones(2, 5)))
    assert log.flops == 2 * 6 * 4 * 4 + 2 * 10 * 2 and log.split_fraction == 0


@on_ranks(2)
def test_cuda_means_the_cpu_when_the_launcher_says_so():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOBALMODE_DEVICE", "cpu")
        with global_mode():
            layer = nn.Linear(2, 2).cuda().to("cuda:1")
            y = layer(torch.ones(4, 2, device=0).cuda(0)).to(device="cuda").cuda()
    assert y.device.type == "cpu" and len(y.to_local()) == 2


@on_ranks(2)
def test_a_missing_gpu_is_one_clear_error():
    if torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    with global_mode(), pytest.raises(gm.PlacementError, match="--device cpu"):
        torch.ones(2).cuda()


@on_ranks(2)
def test_a_model_that_differs_between_ranks_names_the_cure():
    torch.manual_seed(gm.rank())
    layer = nn.Linear(3, 3)
    torch.manual_seed(0)
    x = spread(torch.ones(4, 3))
    for _ in range(2):
        with pytest.raises(gm.RankMismatchError, match="to_global"):
            layer(x)
    assert gm.to_global(layer)(x).shape == (4, 3)


@on_ranks(2)
@pytest.mark.parametrize(
    "use",
    [
        lambda x, own: x * float(own + 1),
        lambda x, own: x + torch.full((3,), own),
        lambda x, own: x[:, own],
        lambda x, own: [x + 1, x + 2][own],
        lambda x, own: [x + 1, x + 2][own].exp(),
        lambda x, own: x[:, np.array([own])],
        lambda x, own: x.masked_fill(x > 0, own + 1),
    ],
)
def test_host_data_that_differs_is_caught_by_the_next_read(use):
    x = spread(torch.ones(4, 3))
    use(x, 0).tolist()
    with pytest.raises(gm.RankMismatchError):
        use(x, gm.rank()).tolist()


@on_ranks(2)
def test_uninitialised_memory_that_is_never_read_raises_no_alarm():
    garbage = torch.full((4, 2, 2), float(gm.rank()))
    x = spread(torch.ones(4, 2, 2))
    assert torch.baddbmm(garbage, x, x, beta=0).view_as(garbage).sum().item() == 32
    assert garbage.copy_(x).sum().item() == 16
