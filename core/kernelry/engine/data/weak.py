"""A Python number that `jit` or `grad` follows, and that behaves as it would outside them.

t + 1e-3, t > 0.5   Python computes these: in float64, and the result is a Python number again
x * t               t takes the dtype of the tensor x, from all of its digits
kr.exp(t)           with no tensor beside it, t is float32
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from typing_extensions import override

from kernelry.engine.data import dtypes
from kernelry.engine.data.conversion import PYTHON_DEFAULTS, PYTHON_NUMBERS, as_tensor
from kernelry.engine.data.dtypes import Array, DType
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.execution.scope import changed
from kernelry.engine.registry.backends import get_backend


def as_python() -> AbstractContextManager[None]:
    """Python's own arithmetic runs on the host, as a device may lack float64, and in no profile."""
    return changed(backend="reference", recorders=())


class Weak(Tensor):
    """`exact` is the number as Python holds it. The tensor itself is its default conversion."""

    __slots__ = ("exact",)

    def __init__(self, exact: Tensor) -> None:
        self.exact = exact
        alone = self.converted(PYTHON_DEFAULTS.get(exact.dtype, exact.dtype))
        super().__init__(alone._storage, get_backend())

    @staticmethod
    def of(number: float) -> "Weak":
        return Weak(as_tensor("float", number, dtypes.float64))

    def converted(self, dtype: DType) -> Tensor:
        """An ordinary tensor, rounded once."""
        with as_python():
            storage = plain_cast(self.exact, dtype)._storage
        return Tensor(storage, get_backend())

    @override
    def copy(self) -> "Weak":
        twin = object.__new__(Weak)
        twin.exact, twin._storage, twin._device = self.exact.copy(), self._storage, self._device
        return twin

    __copy__ = __pos__ = copy

    @property
    @override
    def real(self) -> Tensor:
        return on_exact(lambda x: x.real, self)

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    @override
    def __neg__(self) -> Tensor:
        return on_exact(lambda x: -_counted(x), self)

    @override
    def __abs__(self) -> Tensor:
        return on_exact(lambda x: abs(_counted(x)), self)

    @override
    def __setitem__(self, index: Any, value: Any) -> None:
        exact = self.exact.copy()
        exact[index] = value
        self.exact, self._storage = exact, Weak(exact)._storage

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return Weak, (self.exact,)

    @override
    def _all_digits(self) -> Array:
        return self.exact.numpy()

    @override
    def _update(self, op: str, result: Tensor) -> Tensor:
        return result  # `rate *= 2` makes a new float

    @override
    def _dispose(self) -> None:
        super()._dispose()
        self.exact = Tensor(self._storage, self._device)


def exact_of(x: Any) -> Any:
    """What stands for `x` in a graph or on a tape."""
    return x.exact if type(x) is Weak else x


def weakened(tensors: Iterable[Tensor], weak: Iterable[bool]) -> list[Tensor]:
    """The reverse of `exact_of`: a Python number wherever `weak` says so."""
    return [Weak(x) if is_weak else x for x, is_weak in zip(tensors, weak, strict=True)]


def on_exact(f: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`f(x)`, which is a Python number if `x` is one."""
    if type(x) is not Weak:
        return f(x)
    with as_python():
        y = f(x.exact)
    return Weak(y)


def plain_cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else dispatch("Cast", {"x": x}, {"dtype": dtype})


def _counted(x: Tensor) -> Tensor:
    """In Python's arithmetic a truth value is an int."""
    return plain_cast(x, dtypes.int64) if x.dtype is dtypes.bool_ else x


def _python_operator(name: str, counts: bool) -> Callable[[Weak, Any], Any]:
    plain = getattr(Tensor, name)

    def method(self: Weak, other: Any) -> Any:
        if type(other) is not Weak and type(other) not in PYTHON_NUMBERS:
            return plain(self, other)
        return on_exact(lambda x: plain(_counted(x) if counts else x, exact_of(other)), self)

    return method


def _add_operators(names: str, counts: bool) -> None:
    for name in names.split():
        setattr(Weak, f"__{name}__", _python_operator(f"__{name}__", counts))
        if hasattr(Tensor, f"__r{name}__"):
            setattr(Weak, f"__r{name}__", _python_operator(f"__r{name}__", counts))
            setattr(Weak, f"__i{name}__", getattr(Weak, f"__{name}__"))


_add_operators("add sub mul truediv floordiv mod pow lt le gt ge eq ne", counts=True)
_add_operators("and or xor", counts=False)
