"""Putting the kernels into a model, by matching ops in its own code. docs/kernels.md says how."""

from globalmode_kernels.fusion.everywhere import fuse_all, unfuse_all
from globalmode_kernels.fusion.models import Fusion, fuse, unfuse

__all__ = ["Fusion", "fuse", "fuse_all", "unfuse", "unfuse_all"]
