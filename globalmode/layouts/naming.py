"""Saying which public function was given a bad placement or sbp."""

from globalmode.errors import LayoutError, PlacementError


class naming:
    """A context that puts a function's name in front of the layout and placement errors raised in it."""

    def __init__(self, function: str) -> None:
        self.function = function

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, LayoutError | PlacementError) and not str(error).startswith(
            f"{self.function}()"
        ):
            error.args = (f"{self.function}(): {error}",)
