"""How the launchers of a run meet, and how they keep each other informed. All of it is one TCPStore."""

import ipaddress
import json
import secrets
import socket
import struct
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch.distributed import PrefixStore, Store, TCPStore

from globalmode.launch.job import Cluster, LaunchError

JOIN_SECONDS = 900.0
LEAST_JOIN_SECONDS = 30.0
SILENCE_SECONDS = 120.0
BEAT_SECONDS = 0.2
_SIOCGIFADDR = 0x8915


class Machines:
    """This launcher's view of the run. Creating it waits until every machine has joined."""

    def __init__(self, cluster: Cluster, ranks: int, timeout: float | None) -> None:
        self.cluster = cluster
        self._patience = timeout or SILENCE_SECONDS
        self._join_seconds = max(timeout, LEAST_JOIN_SECONDS) if timeout else JOIN_SECONDS
        self._deadline = time.monotonic() + self._join_seconds
        store = _host(cluster) if cluster.index == 0 else self._connect()
        self.port: int = store.port
        self._store: Store = PrefixStore("globalmode-launcher", store)
        self._others = [index for index in range(cluster.machines) if index != cluster.index]
        self._mine = {"ranks": ranks, "seed": secrets.randbits(32), "machines": cluster.machines, "beat": 0}
        self.news: dict[int, dict[str, Any]] = {cluster.index: self._mine}
        self._join()
        self.sizes: list[int] = [self.news[index]["ranks"] for index in range(cluster.machines)]
        self.seed: int = self.news[0]["seed"]
        self._heard = dict.fromkeys(self._others, time.monotonic())
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_in_touch, daemon=True)
        if self._others:
            self._thread.start()

    def tell(self, **facts: Any) -> None:
        """Add to what the other machines find in `news`. This never blocks, even on a cut link."""
        self._mine.update(facts)

    def lost(self) -> list[int]:
        """The unfinished machines that have been silent for too long, or are out of reach."""
        now, cut_off = time.monotonic(), not self._thread.is_alive()
        silent = [index for index, heard in self._heard.items() if cut_off or now - heard > self._patience]
        return [index for index in silent if "endings" not in self.news[index]]

    def close(self, seconds: float) -> None:
        """Machine 0 hosts the store, so it leaves last."""
        if not self._others:
            return
        self.tell(left=True)
        deadline = time.monotonic() + seconds
        while self.cluster.index == 0 and time.monotonic() < deadline:
            if all("left" in news or "endings" not in news for news in self.news.values()):
                break
            time.sleep(BEAT_SECONDS)
        self._closing.set()
        self._thread.join(5 * BEAT_SECONDS)

    def _connect(self) -> TCPStore:
        host, port = self.cluster.host, self.cluster.port
        while True:  # TCPStore would retry by itself, but deaf to Ctrl-C and with pages of logs
            try:
                socket.create_connection((host, port), timeout=5).close()
                return TCPStore(host, port, timeout=timedelta(seconds=JOIN_SECONDS))
            except OSError as error:
                if time.monotonic() > self._deadline or isinstance(error, socket.gaierror):
                    raise LaunchError(
                        f"cannot reach machine 0 at {host}:{port} ({error.strerror or error}). "
                        "Start the same command there with --node-rank 0, and check the address."
                    ) from None
                time.sleep(BEAT_SECONDS)

    def _join(self) -> None:
        index, machines = self.cluster.index, self.cluster.machines
        try:
            if index and (expected := json.loads(self._store.get("0"))["machines"]) != machines:
                raise LaunchError(
                    f"--nnodes is {machines} here and {expected} on machine 0. Make them agree."
                )
            if self._store.add(f"taken-{index}", 1) > 1:
                raise LaunchError(f"another machine already has --node-rank {index}. Give each its own.")
            self._store.set(str(index), json.dumps(self._mine))
            while missing := [other for other in self._others if not self._store.check([str(other)])]:
                if time.monotonic() > self._deadline:
                    raise LaunchError(
                        f"no machine with --node-rank {missing[0]} joined in {self._join_seconds:g} s. "
                        f"Start the same command on each of the {machines} machines."
                    )
                time.sleep(BEAT_SECONDS)
            self.news.update({other: json.loads(self._store.get(str(other))) for other in self._others})
        except RuntimeError:
            raise LaunchError("machine 0 left before all machines had joined. Its output says why.") from None

    def _keep_in_touch(self) -> None:
        with suppress(RuntimeError):  # the store is gone, which `lost` learns from this thread's end
            while True:
                last = self._closing.wait(BEAT_SECONDS)
                self._mine["beat"] += 1
                self._store.set(str(self.cluster.index), json.dumps(dict(self._mine)))
                if "left" in self._mine and (last or self.cluster.index):
                    return
                for index, text in zip(self._others, self._store.multi_get(list(map(str, self._others)))):
                    news = json.loads(text)
                    if news["beat"] != self.news[index]["beat"]:
                        self._heard[index] = time.monotonic()
                    self.news[index] = news


def _host(cluster: Cluster) -> TCPStore:
    """Left to itself, a TCPStore listens on every interface, whatever address it is given."""
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(cluster.host).version == 6 else socket.AF_INET
        address = cluster.host
    except ValueError:
        # A machine's own name often resolves to loopback on that machine alone.
        family, address = socket.AF_INET, "127.0.0.1" if cluster.host == "localhost" else ""
    try:
        listener = socket.create_server((address, cluster.port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise LaunchError(
            f"cannot listen on {cluster.host}:{cluster.port}: {error.strerror}. "
            "--rdzv-endpoint needs a free port on the machine that has --node-rank 0."
        ) from None
    port = listener.getsockname()[1]
    return TCPStore(
        address or "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def interface(cluster: Cluster) -> str | None:
    """The network interface that leads to machine 0. Gloo would go by the host name, and often miss it."""
    if sys.platform != "linux":
        return "lo0" if cluster.machines == 1 else None
    import fcntl

    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((cluster.host, cluster.port or 1))  # chooses a route and sends nothing
        address = probe.getsockname()[0]
        if ipaddress.ip_address(address).is_loopback:
            return "lo" if cluster.host == "localhost" or cluster.host.startswith("127.") else None
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None
