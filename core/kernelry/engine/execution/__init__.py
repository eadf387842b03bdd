"""The way of one call: its scope, its route, its kernel and its results."""
