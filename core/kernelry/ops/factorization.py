"""The kernels of `kr.linalg`, on stacks of matrices.

The rules of the factorizations are the textbook ones, which take and give conjugated gradients.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Attrs, Inputs, Shape, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import (
    KernelNotFoundError,
    KernelryError,
    ShapeError,
)
from kernelry.engine.execution.dispatch import as_tuple, dispatch
from kernelry.engine.registry.ops import register_op
from kernelry.ops.arguments import (
    broadcast_shapes,
    require_canonical,
)
from kernelry.ops.arrangement import as_matrices, tril
from kernelry.ops.contraction import diagonal
from kernelry.ops.creation import arange, eye
from kernelry.ops.elementwise import conj, where
from kernelry.ops.manipulation import (
    broadcast_to,
    concat,
)
from kernelry.ops.promotion import promote, shared_dtype
from kernelry.ops.reduction import widened
from kernelry.ops.sample_data import Rng, values

_DTYPES = (dtypes.float32, dtypes.float64, dtypes.complex64, dtypes.complex128)
Tensors = tuple[Tensor, ...]


class LinAlgError(KernelryError, np.linalg.LinAlgError):
    """A matrix that is singular, not positive definite or not finite, where that is required."""


def factorize(kernel: str, x: Any, **attrs: Any) -> Tensors:
    (x,) = promote(kernel, x, inexact=True)
    return as_tuple(dispatch(kernel, {"x": widened(x)}, attrs))


def solve(a: Any, b: Any, /) -> Tensor:
    """The `x` for which `a @ x == b`. Only a `b` of rank 1 is a vector."""
    a, b = map(widened, promote("Solve", a, b, inexact=True))
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    batch = broadcast_shapes("Solve", {"the batch axes of a": a.shape[:-2], "of b": b.shape[:-2]})
    a, b = (x if x.shape[:-2] == batch else broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    return dispatch("Solve", {"a": a, "b": b}, {})


def inv(x: Any, /) -> Tensor:
    """The inverse of each matrix."""
    x = as_matrices("inv", x)
    return solve(x, eye(x.shape[-2], dtype=x.dtype))


def adjoint(x: Tensor) -> Tensor:
    return _conjugated(x).mT


def _conjugated(x: Tensor) -> Tensor:
    return conj(x) if x.dtype.kind == "c" else x


def _on_diagonal(x: Tensor) -> Tensor:
    return eye(x.shape[-1], dtype=dtypes.bool_)


def _hermitian_from_lower(x: Tensor) -> Tensor:
    below = tril(x, k=-1)
    return where(_on_diagonal(x), x.real, below + adjoint(below))


def _onto_lower(gradient: Tensor) -> Tensor:
    """For a kernel that reads only the lower triangle, where each entry stands for two."""
    return where(_on_diagonal(gradient), gradient.real, tril(gradient + adjoint(gradient)))


def _ratio(x: Tensor, gap: Tensor) -> Tensor:
    """0 / 0 is 0 here: equal or zero values do no harm while their vectors are not used."""
    return x / where((gap == 0) & (x == 0), 1, gap)


def _inner(diagonal: Tensor, mixing: Tensor, spectrum: Tensor) -> Tensor:
    """`diagonal` on the diagonal, and elsewhere `mixing` over the gaps in `spectrum`."""
    gaps = spectrum[..., None, :] - spectrum[..., None]
    return where(
        _on_diagonal(gaps), diagonal[..., None], _ratio(where(_on_diagonal(gaps), 0, mixing), gaps)
    )


def _cholesky_grad(x: Tensor, outputs: Tensors, dys: Tensors) -> Tensor:
    upper = adjoint(outputs[0])
    half = solve(upper, _hermitian_from_lower(upper @ dys[0]) / 2)
    return _onto_lower(solve(upper, adjoint(half)))


def _det_grad(x: Tensor, outputs: Tensors, dys: Tensors) -> Tensor:
    return (dys[0] * _conjugated(outputs[0]))[..., None, None] * adjoint(inv(x))


def _slogdet_grad(x: Tensor, outputs: Tensors, dys: Tensors) -> Tensor:
    factor = dys[1] + 1j * (dys[0] * conj(outputs[0])).imag if x.dtype.kind == "c" else dys[1]
    return factor[..., None, None] * adjoint(inv(x))


def _eigh_grad(x: Tensor, outputs: Tensors, dys: Tensors) -> Tensor:
    (w, v), (dw, dv) = outputs, dys
    return _onto_lower(v @ _inner(dw, _skew(adjoint(v) @ dv) / 2, w) @ adjoint(v))


def _skew(x: Tensor) -> Tensor:
    return x - adjoint(x)


def _eig_grad(x: Tensor, outputs: Tensors, dys: Tensors) -> Tensor:
    (w, v), (dw, dv) = outputs, dys
    # Each vector has length 1, and its largest entry is real.
    is_largest = arange(x.shape[-1])[:, None] == abs(v).argmax(-2, keepdims=True)
    overlap = (conj(dv) * v).sum(-2, keepdims=True)
    dv = dv - v * overlap.real + where(is_largest, 1j * overlap.imag / where(is_largest, v, 1), 0)
    dx = solve(adjoint(v), _inner(dw, adjoint(v) @ dv, conj(w)) @ adjoint(v))
    return dx if x.dtype.kind == "c" else dx.real


def _require_reduced(op: str, is_reduced: bool, option: str) -> None:
    if not is_reduced:
        raise KernelNotFoundError(
            f"grad: {op} has no gradient rule for the vectors that only complete a basis. "
            f"Pass {option}."
        )


def _qr_grad(x: Tensor, outputs: Tensors, dys: Tensors) -> Tensor:
    (q, r), (dq, dr), k = outputs, dys, min(x.shape[-2:])
    _require_reduced("Qr", q.shape[-1] == k, "mode='reduced'")
    # The columns beyond a square block are just q times those of r.
    dq = dq + x[..., k:] @ adjoint(dr[..., k:])
    mixing = _hermitian_from_lower(r[..., :k] @ adjoint(dr[..., :k]) - adjoint(dq) @ q)
    block = adjoint(solve(r[..., :k], adjoint(dq + q @ mixing)))
    return concat([block, q @ dr[..., k:]], axis=-1)


def _svd_grad(x: Tensor, outputs: Tensors, dys: Tensors) -> Tensor:
    (u, s, vh), (du, ds, dvh) = outputs, dys
    _require_reduced("Svd", u.shape[-1] == vh.shape[-2], "full_matrices=False")
    left, right = _skew(adjoint(u) @ du), _skew(vh @ adjoint(dvh))
    by_column, by_row = s[..., None, :], s[..., None]
    phases = _ratio(diagonal(left), 2 * s)
    dx = u @ _inner(ds + phases, left * by_column + by_row * right, s * s) @ vh
    if x.shape[-2] > x.shape[-1]:
        dx = dx + _ratio(du - u @ (adjoint(u) @ du), by_column) @ vh
    if x.shape[-2] < x.shape[-1]:
        dx = dx + u @ _ratio(dvh - dvh @ adjoint(vh) @ vh, by_row)
    return dx


def _solve_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    db = solve(inputs["a"].mT, dy)
    return {"a": lambda: -db @ outputs[0].mT, "b": db}


def _require_matrices(op: str, shape: Shape, square: bool) -> None:
    if len(shape) < 2 or (square and shape[-1] != shape[-2]):
        kind = "square matrix" if square else "matrix"
        raise ShapeError(f"{op}: the input has shape {shape}. Pass a {kind}, or a stack of them.")


def _infer_solve(inputs: Inputs, attrs: Attrs) -> Spec:
    a, b = inputs["a"].shape, inputs["b"].shape
    _require_matrices("Solve", a, square=True)
    if a[:-1] != b[:-1]:
        raise ShapeError(f"Solve: b {b} does not fit a {a}. Give it {a[-1]} rows, and a's batch.")
    return Spec(b, shared_dtype("Solve", inputs, _DTYPES))


def _solve_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for shape, dtype in product(((3, 3), (2, 4, 4), (0, 0)), (dtypes.float32, dtypes.complex64)):
        yield (
            {
                "a": _positive_definite(values(rng, shape, dtype)),
                "b": values(rng, (*shape[:-1], 2), dtype),
            },
            {},
        )


def _positive_definite(x: Array) -> Array:
    """In its lower triangle, and well conditioned."""
    return np.asarray(x + 30 * np.eye(*x.shape[-2:]), x.dtype)


def _declare(
    name: str,
    results: str,
    rule: Callable[..., Tensor],
    doc: str,
    *,
    option: str = "",
    free_phases: bool = False,
) -> None:
    """`results` gives the axes of each output, and `:real` or `:complex` if its dtype is not x's.

    x has m rows and n columns; k is the smaller; M and N are k, unless `option` is true. A kernel
    with an `option` takes matrices that are not square.
    """

    def infer(inputs: Inputs, attrs: Attrs) -> list[Spec]:
        x, dtype = inputs["x"], shared_dtype(name, inputs, _DTYPES)
        _require_matrices(name, x.shape, square=not option)
        for key, given in attrs.items():
            require_canonical(name, key, given, bool(given))
        m, n = x.shape[-2:]
        k, whole = min(m, n), attrs.get(option)
        lengths = {"m": m, "n": n, "k": k, "M": m if whole else k, "N": n if whole else k}
        kinds = {"": dtype, "real": np.finfo(dtype).dtype, "complex": np.result_type(dtype, 1j)}
        parts = [result.strip().partition(":") for result in results.split(",")]
        return [
            Spec((*x.shape[:-2], *(lengths[c] for c in axes)), kinds[kind])
            for axes, _, kind in parts
        ]

    def grad(dy: Any, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
        x = inputs["x"]
        return {
            "x": _conjugated(rule(x, outputs, tuple(map(_conjugated, as_tuple(dy)))))
            if x.size
            else x
        }

    def samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
        shapes = [(3, 3), (2, 4, 4), (0, 2, 2), (1, 1), *([(5, 3), (2, 2, 4)] if option else [])]
        # Complex vectors that any phase would suit cannot be compared.
        for shape, dtype in product(
            shapes, (dtypes.float32, dtypes.float64 if free_phases else dtypes.complex64)
        ):
            yield {"x": _positive_definite(values(rng, shape, dtype))}, {}
        if option:
            yield {"x": values(rng, (3, 3))}, {option: True}
        if name == "SlogDet":  # whose sign is 1 for all the others
            yield {"x": -_positive_definite(values(rng, (3, 3)))}, {}

    attrs = {option: False} if option else {}
    register_op(name, ("x",), attrs, infer=infer, grad=grad, samples=samples, doc=doc)


_declare("Cholesky", "nn", _cholesky_grad, "The lower factor, from the lower triangle of x.")
_declare("Det", "", _det_grad, "The determinant.")
_declare("SlogDet", ", :real", _slogdet_grad, "The determinant's sign, and its magnitude's log.")
_declare(
    "Eigh",
    "n:real, nn",
    _eigh_grad,
    "Rising eigenvalues, and eigenvectors as columns, from the lower triangle of x.",
    free_phases=True,
)
_declare("Eig", "n:complex, nn:complex", _eig_grad, "Eigenvalues, and eigenvectors as columns.")
_declare("Qr", "mM, Mn", _qr_grad, "Orthonormal columns, and an upper triangle.", option="complete")
_declare(
    "Svd",
    "mM, k:real, Nn",
    _svd_grad,
    "u, the falling singular values, and the adjoint of v.",
    option="full_matrices",
    free_phases=True,
)
register_op(
    "Solve",
    ("a", "b"),
    infer=_infer_solve,
    grad=_solve_grad,
    samples=_solve_samples,
    doc="The x for which a @ x == b; a and b have the same batch axes.",
)
