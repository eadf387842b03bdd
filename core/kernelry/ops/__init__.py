"""One file a family: the functions, and their kernels' shape rules, decompositions and samples.

A function turns its arguments into the kernel's one canonical form. The shape rule checks that
form again, because `kr.run_kernel` reaches the kernel directly.
"""
