"""An item's random draws, which depend on the state at the call of `map` and on the item's position."""

import pickle
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from globalmode import _torch
from globalmode.comm import gpus, world
from globalmode.mapping.references import instances

KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
DEFAULTS: list[Any] = [torch.default_generator, np.random.get_state.__self__, random.seed.__self__]  # type: ignore[attr-defined]
_STREAM, _AFTERWARDS = -1, -2  # positions that are no item's


def generators_in(values: list[Any]) -> list[Any]:
    found = instances(values, KINDS)
    return [g for g in found if not isinstance(g, random.SystemRandom) and not any(g is d for d in DEFAULTS)]


class Seeds:
    """Making one advances each generator that it seeds, so that the next `map` has other draws.

    A generator that is the function's only one of its kind is seeded like the default ones, but for the first
    item, which gets it as it is. Where there are several, each is taken to belong to one item, as in
    `generators[i]`, and keeps the seed that it was given.
    """

    def __init__(self, referred_to: list[Any]) -> None:
        found = generators_in(referred_to)
        self.lone = [each for kind in KINDS if len(alike := instances(found, kind)) == 1 for each in alike]
        self.listed = [each for each in found if each not in self.lone]
        self._first_states = list(map(state_of, [*self.lone, *self.listed]))
        self.keys = list(map(_draw_key, [*DEFAULTS, *self.lone]))
        for generator, key in zip(self.lone, self.keys[len(DEFAULTS) :]):
            _seed(generator, key, _AFTERWARDS)

    @contextmanager
    def of_item(self, position: int, drawn: list[int]) -> Iterator[None]:
        """`drawn` gets the positions in `listed` of the generators that the item has used."""
        with _restored([*self.lone, *self.listed]):
            for generator, state in zip([*self.lone, *self.listed], self._first_states):
                _set_state(generator, state)
            for generator, key in zip([*DEFAULTS, *self.lone] if position else DEFAULTS, self.keys):
                _seed(generator, key, position)
            yield
            states = zip(map(state_of, self.listed), self._first_states[len(self.lone) :])
            drawn += [index for index, (now, first) in enumerate(states) if now != first]

    def of_stream(self, items: Iterable[Any]) -> Iterator[Any]:
        """It is read ahead at moments that vary, so it must not share its draws with the caller."""
        with _restored(self.lone):
            for generator, key in zip([*DEFAULTS, *self.lone], self.keys):
                _seed(generator, key, _STREAM)
            stream = iter(items)
            states = _states(self.lone)
        while True:
            with _restored(self.lone):
                _set_states(self.lone, states)
                item = next(stream, self)
                states = _states(self.lone)
            if item is self:
                return
            yield item


def _seed(generator: Any, key: int, position: int) -> None:
    seed = (
        key + position - _AFTERWARDS
    )  # torch's CPU generator uses only 32 bits, in which hashes would meet.
    if generator is torch.default_generator:
        torch.manual_seed(seed)  # and those of the GPUs
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(divmod(seed, 1 << 32) if isinstance(generator, np.random.RandomState) else seed)


def _draw_key(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        with _torch.unseen():
            return int(torch.randint(1 << 56, (), generator=generator, device=generator.device))
    return int.from_bytes(
        generator.randbytes(7) if isinstance(generator, random.Random) else generator.bytes(7)
    )


@contextmanager
def _restored(generators: list[Any]) -> Iterator[None]:
    states = _states(generators)
    try:
        yield
    finally:
        _set_states(generators, states)


def _states(generators: list[Any]) -> list[Any]:
    """Of the default generators too, and last of the GPU's."""
    with _torch.unseen():
        return [*map(state_of, [*DEFAULTS, *generators]), gpus.random_state() if world.has_gpu() else None]


def _set_states(generators: list[Any], states: list[Any]) -> None:
    for generator, state in zip([*DEFAULTS, *generators], states):
        _set_state(generator, state)
    if states[-1] is not None:
        with _torch.unseen():
            gpus.set_random_state(states[-1])


def state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        with _torch.unseen():
            return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    is_pythons = isinstance(generator, random.Random)
    return pickle.dumps(generator.getstate() if is_pythons else generator.get_state(legacy=False))


def _set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        with _torch.unseen():
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(
            pickle.loads(state)
        )
