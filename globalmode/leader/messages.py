"""What passes from the leader to its followers, and what both do to a command's result."""

from typing import Any, NamedTuple

import torch

from globalmode import _torch
from globalmode._torch.settings import Settings
from globalmode.comm import gpus
from globalmode.comm.source_lines import SourceLine


class Message(NamedTuple):
    """One command. `settings` and `line` are None where they are those of the one before."""

    number: int
    name: str
    """Of a command, or of one of `following.Follower`'s own steps."""
    arguments: bytes
    freed: list[int]
    inline: list[tuple[int, bytes]]
    """New copies, by number."""
    written: list[int]
    """The global tensors that it writes to, which are spoilt if it fails."""
    settings: Settings | None
    line: SourceLine | None
    clears_casts: bool
    """Whether to empty autocast's cache, as it holds casts of weights that have since changed."""
    random_state: list[bytes] | None


def results_of(name: str, args: Any, result: Any) -> list[Any]:
    """Global tensors are numbered by their positions in this. An op may also give its first another shape."""
    if isinstance(result, list | tuple):
        return [item for part in result for item in results_of("", (), part)]
    return [args[1][0]] if name == "run_op" and args[0] is torch.ops.aten.set_data.default else [result]


def random_state() -> list[bytes]:
    with _torch.unseen():
        states = [torch.get_rng_state()]
        if torch.cuda.is_initialized():
            states.append(torch.cuda.get_rng_state(gpus.own()))
        return [state.numpy().tobytes() for state in states]


def set_random_state(states: list[bytes]) -> None:
    host, *device = (torch.frombuffer(bytearray(state), dtype=torch.uint8) for state in states)
    torch.set_rng_state(host)
    for state in device:
        gpus.set_random_state(state)
