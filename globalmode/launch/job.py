"""What to run, where, and on how many ranks."""

import importlib.machinery
import importlib.util
import os
import sys
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlsplit

from globalmode.leader.processes import default_ranks

DEFAULT_PORT = 29400


class LaunchError(Exception):
    """The command cannot be carried out as it was given."""


class Interrupted(BaseException):
    """The launcher got a signal, and the ranks are gone."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


@dataclass(frozen=True)
class Cluster:
    """The machines of a run. Machine 0 listens at `host:port`."""

    machines: int = 1
    index: int = 0
    host: str = "127.0.0.1"
    port: int = 0

    @classmethod
    def from_flags(cls, machines: int, index: int | None, endpoint: str | None) -> "Cluster":
        if index is not None and not 0 <= index < machines:
            raise LaunchError(f"--node-rank {index} does not fit --nnodes {machines}. Count from 0.")
        if machines == 1:
            return cls()
        if index is None or endpoint is None:
            raise LaunchError(
                f"--nnodes {machines} needs --node-rank (0 to {machines - 1}, different on each machine) "
                "and --rdzv-endpoint HOST:PORT (an address of machine 0)."
            )
        try:
            address = urlsplit(f"//{endpoint}")
            host, port = address.hostname, address.port
        except ValueError:
            host = port = None
        if not host or port == 0:
            raise LaunchError(f"--rdzv-endpoint needs HOST:PORT, an address of machine 0, not {endpoint!r}.")
        return cls(machines, index, host, port or DEFAULT_PORT)


@dataclass(frozen=True)
class Job:
    """A script or module with its arguments. `ranks` counts this machine's; None picks the default."""

    target: str
    args: list[str] = field(default_factory=list)
    is_module: bool = False
    ranks: int | None = None
    device: str | None = None
    fuse: bool = False
    timeout: float | None = None
    all_output: bool = False
    cluster: Cluster = Cluster()
    way: Literal["leader", "every-rank"] | None = None
    """As a flag has asked."""
    is_led: bool = False
    shards_weights: bool = False
    within_samples: Literal["auto", "on", "off"] | None = None

    @property
    def words(self) -> list[str]:
        """What would follow `python`."""
        return ["-m"] * self.is_module + [self.target, *self.args]

    def require_target(self) -> None:
        if self.is_module:
            # Only the top package: finding a submodule would run its parents' code.
            top = self.target.partition(".")[0]
            found = top and (
                top in sys.modules
                or importlib.machinery.PathFinder.find_spec(top, [os.getcwd()])
                or importlib.util.find_spec(top)
            )
            if not found:
                hint = "Leave out -m to run a file." if self.target.endswith(".py") else "Is it installed?"
                raise LaunchError(f"there is no module named {self.target!r}. {hint}")
        elif not os.path.exists(self.target):
            raise LaunchError(
                f"there is no script {self.target!r} (looking from {os.getcwd()}). "
                "Check the path, or use -m to run a module."
            )
        elif os.path.isdir(self.target) and not os.path.exists(os.path.join(self.target, "__main__.py")):
            raise LaunchError(f"{self.target!r} is a folder with no __main__.py. Name a script in it.")

    def local_ranks(self, gpus: int) -> int:
        """How many ranks to start on a machine with this many GPUs."""
        if self.device == "cuda" and not gpus:
            raise LaunchError(
                "--device cuda needs a GPU, and PyTorch sees none. Check the driver and "
                "CUDA_VISIBLE_DEVICES, or use --device cpu to run on CPU ranks."
            )
        if self.ranks is not None:
            return self.ranks
        return default_ranks(0 if self.device == "cpu" else gpus)
