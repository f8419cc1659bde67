"""A model target that works out, from its structure, what must be integrated to normalise it."""

import abc
import dataclasses
import functools
from collections.abc import Collection, Iterable
from typing import Self

import jax
import jax.numpy as jnp

from ..._backend.traced_function import call_compiled
from ..._core.prior_specification import PriorIntegral, PriorSpecification
from ..model import ModelTarget, Position
from .improper import find_improper_priors
from .ordering import sort_draw
from .structure import PriorStructure, Role, Term, assign_roles
from .validation import validate_densities

# The unconstrained values of improper hyperparameters at which the rest of the prior is integrated.
REFERENCE_VALUES = (0.0, 1.0)
# An order restriction on fewer elements keeps enough draws without sorting.
MIN_SORTED_SIZE = 3


@dataclasses.dataclass(frozen=True, repr=False)
class StructuredTarget(ModelTarget):
    """A model whose density is a sum of named parts: one for each latent variable and term."""

    declared: tuple[tuple[str, Role], ...] = dataclasses.field(
        default=(), kw_only=True, metadata={"static": True}
    )

    @property
    @abc.abstractmethod
    def term_names(self) -> Collection[str]:
        """The terms that can be declared."""

    @property
    @abc.abstractmethod
    def prior_structure(self) -> PriorStructure: ...

    @property
    @abc.abstractmethod
    def unconstrained_shapes(self) -> dict[str, tuple[int, ...]]: ...

    @abc.abstractmethod
    def evaluate_parts(self, unconstrained: Position, names: frozenset[str]) -> jax.Array:
        """Return the sum of these terms, and of these variables' log densities and Jacobians."""

    @abc.abstractmethod
    def evaluate_elements(self, unconstrained: Position, name: str) -> jax.Array:
        """Return one variable's part, summed over none of the leading axes that are independent."""

    @abc.abstractmethod
    def sample_forward(self, key: jax.Array) -> Position:
        """Draw a constrained position, ignoring terms. One with no sampler is arbitrary."""

    def declare_terms(
        self, *, prior: str | Iterable[str] = (), likelihood: str | Iterable[str] = ()
    ) -> Self:
        roles: dict[str, Role] = {}
        for role, names in ((Role.PRIOR, prior), (Role.LIKELIHOOD, likelihood)):
            for name in [names] if isinstance(names, str) else names:
                if name not in self.term_names:
                    raise ValueError(
                        f"{role.value} has the name {name!r}, but the model's terms are "
                        f"{[*self.term_names]}."
                    )
                if roles.setdefault(name, role) is not role:
                    raise ValueError(f"{name!r} is in both prior and likelihood. Choose one.")
        return dataclasses.replace(self, declared=tuple((dict(self.declared) | roles).items()))

    def check_prior(self) -> Self:
        """Return the target, or raise if a density fails its test. Estimators repeat the test."""
        validate_densities(self)
        return self

    def classify_terms(self) -> tuple[list[Term], dict[str, str], list[Term]]:
        """Return the terms of the proper prior, the improper priors, and the constant terms."""
        roles = assign_roles(self.prior_structure, dict(self.declared))
        constants = [term for term, role in roles.items() if role is Role.CONSTANT]
        terms = [term for term, role in roles.items() if role is Role.PRIOR]
        improper, terms = find_improper_priors(self, terms + [t for t in constants if t.variables])
        return terms, improper, constants

    def specify_prior(self) -> PriorSpecification:
        structure = self.prior_structure
        is_valid = validate_densities(self)
        terms, improper, constants = self.classify_terms()
        fixed = improper.keys() | structure.imputed
        subjects = {*structure.flat, *structure.custom} - fixed
        ancestors = structure.find_ancestors(subjects.union(*(term.variables for term in terms)))
        variables = frozenset(ancestors - fixed)
        integrals = ()
        if variables & self.shapes.keys():
            references = REFERENCE_VALUES if ancestors & fixed else REFERENCE_VALUES[:1]
            inexact = fixed | subjects | structure.unsampled
            build = functools.partial(self._build_integral, variables, terms)
            integrals = tuple(build(value, ancestors.isdisjoint(inexact)) for value in references)
        is_restricted = bool(terms or structure.included_log_mass or subjects & {*structure.flat})
        constant = None
        if constants and is_restricted:
            # A constant that depends on hyperparameters is part of the integral.
            outside = frozenset(term.name for term in constants if not term.variables)
            evaluate = functools.partial(self.evaluate_parts, names=outside)
            constant = call_compiled(lambda: evaluate(self.fill_position(0.0))) if outside else 0.0
        concerned = variables | structure.included_log_mass.keys()
        return PriorSpecification(
            improper=tuple(improper.items()),
            variables=tuple(name for name in self.shapes if name in concerned),
            terms=tuple(dict.fromkeys(term.name for term in terms + constants)),
            integrals=integrals,
            included_log_mass=sum(structure.included_log_mass.values()),
            constant=constant,
            is_presumed_normalized=not is_restricted,
            is_valid=is_valid,
        )

    def fill_position(self, value: float) -> Position:
        """Return the unconstrained position with this value in every element."""
        shapes = self.unconstrained_shapes
        return {name: jnp.full(shape, value, float) for name, shape in shapes.items()}

    def _build_integral(
        self, variables: frozenset[str], terms: list[Term], reference: float, can_sample: bool
    ) -> PriorIntegral:
        term_names = frozenset(term.name for term in terms)

        def select(position: Position) -> Position:
            return {name: value for name, value in position.items() if name in variables}

        def evaluate(position: Position, names: frozenset[str]) -> jax.Array:
            return self.evaluate_parts(self.fill_position(reference) | position, names)

        def sample(key: jax.Array) -> tuple[Position, jax.Array]:
            position = select(self.unconstrain(self.sample_forward(key)))
            if variables <= position.keys():
                return position, evaluate(position, term_names)
            return position, log_density(position) - evaluate(position, variables)  # discrete sites

        def sample_sorted(name: str, key: jax.Array) -> tuple[Position, jax.Array]:
            def evaluate_both(position: Position) -> tuple[jax.Array, jax.Array]:
                return evaluate(position, variables), evaluate(position, term_names)

            keys = jax.random.split(key)
            return sort_draw(evaluate_both, name, sample(keys[0])[0], keys[1])

        log_density = functools.partial(evaluate, names=variables | term_names)
        samplers = [sample]
        if variables <= self.shapes.keys() and not any(term.smooth_variables for term in terms):
            restricted = frozenset[str]().union(*(term.variables for term in terms))
            for name, shape in self.unconstrained_shapes.items():
                if name in restricted and shape[-1:] >= (MIN_SORTED_SIZE,):
                    samplers.insert(0, functools.partial(sample_sorted, name))
        return PriorIntegral(log_density, select, tuple(samplers) if can_sample else ())
