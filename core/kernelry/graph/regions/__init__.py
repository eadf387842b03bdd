"""Deciding which nodes share a kernel, so that the values between them are never stored."""
