"""Tempered sequential Monte Carlo."""

from .api import smc

__all__ = ["smc"]
