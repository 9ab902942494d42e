"""A user's own op: its layout rule and its host-memory inputs."""

from globalmode.custom_op.definition import CustomOp, op
from globalmode.custom_op.patterns import register_rule

__all__ = ["CustomOp", "op", "register_rule"]
