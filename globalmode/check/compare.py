"""Comparing text, arrays and files within a tolerance. Each function says how they differ, or None."""

import filecmp
import gzip
import io
import re
import zipfile
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from importlib import import_module
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from globalmode.check import unpickling
from globalmode.check.spread import Spread

DEFAULT_TOLERANCE = 1e-4
# A few units in the last place: a different summation order moves coarse floats by that much.
COARSE_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}
_FLOAT = re.compile(r"((?<![\w.])-?(?:\d+\.\d*(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)(?!\.?\d))")
_LEAST_DECIMALS_TO_FLIP = 3


@dataclass(frozen=True)
class Comparer:
    """Floats match if |a - b| <= tolerance * (1 + |a|); None picks it by dtype. All else must be equal."""

    tolerance: float | None = None
    ignore: re.Pattern[str] | None = None
    spread: Spread | None = None
    """Is told of each gap, and may excuse one that is past the tolerance."""
    place: tuple[Hashable, ...] = ()
    series: tuple[Hashable, ...] = ()
    """`place` without its line numbers and list indices: the losses of all steps are one series."""

    def at(self, key: Hashable, series: Hashable = None) -> "Comparer":
        """The comparer for a part of an output. `series` stands in for a key that only counts."""
        if self.spread is None:
            return self
        return replace(
            self, place=(*self.place, key), series=(*self.series, key if series is None else series)
        )

    def is_rounding(self, gap: float) -> bool:
        return self.spread is not None and self.spread.covers(self.place, self.series, gap)

    def tolerance_for(self, dtype: str = "float32") -> float:
        if self.tolerance is not None:
            return self.tolerance
        return COARSE_TOLERANCES.get(dtype.removeprefix("torch."), DEFAULT_TOLERANCE)

    def text(self, one: str, many: str) -> str | None:
        lines = zip_longest(self._lines(one), self._lines(many), fillvalue=(0, None))
        differing = [
            (a, b) for a, b in lines if a[1] is None or b[1] is None or not self._line(a[0], a[1], b[1])
        ]
        if not differing:
            return None
        (number, a), (other_number, b) = differing[0]
        more = f" (and {len(differing) - 1} more)" * (len(differing) > 1)
        start = next((i for i, (x, y) in enumerate(zip(a or "", b or "")) if x != y), 0)
        a, b = ("(no such line)" if line is None else _around(line, start) for line in (a, b))
        return f"line {number or other_number}{more}\n    one process: {a}\n    on ranks:    {b}"

    def _lines(self, text: str) -> list[tuple[int, str | None]]:
        numbered = enumerate(text.splitlines(), 1)
        return [(number, line) for number, line in numbered if not (self.ignore and self.ignore.search(line))]

    def _line(self, number: int, one: str, many: str) -> bool:
        if one == many and self.spread is None:
            return True
        a, b = _FLOAT.split(one), _FLOAT.split(many)
        # Columns are padded to the widest number, and a sign can come and go.
        words_match = ["".join(x.split()) for x in a[::2]] == ["".join(x.split()) for x in b[::2]]
        if not (len(a) == len(b) > 1 and words_match):
            return one == many
        line = self.at(number, series=re.sub(r"[\d\s]", "", "".join(a[::2])))
        for i in range(1, len(a), 2):
            is_in_list = "[" in one and a[i - 1].rstrip().endswith((",", "["))
            if not line.at(i, series="item" if is_in_list else None)._printed_float(a[i], b[i]):
                return False
        return True

    def _printed_float(self, one: str, many: str) -> bool:
        """Rounding may flip the last digit of a number that was printed with several."""
        a, b, tolerance = Decimal(one), Decimal(many), Decimal(self.tolerance_for())
        allowed = tolerance * (1 + abs(a))
        decimals = min(len(text.lower().partition("e")[0].partition(".")[2]) for text in (one, many))
        if tolerance and decimals >= _LEAST_DECIMALS_TO_FLIP:
            allowed = max(allowed, Decimal(1).scaleb(int(a.as_tuple().exponent)))
        return self.is_rounding(float(abs(a - b) / (1 + abs(a)))) or abs(a - b) <= allowed

    def arrays(self, one: Any, many: Any, dtype: str | None = None) -> str | None:
        if one.shape != many.shape or one.dtype != many.dtype:
            return f"{one.dtype}{list(one.shape)} in one process, {many.dtype}{list(many.shape)} on ranks"
        if one.dtype.kind == "O":
            return self.values(one.tolist(), many.tolist())
        if one.dtype.names:
            a, b = ({name: array[name] for name in one.dtype.names} for array in (one, many))
            return self.values(a, b)
        if one.dtype.kind in "fc":
            tolerance = self.tolerance_for(dtype or one.dtype.name)
            wrong = ~np.isclose(many, one, rtol=tolerance, atol=tolerance, equal_nan=True)
            if self.spread and self.is_rounding(_largest_gap(one, many)):
                return None
        else:
            wrong = np.asarray(one != many)
        if not wrong.any():
            return None
        index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        where = f"{wrong.sum():,} of {wrong.size:,} values; at {list(index)}, " if index else ""
        return f"{where}{one[index]!s} in one process and {many[index]!s} on ranks"

    def values(self, one: Any, many: Any, path: str = "") -> str | None:
        import torch

        problem = None
        if type(one) is not type(many):
            problem = f"a {type(one).__name__} in one process, a {type(many).__name__} on ranks"
        elif isinstance(one, torch.Tensor):
            if one.dtype != many.dtype:
                problem = f"{one.dtype} in one process, {many.dtype} on ranks"
            else:
                problem = self.arrays(to_numpy(one), to_numpy(many), str(one.dtype))
        elif isinstance(one, np.ndarray | np.generic | float | complex):
            problem = self.arrays(np.asarray(one), np.asarray(many))
        elif isinstance(one, Mapping):
            if one.keys() == many.keys():
                found = (self.at(key).values(one[key], many[key], f"{path}[{key!r}]") for key in one)
                return next(filter(None, found), None)
            problem = f"only one has the key {min(map(repr, one.keys() ^ many.keys()))}"
        elif isinstance(one, list | tuple):
            if len(one) == len(many):
                found = (
                    self._item(i, a).values(a, b, f"{path}[{i}]") for i, (a, b) in enumerate(zip(one, many))
                )
                return next(filter(None, found), None)
            problem = f"{len(one)} items in one process, {len(many)} on ranks"
        elif isinstance(one, str):
            problem = self.text(one, many)
        elif one is not many and getattr(one, "__dict__", None) and not isinstance(one, type):
            return self.values(vars(one), vars(many), path)
        elif one != many:
            problem = f"{one!r:.80} in one process and {many!r:.80} on ranks"
        return f"{path}: {problem}" if problem and path else problem

    def _item(self, index: int, value: Any) -> "Comparer":
        """A list of numbers or of records is a history. One of tensors is more often a model's layers."""
        return self.at(index, series="item" if isinstance(value, float | Mapping) else None)

    def files(self, one: Path, many: Path) -> str | None:
        if filecmp.cmp(one, many, shallow=False):
            return None
        suffix = one.suffix.lower()
        try:
            if suffix in _PICTURES:
                return self._pictures(one, many, *_PICTURES[suffix])
            if suffix in _READERS:
                return self.values(_READERS[suffix](one), _READERS[suffix](many))
            return self.text(one.read_text(encoding="utf-8"), many.read_text(encoding="utf-8"))
        except Exception as error:  # each library has errors of its own for a file it cannot read
            reason = type(error).__name__
            return f"the bytes differ, and the file could not be read for its numbers ({reason})"

    def _pictures(self, one: Path, many: Path, most_levels: int, mean_levels: float) -> str | None:
        a, b = _pixels(one), _pixels(many)
        if a.shape != b.shape:
            return f"{a.shape[2]}x{a.shape[1]} pixels in one process, {b.shape[2]}x{b.shape[1]} on ranks"
        gap = np.abs(a - b)
        most = self.at("most").is_rounding(gap.max() / 255) or gap.max() <= most_levels
        mean = self.at("mean").is_rounding(gap.mean() / 255) or gap.mean() <= mean_levels
        if most and mean:
            return None
        return f"pixels differ by up to {gap.max():g} levels, {gap.mean():.2f} on average"


