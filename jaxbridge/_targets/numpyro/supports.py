"""Inspect and compare the supports of sites."""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.core import Tracer
from numpyro.distributions import constraints

from ..._backend.dispatch import is_traced
from ..._backend.private_models import is_in_scan
from ..._core.constraints import is_circular, is_simplex
from ..normalization.structure import Support

WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)


def unwrap_distribution(distribution: Any) -> Any:
    """Return a distribution without its plates, event axes and masks."""
    while isinstance(distribution, WRAPPERS):
        distribution = distribution.base_dist
    return distribution


def get_base_constraint(support: Any) -> Any:
    """Return a support without its event axes."""
    return support.base_constraint if isinstance(support, constraints.independent) else support


def is_real(support: Any) -> bool:
    """Return whether a support is unconstrained."""
    return get_base_constraint(support) is constraints.real


def get_bounds(support: Any) -> tuple[Any, Any]:
    """Return the lower and upper bound of each element, with None for a missing one."""
    base = get_base_constraint(support)
    return getattr(base, "lower_bound", None), getattr(base, "upper_bound", None)


def contains_support(outer: Any, inner: Any) -> bool | None:
    """Return whether `inner` is a subset of `outer`, or None if that depends on traced bounds."""
    outer, inner = get_base_constraint(outer), get_base_constraint(inner)
    if outer is inner or is_real(outer):
        return True
    if not (_is_box(outer) and _is_box(inner)):
        return isinstance(outer, type(inner)) or isinstance(inner, type(outer))
    result: bool | None = True
    pairs = zip(get_bounds(outer), get_bounds(inner), strict=True)
    for sign, (limit, bound) in zip((-1, 1), pairs, strict=True):
        if limit is None or limit is bound:
            continue
        if isinstance(limit, Tracer) and bound is None:
            return False
        if isinstance(limit, Tracer) or isinstance(bound, Tracer):
            result = None
        elif np.any(sign * np.subtract(limit, sign * math.inf if bound is None else bound) < 0):
            return False
    return result


def get_site_support(site: dict[str, Any]) -> Any:
    """Return the support of a site in a trace, with bounds that broadcast against its value."""
    if not is_in_scan(site):
        return site["fn"].support
    ndim = jnp.ndim(site["value"])

    def align_bound(bound: Any) -> Any:
        # `scan` stacks each step's bound along the first axis, whatever the shape of the value.
        return jnp.expand_dims(bound, range(1, 1 + ndim - bound.ndim)) if np.ndim(bound) else bound

    return jax.tree.map(align_bound, site["fn"].support)


def describe_support(support: Any) -> Support:
    """Return the name of a support, and whether it has a finite volume."""
    base, (lower, upper) = get_base_constraint(support), get_bounds(support)
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(base).__name__.lstrip("_")).lower()
    name = name.removeprefix("softplus ").removesuffix(" vector")
    if _is_box(support) and not is_traced(support):
        bounds = (-math.inf if lower is None else lower, math.inf if upper is None else upper)
        return Support.from_bounds(*bounds)
    is_correlation = name.startswith("corr")
    is_interval = lower is not None and upper is not None
    return Support(name, is_interval or is_correlation or is_simplex(base) or is_circular(base))


def _is_box(support: Any) -> bool:
    return is_real(support) or any(bound is not None for bound in get_bounds(support))
