"""Inclusion Bayes factors (Hinne, Gronau, van den Bergh and Wagenmakers 2020)."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from .._backend import formatting
from .._backend.dispatch import get_array_module
from .._estimate.printing import MAX_PRINTED_ROWS
from . import Comparison, check_comparison
from .printing import LogScale, Table, TabularResult, format_exp, format_probability, to_named_frame
from .probabilities import sum_subsets
from .terms import match_models, read_terms


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class InclusionBayesFactors(TabularResult):
    """The evidence for each term, averaged over models. The last axis follows `names`."""

    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    """The terms, in order of first appearance."""
    log_bf: jax.Array
    """The natural log of the posterior over the prior odds of the models with each term, against
    those without it. NaN if either set is empty."""
    se: jax.Array
    """The standard errors of `log_bf`."""
    prior: jax.Array
    """The prior probability of the models with each term: with `matched`, of the matched ones."""
    log_prob: jax.Array
    """The log of their posterior probability."""
    log_prob_se: jax.Array
    """The standard errors of `log_prob`."""
    matched: bool = dataclasses.field(metadata={"static": True})
    """Whether only matched models were compared."""

    @property
    def prob(self) -> Any:
        """The posterior inclusion probabilities."""
        return get_array_module(self).exp(self.log_prob)

    @property
    def prob_se(self) -> Any:
        """The standard errors of `prob`."""
        return self.prob * self.log_prob_se

    def to_pandas(self) -> Any:
        """Return a `pandas.DataFrame` whose index, or its last level for a batch, is the term."""
        return to_named_frame(self, ("log_bf", "se", "prior", "prob", "prob_se"), "term")

    def _build_table(self, scale: LogScale, is_truncated: bool) -> Table:
        def format_rows(index: tuple[int, ...]) -> list[tuple[str, ...]]:
            parts = (self.log_bf, self.se, self.prior, self.log_prob, self.log_prob_se)
            columns = (np.asarray(part)[index] for part in parts)
            return [
                (
                    name,
                    scale.format(log_bf, se),
                    format_exp(log_bf, se),
                    f"{prior:.3g}",
                    format_probability(*log_prob),
                )
                for name, log_bf, se, prior, *log_prob in zip(self.names, *columns, strict=True)
            ]

        header = ("term", f"{scale.name} BF", "inclusion BF", "prior", "probability")
        shape, max_elements = self.se.shape[:-1], MAX_PRINTED_ROWS if is_truncated else None
        rows, notes = formatting.tabulate_batch(header, shape, format_rows, max_elements)
        scope = "matched models, which alone count in the probabilities"
        notes.append(f"Compared over {scope if self.matched else 'all models'}.")
        if np.any(np.isnan(self.log_bf) & ~np.isnan(self.log_prob)):
            notes.append("A term has no Bayes factor if all compared models have it, or none does.")
        return Table(rows, notes)


def inclusion_bayes_factors(
    comparison: Comparison,
    terms: Mapping[Any, Iterable[str]] | None = None,
    *,
    matched: bool = False,
) -> InclusionBayesFactors:
    """Return each term's Bayes factor, of the models with it over those without it.

    Args:
        comparison: What `compare` returned. Its prior weights apply.
        terms: Each model's terms, by the model's name. An interaction is `"a:b"`, which equals
            `"b:a"`, and a group effect is `"1|g"` or `"a|g"`. A model from Bambi may be left out.
            A dict of booleans by term lists those that are True.
        matched: Whether to leave out the models with an interaction that contains the term, and
            the models that lack both the term and one of the terms that it contains.

    Raises:
        ValueError: If a model's terms are not known.

    Example:
        >>> import jaxbridge as jb
        >>> comparison = jb.compare({"null": 0.0, "a": 2.0, "b": -1.0, "both": 1.0})
        >>> terms = {"null": [], "a": ["a"], "b": ["b"], "both": ["a", "b"]}
        >>> jb.inclusion_bayes_factors(comparison, terms)
        term  log BF   inclusion BF  prior  probability
        a     2.0000   7.389         0.5    0.8808
        b     -1.0000  0.3679        0.5    0.2689
        Compared over all models.
    """
    check_comparison(comparison)
    spellings, has_term = read_terms(comparison, terms)
    masks = match_models(list(spellings), has_term) if matched else (has_term, ~has_term)
    xp = get_array_module(comparison)
    parts = (comparison.log_bf, comparison.se, comparison.prior)
    log_bf, se, prior = (xp.asarray(part, float) for part in parts)
    included, excluded, others = (sum_subsets(log_bf, se, prior, m) for m in (*masks, ~masks[0]))
    priors = [(prior[..., None, :] * mask).sum(-1) for mask in masks]
    is_defined = (priors[0] > 0) & (priors[1] > 0)
    log_priors = [xp.log(xp.where(is_defined, part, 1)) for part in priors]
    with np.errstate(invalid="ignore"):
        log_ratio = included.value - excluded.value - (log_priors[0] - log_priors[1])
        log_total = xp.logaddexp(included.value, others.value)
    return InclusionBayesFactors(
        tuple(map(str, spellings.values())),
        xp.where(is_defined, log_ratio, xp.nan),
        xp.where(is_defined, xp.hypot(included.se, excluded.se), xp.nan),
        priors[0],
        included.value - log_total,
        xp.exp(others.value - log_total) * xp.hypot(included.se, others.se),
        bool(matched),
    )
