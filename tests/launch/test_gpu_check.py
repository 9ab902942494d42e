"""The driver of `make gpu-check`, with parts and wheels made for the test."""

import json
import subprocess
import sys
import zipfile

import pytest

from tests.gpu import check
from tests.launch.support import state, wait_until, write


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(check, "DESCRIBE", f"print({json.dumps(['2.11.0', ['Some GPU'] * 2])!r})")


def test_parts_go_on_after_a_failure_and_end_with_one_table(two_gpus, tmp_path, monkeypatch, capsys):
    hangs = (
        "import subprocess; print(subprocess.Popen(['sleep', '999']).pid); subprocess.run(['sleep', '999'])"
    )
    programs = {
        "fails": "print('FAILED a.py::test_b - why'); print('1 failed, 2 passed in 0.5s'); exit(1)",
        "crashes": "import os; os.kill(os.getpid(), 9)",
        "hangs": hangs,
        "skips": "print('3 skipped in 0.01s')",
        "passes": "import globalmode_rewriter; print('noise', 'summary: a | b', 'summary: c', sep='\\n')",
    }
    monkeypatch.setattr(check, "parts", lambda *_: {name: ["-c", code] for name, code in programs.items()})
    run_part = check.run_part
    monkeypatch.setattr(
        check, "run_part", lambda name, *args: run_part(name, *args[:-1], 2 if name == "hangs" else 60)
    )
    assert check.main(["--out", str(tmp_path)]) == 1
    text = (tmp_path / "table.md").read_text()
    assert capsys.readouterr().out.endswith(text) and text.startswith("2 x Some GPU, torch 2.11.0\n")
    rows = [[cell.strip() for cell in line[1:-1].split(" | ")] for line in text.splitlines()[4:]]
    child = (tmp_path / "hangs.log").read_text().strip()
    assert [(part, outcome, details) for part, outcome, _, details in rows] == [
        ("fails", "FAILED", "FAILED a.py::test_b"),
        ("", "", "1 failed, 2 passed"),
        ("crashes", "FAILED", "killed by SIGKILL"),
        ("hangs", "TIMED OUT", child),
        ("skips", "skipped", "3 skipped"),
        ("passes", "passed", r"a \| b"),
        ("", "", "c"),
    ]
    wait_until(lambda: state(child) is None)
    assert check.main(["--out", str(tmp_path), "skips", "passes"]) == 0


def test_a_wrong_part_or_no_gpu_is_said_at_once(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        check.main(["unit"])
    assert "there is no part 'unit'. Choose from kernels, ranks, unet" in capsys.readouterr().err
    monkeypatch.setattr(check, "DESCRIBE", """print('["2.11.0", []]')""")
    with pytest.raises(SystemExit, match="finds no GPU"):
        check.main(["--out", str(tmp_path)])


def test_every_row_of_the_kernels_benchmark_is_in_one_part():
    from benchmarks.kernels import cases

    for case in cases():
        assert sum(name in case.name for name in check.KERNELS) == 1, case.name


def wheel(folder, name, version, needs):
    folder.mkdir(exist_ok=True)
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}.py", "")
        archive.writestr(
            f"{info}/METADATA",
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nRequires-Dist: {needs}\n",
        )
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")


def test_only_what_the_machine_lacks_is_taken_from_the_wheels(tmp_path):
    wheels, site = tmp_path / "my wheels", tmp_path / "site"
    wheel(wheels, "globalmode_test_extra", "1.0", needs="pytest")
    wheel(wheels, "pytest", "999", needs="pip")
    check.install_missing(wheels, site, write(tmp_path / "needs.txt", "globalmode_test_extra"))
    assert [path.name for path in site.glob("*.py")] == ["globalmode_test_extra.py"]
    with pytest.raises(SystemExit, match=r"(?s)pytest>=1000.*make gpu-wheels GPU_PYTHON=3\.\d+"):
        check.install_missing(wheels, site, write(tmp_path / "needs.txt", "pytest>=1000"))


def test_with_wheels_make_installs_nothing_from_an_index(tmp_path):
    words = ["make", "--dry-run", "gpu-check", f"WHEELS={tmp_path}", f"PYTHON={sys.executable}", "PARTS=unet"]
    plan = subprocess.run(words, cwd=check.ROOT, capture_output=True, text=True, check=True).stdout
    assert f"{sys.executable} -m tests.gpu.check" in plan and "unet" in plan and ".venv/bin/pip" not in plan
