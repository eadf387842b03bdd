"""Names that NumPy has and kernelry lacks, and errors that say what to write instead."""

from typing import NoReturn

import numpy as np
from typing_extensions import override

# What to write for a name, whether it was wanted as a function or as an attribute of a tensor.
SPELLINGS = {
    "absolute fabs": "kr.abs(x)",
    "allclose": "kr.all(kr.abs(a - b) <= atol + rtol * kr.abs(b))",
    "amax": "kr.max(x)",
    "amin": "kr.min(x)",
    "angle": "kr.atan2(x.imag, x.real)",
    "append concatenate": "kr.concat([a, b], axis=0)",
    "arccos": "kr.acos(x)",
    "arccosh": "kr.acosh(x)",
    "arcsin": "kr.asin(x)",
    "arcsinh": "kr.asinh(x)",
    "arctan": "kr.atan(x)",
    "arctan2": "kr.atan2(a, b)",
    "arctanh": "kr.atanh(x)",
    "argpartition partition": "kr.top_k(x, k)",
    "argwhere": "kr.stack(kr.nonzero(x), axis=1)",
    "around": "kr.round(x, decimals)",
    "array asanyarray ascontiguousarray": "kr.asarray(x)",
    "array_equal": "a.shape == b.shape and kr.all(a == b)",
    "array_split split hsplit vsplit": "slices such as x[:k], or kr.unstack(x)",
    "average": "kr.mean(x)",
    "bincount": "kr.scatter_add(kr.zeros(k), indices, 1)",
    "bitwise_not invert": "kr.bitwise_invert(x)",
    "bool_": "kr.bool",
    "cdouble": "kr.complex128",
    "column_stack": "kr.stack([a, b], axis=1)",
    "compress extract": "x[mask]",
    "conjugate": "kr.conj(x)",
    "copy": "x.copy()",
    "cross": "kr.linalg.cross(a, b)",
    "csingle": "kr.complex64",
    "cumprod": "kr.cumulative_prod(x, axis=0)",
    "cumsum": "kr.cumulative_sum(x, axis=0)",
    "deg2rad radians": "x * (kr.pi / 180)",
    "degrees rad2deg": "x * (180 / kr.pi)",
    "diag": "kr.linalg.diagonal(x) to read one, or kr.eye(len(v)) * v to make one",
    "diagonal": "kr.linalg.diagonal(x)",
    "digitize": "kr.searchsorted(bins, v, side='right')",
    "divmod": "a // b and a % b",
    "dot": "a @ b, or kr.tensordot(a, b, axes=(-1, -2)) above two axes",
    "double": "kr.float64",
    "exp2": "2 ** x",
    "fill": "x[...] = value",
    "fix": "kr.trunc(x)",
    "flat ravel": "x.flatten()",
    "flatnonzero": "kr.nonzero(x.flatten())[0]",
    "fliplr": "kr.flip(x, axis=1)",
    "flipud": "kr.flip(x, axis=0)",
    "float_power power": "kr.pow(a, b)",
    "half": "kr.float16",
    "hstack": "kr.concat([a, b], axis=1), with axis=0 for vectors",
    "identity": "kr.eye(k)",
    "inner": "kr.tensordot(a, b, axes=(-1, -1))",
    "int_ intp": "kr.int64",
    "isclose": "kr.abs(a - b) <= atol + rtol * kr.abs(b)",
    "issubdtype": "kr.isdtype(x.dtype, 'real floating'), or another kind",
    "itemsize": "x.dtype.itemsize",
    "left_shift": "kr.bitwise_left_shift(a, b)",
    "logspace": "10 ** kr.linspace(start, stop, k)",
    "mod": "kr.remainder(a, b)",
    "nan_to_num": "kr.where(kr.isfinite(x), x, 0)",
    "nansum": "kr.sum(kr.where(kr.isnan(x), 0, x))",
    "ndarray": "kr.Tensor",
    "ndim": "x.ndim",
    "nonzero": "kr.nonzero(x)",
    "outer": "kr.linalg.outer(a, b)",
    "promote_types": "kr.result_type(a, b)",
    "ptp": "kr.max(x) - kr.min(x)",
    "put": "x[indices] = value",
    "putmask": "x[mask] = value",
    "repeat": "kr.repeat(x, k)",
    "resize": "kr.reshape(x, shape)",
    "right_shift": "kr.bitwise_right_shift(a, b)",
    "rint": "kr.round(x)",
    "rollaxis": "kr.moveaxis(x, source, destination)",
    "searchsorted": "kr.searchsorted(bins, v)",
    "shape": "x.shape",
    "single": "kr.float32",
    "size": "x.size",
    "sort": "kr.sort(x)",
    "strides": "x.numpy().strides",
    "swapaxes": "x.swapaxes(0, 1)",
    "take": "kr.take(x, indices)",
    "tobytes": "x.numpy().tobytes()",
    "tofile": "x.numpy().tofile",
    "trace": "kr.linalg.trace(x)",
    "transpose": "kr.permute_dims(x, axes), or x.T",
    "true_divide": "kr.divide(a, b)",
    "unique": "kr.unique_values(x), or kr.unique_all(x) for counts and indices",
    "vdot": "kr.vecdot(a.flatten(), b.flatten())",
    "view": "x.numpy().view(dtype)",
    "vstack": "kr.concat([a, b], axis=0), or kr.stack([a, b]) for vectors",
}
_INSTEAD = {name: fix for names, fix in SPELLINGS.items() for name in names.split()}


def missing_name(name: str) -> NoReturn:
    """The package's `__getattr__`."""
    hint = f". Use {_INSTEAD[name]}." if name in _INSTEAD else ""
    raise AttributeError(f"module 'kernelry' has no attribute {name!r}{hint}")


class _Missing:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(
            f"{owner.__name__!r} object has no attribute {self._name!r}. "
            f"Use {_INSTEAD[self._name]}."
        )


class MissingAttributes:
    """Tensor's base. A `__getattr__` would slow down the attributes that it does have."""

    __slots__ = ()

    @override
    def __dir__(self) -> list[str]:
        own = type(self)
        return [name for name in super().__dir__() if name not in _INSTEAD or hasattr(own, name)]


for _name in _INSTEAD.keys() & dir(np.ndarray):
    setattr(MissingAttributes, _name, _Missing(_name))
