"""Every kernel's conformance samples, written for TF.js and run there."""

import numpy as np
import pytest

import kernelry as kr
from kernelry.engine.op_registry import op_named
from kernelry.engine.spec import each_input, map_inputs
from kernelry.formats.tfjs.folder import write_folder
from kernelry.formats.tfjs.writer import write_tfjs
from routes import BUILT_IN
from tfjs.real_tfjs import assert_close, run_in_tfjs

# All kernels are written but these, which TF.js lacks or has for complex numbers alone.
LACKING = {
    *("Cholesky", "Det", "Eig", "Eigh", "Qr", "SlogDet", "Solve", "Svd", "FFT"),
    *("CopySign", "Hypot", "LeftShift", "NextAfter", "RightShift", "SignBit"),
}
WRITTEN = sorted(op for op in BUILT_IN - LACKING if not op.startswith("Random"))


def ordinary(x):
    """TF.js computes in 32 bits, and has its own ways with NaN and the infinities."""
    x = np.array(x, np.float32 if x.dtype.kind == "f" else None)
    return np.where(abs(x) < 1e4, x, 3).astype(x.dtype)


def saved(folder, op, inputs, attrs):
    """The first input is fed, and the others are weights. Gives a job and the expected result."""
    first = next(each_input(inputs))

    def function(x):
        return kr.run_kernel(
            op, map_inputs(lambda each: x if each is first else each, inputs), attrs
        )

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


@pytest.mark.parametrize("op", sorted(LACKING))
def test_a_kernel_that_tfjs_lacks_is_refused_by_name(tmp_path, op):
    inputs, attrs = next(iter(op_named(op).samples(np.random.default_rng(0))))
    with pytest.raises(kr.ModelError, match=f"cannot be written for TF.js: {op}"):
        saved(tmp_path / "model", op, map_inputs(np.array, inputs), attrs)
