import json
import math
import re
import sys

import pytest

from globalmode.cli import main
from globalmode.launch.job import Cluster, Job, LaunchError
from globalmode.leader import processes
from tests.launch.support import globalmode, write

LISTENING = """
import os

def listening(pid):
    '''The addresses, in the kernel's hexadecimal, on which a process accepts connections.'''
    folder, sockets = f"/proc/{pid}/fd", set()
    for name in os.listdir(folder):
        try:
            sockets.add(os.readlink(f"{folder}/{name}"))
        except OSError:
            pass
    tables = [path for path in ("/proc/net/tcp", "/proc/net/tcp6") if os.path.exists(path)]
    rows = [line.split() for path in tables for line in open(path)]
    return [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ranks_share_a_start_and_speak_once(tmp_path):
    write(tmp_path / "code/sockets.py", LISTENING)
    write(tmp_path / "random.py", "raise ImportError('the working folder is not on the path of a script')")
    write(
        tmp_path / "code/script.py",
        """
        import json, logging, os, random, sys, warnings
        import numpy as np, torch
        import globalmode as gm
        from sockets import listening

        print("printed")
        os.system("echo from a child")
        print("progress 100%", file=sys.stderr)
        warnings.warn("careful")
        logging.error("logged")
        facts = {
            "same": [hash("text"), random.random(), np.random.rand(), torch.rand(1).item()],
            "argv": sys.argv,
            "stdin": sys.stdin.read(),
            "threads": torch.get_num_threads(),
            "world": gm.world_size(),
            "listening": listening(os.getpid()) + listening(os.getppid()),
        }
        json.dump(facts, open(f"rank{gm.rank()}.json", "w"))
        """,
    )
    arguments = ["code/script.py", "-n", "7", "--report", "--", "two words", "-m", "--help", ""]
    command = [sys.executable, "-P", "-m", "globalmode"]
    result = globalmode("run", "-n", 3, *arguments, cwd=tmp_path, input="typed\n", command=command)

    assert (result.returncode, result.stdout) == (0, "printed\nfrom a child\n"), result.stderr
    for text in ("progress 100%", "UserWarning: careful", "ERROR:root:logged", "globalmode: 3 ranks"):
        assert result.stderr.count(text) == 1
    assert len(result.stderr.splitlines()) == 5  # the warning takes two
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(3)]
    assert [facts["stdin"] for facts in ranks] == ["typed\n", "", ""]
    for facts in ranks:
        assert facts["same"] == ranks[0]["same"]
        assert (facts["argv"], facts["world"]) == (arguments, 3)
        assert facts["threads"] <= max(1, processes.cores() // 3)
        assert len(facts["listening"]) >= 2
        assert set(facts["listening"]) == {"0100007F"}


def test_module_and_exit_status_are_as_under_python(tmp_path):
    write(tmp_path / "tool/__init__.py", "")
    write(
        tmp_path / "tool/main.py",
        """
        import atexit, sys
        atexit.register(print, "at exit")
        print(__name__, __package__, sys.argv[1:])
        print("usage: no such mode", file=sys.stderr)
        sys.exit(7)
        """,
    )
    result = globalmode("run", "-n2", "-m", "tool.main", "-q", "--", "x", cwd=tmp_path)
    assert result.returncode == 7
    assert result.stdout == "__main__ tool ['-q', '--', 'x']\nat exit\n"
    assert result.stderr == "usage: no such mode\n"


def test_script_with_its_own_process_group(tmp_path):
    write(
        tmp_path / "ddp.py",
        """
        import os, torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        rank = dist.get_rank()
        assert rank == int(os.environ["LOCAL_RANK"]) and dist.get_backend() == "gloo"
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([[rank + 1.0]])).sum().backward()
        os.write(1, f"rank {rank} of {dist.get_world_size()}: {model.module.weight.grad.item()}\\n".encode())
        dist.barrier()
        dist.destroy_process_group()
        """,
    )
    result = globalmode("run", "-n", 2, "--all-output", "-q", "ddp.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == ["rank 0 of 2: 1.5", "rank 1 of 2: 1.5"]
    assert "arithmetic" not in result.stderr


@pytest.mark.parametrize(
    ("first_lines", "distinct"),
    [
        ("import accelerate; accelerate.PartialState(cpu=True)", 2),
        ("import globalmode; torch.distributed.barrier()", 1),
    ],
    ids=["own ranks", "own ranks and globalmode"],
)
def test_a_script_that_manages_its_own_ranks_keeps_its_random_state(first_lines, distinct, tmp_path):
    write(
        tmp_path / "script.py",
        f"""
        import json, random, numpy as np, torch
        {first_lines}
        draws = [None, None]
        torch.distributed.all_gather_object(draws, [random.random(), np.random.rand(), torch.rand(1).item()])
        print([len(set(pair)) for pair in zip(*draws)])
        """,
    )
    result = globalmode("run", "-n", 2, "script.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, f"{[distinct] * 3}\n"), result.stderr


# Without a leader, each rank sends its half of y: 8 x 256 floats in all. A leader gets one half, and has sent
# the weights and four rows.
@pytest.mark.parametrize(("way", "moved"), [("--every-rank", "8.19 kB"), ("--leader", "72.7 kB")])
def test_summary_and_report_of_a_split_run(way, moved, tmp_path):
    write(
        tmp_path / "a<b>.py",
        """
        import torch

        @torch.library.custom_op("mine::odd", mutates_args=())
        def odd(x: torch.Tensor) -> torch.Tensor:
            return x.flip(0)

        model = torch.nn.Linear(64, 256).cuda()
        with torch.no_grad():
            y = model(torch.ones(8, 64, device="cuda"))
            z = odd(y)  # <script>alert(1)</script>
        print(z.shape)
        """,
    )
    result = globalmode(
        "run", "-n", 2, way, "--device", "cpu", "--report", "out.html", "a<b>.py", cwd=tmp_path
    )
    assert (result.returncode, result.stdout) == (0, "torch.Size([8, 256])\n"), result.stderr
    assert re.fullmatch(
        rf"globalmode: 2 ranks, 100% of the arithmetic split, {moved} moved, "
        r"1 fallback \(mine\W+odd\S* at a<b>.py:10\). The busiest rank did 50% of the arithmetic.\n",
        result.stderr,
    )
    page = (tmp_path / "out.html").read_text()
    assert page.count(">50%<") == 2
    assert "z = odd(y)  # &lt;script&gt;" in page
    assert "<script" not in page and "a<b>" not in page
    assert {path.name for path in tmp_path.iterdir()} - {"__pycache__"} == {"a<b>.py", "out.html"}


def test_a_rewritten_scripts_modules_are_replayed_and_the_report_says_which_are_not(tmp_path):
    write(
        tmp_path / "steps.py",
        """
        import torch

        class Block(torch.nn.Linear):
            def forward(self, x):
                with torch.autocast("cuda", enabled=False):
                    y = super().forward(x.cuda()).relu() + torch.arange(4, device="cuda")
                return y.softmax(-1).exp() * (2 + torch.cuda.current_device())

        class Outer(torch.nn.Sequential):
            def forward(self, x):
                seen["<b>"] += 1
                return self[0](x)

        model, seen = Outer(Block(4, 4)), {"<b>": 0}
        print(round(sum(model(torch.randn(4, 4)).log().sum().item() for _ in range(12)), 1), seen["<b>"])
        """,
    )
    result = globalmode("run", "-n", 2, "--device", "cpu", "--report", "out.html", "steps.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, f"{12 * (4 + 16 * math.log(2)):.1f} 12\n"), result.stderr
    page = (tmp_path / "out.html").read_text()
    assert re.search(r'<td>Block</td><td class="number">[1-9]', page)
    assert "<td>Outer</td><td>it changes seen</td><td>steps.py:15</td>" in page


def test_summary_points_at_a_loop_over_single_items(tmp_path):
    write(
        tmp_path / "loop.py",
        """
        import torch
        model = torch.nn.Linear(16, 16)
        def embed(item):
            return model(item[None])
        for item in torch.ones(20, 16):
            embed(item)
        """,
    )
    result = globalmode("run", "-n", 2, "--fuse", "loop.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    (line,) = result.stderr.splitlines()
    assert "0% of the arithmetic split" in line
    assert "loop.py:4, called from loop.py:6 (20 calls); if items come one at a time, gm.map" in line


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("run", "name a script or a module"),
        ("run -m", "name a script or a module"),
        ("run missing.py", "there is no script 'missing.py'"),
        ("check missing.py", "there is no script 'missing.py'"),
        ("run .", "no __main__.py"),
        ("run -m no_such_module.x", "no module named 'no_such_module.x'"),
        ("run -m missing.py", "Leave out -m"),
        ("run -n 0 a.py", "1 or more, not '0'"),
        ("run -n -2 a.py", "1 or more, not '-2'"),
        ("run -n two a.py", "1 or more, not 'two'"),
        ("run --timeout nan a.py", "positive number of seconds, not 'nan'"),
        ("run --device cuda a.py", "use --device cpu"),
        ("run --report nowhere/out.html a.py", "cannot write --report nowhere/out.html"),
        ("run --report . a.py", "is a folder"),
        ("run --report a.py a.py", "would overwrite the script"),
        ("run --nnodes 2 a.py", "needs --node-rank"),
        ("run --nnodes 2 --node-rank 2 --rdzv-endpoint 127.0.0.1:1 a.py", "--node-rank 2 does not fit"),
        ("run --nnodes 2 --node-rank 0 --rdzv-endpoint 127.0.0.1:x a.py", "needs HOST:PORT"),
        ("check -n 1 a.py", "Use -n 2"),
        ("check --tolerance -1 a.py", "0 or more"),
        ("check --ignore ( a.py", "not a regular expression"),
        ("check --keep . a.py", "exists already"),
        ("", "name a command"),
    ],
)
def test_bad_command_line(words, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    script = write(tmp_path / "a.py", "open('ran', 'w')")
    try:
        status = main(words.split())
    except SystemExit as stop:
        status = stop.code
    assert status == 2
    assert expected in capsys.readouterr().err.splitlines()[-1]
    assert list(tmp_path.iterdir()) == [script]


def test_default_number_of_ranks(monkeypatch):
    monkeypatch.setattr(processes, "cores", lambda: 64)
    assert Job("a.py").local_ranks(gpus=8) == 8
    assert Job("a.py").local_ranks(gpus=0) == 4
    assert Job("a.py", device="cpu").local_ranks(gpus=8) == 4
    assert Job("a.py", ranks=3).local_ranks(gpus=8) == 3
    monkeypatch.setattr(processes, "cores", lambda: 2)
    assert Job("a.py").local_ranks(gpus=0) == 2


def test_endpoints():
    assert Cluster.from_flags(2, 1, "first:1234") == Cluster(2, 1, "first", 1234)
    assert Cluster.from_flags(2, 0, "[::1]") == Cluster(2, 0, "::1", 29400)
    assert Cluster.from_flags(1, 0, "first:1234").host == "127.0.0.1"
    with pytest.raises(LaunchError):
        Cluster.from_flags(2, 0, ":1234")


@pytest.mark.parametrize("words", [["rewrite", "a.py"], ["run", "missing.py"], ["check", "--help"]])
def test_torch_is_not_imported_without_need(words, tmp_path):
    write(tmp_path / "a.py", "import torch\nprint(torch.ones(2))\n")
    result = globalmode(*words, cwd=tmp_path, PYTHONPROFILEIMPORTTIME=1)
    imported = re.findall(r"\| +(\S+)$", result.stderr, re.MULTILINE)
    assert "Traceback" not in result.stderr
    assert "globalmode.cli" in imported
    assert "torch" not in imported
