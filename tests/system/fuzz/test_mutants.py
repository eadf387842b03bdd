"""A short run of tests/tools/fuzz_loaders.py."""

import sys
from collections import defaultdict

import pytest

from support.requirements import missing


@pytest.mark.parametrize(("source", "count"), [("onnx", 400), ("tfjs", 600)])
def test_each_mutant_gives_a_result_or_a_model_error(source, count):
    if sys.platform != "linux":
        missing("needs Linux, to cap a process's memory")
    from tools.fuzz_loaders import is_fault, outcomes

    seeds = defaultdict(list)
    for seed, outcome in outcomes(source, range(count)):
        seeds[outcome].append(seed)
    faults = [f"Seeds {seeds[outcome]}: {outcome}" for outcome in seeds if is_fault(outcome)]
    assert not faults, "\n".join(faults)
    # Mutants that all broke at the first check would test little.
    for outcome in ("ran", "refused at load", "refused at run"):
        assert len(seeds[outcome]) > count / 20, outcome
