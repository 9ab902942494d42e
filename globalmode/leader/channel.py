"""The stream of commands, from the leader to every follower. Nothing comes back on it."""

from collections import deque
from datetime import timedelta

import torch

from globalmode import _torch
from globalmode.comm.link import COMMAND_TAG, Link

_ROOM = 256 << 10
_WINDOW = 16
"""How many messages a follower may lag. It has a receive posted for each, so the leader need not wait."""
_HEAD = 4  # bytes, for the length of the frame that is still to come
_FOREVER = timedelta(days=36500)


class _Slot:
    def __init__(self) -> None:
        self.memory = bytearray(_HEAD + _ROOM)
        with _torch.unseen(), torch.inference_mode(False):
            self.tensor = torch.frombuffer(self.memory, dtype=torch.uint8)
        self.works: list[tuple[int, _torch.Work]] = []


class Sender:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._slots = deque(_Slot() for _ in range(_WINDOW))

    def send(self, frame: bytes) -> None:
        link = self._link
        for start in range(0, len(frame), _ROOM):
            self._slots.rotate()
            slot, part = self._slots[0], frame[start : start + _ROOM]
            while slot.works:
                peer, work = slot.works.pop()
                link.wait(work, [peer], "did not keep up with the leader's commands")
            slot.memory[: _HEAD + len(part)] = (len(frame) - start).to_bytes(_HEAD) + part
            with _torch.no_torch_function(), _torch.untraced():
                message = [slot.tensor[: _HEAD + len(part)]]
                for peer in link.peers:
                    try:
                        slot.works.append(
                            (peer, _torch.unprofiled(link.gloo.send, message, peer, COMMAND_TAG))
                        )
                    except RuntimeError:
                        raise link.lost([peer]) from None


class Receiver:
    def __init__(self, link: Link) -> None:
        self._gloo = link.gloo
        self._slots = deque(self._posted(_Slot()) for _ in range(_WINDOW))

    def receive(self) -> bytearray | None:
        """The next frame, however long the leader takes, or None if the leader has gone."""
        frame = bytearray()
        try:
            while True:
                slot = self._slots.popleft()
                slot.works.pop()[1].wait(_FOREVER)
                left = int.from_bytes(slot.memory[:_HEAD])
                frame += slot.memory[_HEAD : _HEAD + min(left, _ROOM)]
                self._slots.append(self._posted(slot))
                if left <= _ROOM:
                    return frame
        except RuntimeError:
            return None

    def _posted(self, slot: _Slot) -> _Slot:
        slot.works.append((0, self._gloo.recv([slot.tensor], 0, COMMAND_TAG)))
        return slot
