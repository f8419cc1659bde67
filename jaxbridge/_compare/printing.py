"""Bayes factors and probabilities as text and HTML. They print from their logs, at any size."""

import abc
import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._backend import formatting
from .._backend.extras import import_optional
from .._estimate.result import Result

MAX_PRINTED_ENTRIES = 32  # rows: all subsets of five terms, or a whole curve from `sensitivity`
_MAX_FIXED_POINT_LOG = 9  # beyond exp(±9), about 10^±4, a value prints with an exponent
_MAX_PRINTED_PROBABILITY = 0.9999  # the other rows show what a larger probability lacks to 1
_MAX_ADDITIVE_SE = 0.5  # of a log: beyond it, value ± 2 se would reach below 0
_MANTISSA_ROUNDING = 2e-5  # in log10: a mantissa this close to 10 would print as 10, not as 1


@dataclasses.dataclass(frozen=True)
class LogScale:
    """The base in which logs are printed."""

    base: float = math.e

    def __post_init__(self) -> None:
        if self.base not in (math.e, 10):
            raise ValueError(f"base is {self.base!r}. Pass 10, or omit it for natural logs.")

    @property
    def name(self) -> str:
        return "log10" if self.base == 10 else "log"

    def convert(self, natural_log: Any) -> Any:
        return np.asarray(natural_log, float) / math.log(self.base)

    def format(self, natural_log: Any, se: Any) -> str:
        value = self.convert(natural_log)
        return formatting.format_with_error(value, self.convert(se)) if se else f"{value:z.4f}"


@dataclasses.dataclass(frozen=True, repr=False)
class Table:
    """Rows of text, header first, and notes. It prints as text, and as HTML in a notebook."""

    rows: list[list[str]]
    notes: list[str]

    def __repr__(self) -> str:
        return formatting.format_table(self.rows, self.notes)

    def _repr_html_(self) -> str:
        return formatting.format_html_table(self.rows, self.notes)


class TabularResult(Result, abc.ABC):
    """A result that prints as a table of Bayes factors."""

    log_bf: Any

    @property
    def bf(self) -> Any:
        """The Bayes factor. Outside a trace it is in float64, which overflows past 1e308."""
        if not self._has_values():
            return jnp.exp(self.log_bf)
        with np.errstate(over="ignore"):
            return np.exp(np.asarray(self.log_bf, np.float64))

    def to_table(self, base: float = math.e) -> Table:
        """Return every row, to print or to show in a notebook. `base=10` gives logs to base 10."""
        return self._build_table(LogScale(base), is_truncated=False)

    def __repr__(self) -> str:
        if not self._has_values():
            return f"{type(self).__name__}(log_bf={self.log_bf}, se={self.se})"
        return repr(self._build_table(LogScale(), is_truncated=True))

    def _repr_html_(self) -> str | None:
        if not self._has_values():
            return None
        return self._build_table(LogScale(), is_truncated=True)._repr_html_()

    @abc.abstractmethod
    def _build_table(self, scale: LogScale, is_truncated: bool) -> Table: ...


def format_exp(log_value: Any, log_se: Any) -> str:
    """Return exp(`log_value`) with its delta-method error, even beyond the range of float64."""
    log_value, log_se = float(log_value), float(log_se)
    exponent = 0
    if _MAX_FIXED_POINT_LOG < abs(log_value) < math.inf:
        exponent = math.floor(log_value / math.log(10) + _MANTISSA_ROUNDING)
    mantissa = math.exp(log_value - exponent * math.log(10))
    power = f"e{exponent:+d}" if exponent else ""
    if not mantissa * log_se:
        return f"{mantissa:.4g}{power}"
    if log_se > _MAX_ADDITIVE_SE:
        return f"{float(f'{mantissa:.2g}'):g}{power} ×/÷ {format_exp(log_se, 0)}"
    text = formatting.format_with_error(mantissa, mantissa * log_se)
    return f"({text}){power}" if exponent else text


def format_probability(log_prob: Any, log_prob_se: Any) -> str:
    if log_prob > math.log(_MAX_PRINTED_PROBABILITY):
        return f"> {_MAX_PRINTED_PROBABILITY}"
    return format_exp(log_prob, log_prob_se)


def to_named_frame(result: Any, columns: tuple[str, ...], index_name: str) -> Any:
    """Return a data frame whose index, or its last level for a batch, is `result.names`."""
    frame = formatting.to_data_frame({name: getattr(result, name) for name in columns})
    pandas = import_optional("pandas", "pandas")
    names = pandas.Index(result.names, name=index_name, tupleize_cols=False)
    if np.ndim(result.se) == 1:
        return frame.set_axis(names)
    levels = [*frame.index.levels[:-1], names]
    index_names = [*frame.index.names[:-1], index_name]
    return frame.set_axis(pandas.MultiIndex(levels, frame.index.codes, names=index_names))
