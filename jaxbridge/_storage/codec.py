"""Between results and JSON nodes that refer to arrays. docs/saving.md specifies the nodes."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from .._backend.dispatch import is_traced
from .._backend.extras import import_optional
from .._compare import BayesFactor, Comparison
from .._compare.inclusion import InclusionBayesFactors
from .._core.observations import ObservationSummary
from .._core.prior_summary import PriorSummary
from .._core.symmetry import Symmetry
from .._estimate import Estimate, LogDensities, StageLog, Summary
from .._hypotheses.result import HypothesisBayesFactor
from .._sensitivity import Sensitivity
from .._study import Study
from .._targets.bambi import Centred

# The only classes that a file can name.
RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        *(Estimate, Sensitivity, Study),
        *(BayesFactor, HypothesisBayesFactor, Comparison, InclusionBayesFactors),
        *(Summary, LogDensities, StageLog, ObservationSummary, PriorSummary, Symmetry),
    )
}
COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "frozenset": frozenset}
MAPPINGS: dict[str, Any] = {"dict": dict, "Centred": Centred}


class UnknownNameError(Exception):
    """A file names a type or a field that this release lacks."""


def encode_value(value: Any, arrays: dict[str, np.ndarray], path: str = "result") -> Any:
    """Return the node of `value`, and add its arrays to `arrays`. `path` is for messages."""

    def encode_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: encode_value(x, arrays, f"{path}.{name}") for name, x in fields.items()}

    name = type(value).__name__
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float):
        return {"type": name if name == "float64" else "float", "text": repr(float(value))}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = _convert_array(value, path)
        arrays[entry := f"array_{len(arrays)}"] = array
        return {"type": "array", "entry": entry}
    if RECORDS.get(name) is type(value):
        return {"type": name, "fields": encode_fields(_get_fields(value))}
    if name == "DataTree":
        groups = {group: data.to_dict("array") for group, data in value.to_dict().items()}
        return {"type": name, "groups": encode_value(groups, arrays, path)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"type": "namedtuple", "name": name, "fields": encode_fields(_get_fields(value))}
    if isinstance(value, dict):
        items = [
            [encode_value(part, arrays, f"{path}[{item[0]!r}]") for part in item]
            for item in value.items()
        ]
        return {"type": name if type(value) is Centred else "dict", "items": items}
    if COLLECTIONS.get(name) is type(value):
        items = [encode_value(x, arrays, f"{path}[{index}]") for index, x in enumerate(value)]
        return {"type": name, "items": items}
    remedy = "Pass results, arrays, numbers and strings, in any dicts, lists and tuples."
    if re.search(r"\.names\[\d+\]$", path):
        remedy = "Give compare strings, numbers or tuples as the names of the models."
    raise TypeError(f"{path} is a {name}, which save cannot store. {remedy}")


def decode_node(node: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """Return the value that `encode_value` was given, with NumPy arrays."""
    decode = functools.partial(decode_node, arrays=arrays)
    match node:
        case None | int() | str():
            return node
        case {"type": "float" | "float64" as name, "text": text}:
            return float(text) if name == "float" else np.float64(text)
        case {"type": "array", "entry": entry}:
            return arrays[entry][()]
        case {"type": "DataTree", "groups": groups}:
            xarray = import_optional("xarray", "arviz")
            datasets = {name: xarray.Dataset.from_dict(x) for name, x in decode(groups).items()}
            return xarray.DataTree.from_dict(datasets)
        case {"type": "namedtuple", "name": name, "fields": fields}:
            return create_named_tuple(name, tuple(fields))(*map(decode, fields.values()))
        case {"type": name, "items": items} if name in COLLECTIONS:
            return COLLECTIONS[name](map(decode, items))
        case {"type": name, "items": items} if name in MAPPINGS:
            return MAPPINGS[name]((decode(key), decode(value)) for key, value in items)
        case {"type": name, "fields": fields} if name in RECORDS:
            if unknown := fields.keys() - _get_field_names(RECORDS[name]):
                raise UnknownNameError(f"the field {name}.{min(unknown)}")
            return RECORDS[name](**{field: decode(x) for field, x in fields.items()})
    raise UnknownNameError(f"the type {node['type']!r}")


@functools.lru_cache(maxsize=256)
def create_named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """Return one class for each name and fields, so that loaded pytrees have equal structures."""
    return collections.namedtuple(name, fields, rename=True)  # pyright: ignore


def _get_field_names(record: Any) -> Iterable[str]:
    if dataclasses.is_dataclass(record):
        return [field.name for field in dataclasses.fields(record)]
    return record._fields


def _get_fields(record: Any) -> dict[str, Any]:
    return {name: getattr(record, name) for name in _get_field_names(record)}


def _convert_array(value: Any, path: str) -> np.ndarray:
    if is_traced(value):
        raise TypeError(f"{path} is a tracer. Return it from jit, vmap or grad, and save it then.")
    if np.ma.is_masked(value):
        raise TypeError(f"{path} has masked elements, and save stores no mask. Call its filled().")
    array = np.asarray(value)
    if array.dtype.kind in "OT" and all(isinstance(item, str) for item in array.flat):
        return np.array(array.tolist(), str)
    if array.dtype.kind in "OTV":
        raise TypeError(
            f"{path} has the dtype {array.dtype}, which NumPy's format cannot hold without a "
            "pickle. Convert it with astype."
        )
    return array
