"""Validate values against their supports only where that changes the density.

NumPyro validates every value, or none. Validation is slow, and its tolerances reject valid float32
simplices and matrices. But an observation can lie outside its support.
"""

import copy
import types
from typing import Any

import numpyro.distributions as dist
from numpyro.distributions.util import validate_sample
from numpyro.primitives import Messenger

from ..._backend.private_models import set_validate_args
from .priors import is_builtin
from .supports import WRAPPERS, is_real


class ValidateSupport(Messenger):
    """Give density zero to observations outside their support, and skip other validation."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and getattr(msg["fn"], "support", None) is not None:
            validate_support = msg["is_observed"] or msg["fn"].support.is_discrete
            msg["fn"] = set_support_validation(msg["fn"], validate_support)


def set_support_validation(distribution: Any, validate_support: bool) -> Any:
    """Return a copy that validates values against its support only if `validate_support`."""
    result = copy.copy(distribution)  # the model may use the original again
    if isinstance(result, WRAPPERS):
        result.base_dist = set_support_validation(result.base_dist, validate_support)
        return result
    # Outside the real line the density is NaN or zero in any case.
    validate_support = validate_support and not is_real(result.support)
    set_validate_args(result, validate_support)
    if is_builtin(type(result)):
        for name, part in vars(distribution).items():
            if isinstance(part, dist.Distribution) and is_real(part.support):
                setattr(result, name, set_support_validation(part, False))
    elif validate_support:
        result.log_prob = types.MethodType(validate_sample(type(result).log_prob), result)
    return result
