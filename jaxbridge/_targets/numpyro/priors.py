"""Reject priors that appear normalized but do not integrate to 1.

MCMC needs a density only up to a constant, so NumPyro fits these models without complaint.
"""

import inspect
from typing import Any

import numpy as np
import numpyro.distributions as dist
from jax.core import Tracer

from ..._backend.dispatch import is_traced
from ..._backend.private_models import NEUTRA_LATENT_SUFFIX, get_mask
from .supports import (
    WRAPPERS,
    contains_support,
    get_base_constraint,
    get_bounds,
    is_real,
    unwrap_distribution,
)

_MIXTURES = (dist.MixtureGeneral, dist.MixtureSameFamily)
_TRUNCATIONS = (
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
)
_NORMALIZATION_REMEDY = (
    "Use a distribution that is normalised there, such as TruncatedDistribution, or write the "
    "density with ImproperUniform and numpyro.factor."
)


def check_handlers(site: dict[str, Any]) -> None:
    """Raise if a handler masks or scales the prior of a latent site."""
    name = site["name"]
    # NeuTraReparam masks its base distribution, and adds the whole density back as factors.
    if is_masked(site["fn"]) and not name.endswith(NEUTRA_LATENT_SUFFIX):
        if name.endswith("_unobserved"):
            raise ValueError(
                f"The site {name} comes from obs_mask, which leaves a parameter with no prior for "
                "every observed element, so the integral is infinite. Drop the missing elements "
                "with .mask(observed), or sample only those in a site of their own, and fit again."
            )
        if site["fn"].support.is_discrete or not _is_wholly_masked(site["fn"]):
            raise make_masked_error(name)
    if site["scale"] is not None and not _is_one(site["scale"]):
        raise ValueError(
            f"The latent site {name} is under handlers.scale, which raises its prior and its "
            "Jacobian to a power, so they do not integrate to 1. Scale only observed sites, and "
            "fit again."
        )


def check_support(name: str, distribution: Any) -> None:
    """Raise if a continuous site's support is not the set that its prior is normalised on."""
    prior = unwrap_distribution(distribution)
    if not _has_builtin_attribute(prior, "log_prob") or isinstance(prior, dist.ImproperUniform):
        return
    builtin_class = next(filter(is_builtin, type(prior).__mro__))
    declared, builtin = distribution.support, inspect.getattr_static(builtin_class, "support")
    builtin = builtin.__get__(prior) if isinstance(builtin, property) else builtin
    is_exact = builtin_class is not dist.TransformedDistribution or _check_transforms(name, prior)
    is_overridden = "support" in vars(prior) or not _has_builtin_attribute(prior, "support")
    if is_overridden and is_exact and not _is_same_support(declared, builtin):
        raise ValueError(
            f"The support of the latent site {name} is overridden: it is "
            f"{_format_support(declared)}, but its prior is normalised on "
            f"{_format_support(builtin)}. {_NORMALIZATION_REMEDY}"
        )


def is_flat(distribution: Any) -> bool:
    """Return whether a latent site has no prior density of its own."""
    prior = unwrap_distribution(distribution)
    return is_masked(distribution) or isinstance(prior, dist.ImproperUniform)


def has_sampler(distribution: Any) -> bool:
    """Return whether a distribution and all its parts can be sampled."""
    prior = unwrap_distribution(distribution)
    methods = dist.Distribution.sample, dist.ImproperUniform.sample
    return type(prior).sample not in methods and all(map(has_sampler, _get_parts(prior)))


def is_plain(distribution: Any) -> bool:
    """Return whether a distribution is normalised on its support by construction."""
    prior = unwrap_distribution(distribution)
    parts = _get_parts(prior)
    if not is_builtin(type(prior)) or isinstance(prior, dist.Delta):
        return False
    if isinstance(prior, dist.TransformedDistribution):
        is_subclass = type(prior) is not dist.TransformedDistribution
        return is_plain(prior.base_dist) and (is_subclass or _check_transforms("", prior))
    if isinstance(prior, _MIXTURES):
        # A mixture takes its support from its first component.
        supports = [part.support for part in parts]
        is_shared = all(_is_same_support(support, prior.support) for support in supports)
        is_fixed = all(np.ndim(bound) == 0 for bound in get_bounds(supports[0]))
        return is_shared and is_fixed and all(map(is_plain, parts))
    return all(map(is_plain, parts)) and (not parts or isinstance(prior, _TRUNCATIONS))


def make_masked_error(name: str) -> ValueError:
    return ValueError(
        f"The latent site {name} is masked, so its prior does not integrate to 1. Mask only "
        "observed sites, or give the whole site its density later, with obs or a factor. If a flat "
        "prior is meant, write it as ImproperUniform."
    )


def _get_parts(prior: Any) -> list[Any]:
    """Return the distributions that a distribution was given to build on."""
    if isinstance(prior, dist.MixtureGeneral):
        return list(prior.component_distributions)
    names = "component_distribution", "base_dist"
    return [getattr(prior, name) for name in names if hasattr(prior, name)]


def is_builtin(cls: type) -> bool:
    """Return whether NumPyro itself defines a class."""
    return cls.__module__.startswith("numpyro.")


def _check_transforms(name: str, prior: Any) -> bool:
    """Raise if a transform drops prior mass. Return whether its codomain is the exact image."""
    image = prior.base_dist.support
    for transform in prior.transforms:
        if contains_support(transform.domain, image) is False:
            raise ValueError(
                f"The prior of the latent site {name} passes values on {_format_support(image)} to "
                f"{type(transform).__name__}, whose domain is {_format_support(transform.domain)}, "
                f"so it does not integrate to 1. {_NORMALIZATION_REMEDY}"
            )
        if not contains_support(image, transform.domain):
            return False
        image = transform.codomain
    return True


def _is_same_support(left: Any, right: Any) -> bool | None:
    return contains_support(left, right) and contains_support(right, left)


def _has_builtin_attribute(prior: Any, attribute: str) -> bool:
    return is_builtin(next(cls for cls in type(prior).__mro__ if attribute in vars(cls)))


def is_masked(distribution: Any) -> bool:
    has_masked_base = isinstance(distribution, WRAPPERS) and is_masked(distribution.base_dist)
    return has_masked_base or not _is_one(get_mask(distribution))


def _is_wholly_masked(distribution: Any) -> bool:
    if isinstance(distribution, WRAPPERS) and _is_wholly_masked(distribution.base_dist):
        return True
    mask = get_mask(distribution)
    return not isinstance(mask, Tracer) and not np.any(np.asarray(mask))


def _is_one(value: Any) -> bool:
    return not isinstance(value, Tracer) and bool(np.all(np.asarray(value) == 1))


def _format_support(support: Any) -> str:
    if is_real(support):
        return "the real line"
    base = get_base_constraint(support)
    return type(base).__name__.lstrip("_") if is_traced(support) else repr(base)
