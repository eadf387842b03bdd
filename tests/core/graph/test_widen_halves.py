"""Which float16 nodes compute in float32, on a backend that compiles every dtype or only some."""

import numpy as np
import pytest

import kernelry as kr

# 30 times float16's 0.1 is just under 3, and rounds to it.
X = np.float16([0.1, 0.05])


def widened(function, *arguments):
    return kr.graph.optimize(kr.graph.trace(function, *arguments), ["widen_halves"])


def dtypes_of(graph):
    return {node.op: node.output.dtype for node in graph.nodes}


@pytest.fixture
def stores_halves(npu):
    npu.can_compile, npu.computes_float16 = lambda node: True, False
    with kr.flags.override(strict=True):
        yield npu


@pytest.mark.parametrize(
    ("compiles", "computes", "expected"),
    [
        (["float16", "float32"], True, np.inf),
        (["float16", "float32"], False, 300),
        (["float32"], True, 300),
        (["float16"], False, np.inf),
    ],
)
def test_it_widens_where_the_backend_does_better_so(npu, compiles, computes, expected):
    npu.can_compile = lambda node: node.output.dtype.name in compiles
    npu.computes_float16 = computes
    x = np.float16([300])
    y = widened(lambda x: x * x / x, x)(x)
    np.testing.assert_array_equal(y, np.float16([expected]), strict=True)


def test_the_default_passes_round_as_eager_code_does(stores_halves):
    graph = kr.graph.optimize(kr.graph.trace(kr.exp, X))
    assert dtypes_of(graph) == {"Exp": kr.float16}


def test_it_leaves_a_node_to_a_user_s_float16_kernel(stores_halves):
    stores_halves.implement("Exp", np.ones_like, dtypes=["float16"], override=True)
    graph = widened(lambda x: kr.exp(x) * 30, X)
    assert (dtypes_of(graph)["Multiply"], graph(X).tolist()) == (kr.float32, [30, 30])


@pytest.mark.parametrize("compiles_halves", [True, False])
@pytest.mark.parametrize(
    "step",
    [
        lambda xp, p: p >= 3,
        lambda xp, p: xp.floor(p),
        lambda xp, p: xp.astype(p, xp.int32),
        lambda xp, p: p // 3,
        lambda xp, p: p % 3,
        lambda xp, p: xp.nextafter(p, -p),
        lambda xp, p: xp.argmax(xp.concat([p, np.float16([3])])),
    ],
)
def test_a_step_reads_rounded_values(stores_halves, step, compiles_halves):
    stores_halves.can_compile = lambda node: (
        compiles_halves or all(x.dtype != kr.float16 for x in node.operands())
    )
    graph = widened(lambda x: step(kr, x * 30), X)
    assert dtypes_of(graph)["Multiply"] == kr.float32
    np.testing.assert_array_equal(graph(X), step(np, X * 30))


def test_a_cast_from_float64_rounds_once(stores_halves):
    x = np.float64([1 + 2**-11 + 2**-40])  # float32 would make it a tie, which rounds down
    assert widened(lambda x: kr.astype(x, kr.float16), x)(x).tolist() == [1 + 2**-10]
