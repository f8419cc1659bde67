"""Outputs that depend on no input have JAX's values, with no compilation where NumPy has a rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbridge._backend.traced_function import trace_function

TABLE = np.random.default_rng(0).lognormal(size=(4, 3)).astype(np.float32)
TABLE[0, 0] = 0.1
FUNCTIONS = {
    "standardized": lambda y: (y - y.mean(0)) / y.std(0),
    "elementwise": lambda y: jnp.log1p(jnp.abs(jnp.log(y))) * jnp.exp(y) + 1,
    "column": lambda y: jax.lax.slice(y, (1, 1), (4, 2), (2, 1)).squeeze(1),
    "reshape": lambda y: jax.lax.reshape(y, (12,), (1, 0)),
    "mask": lambda y: jnp.where(~jnp.isnan(y) & jnp.isfinite(y) & (jnp.arange(3) < 2), y, 0),
    "threshold": lambda y: (y > np.float64(0.1)) & (y == y),
    "integer quotient": lambda y: jax.lax.div((y * -9).astype(int), 2),
}


def get_fixed_output(function, table):
    traced = trace_function(lambda x: (jnp.sin(x), function(jnp.asarray(table))), np.float32(0))
    return traced.get_fixed_outputs([1])[0]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_fixed_output_with_rules_matches_jax_without_compiling(name, compilations):
    actual = get_fixed_output(FUNCTIONS[name], TABLE)
    assert not compilations
    np.testing.assert_allclose(actual, FUNCTIONS[name](jnp.asarray(TABLE)), atol=1e-5)


def test_fixed_output_without_rule_or_of_traced_data_matches_jax():
    np.testing.assert_array_equal(get_fixed_output(jnp.sort, TABLE), np.sort(TABLE))
    traced = jax.jit(lambda table: get_fixed_output(jnp.log, table))(TABLE)
    np.testing.assert_allclose(traced, np.log(TABLE), atol=1e-6)


def compute_scaled_normalizer(x, scale):
    return x * jnp.sqrt(scale) - jnp.log(2 * jnp.pi * jnp.square(scale)) / jnp.exp(scale)


@pytest.mark.parametrize("scale", [2.5, 0.0, -1.0, np.inf, np.nan])
def test_scalar_functions_of_constants_are_folded_to_the_same_values(scale, precision):
    x = np.array(1.5, precision)
    traced = trace_function(lambda x: compute_scaled_normalizer(x, scale), x)
    names = {instruction.primitive.name for instruction in traced.program.instructions}
    assert names.isdisjoint({"sqrt", "log", "exp", "div"})
    assert traced.program == trace_function(lambda x: compute_scaled_normalizer(x, 7.0), x).program
    expected = compute_scaled_normalizer(x, scale)
    np.testing.assert_allclose(traced(x), expected, rtol=10 * np.finfo(precision).eps)


def test_traced_scalar_is_not_folded_and_keeps_its_derivative(precision):
    def evaluate(scale):
        x = jnp.array(1.5)
        return trace_function(lambda x: compute_scaled_normalizer(x, scale), x)(x)

    expected = jax.grad(compute_scaled_normalizer, 1)(1.5, 2.5).item()
    assert jax.grad(evaluate)(2.5) == pytest.approx(expected, rel=1e-5)
