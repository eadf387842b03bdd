"""A sample as code to paste."""

from typing import Any

import numpy as np

from kernelry.engine.data.spec import Attrs, Inputs, each_input

_MAX_WRITTEN_OUT = 64


def call_as_code(
    backend: str, name: str, inputs: Inputs, attrs: Attrs, source: str, compiled: bool, hidden: int
) -> str:
    """`source` is an expression for `inputs`, used where they are too long to write out.

    `hidden` counts the later registrations that would take the call.
    """
    written_out = sum(array.size for array in each_input(inputs)) <= _MAX_WRITTEN_OUT
    lines = ["import numpy as np", "import kernelry as kr"]
    if written_out:
        lines += ["inputs = {", *(f"    {k!r}: {_code(x)}," for k, x in inputs.items()), "}"]
    else:
        shapes = ", ".join(f"{x.dtype}{list(x.shape)}" for x in each_input(inputs))
        lines += ["import kernelry.testing.cases", f"inputs = {source}  # {shapes}"]
    lines += [f"kr.unregister_kernel({name!r}, {backend!r})"] * hidden
    call = run = f"kr.run_kernel({name!r}, inputs, attrs)"
    if compiled and inputs:
        first = next(iter(inputs))
        body = f"kr.run_kernel({name!r}, inputs | {{{first!r}: x}}, attrs)"
        run = f"kr.jit(lambda x: {body})(inputs[{first!r}])"
    lines += [
        f"attrs = {{{', '.join(f'{key!r}: {_code(value)}' for key, value in attrs.items())}}}",
        f"with kr.use_backend({backend!r}), kr.flags.override(small_route=False, strict=True):",
        f"    result = {run}",
        "with kr.use_backend('reference'):",
        f"    expected = {call}",
        "print(result, expected, sep='\\n')",
    ]
    return "\n".join(lines)


def _code(value: Any) -> str:
    if isinstance(value, np.ndarray):
        items = ", ".join(map(_code, value.flat))
        return f"np.array([{items}], {value.dtype.name!r}).reshape({value.shape})"
    if isinstance(value, np.dtype):
        return f"np.dtype({value.name!r})"
    if isinstance(value, tuple):
        return f"({', '.join(map(_code, value))}{',' * (len(value) == 1)})"
    if isinstance(value, complex | np.complexfloating):
        return f"complex({_code(value.real)}, {_code(value.imag)})"
    if isinstance(value, float | np.floating) and not np.isfinite(value):
        return f"float('{value}')"
    return str(value) if isinstance(value, np.generic) else repr(value)
