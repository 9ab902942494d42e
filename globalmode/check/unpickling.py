"""A `pickle` module for files that hold objects of the script's own classes, which only it can import.

The files were written a moment ago by the user's script, so unpickling them grants it nothing new.
"""

import pickle
from functools import cache
from typing import IO, Any


class _StandIn:
    """Keeps whatever the pickle would have built the real object from, as attributes to compare."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "_StandIn":
        self = super().__new__(cls)
        vars(self).update(arguments=(args, kwargs), items=[])
        return self

    def __setstate__(self, state: Any) -> None:
        vars(self)["state"] = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.append((key, value))

    def append(self, item: Any) -> None:
        vars(self)["items"].append(item)


@cache
def _stand_in(module: str, name: str) -> type:
    return type(name, (_StandIn,), {"__module__": module})


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return _stand_in(module, name) if module == "__main__" else super().find_class(module, name)
        except (ImportError, AttributeError):
            return _stand_in(module, name)


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()
