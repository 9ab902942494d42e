"""Running PyTorch's ops on global tensors.

There are two ways in. `router` takes every aten op, under autograd, and is complete. `calls` takes torch
functions, above autograd: it learns what the router did for a call, and repeats that in one hop.
"""

from globalmode.dispatch import calls, router, steps
from globalmode.dispatch import workers as workers
from globalmode.tensor.base import GlobalTensor as GlobalTensor

GlobalTensor.__torch_function__ = classmethod(calls.torch_function)  # type: ignore[assignment,method-assign]
GlobalTensor.__torch_dispatch__ = classmethod(router.torch_dispatch)  # type: ignore[assignment,method-assign]


def forget_decisions() -> None:
    """Decide every op afresh, since its rule may have changed."""
    for decisions in (calls._CALLS, router._handlers, steps._STEPS):
        decisions.clear()
