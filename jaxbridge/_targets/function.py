"""The target made of a JAX function, its arguments and its constraints."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._core.constraints import (
    Bounds,
    Circle,
    constrain_value,
    fit_circle,
    is_circular,
    unconstrain_value,
)
from .._core.layout import format_key_path, get_position_struct, restore_key_order
from .._core.target import Draws, PyTree, Target
from .._readers.registry import complete_draws, read_draws
from .bound_function import BoundFunction, check_args, trace_with_array_fallback


@dataclasses.dataclass(frozen=True)
class FunctionTarget(Target):
    """A log density on the constrained scale, with a constraint or None for each leaf of a draw."""

    function: BoundFunction
    constraints: list[Any]
    template: PyTree
    """Any pytree whose dicts have the key order in which the function receives a position."""

    def read(self, draws: Any, chain_axis: int | None) -> Draws:
        return Draws(read_draws(draws, chain_axis).values)

    def adapt(self, values: PyTree) -> Target:
        adapted = [
            fit_circle(leaf) if isinstance(constraint, Circle) else constraint
            for constraint, leaf in zip(self.constraints, jax.tree.leaves(values), strict=True)
        ]
        return dataclasses.replace(self, constraints=adapted)

    def unconstrain(self, position: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(position)
        return structure.unflatten(map(unconstrain_value, self.constraints, leaves, strict=True))

    def constrain(self, unconstrained: PyTree) -> tuple[PyTree, jax.Array]:
        leaves, structure = jax.tree.flatten(unconstrained)
        pairs = map(constrain_value, self.constraints, leaves, strict=True)
        values, log_jacobians = zip(*pairs, strict=True)
        return structure.unflatten(values), jnp.asarray(sum(log_jacobians))

    def log_density(self, unconstrained: PyTree) -> jax.Array:
        position, log_jacobian = self.constrain(unconstrained)
        position = restore_key_order(self.template, position)
        return _evaluate_function(self.function, position) + log_jacobian


def read_target(
    density: Target | Callable[..., Any],
    draws: Any,
    args: Any,
    chain_axis: int | None,
    constraints: PyTree,
    log_weights: Any = None,
) -> tuple[Target, Draws]:
    """Return the target and the draws that an estimator's arguments describe."""
    target, posterior = _bind_draws(density, draws, check_args(args), chain_axis, constraints)
    return target, complete_draws(posterior, draws, chain_axis, log_weights)


def _bind_draws(
    density: Any, draws: Any, args: tuple[Any, ...], chain_axis: int | None, constraints: PyTree
) -> tuple[Target, Draws]:
    if isinstance(density, Target):
        return density.refresh().pair(draws, chain_axis, args, constraints)
    for cls in inspect.getmro(type(density)):
        library = cls.__module__.partition(".")[0]
        if library in ("pymc", "bambi") and cls.__name__.endswith("Model"):
            raise TypeError(
                f"The first argument is a model, not a log density. Pass from_{library}(model)."
            )
    if not callable(density):
        raise TypeError(
            f"The first argument must be a log density function or a target, not "
            f"{type(density).__name__}. The order is (logdensity_fn, draws, key)."
        )
    draws = read_function_draws(draws, chain_axis, constraints)
    per_leaf = broadcast_constraints(constraints, get_position_struct(draws.values))
    return FunctionTarget(BoundFunction(density, args), per_leaf, draws.values), draws


def read_function_draws(source: Any, chain_axis: int | None, constraints: PyTree) -> Draws:
    """Read draws. Under constraints, drop the sampler's log density, which lacks their Jacobian."""
    draws = read_draws(source, chain_axis)
    return draws if constraints is None else Draws(draws.values)


