"""Names that users choose never reach generated source."""

import numpy as np
import onnx
import pytest

import kernelry as kr
from kernelry.engine.registry.ops import op_named
from kernelry.testing import samples
from support import served
from support.oracles import assert_close

MARK = "u5er"
NAME = MARK + ' "x" */ \\\n#error %s {0} @entry_point() é'


@pytest.fixture
def sources(backend, monkeypatch):
    """The source of every kernel that is asked for, whether or not it has been compiled."""
    from kernelry_cpu.program.words import Linker

    texts, lay_out = [], Linker.__init__

    def spy(layout, program):
        texts.extend(kernel.source() for kernel in program.kernels())
        lay_out(layout, program)

    monkeypatch.setattr(Linker, "__init__", spy)
    if backend == "gpu":
        from kernelry_gpu.programs import Programs

        get = Programs.get
        monkeypatch.setattr(Programs, "get", lambda p, s: texts.append(s.text()) or get(p, s))
    yield texts
    assert texts or backend == "reference"
    assert not [text for text in texts if MARK in text]


def test_a_model_s_names(sources):
    proto, x = onnx.load_from_string(served.model_bytes()), served.image(0)
    graph = proto.graph
    for named in (graph, *graph.input, *graph.output, *graph.initializer, *graph.node):
        named.name += NAME
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [name + NAME for name in names]
    for axis in graph.input[0].type.tensor_type.shape.dim[:3]:
        axis.dim_param += NAME
    y = kr.load(proto.SerializeToString()).run({"x" + NAME: x})["y" + NAME]
    assert_close(y, served.expected(x))


def test_the_names_of_ops_attributes_functions_and_arguments(sources, declare_op):
    parts = kr.Decomposition(lambda inputs, attrs: served.network(inputs[NAME]))
    declare_op(
        NAME,
        (NAME,),
        attrs={NAME: NAME},
        infer=lambda inputs, attrs: ((1, 16), kr.float32),
        decompositions=[parts],
    )

    def function(**arrays):
        return kr.run_kernel(NAME, arrays)

    function.__name__ = function.__qualname__ = NAME
    x = served.image(0)
    assert_close(kr.jit(function)(**{NAME: x}).numpy(), served.expected(x))


def test_dtypes_and_flags_are_checked_against_a_list(sources):
    x = np.ones((9, 9), np.float32)
    for attempt in (
        lambda: kr.astype(x, NAME),
        lambda: kr.negative(np.zeros(3, [(NAME, np.float32)])),
        lambda: kr.flags.override(cpu_target=NAME),
        lambda: kr.flags.override(gpu_tuning=NAME),
    ):
        with pytest.raises(kr.KernelryError):
            attempt()
    annotated = x.astype(np.dtype(np.float32, metadata={NAME: NAME}))
    assert (kr.matmul(annotated, annotated).numpy() == 9).all()


@pytest.mark.parametrize("backend", served.BACKENDS, indirect=True)
def test_a_string_in_place_of_any_attribute_is_refused(backend):
    for kernel in kr.list_kernels(backend):
        inputs, attrs = samples(kernel)[0]
        for attribute in op_named(kernel).attrs:
            with pytest.raises(kr.KernelryError):
                kr.run_kernel(kernel, inputs, {**attrs, attribute: NAME})
