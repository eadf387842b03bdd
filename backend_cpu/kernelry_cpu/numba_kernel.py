"""A user's kernel, written for numba."""

from collections.abc import Callable
from typing import Any

import numpy as np

import kernelry as kr


class NumbaKernel:
    """A kernel for `register_kernel`, which cpu's plans call with no Python between.

    `function(*inputs, *outputs, *attributes)` fills the outputs, and takes all in the order in
    which the op declares them. The arrays are C-contiguous, and the inputs read-only. An absent
    input is None, and a variadic one a tuple. A plain function is compiled with `numba.njit`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        import numba  # slow to import

        if not callable(function):
            raise TypeError(
                f"NumbaKernel: got a {type(function).__name__}. Pass a function that fills its "
                "outputs, as in def twice(x, y): y[...] = 2 * x."
            )
        if not numba.extending.is_jitted(function):
            function = numba.njit(nogil=True, error_model="numpy")(function)
        self.function = function

    def __call__(self, call: kr.Call) -> Any:
        def array(given: Any) -> Any:
            return tuple(map(array, given)) if type(given) is tuple else given and given.numpy()

        outputs = [np.empty(spec.shape, spec.dtype) for spec in call.outputs]
        try:
            returned = self.function(*map(array, call.all_inputs), *outputs, *call.attrs.values())
        except NotImplementedError as error:
            if "float16" not in str(error):
                raise
            raise kr.DTypeError(
                f"{call.name}: numba has no float16. Register the NumbaKernel with "
                'dtypes=["float32", "float64"], so that another kernel gets this call.'
            ) from error
        if returned is not None:
            raise kr.BackendError(
                f"{call.name}: the function of its NumbaKernel returned a value. Fill the outputs, "
                "as in y[...] = result, and return nothing."
            )
        for y in outputs:
            y.setflags(write=False)
        handles = tuple(outputs if call.backend.host_memory else map(call.backend.upload, outputs))
        return handles[0] if len(handles) == 1 else handles
