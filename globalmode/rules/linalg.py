"""Fourier transforms and batched linear algebra: each signal or matrix stays whole."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from globalmode.rules.factors import aligned, broadcast_to, names, tensors, whole
from globalmode.rules.rule import UNSPLIT, Rule
from globalmode.rules.table import rule_for


@rule_for("_fft_c2c _fft_c2r _fft_r2c")
def fft(x: Tensor, dims: Sequence[int], *_: Any) -> Rule:
    return aligned(x, unsplit=dims)


@rule_for("linalg_cross")
def cross(x: Tensor, other: Tensor, *, dim: int = -1) -> Rule:
    return aligned(x, other, unsplit=[dim])


MATRIX, VECTOR, NUMBER = "... _ _", "... _", "..."


def _batched(ops: str, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    pattern = f"{', '.join(inputs)} -> {', '.join(outputs)}"

    @rule_for(ops)
    def batched(*_: Any, check_errors: bool = False, **__: Any) -> Rule | None:
        # A failed check must raise on every rank, and name the matrix by its place in the whole batch.
        return None if check_errors else Rule(pattern)


_batched("cholesky_inverse linalg_matrix_exp", [MATRIX], [MATRIX])
_batched("cholesky_solve linalg_solve_triangular", [MATRIX, MATRIX], [MATRIX])
_batched("triangular_solve", [MATRIX, MATRIX], [MATRIX, MATRIX])
_batched("linalg_cholesky_ex linalg_inv_ex", [MATRIX], [MATRIX, NUMBER])
_batched("linalg_lu_factor_ex linalg_ldl_factor_ex", [MATRIX], [MATRIX, VECTOR, NUMBER])
_batched("linalg_lu_solve linalg_ldl_solve", [MATRIX, VECTOR, MATRIX], [MATRIX])
_batched("linalg_lu", [MATRIX], [MATRIX] * 3)
_batched("_linalg_det", [MATRIX], [NUMBER, MATRIX, VECTOR])
_batched("_linalg_slogdet", [MATRIX], [NUMBER, NUMBER, MATRIX, VECTOR])
_batched("linalg_eig", [MATRIX], [VECTOR, MATRIX])
_batched("geqrf", [MATRIX], [MATRIX, VECTOR])
_batched("linalg_householder_product", [MATRIX, VECTOR], [MATRIX])
_batched("ormqr", [MATRIX, VECTOR, MATRIX], [MATRIX])


def _parts(x: Tensor, *results: tuple[int, bool]) -> Rule:
    """A factorisation. Each result has some dimensions of its own, or is of shape (0,) if not asked for."""
    batch = names(x.ndim - 2)
    outputs = [[*batch, *[UNSPLIT] * ndim] if is_wanted else [UNSPLIT] for ndim, is_wanted in results]
    return Rule(([[*batch, UNSPLIT, UNSPLIT]], outputs))


@rule_for("_linalg_eigh")
def eigh(x: Tensor, triangle: str, vectors: bool) -> Rule:
    return _parts(x, (1, True), (2, vectors))


@rule_for("_linalg_svd")
def svd(x: Tensor, full: bool, vectors: bool, **_: Any) -> Rule:
    return _parts(x, (2, vectors), (1, True), (2, vectors))


@rule_for("linalg_qr")
def qr(x: Tensor, mode: str) -> Rule:
    return _parts(x, (2, mode != "r"), (2, True))


@rule_for("linalg_pinv.atol_rtol_tensor")
def pinv(x: Tensor, *, atol: Tensor | None, rtol: Tensor | None, **_: Any) -> Rule:
    dims = names(x.ndim, unsplit=[-2, -1])
    return Rule(([dims, *(broadcast_to(limit, dims[:-2]) for limit in tensors(atol, rtol))], [dims]))


@rule_for("lu_unpack")
def lu_unpack(data: Tensor, pivots: Tensor, unpack_data: bool, unpack_pivots: bool) -> Rule | None:
    rule = _parts(data, (2, unpack_pivots), (2, unpack_data), (2, unpack_data))
    matrices = rule.inputs[0]
    return Rule(([matrices, matrices[:-1] if pivots.ndim == data.ndim - 1 else whole(pivots)], rule.outputs))


@rule_for("_linalg_solve_ex")
def solve(a: Tensor, b: Tensor, *, check_errors: bool = False, **_: Any) -> Rule | None:
    """Torch tells vectors from matrices by their sizes, so only batches that match are safe to cut."""
    batch = names(a.ndim - 2)
    matches = b.shape == a.shape[:-1] or (b.ndim == a.ndim and b.shape[:-2] == a.shape[:-2])
    if check_errors or not matches:
        return None
    matrices, solutions = [*batch, UNSPLIT, UNSPLIT], [*batch, *[UNSPLIT] * (b.ndim - len(batch))]
    return Rule(([matrices, solutions], [solutions, matrices, matrices[:-1], batch]))
