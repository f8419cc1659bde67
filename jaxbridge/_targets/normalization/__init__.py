"""Whether the prior of a probabilistic program integrates to 1, whatever its library."""
