"""Loops and per-example gradients, beside JAX and ONNX Runtime, on one core: `loops.py`."""

import itertools
import os
import time
from collections.abc import Callable
from functools import partial
from types import ModuleType

import jax
import numpy as np
import onnx

import kernelry as kr
from peers import onnx_runtime
from timing import interleave, processor, require_agreement

rng = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def heat(xp: ModuleType, lax: ModuleType, steps: int) -> Callable:
    """The loss, by the first temperatures and by the rate of diffusion."""

    def loss(u, rate, target):
        def step(u, _):
            p = xp.pad(u, 1)
            around = p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]
            return u + rate * (around - 4 * u), None

        return xp.sum((lax.scan(step, u, length=steps)[0] - target) ** 2)

    return loss


def mlp_loss(xp: ModuleType, layers, x, y):
    for w, b in layers[:-1]:
        x = xp.tanh(x @ w + b)
    return xp.sum((x @ layers[-1][0] + layers[-1][1] - y) ** 2)


def beside_jax(name: str, ours: Callable, theirs: Callable, *arrays: object) -> None:
    given = kr.tree_map(kr.asarray, arrays), jax.device_put(arrays)
    runs = {
        "kernelry": partial(kr.jit(ours), *given[0]),
        "peer": lambda f=jax.jit(theirs): jax.block_until_ready(f(*given[1])),  # noqa: B008
    }
    firsts, answers = [], []
    for run in runs.values():
        start = time.perf_counter()
        answers.append(jax.tree.leaves(run()))
        firsts.append(time.perf_counter() - start)
    for pair in zip(*answers, strict=True):
        require_agreement(name, *pair, tolerance=1e-3)
    print_row(name, runs, firsts)


def print_row(name: str, runs: dict[str, Callable], firsts: list[float]) -> None:
    times = interleave(runs)
    ratio, first = times.ratio("kernelry", "peer"), ", ".join(f"{x:.2f}" for x in firsts)
    print(f"| {name} | {times.median('kernelry') * 1e3:.2f} | {ratio:.2f} | {first} |", flush=True)


def lstm(width: int, batch: int) -> None:
    proto = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 19]> g (float[n, {batch}, {width}] x) => (y) {{
            y = LSTM<hidden_size={width}>(x, w, r, b)
        }}"""
    )
    shapes = {"w": (1, 4 * width, width), "r": (1, 4 * width, width), "b": (1, 8 * width)}
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(normal(*shape) / width**0.5, name)
        for name, shape in shapes.items()
    )
    data, x, firsts = proto.SerializeToString(), normal(5000, batch, width), []
    model, session = kr.load(data), onnx_runtime(data, 1)
    engines = {
        "kernelry": lambda x: model.run({"x": x})["y"],
        "peer": lambda x: session.run(None, {"x": x})[0],
    }
    for run in engines.values():
        start = time.perf_counter()
        run(x[:999]), run(x[:998])
        firsts.append(time.perf_counter() - start)
    require_agreement("LSTM", *(run(x[:997]) for run in engines.values()))
    runs = {
        name: lambda run=run, n=itertools.count(): run(x[: 1000 + next(n) % 100])  # noqa: B008
        for name, run in engines.items()
    }
    print_row(
        f"LSTM of {width}, batch {batch}, a new length near 1,000, to ONNX Runtime", runs, firsts
    )


def main() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # before JAX starts its threads
    kr.flags.num_threads = 1
    print(f"{processor()}, JAX {jax.__version__}\n")
    print(f"| Case | ms | Ratio | First call in s: ours, the peer's |\n{'|---' * 4}|")
    for side, steps, argnums in (
        (64, 1000, 0),
        (256, 1000, 0),
        (128, 1000, (0, 1)),
        (64, 100_000, 0),
    ):
        beside_jax(
            f"Heat equation, {side} by {side}, {steps:,} steps, gradient by {argnums}",
            kr.grad(heat(kr, kr, steps), argnums),
            jax.grad(heat(jax.numpy, jax.lax, steps), argnums),
            *(normal(side, side), np.array(0.2 * 1000 / steps, np.float32), normal(side, side)),
        )
    for batch, widths in ((128, (64, 128, 128, 10)), (64, (784, 256, 10))):
        layers = [(normal(m, n) / m**0.5, normal(n)) for m, n in itertools.pairwise(widths)]
        beside_jax(
            f"Per-example gradients, {batch} of an MLP of {widths}",
            kr.vmap(kr.grad(partial(mlp_loss, kr)), (None, 0, 0)),
            jax.vmap(jax.grad(partial(mlp_loss, jax.numpy)), (None, 0, 0)),
            *(layers, normal(batch, widths[0]), normal(batch, widths[-1])),
        )
    for width, batch in ((32, 1), (256, 1), (128, 16)):
        lstm(width, batch)


if __name__ == "__main__":
    main()
