"""Bayes factors and model probabilities, with their standard errors."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from .._backend import formatting
from .._backend.dispatch import get_array_module, is_traced
from .._core.status import Status
from .._estimate import Estimate, UnreliableEstimate
from .._estimate.arithmetic import read_numbers
from .._estimate.printing import MAX_PRINTED_ROWS
from .compatibility import check_comparable, stack_broadcast
from .printing import (
    MAX_PRINTED_ENTRIES,
    LogScale,
    Table,
    TabularResult,
    format_exp,
    format_probability,
    to_named_frame,
)
from .probabilities import LogValue, compute_log_probabilities

_COLUMNS = ("logml", "se", "log_bf", "log_bf_se", "prior", "prob", "prob_se")
_DEFAULT_NAMES = ("the first model", "the second model")
_MIN_FAVORED_Z = 2  # in standard errors: a log_bf that is closer to 0 has no certain sign


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class BayesFactor(TabularResult):
    """The evidence for one model over another."""

    log_bf: jax.Array
    """The natural log of the Bayes factor."""
    se: jax.Array
    """The standard error of `log_bf`, which is also the relative error of `bf`."""
    names: tuple[str, str] = dataclasses.field(default=_DEFAULT_NAMES, metadata={"static": True})
    """The model in the numerator, and the one in the denominator."""

    @property
    def favored(self) -> Any:
        """Which of `names` the data favour: None if `log_bf` is within 2 `se` of 0, or is NaN."""
        is_certain = np.abs(self.log_bf) > _MIN_FAVORED_Z * np.asarray(self.se)
        return np.array([*self.names, None])[np.where(is_certain, self.log_bf < 0, 2)]

    def to_pandas(self) -> Any:
        """Return a `pandas.DataFrame` with one row, or one for each batch element."""
        return formatting.to_data_frame({"log_bf": self.log_bf, "se": self.se, "bf": self.bf})

    def __repr__(self) -> str:
        if not self._has_values() or np.ndim(self.log_bf):
            return super().__repr__()
        bf, log_bf, _ = self.to_table().rows[1]
        line = f"BayesFactor(bf={bf}, log_bf={log_bf})"
        if (favored := self.favored) is not None:
            other, factor = self.names[int(self.log_bf > 0)], format_exp(abs(self.log_bf), self.se)
            return f"{line}\nThe data favour {favored} over {other} by a factor of {factor}."
        if np.isnan(self.log_bf):
            return line
        return f"{line}\nWithin the standard error, the data favour neither model."

    def _build_table(self, scale: LogScale, is_truncated: bool) -> Table:
        log_bf, se, favored = np.broadcast_arrays(self.log_bf, self.se, self.favored)

        def format_rows(index: tuple[int, ...]) -> list[tuple[str, ...]]:
            value = log_bf[index], se[index]
            name = favored[index] or ("" if np.isnan(log_bf[index]) else "neither")
            return [(format_exp(*value), scale.format(*value), name)]

        header = ("Bayes factor", f"{scale.name} Bayes factor", "favours")
        is_long = is_truncated and log_bf.size > MAX_PRINTED_ENTRIES
        max_elements = MAX_PRINTED_ROWS if is_long else None
        return Table(*formatting.tabulate_batch(header, log_bf.shape, format_rows, max_elements))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison(TabularResult):
    """Bayes factors and probabilities of models. The last axis of each array follows `names`.

    It prints the most probable model first, and `to_table(base=10)` prints logs to base 10.
    """

    names: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    """The models, in the order given."""
    logml: jax.Array
    """Their log marginal likelihoods."""
    se: jax.Array
    """The standard errors of `logml`."""
    prior: jax.Array
    """Their prior probabilities."""
    prob: jax.Array
    """Their posterior probabilities."""
    prob_se: jax.Array
    """The standard errors of `prob`."""
    log_bf: jax.Array
    """The natural log of each model's Bayes factor over the reference."""
    log_bf_se: jax.Array
    """The standard errors of `log_bf`. That of the reference is 0."""
    reference_index: jax.Array
    """The index of the reference in `names`, for each batch element."""
    terms: tuple[tuple[str, ...] | None, ...] = dataclasses.field(metadata={"static": True})
    """Each model's `Estimate.terms`."""

    @property
    def reference(self) -> Any:
        """The name of the reference model, or for a batch an array of names."""
        return np.fromiter(self.names, object)[np.asarray(self.reference_index)]

    def to_pandas(self) -> Any:
        """Return a `pandas.DataFrame` whose index, or its last level for a batch, is the model."""
        return to_named_frame(self, _COLUMNS, "model")

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "log_bf" not in state:  # A pickle of release 0.2.
            state |= _divide_by_reference(state["logml"], state["se"], None)
            state["terms"] = (None,) * len(state["names"])
        super().__setstate__(state)

    def _build_table(self, scale: LogScale, is_truncated: bool) -> Table:
        max_models = MAX_PRINTED_ENTRIES if is_truncated else len(self.names)

        def format_rows(index: tuple[int, ...]) -> list[tuple[str, ...]]:
            element = jax.tree.map(lambda leaf: np.asarray(leaf)[index], self)
            order, log_prob = rank_models(element)
            rows = []
            for i in order[:max_models]:
                log_bf = element.log_bf[i], element.log_bf_se[i]
                is_reference = i == element.reference_index and log_bf[0] == 0
                rows.append(
                    (
                        str(self.names[i]),
                        scale.format(element.logml[i], element.se[i]),
                        "0" if is_reference else scale.format(*log_bf),
                        "1 (reference)" if is_reference else format_exp(*log_bf),
                        f"{element.prior[i]:.3g}",
                        format_probability(log_prob.value[i], log_prob.se[i]),
                    )
                )
            return rows

        header = ("model", f"{scale.name}ml", f"{scale.name} BF", "BF", "prior", "probability")
        shape, max_elements = self.prob.shape[:-1], MAX_PRINTED_ROWS if is_truncated else None
        rows, notes = formatting.tabulate_batch(header, shape, format_rows, max_elements)
        if (num_omitted := len(self.names) - max_models) > 0:
            notes.append(f"... and {num_omitted:,} less probable models, which to_table() lists")
        return Table(rows, notes)


