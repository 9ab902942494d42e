"""What a rewrite gives back."""

from dataclasses import dataclass, field


@dataclass(frozen=True, order=True)
class Note:
    """Code that was left alone: where, why, and what to do."""

    file: str
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}"


@dataclass(frozen=True)
class Result:
    """The new bytes of a file, and notes on what could not be converted."""

    source: bytes
    notes: list[Note] = field(default_factory=list)
    changed: bool = False
    left_alone: bool = False
    """The file opts out, or deals with ranks by itself, so no part of it may be converted."""
    imports_globalmode: bool = False
    """The file did so before the rewrite, by hand or from an earlier one."""
    alias: str | None = None
    """The name that the wrappers in a changed file call the runtime by."""
    manages_ranks: bool = False
    """It uses `torch.distributed`, or a library that does."""
    by_hand: bool = False
    """It imports globalmode in a way that no rewrite does."""
    entry: str | None = None
    """The entry call that the file had before: `"lead"` or `"enter_global_mode"`."""


class RewriteError(ValueError):
    """A file is not valid Python, or is past a limit. Reads `file:line: reason`."""

    def __init__(self, file: str, line: int, reason: str) -> None:
        super().__init__(file, line, reason)
        self.file, self.line, self.reason = file, line, reason

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason}"
