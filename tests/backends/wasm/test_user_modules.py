from pathlib import Path

import pytest
import wasmtime

import kernelry as kr
from kernelry_wasm import Module

MEMORY = '(import "env" "memory" (memory 1))'
# Adds the float at address 8, which is the module's static data, to one element.
ADD_STATIC = """(module {memory} (data (i32.const 8) "{data}")
  (func (export "f") (param $x i32) (param $y i32)
    (f32.store (local.get $y) (f32.add (f32.load (local.get $x)) (f32.load (i32.const 8))))))"""
ONE, TWO = r"\00\00\80\3f", r"\00\00\00\40"


@pytest.fixture
def run(tmp_path):
    """Runs function `name` of a module's text as the Neg kernel, on [10]."""
    modules = {}

    def run(text, name="f", extra=(), file="m.wat"):
        if text not in modules:
            source = wasmtime.wat2wasm(text) if file.endswith(".wasm") else text.encode()
            (tmp_path / file).write_bytes(source)
            modules[text] = Module(tmp_path / file)

        @kr.register_kernel("Neg", "wasm", override=True)
        def kernel(call):
            y = call.backend.allocate(*call.outputs[0])
            modules[text].call(call.backend, name, call.inputs["x"].data, y, *extra)
            return y

        try:
            return float(kr.negative([10.0]))
        finally:
            kr.unregister_kernel("Neg", "wasm")

    return run


@pytest.mark.parametrize("file", ["m.wat", "m.wasm"])
@pytest.mark.parametrize("memory", [MEMORY, MEMORY.replace("1", "0")])
def test_modules_keep_their_own_static_data(run, memory, file):
    texts = [ADD_STATIC.format(memory=memory, data=data) for data in (ONE, TWO)]
    assert [run(text, file=file) for text in texts * 2] == [11, 12, 11, 12]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("unreachable", "unreachable"),
        ("(f32.store (i32.const -2) (f32.const 0))", "out of bounds"),
        ("(call $f (local.get 0) (local.get 1))", "stack exhausted"),
    ],
)
def test_a_trap_is_an_error_that_harms_nothing(run, sandbox, body, cause):
    live = kr.asarray([1.0, 2.0]) * 2
    live + 1
    used = sandbox.heap.bytes_in_use()
    try:
        run(f'(module {MEMORY} (func $f (export "f") (param i32 i32) {body}))')
    except kr.BackendError as error:
        message = str(error)
    assert "f of m.wat" in message
    assert cause in message
    assert sandbox.heap.bytes_in_use() == used
    assert (live + 1).numpy().tolist() == [3, 5]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("not a module", {}, "cannot load"),
        ("(module (memory 1))", {}, "must import one memory"),
        (f'(module {MEMORY} (import "wasi" "fd_write" (func)))', {}, "wasi.fd_write"),
        ('(module (import "env" "memory" (memory 100)))', {}, "are reserved"),
        (ADD_STATIC.format(memory=MEMORY, data=ONE), {"name": "g"}, "Valid choices: f"),
        (ADD_STATIC.format(memory=MEMORY, data=ONE), {"extra": [1]}, r"takes \(i32, i32\)"),
    ],
)
def test_a_bad_module_or_call_is_explained(run, text, options, message):
    with pytest.raises(kr.BackendError, match=message):
        run(text, **options)


def test_a_missing_file_is_named():
    with pytest.raises(kr.BackendError, match=r"cannot read absent\.wasm"):
        Module(Path("absent.wasm"))
