"""Checking the placement that a public function is given."""

import torch

from globalmode.comm import startup, world
from globalmode.errors import PlacementError
from globalmode.layouts import Placement
from globalmode.sbp import Sbp, split


def checked(placement: object) -> Placement:
    """`placement`, if it is one and its ranks and devices exist."""
    if not isinstance(placement, Placement):
        raise PlacementError(f"{placement!r} is not a placement. {_advice(placement)}")
    if max(placement.flat) >= world.world_size() or placement.type not in ("cpu", "cuda"):
        startup.placement(placement.type, placement.ranks)  # raises, and says what is missing
    return placement


def _advice(value: object) -> str:
    entries = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(entry, Sbp) or entry is split for entry in entries):
        return (
            "The placement comes first and the sbp second: pass gm.placement('cpu') first, or write sbp=..."
        )
    if isinstance(value, str | torch.device):
        return f"Make one with gm.placement({str(value).partition(':')[0]!r})."
    ranks = list(value) if isinstance(value, list | tuple | range) else [0, 1]
    return f"Make one with gm.placement('cpu', ranks={ranks})."
