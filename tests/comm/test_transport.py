import os

import torch
import torch.distributed as dist

import globalmode as gm
from globalmode.comm import transport, world
from tests.harness import on_ranks


def parcels(sender, receiver, lengths):
    return [
        torch.full((n,), 50 * sender + 10 * receiver + i, dtype=torch.uint8) for i, n in enumerate(lengths)
    ]


def exchange_among(ranks, lengths, wire):
    me = gm.rank()
    peers = [peer for peer in ranks if peer != me and me in ranks]
    received = {peer: [torch.empty(n, dtype=torch.uint8) for n in lengths] for peer in peers}
    sends = {peer: parcels(me, peer, lengths) for peer in peers}
    transport.exchange("a test", sends, received, wire=wire, may_wait=False)
    for peer in peers:
        assert all(map(torch.equal, received[peer], parcels(peer, me, lengths)))


@on_ranks(3)
def test_messages_keep_their_order_on_both_sides_of_what_fits_a_round():
    room = world.link().room
    for lengths in [1], [room], [room + 1], [3, room - 3], [3, room - 2], [room * 3, 1, room]:
        exchange_among([0, 1, 2], lengths, "cpu")


@on_ranks(3)
def test_the_calls_for_nccl_with_a_gloo_group_in_its_place():
    os.environ["GLOBALMODE_DEVICE"] = "cpu"
    link = world.link()
    before = link.nccl, link.nccl_is_open
    link.nccl, link.nccl_is_open = dist.new_group(backend="gloo"), False
    assert (transport.carries("cuda", "cuda"), transport.carries("cuda", "cpu")) == ("cuda", "cpu")
    exchange_among([0, 2], [5, 100_000], "cuda")  # Rank 1 has nothing to move in the group's first call.
    exchange_among([0, 1, 2], [7], "cuda")
    link.nccl, link.nccl_is_open = before
