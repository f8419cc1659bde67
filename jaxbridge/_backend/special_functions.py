"""Forms of the special functions in common likelihoods that XLA compiles or runs faster.

On a CPU it calls a scalar routine for each element of `lgamma` and `digamma`, and its `log1p`
evaluates two approximations. Formula numbers are those of Abramowitz and Stegun (1964).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .private_api import Literal

_MIN_SIZE = 2**16
"""Elements. On fewer, compiling the longer code costs more than it saves."""
_SHIFT = 6
"""Added to an argument, so that the asymptotic series are accurate to 1e-10."""
_MIN_ASYMPTOTIC_ARGUMENT = 20.0
"""From here on, Stirling's series is accurate to 1e-17."""
_BERNOULLI_NUMBERS = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66}
_SINE_SERIES = [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(8)]
"""sin(πr) / (πr) in powers of r², accurate to 1e-11 for |r| ≤ 1/2."""


def select_expansion(equation: Any, producers: dict[Any, Any]) -> Callable[..., jax.Array] | None:
    """Return a faster form of an equation, given the equation that defines each variable."""
    name = equation.primitive.name
    if name not in ("log1p", "lgamma", "digamma") or equation.outvars[0].aval.size < _MIN_SIZE:
        return None
    dtype = equation.outvars[0].aval.dtype
    if name == "log1p":
        is_bounded = _is_result_of(equation.invars[0], ("exp", "neg", "abs"), producers)
        return compute_unit_log1p if is_bounded and dtype in (np.float32, np.float64) else None
    if dtype == np.float32 and jax.enable_x64.value:
        return compute_lgamma if name == "lgamma" else compute_digamma
    return None


def _is_result_of(atom: Any, names: Sequence[str], producers: dict[Any, Any]) -> bool:
    for name in names:
        equation = None if isinstance(atom, Literal) else producers.get(atom)
        if equation is None or equation.primitive.name != name:
            return False
        atom = equation.invars[0]
    return True


def compute_unit_log1p(x: jax.Array, **_: Any) -> jax.Array:
    """Return log(1 + x) = 2 atanh(x / (2 + x)) for x in [0, 1], as `logaddexp` needs it."""
    # The ratio is at most 1/3, so each term is a ninth of the one before it.
    num_terms = math.ceil(np.finfo(x.dtype).nmant / math.log2(9))
    inverse = 1 / (2 + x)
    square = lax.square(x * inverse)
    series = _evaluate_polynomial([2 / (2 * k + 3) for k in range(num_terms - 1)], square)
    # Twice the ratio is x - x * ratio, which leaves the leading term free of rounding.
    return x - x * inverse * (x - square * series)


def compute_lgamma(x: jax.Array) -> jax.Array:
    """Return log |Γ(x)| of float32 values, computed in float64 (6.1.15, 6.1.17, 6.1.40)."""
    wide = x.astype(np.float64)
    is_reflected = wide <= 0
    z = lax.select(is_reflected, 1 - wide, wide)
    shifted, product = z + _SHIFT, math.prod(z + k for k in range(_SHIFT))
    stirling = (shifted - 0.5) * lax.log(shifted) - shifted + math.log(2 * math.pi) / 2
    stirling += _compute_stirling_remainder(shifted)
    sine = lax.abs(_compute_sine(wide - lax.round(wide)))
    result = stirling - lax.log(lax.select(is_reflected, product / sine, product))
    result = lax.select(is_reflected, -result, result).astype(x.dtype)
    result = lax.select((x == 1) | (x == 2), lax.full_like(x, 0), result)
    return lax.select(lax.abs(x) == np.inf, lax.abs(x), result)


