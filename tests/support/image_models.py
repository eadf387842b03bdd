"""A photo, and the benchmark models, which are made once and kept outside the repository."""

import hashlib
import os
import runpy
from pathlib import Path

from support.requirements import missing

NAMES = ("mobilenet_v2", "resnet18", "resnet50")
CAT = Path(__file__).resolve().parents[1] / "data" / "cat.png"
_BUILDER = Path(__file__).resolve().parents[2] / "benchmarks" / "make_models.py"


def model_path(name):
    if name not in NAMES:
        raise ValueError(f"Unknown model {name!r}. Valid choices: {', '.join(NAMES)}.")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    version = hashlib.sha256(_BUILDER.read_bytes()).hexdigest()[:12]
    path = cache / "kernelry-tests" / version / f"{name}.onnx"
    if not path.exists():
        data = _make(name).SerializeToString()
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        partial.write_bytes(data)
        partial.replace(path)
    return path


def minilm_path():
    """In the hub client's own cache."""
    return _download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def _download(repo, file):
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repo, file))
    except Exception as error:  # the hub's client raises those of its HTTP library too
        missing(f"needs {file} of {repo} from Hugging Face: {error}")


def _make(name):
    if name.startswith("resnet"):
        _download(f"timm/{name}.a1_in1k", "model.safetensors")
    return runpy.run_path(str(_BUILDER))["MODELS"][name]()
