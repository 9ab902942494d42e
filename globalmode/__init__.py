"""Run PyTorch code written for one device data-parallel, unchanged.

Names load on first use, so that `globalmode rewrite` never pays for importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from globalmode import sbp as sbp
from globalmode.errors import GlobalModeError as GlobalModeError
from globalmode.errors import LayoutError as LayoutError
from globalmode.errors import PlacementError as PlacementError
from globalmode.errors import RankLostError as RankLostError
from globalmode.errors import RankMismatchError as RankMismatchError
from globalmode.errors import RankTimeoutError as RankTimeoutError

if TYPE_CHECKING:
    from globalmode.api import GlobalTensor as GlobalTensor
    from globalmode.api import current_global_mode as current_global_mode
    from globalmode.api import data_parallel as data_parallel
    from globalmode.api import from_local as from_local
    from globalmode.api import gather as gather
    from globalmode.api import global_mode as global_mode
    from globalmode.api import shard_weights as shard_weights
    from globalmode.api import to_global as to_global
    from globalmode.api import to_local as to_local
    from globalmode.comm.startup import placement as placement
    from globalmode.comm.tracing import trace as trace
    from globalmode.comm.world import rank as rank
    from globalmode.comm.world import world_size as world_size
    from globalmode.custom_op import op as op
    from globalmode.custom_op import register_rule as register_rule
    from globalmode.dtensor import from_dtensor as from_dtensor
    from globalmode.dtensor import to_dtensor as to_dtensor
    from globalmode.layouts import Placement as Placement
    from globalmode.leader.session import start as start
    from globalmode.leader.session import stop as stop
    from globalmode.mapping import imap as imap
    from globalmode.mapping import map as map
    from globalmode.rules.rule import Rule as Rule

_HOMES = {
    "data_parallel": "api",
    "GlobalTensor": "api",
    "current_global_mode": "api",
    "global_mode": "api",
    "from_local": "api",
    "gather": "api",
    "shard_weights": "api",
    "to_global": "api",
    "to_local": "api",
    "Placement": "layouts",
    "Rule": "rules.rule",
    "from_dtensor": "dtensor",
    "imap": "mapping",
    "map": "mapping",
    "op": "custom_op",
    "placement": "comm.startup",
    "rank": "comm.world",
    "register_rule": "custom_op",
    "start": "leader.session",
    "stop": "leader.session",
    "to_dtensor": "dtensor",
    "trace": "comm.tracing",
    "world_size": "comm.world",
}

__all__ = ["GlobalModeError", "LayoutError", "PlacementError", "RankMismatchError", "sbp"]
__all__ += [
    "RankLostError",
    "RankTimeoutError",
    *(name for name in _HOMES if name != "map"),
]  # a built-in's name


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'globalmode' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"globalmode.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*__all__, *_HOMES})
