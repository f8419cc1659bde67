"""Importance sampling, and naive Monte Carlo, whose proposal is the prior."""

from .api import importance, naive

__all__ = ["importance", "naive"]
