"""Small networks, made narrow by ONNX Runtime's own tools."""

import logging

import numpy as np
import onnx

from support.onnx_models import parsed


def _weights(**shapes):
    rng = np.random.default_rng(17)
    return {
        name: np.float32(rng.standard_normal(shape) / np.prod(shape[1:] or 9) ** 0.5 + 0.01)
        for name, shape in shapes.items()
    }


def images():
    """A model's bytes, and its feeds."""
    text = """(float[N, 3, 17, 19] x) => (float[N, 40] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w1, b1) b = Relu(a)
        c = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(b)
        d = Conv<pads=[1, 1, 1, 1], group=24>(c, w2, b1) e = Clip(d, zero, six)
        f = Conv(e, w3) g = Add(f, c)
        h = Conv<pads=[1, 1, 1, 1], group=2>(g, w4, b1) i = LeakyRelu(h)
        j = Sigmoid(g) k = Mul(j, i) l = Concat<axis=1>(k, g)
        m = AveragePool<kernel_shape=[2, 2]>(l) n = GlobalAveragePool(m) o = Flatten(n)
        p = Gemm<transB=1>(o, w5, b5) q = MatMul(p, w6) y = Add(q, b6)
    }"""
    filters = {"w1": (24, 3, 3, 3), "w2": (24, 1, 3, 3), "w3": (24, 24, 1, 1), "w4": (24, 12, 3, 3)}
    weights = _weights(**filters, b1=(24,), w5=(40, 48), b5=(40,), w6=(40, 40), b6=(40,))
    x = np.random.default_rng(0).standard_normal((2, 3, 17, 19), np.float32)
    return parsed(text, opset=21, ir_version=10, zero=0.0, six=6.0, **weights), {"x": x}


def tokens():
    text = """(int64[N, L] ids) => (float[N, L, 64] y) {
        x = Gather(table, ids) q = MatMul(x, wq) k = MatMul(x, wk)
        t = Transpose<perm=[0, 2, 1]>(k) s = MatMul(q, t) p = Softmax(s) a = MatMul(p, x)
        r = Add(a, x) n = LayerNormalization(r, scale)
        u = MatMul(n, w1) v = Add(u, b1) g = Gelu(v) y = MatMul(g, w2)
    }"""
    shapes = {"wq": (64, 64), "wk": (64, 64), "w1": (64, 100), "w2": (100, 64)}
    weights = _weights(table=(50, 64), scale=(64,), b1=(100,), **shapes)
    ids = np.random.default_rng(0).integers(0, 50, (2, 9))
    return parsed(text, opset=21, ir_version=10, **weights), {"ids": ids}


def statically(source, target, feeds, form="QDQ", data="QUInt8", weights="QInt8", **options):
    from onnxruntime import quantization as q

    class Samples(q.CalibrationDataReader):
        remaining = iter([feeds])

        def get_next(self):
            return next(self.remaining, None)

    # Without VNNI, ONNX Runtime itself saturates on signed weights of 8 bits.
    options |= {"reduce_range": weights == "QInt8"}
    types = {"activation_type": q.QuantType[data], "weight_type": q.QuantType[weights]}
    q.quantize_static(source, target, Samples(), q.QuantFormat[form], **types, **options)


def dynamically(source, target, feeds, weights="QInt8", **options):
    from onnxruntime import quantization as q

    options |= {"reduce_range": weights == "QInt8", "weight_type": q.QuantType[weights]}
    q.quantize_dynamic(source, target, **options)


def in_blocks(source, target, feeds, form="QOperator", ops=("MatMul",), level=None, **options):
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization import matmul_nbits_quantizer as q

    options |= {"quant_format": QuantFormat[form], "op_types_to_quantize": ops}
    config = q.DefaultWeightOnlyQuantConfig(accuracy_level=level, **options)
    quantizer = q.MatMulNBitsQuantizer(onnx.load(source), algo_config=config)
    logging.disable(logging.INFO)
    quantizer.process()
    logging.disable(logging.NOTSET)
    quantizer.model.save_model_to_file(str(target))


def halved(source, target, feeds):
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(convert_float_to_float16(onnx.load(source), keep_io_types=True))
    model.save_model_to_file(str(target))


def made(folder, network, tool, **settings):
    """The narrow model's path, and its feeds."""
    data, feeds = network()
    (folder / "float.onnx").write_bytes(data)
    tool(folder / "float.onnx", folder / "narrow.onnx", feeds, **settings)
    return folder / "narrow.onnx", feeds


def optimized(path, feeds):
    """The file that ONNX Runtime's optimizer makes of it, and what that computes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    # Blocked float layouts are for one processor alone.
    session = onnxruntime.InferenceSession(path, options, disabled_optimizers=["NchwcTransformer"])
    return path.with_name("optimized.onnx"), session.run(None, feeds)[0]
