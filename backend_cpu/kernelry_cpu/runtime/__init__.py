"""Giving a program its data, and keeping compiled code. cpu and wasm share this."""
