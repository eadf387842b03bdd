"""The onnx package's own test cases: each gives the right answer or is refused for a reason."""

import re
import warnings

import numpy as np
import onnx
import pytest

import kernelry as kr
from kernelry import onnx_backend
from tools.operator_table import operators

# What may be refused about an operator that loads.
LIMITS = re.compile(
    "unsupported type|is of the kind|training mode|Cast with to=|Scan of opset 8"
    "|onnx and ONNX Runtime disagree|the newest known is|the attribute keys_strings"
)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        return collect_testcases(None)


# Their cases hold the numbers that NumPy happened to draw. test_random_operators.py has them.
RANDOM = {key for key in operators() if key[1].startswith(("Random", "Bernoulli"))}
# test_sequences.py has these.
NO_CASE = {("", "SequenceErase"), ("", "ConcatFromSequence")}


def operators_in(graph):
    for node in graph.node:
        yield node.domain, node.op_type
        for attr in node.attribute:
            yield from operators_in(attr.g)


def assert_same(got, expected, case):
    if isinstance(expected, list):
        assert type(got) is list
        for pair in zip(got, expected, strict=True):
            assert_same(*pair, case)
        return
    is_proto = isinstance(expected, onnx.TensorProto)
    expected = onnx.numpy_helper.to_array(expected) if is_proto else np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, rtol=case.rtol, atol=case.atol)
    else:
        np.testing.assert_array_equal(got, expected)


def check(case, optimize):
    model = onnx_backend.prepare(case.model, optimize=optimize)
    for inputs, outputs in case.data_sets:
        for got, output in zip(model.run(inputs), outputs, strict=True):
            assert_same(got, output, case)


def covered_operators(cases, backend, optimize, at_least):
    supported, covered, passed, failures = operators().keys(), set(), 0, []
    for case in cases:
        ops = set(operators_in(case.model.graph))
        if ops & RANDOM:
            continue
        try:
            with kr.use_backend(backend):
                check(case, optimize)
        except Exception as error:
            expected = not ops <= supported or LIMITS.search(str(error))
            if not (isinstance(error, kr.ModelError) and expected):
                failures.append(f"{case.name}: {type(error).__name__}: {str(error)[:400]}")
        else:
            covered, passed = covered | ops, passed + 1
    assert not failures, "\n".join(failures)
    assert passed >= at_least
    return covered


def test_no_case_is_silently_wrong_and_every_operator_has_one(cases):
    standard = {(domain, op) for domain, op in operators() if onnx.defs.has(op, domain)}
    covered = covered_operators(cases, "cpu", optimize=True, at_least=1900)
    # Few of those have cases here. test_classical_models.py has them all.
    assert {domain for domain, _ in covered ^ (standard - RANDOM - NO_CASE)} <= {"ai.onnx.ml"}


def test_no_single_node_is_silently_wrong_without_the_optimizer(cases):
    single = [case for case in cases if len(case.model.graph.node) == 1]
    covered_operators(single, "reference", optimize=False, at_least=1300)
