"""Proposal distributions: each family's transform, and its fit to posterior draws."""
