"""Whole programs, under the real commands, beside what they do under `python`."""

import importlib.util
import json
import re
import shutil
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from globalmode.script import importing, project
from tests.launch.support import globalmode, write

SCRIPTS = Path(__file__).parent / "scripts"
NUMBER = re.compile(r"(-?\d+\.\d+(?:e-?\d+)?)")
ANSWERS = "first\n0.1\n0.05\n"


def python(*words, **options):
    return globalmode(
        *words, command=[sys.executable], PYTHONDONTWRITEBYTECODE=1, OMP_NUM_THREADS=1, **options
    )


def torchrun(*words, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]]
    return python("-m", "torch.distributed.run", *address, "--nproc-per-node", 2, *words, **options)


def assert_same_text(actual, expected):
    actual, expected = NUMBER.split(actual), NUMBER.split(expected)
    assert actual[::2] == expected[::2]
    np.testing.assert_allclose(np.array(actual[1::2], float), np.array(expected[1::2], float), atol=3e-5)


def assert_same_files(actual, expected):
    names = [sorted(path.relative_to(root) for path in root.rglob("*.*")) for root in (actual, expected)]
    assert names[0] == names[1] != []
    for name in names[0]:
        if name.suffix == ".pt":
            torch.testing.assert_close(torch.load(actual / name), torch.load(expected / name))
        elif name.suffix == ".png":
            assert np.array_equal(Image.open(actual / name), Image.open(expected / name))
        else:
            assert_same_text((actual / name).read_text(), (expected / name).read_text())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    done = python(SCRIPTS / "training.py", cwd=folder, input=ANSWERS)
    assert done.returncode == 3, done.stderr
    return folder, done


REWRITTEN = ["under torchrun", "under python", "with the older entry call, under torchrun"]


@pytest.mark.parametrize("way", ["--leader", "--every-rank", *REWRITTEN])
def test_an_ordinary_script(way, trained, tmp_path):
    folder, expected = trained
    work, copy = tmp_path / "work", tmp_path / "copy"
    work.mkdir()
    if way.startswith("--"):
        done = globalmode("run", "-n", 3, way, SCRIPTS / "training.py", cwd=work, input=ANSWERS)
        assert done.returncode == 3 and "did not recognise" not in done.stderr, done.stderr
        assert not re.search(r"\b0% of the arithmetic", done.stderr)
    else:
        source = shutil.copytree(SCRIPTS, tmp_path / "source")
        if "older" in way:
            entry = "import globalmode.script as gms\ngms.enter_global_mode(__name__)\n"
            (source / "training.py").write_text(entry + (SCRIPTS / "training.py").read_text())
        assert globalmode("rewrite", source, "-o", copy, cwd=work).returncode == 0
        launch = torchrun if "torchrun" in way else python
        done = launch(copy / "training.py", cwd=work, input=ANSWERS)
        assert done.returncode == 3 or re.search(r"exitcode\s*: 3", done.stderr), done.stderr
    assert_same_text(done.stdout, expected.stdout)
    assert_same_files(work, folder)
    assert done.stderr.count("rate 0.1 loss") == 1 and done.stderr.count("progress:   0%") == 2


def test_a_script_that_hard_codes_cuda_runs_on_cpu_ranks(tmp_path):
    source = (SCRIPTS / "hard_coded_cuda.py").read_text()
    on_cpu = re.sub(r'"cuda(:0)?"', '"cpu"', source).replace(".cuda", ".cpu")
    on_cpu = on_cpu.replace(".pin_memory()", "").replace(", pin_memory=True", "")
    expected = python(write(tmp_path / "one" / "script.py", on_cpu), cwd=tmp_path / "one")
    done = globalmode("run", "-n", 2, "--device", "cpu", SCRIPTS / "hard_coded_cuda.py", cwd=tmp_path)
    assert done.returncode == expected.returncode == 0, done.stderr
    assert_same_text(done.stdout, expected.stdout)


FACTS = """
    import json, pickle, sys
    class Mine: pass
    pickle.dumps(Mine())
    spec = __spec__ and __spec__.name
    print(json.dumps([__name__, __file__, __package__, spec, __doc__, sys.argv, sys.path[0]]))
    sys.exit(4)
"""


@pytest.mark.parametrize("way", ["--leader", "--every-rank"])
@pytest.mark.parametrize("target", [["pkg/tool.py"], ["-m", "pkg.tool"], ["-m", "pkg"]])
def test_a_program_sees_what_it_sees_under_python(target, way, tmp_path):
    write(tmp_path / "pkg" / "__init__.py", "with open('imports.log', 'a') as f: f.write('x')")
    for name in "tool.py", "__main__.py":
        write(tmp_path / "pkg" / name, FACTS)
    expected = python(*target, "-n", "a b", cwd=tmp_path)
    done = globalmode("run", "-n", 2, way, *target, "-n", "a b", cwd=tmp_path)
    assert (done.returncode, json.loads(done.stdout)) == (4, json.loads(expected.stdout)), done.stderr
    if "-m" in target:
        assert (tmp_path / "imports.log").read_text() == "xx"


