"""A simulated device with memory of its own, for tests of the engine."""

import itertools

import numpy as np

import kernelry as kr


class Npu(kr.Backend):
    """Handles are addresses and are never reused, so a use after `free` is a KeyError."""

    forward_to = "reference"
    stores = None

    def __init__(self, name):
        self.name, self.buffers = name, {}
        self.uploads, self.downloads, self.freed = 0, 0, []
        self._addresses = itertools.count(1)

    def allocate(self, array):
        address = next(self._addresses)
        with np.errstate(all="ignore"):
            self.buffers[address] = np.array(
                array, self.stores if array.dtype.kind == "f" else None
            )
        return address

    def upload(self, array):
        self.uploads += 1
        return self.allocate(array)

    def download(self, data, shape, dtype):
        self.downloads += 1
        return self.buffers[data]

    def free(self, data):
        self.freed.append(data)
        del self.buffers[data]

    def implement(self, kernel, function, **options):
        """Register `function`, of the input arrays in order and the attributes by name."""

        @kr.register_kernel(kernel, self.name, **options)
        def run(call):
            arrays = [self.buffers[x.data] for x in call.inputs.values()]
            with np.errstate(all="ignore"):
                return self.allocate(np.asarray(function(*arrays, **call.attrs)))


def batch_matmul(a, b, transpose_a, transpose_b):
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def routes_of(function, *args, **kwargs):
    """The result, and (kernel, backend, route) for each record."""
    with kr.profile() as profile:
        result = function(*args, **kwargs)
    return result, [(record.name, record.backend, record.route) for record in profile.records]
