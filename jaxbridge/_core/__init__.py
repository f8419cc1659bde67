"""The traced log density that every estimator evaluates."""
