"""Turning every rank's ending into one message and one exit status."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from globalmode.launch.endings import Ending
from globalmode.launch.report.tally import Tally
from globalmode.launch.tracebacks import format_dump


@dataclass(frozen=True)
class Outcome:
    status: int
    message: str = ""
    tallies: list[Tally] = field(default_factory=list)


def judge(endings: Sequence[Ending], lost_machines: Sequence[int], *, interrupted: bool) -> Outcome:
    endings = sorted(endings, key=lambda ending: ending.rank)
    outcome = _find_cause(endings, lost_machines, interrupted)
    # If a thread of the first rank failed, Python has shown that already.
    if (hidden := [ending for ending in endings if ending.thread_error]) and hidden[0].rank:
        aside = f"globalmode: a thread failed on {_name(hidden)}:\n{hidden[0].thread_error}"
        return replace(outcome, message=aside + outcome.message)
    return outcome


def _find_cause(endings: Sequence[Ending], lost_machines: Sequence[int], interrupted: bool) -> Outcome:
    """Look past the consequences: ranks that lost a peer, disagreed with it, or were stopped."""
    failures = [ending for ending in endings if ending.status]
    if not failures and not lost_machines:
        return Outcome(0, tallies=[Tally.from_json(t) for e in endings for t in (e.tally, *e.followers)])

    def of(*kinds: str) -> list[Ending]:
        return [ending for ending in failures if ending.kind in kinds]

    if interrupted:
        return Outcome(1, next((ending.text for ending in of("interrupt", "error")), ""))
    if causes := of("error", "exit", "killed", "interrupt"):
        return _blame(causes, len(endings))
    if mismatches := of("mismatch"):
        return Outcome(1, mismatches[0].text)
    message = next((ending.text for ending in of("timeout") + of("echo")), "")
    if lost_machines:
        machines = ", ".join(map(str, lost_machines))
        return Outcome(
            1, f"{message}globalmode: lost contact with machine {machines}; the run was stopped.\n"
        )
    if stalled := of("stopped"):
        stack = format_dump(stalled[0].stack)
        message += f"globalmode: {_name(stalled)} kept the others waiting past the timeout, and was stopped"
        message += f". Rank {stalled[0].rank} was at:\n{stack}" if stack else ".\n"
    elif early := [ending for ending in endings if not ending.status]:
        message += f"globalmode: {_name(early)} had already finished.\n"
    return Outcome(1, message)


def _blame(causes: Sequence[Ending], world: int) -> Outcome:
    """Tell the earliest failure in full, and each different one in a line."""
    groups: dict[tuple[str, int, str], list[Ending]] = {}
    for ending in sorted(causes, key=lambda ending: ending.time):
        groups.setdefault((ending.kind, ending.status, ending.shared_error or ending.text), []).append(ending)
    first, *others = (sorted(group, key=lambda ending: ending.rank) for group in groups.values())
    ending = first[0]
    message = ""
    if ending.kind == "killed":
        message = f"{ending.stderr}globalmode: {_name(first)} {_fate(ending)}"
        if ending.status - 128 == signal.SIGKILL:
            message += (
                ". If nobody sent it, the machine ran out of memory: try fewer ranks or a smaller batch"
            )
        stack = format_dump(ending.stack)
        message += f", at:\n{stack}" if stack else ".\n"
    elif ending.rank == 0 and (ending.kind == "exit" or len(first) == world):
        message = ending.text
    elif ending.kind == "exit":
        message = f"{ending.stderr}{ending.text}globalmode: {_name(first)} {_fate(ending)}.\n"
    else:
        message = f"globalmode: {_name(first)} failed:\n{ending.text}"
    message += "".join(f"globalmode: {_name(group)} also {_fate(group[0])}\n" for group in others)
    return Outcome(ending.status, message)


def _fate(ending: Ending) -> str:
    if ending.kind == "killed":
        number = ending.status - 128
        name = signal.Signals(number).name if number in set(signal.Signals) else "a signal"
        return f"was killed by {name} (signal {number})"
    if ending.kind == "exit" or not ending.text.strip():
        return f"exited with status {ending.status}"
    return f"failed: {ending.text.strip().splitlines()[-1]}"


def _name(endings: Sequence[Ending]) -> str:
    return f"rank{'s' * (len(endings) > 1)} {', '.join(str(ending.rank) for ending in endings)}"
