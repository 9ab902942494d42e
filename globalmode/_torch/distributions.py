"""The one place where torch's distributions read memory that they have not filled."""

from typing import Any

import torch


def zero_von_mises_scratch() -> None:
    """`VonMises` merges its draws into a `torch.empty`, which differs between ranks outside any block."""
    module: Any = torch.distributions.von_mises
    sample = module._rejection_sample
    module._rejection_sample = lambda *parameters: sample(*parameters[:-1], parameters[-1].zero_())
