from globalmode.check import sandbox
from globalmode.check.sandbox import Outputs, Sandbox
from tests.launch.support import globalmode, write


def snapshot(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def test_unseeded_script_is_the_same_and_harms_nothing(tmp_path):
    home = tmp_path / "home"
    write(home / "data/scale.txt", "2.5")
    for name in ("project/log.txt", "project/stale.txt", "results/w.pt", "results/w.safetensors"):
        write(home / name, "precious\n")
    write(home / "results/old/deep/file.txt", "precious\n")
    write(home / "results/moved/file.txt", "precious\n")
    write(
        home / "project/script.py",
        """
        import os, random, shutil, sys
        from pathlib import Path
        import numpy as np, torch
        from safetensors.torch import save_file

        results = Path(sys.argv[1])
        scale = float(open("../data/scale.txt").read()) * float(input())
        y = torch.nn.Linear(8, 4)(torch.randn(5, 8)).detach() * scale
        print(y, random.random(), np.random.rand(), np.random.default_rng().random(), {"a", "b", "c", "d"})
        with open("log.txt", "a") as log:
            log.write(f"{y.sum():.6f} in {os.getcwd()}\\n")
        os.remove("stale.txt")
        np.save(Path(__file__).with_name("y.npy"), y.numpy())
        np.save("../data/y.npy", y.numpy())
        torch.save(y, str(results / "w.pt"))
        save_file({"y": y}, results / "w.safetensors")
        shutil.rmtree(results / "old")
        os.rename(results / "moved", results / "renamed")
        os.makedirs(results / "new/folder")
        (results / "new/folder/note.txt").write_text("note")
        """,
    )
    before = snapshot(home)
    (temporary := tmp_path / "tmp").mkdir()
    words = ["check", "-n", 3, "--keep", tmp_path / "kept", "script.py", home / "results"]
    result = globalmode(*words, cwd=home / "project", input="2\n", TMPDIR=temporary)

    assert result.returncode == 0, result.stdout + result.stderr
    assert (
        "SAME in one process and on 3 ranks (tolerance 0.0001): 5 lines of stdout, 7 files" in result.stdout
    )
    assert "100% of the arithmetic split" in result.stderr
    assert snapshot(home) == before
    assert not list(temporary.iterdir())
    for run in ("one", "ranks"):
        assert len((tmp_path / "kept" / run / "files/log.txt").read_text().splitlines()) == 2


def test_planted_wrong_rule_is_caught_at_its_module(tmp_path):
    write(
        tmp_path / "script.py",
        """
        import torch
        from torch import nn
        from globalmode import global_mode
        from globalmode.rules import Rule, rule_for

        @rule_for(torch.ops.aten.cumsum.default)
        def wrong(x, dim, **_):
            return Rule("n c -> n c")  # the rows of a running sum are not independent

        class RunningSum(nn.Module):
            def forward(self, x):
                return x.cumsum(0)

        model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), RunningSum(), nn.Linear(8, 2))
        with global_mode(), torch.no_grad():
            y = model(torch.randn(6, 8))
        print("right")
        print(f"{y.abs().sum():.5f}")
        torch.save({"y": y}, "y.pt")
        """,
    )
    result = globalmode("check", "-n", 2, "script.py", cwd=tmp_path, TMPDIR=tmp_path)
    assert result.returncode == 1, result.stderr
    assert result.stdout.startswith("DIFFERENT")
    assert "stdout: line 2\n" in result.stdout
    assert "y.pt: ['y']: 6 of 12 values; at [3, 0]" in result.stdout
    assert (
        "First module whose output differs: Sequential.2 (RunningSum), call 1 at script.py:16"
        in result.stdout
    )
    assert "Its input was the same." in result.stdout
    assert "also differed" not in result.stdout
    assert not (tmp_path / "y.pt").exists()


def test_script_that_differs_from_itself_is_told_so(tmp_path):
    write(
        tmp_path / "script.py",
        """
        import time, torch
        print(torch.nn.Linear(2, 2)(torch.ones(4, 2)).sum().item())
        print("at", time.time_ns())
        """,
    )
    result = globalmode("check", "-n", 2, "script.py", cwd=tmp_path, TMPDIR=tmp_path)
    assert result.returncode == 1, result.stderr
    assert "No module's output differs (1 call compared)" in result.stdout
    assert "stdout also differed between two runs in one process" in result.stdout


def test_broken_script_is_not_a_difference_and_its_writes_are_undone(tmp_path):
    notes = write(tmp_path / "notes.txt", "precious")
    script = write(tmp_path / "project/script.py", f"open({str(notes)!r}, 'w').close()\n1 / 0\n")
    result = globalmode("check", "-n", 2, script, cwd=script.parent)
    assert (result.returncode, result.stdout) == (2, "")
    assert 'File "script.py", line 2' in result.stderr and "nothing to check" in result.stderr
    assert notes.read_text() == "precious"


def test_what_is_too_big_to_copy_is_linked(tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox, "LARGEST_COPY", 10)
    monkeypatch.setattr(sandbox, "MOST_COPIED_FILES", 5)
    project = tmp_path / "project"
    for name in ["small.txt", "few/a.txt", "env/pyvenv.cfg", *(f"many/{i}.txt" for i in range(9))]:
        write(project / name, "small")
    write(project / "big.txt", "too big to copy")
    (work := project / "work").mkdir()
    box = Sandbox(work, [project])
    inside = box.inside(project)
    links = {path.name: path.is_symlink() for path in inside.iterdir()}
    assert links == {"small.txt": False, "few": False, "big.txt": True, "env": True, "many": True}

    (inside / "few/a.txt").write_text("other")
    (inside / "small.txt").unlink()
    outputs = Outputs(work / "stdout")
    box.collect(outputs, work / "run")
    assert {name: path.read_text() for name, path in outputs.files.items()} == {"few/a.txt": "other"}
    assert outputs.removed == {"small.txt"}
    assert (project / "few/a.txt").read_text() == (project / "many/8.txt").read_text() == "small"
