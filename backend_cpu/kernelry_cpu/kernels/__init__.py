"""The tuned float32 kernels, and the lowering of graphs to them. They know no runtime.

A family's file holds a code template and the rules that choose its parameters. Sizes are
run-time arguments, so a few compiled kernels serve every layer and every input shape.
"""
