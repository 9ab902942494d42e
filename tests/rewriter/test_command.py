"""`globalmode rewrite`."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from globalmode.cli import main
from tests.rewriter.tools import ENTRY, IMPORT

BEFORE = b"import torch\ndef keep(x): torch.save(x, 'x.pt')\n"
AFTER = b"import globalmode.script as gms\nimport torch\ndef keep(x): gms.once(torch.save)(x, 'x.pt')\n"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def tree(root):
    return {
        str(path.relative_to(root)): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()
    }


@pytest.mark.skipif(not shutil.which("patch"), reason="needs patch")
@pytest.mark.parametrize("edit", [lambda data: data, lambda data: data.replace(b"\n", b"\r\n"), bytes.strip])
def test_the_default_is_a_diff_that_applies(edit, capsysbinary):
    make({"src/a.py": edit(BEFORE)})
    assert main(["rewrite", "src"]) == 0
    assert tree("src") == {"a.py": edit(BEFORE)}
    subprocess.run(["patch", "-p0", "--binary"], input=capsysbinary.readouterr().out, check=True)
    assert tree("src") == {"a.py": edit(AFTER)}


@pytest.mark.skipif(not shutil.which("patch"), reason="needs patch")
def test_the_diff_of_a_script_shows_only_what_is_new(capsysbinary):
    make({"a.py": b'"""Text."""\n\nfrom . import b\n\nif __name__ == "__main__":\n    b.run()\n'})
    assert main(["rewrite", "a.py", "-o", "out"]) == main(["rewrite", "a.py"]) == 0
    diff = capsysbinary.readouterr().out
    assert [line[:1] for line in diff.splitlines()[3:] if line[:1] != b" "] == [b"+"] * 5
    subprocess.run(["patch", "-p0", "--binary"], input=diff, check=True)
    assert Path("a.py").read_bytes() == Path("out/a.py").read_bytes()


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_scripts_only_adds_no_import_to_a_library(jobs, capsys):
    command = b'import torch\ndef main(): torch.load("x.pt")\nif __name__ == "__main__":\n    main()\n'
    files = {"lib/__init__.py": BEFORE, "lib/a.py": BEFORE + b"def f(): eval(x)\n", "lib/cli.py": command}
    make(files | {"run.py": command})
    assert main(["rewrite", ".", "--write", "--scripts-only", "-j", jobs]) == 0
    assert tree(".") == files | {
        "lib/cli.py": ENTRY.encode() + command,
        "run.py": (ENTRY + IMPORT).encode() + command.replace(b"torch.load", b"gms.adapt(torch.load)"),
    }
    assert capsys.readouterr().err == "2 of 4 files rewritten\n"


def test_write_keeps_permissions_and_touches_nothing_else():
    make({"a.py": BEFORE, "b.py": b"x = 1\n", "notes.txt": BEFORE})
    os.chmod("a.py", 0o750)
    untouched = os.stat("b.py")
    assert main(["rewrite", ".", "--write"]) == 0
    assert tree(".") == {"a.py": AFTER, "b.py": b"x = 1\n", "notes.txt": BEFORE}
    assert os.stat("a.py").st_mode & 0o777 == 0o750
    assert (os.stat("b.py").st_ino, os.stat("b.py").st_mtime_ns) == (untouched.st_ino, untouched.st_mtime_ns)


def test_a_failed_write_leaves_the_old_file(monkeypatch, capsys):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    make({"a.py": BEFORE})
    monkeypatch.setattr(os, "fsync", disk_full)
    assert main(["rewrite", "a.py", "--write"]) == 2
    assert tree(".") == {"a.py": BEFORE}
    assert "a.py:1: cannot write" in capsys.readouterr().err


def test_links_are_followed_only_when_named():
    make({"elsewhere/a.py": BEFORE, "src/b.py": b""})
    os.symlink("../elsewhere/a.py", "src/link.py")
    os.symlink("..", "src/loop")
    assert main(["rewrite", "src", "--write"]) == 0
    assert Path("elsewhere/a.py").read_bytes() == BEFORE
    assert main(["rewrite", "src/link.py", "--write"]) == 0
    assert Path("elsewhere/a.py").read_bytes() == AFTER and os.path.islink("src/link.py")


def test_check(capsys):
    make({"a.py": BEFORE, "b.py": AFTER})
    assert main(["rewrite", ".", "--check"]) == 1
    assert capsys.readouterr().out == "would rewrite a.py\n"
    assert main(["rewrite", "b.py", "--check"]) == 0
    assert tree(".") == {"a.py": BEFORE, "b.py": AFTER}


def test_output_is_a_whole_copy():
    files = {"pkg/a.py": BEFORE, "b.py": b"x = 1\n", "config.json": b"{}"}
    make(files)
    for _ in range(2):
        assert main(["rewrite", ".", "-o", "out"]) == 0
        assert tree("out") == files | {"pkg/a.py": AFTER}
    assert Path("pkg/a.py").read_bytes() == BEFORE


def test_files_of_one_name_stay_apart():
    make({"x/a.py": BEFORE, "y/a.py": b"x = 1\n"})
    assert main(["rewrite", "x/a.py", "y/a.py", "-o", "out"]) == 0
    assert tree("out") == {"x/a.py": AFTER, "y/a.py": b"x = 1\n"}


@pytest.mark.parametrize(
    ("options", "source", "status", "printed"),
    [([], BEFORE, 0, AFTER), ([], AFTER, 0, AFTER), (["--check"], BEFORE, 1, b"would rewrite <stdin>\n")],
)
def test_stdin(options, source, status, printed, monkeypatch, capsysbinary):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(source)))
    assert main(["rewrite", "-", *options]) == status
    assert capsysbinary.readouterr().out == printed


def test_ignore_files(capsys):
    kept = ["src/a.py", "src/gen/keep_pb2.py"]
    ignored = ["src/build/a.py", "src/gen/x_pb2.py", "src/old.py", "src/.hidden/a.py", "src/env/a.py"]
    make(dict.fromkeys(kept + ignored, BEFORE))
    make({".git/HEAD": b"", ".gitignore": b"build/\r\n*_pb2.py\n!\n", "src/gen/.gitignore": b"!keep_*\n"})
    make({"src/.globalmodeignore": b"/old.py\n", "src/env/pyvenv.cfg": b""})
    main(["rewrite", "src", "--check"])
    assert capsys.readouterr().out.split()[2::3] == kept
    assert main(["rewrite", "src/old.py", "--check"]) == main(["rewrite", "src/build", "--check"]) == 1


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_a_bad_file_does_not_stop_the_others(jobs, capsys):
    make({"a.py": b"x = 1\ndef f(:\n", "b.py": BEFORE, "c.py": b"eval(text)\n"})
    assert main(["rewrite", ".", "missing.py", "--write", "-j", jobs]) == 2
    assert tree(".") == {"a.py": b"x = 1\ndef f(:\n", "b.py": AFTER, "c.py": b"eval(text)\n"}
    *messages, summary = capsys.readouterr().err.splitlines()
    assert [message.partition(" ")[0] for message in messages] == ["a.py:2:", "c.py:1:", "missing.py:1:"]
    assert summary == "1 of 4 files rewritten, 2 failed"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([".", "-o", "."], "would overwrite a.py"),
        ([".", "-o", "a.py"], "is a file"),
        (["-", "a.py"], "stdin"),
        ([".", "-j", "0"], "--jobs 0"),
    ],
)
def test_bad_usage(words, message, capsys):
    make({"a.py": BEFORE})
    assert main(["rewrite", *words]) == 2
    assert message in capsys.readouterr().err
    assert tree(".") == {"a.py": BEFORE}


def test_torch_is_never_imported():
    make({"a.py": BEFORE})
    program = (
        "import sys; from globalmode.cli import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, "rewrite", "a.py", "--write"], check=True, timeout=60)
    assert Path("a.py").read_bytes() == AFTER


def test_the_pre_commit_hooks():
    fix, check = yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())
    make({"a.py": BEFORE})
    statuses = [main([*hook["entry"].split()[1:], "a.py"]) for hook in (check, fix, check)]
    assert statuses == [1, 0, 0]
