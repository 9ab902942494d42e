"""Swapping the kernels into diffusers' models."""

from globalmode_kernels.fusion.everywhere import fuse_all, unfuse_all
from globalmode_kernels.fusion.models import Fusion, fuse, unfuse

__all__ = ["Fusion", "fuse", "fuse_all", "unfuse", "unfuse_all"]
