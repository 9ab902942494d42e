"""The private APIs of autograd's engine."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

current_node: Callable[[], Any] = torch._C._current_autograd_node
backward_pass_id = torch._C._current_graph_task_id


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward pass is complete."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def run_early(node: Any) -> None:
    """Have autograd run a node as soon as it is ready, and not in the order in which nodes were made."""
    node._set_sequence_nr(2**62)


def saved_tensor_hooks() -> object:
    """The hooks that pack what autograd saves, as checkpointing installs them."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def has_accumulation_hooks(leaf: torch.Tensor) -> bool:
    return bool(leaf._post_accumulate_grad_hooks)


@contextmanager
def before_reading_grad(callback: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """Be told of each tensor whose `.grad` Python reads."""
    own = torch._C.TensorBase.__dict__["grad"]

    def read(tensor: torch.Tensor) -> Any:
        callback(tensor)
        with torch._C.DisableTorchFunction():
            return own.__get__(tensor)

    for name in "grad", "_grad":
        setattr(torch.Tensor, name, property(read, own.__set__, own.__delete__))
    try:
        yield
    finally:
        for name in "grad", "_grad":
            delattr(torch.Tensor, name)


@contextmanager
def backward_under(mode: AbstractContextManager[Any]) -> Iterator[None]:
    """Have the next backward pass run under a mode, and with subclasses' `__torch_function__` at work.

    Both are set aside while `backward()` itself is handled, and hooks would run without them.
    """
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run_under_mode(*args: Any, **kwargs: Any) -> Any:
        torch.autograd._engine_run_backward = run  # type: ignore[attr-defined]
        with mode, torch._C._EnableTorchFunction():
            return run(*args, **kwargs)

    torch.autograd._engine_run_backward = run_under_mode  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.autograd._engine_run_backward = run  # type: ignore[attr-defined]


def in_backward() -> bool:
    """Whether this thread is running a backward pass; on a GPU that is a thread of torch's own."""
    return torch._C._current_graph_task_id() != -1
