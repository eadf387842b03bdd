"""Typed dataflow graphs: tracing them, and optimizing them."""

from kernelry.engine.registry.backend import CompiledGraph
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.optimizer import optimize
from kernelry.graph.recording import trace
from kernelry.graph.rewriting import rewrite

__all__ = ["CompiledGraph", "Graph", "Node", "Value", "optimize", "rewrite", "trace"]
