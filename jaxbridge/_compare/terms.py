"""The terms of model formulas, and the models that test each term."""

import functools
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from . import Comparison, convert_series, format_names

type Factors = frozenset[tuple[str, bool, str]]
"""A term. Each factor has its modelled parameter, whether it is a grouping factor, and its name."""

_FORMULA_OPERATOR = re.compile(r"[\w)]\s*[+*]\s*[\w(]")
_OPTIONAL_SPACE = re.compile(r"(?<!\w)\s+|\s+(?!\w)")  # `I(x ** 2)` equals `I(x**2)`
_INDICATOR = numbers.Real | np.bool
_EXAMPLE = '{"null": [], "full": ["a", "b", "a:b"]}'


def read_by_model(
    argument: str, value: Any, comparison: Comparison, requirement: str | None = None
) -> Mapping[Any, Any]:
    """Return an argument that maps model names to values. `requirement` words its `TypeError`."""
    value = {} if value is None else convert_series(argument, value)
    if not isinstance(value, Mapping):
        requirement = requirement or f"must be a dict by model name, not a {type(value).__name__}"
        raise TypeError(f"{argument} {requirement}.")
    if unknown := list(value.keys() - set(comparison.names)):
        raise ValueError(
            f"{argument} has the names {format_names(unknown)}, but the models are "
            f"{format_names(comparison.names)}."
        )
    return value


def read_terms(
    comparison: Comparison, terms: Mapping[Any, Iterable[str]] | None
) -> tuple[dict[Factors, str], np.ndarray]:
    """Return each distinct term with its first spelling, and a mask of shape (term, model)."""
    terms = read_by_model(
        "terms", terms, comparison, f"must map each model's name to its terms, as in {_EXAMPLE}"
    )
    spellings: dict[Factors, str] = {}
    model_terms = []
    for name, own_terms in zip(comparison.names, comparison.terms, strict=True):
        texts = _check_terms(name, terms[name]) if name in terms else own_terms
        if texts is None:
            raise ValueError(
                f"The terms of the model {name!r} are not known: only an estimate from Bambi "
                f"records them. Pass terms, as in {_EXAMPLE}."
            )
        model_terms.append([_parse_term(text) for text in texts])
        for factors, text in zip(model_terms[-1], texts, strict=True):
            spellings.setdefault(factors, text)
    if not spellings:
        raise ValueError(f"No model has a term. Pass terms, as in {_EXAMPLE}.")
    return spellings, _build_incidence(spellings, model_terms)


def match_models(terms: list[Factors], has_term: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the matched models with each term, and of those without it.

    Neither has an interaction that contains the term, and those without it have every term that it
    contains. That is the rule of bayestestR (Makowski, Ben-Shachar and Lüdecke 2019).
    """
    has_factor = _build_incidence(frozenset().union(*terms), terms).astype(float)
    is_within = (has_factor.T @ (1 - has_factor) == 0) & ~np.eye(len(terms), dtype=bool)
    lacks_higher = is_within @ has_term.astype(float) == 0
    has_all_lower = is_within.T @ (1.0 - has_term) == 0
    return lacks_higher & has_term, lacks_higher & has_all_lower & ~has_term


def _build_incidence(members: Iterable[Any], groups: Sequence[Iterable[Any]]) -> np.ndarray:
    """Return whether each member is in each group."""
    indices = {member: index for index, member in enumerate(members)}
    mask = np.zeros((len(indices), len(groups)), bool)
    for column, group in enumerate(groups):
        mask[[indices[member] for member in group], column] = True
    return mask


def _check_terms(name: Any, terms: Any) -> list[str]:
    if hasattr(terms, "items") and all(isinstance(x, _INDICATOR) for _, x in terms.items()):
        terms = [term for term, is_included in terms.items() if is_included]
    texts: Any = list(terms) if np.iterable(terms) and not isinstance(terms, str) else [None]
    if not all(isinstance(text, str) and text.strip() for text in texts):
        raise TypeError(
            f"terms[{name!r}] is {terms!r}. Pass a list of non-empty strings, as in {_EXAMPLE}."
        )
    if formula := next(filter(_is_formula, texts), None):
        raise ValueError(
            f"terms[{name!r}] has {formula!r}, which is a formula. List each of its terms, as in "
            f"{_EXAMPLE}."
        )
    return texts


@functools.lru_cache(maxsize=4096)
def _is_formula(text: str) -> bool:
    return bool(_FORMULA_OPERATOR.search(_mask_brackets(text)))


@functools.lru_cache(maxsize=4096)
def _parse_term(text: str) -> Factors:
    """Read `a:b`, a group effect `a|g` or `(a|g)`, or either after a parameter, as `sigma ~ a`."""
    *parameter, term = _split_term(_OPTIONAL_SPACE.sub("", text), "~")
    if re.fullmatch(r"\(_*\)", _mask_brackets(term)):
        term = term[1:-1]
    return frozenset(
        ("".join(parameter), index > 0, factor)
        for index, side in enumerate(_split_term(term, "|"))
        for factor in _split_term(side, ":")
    )


def _split_term(text: str, separator: str) -> list[str]:
    """Split at each separator that is outside all brackets."""
    matches = re.finditer(f"[^{separator}]+", _mask_brackets(text))
    return [text[match.start() : match.end()].strip() for match in matches]


def _mask_brackets(text: str) -> str:
    """Replace each character inside brackets by an underscore."""
    depth, characters = 0, []
    for character in text:
        depth -= character in ")]}"
        characters.append("_" if depth > 0 else character)
        depth += character in "([{"
    return "".join(characters)
