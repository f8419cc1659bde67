"""Densities with large gathers and scatters equal their unrewritten forms."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbridge._backend.traced_function import trace_function

NUM_OBSERVATIONS, NUM_GROUPS, NUM_POINTS = 1100, 10, 16
_RNG = np.random.default_rng(0)
GROUP = _RNG.integers(NUM_GROUPS, size=NUM_OBSERVATIONS)
DESIGN = _RNG.normal(size=(NUM_OBSERVATIONS, 2))


def crossed(x):
    logit = x[GROUP, 0] * jnp.exp(x[0, 1]) + x[GROUP[::-1], 1] + DESIGN @ x[1]
    return jnp.where(DESIGN[:, 0] > 0, jax.nn.log_sigmoid(logit), -(logit**2)).mean()


def slopes(x):
    return jnp.tanh((x[GROUP] * DESIGN).sum(1)).mean() + (x[GROUP] ** 2).mean(0) @ x[0]


def segments(x):
    totals = jax.ops.segment_sum(jnp.sin(DESIGN @ x[0]), GROUP, NUM_GROUPS)
    return (totals * x[:, 1]).mean()


def matrix_index(x):
    return jax.nn.logsumexp(x[:, 0][GROUP.reshape(20, -1)] * DESIGN[:55, 0], axis=0).mean()


@pytest.mark.parametrize("function", [crossed, slopes, segments, matrix_index])
def test_batched_gather_matches_unrewritten_values_and_gradients(function, precision):
    points = np.random.default_rng(1).normal(size=(NUM_POINTS, NUM_GROUPS, 2)).astype(precision)
    points[:3, 0, 0] = np.nan, np.inf, -np.inf
    traced = trace_function(function, points[0])
    traced = traced.to_float32() if precision == "float32" else traced
    evaluate = jax.vmap(jax.value_and_grad(traced))
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(lambda rows: jax.lax.map(jax.value_and_grad(function), rows))(points)
    nested = jax.jit(jax.vmap(evaluate))(points.reshape(2, -1, NUM_GROUPS, 2))
    tolerance = 1e-4 if precision == "float32" else 1e-11
    for actual in (jax.jit(evaluate)(points), nested):
        for left, right in zip(actual, expected, strict=True):
            np.testing.assert_allclose(left.reshape(right.shape), right, tolerance, tolerance)


@pytest.mark.optimised
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="The rewrite is only for a CPU.")
def test_compiled_gradient_stores_no_array_with_the_batch_axis_first():
    points = np.zeros((NUM_POINTS, NUM_GROUPS), np.float32)
    traced = trace_function(lambda x: jnp.sin(x[GROUP] * x[0] + DESIGN[:, 0]).sum(), points[0])
    text = jax.jit(jax.vmap(jax.grad(traced))).lower(points).compile().as_text()
    shapes = re.findall(r"= f64\[(\d+,\d+)\]", text[text.index("ENTRY") :])
    assert f"{NUM_OBSERVATIONS},{NUM_POINTS}" in shapes
    assert f"{NUM_POINTS},{NUM_OBSERVATIONS}" not in shapes
