"""A pipeline's guidance and its scheduler's `step`, as one `guided_step`."""

import sys
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from globalmode import _torch
from globalmode._torch.fusion import DDIM_VARIANCE, advance_scheduler, step_index
from globalmode_kernels import schedulers
from globalmode_kernels.fusion.deferred import Frame, args_of, value
from globalmode_kernels.fusion.layers import kind_of_function
from globalmode_kernels.fusion.matches import ADD, MULTIPLY, SUBTRACT
from globalmode_kernels.ops.guided_step import KERNEL

_OPTIONS = {
    "ddim": {"return_dict", "generator", "eta"},
    "euler": {"return_dict", "generator"},
    "flow_match": {"return_dict", "generator"},
}
_host_copies = WeakIdKeyDictionary()


def obstacle(scheduler: Any) -> str | None:
    """Why `guided_step` cannot do this scheduler's step, if it cannot."""
    kind = _kind(scheduler)
    if kind not in _OPTIONS:
        return f"the step of {type(scheduler).__name__} is not that of DDIM, Euler or flow-matching Euler"
    if kind == "ddim" and kind_of_function(getattr(type(scheduler), DDIM_VARIANCE)) != "ddim_variance":
        return "its variance is not that of DDIM"
    if not vars(scheduler).keys().isdisjoint(("step", DDIM_VARIANCE)):
        return "its step has been replaced"
    config = scheduler.config
    if kind == "flow_match":
        return "it samples stochastically" if config.stochastic_sampling else None
    if config.prediction_type not in ("epsilon", "sample", "v_prediction"):
        return f"its prediction_type is {config.prediction_type!r}"
    return "thresholding takes a quantile of each sample" if kind == "ddim" and config.thresholding else None


def _kind(scheduler: Any) -> str | None:
    return kind_of_function(getattr(type(scheduler), "step", None))


def next_sample(
    frame: Frame, scheduler: Any, prediction: Any, timestep: Any, sample: Any, options: Any
) -> Any:
    """What `scheduler.step` would give as `prev_sample`, or None if it has to be called itself."""
    kind = _kind(scheduler)
    if kind is None or obstacle(scheduler) or not options.keys() <= _OPTIONS[kind]:
        return None
    if scheduler.num_inference_steps is None or not isinstance(timestep, Tensor) or timestep.ndim:
        return None
    eta = options.get("eta", 0.0)
    if type(eta) not in (int, float) or eta < 0:
        return None
    row = _coefficients(kind, scheduler, timestep, eta)
    if row is None:
        return None
    args = (sample, *_guidance(frame, prediction), row)
    if not KERNEL.takes((*args, None)):
        return None
    noise = None
    if eta:
        draw = sys.modules[type(scheduler).step.__module__].randn_tensor
        noise = draw(
            sample.shape, generator=options.get("generator"), device=sample.device, dtype=sample.dtype
        )
    result = KERNEL(*args, noise)
    if args_of(prediction, ADD):
        frame.pop(prediction, None)
    if kind != "ddim":
        advance_scheduler(scheduler)
    return result


def _guidance(frame: Frame, prediction: Any) -> tuple[Any, Any, float]:
    """The operands of `uncond + scale * (cond - uncond)`. Any other prediction counts as both."""
    terms = args_of(prediction, ADD)
    factors = terms and args_of(terms[1], MULTIPLY)
    difference = factors and args_of(factors[1], SUBTRACT)
    if difference and difference[1] is terms[0] and type(factors[0]) in (int, float):
        return value(frame, terms[0]), value(frame, difference[0]), float(factors[0])
    whole = value(frame, prediction)
    return whole, whole, 0.0


def _coefficients(kind: str, scheduler: Any, timestep: Tensor, eta: float) -> Tensor | None:
    """Worked out afresh at each step, since a callback may change the scheduler between two."""
    if timestep.is_floating_point() == (kind == "ddim"):
        return None
    if kind == "ddim":  # Its own step waits for the timestep too.
        columns = schedulers.ddim(scheduler, [int(timestep)], scheduler.alphas_cumprod.tolist(), eta)
        return schedulers.table(columns)[0]
    if not getattr(scheduler, "is_scale_input_called", True):  # which its own step warns of
        return None
    at = step_index(scheduler, timestep)
    pair = _on_host(scheduler.sigmas, is_last_use=at + 1 >= len(scheduler.timesteps))[at : at + 2]
    if len(pair) != 2 or not pair[0]:
        return None
    columns = schedulers.euler(scheduler, pair) if kind == "euler" else schedulers.flow(pair)
    return schedulers.table(columns)[0]


def _on_host(sigmas: Tensor, is_last_use: bool) -> list[float]:
    """The values of a table, which is read from a device once for each version so that steps do not wait.

    That assumes that a write changes the version. Writes through `.data` and to inference tensors do not, so
    the last step, after which a pipeline waits anyway, reads the table again.
    """
    if sigmas.is_cpu:
        return sigmas.tolist()
    version = _torch.version(sigmas)
    if sigmas not in _host_copies or _host_copies[sigmas][0] != version:
        _host_copies[sigmas] = version, sigmas.tolist()
    values: list[float] = (_host_copies.pop(sigmas) if is_last_use else _host_copies[sigmas])[1]
    if is_last_use and sigmas.tolist() != values:
        raise RuntimeError(
            "scheduler.sigmas was written to through .data or in inference mode, so fused steps used its "
            "old values. Assign a new tensor to scheduler.sigmas, or fuse only the pipeline's models."
        )
    return values
