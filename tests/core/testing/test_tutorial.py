"""The tutorial, followed step by step: each block joins sim.py, and each command is run."""

import json
import re
from pathlib import Path

PAGE = Path(__file__).resolve().parents[3] / "docs/tutorial.md"


def test_the_tutorial_does_what_it_says(kernelry, resnet18, forget_imports, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    Path("resnet18.onnx").symlink_to(resnet18[0])
    source, profiles, checked = "", [], []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text(), re.M | re.S):
        if language == "python":
            Path("sim.py").write_text(source := source + block)
            forget_imports()
            continue
        if "make_models.py" in block:  # test_docs.py runs that command
            continue
        if language == "py":
            exec(block, {})
            continue
        for _, command, *arguments in map(str.split, block.splitlines()):
            quick = ["--runs", 1] if command == "profile" else []
            done = kernelry(command, "--backend", "sim", *arguments, *quick, "--json")
            assert done.status == 0, done.out + done.err
            result = json.loads(done.out)
            if command == "profile":
                profiles.append(result)
            elif command == "check":
                checked.append({k["name"] for k in result["kernels"] if k["passed"]})

    native = [
        {k["name"]: k["calls"] for k in p["kernels"] if k["route"] == "native"} for p in profiles
    ]
    missing = [[kernel["name"] for kernel in p["missing"]] for p in profiles]
    moved = [sum(kernel["bytes_moved"] for kernel in p["kernels"]) for p in profiles]
    assert native[0] == {} and native[1]["BatchMatMul"] == 21
    assert missing[0][0] == missing[1][0] == "FusedConv2D"
    assert [calls["FusedConv2D"] for calls in native[2:4]] == [20, 2]
    assert {"Add", "Relu"} <= set(missing[2]) and {"Add", "Relu"}.isdisjoint(missing[3])
    assert moved[1] > moved[2] > moved[3]
    assert "FusedConv2D" in checked[1] and checked[2] == {"FusedConv2D", "Add", "Relu"}
    assert native[4] == {"IntegerMatMul": 21} and "QuantizedConv2D" in missing[4]
    assert not any("Conv" in k["name"] for k in profiles[4]["kernels"])
