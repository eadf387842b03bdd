"""Time ONNX models beside ONNX Runtime: `python benchmarks/models.py MODEL.onnx ...`."""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime

import kernelry as kr
from timing import interleave, processor, require_agreement


def onnx_runtime(path: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads spin during a run, as by default, but not through our turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def seeded_inputs(model: kr.Model, batch: int = 1) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {
        given.name: rng.standard_normal([n or batch for n in given.shape]).astype(given.dtype)
        for given in model.inputs
    }


def compare(path: Path, threads: int, batch: int, seconds: float) -> None:
    model, session = kr.load(path), onnx_runtime(path, threads)
    feeds = seeded_inputs(model, batch)
    with kr.flags.override(num_threads=threads):
        for ours, theirs in zip(model.run(feeds).values(), session.run(None, feeds), strict=True):
            require_agreement(path.stem, ours, theirs)
        contenders = {"ours": lambda: model.run(feeds), "peer": lambda: session.run(None, feeds)}
        timings = interleave(contenders, seconds)
    ours, peer = (timings.median(name) * 1e3 for name in contenders)
    ratio = timings.ratio("ours", "peer")
    print(f"| {path.stem} | {threads} | {ours:.1f} | {peer:.1f} | {ratio:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=6, help="for each row")
    arguments = parser.parse_args()
    print(f"{processor()}, cpu_target={kr.flags.cpu_target}, ORT {onnxruntime.__version__}\n")
    print("| Model | Threads | kernelry, ms | ONNX Runtime, ms | Time ratio |")
    print("|---|---|---|---|---|")
    for path in arguments.models:
        for threads in arguments.threads:
            compare(path, threads, arguments.batch, arguments.seconds)


if __name__ == "__main__":
    main()
