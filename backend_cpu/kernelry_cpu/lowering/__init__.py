"""From a graph to a program. This is the only layer of the compiler that sees a graph."""
