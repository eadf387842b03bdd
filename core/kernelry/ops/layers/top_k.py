"""The largest elements along an axis."""
