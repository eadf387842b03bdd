"""A device that is awkward in every way that real ones are."""

from collections import Counter

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import kernelry as kr

BLOCK = 16


class Buffer:
    def __init__(self, shape):
        self.array, self.frees = np.full(shape, np.nan, np.float16), 0


class Awkward(kr.Backend):
    """It stores float16, works only when it must, and fills freed buffers with NaN."""

    def __init__(self):
        self.queue, self.buffers = [], []
        self.uploads, self.conversions = Counter(), Counter()  # by contents

    def later(self, shape, compute):
        buffer = Buffer(shape)
        self.buffers.append(buffer)
        self.queue.append(lambda: np.copyto(buffer.array, compute(), casting="unsafe"))
        return buffer

    def upload(self, array):
        self.uploads[hash(array.tobytes())] += 1
        return self.later(array.shape, lambda: array)

    def download(self, data, shape, dtype):
        self.synchronize()
        return data.array

    def free(self, data):
        data.frees += 1
        self.queue.append(lambda: data.array.fill(np.nan))

    def synchronize(self):
        with np.errstate(all="ignore"):
            while self.queue:
                self.queue.pop(0)()

    def blocked(self, weights, arrange):
        """`arrange(weights)`, a matrix, as [blocks, depth, BLOCK]."""

        def convert():
            matrix = arrange(weights.numpy())
            self.conversions[hash(matrix.tobytes())] += 1
            matrix = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % BLOCK)))
            blocks = matrix.reshape(len(matrix), matrix.shape[1] // BLOCK, BLOCK).swapaxes(0, 1)
            return self.later(blocks.shape, lambda: blocks)

        return weights.cached("blocked", convert)


def multiply(rows, blocks, columns):
    matrix = np.concatenate([*blocks.array, np.empty((rows.shape[-1], 0))], 1, dtype=np.float32)
    return (rows.astype(np.float32) @ matrix)[..., :columns]


def takes_convolution(call):
    plain = {"strides": (1, 1), "dilations": (1, 1), "groups": 1, "activation": "linear"}
    return plain.items() <= call.attrs.items()


def convolution(call):
    filter, shape = call.inputs["filter"], call.outputs[0].shape
    depth = np.prod(filter.shape[:3])
    blocks = call.backend.blocked(filter, lambda w: w.reshape(depth, shape[3]))
    x, bias = (call.inputs[name].data if name in call.inputs else None for name in ("x", "bias"))
    window, padding = filter.shape[:2], call.attrs["padding"]

    def compute():
        padded = np.pad(x.array.astype(np.float32), ((0, 0), *padding, (0, 0)))
        patches = sliding_window_view(padded, window, (1, 2)).transpose(0, 1, 2, 4, 5, 3)
        y = multiply(patches.reshape(np.prod(shape[:3]), depth), blocks, shape[3])
        return y.reshape(shape) + (0 if bias is None else bias.array)

    return call.backend.later(shape, compute)


def takes_product(call):
    return call.inputs["b"].shape[0] == 1 and not call.attrs["transpose_a"]


def product(call):
    a, shape = call.inputs["a"].data, call.outputs[0].shape
    flipped = call.attrs["transpose_b"]
    blocks = call.backend.blocked(call.inputs["b"], lambda b: b[0].T if flipped else b[0])
    return call.backend.later(shape, lambda: multiply(a.array, blocks, shape[2]))


def add(call):
    a, b = call.inputs["a"].data, call.inputs["b"].data
    return call.backend.later(call.outputs[0].shape, lambda: np.float32(a.array) + b.array)


def register():
    device = Awkward()
    kr.register_backend("awkward", lambda: device)
    kr.register_kernel("FusedConv2D", "awkward", ["float32"], takes_convolution)(convolution)
    kr.register_kernel("BatchMatMul", "awkward", ["float32"], takes_product)(product)
    kr.register_kernel("Add", "awkward", ["float32"])(add)
    return device
