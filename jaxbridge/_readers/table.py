"""Read a data frame with one column for each parameter."""

from typing import Any

from .base import RawDraws
from .limits import check_num_parameters


def accepts_source(source: Any) -> bool:
    return hasattr(source, "columns")


def read_draws(source: Any, chain_axis: int | None) -> RawDraws:
    check_num_parameters(len(source.columns))
    return RawDraws({name: source[name] for name in source.columns}, chain_axis)
