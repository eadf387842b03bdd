"""Nodes that hold graphs: loops and branches."""
