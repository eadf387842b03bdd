"""One file a pass. A pass takes a graph and returns a new one that computes the same."""
