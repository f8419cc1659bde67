"""Targets from PyMC models. Only `target` and `draws` can be imported without PyMC."""

from .target import from_pymc

__all__ = ["from_pymc"]
