"""From a model or function and its draws to one flat, unconstrained density."""
