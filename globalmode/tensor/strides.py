"""Arithmetic on shapes and strides."""

from collections.abc import Sequence

Ints = tuple[int, ...]


def contiguous(shape: Sequence[int]) -> Ints:
    return _packed(shape, range(len(shape)))


def is_dense(shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether the elements fill a block of memory, in some order, with no gap and no overlap."""
    expected = 1
    for pitch, size in sorted((pitch, size) for pitch, size in zip(stride, shape) if size != 1):
        if pitch != expected:
            return 0 in shape
        expected *= size
    return True


def dense(shape: Sequence[int], stride: Sequence[int]) -> Ints:
    """Gapless strides that keep the order of the dimensions in memory."""
    if is_dense(shape, stride):
        return tuple(stride)
    if 0 in stride:
        return contiguous(shape)
    return ordered_like(shape, stride)


def ordered_like(shape: Sequence[int], stride: Sequence[int]) -> Ints:
    """Gapless strides for `shape`, with the dimensions in the order that `stride` gives them in memory."""
    return _packed(shape, sorted(range(len(shape)), key=lambda dim: -stride[dim]))


def resized(shape: Sequence[int], stride: Sequence[int], new_shape: Sequence[int]) -> Ints:
    """The strides of a tensor that is laid out like this one, with some dimensions of other sizes.

    >>> resized((4, 6, 5), (30, 5, 1), (4, 2, 5))
    (10, 5, 1)
    """
    result = list(stride)
    for dim, (old, new) in enumerate(zip(shape, new_shape)):
        period = old * result[dim]
        if old != new and old > 1 and period:
            for other, pitch in enumerate(result):
                if other != dim and pitch % period == 0:
                    result[other] = pitch // old * max(new, 1)
    return tuple(result)


def same_order(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two sets of strides put every element in the same place."""
    return 0 in shape or all(a == b or size == 1 for size, a, b in zip(shape, first, second))


def span(shape: Sequence[int], stride: Sequence[int]) -> int:
    """The number of elements from the first to the last, gaps included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * pitch for size, pitch in zip(shape, stride))


def _packed(shape: Sequence[int], outermost_first: Sequence[int]) -> Ints:
    stride = [1] * len(shape)
    pitch = 1
    for dim in reversed(outermost_first):
        stride[dim] = pitch
        pitch *= max(shape[dim], 1)
    return tuple(stride)
