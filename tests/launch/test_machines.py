"""Two machines, as two network namespaces joined by a virtual cable and by nothing else."""

import os
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from globalmode.launch.job import Cluster, LaunchError
from globalmode.launch.launcher import machines
from globalmode.launch.launcher.machines import Machines
from tests.launch.support import COMMAND, finish, started, state, wait_until, write

ADDRESSES = ["10.77.0.1", "10.77.0.2"]


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True, timeout=30)


@pytest.fixture
def hosts():
    if not shutil.which("ip"):
        pytest.skip("network namespaces need the ip command (iproute2)")
    names = [f"globalmode-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as cleanup:
        try:
            for name in names:
                ip("netns", "add", name)
                cleanup.callback(ip, "netns", "delete", name)
            ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "cable", "netns", names[1])
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.strip()}")
        for name, address in zip(names, ADDRESSES):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for link in ("lo", "cable"):
                ip("-n", name, "link", "set", link, "up")
        yield names


def results(processes):
    """Torch's store warns that it found no name for an address, since these machines have no DNS."""
    finished = list(map(finish, processes))
    for result in finished:
        result.stderr = re.sub(r".*The hostname of the client socket.*\n", "", result.stderr)
    return finished


@contextmanager
def on_both(hosts, folder, source, *options, ranks=(1, 1)):
    """There is no shared disk: at one path, each machine sees a folder of its own."""
    (folder / "home").mkdir()
    enter = (
        'mount --no-mtab --bind . ../home && cd ../home && exec "$@"'  # ip keeps a command's mounts private
    )
    with ExitStack() as stack:
        processes = []
        for index, host in enumerate(hosts):
            script = write(folder / str(index) / "script.py", source)
            flags = ["--nnodes", 2, "--node-rank", index, "--rdzv-endpoint", f"{ADDRESSES[0]}:29400"]
            words = ["run", "-n", ranks[index], *flags, *options, "script.py"]
            command = ["ip", "netns", "exec", host, "sh", "-c", enter, "sh", *COMMAND]
            processes.append(stack.enter_context(started(*words, cwd=script.parent, command=command)))
        yield processes


def test_two_machines_compute_what_one_process_does(hosts, tmp_path):
    source = """
        import torch
        scale = hash("shared") % 1000 + 1
        model = torch.nn.Linear(3, 1, bias=False).requires_grad_(False)
        model.weight.fill_(scale)
        y = model(torch.arange(18.0).reshape(6, 3)) / scale
        print(y.flatten().tolist())
        torch.save(y, "y.pt")
        """
    with on_both(hosts, tmp_path, source, "--report", "out.html", ranks=(1, 2)) as processes:
        first, second = results(processes)
    assert (first.returncode, first.stdout) == (0, "[3.0, 12.0, 21.0, 30.0, 39.0, 48.0]\n"), first.stderr
    assert first.stderr.startswith("globalmode: 3 ranks, 100% of the arithmetic split")
    assert (second.returncode, second.stdout, second.stderr) == (0, "", "")
    assert (tmp_path / "0/out.html").read_text().count(">33%<") == 3
    assert [(tmp_path / machine / "y.pt").exists() for machine in "01"] == [True, False]


def test_failure_on_one_machine_is_shown_on_both(hosts, tmp_path):
    source = """
        import time, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            raise KeyError("mine")
        time.sleep(1000)
        """
    with on_both(hosts, tmp_path, source) as processes:
        first, second = results(processes)
    assert first.returncode == second.returncode == 1
    assert first.stderr.endswith(second.stderr)
    assert second.stderr.startswith("globalmode: rank 1 failed:\n") and second.stderr.endswith("'mine'\n")


def test_reading_back_without_a_shared_disk_is_an_ordinary_error(hosts, tmp_path):
    source = """
        import torch
        torch.save(torch.ones(2), "x.pt")
        print(torch.load("x.pt"))
        """
    with on_both(hosts, tmp_path, source) as processes:
        first, second = results(processes)
    assert first.returncode == second.returncode == 1
    assert first.stderr.startswith("globalmode: rank 1 failed:\n")
    assert first.stderr.endswith("FileNotFoundError: [Errno 2] No such file or directory: 'x.pt'\n")


def test_cut_link_ends_both_machines(hosts, tmp_path):
    source = """
        import os, time, torch, globalmode as gm
        x = gm.to_global(torch.ones(4), gm.placement("cpu"), gm.sbp.split(0))
        for step in range(5000):
            (x + step).tolist()
            open(f"{os.getpid()}.pid", "w").close()
            time.sleep(0.05)
        """
    with on_both(hosts, tmp_path, source, "--timeout", 5) as processes:
        wait_until(lambda: len(list(tmp_path.glob("*/*.pid"))) == 2, processes[0])
        ip("-n", hosts[1], "link", "set", "cable", "down")
        both = results(processes)
    for result, other in zip(both, (1, 0)):
        assert result.returncode == 1
        assert result.stderr.count("Traceback") <= 1
        assert result.stderr.endswith(f"lost contact with machine {other}; the run was stopped.\n")
    assert not any(state(path.stem) for path in tmp_path.glob("*/*.pid"))


def test_machines_that_do_not_fit_together(monkeypatch):
    monkeypatch.setattr(machines, "LEAST_JOIN_SECONDS", 0)

    def join(count, index, seconds):
        with pytest.raises(LaunchError) as caught:
            Machines(Cluster(count, index, "127.0.0.1", port), 1, seconds)
        return str(caught.value)

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "needs a free port" in join(2, 0, 0.1)
    assert f"cannot reach machine 0 at 127.0.0.1:{port}" in join(2, 1, 0.1)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(join, 3, 0, 5)
        assert "--nnodes is 2 here and 3 on machine 0" in join(2, 1, 5)
        assert "no machine with --node-rank 2 joined" in join(3, 1, 0.1)
        assert "already has --node-rank 1" in join(3, 1, 5)
        assert "no machine with --node-rank 2 joined" in first.result()
