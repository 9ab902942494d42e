"""What boxing costs, as the arithmetic that a rank could do in that time."""

from typing import NamedTuple


class Price(NamedTuple):
    per_collective: float
    per_byte: float


# A core does about 50 GFLOP/s, and gloo takes 250 us for a collective and moves 1 GB/s.
_ON_CPU = Price(1e7, 50)
# An estimate: 100 TFLOP/s, 100 us and 50 GB/s.
_ON_ACCELERATOR = Price(1e10, 2000)


def price_on(device_type: str) -> Price:
    return _ON_CPU if device_type == "cpu" else _ON_ACCELERATOR
