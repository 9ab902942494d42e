"""A block's device in compiled code, on the simulated device."""

import torch

import globalmode as gm
from globalmode import global_mode, sbp
from tests.compiling.support import all_compiled
from tests.devices import on_devices


@on_devices(2)
def test_source_ops_draw_on_the_host_and_end_on_the_blocks_device():
    def function(x):
        return x.to("sim:0") + torch.randn(5, 3)

    x = torch.randn(5, 3)
    torch.manual_seed(1)
    expected = x + torch.randn(5, 3)
    torch.manual_seed(1)
    with all_compiled(), global_mode(gm.placement("sim"), sbp.split(0)):
        result = torch.compile(function, backend="aot_eager", fullgraph=True)(x)
    assert (result.placement, result.sbp) == (gm.placement("sim"), (sbp.split(0),))
    torch.testing.assert_close(gm.gather(result).cpu(), expected)
