"""Read a user's proposal: distributions as they are, and families to fit by moments."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._backend.dispatch import is_traced, jit
from ..._core.constraints import unconstrain_value
from ..._core.layout import Layout, format_key_path
from ..._core.target import PyTree, Target
from ..prior import TracedDistribution

# Each family's parameters from a mean and a variance.
_BY_MOMENTS = {
    "Normal": lambda m, v: (m, jnp.sqrt(v)),
    "Beta": lambda m, v: (m * (m * (1 - m) / v - 1), (1 - m) * (m * (1 - m) / v - 1)),
    "Gamma": lambda m, v: (m**2 / v, m / v),
    "InverseGamma": lambda m, v: (m**2 / v + 2, m * (m**2 / v + 1)),
    "LogNormal": lambda m, v: (jnp.log(m) - jnp.log1p(v / m**2) / 2, jnp.log1p(v / m**2) ** 0.5),
    "Dirichlet": lambda m, v: (m * ((m * (1 - m)).sum(-1) / v.sum(-1) - 1)[..., None],),
}


def make_placeholder_draws(proposal: Any) -> PyTree:
    """Return draws by chain that have the shapes of a proposal, for a target to check."""

    def make_zeros(path: tuple[Any, ...], part: Any) -> np.ndarray:
        if isinstance(_validate_distribution(part, format_key_path(path)), type):
            raise ValueError(
                f"The proposal {part.__name__} is a family, and fitting it needs draws. Pass the "
                "draws, or a distribution with its parameters."
            )
        return np.zeros((2, 2, *part.shape()))

    return jax.tree.map_with_path(make_zeros, _to_dict(proposal), is_leaf=_is_distribution)


def trace_user_proposal(
    proposal: Any, target: Target, values: PyTree, layout: Layout, key: jax.Array
) -> TracedDistribution:
    """Map independent distributions of the draws `values` to the unconstrained `layout`."""
    from ..._targets.numpyro.validation import set_support_validation

    distributions = _read_distributions(proposal, values, layout)

    def sample_position(key: jax.Array) -> PyTree:
        pairs = zip(distributions, jax.random.split(key, len(distributions)), strict=True)
        leaves = [jnp.asarray(part.sample(part_key), float) for part, part_key in pairs]
        unconstrained = target.unconstrain(layout.structure.unflatten(leaves))
        # An angle beyond ±π comes back wrapped, to a point where its density is another.
        restored = jax.tree.leaves(target.constrain(unconstrained)[0])
        num_wrapped = sum(
            (jnp.abs(after - before) > 1 + 1e-3 * jnp.abs(before)).sum()
            for before, after in zip(leaves, restored, strict=True)
        )
        return jax.tree.map(lambda leaf: jnp.where(num_wrapped, jnp.nan, leaf), unconstrained)

    def compute_log_prob(unconstrained: PyTree) -> jax.Array:
        position, total = target.constrain(unconstrained)
        for part, value in zip(distributions, jax.tree.leaves(position), strict=True):
            log_prob = set_support_validation(part, False).log_prob(value).sum()
            total += jnp.where(
                jnp.isnan(unconstrain_value(part.support, value)).any(), -jnp.inf, log_prob
            )
        return total

    return TracedDistribution.from_functions(target, sample_position, compute_log_prob, key)


def _read_distributions(proposal: Any, values: PyTree, layout: Layout) -> list[Any]:
    given = jax.tree.leaves_with_path(_to_dict(proposal), is_leaf=_is_distribution)
    parts = {
        format_key_path(path): _validate_distribution(part, format_key_path(path))
        for path, part in given
    }
    leaves = {format_key_path(path): leaf for path, leaf in jax.tree.leaves_with_path(values)}
    if len(parts) == len(leaves) == 1 and format_key_path(()) in (*parts, *leaves):
        parts = dict(zip(leaves, parts.values(), strict=True))
    if parts.keys() != leaves.keys():
        raise ValueError(
            f"The proposal is for {', '.join(parts) or 'nothing'}, but the parameters are "
            f"{', '.join(leaves)}. Pass a dict with one distribution for each."
        )
    return [
        _fit_distribution(parts[name], name, leaf, shape)
        for (name, leaf), shape in zip(leaves.items(), layout.shapes, strict=True)
    ]


def _to_dict(proposal: Any) -> Any:
    return dict(proposal) if isinstance(proposal, Mapping) else proposal


def _is_distribution(node: Any) -> bool:
    return hasattr(node, "log_prob")


def _validate_distribution(part: Any, name: str) -> Any:
    import numpyro.distributions as dist

    if any(part is getattr(dist, family) for family in _BY_MOMENTS):
        return part
    if isinstance(part, dist.Distribution) and not getattr(part.support, "is_discrete", False):
        return part
    kind = f"the class {part.__name__}" if isinstance(part, type) else f"a {type(part).__name__}"
    raise TypeError(
        f"The proposal for {name} is {kind}. Pass a continuous NumPyro distribution, or one of the "
        f"classes {', '.join(_BY_MOMENTS)} to fit to the draws."
    )


def _fit_distribution(
    part: Any, name: str, draws: Any, unconstrained_shape: tuple[int, ...]
) -> Any:
    """Return a distribution of the shape of one draw."""
    from numpyro.distributions import biject_to

    shape = draws.shape[2:]
    if isinstance(part, type):
        parameters, is_inside = _match_moments(draws, part)
        if not is_traced(is_inside) and not is_inside:
            raise ValueError(
                f"Some draws of {name} lie outside the support of {part.__name__}. Choose a family "
                "that covers the parameter's range, or leave proposal out."
            )
        part = part(*parameters, validate_args=False)
    batch = shape[: len(shape) - part.event_dim]
    try:
        part = part.expand(batch)
    except ValueError:
        batch = None
    if batch is None or part.shape() != shape:
        raise ValueError(
            f"The proposal for {name} has shape {part.shape()}, but one draw has shape {shape}. "
            "Give it that shape, or one that broadcasts to it."
        )
    num_proposed, num_expected = (
        math.prod(biject_to(part.support).inverse_shape(shape)),
        math.prod(unconstrained_shape),
    )
    if num_proposed != num_expected:
        raise ValueError(
            f"The proposal for {name} has {num_proposed} free dimensions, and the parameter has "
            f"{num_expected}. Use a distribution on the parameter's own support, "
            "such as Dirichlet for a simplex."
        )
    return part


@jit("family")
def _match_moments(draws: jax.Array, family: Any) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """Return a family's parameters, and whether its support holds the finite draws."""
    draws = jax.lax.stop_gradient(draws).astype(float)
    outside = jnp.isnan(unconstrain_value(family.support, draws)).any() & jnp.isfinite(draws).all()
    return _BY_MOMENTS[family.__name__](draws.mean((0, 1)), draws.var((0, 1))), ~outside
