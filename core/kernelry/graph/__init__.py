"""Typed dataflow graphs: tracing them, optimizing them, and finding the regions that fuse."""

from kernelry.engine.data.dims import Dim
from kernelry.engine.registry.backend import CompiledGraph
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.optimizer import PIPELINE, optimize
from kernelry.graph.recording import trace
from kernelry.graph.regions.finding import find_regions
from kernelry.graph.regions.policy import RegionPolicy
from kernelry.graph.regions.region import Region
from kernelry.graph.rewriting import rewrite
from kernelry.ops.epilogue import ACTIVATIONS

__all__ = [
    "ACTIVATIONS",
    "PIPELINE",
    "CompiledGraph",
    "Dim",
    "Graph",
    "Node",
    "Region",
    "RegionPolicy",
    "Value",
    "find_regions",
    "optimize",
    "rewrite",
    "trace",
]
