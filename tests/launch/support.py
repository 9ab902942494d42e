"""Running the real command, with a time limit."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

LIMIT = 240
COMMAND = [sys.executable, "-m", "globalmode"]


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip())
    return path


def clean_environment(**extra):
    unwanted = ("OMP_NUM_THREADS", "PYTHONHASHSEED", "GLOBALMODE_", "GLOO_", "RANK", "WORLD_SIZE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    return kept | {"CUDA_VISIBLE_DEVICES": ""} | {name: str(value) for name, value in extra.items()}


@contextmanager
def started(*words, cwd, command=COMMAND, **env):
    process = subprocess.Popen(
        [*map(str, command), *map(str, words)],
        cwd=cwd,
        env=clean_environment(**env),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs, perhaps these tests, with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with process:
        try:
            yield process
        finally:
            process.kill()  # its ranks follow


def finish(process, input=""):
    stdout, stderr = process.communicate(input, timeout=LIMIT)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def globalmode(*words, input="", **options):
    with started(*words, **options) as process:
        return finish(process, input)


def wait_until(condition, process=None):
    deadline = time.monotonic() + LIMIT
    while not condition():
        assert process is None or process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def state(pid):
    """The kernel's letter for a process: R, S, T... A zombie counts as gone, which is None."""
    try:
        letter = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return None
    return None if letter in "ZX" else letter
