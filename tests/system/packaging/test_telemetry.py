"""No test or benchmark lets a peer report its use. The peers here are mocks, which send nothing."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
PEERS = {"onnxruntime", "openvino", "openvino_telemetry"}
QUIETING = rb"\nfrom support import .*\bno_telemetry\b"
MOCKS = {
    "onnxruntime": """
import os
print("onnxruntime is", "quiet" if os.environ.get("ORT_DISABLE_TELEMETRY") == "1" else "reporting")
InferenceSession = None
""",
    # The real one looks for its reporter in the same way.
    "openvino": """
try:
    import openvino_telemetry
except ImportError:
    print("openvino is quiet")
raise SystemExit
""",
    "openvino_telemetry": 'print("openvino is reporting")',
}


@pytest.fixture
def said(tmp_path):
    """Runs Python among the mocks, in an environment that asks for reports, and gives its lines."""
    for name, source in MOCKS.items():
        (tmp_path / f"{name}.py").write_text(source)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "ORT_DISABLE_TELEMETRY": "0", "PYTEST_ADDOPTS": ""}

    def run(folder, *arguments):
        command, environment = [sys.executable, *arguments], os.environ | variables
        done = subprocess.run(
            command, cwd=ROOT / folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.splitlines()

    return run


def imported_by(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module or "")
    return {name.partition(".")[0] for name in names}


def test_left_alone_the_mocks_report(said):
    lines = said(".", "-c", "import onnxruntime, openvino")
    assert lines == ["onnxruntime is reporting", "openvino is reporting"]


def test_the_tests_are_quiet(said):
    file = "backends/shared/test_onnx_runtime.py"
    lines = said("tests", "-m", "pytest", "--collect-only", "-sq", file)
    assert "onnxruntime is quiet" in lines


def test_the_benchmarks_and_their_subprocesses_are_quiet(said):
    code = """if True:
        import subprocess, sys, peers
        subprocess.run([sys.executable, "-c", "import onnxruntime"], check=True)
        peers.run_openvino("model.onnx", 1, {})
    """
    lines = said("benchmarks", "-c", code)
    assert lines == ["onnxruntime is quiet", "onnxruntime is quiet", "openvino is quiet"]


def test_no_other_code_imports_a_peer():
    folders = ["core", "benchmarks", "examples", *(path.name for path in ROOT.glob("backend_*"))]
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert [path for path in files if imported_by(path) & PEERS] == [ROOT / "benchmarks/peers.py"]


def test_a_benchmark_that_starts_a_peer_in_a_subprocess_passes_the_settings_on():
    scripts = [p for p in ROOT.glob("benchmarks/*.py") if b"import onnxruntime" in p.read_bytes()]
    assert [path.name for path in scripts if "peers" not in imported_by(path)] == ["peers.py"]


def test_scripts_among_the_tests_are_quiet_without_conftest():
    ways_in = (b"onnxruntime", b"onnx_runtime", b"assert_matches", b"openvino")
    sources = {path: path.read_bytes() for path in (ROOT / "tests").rglob("*.py")}
    scripts = [path for path, source in sources.items() if b"\nif __name__ ==" in source]
    assert ROOT / "tests/tools/soak.py" in scripts
    users = [path for path in scripts if any(name in sources[path] for name in ways_in)]
    assert [path for path in users if not re.search(QUIETING, sources[path])] == []
