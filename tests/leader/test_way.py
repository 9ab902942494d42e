"""Which way a script runs."""

import sys

import pytest
from globalmode_rewriter import rewrite_source

from globalmode.launch.job import Cluster, Job, LaunchError
from globalmode.launch.way import with_way
from tests.launch.support import globalmode, write

PLAIN = "import torch\nprint(torch.ones(2))\n"
OWN_RANKS = "import torch.distributed as dist\ndist.init_process_group()\n"
BY_HAND = "from globalmode import global_mode\n"

LED = {
    "an ordinary script": {"script.py": PLAIN},
    "one that imports setuptools": {"script.py": "import setuptools\n" + PLAIN},
    "a syntax error": {"script.py": "def ("},
    "a module with ranks of its own": {"script.py": "import helper", "helper.py": OWN_RANKS},
    "a rewritten module": {"script.py": "import helper", "helper.py": "import globalmode.script as gms"},
    "a module that is not imported": {"script.py": PLAIN, "other.py": BY_HAND},
    "a rewritten script": {"script.py": rewrite_source(PLAIN).source.decode()},
    "gm.start": {"script.py": "import globalmode as gm\ngm.start()"},
    "start by another name": {
        "script.py": "import app",
        "app.py": "from globalmode import start as go\ngo()",
    },
}
ON_EVERY_RANK = {
    "its own process group": {"script.py": OWN_RANKS},
    "Trainer": {"script.py": "from transformers import Trainer\nTrainer()"},
    "by hand": {"script.py": BY_HAND + "thread.start()"},
    "skip-file": {"script.py": "# globalmode: skip-file\n" + PLAIN},
    "the first release's entry": {
        "script.py": "import globalmode.script as g\ng.enter_global_mode(__name__)"
    },
    "by hand, far down": {
        "script.py": "from pack.inner import f",
        "pack/inner.py": "def f():\n    from . import deep",
        "pack/deep/__init__.py": "from ..leaf import *",
        "pack/leaf.py": BY_HAND,
    },
}


@pytest.mark.parametrize("name", [*LED, *ON_EVERY_RANK])
def test_the_table(name, tmp_path, monkeypatch):
    for file, source in (LED | ON_EVERY_RANK)[name].items():
        write(tmp_path / file, source)
    monkeypatch.chdir(tmp_path)
    for target in {"target": "script.py"}, {"target": "script", "is_module": True}:
        assert with_way(Job(**target)).is_led == (name in LED)
        assert with_way(Job(**target, way="leader")).is_led
        for options in {"way": "every-rank"}, {"all_output": True}, {"cluster": Cluster(machines=2)}:
            assert not with_way(Job(**target, **options)).is_led


def test_flags_that_contradict_each_other():
    with pytest.raises(LaunchError, match="--leader does not go with --all-output"):
        with_way(Job("script.py", way="leader", all_output=True))


def test_an_import_by_hand_that_shows_too_late(tmp_path):
    write(tmp_path / "script.py", "import importlib\nimportlib.import_module('hel' + 'per')")
    write(tmp_path / "helper.py", BY_HAND)
    result = globalmode("run", "-n", 1, "script.py", cwd=tmp_path)
    assert result.returncode == 1 and "helper.py imports globalmode" in result.stderr
    assert "--every-rank" in result.stderr


TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


@pytest.mark.parametrize(
    ("words", "command", "runs"),
    [
        (["--nproc-per-node=2"], TORCHRUN, 1),
        (["run", "-n", 2, "--all-output"], None, 1),
        (["run", "-n", 2, "--every-rank"], None, 2),
    ],
    ids=["torchrun", "all output", "every rank"],
)
def test_a_rewritten_script_leads_under_any_launcher_unless_told_otherwise(words, command, runs, tmp_path):
    source = """
        import os, torch
        y = torch.nn.Linear(2, 2)(torch.ones(4, 2))
        os.close(os.open(f"{os.getpid()}.ran", os.O_CREAT))
        with open("log", "a") as log:
            has_group = torch.distributed.is_initialized()
            print(y.sbp, y.placement.ranks, "RANK" in os.environ, has_group, file=log)
    """
    script = write(tmp_path / "script.py", source)
    script.write_bytes(rewrite_source(script.read_bytes()).source)
    result = globalmode(*words, "script.py", cwd=tmp_path, **({"command": command} if command else {}))
    assert result.returncode == 0, result.stderr
    assert len(list(tmp_path.glob("*.ran"))) == runs
    assert (tmp_path / "log").read_text() == f"(split(0),) [0, 1] {runs > 1} {runs > 1}\n"
