"""A whole backend, which also counts its multiply-adds."""

import kernelry as kr


class Tiny(kr.Backend):
    multiply_adds = 0

    def upload(self, array):
        return array.copy()

    def download(self, data, shape, dtype):
        return data


kr.register_backend("tiny", Tiny)


@kr.register_kernel("BatchMatMul", backend="tiny", dtypes=["float32"])
def batch_matmul(call):
    a, b = call.inputs["a"].data, call.inputs["b"].data
    a, b = a.mT if call.attrs["transpose_a"] else a, b.mT if call.attrs["transpose_b"] else b
    Tiny.multiply_adds += call.outputs[0].size * a.shape[2]
    return a @ b
