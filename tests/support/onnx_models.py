"""Small ONNX models for tests, written in ONNX's text syntax or around one node."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import kernelry as kr

_rng = np.random.default_rng(1)


def parsed(text, opset=17, ir_version=8, **weights):
    """The bytes of the graph `text`, with `weights` as initializers. Python floats are float32."""
    local = "".join(f', "{x}": 1' for x in ("local", "com.microsoft") if f"{x}." in text)
    model = onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["": {opset}{local}]> graph {text}'
    )
    model.graph.initializer.extend(
        numpy_helper.from_array(as_operand(value), name) for name, value in weights.items()
    )
    return model.SerializeToString()


def one_node(op, *operands, opset=17, fed=1, outputs=1, domain="", **attrs):
    """The bytes of a model, and its feeds: the first `fed` operands. The rest are initializers.

    An attribute that has the name of a parameter here takes an underscore: `opset_`.
    """
    attrs = {name.removesuffix("_"): value for name, value in attrs.items()}
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    arrays = {name: as_operand(x) for name, x in zip(names, operands, strict=True) if name}
    feeds = {name: arrays.pop(name) for name in names[:fed] if name}
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attrs)],
        "graph",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
        [numpy_helper.from_array(x, name) for name, x in arrays.items()],
    )
    opsets = [helper.make_opsetid(*pair) for pair in {domain: 1, "": opset}.items()]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    return model.SerializeToString(), feeds


def runtime_session(data):
    import onnxruntime  # not above, since the newest Python may not have it yet

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(data, options)


def onnx_runtime(data, feeds):
    return runtime_session(data).run(None, feeds)


def floats(*shape):
    return _rng.standard_normal(shape).astype(np.float32)


def assert_matches(op, *operands, **settings):
    data, feeds = one_node(op, *operands, **settings)
    expected = onnx_runtime(data, feeds)
    for optimize in (False, True):
        results = kr.load(data, optimize=optimize).run(feeds).values()
        for got, want in zip(results, expected, strict=True):
            context = f"{op} {[np.shape(x) for x in operands]} {settings}"
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, 1e-5, 1e-5, err_msg=context, strict=True)
            else:
                np.testing.assert_array_equal(got, want, err_msg=context, strict=True)


def as_operand(value):
    array = np.asarray(value)
    python_floats = array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic)
    return array.astype(np.float32) if python_floats else array