def compute_digamma(x: jax.Array) -> jax.Array:
    """Return ψ(x) of float32 values, computed in float64 (6.3.5, 6.3.7, 6.3.18)."""
    wide = x.astype(np.float64)
    is_reflected = wide <= 0
    z = lax.select(is_reflected, 1 - wide, wide)
    numerator, denominator = 1.0, z  # of the sum of 1 / (z + k)
    for k in range(1, _SHIFT):
        numerator, denominator = numerator * (z + k) + denominator, denominator * (z + k)
    inverse = 1 / (z + _SHIFT)
    coefficients = [b / n for n, b in _BERNOULLI_NUMBERS.items()]
    series = inverse * (0.5 + inverse * _evaluate_polynomial(coefficients, inverse * inverse))
    result = lax.log(z + _SHIFT) - series - numerator / denominator
    offset = wide - lax.round(wide)
    reflected = result - math.pi * _compute_sine(0.5 - lax.abs(offset)) / _compute_sine(offset)
    reflected = lax.select(offset == 0, lax.full_like(wide, np.nan), reflected)
    result = lax.select(is_reflected, reflected, result).astype(x.dtype)
    return lax.select(x == np.inf, x, lax.select(x == 0, -1 / x, result))


def compute_betaln(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return log |B(a, b)| in float64 (6.2.2, 6.1.40).

    JAX's own has 800 operations, which take seconds to compile, to avoid needing float64.
    """
    a, b = (lax.convert_element_type(x, np.float64) for x in (a, b))
    is_ordered = a <= b
    small, large = jnp.where(is_ordered, a, b), jnp.where(is_ordered, b, a)
    total = a + b
    (log_a, log_b, log_total), poles = zip(*map(_compute_finite_lgamma, (a, b, total)), strict=True)
    # For large arguments the two lgammas cancel, so their series are subtracted term by term.
    is_asymptotic = jnp.minimum(large, total) >= _MIN_ASYMPTOTIC_ARGUMENT
    p, q = (jnp.where(is_asymptotic, x, _MIN_ASYMPTOTIC_ARGUMENT) for x in (small, large))
    log_ratio = p * (1 - lax.log(q)) - (p + q - 0.5) * lax.log1p(p / q)
    log_ratio += _compute_stirling_remainder(q) - _compute_stirling_remainder(p + q)
    asymptotic = jnp.where(is_ordered, log_a, log_b) + log_ratio
    result = jnp.where(is_asymptotic, asymptotic, log_a + log_b - log_total)
    pole_order = poles[0] + poles[1] - poles[2]
    result = jnp.where(pole_order == 0, result, pole_order * np.inf)
    limit = jnp.where(small > 0, -np.inf, np.inf)
    result = jnp.where(jnp.isinf(a) | jnp.isinf(b), limit, result)
    return jnp.where(jnp.isnan(a) | jnp.isnan(b) | (small == np.inf), np.nan, result)


def _compute_finite_lgamma(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return log |Γ(x)| and 0, or at a pole the log of its absolute residue and 1."""
    is_pole = (x <= 0) & (x == lax.floor(x))
    value = lax.lgamma(jnp.where(is_pole, 1 - x, x))
    return jnp.where(is_pole, -value, value), is_pole.astype(x.dtype)


def _compute_stirling_remainder(z: jax.Array) -> jax.Array:
    """Return log Γ(z) minus Stirling's approximation."""
    coefficients, inverse = [b / (n * (n - 1)) for n, b in _BERNOULLI_NUMBERS.items()], 1 / z
    return inverse * _evaluate_polynomial(coefficients, inverse * inverse)


def _compute_sine(r: jax.Array) -> jax.Array:
    """Return sin(πr) / π for |r| ≤ 1/2."""
    return r * _evaluate_polynomial(_SINE_SERIES, r * r)


def _evaluate_polynomial(coefficients: Sequence[float], x: jax.Array) -> Any:
    """Apply Horner's rule. The coefficients start with the constant."""
    result, *others = np.array(coefficients, x.dtype)[::-1]
    for coefficient in others:
        result = lax.add(lax.mul(result, x), coefficient)
    return result
