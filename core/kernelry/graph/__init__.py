"""Typed dataflow graphs: tracing them, and optimizing them."""

from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.optimizer import optimize
from kernelry.graph.rewriting import rewrite
from kernelry.graph.tracing import trace

__all__ = ["Graph", "Node", "Value", "optimize", "rewrite", "trace"]