def to_numpy(tensor: Any) -> Any:
    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    coarse = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if coarse else tensor).resolve_conj().resolve_neg().numpy()


def _around(line: str, position: int) -> str:
    start = max(0, position - 60) if len(line) > 160 else 0
    return "..." * (start > 0) + line[start : start + 160] + "..." * (len(line) > start + 160)


def _largest_gap(one: Any, many: Any) -> float:
    """In the terms of the tolerance. It is NaN or infinite if only one side is."""
    differs = (one != many) & ~(np.isnan(one) & np.isnan(many))
    with np.errstate(all="ignore"):
        return float((np.abs(one[differs] - many[differs]) / (1 + np.abs(one[differs]))).max(initial=0))


def _pixels(path: Path) -> Any:
    with import_module("PIL.Image").open(path) as picture:
        frames = import_module("PIL.ImageSequence").Iterator(picture)
        return np.stack([np.asarray(f.convert("RGBA") if f.mode == "P" else f, np.float32) for f in frames])


def _torch_file(path: Path) -> Any:
    import torch

    return torch.load(path, map_location="cpu", weights_only=False, pickle_module=unpickling)


def _numpy_archive(path: Path) -> Any:
    with np.load(path, allow_pickle=True) as archive:
        return dict(archive)


def _zip_file(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name).decode("latin-1") for name in archive.namelist()}


# The largest and the mean difference in levels. A lossy encoder spreads one flipped level over a block.
_PICTURES = dict.fromkeys((".png", ".bmp", ".tif", ".tiff", ".ppm", ".pgm"), (1, 1.0))
_PICTURES |= dict.fromkeys((".jpg", ".jpeg", ".webp", ".gif"), (32, 0.5))
_READERS: dict[str, Callable[[Path], Any]] = {
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".bin", ".tar"), _torch_file),
    **dict.fromkeys((".pkl", ".pickle"), lambda path: unpickling.load(io.BytesIO(path.read_bytes()))),
    ".npy": lambda path: np.load(path, allow_pickle=True),
    ".npz": _numpy_archive,
    ".safetensors": lambda path: import_module("safetensors.torch").load_file(path),
    ".gz": lambda path: gzip.decompress(path.read_bytes()).decode("latin-1"),
    ".zip": _zip_file,
}
