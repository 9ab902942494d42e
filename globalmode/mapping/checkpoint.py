"""A folder that keeps each result as soon as it is there, so that a rerun does only the rest.

A result is reused for an equal item at the same position. That assumes the same seed, which is guarded, and
the same function, of which only the code can be compared: not the weights or options that it refers to.
"""

import hashlib
import json
import os
import warnings
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from globalmode.atomic_write import write_atomically
from globalmode.comm.source_lines import caller
from globalmode.errors import GlobalModeError
from globalmode.mapping.references import codes_in, instances, is_users
from globalmode.mapping.worker import Item

FORMAT = 1
_CHOSEN_SEEDS = 1 << 32
"""A larger seed of torch's comes from the system, and is another in each run."""


class Checkpoint:
    def __init__(self, folder: str | os.PathLike[str], keys: list[int], referred_to: list[Any]) -> None:
        """Afterwards `self.keys` has the first run's `Seeds.keys`, so that an unseeded job goes on alike."""
        self.folder, seed = Path(folder).absolute(), torch.initial_seed()
        self._paths: dict[int, Path] = {}
        job = {"format": FORMAT, "seed": seed, "keys": keys, "code": _fingerprint(referred_to)}
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (file := self.folder / "gm-map.json").exists():
            write_atomically(file, json.dumps(job))
        try:
            stored = json.loads(file.read_bytes())
            version, first_seed, self.keys, code = (stored[name] for name in job)
        except (ValueError, KeyError, TypeError):
            raise self._refusal(f"its {file.name} is damaged") from None
        if version != FORMAT:
            raise self._refusal(f"it has format {version}, from a later globalmode than this")
        if seed != first_seed and min(seed, first_seed) < _CHOSEN_SEEDS:
            seeds = [each if each < _CHOSEN_SEEDS else "none" for each in (first_seed, seed)]
            raise self._refusal("torch's seed was {} when it was made, and is {} now".format(*seeds))
        self.keys = [*self.keys, *keys[len(self.keys) :]]
        self._has_other_code = code != job["code"]

    def _refusal(self, reason: str) -> GlobalModeError:
        return GlobalModeError(
            f"gm.map cannot go on from the checkpoint {self.folder}: {reason}. "
            "To start afresh, name another folder or delete this one."
        )

    def find(self, item: Item) -> bytes | None:
        """The item's result, if it has been kept. If not, `keep` may follow."""
        path = (
            self.folder / f"{item.position:06d}-{hashlib.blake2b(item.data, digest_size=8).hexdigest()}.pkl"
        )
        if not path.exists():
            self._paths[item.position] = path
            return None
        if self._has_other_code:
            self._has_other_code = False
            warnings.warn_explicit(
                f"gm.map reuses results from {self.folder}, though the function's code has changed since the "
                "first of them was made. To compute them again, delete that folder.",
                UserWarning,
                *caller(),
            )
        return path.read_bytes()

    def keep(self, position: int, result: bytes) -> None:
        if (path := self._paths.pop(position, None)) is not None:
            write_atomically(path, result)


def _fingerprint(referred_to: list[Any]) -> str:
    """Of the names and the plain constants in the user's functions, which no Python version changes much."""
    functions = [each for each in instances(referred_to, FunctionType) if is_users(each)]
    words = {
        repr((code.co_names, [value for value in code.co_consts if type(value) in (int, float, str)]))
        for function in functions
        for code in codes_in(function.__code__)
    }
    return hashlib.blake2b("".join(sorted(words)).encode(errors="replace"), digest_size=8).hexdigest()
