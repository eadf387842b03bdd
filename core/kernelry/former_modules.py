"""Pickles name the modules that they were made from, so modules that moved keep their old names."""

import sys
from importlib import import_module

_MOVED = {
    "kernelry.engine.dtypes": "kernelry.engine.data.dtypes",
    "kernelry.engine.spec": "kernelry.engine.data.spec",
    "kernelry.engine.lengths": "kernelry.engine.data.dims",
    "kernelry.engine.length_tensors": "kernelry.engine.data.tables",
    "kernelry.engine.storage": "kernelry.engine.data.storage",
    "kernelry.engine.views": "kernelry.engine.data.reshapes",
    "kernelry.engine.tensor": "kernelry.engine.data.tensor",
    "kernelry.engine.conversion": "kernelry.engine.data.conversion",
    "kernelry.engine.memory": "kernelry.engine.data.memory",
    "kernelry.engine.weak": "kernelry.engine.data.weak",
    "kernelry.engine.op_registry": "kernelry.engine.registry.ops",
    "kernelry.engine.kernel_registry": "kernelry.engine.registry.kernels",
    "kernelry.engine.backend": "kernelry.engine.registry.backend",
    "kernelry.engine.backends": "kernelry.engine.registry.backends",
    "kernelry.engine.plugins": "kernelry.engine.registry.plugins",
    "kernelry.engine.array_kernel": "kernelry.engine.registry.array_kernel",
    "kernelry.engine.dispatch": "kernelry.engine.execution.dispatch",
    "kernelry.engine.routing": "kernelry.engine.execution.routing",
    "kernelry.engine.results": "kernelry.engine.execution.results",
    "kernelry.engine.device": "kernelry.engine.execution.device",
    "kernelry.engine.scope": "kernelry.engine.execution.scope",
    "kernelry.engine.profile": "kernelry.engine.execution.profile",
    "kernelry.graph.plan": "kernelry.graph.plans.plan",
    "kernelry.graph.plan_cache": "kernelry.graph.plans.cache",
    "kernelry.graph.jit": "kernelry.graph.plans.jit",
}
# Public functions that left a module which stays.
_MOVED_ALONE = (
    ("kernelry.graph.tracing", "trace", "kernelry.graph"),
    ("kernelry.ops.activations", "gelu", "kernelry.nn"),
    ("kernelry.ops.normalization", "layer_norm", "kernelry.nn"),
)

sys.modules.update({old: import_module(new) for old, new in _MOVED.items()})
for _old, _name, _new in _MOVED_ALONE:
    setattr(import_module(_old), _name, getattr(import_module(_new), _name))
