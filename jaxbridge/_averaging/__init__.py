"""Draws from the model-averaged posterior."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._backend.arrays import use_numpy
from .._backend.dispatch import is_traced
from .._backend.extras import import_optional
from .._compare import Comparison, check_comparison, convert_series, format_names
from .._compare.terms import read_by_model
from .._estimators.inputs import read_key, read_num_points
from .._numerics.autocorrelation import MAX_BLOCKS_PER_COLUMN, compute_autocorrelation_time
from .fits import SAMPLE_DIMS, align_fits, read_fit


def average_draws(
    comparison: Comparison,
    draws: Mapping[Any, Any],
    key: jax.Array | int,
    *,
    num_draws: int = 4000,
    fill_value: float | Mapping[str, float] = 0.0,
    var_names: str | Sequence[str] | None = None,
    chain_axis: int | Mapping[Any, int | None] | None = None,
    log_weights: Mapping[Any, Any] | None = None,
    column_names: Mapping[Any, Sequence[str]] | None = None,
) -> Any:
    """Return draws from the posteriors of all models, mixed by the models' probabilities.

    Parameters are matched by name, and their elements by xarray's labels or else by position.

    Args:
        comparison: What `compare` returned: one comparison, outside any trace.
        draws: Each model's fit by the model's name, in any container that `bridge` takes. A model
            with no parameters has `{}`.
        key: A JAX key or an integer seed.
        num_draws: How many draws to return.
        fill_value: The value of a parameter in a model that lacks it. A dict gives one for each
            parameter, and 0 for those that it leaves out.
        var_names: The parameters to average. The default is all.
        chain_axis: As for `bridge`, or a dict with one for each model.
        log_weights: As for `bridge`, by the name of each model whose draws are weighted.
        column_names: The parameters' names, by the name of each model whose draws are one
            unnamed array, such as emcee's or dynesty's.

    Returns:
        An `xarray.DataTree` for ArviZ. The group `posterior` has one chain of draws, and
        `sample_stats["model"]` the model of each. `mean` has the model-averaged posterior means,
        from all the draws of all fits, and `mean_se` their standard errors, which include those of
        the models' probabilities.

    Raises:
        ValueError: If a fit is missing, or a parameter's elements cannot be matched.
        ImportError: If the extra `arviz` is not installed.

    Example:
        >>> import jaxbridge as jb, numpy as np
        >>> comparison = jb.compare({"null": 0.0, "slope": np.log(3)})
        >>> fits = {"null": {}, "slope": {"b": np.random.default_rng(0).normal(2, 0.1, 4000)}}
        >>> averaged = jb.average_draws(comparison, fits, 0)
        >>> print(f"{averaged['mean']['b']:.2f}")
        1.50
    """
    xarray = import_optional("xarray", "arviz")
    draws = convert_series("draws", draws)
    prob = _read_probabilities(comparison, draws, key)
    if var_names is not None:
        var_names = [var_names] if isinstance(var_names, str) else list(map(str, var_names))
    if not isinstance(chain_axis, Mapping):
        chain_axis = dict.fromkeys(prob, chain_axis)
    options = {"chain_axis": chain_axis, "log_weights": log_weights, "column_names": column_names}
    options = {name: read_by_model(name, value, comparison) for name, value in options.items()}
    fits = {}
    for model in prob:
        own_options = {name: values.get(model) for name, values in options.items()}
        try:
            fits[model] = read_fit(draws[model], var_names=var_names, **own_options)
        except (TypeError, ValueError) as error:
            error.add_note(f"This is in draws[{model!r}].")
            raise
    fill_values = _read_fill_values(fill_value, var_names, fits)
    aligned = align_fits(fits, fill_values)
    templates = {
        name: max(arrays.values(), key=lambda array: len(array.indexes)).isel(chain=0, draw=0)
        for name, arrays in aligned.items()
    }
    size = max(sum(template.size for template in templates.values()), 1)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(read_key(key))))
    choices = rng.choice(
        len(prob), read_num_points("num_draws", num_draws, 1, size), p=list(prob.values())
    )
    masks = {model: choices == index for index, model in enumerate(prob)}
    offsets = dict(zip(prob, rng.random(len(prob)), strict=True))
    errors = dict(zip(comparison.names, np.asarray(comparison.se, float), strict=True))

    posterior, means, mean_errors = {}, {}, {}
    for name, arrays in aligned.items():
        template, fill = templates[name], fill_values[name]
        values = np.full((len(choices), *template.shape), fill)
        for model, array in arrays.items():
            values[masks[model]] = _resample_rows(array.values, masks[model].sum(), offsets[model])
        posterior[name] = template.expand_dims(chain=1, draw=len(choices)).copy(data=values[None])
        mean, se = _compute_mean(arrays, template.shape, fill, prob, errors)
        means[name], mean_errors[name] = template.copy(data=mean), template.copy(data=se)
    labels = np.array([str(model) for model in prob])[choices]
    groups = {"posterior": posterior, "mean": means, "mean_se": mean_errors}
    groups["sample_stats"] = {"model": xarray.DataArray(labels[None], dims=SAMPLE_DIMS)}
    datasets = {group: _merge_arrays(arrays) for group, arrays in groups.items()}
    return xarray.DataTree.from_dict(datasets)


def _read_probabilities(comparison: Comparison, draws: Any, key: Any) -> dict[Any, float]:
    """Return the probability of each model whose fit is given."""
    check_comparison(comparison)
    if is_traced((comparison, draws, key)):
        raise TypeError("average_draws returns xarray data. Call it outside jit, vmap and grad.")
    prob = np.asarray(comparison.prob, float)
    if prob.ndim > 1 or np.isnan(prob).any():
        raise ValueError(
            f"comparison.prob has the shape {prob.shape} and {np.isnan(prob).sum()} NaN. Pass one "
            "comparison of reliable estimates. jax.tree.map(lambda leaf: leaf[0], comparison) "
            "selects one from a batch."
        )
    draws = read_by_model("draws", draws, comparison)
    by_name = dict(zip(comparison.names, prob / prob.sum(), strict=True))
    if missing := [name for name, value in by_name.items() if value and name not in draws]:
        raise ValueError(
            f"draws lacks the models {format_names(missing)}. Pass each one's fit, or {{}} for a "
            "model with no parameters, or leave them out of compare."
        )
    return {name: value for name, value in by_name.items() if name in draws}


def _read_fill_values(
    fill_value: Any, var_names: Sequence[str] | None, fits: Mapping[Any, dict[str, Any]]
) -> dict[str, float]:
    """Return the fill value of every parameter, in order of first appearance."""
    names = dict.fromkeys(name for fit in fits.values() for name in fit)
    fill_value = convert_series("fill_value", fill_value)
    given: Any = fill_value if isinstance(fill_value, Mapping) else dict.fromkeys(names, fill_value)
    for argument, values in (("var_names", var_names or ()), ("fill_value", given)):
        if unknown := [name for name in values if name not in names]:
            raise ValueError(
                f"{argument} has {format_names(unknown)}, but the parameters to average are "
                f"{format_names(list(names)) or 'none'}."
            )
    if not names:
        raise ValueError("No model has a parameter. Pass the fits as draws.")
    if not all(x.dtype.kind in "biuf" and not x.ndim for x in map(np.asarray, given.values())):
        raise TypeError(f"fill_value is {fill_value!r}. Pass a number, or a dict of numbers.")
    return {name: float(given.get(name, 0)) for name in names}


def _resample_rows(values: np.ndarray, num_rows: int, offset: float) -> np.ndarray:
    """Resample systematically and in order, so that repeats show as autocorrelation."""
    rows = values.reshape(-1, *values.shape[2:])
    return rows[((np.arange(num_rows) + offset) / max(num_rows, 1) * len(rows)).astype(int)]


@np.errstate(invalid="ignore")
def _compute_mean(
    arrays: Mapping[Any, Any],
    shape: tuple[int, ...],
    fill_value: float,
    prob: Mapping[Any, float],
    logml_errors: Mapping[Any, float],
) -> tuple[np.ndarray, np.ndarray]:
    """Return Σ pₘ μₘ and its standard error, from ∂/∂μₘ = pₘ and ∂/∂logmlₘ = pₘ (μₘ − mean)."""
    means, variance = {model: np.full(shape, fill_value) for model in prob}, np.zeros(shape)
    for model, array in arrays.items():
        series = array.values.reshape(*array.shape[:2], -1).astype(float)
        means[model] = series.mean((0, 1)).reshape(shape)
        with use_numpy():
            time = compute_autocorrelation_time(series, max_blocks=MAX_BLOCKS_PER_COLUMN)
        mean_variance = series.var((0, 1), ddof=1) * time / (series.shape[0] * series.shape[1])
        variance += prob[model] ** 2 * mean_variance.reshape(shape)
    mean = sum(prob[model] * means[model] for model in prob)
    for model in prob:
        variance += np.square(prob[model] * (means[model] - mean) * logml_errors[model])
    return np.asarray(mean), np.sqrt(variance)


def _merge_arrays(arrays: dict[str, Any]) -> Any:
    """Return a `Dataset`. A dimension whose labels differ between parameters gets another name.

    So does a parameter with the name of a dimension, such as `draw`, which xarray would overwrite.
    """
    dataset = import_optional("xarray", "arviz").Dataset()
    reserved = {*SAMPLE_DIMS, *(dim for array in arrays.values() for dim in array.dims)}
    for original_name, array in arrays.items():
        name = original_name
        while name in reserved or (name != original_name and name in arrays):
            name = f"{name}_values"
        for dim in array.dims:
            labels = array[dim].values
            if dim in dataset.dims and not np.array_equal(dataset[dim], labels):
                array = array.rename({dim: f"{name}_{dim}"})
        dataset[name] = array.assign_coords({dim: array[dim].values for dim in array.dims})
    # A DataTree reserves the slash, which NumPyro's `scope` puts in names.
    return dataset.rename(
        {name: name.replace("/", ".") for name in dataset.variables if "/" in name}
    )
