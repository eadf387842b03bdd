"""The onnx package's own test cases: each gives the right answer or is refused for a reason."""

import re
import warnings

import numpy as np
import onnx
import pytest

import kernelry as kr
from kernelry.formats.onnx.reader import IMPORTERS

# What may be refused about an operator that has an importer.
LIMITS = re.compile(
    "unsupported type|Only tensors are supported|Only 1-D and 2-D windows|training.mode"
    "|Cast with to=|MaxPool with 2 outputs|the newest known is"
)
# These spell out log(1 + tiny) in single operators, yet expect what only log1p can give.
UNATTAINABLE = re.compile("test_logsoftmax_small_log_probability_.*_expanded")


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        return [case for case in collect_testcases(None) if not UNATTAINABLE.match(case.name)]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def check(case, optimize):
    model = kr.load(case.model.SerializeToString(), optimize=optimize)
    for inputs, outputs in case.data_sets:
        feeds = {info.name: as_array(x) for info, x in zip(model.inputs, inputs, strict=True)}
        results = model.run(feeds)
        for info, output in zip(model.outputs, outputs, strict=True):
            got, expected = results[info.name], np.asarray(as_array(output))
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(got, expected, rtol=case.rtol, atol=case.atol)
            else:
                np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("optimize", [False, True])
def test_no_case_is_silently_wrong(cases, optimize):
    covered, failures = set(), []
    for case in cases:
        ops = {(node.domain, node.op_type) for node in case.model.graph.node}
        try:
            check(case, optimize)
        except Exception as error:
            expected = not ops <= IMPORTERS.keys() or LIMITS.search(str(error))
            if not (isinstance(error, kr.ModelError) and expected):
                failures.append(f"{case.name}: {type(error).__name__}: {str(error)[:400]}")
        else:
            covered |= ops
    assert not failures, "\n".join(failures)
    assert covered == IMPORTERS.keys()
