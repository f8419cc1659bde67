"""Checks on arrays. Each maps a tuple of statistics to a `DiagnosticResult`."""
