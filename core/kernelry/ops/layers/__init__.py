"""Layers: names for what hardware has a unit for. Each equals its decomposition.

The decompositions call only the commonest kernels, so a backend that has no layer's kernel still
runs natively what it would have run of the layer spelt out.
"""
