"""The structure of a model's prior, and the rule that tells prior terms from likelihood terms."""

import enum
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._backend.dispatch import is_traced


class Source(enum.IntEnum):
    """The strongest evidence of data among the values that a term is computed from."""

    LITERAL = 0
    SCALAR = 1
    """A scalar argument, which may be a datum or a hyperparameter."""
    ARRAY = 2
    OBSERVED = 3


class Role(enum.Enum):
    PRIOR = "prior"
    LIKELIHOOD = "likelihood"
    CONSTANT = "constant"
    """Possibly a restriction's own constant, which may depend on hyperparameters."""


class Term(NamedTuple):
    """A factor, a potential, or an observed site whose value depends on a latent variable."""

    name: str
    variables: frozenset[str]
    smooth_variables: frozenset[str]
    """Those in which it is not piecewise constant; for an observed site, those in its value."""
    source: Source
    is_density: bool = False
    """Whether it is an observed site."""


class Support(NamedTuple):
    """The support of a flat variable, in words that do not depend on the library."""

    name: str
    is_bounded: bool = False

    @classmethod
    def from_bounds(cls, lower: Any, upper: Any) -> Support:
        name = f"from {np.min(lower):g} to {np.max(upper):g}"
        return cls(name, bool(np.isfinite(lower).all() and np.isfinite(upper).all()))


class PriorStructure(NamedTuple):
    """The default describes a model with only normalised priors and likelihood terms."""

    terms: tuple[Term, ...] = ()
    parents: Mapping[str, frozenset[str]] = {}
    """The latent variables in the distribution of each latent variable."""
    flat: Mapping[str, Support] = {}
    """The variables with no density of their own."""
    custom: Mapping[str, Support] = {}
    """The variables with a user's density and no sampler."""
    imputed: frozenset[str] = frozenset()
    """The variables whose density is in the likelihood, or in a reparametriser's factors."""
    unsampled: frozenset[str] = frozenset()
    """Other variables for which `sample_forward` is not exact."""
    unverified: Mapping[str, str] = {}
    """The variables whose density must be tested against their sampler, with labels."""
    included_log_mass: Mapping[str, float] = {}
    """The exact log integrals by which the target's density is normalised already."""
    has_observations: bool = True

    def find_ancestors(self, names: Iterable[str]) -> set[str]:
        """Return these variables, and all that their priors depend on."""
        found, pending = set(), list(names)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += self.parents.get(name, ())
        return found


def classify_value(value: Any, is_indicator: bool) -> Source:
    """Return the evidence of data in an argument, or in a constant array, that a term reads."""
    if np.size(value) <= 1:
        return Source.SCALAR
    if is_indicator and not is_traced(value):
        elements = np.unique(np.asarray(value))
        if len(elements) == 1 or np.isin(elements, (-np.inf, -1, 0, 1, np.inf)).all():
            return Source.SCALAR  # a repeated bound, a mask or a matrix of contrasts
    return Source.ARRAY


def is_observed_extreme(value: Any, observed: Iterable[Any]) -> bool:
    """Return whether `value` is a scalar equal to the minimum or maximum of an observed array."""
    scalar = _select_finite(value) if np.size(value) == 1 else []
    # These bounds are common in priors, and equal the extremes of counts and binary data.
    if not len(scalar) or scalar[0] in (-1, 0, 1):
        return False
    return any(scalar[0] in (x.min(), x.max()) for x in map(_select_finite, observed) if x.size)


def _select_finite(value: Any) -> np.ndarray:
    """Return the finite elements in float32, the coarser precision. A tracer has none."""
    if is_traced(value) or not jnp.issubdtype(getattr(value, "dtype", float), np.number):
        return np.empty(0)
    with np.errstate(over="ignore"):
        array = np.asarray(value, np.float32)
    return array[np.isfinite(array)]


def assign_roles(structure: PriorStructure, declared: Mapping[str, Role]) -> dict[Term, Role]:
    """Return the role of each term, or raise if the model does not determine one."""
    has_data = structure.has_observations or any(
        declared.get(term.name) is Role.LIKELIHOOD
        or (term.smooth_variables and term.source >= Source.ARRAY)
        for term in structure.terms
    )
    roles = {
        term: declared.get(term.name) or _infer_role(term, structure.flat, has_data)
        for term in structure.terms
    }
    indicators = (t for t, role in roles.items() if role is Role.PRIOR and not t.smooth_variables)
    restricted = structure.find_ancestors(name for term in indicators for name in term.variables)
    for term, role in roles.items():
        if role is None and term.smooth_variables and term.variables < restricted:
            roles[term] = Role.CONSTANT
    if names := [term.name for term, role in roles.items() if role is None]:
        raise ValueError(
            f"The term {', '.join(names)} could be part of the prior, which would then be "
            "renormalised, or part of the likelihood, and logml differs between the two. Declare "
            f"it with target.declare_terms(prior={names}) or "
            f"target.declare_terms(likelihood={names})."
        )
    for term, role in roles.items():
        if role is Role.PRIOR and (names := sorted(term.variables & structure.imputed)):
            raise ValueError(
                f"The term {term.name} restricts {', '.join(names)}, which is imputed or "
                "reparametrised and has no prior of its own to renormalise. Use a truncated "
                f"distribution, or call target.declare_terms(likelihood={[term.name]})."
            )
    return {term: role for term, role in roles.items() if role}


def _infer_role(term: Term, flat: Mapping[str, Support], has_data: bool) -> Role | None:
    if term.source is Source.ARRAY and term.variables and not term.smooth_variables:
        return None  # An indicator's array may hold observations, or bounds or covariates.
    if term.source >= Source.ARRAY:
        return Role.LIKELIHOOD
    if not term.variables:
        return Role.CONSTANT
    if not term.smooth_variables:
        return Role.PRIOR
    if supports := [flat[name].name for name in term.smooth_variables if name in flat]:
        is_ordered = any("ordered" in support for support in supports)
        return Role.PRIOR if has_data or term.is_density or is_ordered else Role.LIKELIHOOD
    return Role.LIKELIHOOD if term.source is Source.SCALAR and not has_data else None
