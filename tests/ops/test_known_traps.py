"""Inputs on which other distributed tensors have given wrong answers."""

import torch
from torch import arange, nn

import globalmode as gm
from globalmode import sbp
from tests.harness import on_ranks
from tests.ops.compare import spread


@on_ranks(2)
def test_mean_of_uneven_rows():
    assert spread(arange(12.0).view(3, 4), sbp.split(0)).mean().item() == 5.5
    row = spread(arange(4.0).view(1, 4), sbp.split(0))
    assert (row.mean().item(), row.mean(0).tolist()) == (1.5, [0, 1, 2, 3])


@on_ranks(2, 3)
def test_a_number_is_added_to_a_partial_sum_once():
    total = spread(arange(10), sbp.split(0)).sum()
    assert total.sbp == (sbp.partial_sum,)
    assert (total.item(), (total + 10).item(), (total + torch.tensor(10)).item()) == (45, 55, 55)
    total += 10
    assert total.item() == 55


@on_ranks(2)
def test_an_outer_product_of_split_vectors_keeps_the_batch():
    steps, frequencies = spread(arange(3.0), sbp.split(0)), spread(arange(8.0), sbp.split(0))
    table = steps[:, None] * frequencies[None]
    assert table.sbp == (sbp.split(0),)
    assert torch.equal(gm.gather(table), arange(3.0).outer(arange(8.0)))


@on_ranks(2)
def test_a_kernel_that_conjugates_lazily_inside():
    x = torch.randn(3, 4, 4, dtype=torch.complex128)
    for layout in (sbp.split(0), sbp.split(1), sbp.broadcast):
        torch.testing.assert_close(gm.gather(torch.linalg.pinv(spread(x, layout))), torch.linalg.pinv(x))


@on_ranks(4)
def test_views_across_the_cuts():
    x = arange(96.0).view(12, 8)
    assert torch.equal(gm.gather(spread(x, sbp.split(1)).view(16, 6)), x.view(16, 6))
    x = arange(6 * 256.0).view(6, 256)
    with gm.trace() as log:
        flat = spread(x, sbp.split(0)).flatten() + 1
    assert (flat.sbp, len(flat.to_local())) == ((sbp.split(0),), [512, 512, 256, 256][gm.rank()])
    assert torch.equal(gm.gather(flat), x.flatten() + 1)
    assert not log.fallbacks


@on_ranks(2, 3)
def test_accuracy_counts_every_sample_once():
    model, x, labels = nn.Linear(4, 3), torch.randn(21, 4), torch.randint(3, (21,))
    seen, correct = 0, 0
    with gm.global_mode(), torch.no_grad():
        for batch, truth in zip(x.split(4), labels.split(4)):
            hits = model(batch).argmax(1) == truth
            seen, correct = seen + torch.ones_like(hits).sum(), correct + hits.sum()
    assert isinstance(correct, gm.GlobalTensor)
    assert (int(seen), int(correct)) == (21, int((model(x).argmax(1) == labels).sum()))


@on_ranks(2)
def test_a_weight_made_outside_inference_mode_is_transposed_inside():
    weight, x = torch.randn(3, 4), torch.randn(5, 4)
    for layout in (sbp.broadcast, sbp.split(0), sbp.split(1)):
        parameter = nn.Parameter(spread(weight, layout))
        with torch.inference_mode():
            result = spread(x, sbp.split(0)) @ parameter.t()
        torch.testing.assert_close(gm.gather(result), x @ weight.t())
