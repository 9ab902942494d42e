"""The runs of a check, and what their differences say."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from globalmode.launch import signals
from globalmode.launch.check.compare import Comparer
from globalmode.launch.check.sandbox import Outputs, Sandbox
from globalmode.launch.job import Job
from globalmode.launch.supervise import launch
from globalmode.launch.verdict import Outcome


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

    def run(self, name: str, *, ranks: int, probe: bool = False) -> Run:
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
            "is_reference": ranks == 1,
        }
        env = {
            "GLOBALMODE_CHECK": json.dumps(settings),
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0").replace("random", "0"),
            "TMPDIR": str(self.work / "tmp"),
        }
        job = replace(job, ranks=ranks, fuse=job.fuse and ranks > 1)
        try:
            outcome = launch(job, entry="globalmode.launch.check.rank", env=env)
        finally:
            with signals.postponed():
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
        "stdout": comparer.text(*(each.stdout.read_text(errors="surrogateescape") for each in (one, many)))
    }
    for name in sorted(one.files.keys() | many.files.keys() | (one.removed ^ many.removed)):
        if comparer.ignore and comparer.ignore.search(name):
            continue
        if name in one.files and name in many.files:
            problem = comparer.files(one.files[name], many.files[name])
        else:
            was_written = name in one.files or name in many.files
            where = "in one process" if name in (one.files if was_written else one.removed) else "on ranks"
            problem = f"{'written' if was_written else 'removed'} only {where}"
        found[f"./{name}" if name == "stdout" else name] = problem
    return {name: problem for name, problem in found.items() if problem}
