"""The leader's processes: how they start, fail and end, and what the script sees of them."""

import json
import os
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch

from tests import simulated_cuda
from tests.launch.support import finish, globalmode, started, state, wait_until, write

PYTHON = {"command": [sys.executable]}

# Scripts that write `pids` name their followers there.
FOLLOWERS = """
import json, os, pathlib

def followers():
    found = pathlib.Path("/proc/self/task").glob("*/children")
    return sorted(int(pid) for file in found for pid in file.read_text().split())

def announce():
    pathlib.Path("draft").write_text(json.dumps(followers()))
    os.rename("draft", "pids")
"""

pytestmark = pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="needs Linux's /proc")


@pytest.fixture
def script(tmp_path):
    write(tmp_path / "family.py", FOLLOWERS)
    return lambda source: write(tmp_path / "script.py", source)


def announced(process, folder):
    wait_until((folder / "pids").exists, process)
    return json.loads((folder / "pids").read_text())


def sockets_of(pid):
    """The local addresses of a process's TCP sockets, as the kernel spells them."""
    links = {os.readlink(file) for file in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [Path(f"/proc/{pid}/net/{name}").read_text() for name in ("tcp", "tcp6")]
    rows = [row.split() for table in tables for row in table.splitlines()]
    return {row[1].partition(":")[0] for row in rows if f"socket:[{row[9]}]" in links}


@pytest.fixture
def temporary():
    """DataLoader's workers make sockets in it, for whose names a path under `tmp_path` can be too long."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def test_the_script_sees_one_ordinary_process(script, tmp_path, temporary):
    script("""
        import atexit, multiprocessing, os, sys, threading
        import torch
        from family import announce

        class Data(torch.utils.data.Dataset):
            loads = multiprocessing.Value("i", 0)
            def __len__(self):
                return 8
            def __getitem__(self, i):
                with self.loads.get_lock():
                    self.loads.value += 1
                return made[i] + 1

        assert not [name for name in os.environ if "RANK" in name or "WORLD" in name or "MASTER" in name]
        assert not torch.distributed.is_initialized() and threading.active_count() == 1
        net = torch.nn.Linear(2, 2)
        with torch.no_grad():
            made = net(torch.randn(8, 2))
        rows = torch.cat([net(batch) for batch in torch.utils.data.DataLoader(Data(), 4, num_workers=2)])
        assert torch.allclose(rows, net(made + 1)) and Data.loads.value == 8
        atexit.register(lambda: print("at exit", rows.shape[0], rows.isfinite().all().item()))
        threading.Timer(0.3, lambda: print("in a thread", len(net(made).tolist()))).start()
        announce()
        print(os.getpid(), input())
        os.chdir("/")
    """)
    options = {"cwd": tmp_path, "TMPDIR": temporary, "GLOO_SOCKET_IFNAME": "eth0"}
    with started("run", "-n", 3, "--report", "page.html", "script.py", **options) as process:
        followers = announced(process, tmp_path)
        assert len(followers) == 2 and not list(temporary.glob("globalmode*"))
        assert set.union(*map(sockets_of, [process.pid, *followers])) == {"0100007F"}
        result = finish(process, "typed\n")
    assert sorted(result.stdout.splitlines()) == [f"{process.pid} typed", "at exit 8 True", "in a thread 8"]
    assert result.returncode == 0 and result.stderr.count("\n") == 1
    assert "3 ranks, 100% of the arithmetic split" in result.stderr
    assert "net(made)" in (tmp_path / "page.html").read_text()
    assert not any(map(state, followers))


TRAINING = """
    import torch
    from family import announce

    net = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    try:
        for step in range(10**9):
            optimizer.zero_grad()
            net(torch.randn(64, 64)).square().mean().backward()
            optimizer.step()
            if step == 9:
                announce()
    finally:
        torch.save(net.state_dict(), "saved.pt")
"""


@pytest.mark.parametrize(
    ("number", "expected"),
    [
        (signal.SIGKILL, ["RankLostError", "Rank 2 was killed by SIGKILL"]),
        (signal.SIGSTOP, ["RankTimeoutError", "after 5 s", "--timeout"]),
    ],
)
def test_a_follower_dies_or_stalls_and_the_script_saves_its_weights(number, expected, script, tmp_path):
    script(TRAINING)
    with started("run", "-n", 3, "--timeout", 5, "script.py", cwd=tmp_path) as process:
        followers = announced(process, tmp_path)
        os.kill(followers[-1], number)
        result = finish(process)
    assert result.returncode == 1 and all(text in result.stderr for text in expected), result.stderr
    assert "globalmode/leader" not in result.stderr and 'script.py", line' in result.stderr
    assert all(weight.isfinite().all() for weight in torch.load(tmp_path / "saved.pt").values())
    assert not any(map(state, followers))


def test_a_script_that_outlives_a_follower_gets_no_summary(script, tmp_path):
    script("""
        import os, torch
        from family import followers

        os.kill(followers()[0], 9)
        try:
            torch.nn.Linear(4, 4)(torch.ones(4, 4)).sum().item()
        except RuntimeError as error:
            print(type(error).__name__)
    """)
    result = globalmode("run", "-n", 2, "script.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "RankLostError\n"), result.stderr
    assert "a follower failed" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_follower_outlives_the_leader(number, script, tmp_path):
    script(TRAINING)
    with started("run", "-n", 2, "script.py", cwd=tmp_path) as process:
        followers = announced(process, tmp_path)
        process.send_signal(number)
        result = finish(process)
    assert result.returncode == -number
    wait_until(lambda: not any(map(state, followers)))
    if number == signal.SIGINT:
        assert result.stderr.endswith("KeyboardInterrupt\n") and len(torch.load(tmp_path / "saved.pt")) == 4


def test_start_and_stop_can_be_called_again(script, tmp_path):
    script("""
        import os, queue, signal, threading
        import pytest, torch
        import globalmode as gm
        from family import followers

        net, x = torch.nn.Linear(4, 4), torch.randn(6, 4)
        expected, environment, threads = net(x), dict(os.environ), torch.get_num_threads()
        decorated = gm.global_mode()(lambda: net(x))
        jobs, results = queue.Queue(), queue.Queue()

        def work():
            while jobs.get():
                results.put(net(x))

        gm.start(2)
        first, y = followers(), net(x).detach()
        row = y[1]
        threading.Thread(target=work, daemon=True).start()
        gm.start(2)
        assert followers() == first and y.sbp == decorated().sbp == (gm.sbp.split(0),)
        gm.stop()
        assert not followers() and gm.world_size() == 1 and type(net(x)) is torch.Tensor
        assert (environment, threads) == (os.environ, torch.get_num_threads())
        assert torch.allclose(net(y), net(expected))

        with gm.start(3, device="cpu"), gm.trace() as log:
            row.zero_()
            zeroed = expected.index_fill(0, torch.tensor(1), 0)
            assert torch.allclose(net(y.cuda()) + net(x), net(zeroed) + expected, atol=1e-6)
            jobs.put(True)
            lost = results.get()
            assert lost.placement.ranks == [0, 1, 2] and log.own_flops * 3 == log.flops
            os.kill(followers()[0], signal.SIGKILL)
            for _ in range(2):
                with pytest.raises(gm.RankLostError, match="SIGKILL"):
                    lost.tolist()
            gm.start(2)
            assert torch.allclose(net(x), expected) and torch.allclose(y, zeroed)
            with pytest.raises(gm.GlobalModeError, match="ranks that have ended"):
                lost.tolist()
        assert not followers()
        for bad in {"ranks": 0}, {"ranks": "2"}, {"device": "cuda:0"}, {"device": "cuda"}:
            with pytest.raises(gm.PlacementError, match="start"):
                gm.start(**bad)
    """)
    result = globalmode("script.py", cwd=tmp_path, **PYTHON)
    assert result.returncode == 0 and not result.stderr, result.stderr


def test_check_compares_the_followers_copies(script, tmp_path):
    script("""
        import ctypes, torch

        net = torch.nn.Linear(64, 64)
        pointer = net.weight.data_ptr()
        net(torch.ones(4, 64))
        ctypes.memset(pointer, 0, 4)
        print(net(torch.zeros(4, 64)).sum().item())
    """)
    result = globalmode("check", "-n", 2, "script.py", cwd=tmp_path)
    assert result.returncode == 1 and "is stale" in result.stderr and "DIFFERENT" in result.stdout


@pytest.mark.parametrize("gpus", ["1,2,3", "2"])
def test_gpus(gpus, script, tmp_path):
    script(f"""
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = "{gpus}"
        import torch
        import globalmode as gm
        from tests.simulated_cuda.runtime import machine

        @gm.op(rule="n _ -> n _")
        def gpu_of(x):
            from tests.simulated_cuda.runtime import machine
            return torch.full_like(x, machine.visible[x.device.index])

        torch.set_grad_enabled(False)
        nn = torch.nn
        layers = nn.Linear(4, 600), nn.Dropout(), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 1)
        net = nn.Sequential(*layers).cuda()

        def run():
            torch.manual_seed(0)
            return [net(torch.randn(3, 4, device="cuda:0")) for _ in range(5)]

        expected = run()
        with gm.start(3), gm.trace() as log:
            assert torch.cuda.device_count() == 1
            results = run()
            print(gpu_of(results[0]).flatten().tolist())
        torch.testing.assert_close(gm.gather(results), expected)
        assert log.replays, log.refusals
        assert torch.cuda.device_count() == {gpus.count(",") + 1}, torch.cuda.device_count()
        assert machine.contexts == {{{gpus[0]}}}, machine.contexts
    """)
    result = globalmode("script.py", cwd=tmp_path, **PYTHON, **simulated_cuda.environment(gpus=4))
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == ([1, 2, 3] if "," in gpus else [2, 2, 2])


def test_the_check_for_real_gpus():
    check = partial(globalmode, "-m", "tests.gpu.leader", cwd=Path(__file__).parents[2], **PYTHON)
    assert "the check passed" in (result := check("cpu", 6)).stdout, result.stderr
    # The stand-in has no backward pass. Its memory cannot be watched, so weights are sent at every call.
    result = check("cuda", 0, **simulated_cuda.environment(gpus=2))
    assert "the values are right" in result.stdout, result.stderr
