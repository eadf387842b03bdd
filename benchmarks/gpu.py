"""Check and time an OpenCL device, and print a report to send: `gpu.py [MODEL.onnx ...]`.

Without models it makes ResNet-50 and fetches MiniLM. It takes a few minutes.
"""

import argparse
import ctypes
import ctypes.util
import platform
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyopencl as cl

import kernelry as kr
from kernelry.engine.registry.backends import device_of
from kernelry.testing import check_backend
from kernelry_gpu import Kernel
from models import seeded_inputs
from peers import onnx_runtime
from timing import disagreement, interleave, require_agreement

ROW_MAJOR, NO_TRANSPOSE = 101, 111
rng = np.random.default_rng(0)
# Rows, terms and columns: those of ResNet-50, of MiniLM, and of a decoder.
SHAPES = [(3136, 576, 64), (196, 1024, 256), (49, 4608, 512), (128, 384, 1536), (1, 4096, 4096)]
# Twelve chains of multiply-adds, which do not wait for each other.
PEAK = """
kernel void peak(global float* y, float x, int turns) {
    V sums[12], total = 0;
    _Pragma("unroll") for (int i = 0; i < 12; i++) sums[i] = i + get_global_id(0);
    for (int turn = 0; turn < turns; turn++)
        _Pragma("unroll") for (int i = 0; i < 96; i++) sums[i % 12] = sums[i % 12] * x + x;
    _Pragma("unroll") for (int i = 0; i < 12; i++) total += sums[i];
    if (any(total == -1)) *y = 0;
}
"""


def random(*shape):
    return rng.standard_normal(shape, np.float32)


def finished(runtime, function, **flags):
    """`function` under `flags`, waiting for the device but leaving the result there."""

    def run():
        with kr.flags.override(**flags):
            result = function()
        runtime.finish()
        return result

    return run


def clblast_matmul(runtime, library, a, b):
    """A function that multiplies on the same queue, and one that reads its result."""
    how = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    result = np.zeros((len(a), b.shape[1]), np.float32)
    buffers = [cl.Buffer(runtime.context, how, hostbuf=x) for x in (a, b, result)]
    m, k, n = map(ctypes.c_size_t, (*a.shape, b.shape[1]))
    first, second, third = (
        (ctypes.c_void_p(x.int_ptr), ctypes.c_size_t(0), pitch)
        for x, pitch in zip(buffers, (k, n, n), strict=True)
    )
    one, zero, queue = ctypes.c_float(1), ctypes.c_float(0), ctypes.c_void_p(runtime.queue.int_ptr)
    arguments = (ROW_MAJOR, NO_TRANSPOSE, NO_TRANSPOSE, m, n, k, one, *first, *second, zero, *third)

    def multiply():
        if status := library.CLBlastSgemm(*arguments, ctypes.byref(queue), None):
            raise SystemExit(f"CLBlast failed with status {status}.")
        runtime.finish()

    def read():
        cl.enqueue_copy(runtime.queue, result, buffers[2])
        return result

    return multiply, read


def peak(backend):
    """In float32 operations a second."""
    limits = backend.runtime.limits
    lanes = max(limits.float_lanes, 2)
    kernel, y = Kernel(f"typedef float{lanes} V;{PEAK}", "peak"), backend.allocate((1,), "float32")
    items, turns = limits.compute_units * (256 if limits.is_cpu else 8192), 1024
    run = finished(backend.runtime, lambda: kernel.launch(backend, items, y, 0.5, turns))
    return 2 * 96 * lanes * items * turns / min(interleave({"peak": run}, 1).rounds["peak"])


def matmul(runtime, shape, most, library):
    a, b = random(*shape[:2]), random(*shape[1:])
    left, right, expected = kr.asarray(a, device=kr.get_backend()), kr.asarray(b), a @ b
    # A jitted function's argument is no constant, so b is not prepared ahead.
    fixed, new = kr.jit(lambda a: a @ right), kr.jit(kr.matmul)
    contenders = {
        "fixed": finished(runtime, lambda: fixed(left)),
        "new": finished(runtime, lambda: new(left, right)),
    }
    for name, run in contenders.items():
        require_agreement(name, run(), expected)
    if library:
        contenders["CLBlast"], read = clblast_matmul(runtime, library, a, b)
        contenders["CLBlast"]()
        require_agreement("CLBlast", read(), expected)
    timings = interleave(contenders, seconds=1)
    rate = 2 * np.prod(shape, dtype=float) / timings.median("fixed")
    ratios = ", ".join(f"{timings.ratio(x, 'CLBlast'):.2f}" for x in ("fixed", "new") if library)
    print(f"| {' x '.join(map(str, shape))} | {rate / 1e9:.0f} | {rate / most:.0%} | {ratios} |")


