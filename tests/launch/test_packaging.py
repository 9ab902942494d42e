"""The installed product, away from the checkout. Nothing is downloaded: dependencies are borrowed."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.launch.support import LIMIT, globalmode, write

CHECKOUT = Path(__file__).resolve().parents[2]
PACKAGES = ["globalmode", "kernels/globalmode_kernels", "rewriter/globalmode_rewriter"]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def call(*words, cwd):
    result = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True, timeout=LIMIT)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree as it is now, committed or not."""
    folder = tmp_path_factory.mktemp("source")
    for package in PACKAGES:
        shutil.copytree(CHECKOUT / package, folder / package)
    for path in CHECKOUT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, folder)
    call("git", "init", "--quiet", cwd=folder)
    call("git", "add", ".", cwd=folder)
    call(
        "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "Test", cwd=folder
    )
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_commands_work(origin, source, tmp_path):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    # A folder named in a .pth file comes after this one, and its own .pth files are not read.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    requirement = f"git+{source.as_uri()}"
    if origin == "wheel":
        call(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source, cwd=tmp_path)
        (requirement,) = tmp_path.glob("globalmode-*-py3-none-any.whl")
    python = home / "bin/python"
    call(
        python,
        *PIP[1:],
        "install",
        *OFFLINE,
        "--ignore-installed",
        "--no-cache-dir",
        requirement,
        cwd=tmp_path,
    )

    assert any((CHECKOUT / PACKAGES[1]).rglob("*.cu"))
    for package in PACKAGES:
        assert files_in(site / os.path.basename(package)) == files_in(CHECKOUT / package)
    assert not (site / "kernels").exists() and not (site / "rewriter").exists()

    work = write(
        tmp_path / "work/script.py",
        """
        import sys, torch
        print(torch.nn.functional.linear(torch.ones(4, 3), torch.ones(2, 3)).sum().item())
        print(sys.modules["globalmode"].__file__, file=sys.stderr)
        """,
    ).parent
    options = {"cwd": work, "command": [home / "bin/globalmode"]}
    result = globalmode("run", "-n", 2, "script.py", **options)
    assert (result.returncode, result.stdout) == (0, "24.0\n"), result.stderr
    assert str(site) in result.stderr and "100% of the arithmetic split" in result.stderr
    result = globalmode("check", "-n", 2, "script.py", **options)
    assert result.returncode == 0 and result.stdout.startswith("SAME"), result.stderr
    result = globalmode("rewrite", "script.py", **options)
    assert result.returncode == 0 and "globalmode" in result.stdout.partition("\n+")[2], result.stderr


@pytest.mark.parametrize(
    ("extra", "torchs_pin"),
    [
        ("cuda12", "12.6.3"),
        ("cuda12", "12.8.1"),
        ("cuda13", "13.2.0"),
        ("cuda", "12.8.1"),
        ("cuda", "13.0.2"),
    ],
)
def test_the_cuda_extras_leave_the_toolkits_version_to_torch(extra, torchs_pin):
    extras = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    (toolkit,) = (each for each in map(Requirement, extras[extra]) if each.name == "cuda-toolkit")
    assert torchs_pin in toolkit.specifier


def test_without_what_windows_lacks_the_library_works_and_run_says_why_not(tmp_path):
    script = write(
        tmp_path / "script.py",
        """
        import os, signal, torch
        del os.register_at_fork, os.killpg, signal.SIGURG, signal.SIGHUP
        import globalmode as gm, globalmode.script, globalmode_kernels
        from globalmode.cli import main

        with gm.global_mode(gm.placement("cpu"), gm.sbp.split(0)):
            print(torch.ones(3).sum().item())
        main(["run", "script.py"])
        """,
    )
    result = globalmode(script, cwd=tmp_path, command=[sys.executable])
    assert (result.returncode, result.stdout) == (2, "3.0\n") and "use `globalmode rewrite`" in result.stderr


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in paths}
