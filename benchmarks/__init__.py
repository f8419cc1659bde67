"""Error and time of jaxbridge on problems whose marginal likelihood is known."""
