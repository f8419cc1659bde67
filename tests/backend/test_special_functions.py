"""The replacements of special functions equal SciPy's and JAX's, at special values too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import betaln, digamma, gammaln
from scipy import special

from jaxbridge._backend.analysis import iterate_instructions
from jaxbridge._backend.compilation import compile_function
from jaxbridge._backend.traced_function import trace_function

IS_CPU = jax.default_backend() == "cpu"
replaces_betaln = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Its betaln is kept.")
SPECIAL = np.array([np.nan, -np.inf, np.inf, 1, 2, -1, -3, -1e30, 1e-37, 1e30, 3e38])
_RNG = np.random.default_rng(0)
VALUES = np.concatenate(
    [SPECIAL, [0.0, -0.0], _RNG.uniform(-30, 30, 2**15), np.exp(_RNG.uniform(-40, 40, 2**15))]
).astype(np.float32)
"""Enough elements to be rewritten."""


@pytest.mark.optimised
@pytest.mark.skipif(not IS_CPU, reason="The rewrite is only for a CPU.")
@pytest.mark.parametrize(
    ("function", "reference"), [(gammaln, special.gammaln), (digamma, special.digamma)]
)
def test_large_gamma_function_is_correctly_rounded_and_keeps_special_values(
    function, reference, precision
):
    points = VALUES.astype(precision)
    evaluate = jax.jit(trace_function(lambda x: function(x), points).to_float32())
    actual, count = np.asarray(evaluate(points)), len(SPECIAL)
    np.testing.assert_allclose(actual[:count], function(VALUES[:count]), rtol=1e-6, atol=1e-6)
    expected = reference(VALUES[count:].astype(float))
    np.testing.assert_allclose(actual[count:], expected, rtol=1e-7, atol=1e-9)
    assert "gamma" not in evaluate.lower(points).as_text()


@pytest.mark.optimised
def test_large_softplus_matches_float64_with_derivatives(precision):
    points = np.concatenate([SPECIAL, np.linspace(-80, 80, 2**16)]).astype(precision)
    traced = trace_function(lambda x: jax.nn.softplus(x), points)
    compiled = jax.jit(traced.to_float32() if precision == "float32" else traced)
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp(points.astype(float), 0)
    tolerance = 4 * np.finfo(precision).eps
    np.testing.assert_allclose(compiled(points), expected, rtol=tolerance)
    assert ("log_plus_one" in compiled.lower(points).as_text()) != IS_CPU
    actual, expected = (
        jax.jit(jax.grad(lambda x, f=function: jax.grad(lambda y: f(y).sum())(x).sum()))(points)
        for function in (compiled, jax.nn.softplus)
    )
    # JAX 0.11 differentiates through x - softplus(x), which magnifies the last bit.
    np.testing.assert_allclose(actual, expected, atol=16 * tolerance)


def test_large_log1p_of_unbounded_argument_is_unchanged():
    points = np.linspace(-20, 20, 2**16, dtype=np.float32)
    actual = compile_function(lambda x: jnp.log1p(jnp.exp(-x)))(points)
    np.testing.assert_allclose(actual, np.logaddexp(0, -points), rtol=1e-5)


def count_instructions(traced):
    return sum(1 for _ in iterate_instructions(traced.program))


@replaces_betaln
def test_betaln_is_one_instruction_and_matches_jax(precision):
    grid = [np.nan, -np.inf, -100.5, -3, -2.5, -1, -0.5, 0, 2**-9, 0.5, 1, 2, 3, 19.5, 20, 1e3]
    grid = np.array([*grid, 1e15, 1e30, np.inf], precision)
    traced = trace_function(lambda a, b: betaln(a, b), grid[:, None], grid[None])
    assert count_instructions(traced) == 1
    with jax.enable_x64(True):
        expected = betaln(grid[:, None].astype(float), grid[None].astype(float))
    function = traced.to_float32() if precision == "float32" else traced
    actual = jax.jit(function)(grid[:, None], grid[None])
    tolerance = 2e-7 if precision == "float32" else 1e-12
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=1e-12)


@replaces_betaln
def test_betaln_has_exact_first_and_second_derivatives(precision):
    points = np.array([[0.3, 2], [5, 5], [19.9, 20.1], [1e3, 0.5], [40, 40]], precision)
    traced = trace_function(lambda x: betaln(x[0], x[1]), points[0])
    gradient, hessian = jax.jit(jax.vmap(lambda x: (jax.grad(traced)(x), jax.hessian(traced)(x))))(
        points
    )
    exact = points.astype(float)
    total, tolerance = exact.sum(1, keepdims=True), 1e-5 if precision == "float32" else 1e-8
    np.testing.assert_allclose(gradient, special.psi(exact) - special.psi(total), rtol=tolerance)
    diagonal = special.polygamma(1, exact)[..., None] * np.eye(2)
    expected = diagonal - special.polygamma(1, total)[..., None]
    np.testing.assert_allclose(hessian, expected, rtol=tolerance)


def test_betaln_under_a_users_vmap_or_name_keeps_its_meaning():
    @jax.jit
    def _betaln(a, b):
        return a - b

    a, b = np.array([1, 2], np.float32), np.array([3, 5], np.float32)
    outer = trace_function(lambda a, b: jax.vmap(betaln, (0, None))(a, b), a, b)
    np.testing.assert_allclose(jax.jit(outer)(a, b), special.betaln(a[:, None], b), rtol=1e-6)
    np.testing.assert_allclose(trace_function(lambda a, b: _betaln(a, b), a, b)(a, b), a - b)
