"""Every importer's value and gradient at zero, at kinks, far out and on an empty batch."""

import numpy as np
import pytest

import kernelry as kr
from kernelry.formats.onnx.importers import sequences
from kernelry.formats.onnx.registry import IMPORTERS, importer_for
from kernelry.formats.onnx.schema_functions import EXPANDED
from support.onnx_models import as_operand
from support.operator_cases import CASES, hard_operands, is_swept
from support.operator_oracles import Oracle, feeds_of, inferred_shapes, model_of

# A rewrite or a faster kernel could undo what keeps these finite.
SPELT_WITH_CARE = {"Celu", "Gelu", "LpNormalization", "Mean", "Mish", "Selu", "Softplus", "Swish"}


def on(name):
    return pytest.mark.parametrize("backend", [name], indirect=True)


def each_of(cases):
    return pytest.mark.parametrize("case", list(cases), ids=lambda case: case.name)


@pytest.fixture(autouse=True)
def _overflow_is_meant():
    with np.errstate(all="ignore"):
        yield


def test_every_importer_has_a_case():
    tried = [importer_for(case.domain, case.op, case.opset) for case in CASES]
    left_out = [
        (*operator, since)
        for operator, versions in IMPORTERS.items()
        for since, importer in versions.items()
        if not importer.supplied and not any(importer is each for each in tried)
        if operator[0] != "ai.onnx.ml"  # test_classical_models.py has those
        if importer.function.__module__ != sequences.__name__  # test_sequences.py has those
    ]
    left_out += EXPANDED.keys() - {(case.domain, case.op) for case in CASES}
    assert not left_out, "add them to operator_cases.py"


def assert_right(results, expected, context):
    for got, want in zip(results, expected, strict=True):
        assert (got.shape, got.dtype.kind) == (want.shape, want.dtype.kind), context
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want.astype(got.dtype), 2e-5, 2e-6, err_msg=context)
        else:
            np.testing.assert_array_equal(got, want, err_msg=context)


def gradients(model, feeds, names, weights):
    def loss(varied):
        results = model(**(feeds | varied))
        results = [results] if isinstance(results, kr.Tensor) else results
        floats = [kr.reshape(y, -1) for y in results if y.dtype.kind == "f"]
        return kr.sum(kr.concat(floats) * weights)

    return {name: dx.numpy() for name, dx in kr.grad(loss)({n: feeds[n] for n in names}).items()}


def check_hard_inputs(case, optimizer_settings):
    trials = dict(hard_operands(case))
    example = next(iter(trials.values()))
    oracle, (data, fed) = Oracle(case, example), model_of(case, example)
    models = [kr.load(data, optimize=optimize) for optimize in optimizer_settings]
    weights = np.linspace(0.5, 1.5, oracle.flat(example).size, dtype=np.float32) ** 2
    swept = {f"x{i}": i for i, x in enumerate(example) if is_swept(x) and weights.size}
    reach = {name: oracle.reach(i) for name, i in swept.items()}
    for context, operands in trials.items():
        feeds, expected = feeds_of(fed, operands), oracle.results(operands)
        for model in models:
            assert_right(model.run(feeds).values(), expected, context)
        checked = case.differentiable(*operands)
        if not swept or not np.any(checked):
            continue
        found = [gradients(model, feeds, swept, weights) for model in models]
        for name, i in swept.items():
            low, high = oracle.slope_range(operands, i, weights, reach[name])
            slack = 1e-5 + 1e-3 * np.maximum(np.abs(low), np.abs(high))
            for got in (each[name].ravel() for each in found):
                wrong = checked & ~np.isnan(low) & ~((low - slack <= got) & (got <= high + slack))
                assert not wrong.any(), (
                    f"{context}: at {name} = {operands[i].ravel()[wrong]} the gradient is "
                    f"{got[wrong]}, not between {low[wrong]} and {high[wrong]}"
                )


@on("reference")
@each_of(CASES)
def test_values_and_gradients_at_hard_inputs(backend, case):
    check_hard_inputs(case, (False, True))


@on("cpu")
@each_of(case for case in CASES if case.op in SPELT_WITH_CARE)
def test_compiled_plans_keep_the_careful_spellings(backend, case):
    check_hard_inputs(case, (True,))


@on("reference")
@each_of(case for case in CASES if case.batch)
def test_an_empty_batch(backend, case):
    operands = list(case.operands)
    for i, axis in case.batch.items():
        operands[i] = np.take(as_operand(operands[i]), np.arange(0), axis)
    data, feeds = model_of(case, operands)
    shapes = inferred_shapes(data)
    swept = [name for name, x in feeds_of(feeds, case.operands).items() if is_swept(x)]
    for optimize in (False, True):
        model = kr.load(data, optimize=optimize)
        results = list(model.run(feeds).values())
        if all(0 in shape and None not in shape for shape in shapes):
            assert [y.shape for y in results] == shapes
        else:
            assert_right(results, Oracle(case, operands).results(operands), "empty")
        if swept and all(y.dtype.kind == "f" and not y.size for y in results):
            for name, got in gradients(model, feeds, swept, 1).items():
                np.testing.assert_array_equal(got, np.zeros_like(feeds[name]), strict=True)
