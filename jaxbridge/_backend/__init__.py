"""Tracing and compilation, and every use of JAX's private API."""
