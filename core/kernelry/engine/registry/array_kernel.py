"""Kernels that are plain NumPy functions."""

from collections.abc import Callable
from contextvars import Context
from typing import Any

import numpy as np

from kernelry.engine.registry.kernels import Call

# NaN and infinity are results, not warnings. Entering a copy of a prepared context costs a
# tenth of what `np.errstate` does.
QUIET = Context()
QUIET.run(np.seterr, all="ignore")


class ArrayKernel:
    """A kernel for a backend whose handles are NumPy arrays, run without NumPy's warnings.

    `function` takes the inputs in order and then the attributes by name. If `by_name`, it takes
    the inputs by name too, which optional and variadic ones need.
    """

    def __init__(self, function: Callable[..., Any], by_name: bool = False) -> None:
        self.function = function
        self.by_name = by_name

    def __call__(self, call: Call) -> Any:
        arrays = {
            name: [x.data for x in given] if type(given) is tuple else given.data
            for name, given in call.inputs.items()
        }
        if self.by_name:
            return QUIET.copy().run(self.function, **arrays, **call.attrs)
        return QUIET.copy().run(self.function, *arrays.values(), **call.attrs)
