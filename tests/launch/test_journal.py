"""Undoing a run's changes, with scripts that need no ranks."""

import os
import shutil
import signal
import sys
import textwrap

import pytest

from globalmode.check import syscalls
from globalmode.check.journal import Journal
from tests.launch.support import finish, started, state, wait_until, write

# Root without its capabilities meets permissions as any user does.
AS_A_USER = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
DRIVER = """
import subprocess, sys
from contextlib import nullcontext
from pathlib import Path
from globalmode.check import rescue, syscalls
from globalmode.check.journal import Journal

work, way, script = Path(sys.argv[1]), *sys.argv[2:]
journal = Journal(work, [])
start = "from globalmode.check import audit_hooks, journal, syscalls\\n"
start += f"import pathlib; w = pathlib.Path({str(work)!r})\\n"
start += "syscalls.submit(w)" if way == "syscalls" else "audit_hooks.watch(journal.Journal(w, []))"
with rescue.standing_by(work, []):
    with syscalls.watched(work, journal) if way == "syscalls" else nullcontext():
        status = subprocess.run([sys.executable, "-c", f"{start}\\n{script}"]).returncode
    undone = journal.undo(work)
print(status, undone.failures, journal.refusal(), sorted(path.name for path in undone.written), sep="\\n")
"""
PYTHONS_CHANGES = """
import os, shutil, sqlite3
open("a", "a").write("more")
os.chmod("a", 0o400)
os.chmod("b", 0)
os.utime("c", (1, 1))
os.link("d", "other name")
open("other name", "w").write("through a new link")
open("twin1", "w").write("first")
open("twin2", "a").write("second")
os.remove("twin1")
os.remove("read only")
open("link", "w").write("through a link")
os.remove("link")
shutil.rmtree("tree")
os.symlink("bystander", "tree")
os.rename("folder", "moved")
os.makedirs("moved/new/deep")
open("moved/new/deep/file", "w").close()
os.chmod("moved/new", 0o500)
os.replace("e", "f")
with sqlite3.connect("file:data%20base?mode=rwc", uri=True) as db:
    db.execute("create table t(a)")
open(os.path.expanduser("~/.config/settings"), "w").close()
open(os.path.expanduser("~/.cache/old"), "w").close()
"""


@pytest.fixture
def real(tmp_path):
    folder = tmp_path / "real"
    names = [*"abcdef", "twin1", "read only", "target", "tree/sub/x", "bystander/sub/x", "folder/x"]
    for name in [*names, ".config/settings", ".cache/old"]:
        write(folder / name, f"precious {name}")
    (folder / "data base").touch()
    (folder / "twin2").hardlink_to(folder / "twin1")
    (folder / "link").symlink_to("target")
    (folder / "read only").chmod(0o444)
    (tmp_path / "work/journal").mkdir(parents=True)
    return folder


@pytest.fixture
def with_syscalls(tmp_path):
    if not syscalls.is_available(tmp_path):
        pytest.skip("needs seccomp's user notifications")


def snapshot(folder):
    def describe(path):
        status = path.lstat()
        if path.is_symlink() or path.is_dir():
            return status.st_mode, path.is_symlink() and path.readlink()
        return status.st_mode, status.st_ino, status.st_nlink, status.st_mtime_ns, path.read_bytes()

    return {path: describe(path) for path in folder.rglob("*")}


def start(script, real, way="syscalls"):
    words = ["-c", DRIVER, real.parent / "work", way, textwrap.dedent(script)]
    return started(*words, cwd=real, command=[*AS_A_USER, sys.executable], HOME=real, XDG_CACHE_HOME="")


def run(script, real, way="syscalls"):
    """The lines for the script's status, the failures, the refusal and the written files."""
    with start(script, real, way) as process:
        result = finish(process)
    assert result.returncode == 0, result.stderr
    shutil.rmtree(real.parent / "work")
    return result.stdout.splitlines()


@pytest.mark.parametrize("way", ["syscalls", "audit"])
def test_pythons_changes_are_undone(way, real, request):
    if way == "syscalls":
        request.getfixturevalue("with_syscalls")
    before = snapshot(real)
    written = ["a", "d", "data base", "f", "file", "other name", "target", "twin2", "x"]
    assert run(PYTHONS_CHANGES, real, way) == ["0", "[]", "None", str(written)]
    assert snapshot(real) == before


@pytest.mark.usefixtures("with_syscalls")
def test_changes_of_other_programs_and_native_code_are_undone(real):
    before = snapshot(real)
    script = """
        import ctypes, os, subprocess
        commands = "echo x > a; sed -i s/p/q/ b; rm -r tree; mv c folder/; chmod -R a-w folder; cp -p e f"
        subprocess.run(["sh", "-ec", commands + "; echo shown > /dev/stdout"], check=True)
        assert ctypes.CDLL(None).truncate(b"d", 0) == 0
        os.fchmod(os.open("target", os.O_RDONLY), 0o600)
        os.unlink("x", dir_fd=os.open("bystander/sub", os.O_RDONLY))
        print(subprocess.Popen(["sleep", "500"], stdout=open("e", "a"), start_new_session=True).pid)
        open(".cache/download", "w").close()
    """
    shown, pid, *lines = run(script, real)
    assert [shown, *lines] == ["shown", "0", "[]", "None", "['a', 'b', 'c', 'd', 'f']"]
    assert state(pid) is None
    (real / ".cache/download").unlink()
    assert snapshot(real) == before


@pytest.mark.usefixtures("with_syscalls")
def test_a_change_that_cannot_be_backed_up_is_refused(real):
    (real / "a").chmod(0o200)
    status, _, refusal, _ = run("import os; os.system('echo x > a')", real)
    (real / "a").chmod(0o600)
    assert (status, refusal) == ("0", f"{real / 'a'} (Permission denied)")
    assert (real / "a").read_text() == "precious a"


@pytest.mark.usefixtures("with_syscalls")
def test_changes_are_undone_after_the_launcher_is_killed(real):
    before = snapshot(real)
    with start("import os; os.remove('a'); print(flush=True); input()", real) as process:
        process.stdout.readline()
        assert not (real / "a").exists()
        process.send_signal(signal.SIGKILL)
        wait_until(lambda: not (real.parent / "work").exists())
    assert snapshot(real) == before


def test_backups_need_room_and_hard_links_need_the_same_disk(real, monkeypatch):
    def other_disk(*_):
        raise OSError

    journal = Journal(real.parent / "work", [])
    monkeypatch.setattr(os, "link", other_disk)
    with pytest.raises(PermissionError, match="hard links"):
        journal.note(str(real / "twin1"), "remove")
    journal.note(str(real / "b"), "remove")
    (real / "b").unlink()
    full = shutil.disk_usage(real)._replace(free=1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(PermissionError, match="no room"):
        journal.note(str(real / "a"), "write")
    journal.note(str(real), "remove")  # fails by itself, so it needs no backup
    assert not journal.undo().failures and (real / "b").read_text() == "precious b"


def test_a_file_that_another_program_replaced_is_kept(real):
    journal = Journal(real.parent / "work", [])
    journal.note(str(real / "a"), "metadata")
    (real / "b").replace(real / "a")
    journal.undo()
    assert (real / "a").read_text() == "precious b"