def test_tracebacks_keep_their_lines_and_columns(tmp_path):
    write(tmp_path / "main.py", "import layers\nopen('a', 'w').close(); layers.Net()(1)\n")
    layers = """
        import torch

        class Net(torch.nn.Module):
            def forward(self, x):
                return torch.Tensor([1.0]), x / 0, 2
    """
    write(tmp_path / "layers.py", layers)
    expected = python("main.py", cwd=tmp_path)
    done = globalmode("run", "-n", 2, "main.py", cwd=tmp_path)
    assert done.returncode == 1 and "~~^~~" in expected.stderr and expected.stderr in done.stderr, done.stderr


def test_only_the_project_is_rewritten_and_other_writes_are_reported(tmp_path):
    append = "def append(name):\n    with open(name, 'a') as file:\n        file.write('x')\n"
    for module in "project/mine.py", "beside/added.py", "project/site-packages/installed.py":
        write(tmp_path / module, f"from torch import save as keep\n{append}")
    script = """
        import os, sys, tempfile
        sys.path.append(os.path.join(os.path.dirname(__file__), "..", "beside"))
        import added, installed, mine
        for module in added, installed, mine:
            module.append(module.__name__)
        os.close(os.open("low", os.O_WRONLY | os.O_CREAT))
        open("chosen", "w").close()  # globalmode: skip
        with tempfile.NamedTemporaryFile() as file:
            installed.append(file.name)
        eval("1")
        installed.keep(1, "one.pt")
    """
    main = write(tmp_path / "project" / "main.py", script)
    installed = tmp_path / "project" / "site-packages"
    done = globalmode("run", "-n", 2, "--every-rank", main, cwd=tmp_path, PYTHONPATH=installed)
    assert done.returncode == 0, done.stderr
    assert [(tmp_path / name).read_text() for name in ("mine", "added", "installed")] == ["x", "x", "xx"]
    reports = re.findall(r"main\.py:(\d+): (every rank writes '\w+'|eval)", done.stderr)
    assert reports == [
        ("10", "eval"),
        ("5", "every rank writes 'installed'"),
        ("6", "every rank writes 'low'"),
    ]
    assert "main.py:11: every rank writes 'one.pt'" in done.stderr


def test_converted_modules_are_cached_apart_from_pythons_bytecode(tmp_path, monkeypatch):
    def load():
        module = importlib.util.module_from_spec(finder.find_spec("cached"))
        module.__spec__.loader.exec_module(module)
        return module.VALUE, hasattr(module, "gms")

    finder, source = importing.ProjectFinder(), "import os\nremove = os.remove\nVALUE = {}\n"
    monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(project, "owns", lambda file: file.startswith(str(tmp_path)))
    monkeypatch.syspath_prepend(write(tmp_path / "cached.py", source.format(1)).parent)
    assert load() == (1, True)
    with monkeypatch.context() as patch:
        patch.delattr(importing, "rewrite_source")
        assert load() == (1, True)
    write(tmp_path / "cached.py", source.format(2))
    assert load() == (2, True)
    assert not Path(importlib.util.cache_from_source(tmp_path / "cached.py")).exists()


def test_a_script_that_imports_globalmode_is_launched_as_it_is(tmp_path):
    script = """
        import torch
        import globalmode as gm
        from globalmode.script import once

        assert not gm.current_global_mode().is_enabled
        with open("log", "a") as file:
            file.write("x")
        x = gm.to_global(torch.arange(3), gm.placement("cpu"), gm.sbp.split(0))
        once(torch.save)(x, "x.pt")
        print(torch.load("x.pt"))
    """
    done = globalmode("run", "-n", 2, write(tmp_path / "main.py", script), cwd=tmp_path)
    assert (done.stdout, (tmp_path / "log").read_text()) == ("tensor([0, 1, 2])\n", "xx"), done.stderr
    assert "main.py:" not in done.stderr


def test_a_rewritten_script_runs_under_run_and_enters_no_mode_when_imported(tmp_path):
    script = """
        import sys, torch
        print("globalmode" in sys.modules and sys.modules["globalmode"].current_global_mode().is_enabled)
        open("log", "a").write("x")
    """
    write(tmp_path / "main.py", script)
    assert globalmode("rewrite", "main.py", "--write", cwd=tmp_path).returncode == 0
    assert globalmode("run", "-n", 2, "main.py", cwd=tmp_path).stdout == "True\n"
    assert python("-c", "import main", cwd=tmp_path).stdout == "False\n"
    assert (tmp_path / "log").read_text() == "xx"
