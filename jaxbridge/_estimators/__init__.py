"""The estimators, and the steps that they share. docs/architecture.md describes the pipeline."""
