"""A halo involves neighbours alone, and yet an error or a disagreement there reaches every rank."""

import time
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

import globalmode as gm
from globalmode import sbp
from globalmode.comm import world
from globalmode.engine.decompositions import convolution
from tests.comm.test_endings import run  # noqa: F401
from tests.core.support import same, spread
from tests.harness import on_leader, on_ranks
from tests.leader.support import on_each_rank

WIDTHS = {"in a round": 5, "in a transfer of its own": 9000}


def layers(x, count=3):
    weight = torch.linspace(-1, 1, 36, device=x.device).view(2, 2, 3, 3) / 4
    for _ in range(count):
        x = F.conv2d(x, weight, padding=1)
    return x


def picture(width=5):
    return torch.randn(1, 2, 16, width, generator=torch.Generator().manual_seed(0))


@contextmanager
def replaced_kernel(rank, kernel):
    """On that rank `kernel` runs before each convolution."""

    def install():
        def forward(*args, real=convolution._forward):
            if gm.rank() == rank:
                kernel()
            return real(*args)

        convolution._forward = forward

    def restore():
        convolution._forward = convolution._forward.__kwdefaults__["real"]

    on_each_rank(install) if world.is_led else install()
    try:
        yield
    finally:
        on_each_rank(restore) if world.is_led else restore()


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


@on_ranks(4, timeout=60)
def test_the_first_rank_does_not_wait_for_the_last(tmp_path):
    x = spread(picture(), sbp.split(2))
    layers(x, 1)
    if gm.rank() == 3:
        wait_for(tmp_path / "done")
    result = layers(x, 1)
    if gm.rank() == 0:
        (tmp_path / "done").touch()
    same(result, layers(picture(), 1))


@on_ranks(2, timeout=60)
@pytest.mark.parametrize("width", WIDTHS.values(), ids=WIDTHS)
def test_a_piece_is_convolved_before_its_halo_arrives(tmp_path, width):
    x = spread(picture(width), sbp.split(2))
    layers(x, 1)
    with replaced_kernel(0, (tmp_path / "begun").touch):
        if gm.rank() == 1:
            wait_for(tmp_path / "begun")
        same(layers(x, 1), layers(picture(width), 1))


def check_failure(rank, width):
    def fail():
        raise torch.OutOfMemoryError("no room")

    x = spread(picture(width), sbp.split(2))
    for count in 1, 6:
        with replaced_kernel(rank, fail), pytest.raises(torch.OutOfMemoryError, match="no room") as caught:
            layers(x, count).sum().item()
        assert len(getattr(caught.value, "__notes__", ())) <= 1
        same(layers(x), layers(picture(width)))


@on_ranks(4)
@pytest.mark.parametrize("width", WIDTHS.values(), ids=WIDTHS)
@pytest.mark.parametrize("rank", [0, 2])
def test_one_ranks_error_is_raised_by_all(rank, width):
    check_failure(rank, width)


@on_leader(4)
@pytest.mark.parametrize("width", WIDTHS.values(), ids=WIDTHS)
@pytest.mark.parametrize("rank", [0, 1, 3])
def test_one_ranks_error_is_raised_by_the_leader(rank, width):
    check_failure(rank, width)


@on_ranks(4)
def test_a_module_can_be_called_again_after_only_some_ranks_finished_its_first_call():
    class Net(torch.nn.Module):
        def forward(self, x):
            return layers(x, 2)

    def fail():
        raise torch.OutOfMemoryError("no room")

    net, x = Net(), spread(picture(), sbp.split(2))
    with gm.global_mode():
        with replaced_kernel(0, fail), pytest.raises(torch.OutOfMemoryError):
            net(x).sum().item()
        for _ in range(3):
            same(net(x), layers(picture(), 2))


MISTAKES = {
    "one layer fewer": lambda x: layers(x, 2),
    "no layer": lambda x: x,
    "another window": lambda x: F.avg_pool2d(x, 5, 1, 2),
    "a window past the neighbours": lambda x: F.avg_pool2d(x, (11, 1), 1, (5, 0)),
    "other values": lambda x: layers(x + 1),
}


@on_ranks(4)
@pytest.mark.parametrize("width", WIDTHS.values(), ids=WIDTHS)
@pytest.mark.parametrize("rank", [1, 3])
def test_ranks_that_disagree(rank, width):
    x = spread(picture(width), sbp.split(2))
    for mistake in MISTAKES.values():
        with pytest.raises(gm.RankMismatchError, match="halo of"):
            (mistake if gm.rank() == rank else layers)(x).sum().item()
        same(layers(x), layers(picture(width)))


@pytest.mark.parametrize(
    ("ending", "error"), [("sys.exit()", "RankMismatchError"), ("os._exit(1)", "RankLostError")]
)
def test_a_neighbour_that_ends(run, ending, error):  # noqa: F811
    script = f"""
        x = gm.to_global(torch.ones(1, 1, 8), gm.placement("cpu"), gm.sbp.split(2))
        if gm.rank() == 3:
            {ending}
        for _ in range(5):
            x = torch.nn.functional.avg_pool1d(x, 3, 1, 1)
    """
    codes, outputs = run(4, script)
    assert all(codes[:3]) and all(error in output and "rank 3" in output for output in outputs[:3]), outputs
