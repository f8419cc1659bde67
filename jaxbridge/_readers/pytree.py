"""Read an array, a mapping or any other pytree of arrays, or a list with one for each chain."""

from collections.abc import Mapping
from typing import Any

from . import table
from .base import RawDraws
from .chains import group_chains


def accepts_source(source: Any) -> bool:
    return True


def read_draws(source: Any, chain_axis: int | None) -> RawDraws:
    values = _convert_to_dict(source)
    if chain_axis != 0:
        return RawDraws(values, chain_axis)
    if type(values) in (list, tuple):
        values = type(values)(map(_convert_to_dict, values))
    return RawDraws(group_chains(values), 0)


def _convert_to_dict(node: Any) -> Any:
    if table.accepts_source(node):
        return table.read_draws(node, None).values
    return dict(node) if isinstance(node, Mapping) else node
