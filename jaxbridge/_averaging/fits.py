"""Read the fits of several models, and align their parameters by name and by label."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._backend.extras import import_optional
from .._core.layout import format_key_path
from .._core.target import Draws
from .._estimate import Estimate
from .._estimators.inputs import MIN_DRAWS
from .._readers.arrays import arrange_by_chain, convert_to_array
from .._readers.chains import is_list_of_numbers
from .._readers.registry import complete_draws, read_raw_draws

SAMPLE_DIMS = ("chain", "draw")
_UNNAMED = format_key_path(())
_DEFAULT_DIM = re.compile(r".*_dim_\d+")  # ArviZ numbers its labels from 0 or from 1.


def read_fit(
    source: Any,
    chain_axis: int | None,
    log_weights: Any,
    column_names: Sequence[str] | None,
    var_names: Sequence[str] | None,
) -> dict[str, Any]:
    """Return each parameter's equally weighted draws, as a `DataArray` of (chain, draw, ...)."""
    if source is None or (type(source) is dict and not source):
        return {}
    if isinstance(source, Estimate):
        raise TypeError("draws must hold each model's posterior draws, not an Estimate.")
    raw = read_raw_draws(source, chain_axis)
    leaves = jax.tree.leaves_with_path(raw.values, is_leaf=is_list_of_numbers)
    originals = {format_key_path(path): leaf for path, leaf in leaves}
    if isinstance(raw.values, dict):  # JAX sorts the keys.
        originals = {name: originals[name] for name in raw.values if name in originals} | originals
    # PyMC ends the names of its unconstrained variables with two underscores.
    names = [
        name for name, x in originals.items() if name[-2:] != "__" and 0 not in np.shape(x)[1:]
    ]
    if var_names is not None:
        names = [name for name in names if name in (*var_names, _UNNAMED)]
    if not names:
        return {}
    arrays = {name: _convert_to_float(originals[name]) for name in names}
    draws = Draws(arrange_by_chain(arrays, raw.chain_axis))
    values = complete_draws(draws, source, chain_axis, log_weights).values
    if (num_draws := math.prod(values[names[0]].shape[:2])) < MIN_DRAWS:
        raise ValueError(
            f"There are too few draws: {num_draws}. At least {MIN_DRAWS} are needed. The leading "
            "axis must count draws; if it counts chains, pass chain_axis=0."
        )
    if column_names is not None:
        columns = _split_columns(values, column_names)
        names = [name for name in columns if var_names is None or name in var_names]
        values = columns
    return {name: _label_array(name, values[name], originals.get(name)) for name in names}


def align_fits(fits: Mapping[Any, dict[str, Any]], fill_values: Mapping[str, float]) -> dict:
    """Return, by parameter and then by model, arrays that have the same dimensions and labels."""
    xarray = import_optional("xarray", "arviz")
    if len({_UNNAMED in fit for fit in fits.values() if fit}) > 1:
        unnamed = next(model for model, fit in fits.items() if _UNNAMED in fit)
        raise ValueError(
            f"The draws of {unnamed!r} are one unnamed array, and other models name their "
            f'parameters. Pass column_names={{{unnamed!r}: ["a", "b", ...]}}, or a dict of draws.'
        )
    aligned = {}
    for name, fill_value in fill_values.items():
        arrays = {model: fit[name] for model, fit in fits.items() if name in fit}
        arrays = {model: _drop_default_labels(x, arrays.values()) for model, x in arrays.items()}
        dims = max(arrays.values(), key=lambda array: len(array.indexes)).dims
        try:
            renamed = [_rename_dims(array, dims) for array in arrays.values()]
            parts = xarray.align(*renamed, join="outer", fill_value=fill_value, exclude=SAMPLE_DIMS)
        except ValueError as error:
            shapes = {array.shape[2:]: model for model, array in arrays.items()}
            listed = ", ".join(f"{shape} in {model!r}" for shape, model in shapes.items())
            raise ValueError(
                f"The elements of {name} cannot be matched between models: it has the shape "
                f"{listed}. Give its elements names or unique xarray labels, or leave it out with "
                "var_names. For the columns of one array, pass column_names."
            ) from error
        aligned[name] = dict(zip(arrays, parts, strict=True))
    return aligned


def _convert_to_float(leaf: Any) -> np.ndarray:
    """Derived quantities may be integers or booleans."""
    array = np.asarray(convert_to_array(leaf))
    return array.astype(float) if array.dtype.kind in "biu" else array


def _split_columns(values: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    shapes = {name: array.shape[2:] for name, array in values.items()}
    if shapes == {_UNNAMED: ()}:
        return _split_columns({_UNNAMED: values[_UNNAMED][..., None]}, names)
    if isinstance(names, str) or shapes != {_UNNAMED: (len(set(names)),)}:
        raise ValueError(
            f"column_names is {names!r}, but one draw has the shapes {shapes}. Pass a distinct "
            "name for each column of one unnamed array."
        )
    return dict(zip(map(str, names), np.moveaxis(values[_UNNAMED], -1, 0), strict=True))


def _label_array(name: str, values: np.ndarray, original: Any) -> Any:
    """Keep the labels of an xarray input, and the columns of a data frame."""
    xarray = import_optional("xarray", "arviz")
    if getattr(original, "dims", ())[:2] != SAMPLE_DIMS:
        dims = [f"{name}_dim_{axis}" for axis in range(values.ndim - 2)]
        has_columns = hasattr(original, "columns") and len(dims) == 1
        labels = {dims[0]: np.asarray(original.columns)} if has_columns else {}
        return xarray.DataArray(values, dims=[*SAMPLE_DIMS, *dims], coords=labels)
    labels = {dim: original[dim].values for dim in original.dims[2:] if dim in original.coords}
    return xarray.DataArray(values, dims=original.dims, coords=labels)


def _drop_default_labels(array: Any, others: Iterable[Any]) -> Any:
    """The labels 0, 1, ... identify no element, unless another model has other integers there."""

    def is_default(labels: Any) -> bool:
        return set(labels) == set(range(len(labels)))

    numbered = {
        dim
        for other in others
        for dim, labels in other.indexes.items()
        if labels.dtype.kind in "iuf" and not (is_default(labels) or _DEFAULT_DIM.fullmatch(dim))
    }
    defaults = [dim for dim, x in array.indexes.items() if is_default(x) and dim not in numbered]
    return array.sortby(defaults).drop_vars(defaults) if defaults else array


def _rename_dims(array: Any, dims: tuple[str, ...]) -> Any:
    """Match dimensions by name or, where the names differ, by position."""
    if set(array.dims) == set(dims):
        return array.transpose(*dims)
    return array.rename({old: new for old, new in zip(array.dims, dims, strict=True) if old != new})