def rank_models(comparison: Comparison) -> tuple[np.ndarray, LogValue]:
    """Return the models' indices, the most probable first, and their log probabilities."""
    parts = (comparison.log_bf, comparison.se, comparison.prior)
    log_bf, se, prior = (np.asarray(part, float) for part in parts)
    log_prob = compute_log_probabilities(log_bf, se, prior)
    return np.lexsort((-log_bf, -log_prob.value)), log_prob


def bayes_factor(
    a: Estimate | ArrayLike,
    b: Estimate | ArrayLike,
    *,
    names: Sequence[str] = _DEFAULT_NAMES,
    check: bool = True,
) -> BayesFactor:
    """Return the Bayes factor of `a` over `b`.

    Args:
        a: An estimate, or a log marginal likelihood that is known exactly. Batches broadcast.
        b: Another, from other draws and another key: the errors add as independent.
        names: The names of `a` and `b`, by which the result says which one it favours.
        check: Whether to require the same data and the same improper priors.

    Raises:
        UnreliableEstimate: If either failed a check. In a batch or under a trace, it gives NaN.
        ValueError: If their data or improper priors differ. That likewise gives NaN.

    Example:
        >>> import jaxbridge as jb
        >>> jb.bayes_factor(-12.0, -10.0, names=("H1", "H0"))
        BayesFactor(bf=0.1353, log_bf=-2.0000)
        The data favour H0 over H1 by a factor of 7.389.
    """
    pair = tuple(map(str, names)) if np.iterable(names) and not isinstance(names, str) else ()
    if len(pair) != 2:
        raise ValueError(f'names is {names!r}. Pass two names, such as ("H1", "H0").')
    logmls, ses, factor = _read_models([("a", a), ("b", b)], check)
    log_bf, se = logmls[0] - logmls[1], get_array_module(ses).hypot(*ses)
    return BayesFactor(log_bf * factor, se * factor, pair)


def compare(
    models: Mapping[Any, Estimate | ArrayLike],
    prior: Mapping[Any, float] | Sequence[float] | ArrayLike | None = None,
    *,
    reference: Any = None,
    check: bool = True,
) -> Comparison:
    """Return each model's Bayes factor and posterior probability, with their standard errors.

    Args:
        models: Independent estimates, or exact log marginal likelihoods, by name. Batches
            broadcast.
        prior: Prior weights, by name or in the order of `models`. They need not sum to 1. The
            default is equal weights.
        reference: The name of the model in the denominator of the Bayes factors. The default is
            the one with the largest logml.
        check: Whether to require the same data and the same improper priors.

    Raises:
        UnreliableEstimate: If one failed a check. In a batch or under a trace, it gives NaN.
        ValueError: If their data or improper priors differ. That likewise gives NaN.

    Example:
        >>> import jaxbridge as jb
        >>> jb.compare({"a": 0.0, "b": 800.0, "c": 801.0}, reference="b")
        model  logml     log BF     BF             prior  probability
        c      801.0000  1.0000     2.718          0.333  0.7311
        b      800.0000  0          1 (reference)  0.333  0.2689
        a      0.0000    -800.0000  3.668e-348     0.333  9.864e-349
    """
    models = convert_series("models", models)
    if not isinstance(models, Mapping) or not models:
        raise TypeError('models must be a non-empty dict, such as {"H0": first, "H1": second}.')
    names = tuple(models)
    if not (reference is None or (isinstance(reference, Hashable) and reference in models)):
        raise ValueError(
            f"reference is {reference!r}. Pass one of the names {format_names(names)}."
        )
    index = None if reference is None else names.index(reference)
    weights = _read_prior(prior, names)
    logmls, ses, factor = _read_models([(repr(name), models[name]) for name in names], check)
    xp = get_array_module((logmls, ses, weights, factor))
    # Under a float32 trace, subtracting first keeps the digits of concrete float64 values.
    differences = [logml - logmls[index or 0] for logml in logmls]
    logml, se, difference = (
        xp.moveaxis(stack_broadcast(part, xp), 0, -1) * factor[..., None]
        for part in (logmls, ses, differences)
    )
    weights = xp.broadcast_to(weights / weights.sum(), se.shape)
    factors = _divide_by_reference(difference, se, index)
    log_prob = compute_log_probabilities(difference, se, weights)
    prob = xp.exp(log_prob.value)
    terms = tuple(getattr(model, "terms", None) for model in models.values())
    return Comparison(names, logml, se, weights, prob, prob * log_prob.se, **factors, terms=terms)


