"""Fused CUDA kernels for diffusion models, with layout rules, so that split tensors stay split.

CPU tensors, and machines without CuPy, run PyTorch references.
"""

from globalmode_kernels.fusion import Fusion, fuse, fuse_all, unfuse, unfuse_all
from globalmode_kernels.ops.biased_residual import biased_residual
from globalmode_kernels.ops.cat_gelu import cat_gelu
from globalmode_kernels.ops.fused_qkv_reshape import fused_qkv_reshape
from globalmode_kernels.ops.gated_residual import gated_residual
from globalmode_kernels.ops.geglu import geglu
from globalmode_kernels.ops.group_norm_silu import group_norm_silu
from globalmode_kernels.ops.guided_step import guided_step
from globalmode_kernels.ops.host_scalar_add import host_scalar_add
from globalmode_kernels.ops.modulated_layer_norm import modulated_layer_norm
from globalmode_kernels.ops.prepare_qkv import prepare_qkv
from globalmode_kernels.runtime.drivers import KernelWarning
from globalmode_kernels.schedulers import step_coefficients

__all__ = [
    "Fusion",
    "KernelWarning",
    "biased_residual",
    "cat_gelu",
    "fuse",
    "fuse_all",
    "fused_qkv_reshape",
    "gated_residual",
    "geglu",
    "group_norm_silu",
    "guided_step",
    "host_scalar_add",
    "modulated_layer_norm",
    "prepare_qkv",
    "step_coefficients",
    "unfuse",
    "unfuse_all",
]
