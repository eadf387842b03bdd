"""The stored form of a model. Pickles name `restore`, so it stays here and reads every version.

It is the model's own file format with the weights set apart, and is read again like a file.
"""

from importlib import import_module
from typing import Any

from kernelry.engine.data.conversion import borrow
from kernelry.engine.errors import ModelError
from kernelry.graph.pickling import require_version
from kernelry.model.model import Model

# Form 2 adds "passes", which a reader of form 1 would drop.
_VERSION = 2
_READERS = {"onnx": "kernelry.formats.onnx.reader", "tfjs": "kernelry.formats.tfjs.reader"}


def reduce(model: Model) -> tuple[Any, ...]:
    source = model._live_program().source
    if source is None:
        raise ModelError("This model was not made by kr.load, so it cannot be pickled.")
    state = {
        "format": source.format,
        "document": source.document,
        "weights": {key: tensor._storage.peek() for key, tensor in source.weights.items()},
        "metadata": model.metadata,
        "optimize": model._optimize,
        "backend": model._backend,
        "passes": model._passes,
    }
    return restore, (_VERSION, state)


def restore(version: int, state: dict[str, Any]) -> Model:
    require_version("model", version, _VERSION)
    weights = {key: borrow("unpickle", array) for key, array in state["weights"].items()}
    try:
        program = import_module(_READERS[state["format"]]).read_again(state["document"], weights)
    except ModelError as error:
        raise ModelError(f"Cannot unpickle the model: {error}") from None
    options = {key: state[key] for key in ("optimize", "backend", "passes") if key in state}
    model = Model(program, **options)
    model.metadata = state["metadata"]
    return model
