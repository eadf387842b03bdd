"""Every kernel's conformance samples, written for TF.js and run there."""

import numpy as np
import pytest

import kernelry as kr
from kernelry.engine.data.spec import each_input, map_inputs
from kernelry.engine.execution.dispatch import as_tuple
from kernelry.engine.registry.ops import op_named
from kernelry.formats.tfjs.folder import write_folder
from kernelry.formats.tfjs.writer import write_tfjs
from support.routes import BUILT_IN
from support.tfjs.edge_cases import EDGES
from support.tfjs.real_tfjs import assert_close, run_in_tfjs

# All kernels are written but these, which TF.js lacks or has for complex numbers alone.
LACKING = {
    *("Cholesky", "Det", "Eig", "Eigh", "Qr", "SlogDet", "Solve", "Svd", "FFT"),
    *("CopySign", "Hypot", "LeftShift", "NextAfter", "RightShift", "SignBit"),
}
# A model's loops are unrolled before the writer sees them.
NESTED = {"Cond", "CustomGrad", "Scan", "While"}
WRITTEN = sorted(op for op in BUILT_IN - LACKING - NESTED if not op.startswith("Random"))


# What TF.js's own kernels make of NaN is in the manual. Guarding them would slow common models.
LOSING_NAN = ("ArgMax", "ArgMin", "MaxPool", "MaxPoolGrad")


def ordinary(x):
    """TF.js computes in 32 bits. The edges are tried further down."""
    x = np.array(x, np.float32 if x.dtype.kind == "f" else None)
    return np.where(abs(x) < 1e4, x, 3).astype(x.dtype)


def saved(folder, op, inputs, attrs):
    """The first input is fed, and the others are weights. Gives a job and the expected result."""
    first = next(each_input(inputs))

    def function(x):
        given = map_inputs(lambda each: x if each is first else each, inputs)
        return as_tuple(kr.run_kernel(op, given, attrs))[0]

    with kr.use_backend("reference"):
        graph = kr.graph.trace(function, first)
        write_folder(folder, *write_tfjs(graph, {"x": "x"}, {"y": "y"}))
        return (folder, {"x": first}, ["y"]), function(first).numpy()


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    root, cases = tmp_path_factory.mktemp("kernels"), []
    for op in WRITTEN:
        for number, (inputs, attrs) in enumerate(op_named(op).samples(np.random.default_rng(0))):
            inputs = map_inputs(ordinary, inputs)
            attrs = {
                k: np.dtype("float32") if v is np.dtype("float16") else v for k, v in attrs.items()
            }
            inputs |= {"x": np.sort(inputs["x"])} if op == "SearchSorted" else {}
            if op.startswith("Bitwise"):
                inputs = map_inputs(lambda x: np.asarray(x % 2 == 1), inputs)
            if all(x.dtype.kind != "c" for x in each_input(inputs)):
                cases.append((op, *saved(root / f"{op}-{number}", op, inputs, attrs)))
    results = run_in_tfjs([job for _, job, _ in cases])
    return [(*case, result) for case, result in zip(cases, results, strict=True)]


@pytest.mark.parametrize("op", WRITTEN)
def test_kernel_gives_the_same_in_tfjs_and_when_read_back(answers, op):
    own = [case[1:] for case in answers if case[0] == op]
    assert own
    for (folder, feeds, _), expected, result in own:
        assert isinstance(result, dict), f"{folder.name}: {result}"
        assert result["y"].dtype.kind == expected.dtype.kind.replace("u", "i"), folder.name
        assert_close(result["y"], expected)
        assert_close(kr.load(folder, backend="reference").run(feeds)["y"], expected)


def edge_inputs(op):
    """Every pair of edges for an elementwise kernel. For another, its samples strewn with each."""
    rng = np.random.default_rng(0)
    samples = [
        (map_inputs(ordinary, inputs), attrs)
        for inputs, attrs in op_named(op).samples(rng)
        if all(x.size and x.dtype.kind != "c" for x in each_input(inputs))
        and (first := next(each_input(inputs))).dtype == np.float32
        and first.size > 3
    ]
    for inputs, attrs in samples[:2]:
        name, x = next(iter(inputs.items()))
        if op_named(op).traits.kind == "elementwise" and len(inputs) <= 2:
            grid = [np.float32(a.ravel()) for a in np.meshgrid(*[EDGES] * len(inputs))]
            if op == "Pow":  # JavaScript makes NaN of 1 to a power that is not finite
                grid = [a[(abs(grid[0]) != 1) | np.isfinite(grid[1])] for a in grid]
            yield dict(zip(inputs, grid, strict=True)), attrs
            return
        if isinstance(x, np.ndarray) and op != "SearchSorted":
            edges = [0, np.inf, -np.inf, *([] if op in (*LOSING_NAN, "Quantize") else [np.nan])]
            for strewn in (rng.choice(edges, x.shape), x * 1e6):
                mixed = np.float32(np.where(rng.random(x.shape) < 0.2, strewn, x))
                yield {**inputs, name: mixed}, attrs


def test_kernels_give_the_same_in_tfjs_at_the_edges(tmp_path):
    # A cast to integers has no one result beyond their range, nor has Quantize for NaN.
    calls = [(op, *each) for op in WRITTEN if op != "Cast" for each in edge_inputs(op)]
    cases = [saved(tmp_path / f"{each[0]}-{i}", *each) for i, each in enumerate(calls)]
    assert {"ArgSort", "FloorDiv", "Mod", "Sign", "Softmax", "Sort"} <= {op for op, _, _ in calls}
    results = run_in_tfjs([job for job, _ in cases])
    for (op, _, _), ((folder, feeds, _), want), result in zip(calls, cases, results, strict=True):
        for got in (result["y"], kr.load(folder, backend="reference").run(feeds)["y"]):
            if op_named(op).traits.kind == "elementwise":
                np.testing.assert_allclose(got * 1.0, want * 1.0, 1e-5, 1e-6, err_msg=op)
            else:
                assert_close(got, want)


def test_whole_numbers_stay_whole_in_tfjs(tmp_path):
    twos, tens = np.arange(-120.0, 120), np.arange(11.0)
    levels = np.broadcast_to(np.arange(256, dtype=np.float32), (1, 5, 5, 256))
    window = {"window": (3, 4), "strides": (1, 1), "dilations": (1, 1), "padding": ((2, 0), (0, 3))}
    calls = [("Log2", 2**twos, {}), ("Log10", 10**tens, {}), ("AvgPool", levels, window)]
    jobs = [saved(tmp_path / op, op, {"x": np.float32(x)}, attrs)[0] for op, x, attrs in calls]
    for result, expected in zip(run_in_tfjs(jobs), (twos, tens, levels), strict=True):
        np.testing.assert_array_equal(result["y"], expected)


@pytest.mark.parametrize("op", sorted(LACKING))
def test_a_kernel_that_tfjs_lacks_is_refused_by_name(tmp_path, op):
    inputs, attrs = next(iter(op_named(op).samples(np.random.default_rng(0))))
    with pytest.raises(kr.ModelError, match=f"cannot be written for TF.js: {op}"):
        saved(tmp_path / "model", op, map_inputs(np.array, inputs), attrs)
