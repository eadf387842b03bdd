"""The gpu backend against CLBlast and ONNX Runtime, and packed batch norm against unpacked.

python benchmarks/gpu.py [--size 1024] [MODEL.onnx ...]
"""

import argparse
import ctypes
import ctypes.util

import numpy as np
import pyopencl as cl

import kernelry as kr
from kernelry.engine.registry.backends import device_of
from peers import onnx_runtime
from timing import interleave, require_agreement

ROW_MAJOR, NO_TRANSPOSE = 101, 111
rng = np.random.default_rng(0)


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
    result = np.zeros_like(a)
    buffers = [cl.Buffer(runtime.context, how, hostbuf=x) for x in (a, b, result)]
    n, queue = ctypes.c_size_t(len(a)), ctypes.c_void_p(runtime.queue.int_ptr)
    first, second, third = ((ctypes.c_void_p(x.int_ptr), ctypes.c_size_t(0), n) for x in buffers)
    one, zero = ctypes.c_float(1), ctypes.c_float(0)
    arguments = (ROW_MAJOR, NO_TRANSPOSE, NO_TRANSPOSE, n, n, n, one, *first, *second, zero, *third)

    def multiply():
        if status := library.CLBlastSgemm(*arguments, ctypes.byref(queue), None):
            raise SystemExit(f"CLBlast failed with status {status}.")
        runtime.finish()

    def read():
        cl.enqueue_copy(runtime.queue, result, buffers[2])
        return result

    return multiply, read


def matmul(runtime, size):
    a, b = random(size, size), random(size, size)
    left, right = kr.asarray(a), kr.asarray(b)
    # A jitted function's argument is no constant, so b is rearranged on every call.
    jitted = kr.jit(kr.matmul)
    contenders = {
        "fixed b": finished(runtime, lambda: left @ right),
        "new b each call": finished(runtime, lambda: jitted(left, right)),
    }
    for name, run in contenders.items():
        require_agreement(name, run(), a @ b)
    if path := ctypes.util.find_library("clblast"):
        contenders["CLBlast"], read = clblast_matmul(runtime, ctypes.CDLL(path), a, b)
        contenders["CLBlast"]()
        require_agreement("CLBlast", read(), a @ b)
    else:
        print("CLBlast is missing (on Debian: libclblast1).")
    timings = interleave(contenders)
    for name in contenders:
        seconds = timings.median(name)
        ratio = f", {timings.ratio(name, 'CLBlast'):.2f} of CLBlast's time" if path else ""
        rate = 2e-9 * size**3 / seconds
        print(f"matmul {size}, {name}: {seconds * 1e3:.1f} ms, {rate:.0f} GFLOP/s{ratio}")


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
        f"batch norm {shape}: packed {timings.median('packed') * 1e3:.2f} ms, "
        f"{timings.ratio('packed', 'unpacked'):.2f} of the unpacked kernel's time"
    )


def model(path, threads):
    ours = kr.load(path)
    theirs = onnx_runtime(path, threads)
    (image,) = ours.inputs
    sizes = zip(image.shape, (1, 3, 224, 224), strict=True)
    feeds = {image.name: random(*(given or usual for given, usual in sizes))}
    require_agreement(path, next(iter(ours.run(feeds).values())), theirs.run(None, feeds)[0])
    timings = interleave({"gpu": lambda: ours.run(feeds), "peer": lambda: theirs.run(None, feeds)})
    print(
        f"{path}: {timings.median('gpu') * 1e3:.1f} ms, {timings.ratio('gpu', 'peer'):.2f} of "
        f"ONNX Runtime's time ({timings.median('peer') * 1e3:.1f} ms on {threads} threads)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help="ONNX image models")
    parser.add_argument("--size", type=int, default=1024, help="of the matrices; 0 for none")
    arguments = parser.parse_args()
    kr.set_backend("gpu")
    kr.flags.fallback = "error"
    runtime = device_of("gpu").backend.runtime
    limits = runtime.limits
    print(f"{limits.name}, {limits.compute_units} compute units")
    if arguments.size:
        matmul(runtime, arguments.size)
    for shape in ((8, 56, 56, 64), (1, 112, 112, 27), (1, 28, 28, 256)):
        batch_norm(runtime, shape)
    for path in arguments.models:
        model(path, limits.compute_units if limits.is_cpu else kr.flags.num_threads)


if __name__ == "__main__":
    main()
