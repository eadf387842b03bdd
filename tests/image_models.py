"""The models of ../shared/make_models.py, made once and kept outside the repository."""

import hashlib
import importlib.util
import os
from pathlib import Path

from requirements import missing, shared_file

NAMES = ("mobilenet_v2", "resnet18", "resnet50")


def model_path(name):
    if name not in NAMES:
        raise ValueError(f"Unknown model {name!r}. Valid choices: {', '.join(NAMES)}.")
    script = shared_file("make_models.py")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    version = hashlib.sha256(script.read_bytes()).hexdigest()[:12]
    path = cache / "kernelry-tests" / version / f"{name}.onnx"
    if not path.exists():
        data = _make(script, name).SerializeToString()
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


def _make(script, name):
    spec = importlib.util.spec_from_file_location("make_models", script)
    maker = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(maker)
    if name == "mobilenet_v2":
        return maker.mobilenet_v2()
    repo = f"timm/{name}.a1_in1k"
    _download(repo, "model.safetensors")
    return maker.resnet(repo)
