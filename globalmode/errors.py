"""The errors that globalmode raises."""


class GlobalModeError(RuntimeError):
    """The program cannot go on and still compute what one process computes."""


class PlacementError(GlobalModeError, ValueError):
    """A placement names ranks or devices that do not exist."""


class LayoutError(GlobalModeError, ValueError):
    """An sbp does not fit its tensor or placement, or operands live on different ranks."""


class RankMismatchError(GlobalModeError):
    """The ranks did not run the same program on the same values."""


class RankLostError(GlobalModeError):
    """Another rank ended before a collective. Its own error is the cause; this one only follows."""


class RankTimeoutError(GlobalModeError):
    """Another rank did not reach a collective within the time limit."""


class Unsendable(Exception):
    """A leader cannot give its followers an argument or an op, and so does the work another way."""
