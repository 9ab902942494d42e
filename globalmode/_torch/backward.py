"""The private APIs of autograd's engine."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

current_node: Callable[[], Any] = torch._C._current_autograd_node
backward_pass_id = torch._C._current_graph_task_id
keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph

follows_backward = False
"""On a follower: whether the leader issued the present command in a backward pass."""


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward pass is complete."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensor_hooks() -> object:
    """The hooks that pack what autograd saves, as checkpointing installs them."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def leaf_behind(node: Any) -> torch.Tensor | None:
    """The leaf whose gradient the node stores, or passes on from a cast such as autocast keeps."""
    if type(node).__name__ == "ToCopyBackward0":
        node = node.next_functions[0][0]
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def has_accumulation_hooks(leaf: torch.Tensor) -> bool:
    return bool(leaf._post_accumulate_grad_hooks)


def only_accumulates(tensor: torch.Tensor) -> bool:
    """Whether the running pass would add the tensor's gradient to its `.grad` as it is, and call no hook."""
    return (
        tensor.is_leaf
        and not (tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
        and getattr(tensor, "grad_dtype", tensor.dtype) is tensor.dtype
        and is_plain_backward()
    )


def is_plain_backward() -> bool:
    """False under `grad()`, `backward(inputs=...)` and `create_graph`."""
    return torch.autograd._is_checkpoint_valid() and not torch.is_grad_enabled()


grad_property: Any = torch._C.TensorBase.__dict__["grad"]
_grad_callbacks: list[Callable[[torch.Tensor], None]] = []


@contextmanager
def before_using_grad(callback: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """Be told of each tensor whose `.grad` Python reads, sets or deletes."""

    def announced(access: Callable[..., Any]) -> Callable[..., Any]:
        def use(tensor: torch.Tensor, *value: Any) -> Any:
            for each in tuple(_grad_callbacks):
                each(tensor)
            with torch._C.DisableTorchFunction():
                return access(tensor, *value)

        return use

    get, put, delete = map(
        announced, (grad_property.__get__, grad_property.__set__, grad_property.__delete__)
    )
    for name in () if _grad_callbacks else ("grad", "_grad"):
        setattr(torch.Tensor, name, property(get, put, delete))
    _grad_callbacks.append(callback)
    try:
        yield
    finally:
        _grad_callbacks.remove(callback)
        for name in () if _grad_callbacks else ("grad", "_grad"):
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
    return torch._C._current_graph_task_id() != -1 or follows_backward
