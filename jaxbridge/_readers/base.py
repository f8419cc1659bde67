"""The interface of a draw reader. Each reader is a module that implements it."""

from typing import Any, NamedTuple, Protocol

from .._core.target import PyTree


class RawDraws(NamedTuple):
    """The contents of a container. They are not validated, since a model uses only some entries."""

    values: PyTree
    chain_axis: int | None
    sampler_log_density: Any = None


class SamplerStatistics(NamedTuple):
    """Values for each draw that hold under any target. They have the draws' leading shape."""

    chain_axis: int | None
    divergences: Any = None
    log_weights: Any = None
    num_evals: int | None = None
    """The sampler's evaluations of the density, in all."""


class DrawReader(Protocol):
    """A reader may also define `read_statistics(source, chain_axis) -> SamplerStatistics`."""

    def accepts_source(self, source: Any) -> bool:
        """Return whether `source` is this reader's container, without importing its library."""
        ...

    def read_draws(self, source: Any, chain_axis: int | None) -> RawDraws:
        """Return the draws. A container that defines its own chain axis overrides `chain_axis`."""
        ...


def has_fields(node: Any, *names: str) -> bool:
    """Return whether `node` is a named tuple with these fields."""
    fields = getattr(node, "_fields", ()) if isinstance(node, tuple) else ()
    return bool(fields) and set(names) <= set(fields)
