"""How programs start and end on a machine with GPUs."""

import json
import sys

import pytest

from tests import simulated_cuda
from tests.launch.support import globalmode, write

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


@pytest.fixture
def launch(tmp_path):
    def launch(source, *words, **options):
        write(tmp_path / "script.py", source)
        variables = simulated_cuda.environment(gpus=4) | {"NCCL_DEBUG": "INFO"}
        return globalmode(*words, "script.py", cwd=tmp_path, **variables, **options)

    return launch


def test_a_script_chooses_its_gpus_and_allocator_in_its_first_lines(launch):
    result = launch(
        """
        import json, os
        os.environ["CUDA_VISIBLE_DEVICES"] = "2,3"
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        import torch
        from tests.simulated_cuda.runtime import machine

        with torch.no_grad():
            torch.nn.Linear(2, 2)(torch.ones(4, 2)).tolist()
            was_started = machine.visible is not None
            y = torch.nn.Linear(2, 2).cuda()(torch.randn(4, 2, device="cuda"))
        facts = [was_started, list(machine.contexts), machine.allocator_settings, y.tolist()]
        os.write(1, json.dumps(facts).encode() + b"\\n")
        """,
        *("run", "-n", 2, "--all-output"),
    )
    assert result.returncode == 0, result.stderr
    first, second = sorted(map(json.loads, result.stdout.splitlines()))
    assert first[:3] == [False, [2], "expandable_segments:True"]
    assert second == [False, [3], *first[2:]]
    assert "100% of the arithmetic split" in result.stderr and "Warning" not in result.stderr
    assert result.stderr.count("NCCL communicator destroyed") == 2


def test_a_model_that_is_on_the_first_gpu_before_the_block_is_used_there(launch):
    result = launch(
        """
        import torch
        import globalmode as gm

        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2).requires_grad_(False).to("cuda")
        torch.cuda.manual_seed(1)
        expected = model(torch.randn(4, 2, device="cuda"))
        torch.cuda.manual_seed(1 + gm.rank())
        with gm.global_mode():
            y = model(torch.randn(4, 2, device="cuda"))
        assert y.to_local().shape == (2, 2)
        torch.testing.assert_close(gm.gather(y).cpu(), expected.cpu())
        """,
        "--nproc-per-node=2",
        command=TORCHRUN,
    )
    assert result.returncode == 0, result.stderr
    assert 'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))' in result.stderr


def test_the_scripts_process_groups_come_and_go_without_ours(launch):
    result = launch(
        """
        import torch
        import torch.distributed as dist
        import globalmode as gm

        torch.cuda.manual_seed(5)
        x = gm.to_global(torch.arange(4), gm.placement("cuda"), gm.sbp.split(0))
        assert torch.cuda.initial_seed() == 5 and x.device.index == gm.rank()
        assert dist.get_backend() == "cpu:gloo,cuda:nccl"
        assert isinstance(dist.group.WORLD._get_backend(x.device), dist.ProcessGroupNCCL)
        dist.destroy_process_group()
        assert x.tolist() == [0, 1, 2, 3]
        dist.init_process_group("nccl")
        dist.all_reduce(x.to_local())
        dist.destroy_process_group()
        assert x.tolist() == [2, 4, 2, 4]
        """,
        *("run", "-n", 2, "--all-output"),
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("NCCL communicator destroyed") == 4 and "WARNING" not in result.stderr


def test_after_a_failure_every_rank_aborts_nccl(launch):
    """Rank 0 ends well, and learns only then that rank 1 has not."""
    result = launch(
        """
        import torch
        import torch.distributed as dist
        import globalmode as gm

        dist.init_process_group("nccl")
        x = gm.to_global(torch.arange(4), gm.placement("cuda"), gm.sbp.split(0))
        dist.all_reduce(gm.gather(x))
        assert gm.rank() == 0, "bad input"
        """,
        *("run", "-n", 2, "--all-output"),
    )
    assert result.returncode == 1 and "AssertionError: bad input" in result.stderr
    assert result.stderr.count("NCCL communicator aborted") == 4, result.stderr
