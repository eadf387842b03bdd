"""What a model pays for a stranger's kernels, on one thread: `devices.py MODEL.onnx ...`.

The first table is for a device whose only kernel is `BatchMatMul`. Beside one cpu plan of the other
nodes, it has the time of the host's kernels, and all time outside the device, Python's included.
The second is for a model whose GELU is a `NumbaKernel`: its time over the usual one.
"""

import argparse
import ctypes
import math
import statistics
import time
from functools import partial
from pathlib import Path

import numba
import numpy as np
from threadpoolctl import threadpool_limits

import kernelry as kr
from kernelry.graph import Graph
from kernelry.graph.plans.legalization import legalize
from kernelry.graph.plans.placement import Placement
from kernelry.graph.plans.plan import Plan, current_device
from kernelry_cpu import NumbaKernel
from models import seeded_inputs
from peers import Feeds
from timing import interleave, processor, require_agreement

_ROUNDS = 41
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# erf(x) / x as a polynomial in x * x, within 2e-6 up to the bound, past which erf is 1 as nearly.
_BOUND = 3.5
_points = np.cos(np.linspace(0, math.pi / 2, 200, endpoint=False)) * _BOUND
_fit = np.polynomial.Polynomial.fit(_points**2, [math.erf(x) / x for x in _points], 14)
_ERF, (_SHIFT, _SCALE) = tuple(np.float32(_fit.coef[::-1])), np.float32(_fit.mapparms())


@numba.njit(nogil=True, fastmath={"contract"})
def gelu(x, y, approximate):
    """`math.erf` would keep the loop from being vectorized, and take ten times as long."""
    x, y, bound, half = x.reshape(-1), y.reshape(-1), np.float32(_BOUND), np.float32(0.5)
    for i in range(x.size):
        z = min(max(x[i] * np.float32(0.5**0.5), -bound), bound)
        t, erf = z * z * _SCALE + _SHIFT, np.float32(0)
        for coefficient in _ERF:
            erf = erf * t + coefficient
        y[i] = x[i] * (half * z * erf + half)


class Multiplier(kr.Backend):
    seconds = 0.0

    def upload(self, array):
        return array

    def download(self, data, shape, dtype):
        start, array = time.perf_counter(), data.reshape(shape).copy()
        Multiplier.seconds += time.perf_counter() - start
        return array


def batch_matmul(call: kr.Call) -> np.ndarray:
    a, b = (x.data.reshape(x.shape) for x in call.inputs.values())
    start = time.perf_counter()
    y = (a.mT if call.attrs["transpose_a"] else a) @ (b.mT if call.attrs["transpose_b"] else b)
    Multiplier.seconds += time.perf_counter() - start
    return y


def without_products(model: kr.Model, feeds: Feeds) -> tuple[Plan, list[kr.Tensor]]:
    """A cpu plan that is given the products' results and gives their operands; and its inputs."""
    with kr.use_backend("multiplier"):
        graph = model.trace(feeds)
        graph, _ = legalize(graph, Placement(current_device(), compiling=False))
    products = [node for node in graph.nodes if node.op == "BatchMatMul"]
    results = [node.output for node in products]
    given = Graph(graph.inputs, graph.nodes, results)(*feeds.values())
    operands = {x: None for node in products for x in node.operands() if not x.is_constant}
    others = [node for node in graph.nodes if node.op != "BatchMatMul"]
    rest = Graph([*graph.inputs, *results], others, [*operands, *graph.outputs])
    return Plan(rest), [*map(kr.asarray, feeds.values()), *given]


def run_on(backend: str, model: kr.Model, feeds: Feeds) -> np.ndarray:
    with kr.use_backend(backend):
        return next(iter(model.run(feeds).values()))


def print_host_row(name: str, model: kr.Model, feeds: Feeds) -> None:
    require_agreement(name, run_on("multiplier", model, feeds), run_on("cpu", model, feeds))
    plan, inputs = without_products(model, feeds)
    rounds = []
    for _ in range(_ROUNDS):
        Multiplier.seconds, start = 0.0, time.perf_counter()
        run_on("multiplier", model, feeds)
        between = time.perf_counter()
        plan(inputs)
        own, outside = time.perf_counter() - between, between - start - Multiplier.seconds
        with kr.profile() as profile:
            run_on("multiplier", model, feeds)
        kernels = sum(record.seconds for record in profile.records if record.route == "forwarded")
        rounds.append((own * 1e3, kernels / own, outside / own))
    figures = (f"{statistics.median(each):.2f}" for each in zip(*rounds, strict=True))
    print(f"| {name} | {' | '.join(figures)} |", flush=True)


def print_gelu_row(name: str, model: kr.Model, feeds: Feeds) -> None:
    graph = model.trace(feeds)
    if not any(node.op == "Gelu" and not node.attrs["approximate"] for node in graph.nodes):
        return
    inputs, usual = [kr.asarray(x) for x in feeds.values()], Plan(graph)
    kr.register_kernel("Gelu", "cpu", override=True)(NumbaKernel(gelu))
    linked = Plan(graph)
    require_agreement(name, linked(inputs)[0], usual(inputs)[0])
    timings = interleave({"linked": partial(linked, inputs), "usual": partial(usual, inputs)}, 8)
    kr.unregister_kernel("Gelu", "cpu")
    times = " | ".join(f"{timings.median(each) * 1e3:.1f}" for each in ("linked", "usual"))
    print(f"| {name} | {times} | {timings.ratio('linked', 'usual'):.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    models = {path.stem: kr.load(path) for path in parser.parse_args().models}
    # The cpu plan gives all operands at once. Fresh pages for those would make it easy to beat.
    for option, value in ((_M_TRIM_THRESHOLD, 1 << 30), (_M_MMAP_THRESHOLD, 32 << 20)):
        ctypes.CDLL(None).mallopt(option, value)
    kr.flags.num_threads = 1
    threadpool_limits(1)
    kr.register_backend("multiplier", Multiplier)
    kr.register_kernel("BatchMatMul", "multiplier")(batch_matmul)
    print(processor())
    for print_row, columns in (
        (print_host_row, "One cpu plan, ms | The host's kernels | All outside the device"),
        (print_gelu_row, "With a NumbaKernel, ms | Usual, ms | Ratio"),
    ):
        print(f"\n| Model | {columns} |\n|---|---|---|---|")
        for name, model in models.items():
            print_row(name, model, seeded_inputs(model))


if __name__ == "__main__":
    main()
