"""The runs of a check, and what their differences say."""

import json
import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from globalmode.check import rescue, syscalls
from globalmode.check.compare import Comparer
from globalmode.check.sandbox import Outputs, Sandbox
from globalmode.launch.job import Job
from globalmode.launch.launcher import signals
from globalmode.launch.launcher.supervise import launch
from globalmode.launch.launcher.verdict import Outcome
from globalmode.leader.processes import cores


@dataclass(frozen=True)
class Run:
    outcome: Outcome
    outputs: Outputs
    recording: Path


class Runs:
    """Runs one job again and again from the same files. Each run's outputs get a folder under `work`."""

    def __init__(self, job: Job, work: Path) -> None:
        self.job, self.work = job, work
        self._folders = [Path.cwd(), *([] if job.is_module else [Path(job.target).resolve().parent])]
        self.sees_all_writes = syscalls.is_available(work)

    def run(self, name: str, *, ranks: int, probe: bool = False, rounding: int | None = None) -> Run:
        """With `rounding`, sums get other rounding errors, on that scale."""
        folder, job = self.work / name, self.job
        folder.mkdir()
        outputs, recording = Outputs(folder / "stdout.txt"), folder / "modules.pickle"
        outputs.stdout.touch()
        sandbox = Sandbox(self.work, self._folders)
        if not job.is_module:
            job = replace(job, target=str(sandbox.inside(Path(job.target).resolve())))
        settings = {
            "work": str(self.work),
            "cwd": str(sandbox.inside(self._folders[0])),
            "stdout": str(outputs.stdout),
            "probe": str(recording) if probe else None,
            "ranks": ranks,
            "folders": list(map(str, self._folders)),
            "syscalls": self.sees_all_writes,
            "rounding": rounding,
        }
        env = {
            "GLOBALMODE_CHECK": json.dumps(settings),
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0").replace("random", "0"),
            "TMPDIR": str(self.work / "tmp"),
        }
        if job.is_led:  # The leader starts its followers.
            threads = os.environ.get("OMP_NUM_THREADS", str(max(cores() // ranks, 1)))
            env |= {"GLOBALMODE_VERIFY_COPIES": "1", "OMP_NUM_THREADS": threads}
        job = replace(job, ranks=1 if job.is_led else ranks, fuse=job.fuse and ranks > 1)
        with rescue.standing_by(self.work, self._folders), ExitStack() as watching:
            try:
                if self.sees_all_writes:
                    watching.enter_context(syscalls.watched(self.work, sandbox.journal))
                outcome = launch(job, entry="globalmode.check.rank", env=env)
            finally:
                with signals.postponed():
                    watching.close()
                    sandbox.collect(outputs, folder)
        return Run(outcome, outputs, recording)

    def at_home(self, text: str) -> str:
        """The text with the sandbox's paths turned back into the user's."""
        root, home = str(self.work / "root"), os.path.join(self._folders[0], "")
        for spelling in (root, root.removeprefix(home)):  # the sandbox may lie in the working folder
            text = text.replace(spelling + home, "").replace(spelling, "")
        return text


def differences(one: Outputs, many: Outputs, comparer: Comparer) -> dict[str, str]:
    """What differs, by name: stdout first, then the files."""
    found = {
        "stdout": comparer.at("stdout").text(
            *(each.stdout.read_text(errors="surrogateescape") for each in (one, many))
        )
    }
    for name in sorted(one.files.keys() | many.files.keys() | (one.removed ^ many.removed)):
        if comparer.ignore and comparer.ignore.search(name):
            continue
        if name in one.files and name in many.files:
            problem = comparer.at(f"./{name}").files(one.files[name], many.files[name])
        else:
            was_written = name in one.files or name in many.files
            where = "in one process" if name in (one.files if was_written else one.removed) else "on ranks"
            problem = f"{'written' if was_written else 'removed'} only {where}"
        found[f"./{name}" if name == "stdout" else name] = problem
    return {name: problem for name, problem in found.items() if problem}
