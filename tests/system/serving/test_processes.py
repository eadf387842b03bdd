"""multiprocessing, after kernelry has run in the parent."""

import os

import numpy as np
import pytest

from support import served
from support.fresh_process import output_of
from support.oracles import assert_close
from support.requirements import for_backends, require_backend

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
POOL = """
    import functools, multiprocessing, warnings, numpy as np, kernelry as kr

    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    model, feeds = kr.load({folder!r} + "/model.onnx"), dict(np.load({folder!r} + "/feeds.npz"))
    model.run(feeds)

    def inherited():
        return model.run(feeds)

    pickled = functools.partial(model.run, feeds)
    for method, task in (("fork", inherited), ("spawn", pickled)):
        with multiprocessing.get_context(method).Pool(1) as pool:
            try:
                y = pool.apply_async(task).get(60)["y"]
                print(*y.ravel())
            except kr.BackendError as error:
                print(error)
    print(*model.run(feeds)["y"].ravel())
"""


@for_backends(served.BACKENDS)
def test_forked_and_spawned_pools_run_the_parent_s_model(name, tmp_path):
    require_backend(name)
    x = served.image(0, 64, 64)
    (tmp_path / "model.onnx").write_bytes(served.model_bytes())
    np.savez(tmp_path / "feeds.npz", x=x)
    code = POOL.format(folder=str(tmp_path))
    lines = output_of(code, KERNELRY_BACKEND=name, KERNELRY_NUM_THREADS="2").splitlines()
    assert len(lines) == 3
    if name == "gpu":
        assert "do not survive a fork. Use multiprocessing's 'spawn'" in lines.pop(0)
    expected = served.expected(x)
    for line in lines:
        assert_close(np.array([line.split()], np.float32), expected)


@for_backends(["cpu", "wasm"])
def test_a_child_forked_while_another_thread_runs_a_plan_can_run_it(name):
    """A pool replaces its workers in this way."""
    code = """
        import os, signal, time, warnings, numpy as np, kernelry as kr
        from concurrent.futures import ThreadPoolExecutor

        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        x, f = kr.asarray(np.ones((400, 400), np.float32)), kr.jit(lambda x: x @ x)

        def is_right():
            return (f(x).numpy() == 400).all()

        def fork():
            time.sleep(0.02)
            if os.fork() == 0:
                signal.alarm(30)
                os._exit(0 if is_right() and kr.max(x @ x[:, :7]) == 400 else 1)
            return os.wait()[1]

        assert is_right()
        statuses = ThreadPoolExecutor(1).submit(lambda: {fork() for _ in range(4)})
        while not statuses.done():
            assert is_right()
        print(statuses.result())
    """
    assert output_of(code, KERNELRY_BACKEND=name, KERNELRY_NUM_THREADS="2") == "{0}"


def test_a_child_forked_while_another_thread_indexes_a_graph_can_build_a_plan():
    code = """
        import os, signal, threading, warnings, kernelry as kr

        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        inside, forked = threading.Event(), threading.Event()

        class Waiting:
            def __iter__(self):
                inside.set()
                forked.wait()
                return iter(())

        graph = kr.graph.trace(kr.exp, kr.ones(2))
        graph.nodes = Waiting()
        threading.Thread(target=graph.consumers, args=graph.inputs).start()
        inside.wait()
        if os.fork() == 0:
            signal.alarm(30)
            os._exit(int(kr.jit(lambda x: kr.sum(x + 1))(kr.ones(2))))
        forked.set()
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert output_of(code) == "4"
