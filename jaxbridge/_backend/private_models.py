"""Every private API that the targets use. tests/backend/test_private_models.py tests each one.

Importing this module imports none of the modeling libraries.
"""

from collections.abc import Mapping
from typing import Any

# The logger on which JAX reports an exception in a `pure_callback`.
JAX_CALLBACK_LOGGER = "jax._src.callback"

# The suffixes of the sites that NumPyro's `NeuTraReparam` and `CircularReparam` add.
NEUTRA_LATENT_SUFFIX = "_shared_latent"
CIRCULAR_LATENT_SUFFIX = "_unwrapped"
CIRCULAR_FACTOR_SUFFIX = "_factor"
NEUTRA_FACTOR_SUFFIX = "_log_prob"
# The suffix of the param site that holds the initial weights of a Flax or Equinox module.
MODULE_PARAM_SUFFIX = "$params"

# The class names of PyMC's `Op`s for hurdle distributions and for `LKJCholeskyCov`.
HURDLE_OP = "_HurdleRV"
LKJ_CHOLESKY_COV_OP = "_LKJCholeskyCovRV"

# The entry that holds the key in the state of a random variable of PyTensor's JAX back end.
PYTENSOR_KEY_ENTRY = "jax_state"


def set_validate_args(distribution: Any, enabled: bool) -> None:
    """Set, in place, whether a NumPyro distribution's `log_prob` is -inf outside its support."""
    distribution._validate_args = enabled


def get_mask(distribution: Any) -> Any:
    """Return the mask of a NumPyro `MaskedDistribution`, or True for any other distribution."""
    return getattr(distribution, "_mask", True)


def is_in_scan(site: Mapping[str, Any]) -> bool:
    """Return whether a NumPyro site is in the body of a `scan`."""
    return "_scan_current_index" in site["infer"]


def is_control_flow_replay(message: Mapping[str, Any]) -> bool:
    """Return whether NumPyro is resending a site, stacked, after its `scan` has finished."""
    return message.get("_control_flow_done", False)


def format_jacobian_site_name(name: str) -> str:
    """Return the name of the factor in which `potential_energy` puts a site's log Jacobian."""
    return f"_{name}_log_det"


def has_model(kernel: Any) -> bool:
    """Return whether a NumPyro MCMC kernel was built from a model, not from a `potential_fn`."""
    return getattr(kernel, "_model", None) is not None


def get_default_transform(rv: Any) -> Any:
    """Return the transform that PyMC gives a random variable by default, or None."""
    from pymc.distributions.transforms import _default_transform

    return _default_transform(getattr(rv.owner.op, "core_op", rv.owner.op), rv)


def lacks_random_method(rv: Any) -> bool:
    """Return whether a PyMC variable is a `CustomDist` that was given no way to sample."""
    random = getattr(rv.owner.op, "_random_fn", None)
    return getattr(random, "__qualname__", "").startswith("default_not_implemented")