def batch_norm(runtime, shape):
    x, (mean, offset, scale) = random(*shape), random(3, shape[-1])
    variance = np.abs(random(shape[-1]))
    tensors = [kr.asarray(array) for array in (x, mean, variance, offset, scale)]
    contenders = {
        name: finished(runtime, lambda: kr.nn.batch_norm(*tensors), gpu_pack_batchnorm=packed)
        for name, packed in (("packed", True), ("unpacked", False))
    }
    for name, run in contenders.items():
        require_agreement(name, run(), (x - mean) * scale / np.sqrt(variance + 1e-3) + offset)
    timings = interleave(contenders, seconds=1)
    print(
        f"- Batch norm {shape}: packed {timings.median('packed') * 1e3:.2f} ms, "
        f"{timings.ratio('packed', 'unpacked'):.2f} of the unpacked kernel's time"
    )


def model(path, threads):
    ours, theirs = kr.load(path), onnx_runtime(path, threads)
    feeds = seeded_inputs(ours)
    error = disagreement(next(iter(ours.run(feeds).values())), theirs.run(None, feeds)[0])
    timings = interleave({"gpu": lambda: ours.run(feeds), "peer": lambda: theirs.run(None, feeds)})
    with kr.profile() as profile:
        ours.run(feeds)
    print(
        f"\n{Path(path).name}: {timings.median('gpu') * 1e3:.1f} ms in {len(profile.records)} "
        f"launches, {timings.ratio('gpu', 'peer'):.2f} of ONNX Runtime's on {threads} threads. "
        f"The answers differ by {error:.1e} of the largest. Its slowest steps:\n"
    )
    for i, step in sorted(enumerate(profile.records), key=lambda pair: -pair[1].seconds)[:5]:
        print(f"- {i}, {step.name}: {step.seconds * 1e6:.0f} us on {step.backend}")


def usual_models(folder):
    from make_models import MODELS

    for name in ("resnet50", "minilm"):
        (folder / f"{name}.onnx").write_bytes(MODELS[name]().SerializeToString())
    return sorted(folder.iterdir())


def attempt(function, *arguments):
    """One failure must not cost the rest of the report."""
    try:
        return function(*arguments)
    except (Exception, SystemExit) as error:
        failures.append(error)
        print(f"FAILED: {function.__name__}: {error}")
        return None


def conformance(name):
    report = check_backend(name)
    print(report if not report else f"All {len(report.kernels)} checks pass.")
    failures.extend([report] * (not report))


failures = []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--backend", default="gpu", help="such as gpu:1")
    parser.add_argument("--size", type=int, help="of the square product: 4096, or 1024 on a CPU")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    try:
        kr.set_backend(options.backend)
    except kr.BackendError as error:
        raise SystemExit(error) from None
    backend = device_of(options.backend).backend
    runtime, limits = backend.runtime, backend.runtime.limits
    print(f"# kernelry {kr.__version__} on {limits.name}, {platform.system()}\n")
    print(*(f"- {name}: {value}" for name, value in asdict(limits).items()), sep="\n")
    print("\n## Conformance\n")
    attempt(conformance, options.backend)
    most, path = attempt(peak, backend) or np.nan, ctypes.util.find_library("clblast")
    print(f"\n## Products\n\nThe measured peak is {most / 1e9:.0f} GFLOP/s.")
    print("" if path else "CLBlast is missing (on Debian: libclblast1).\n")
    print("| Shape | GFLOP/s | Of the peak | Time to CLBlast's, with fixed and new weights |")
    print("|---" * 4 + "|")
    for shape in ((options.size or (1024 if limits.is_cpu else 4096),) * 3, *SHAPES):
        attempt(matmul, runtime, shape, most, path and ctypes.CDLL(path))
    print("\n## Layers and models\n")
    for shape in ((8, 56, 56, 64), (1, 112, 112, 27), (1, 28, 28, 256)):
        attempt(batch_norm, runtime, shape)
    with tempfile.TemporaryDirectory() as folder:
        for path in options.models or attempt(usual_models, Path(folder)) or ():
            attempt(model, path, limits.compute_units if limits.is_cpu else kr.flags.num_threads)
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
