"""Checks on an estimator's options and on the size of its input, before any work is done."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._backend.dispatch import is_traced, jit_or_numpy
from .._core.layout import Layout
from .._core.sample import PosteriorSample
from .._core.status import DiagnosticResult, select_first_failure
from .._core.target import Draws, Target
from .._diagnostics.thresholds import Check
from .._readers.limits import MAX_DRAWS, MAX_VALUES
from .._readers.limits import check_num_parameters as check_num_parameters

# The limits of docs/limits.md that the readers do not check.
MIN_DRAWS = 20
MAX_TEXTBOOK_PARAMETERS = 5_000
MAX_EVALS = 200_000_000
MIN_WEIGHT_ESS = 100
"""Of weighted draws. With fewer, one draw can hold over a tenth of the weight."""


def read_key(key: Any) -> jax.Array:
    """Return the library's own key for a JAX key, a raw key or an integer seed."""
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        return _convert_to_philox(np.array(divmod(int(key) % 2**64, 2**32), np.uint32))
    if isinstance(key, jax.Array | np.ndarray):
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            if key.shape == ():
                return _convert_to_philox(key)
        elif (key.shape == () and key.dtype.kind in "iu") or (key.shape, key.dtype) == ((2,), "u4"):
            return _convert_to_philox(key)
    shape = f" of shape {key.shape}" if hasattr(key, "shape") else ""
    raise TypeError(
        f"key must be one JAX key or an integer seed, not a {type(key).__name__}{shape}. For many "
        "keys, use jax.vmap."
    )


@jax.jit
def _convert_to_philox(key: Any) -> jax.Array:
    # Philox is faster than JAX's default to compile and to run. As it is another generator,
    # proposals stay independent of draws that were made with the very same key.
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = (
            jax.random.wrap_key_data(key, impl="threefry2x32") if key.ndim else jax.random.key(key)
        )
    key_data = jax.random.key_data(key).reshape(-1, 2).sum(0, dtype=jnp.uint32)
    return jax.random.wrap_key_data(key_data, impl="philox4x32")


def check_size(draws: Draws, is_textbook: bool = False) -> None:
    """Raise unless the number of draws and of parameters is within the stated limits."""
    num_draws = math.prod(jax.tree.leaves(draws.values)[0].shape[:2])
    num_parameters = Layout.from_draws(draws.values).size
    if num_draws < MIN_DRAWS:
        raise ValueError(
            f"There are too few draws: {num_draws}, of {num_parameters:,} parameters. At least "
            f"{MIN_DRAWS} are needed, and thousands are usual. The leading axis must count draws; "
            "if it counts chains, pass chain_axis=0."
        )
    if num_parameters == 0:
        raise ValueError(
            "The draws hold no parameters. With none, the marginal likelihood is the likelihood."
        )
    if is_textbook and num_parameters > MAX_TEXTBOOK_PARAMETERS:
        raise ValueError(
            f"There are {num_parameters:,} parameters, and the textbook methods, which fit a full "
            f'covariance, have a limit of {MAX_TEXTBOOK_PARAMETERS:,}. Use method="auto".'
        )


def check_draw_weights(sample: PosteriorSample, draws: Draws) -> PosteriorSample:
    """Return the sample, failed if it was resampled from weights with too small an ESS."""
    if draws.weight_ess is None:
        return sample
    return sample._replace(diagnostics=_check_weight_ess(draws.weight_ess, sample.diagnostics))


@jit_or_numpy()
def _check_weight_ess(ess: jax.Array, others: DiagnosticResult) -> DiagnosticResult:
    # It comes first, since copies of a few points fail other checks too.
    return select_first_failure(Check.ESS.evaluate(ess, threshold=MIN_WEIGHT_ESS), others)


def read_num_points(name: str, value: Any, minimum: int, num_dimensions: int) -> int:
    """Return a number of points, or raise unless it is whole and within the limits."""
    maximum = min(MAX_DRAWS, MAX_VALUES // num_dimensions)
    if not (
        isinstance(value, numbers.Real) and minimum <= float(value) <= maximum and value % 1 == 0
    ):
        raise ValueError(
            f"{name} is {value!r}. For {num_dimensions:,} parameters it must be a whole number "
            f"from {minimum} to {maximum:,}. For a smaller error than that gives, set target_se."
        )
    return int(float(value))


def read_prior_target(target: Any) -> Target:
    """Return the first argument of an estimator that samples the prior, or raise."""
    if not isinstance(target, Target):
        raise TypeError(
            f"This method samples the prior, so its first argument must be a target that holds "
            f"one, not a {type(target).__name__}. Make it with from_prior, from_numpyro, "
            "from_pymc or from_bambi."
        )
    return target.refresh()


def read_effort(target_se: Any, max_evals: Any) -> tuple[float | None, int | None]:
    """Return the options that set the effort as Python numbers, or raise."""
    if target_se is not None and not 0 < to_float(target_se) < math.inf:
        raise ValueError(f"target_se must be a positive number or None, not {target_se!r}.")
    if max_evals is not None and not 1 <= to_float(max_evals) <= MAX_EVALS:
        raise ValueError(
            f"max_evals must be None or a positive number up to the limit of {MAX_EVALS:,}, not "
            f"{max_evals!r}."
        )
    return target_se and float(target_se), max_evals and int(max_evals)


def to_float(value: Any) -> float:
    """Return a real scalar, such as another estimate's `se`, as a float, and otherwise NaN."""
    if isinstance(value, jax.Array | np.ndarray) and not value.ndim and not is_traced(value):
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) else math.nan