def _evaluate_function(bound: BoundFunction, position: PyTree) -> jax.Array:
    """Return the user's log density as a scalar, or raise an error that names the cause."""
    try:
        result = trace_with_array_fallback(bound, lambda bound: bound(position))
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise TypeError(
            f"JAX cannot trace the log density ({type(error).__name__}). Write it with jax.numpy, "
            "with jnp.where in place of if and .to_numpy() on the columns of a table, or wrap it "
            "in jaxbridge.from_numpy."
        ) from error
    except Exception as error:
        if _has_sample_statements(bound.function):
            raise TypeError(
                "The first argument fails as a log density, and looks like a NumPyro model. Pass "
                "from_numpyro(model, ...), with the arguments that it was fitted with."
            ) from error
        if type(position) in (list, tuple):
            error.add_note(
                f"draws was read as {len(position)} parameters. If its elements are chains, pass "
                "chain_axis=0, and stack chains that have fewer draws than parameters in one array."
            )
        raise
    if not isinstance(result, ArrayLike) or np.size(result) != 1:
        raise ValueError(
            f"The log density must return a scalar for one draw, but for a draw of shape "
            f"{jax.tree.map(jnp.shape, position)} it returns {jax.tree.map(jnp.shape, result)}. "
            "Sum its terms. If the draws hold several chains, pass chain_axis. For a NumPyro "
            "model, pass from_numpyro(model, ...)."
        )
    if (dtype := jnp.result_type(result)).kind in "bc":
        raise TypeError(f"The log density must return a real number, not {dtype}.")
    return jnp.asarray(result, float).reshape(())


def _has_sample_statements(function: Any) -> bool:
    """Return whether a function's own code calls `numpyro.sample`."""
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    if "sample" not in names:
        return False
    import numpyro

    referenced = map(function.__globals__.get, names)
    return any(value is numpyro or value is numpyro.sample for value in referenced)


def broadcast_constraints(constraints: PyTree, position: PyTree) -> list[Any]:
    """Return one constraint for each leaf of a position, from a pytree prefix of it."""
    leaves = jax.tree.leaves_with_path(position)
    if constraints is None:
        return [None] * len(leaves)
    declared = jax.tree.leaves_with_path(constraints, is_leaf=_is_constraint)
    for prefix, _ in declared:
        if not any(_starts_with(path, prefix) for path, _ in leaves):
            raise ValueError(
                f"constraints has an entry {format_key_path(prefix)}, but the draws hold "
                f"{', '.join(format_key_path(path) for path, _ in leaves)}. Give constraints the "
                "structure of one draw; for the elements of one array, use "
                "jaxbridge.bounds(lower, upper)."
            )
    per_leaf = []
    for path, leaf in leaves:
        matches = (constraint for prefix, constraint in declared if _starts_with(path, prefix))
        per_leaf.append(_validate_constraint(next(matches, None), path, leaf.shape))
    return per_leaf


def _starts_with(path: tuple[Any, ...], prefix: tuple[Any, ...]) -> bool:
    return format_key_path(path[: len(prefix)]) == format_key_path(prefix)


def _is_constraint(node: Any) -> bool:
    return isinstance(node, Bounds) or hasattr(node, "event_dim")


def _validate_constraint(constraint: Any, path: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
    if constraint is None:
        return None
    subject = f"The constraint on {format_key_path(path)}"
    if isinstance(constraint, Bounds):
        for limit in (constraint.lower, constraint.upper):
            sizes = zip(np.shape(limit)[::-1], shape[::-1], strict=False)
            if np.ndim(limit) > len(shape) or any(a not in (1, b) for a, b in sizes):
                raise ValueError(
                    f"{subject} has bounds of shape {np.shape(limit)}, but one draw has shape "
                    f"{shape}. Give one bound, or one for each element."
                )
        return constraint

    import numpyro

    constraints = numpyro.distributions.constraints
    if not isinstance(constraint, constraints.Constraint) or constraint.is_discrete:
        raise TypeError(
            f"{subject} is {constraint!r}. Use a continuous constraint from "
            "numpyro.distributions.constraints, jaxbridge.bounds(lower, upper), or None."
        )
    if constraint.event_dim > len(shape):
        raise ValueError(
            f"{subject}, {constraint}, needs {constraint.event_dim} axes, but one draw has shape "
            f"{shape}. Put all its elements in one array."
        )
    if is_circular(constraint):
        return Circle(0.0)
    if isinstance(constraint, constraints.interval):
        return Bounds(constraint.lower_bound, constraint.upper_bound)  # allows infinite bounds
    try:
        numpyro.distributions.biject_to(constraint)
    except NotImplementedError:
        raise TypeError(
            f"{subject}, {constraint}, has no map to the real line in NumPyro. Write the density "
            "in coordinates that are unconstrained or bounded."
        ) from None
    return constraint
