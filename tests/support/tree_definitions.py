"""What the kernels for decision trees mean, as plain loops."""

DEFINITIONS = {}
