"""Time ONNX models beside ONNX Runtime and OpenVINO: `models.py MODEL.onnx ...`."""

import argparse
import statistics
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import numpy as np

import kernelry as kr
from peers import PEERS, Feeds, onnx_runtime
from timing import disagreement, instruction_set, interleave, processor, require_agreement

_TOKENS = 128


def seeded_inputs(model: kr.Model, batch: int = 1) -> Feeds:
    """Normal floats; for integer inputs, token numbers, a full mask or one segment."""
    rng, feeds = np.random.default_rng(0), {}
    for name, lengths, dtype in model.inputs:
        shape = [n or (_TOKENS if axis else batch) for axis, n in enumerate(lengths)]
        low, high = (1, 2) if "mask" in name else (0, 1) if "type" in name else (0, 1000)
        values = rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(low, high, shape)
        feeds[name] = values.astype(dtype)
    return feeds


def tolerance_of(path: Path, feeds: Feeds, peers: Iterable[str] = PEERS) -> float:
    """For float32, 1e-4. A narrower model gets twice what the peers' own runs differ by."""
    plain = onnx_runtime(path, 1, optimized=False).run(None, feeds)
    others = (PEERS[name](path, 1, feeds)() for name in peers)
    spread = max(disagreement(*pair) for run in others for pair in zip(run, plain, strict=True))
    return max(1e-4, 2 * spread)


def compare(path: Path, threads: int, options: argparse.Namespace) -> dict[str, float]:
    """Print a row, and return each contender's speed, where the faster peer's is 1."""
    model = kr.load(path)
    feeds = seeded_inputs(model, options.batch)
    peers = {name: PEERS[name](path, threads, feeds) for name in options.peers}
    tolerance = tolerance_of(path, feeds, peers)
    with kr.flags.override(num_threads=threads):
        for name, run in peers.items():
            for ours, theirs in zip(model.run(feeds).values(), run(), strict=True):
                require_agreement(f"{path.stem} and {name}", ours, theirs, tolerance)
        timings = interleave({"kernelry": lambda: model.run(feeds), **peers}, options.seconds)
    ratios = [timings.ratio("kernelry", name) for name in peers]
    cells = [f"{timings.median(name) * 1e3:.1f}" for name in timings.rounds]
    cells += [f"{ratio:.2f}" for ratio in ratios]
    print(f"| {path.stem} | {threads} | {' | '.join(cells)} |", flush=True)
    speed = 1 / max(ratios)
    return {"kernelry": speed} | {name: r * speed for name, r in zip(peers, ratios, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=6, help="for each row")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    options = parser.parse_args()
    versions = ", ".join(f"{name} {version(name)}" for name in options.peers)
    machine = f"{processor()}, {instruction_set().name}"
    print(f"{machine}, {versions}\n")
    titles = ["Model", "Threads", *(f"{name}, ms" for name in ("kernelry", *options.peers))]
    titles += [f"Ratio to {name}" for name in options.peers]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    rows = [(path, threads) for path in options.models for threads in options.threads]
    speeds = {(path.stem, threads): compare(path, threads, options) for path, threads in rows}
    ours = [row["kernelry"] for row in speeds.values()]
    mean = statistics.geometric_mean(ours)
    print(
        f"\nSpeed over the faster peer: {mean:.2f} times (geometric mean), {min(ours):.2f} at least"
    )
    if options.chart:
        import chart

        title = f"Speed over the faster peer: float32, batch {options.batch}, {machine}"
        chart.draw(speeds, title, options.chart)


if __name__ == "__main__":
    main()
