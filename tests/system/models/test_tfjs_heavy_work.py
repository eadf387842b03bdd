"""Published models leave only small jobs to NumPy."""

import math

import pytest

import kernelry as kr
from kernelry.graph import ir
from support.tfjs.graph_models import SAMPLES, sample


def floats_handled(node):
    """A gather reads only what it picks."""
    values = node.outputs if node.op in ("GatherV2", "Slice") else (*node.operands(), *node.outputs)
    return 0 if node.op == "Reshape" else sum(math.prod(value.shape) for value in values)


@pytest.mark.cpu
@pytest.mark.parametrize("name", SAMPLES)
def test_cpu_generates_the_code_for_nearly_all_elements(name, monkeypatch):
    folder, feeds, _, _ = sample(name)
    model, left, run_step = kr.load(folder), [], ir.Schedule._run_step

    def counting(schedule, step, *rest):
        if isinstance(step, ir.Node):
            left.append(step)
        return run_step(schedule, step, *rest)

    model.run(feeds)
    monkeypatch.setattr(ir.Schedule, "_run_step", counting)
    with kr.profile() as profile:
        model.run(feeds)
    assert {r.name for r in profile.records if r.backend != "cpu"} <= {node.op for node in left}
    in_all = sum(map(floats_handled, model.trace(feeds).nodes))
    assert sum(map(floats_handled, left)) < in_all / 200
