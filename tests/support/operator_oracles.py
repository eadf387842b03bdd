"""What a case's results and slopes should be, from code that is not kernelry's."""

import warnings
from functools import cached_property

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from support.onnx_models import as_operand, one_node, runtime_session
from support.operator_cases import ROUNDED, RUNTIME, is_swept

# ONNX Runtime has a kernel for every operator of this opset, and for few of the later ones.
_RUNTIME_OPSET = 21


def model_of(case, operands, **changes):
    """Bytes and feeds. The operands up to the last swept one are fed, at any shape."""
    fed = max((i + 1 for i, x in enumerate(case.operands) if is_swept(x)), default=1)
    settings = {"opset": case.opset, "domain": case.domain, "outputs": case.outputs}
    return one_node(case.op, *operands, fed=fed, **(settings | case.attrs | changes))


def feeds_of(names, operands):
    return {name: as_operand(operands[int(name[1:])]) for name in names}


class Oracle:
    """For operands of the shapes of those given."""

    def __init__(self, case, operands):
        self.case, self.example = case, operands
        coarse = case.by in (RUNTIME, ROUNDED)
        self.dtype, self.step = (np.float32, 2.0**-7) if coarse else (np.float64, 2.0**-22)

    def _cast(self, operands):
        arrays = [None if x is None else as_operand(x) for x in operands]
        return [
            x.astype(self.dtype) if x is not None and x.dtype.kind == "f" else x for x in arrays
        ]

    @cached_property
    def _function(self):
        case = self.case
        if callable(case.by):
            return case.by
        opset = min(case.opset, _RUNTIME_OPSET) if case.by is RUNTIME else case.opset
        data, feeds = model_of(case, self._cast(self.example), opset=opset)
        engine = runtime_session(data) if case.by is RUNTIME else ReferenceEvaluator(data)
        return lambda *given: tuple(engine.run(None, feeds_of(feeds, given)))

    def results(self, operands):
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            results = self._function(*self._cast(operands))
        return [np.asarray(y) for y in (results if isinstance(results, tuple) else [results])]

    def flat(self, operands):
        """The float results, end to end."""
        parts = [y.ravel() for y in self.results(operands) if y.dtype.kind == "f"]
        return np.concatenate(parts, dtype=np.float64) if parts else np.zeros(0)

    def moved(self, operands, which, by):
        """`flat` with `by` added to an operand: one row for each of its elements in turn."""
        x = operands[which].astype(np.float64)
        by = np.broadcast_to(by, x.shape)

        def at(change):
            return self.flat([*operands[:which], x + change, *operands[which + 1 :]])

        if self.case.elementwise:
            return at(by)[:, None]
        return np.array(
            [at(np.where(np.arange(x.size).reshape(x.shape) == i, by, 0)) for i in range(x.size)]
        )

    def reach(self, which):
        """Which results each element of an operand can bear on."""
        if self.case.elementwise:
            return True
        middle = self.flat(self.example)
        return np.any([self.moved(self.example, which, by) != middle for by in (-9, 9)], axis=0)

    def slope_range(self, operands, which, weights, reach):
        """For each element, bounds on the slope of `weights @ flat`, or NaN if it has none.

        They are the slopes on its two sides, which differ at a kink, widened by rounding.
        """
        x = operands[which].astype(np.float64)
        size = np.where(np.isfinite(x), np.abs(x), 1)
        step = self.step * np.maximum(size, 1)
        middle = self.flat(operands)
        if self.case.elementwise:
            middle, weights = middle[:, None], weights[:, None]
        sides, per_step = [], weights / step.reshape(-1, 1)
        for sign in (-1, 1):
            moved = self.moved(operands, which, sign * step)
            counted = (
                reach | (np.isfinite(moved) != np.isfinite(middle)) | (abs(moved - middle) > 0)
            )
            sides.append(np.where(counted, sign * (moved - middle) * per_step, 0).sum(axis=1))
        sizes = np.where(reach, np.abs(middle), 0)
        rounding = 4 * np.finfo(self.dtype).eps * (sizes * np.abs(per_step)).sum(axis=1)
        # Beside a kink, a curve's tangent lies just outside its two chords.
        margin = rounding + 4 * self.step * np.ptp(sides, axis=0)
        low, high = np.min(sides, axis=0) - margin, np.max(sides, axis=0) + margin
        # At an isolated value, such as sign's at 0, anything but NaN will do.
        isolated = np.abs(sides).min(axis=0) * step.ravel() > 0.1 * sizes.max(axis=1, initial=1)
        largest = np.max([np.abs(low), np.abs(high), sizes.max(axis=1, initial=0)], axis=0)
        most = np.finfo(np.float32).max
        return np.where(largest < most, np.where(isolated, [[-most], [most]], [low, high]), np.nan)


def inferred_shapes(data):
    """Each output's shape by the standard's rule, with None for what it leaves open."""
    outputs = onnx.shape_inference.infer_shapes(data, data_prop=True).graph.output
    return [
        tuple(
            n.dim_value if n.HasField("dim_value") else None for n in y.type.tensor_type.shape.dim
        )
        for y in outputs
    ]
