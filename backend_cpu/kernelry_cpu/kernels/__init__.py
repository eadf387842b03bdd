"""The tuned kernels. They take views, and know neither graphs nor runtimes.

A file holds a template, its arguments, and the function that launches it. Sizes are run-time
arguments, so a few compiled kernels serve every layer and every input shape.
"""
