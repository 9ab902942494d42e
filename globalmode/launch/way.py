"""Which way a script runs: once, under a leader, or on every rank."""

from dataclasses import replace
from pathlib import Path

from globalmode.launch.job import Job, LaunchError
from globalmode.source_files import RUNTIME, SourceFile, first_on_path, main_file


def with_way(job: Job) -> Job:
    """The job with `is_led` settled."""
    job = _settled(job)
    if job.shards_weights and not job.is_led:
        script = SourceFile(main_file(job.target, job.is_module))
        if not script.imports_globalmode and _runs_as_it_is(script.path):
            raise LaunchError(
                f"--shard-weights cannot apply to {job.target} with every rank running, since the script "
                "deals with its ranks itself (torch.distributed, Trainer or Accelerator). Add --leader."
            )
    return job


def _settled(job: Job) -> Job:
    if job.all_output or job.cluster.machines > 1:
        if job.way == "leader":
            flag = "--all-output" if job.all_output else "--nnodes"
            raise LaunchError(
                f"--leader does not go with {flag}, for which every rank runs the script. Leave one out. "
                "A script that calls gm.start() has a leader on several machines too."
            )
        return job
    return replace(job, is_led=_suits_leader(job) if job.way is None else job.way == "leader")


def _suits_leader(job: Job) -> bool:
    script = SourceFile(main_file(job.target, job.is_module))
    files = list(script.with_its_modules(first_on_path(job.target, job.is_module)))
    if script.calls(f"{RUNTIME}.lead") or any(file.calls("globalmode.start") for file in files):
        return True
    if script.imports_globalmode or any(file.imports_by_hand for file in files):
        return False
    return not _runs_as_it_is(script.path)


def _runs_as_it_is(path: Path) -> bool:
    from globalmode_rewriter import RewriteError, rewrite_source

    try:
        result = rewrite_source(path.read_bytes(), str(path), is_script=False, effects=False)
    except (RewriteError, OSError):
        return False
    return result.manages_ranks or result.left_alone
