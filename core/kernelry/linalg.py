"""Linear algebra on stacks of matrices: the Array API standard's `linalg` extension."""

import math
from typing import Any, NamedTuple

import numpy as np

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dims import Length
from kernelry.engine.data.spec import Shape
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, ShapeError
from kernelry.ops.arguments import integers, normalize_axes, normalize_axis, one_of, real_number
from kernelry.ops.arrangement import as_matrices, matrix_transpose, moveaxis
from kernelry.ops.contraction import diagonal, tensordot, vecdot
from kernelry.ops.creation import asarray, eye
from kernelry.ops.elementwise import sqrt, square, where
from kernelry.ops.factorization import LinAlgError, adjoint, factorize, inv, solve
from kernelry.ops.manipulation import broadcast_to, expand_dims
from kernelry.ops.matmul import matmul
from kernelry.ops.promotion import cast, fresh, promote
from kernelry.ops.reduction import widened

__all__ = [
    "LinAlgError",
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def cholesky(x: Any, /, *, upper: bool = False) -> Tensor:
    """The lower `l` for which `l @ l.mT.conj() == x`, or its adjoint. Reads only that triangle."""
    if upper:
        return adjoint(cholesky(adjoint(as_matrices("Cholesky", x))))
    return factorize("Cholesky", x)[0]


def det(x: Any, /) -> Tensor:
    """The determinant."""
    return factorize("Det", x)[0]


def slogdet(x: Any, /) -> SlogdetResult:
    """The sign of the determinant, and the logarithm of its magnitude."""
    return SlogdetResult(*factorize("SlogDet", x))


def eig(x: Any, /) -> EigResult:
    """The eigenvalues, and the eigenvectors as columns, both complex."""
    return EigResult(*factorize("Eig", x))


def eigh(x: Any, /) -> EigResult:
    """`eig` of a Hermitian matrix, from its lower triangle. The eigenvalues are real and rise."""
    return EigResult(*factorize("Eigh", x))


def eigvals(x: Any, /) -> Tensor:
    """The eigenvalues of `eig`."""
    return eig(x).eigenvalues


def eigvalsh(x: Any, /) -> Tensor:
    """The eigenvalues of `eigh`."""
    return eigh(x).eigenvalues


def qr(x: Any, /, *, mode: str = "reduced") -> QRResult:
    """Orthonormal columns `Q` and an upper triangle `R`. With "complete", `Q` is square."""
    complete = one_of("Qr", "mode", mode, ("reduced", "complete")) == "complete"
    return QRResult(*factorize("Qr", x, complete=complete))


def svd(x: Any, /, *, full_matrices: bool = True) -> SVDResult:
    """The singular value decomposition. With `full_matrices`, `U` and `Vh` are square."""
    return SVDResult(*factorize("Svd", x, full_matrices=bool(full_matrices)))


def svdvals(x: Any, /) -> Tensor:
    """The singular values, the largest first."""
    return svd(x, full_matrices=False).S


def matrix_rank(x: Any, /, *, rtol: Any = None) -> Tensor:
    """How many singular values exceed `rtol` times the largest."""
    return _is_significant(svdvals(x), np.shape(x), rtol).sum(-1)


def pinv(x: Any, /, *, rtol: Any = None) -> Tensor:
    """The pseudo-inverse, without the singular values up to `rtol` times the largest."""
    u, s, vh = svd(x, full_matrices=False)
    kept = _is_significant(s, np.shape(x), rtol)
    return (adjoint(vh) * where(kept, 1 / where(kept, s, 1), 0)[..., None, :]) @ adjoint(u)


def _is_significant(s: Tensor, shape: Shape, rtol: Any) -> Tensor:
    rtol = max(shape[-2:]) * np.finfo(s.dtype).eps if rtol is None else rtol
    return s > s[..., :1] * asarray(rtol, s.dtype)[..., None]


def matrix_power(x: Any, n: Length, /) -> Tensor:
    """`x` multiplied by itself `n` times; for a negative `n`, its inverse."""
    base, (n,) = as_matrices("matrix_power", x), integers("matrix_power", "n", [n])
    if base.shape[-1] != base.shape[-2]:
        raise ShapeError(f"matrix_power: x has shape {base.shape}. Pass square matrices.")
    if n == 0:
        return broadcast_to(eye(base.shape[-1], dtype=base.dtype), base.shape)
    y = base = inv(base) if n < 0 else fresh(base)
    for bit in bin(abs(n))[3:]:
        y = y @ y @ base if bit == "1" else y @ y
    return y


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """The sum of `diagonal`."""
    return diagonal(x, offset=offset).sum(-1, dtype)


def outer(a: Any, b: Any, /) -> Tensor:
    """Each element of vector `a` times each of vector `b`."""
    x, y = promote("outer", a, b)
    if x.ndim != 1 or y.ndim != 1:
        raise ShapeError(f"outer: a is {x.shape} and b is {y.shape}. Pass two vectors.")
    return x[:, None] * y


def cross(a: Any, b: Any, /, *, axis: int = -1) -> Tensor:
    """The cross product of the vectors along `axis`; the other axes broadcast."""
    x, y = (moveaxis(v, normalize_axis("cross", axis, v.ndim), -1) for v in promote("cross", a, b))
    if x.shape[-1] != 3 or y.shape[-1] != 3:
        raise ShapeError(
            f"cross: a {np.shape(a)} and b {np.shape(b)} must have length 3 along axis {axis}."
        )
    after, before = [1, 2, 0], [2, 0, 1]
    return moveaxis(x[..., after] * y[..., before] - x[..., before] * y[..., after], -1, axis)


def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `axis`, or all axes. `ord` may be 0 or infinite."""
    (y,), ord = promote("vector_norm", x, inexact=True), real_number("vector_norm", "ord", ord)
    y = y if ord == 2 and y.dtype.kind == "f" else abs(y)
    if ord == -math.inf or (ord == math.inf and y.size):
        return (y.max if ord > 0 else y.min)(axis, keepdims=keepdims)
    if ord in (0, 1, math.inf):
        return (y if ord else y != 0).sum(axis, y.dtype, keepdims=keepdims)
    total = (square(widened(y)) if ord == 2 else widened(y) ** ord).sum(axis, keepdims=keepdims)
    if ord < 0:
        return cast(total ** (1 / ord), y.dtype)
    # So that the gradient at the origin is 0, not NaN.
    safe = where(total == 0, 1, total)
    return cast(where(total == 0, 0, sqrt(safe) if ord == 2 else safe ** (1 / ord)), y.dtype)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    """The norm of each matrix. `ord` is "fro", "nuc", or 1, 2 or inf with either sign."""
    (x,) = promote("matrix_norm", as_matrices("matrix_norm", x), inexact=True)
    if ord in ("fro", None):
        y = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        y = svdvals(x).sum(-1)
    elif ord in (1, -1, 2, -2, math.inf, -math.inf):
        sizes = svdvals(x) if abs(ord) == 2 else abs(x).sum(-2 if abs(ord) == 1 else -1)
        y = vector_norm(sizes, axis=-1, ord=math.copysign(math.inf, ord))
    else:
        raise ArgumentError(
            f"matrix_norm: ord is {ord!r}. Valid choices: 'fro', 'nuc', 1, -1, 2, -2, inf, -inf."
        )
    return y[..., None, None] if keepdims else y


def norm(x: Any, /, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    """As `numpy.linalg.norm`: `matrix_norm` given `ord` and two axes, else `vector_norm`."""
    x = as_tensor("norm", x)
    axes = range(x.ndim) if axis is None else normalize_axes("norm", axis, x.ndim)
    if ord is None or len(axes) != 2:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    y = matrix_norm(moveaxis(x, axes, (-2, -1)), ord=ord)
    return expand_dims(y, axes) if keepdims else y