def check_comparison(comparison: object) -> None:
    if not isinstance(comparison, Comparison):
        raise TypeError(
            f"comparison must be what jb.compare returns, not a {type(comparison).__name__}."
        )


def convert_series(argument: str, value: Any) -> Any:
    """Return a `pandas.Series` as a dict, and any other value as it is."""
    if type(value).__name__ != "Series" or not hasattr(value, "index"):
        return value
    if repeated := list(value.index[value.index.duplicated()]):
        raise ValueError(f"{argument} repeats the names {format_names(repeated)}. Give each once.")
    return dict(value.items())


def format_names(names: Sequence[Any]) -> str:
    """Return the first names, for a message."""
    listed = ", ".join(map(repr, names[:MAX_PRINTED_ROWS]))
    return listed + ", ..." * (len(names) > MAX_PRINTED_ROWS)


def _divide_by_reference(logml: Any, se: Any, index: int | None) -> dict[str, Any]:
    """Return the fields of a `Comparison` that depend on the reference."""
    xp = get_array_module((logml, se))
    indices = logml.argmax(-1) if index is None else xp.full(logml.shape[:-1], index)
    own_logml, own_se = (xp.take_along_axis(x, indices[..., None], -1) for x in (logml, se))
    log_bf_se = xp.hypot(se, own_se) * (xp.arange(se.shape[-1]) != indices[..., None])
    return {"log_bf": logml - own_logml, "log_bf_se": log_bf_se, "reference_index": indices}


def _read_models(models: list[tuple[str, Any]], check: bool) -> tuple[Any, Any, Any]:
    """Return each logml and `se`, and a factor: 1, or NaN where the models cannot be compared."""
    logmls, ses = zip(*(_read_logml(model, name) for name, model in models), strict=True)
    try:
        np.broadcast_shapes(*{logml.shape for logml in logmls})
    except ValueError:
        shapes = {logml.shape: name for logml, (name, _) in zip(logmls, models, strict=True)}
        listed = ", ".join(f"{shape} in {name}" for shape, name in shapes.items())
        raise ValueError(
            f"The batch shapes differ: {listed}. Pass shapes that broadcast."
        ) from None
    can_raise = not (is_traced(models) or any(logml.ndim for logml in logmls))
    is_comparable = check_comparable(models, can_raise) if check else True
    # A product makes the derivative NaN too, where `where` would make it zero.
    return logmls, ses, get_array_module(is_comparable).where(is_comparable, 1, np.nan)


def _read_logml(model: Any, name: str) -> tuple[Any, Any]:
    """Return logml and its standard error. Both are NaN for an unreliable batch element."""
    if isinstance(model, Estimate):
        status = model.status
        if isinstance(status, Status) and status is not Status.OK:
            message = f"The estimate {name} is unreliable. {status.cause} {status.cure} ({status})"
            raise UnreliableEstimate(message, model)
        xp = get_array_module((model.logml, model.se, model.code))
        logml, se = xp.asarray(model.logml, float), xp.asarray(model.se, float)
        return xp.where(model.reliable, logml, xp.nan), xp.where(model.reliable, se, xp.nan)
    if isinstance(model, tuple) or (isinstance(model, list) and len(model) == 2):
        raise TypeError(
            f"The model {name} is a {type(model).__name__}. For a logml with a standard error, "
            "pass jb.Estimate.from_logml(logml, se). For a batch of exact values, pass an array."
        )
    expected = "an Estimate or a log marginal likelihood"
    remedy = "For a fitted model, pass what bridge returns."
    logml = read_numbers(model, f"The model {name}", expected, remedy)
    return logml, np.zeros(logml.shape)


def _read_prior(prior: Any, names: tuple[Any, ...]) -> Any:
    if prior is None:
        return np.ones(len(names))
    prior = convert_series("prior", prior)
    if hasattr(prior, "keys"):
        if set(prior.keys()) != set(names):
            raise ValueError(
                f"prior has the names {list(prior.keys())}. Give it {list(names)}, or pass a list "
                "in that order."
            )
        prior = [prior[name] for name in names]
    try:
        weights = get_array_module(prior).asarray(prior, float)
    except TypeError, ValueError:
        raise TypeError(
            f"prior is {prior!r}. Pass a dict or a list of numbers, or None for equal weights."
        ) from None
    if weights.shape != (len(names),):
        raise ValueError(
            f"prior has shape {weights.shape}, but there are {len(names)} models. Give one weight "
            "for each."
        )
    if not is_traced(prior) and not (np.all(weights >= 0) and 0 < weights.sum() < math.inf):
        raise ValueError(f"prior is {prior}. Weights must be finite, >= 0 and not all zero.")
    return weights
