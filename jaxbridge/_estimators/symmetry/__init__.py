"""Find the label permutations and sign changes under which a density is invariant."""

from .search import SearchResult, SymmetrySearch

__all__ = ["SearchResult", "SymmetrySearch"]
