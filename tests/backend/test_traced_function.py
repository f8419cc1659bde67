"""A traced function computes what the Python function does, in either precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from jax.scipy import special

from jaxbridge._backend.analysis import estimate_cost
from jaxbridge._backend.traced_function import call_compiled, trace_function

POINT = np.array([0.3, 1.2, 2.5])


def build_custom_jvp(scale):
    function = jax.custom_jvp(lambda x: lax.stop_gradient(scale * jnp.sin(x)))
    function.defjvps(lambda tangent, _, x: scale * jnp.cos(x) * tangent)
    return function


def build_custom_vjp(scale):
    function = jax.custom_vjp(lambda x, index: lax.stop_gradient(scale * x[index] ** 2))
    function.defvjp(
        lambda x, index: (function(x, index), (x, index)),
        lambda saved, cotangent: (2 * scale * cotangent * saved[0] * jnp.eye(3)[saved[1]], None),
    )
    return function


def scan_rows(x, c):
    carry, stacked = lax.scan(lambda total, row: (c * total + row, total * x[0]), x[1], x)
    return carry + stacked.sum()


def scale_in_place(x, c):
    values = jax.new_ref(x)
    values[0] *= c
    return values[...].sum()


DIFFERENTIABLE = {
    "arithmetic": lambda x, c: (c * x**2.0 + x**0.5 + x**c + special.xlogy(c, x)).sum(),
    "jitted closure": lambda x, c: jax.jit(lambda y: (y * np.full(3, c) + c).sum())(x),
    "scan": scan_rows,
    "cond": lambda x, c: lax.cond(x[0] < 1, lambda: c * x[1], lambda: x[2]),
    "checkpoint": lambda x, c: jax.checkpoint(lambda y: jnp.sin(c * y).sum())(x),
    "custom_jvp": lambda x, c: build_custom_jvp(c)(x).sum(),
    "custom_vjp": lambda x, c: build_custom_vjp(c)(x, 1),
    "solve": lambda x, c: jnp.linalg.solve(jnp.diag(x) + c, x).sum(),
    "scatter": lambda x, c: jnp.square(x.at[np.array([1, 1])].add(c * x[0])).sum(),
    "interp": lambda x, c: jnp.interp(x, jnp.arange(4.0), c * jnp.arange(4.0) ** 2).sum(),
    "fft": lambda x, c: jnp.abs(jnp.fft.fft(c * x)).sum(),
    "odeint": lambda x, c: odeint(lambda y, _, k: -c * k * y, 1.0, jnp.arange(2.0), x[0]).sum(),
}
FUNCTIONS = DIFFERENTIABLE | {
    "ref": scale_in_place,
    "while": lambda x, c: lax.while_loop(lambda y: y < 9 * c, lambda y: y + c * x[1], x[0]),
    "callback": lambda x, c: jax.pure_callback(
        lambda y: np.float32(c * np.sin(y)), np.float32(0), x[0], vmap_method="sequential"
    ),
    "float32 carry": lambda x, c: lax.scan(lambda t, y: (t + c * y, None), np.float32(0), x)[0],
    "fixed key": lambda x, c: c * x @ jax.random.normal(jax.random.key(0), (3,)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_match_in_both_precisions_and_new_constants_do_not_compile(name, compilations):
    def evaluate(constant):
        return call_compiled(lambda x: FUNCTIONS[name](x, constant), POINT)

    evaluate(1.7)
    compilations.clear()
    result = evaluate(1.3)
    assert not compilations
    expected = FUNCTIONS[name](jnp.asarray(POINT), 1.3)
    np.testing.assert_allclose(result, expected, rtol=1e-5)
    traced = trace_function(lambda x: FUNCTIONS[name](x, 1.3), POINT)
    batched = jax.jit(jax.vmap(traced.to_float32()))(np.stack([POINT, POINT]))
    np.testing.assert_allclose(batched, expected, rtol=1e-5)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_match_in_both_precisions(name):
    def function(x):
        return DIFFERENTIABLE[name](x, 1.3)

    traced, expected = trace_function(function, POINT), jax.jit(jax.grad(function))(POINT)
    for variant in (traced, traced.to_float32()):
        np.testing.assert_allclose(jax.jit(jax.grad(variant))(POINT), expected, 1e-4, 1e-6)


def test_float32_constants_are_combined_in_float64():
    count = jnp.array(10**6)
    result = call_compiled(lambda x: special.gammaln(count + 1) - special.gammaln(count) + x, 0.0)
    assert result == pytest.approx(np.log(10**6), rel=1e-6)


def test_cost_excludes_work_on_constants():
    design = np.ones((1000, 3))
    traced = trace_function(lambda x: (jnp.exp(design) @ x).sum(), POINT)
    cost = estimate_cost(traced.program)
    assert cost.max_array_size == 1000 and 1000 < cost.num_operations < 2000
