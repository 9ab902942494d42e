"""Connecting a leader and the followers that it has started, with no trace in what the script can see."""

import hmac
import os
import secrets
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from globalmode import _torch
from globalmode.comm import agreement, startup, world
from globalmode.comm.link import Link, from_bytes
from globalmode.errors import GlobalModeError, RankLostError, RankTimeoutError
from globalmode.leader.processes import Followers

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def as_leader(followers: Followers) -> Link:
    timeout = startup.configured_timeout()
    patience = max(timeout, startup.SHORTEST_START_TIMEOUT)
    store, deadline = _store(followers.folder), time.monotonic() + patience
    store.set("secret", secrets.token_hex())
    while store.add("ready", 0) < followers.size - 1:
        if followers.ended():
            raise RankLostError(f"a follower could not start. {followers.post_mortem()}")
        if time.monotonic() > deadline:
            raise RankTimeoutError(
                f"the followers did not start in {patience:g} s. Raise GLOBALMODE_TIMEOUT."
            )
        time.sleep(0.005)
    link = _connect(store, 0, followers.size, patience)
    followers.remove_folder()
    link.timeout = timeout
    return link


def as_follower(folder: str, rank: int, size: int) -> Link:
    store = _store(folder)
    store.add("ready", 1)
    return _connect(store, rank, size, startup.LONGEST_TIMEOUT)


def _store(folder: str) -> dist.Store:
    store = dist.FileStore(os.path.join(folder, "store"), -1)
    store.set_timeout(timedelta(seconds=startup.LONGEST_TIMEOUT))
    return store


def _connect(store: dist.Store, rank: int, size: int, timeout: float) -> Link:
    with _torch.unseen(), torch.inference_mode(False):
        before = os.environ.get("GLOO_SOCKET_IFNAME")
        os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
        try:
            with startup.patient_threads():
                gloo = _torch.private_gloo(store, rank, size, timedelta(seconds=timeout))
        finally:
            del os.environ["GLOO_SOCKET_IFNAME"]
            os.environ.update({} if before is None else {"GLOO_SOCKET_IFNAME": before})
        link = Link(gloo, timeout)
        _authenticate(link, store.get("secret"))
    return link


def _authenticate(link: Link, secret: bytes) -> None:
    """Any local user can reach gloo's port while it connects, but only this one can read the secret."""

    def token(sender: int, receiver: int) -> torch.Tensor:
        return from_bytes(hmac.digest(secret, f"{sender} to {receiver}".encode(), "sha256"))

    receives = [(peer, torch.zeros_like(token(peer, link.rank))) for peer in link.peers]
    link.transfer([(peer, token(link.rank, peer)) for peer in link.peers], receives)
    if not all(torch.equal(given, token(peer, link.rank)) for peer, given in receives):
        raise GlobalModeError("a process that is not one of the ranks has connected to them. Start again.")


def put_under_leader(link: Link) -> None:
    """From now on only the leader has a time limit, since its script may pause for as long as it likes."""
    link.thread = None
    if link.rank:
        link.timeout = startup.LONGEST_TIMEOUT
    world.set_led_link(link)
    agreement.reset()
