"""Running one process with other rounding errors in its sums, such as another order of the terms would give.

Each op that sums is also computed in a wider type, which shows its rounding error. A random multiple of
that error is then added, element by element. So only the last bits change, and exact results stay exact.
"""

from contextlib import suppress
from typing import Any

import torch

from globalmode import _torch

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}
# Under inference_mode, composite ops such as `linear` arrive whole.
_NAMES = """
    mm addmm bmm baddbmm addbmm mv addmv dot matmul linear einsum
    convolution convolution_backward conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    sum nansum mean var std var_mean std_mean norm linalg_vector_norm logsumexp cumsum
    native_batch_norm _native_batch_norm_legit cudnn_batch_norm batch_norm native_batch_norm_backward
    native_layer_norm layer_norm native_layer_norm_backward native_group_norm group_norm
    native_group_norm_backward _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
    nll_loss_forward mse_loss embedding_dense_backward
"""


def round_differently(scale: int) -> None:
    """For the rest of this thread's life."""
    torch.compiler.set_stance("force_eager")  # A compiled graph would hide its ops.
    OtherRounding(scale).__enter__()  # type: ignore[no-untyped-call]


class OtherRounding(_torch.DispatchMode):
    """Adds up to `scale` times each error. Opposite scales make opposite changes."""

    def __init__(self, scale: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._ops = {op for name in _NAMES.split() for op in _torch.aten_overloads(name)}
        self._scale, self._generator = scale, torch.Generator().manual_seed(abs(scale))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(each is not torch.Tensor for each in types):
            return NotImplemented  # The subclass goes first, and we see the ops on its plain tensors.
        if func not in self._ops:
            return func(*args, **kwargs)
        precise = None
        # First, and on copies, since batch norm updates its statistics in place.
        with suppress(RuntimeError):  # Not every kernel takes the wider type.
            wide_args, wide_kwargs = _torch.tree_map(_widened, (args, kwargs))
            precise = func(*wide_args, **wide_kwargs)
        result = func(*args, **kwargs)
        if precise is not None:
            for each, exact in zip(_torch.tree_flatten(result)[0], _torch.tree_flatten(precise)[0]):
                if _is_plain_float(each) and _is_plain_float(exact) and each.shape == exact.shape:
                    self._add_error(each, exact.to(each.dtype))
        return result

    def _add_error(self, result: torch.Tensor, exact: torch.Tensor) -> None:
        error = (result - exact).nan_to_num(0, 0, 0)
        draws = torch.randint(-1, 2, result.shape, generator=self._generator, device="cpu", dtype=torch.int8)
        result.add_(error.abs() * draws.to(result.device), alpha=self._scale)


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.to(_WIDER.get(value.dtype, value.dtype), copy=True)
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def _is_plain_float(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.is_meta or value.is_nested:
        return False
    return value.is_floating_point() and value.layout == torch.strided
