"""Models with known marginal likelihoods, which the tests and the benchmarks share."""
