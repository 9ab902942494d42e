"""The diffusion and explicit-layout examples, run as the README says."""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(folder, ranks, script, *args):
    launcher = ["-m", "globalmode", "run", "--device", "cpu", "-n", str(ranks)] if ranks else []
    command = [sys.executable, *launcher, EXAMPLES / script, *args]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return done


def test_stable_diffusion_draws_the_same_pictures_on_two_ranks(tmp_path):
    (tmp_path / "prompts.txt").write_bytes("a fox\r\n\r\ncafé\r\n".encode("utf-8-sig"))
    args = ["stable_diffusion.py", "--tiny", "--steps", "2", "owls", "--prompts-file", "prompts.txt", "--out"]
    run(tmp_path, None, *args, "one")
    (tmp_path / "two").mkdir()
    whole = (tmp_path / "one" / "00.png").read_bytes()
    (tmp_path / "two" / "00.png").write_bytes(whole)
    (tmp_path / "two" / "01.png").write_bytes((tmp_path / "one" / "01.png").read_bytes()[:300])
    (tmp_path / "two" / "02.png").write_bytes(whole)  # of another prompt
    made = (tmp_path / "two" / "00.png").stat().st_mtime_ns
    done = run(tmp_path, 2, *args, "two")
    assert done.stdout.splitlines() == ["two/00.png: owls", "two/01.png: a fox", "two/02.png: café"]
    assert "gm.map ran 3 items" in done.stderr and ", 1 to 2 on each rank" in done.stderr
    assert (tmp_path / "two" / "00.png").stat().st_mtime_ns == made
    for name in "01.png", "02.png", "contact_sheet.png":
        one, two = (np.asarray(Image.open(tmp_path / folder / name), dtype=int) for folder in ("one", "two"))
        assert np.abs(one - two).max() <= 1


def test_stable_diffusion_splits_a_batch(tmp_path):
    done = run(tmp_path, 2, "stable_diffusion.py", "--tiny", "--steps", "2", "owls", "a fox")
    assert "99% of the arithmetic split" in done.stderr or "100% of the arithmetic split" in done.stderr
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["00.png", "01.png"]


def test_prompt_files_as_editors_save_them(tmp_path):
    from examples.stable_diffusion import read_prompts

    path = tmp_path / "prompts.txt"
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        path.write_bytes(" a fox\r\rcafé\n\n".encode(encoding))
        assert read_prompts(path) == ["a fox", "café"]
    for content, complaint in ("café".encode("cp1252"), "save it as UTF-8"), (b"\n", "has no prompts"):
        path.write_bytes(content)
        with pytest.raises(argparse.ArgumentTypeError, match=complaint):
            read_prompts(path)


def test_explicit_forward_prints_the_same_values(tmp_path):
    *one, _ = run(tmp_path, None, "explicit_forward.py").stdout.splitlines()
    *two, last = run(tmp_path, 2, "explicit_forward.py").stdout.splitlines()
    assert one == two and last.endswith("computed 3 of 5 rows")


def test_ddpm_writes_a_grid(tmp_path):
    from examples.ddpm import MODEL, pretrained

    try:
        pretrained()
    except OSError:
        pytest.skip(f"cannot download {MODEL}")
    done = run(tmp_path, 2, "ddpm.py", "--images", "3", "--steps", "2")
    assert Image.open(tmp_path / "out" / "ddpm.png").size == (288, 96) and "no fallbacks" in done.stderr
