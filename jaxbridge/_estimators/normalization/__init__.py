"""Integrate a prior that may not be normalised, and divide the estimate by the result."""
