"""Which kernels are a backend's own, and which a user's, that no shortcut or plan may go around."""

import textwrap

import numpy as np
import pytest

import kernelry as kr
from support.fresh_process import output_of

# Each kernel gives 7. The small route gives the true value, and the compiled graph gives 9.
FILES = {
    "toy-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: toy\nVersion: 1\n",
    "toy-1.dist-info/entry_points.txt": "[kernelry.backends]\ntoy = toy.backend:Toy\n",
    "shared.py": """
        import numpy as np, kernelry as kr
        def add(name, backend="toy", **options):
            kr.register_kernel(name, backend, **options)(lambda call: np.float32([7]))
    """,
    "toy/__init__.py": "import shared; from toy import backend; shared.add('Abs')",
    "toy/backend.py": """
        import numpy as np, kernelry as kr, shared
        class Toy(kr.Backend):
            forward_to, host_memory, small_call_limit = "reference", True, 10
            def __init__(self):
                shared.add("Tanh")
                import toy.at_start
            def can_compile(self, node):
                return True
            def compile(self, graph):
                return lambda x: (np.float32([9]),)
        def seven(call):
            return np.float32([7])
        def add(name, function):
            kr.register_kernel(name, "toy")(function)
        def announce():
            kr.register_backend("toy", Toy)
        shared.add("Floor", replaceable=True)
        shared.add("Floor", dtypes=["float32"])
        shared.add("Ceil", replaceable=True)
    """,
    "toy/at_start.py": "import shared; shared.add('Sqrt')",
    "toy/later.py": "import shared; shared.add('Square')",
    "toy/slow.py": """
        import __main__, shared, time
        __main__.begun.set()
        time.sleep(0.3)
        shared.add('Square')
    """,
}
PRELUDE = """
import threading
def served(*functions, backend="toy"):
    import kernelry as kr
    with kr.use_backend(backend):
        for f in functions:
            print(*(int(g(kr.asarray([1.0])).item()) for g in (f, kr.jit(f))))
"""
OWN, USERS = "1 9", "7 7"


@pytest.fixture
def run(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
    return lambda code: output_of(PRELUDE + textwrap.dedent(code), PYTHONPATH=str(tmp_path))


@pytest.mark.parametrize("first", ["", "import toy", "import toy.backend; toy.backend.announce()"])
def test_a_package_keeps_its_shortcuts_however_it_registers_and_is_imported(run, first):
    code = f"""
        {first}
        import kernelry as kr
        served(kr.abs, kr.floor, kr.ceil, kr.sqrt, kr.tanh)
        import toy.later
        served(kr.square)
    """
    assert run(code).splitlines() == [OWN, OWN, OWN, OWN, "0 9", OWN]


@pytest.mark.parametrize(
    "registration",
    [
        "kr.register_kernel('Sign', 'toy')(lambda call: np.float32([7]))",
        "import shared; shared.add('Sign')",
        "import toy; toy.backend.add('Sign', lambda call: np.float32([7]))",
        "import toy; kr.register_kernel('Sign', 'toy')(toy.backend.seven)",
    ],
)
def test_a_script_overrides_without_saying_so(run, registration):
    assert run(f"import numpy as np, kernelry as kr\n{registration}\nserved(kr.sign)") == USERS


def test_a_script_replaces_a_kernel_that_the_backend_has_gained(run):
    code = """
        import kernelry as kr, shared
        shared.add("Ceil")
        served(kr.ceil)
        kr.unregister_kernel("Ceil", "toy")
        served(kr.ceil)
    """
    assert run(code).splitlines() == [USERS, OWN]


@pytest.mark.parametrize("name", ["cpu", "toy"])
def test_another_thread_s_import_does_not_make_a_kernel_the_backend_s_own(run, name):
    code = f"""
        import kernelry as kr, shared, toy
        begun = threading.Event()
        other = threading.Thread(target=__import__, args=["toy.slow"])
        other.start()
        begun.wait()
        shared.add("Exp", {name!r})
        other.join()
        served(kr.exp, backend={name!r})
        served(kr.square)
    """
    assert run(code).splitlines() == [USERS, OWN]


@pytest.mark.parametrize("users_first", [False, True])
def test_a_replaceable_kernel_yields_and_keeps_the_other_dtypes(npu, users_first):
    npu.can_compile = lambda node: node.output.dtype == kr.float32
    gained = {"function": lambda x: x + 1, "replaceable": True}
    users = {"function": lambda x: x + 2, "dtypes": ["float32"], "override": users_first}
    for options in (users, gained) if users_first else (gained, users):
        npu.implement("Exp", **options)
    for f in (kr.exp, kr.jit(kr.exp)):
        assert (f(np.float32([0])).tolist(), f(np.float64([0])).tolist()) == ([2], [1])
    with pytest.raises(kr.KernelryError, match="already registered"):
        npu.implement("Exp", np.exp)
