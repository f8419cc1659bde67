"""Each small kernel runs in NumPy or compiled. The two must agree."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from normals import (
    assert_logml_close,
    gaussian_stage,
    log_gamma,
    log_gammas,
    normal,
    normals,
    raises_status,
)
from threadpoolctl import threadpool_info, threadpool_limits

import jaxbridge as jb
from jaxbridge._backend import arrays, blas, dispatch
from jaxbridge._numerics import two_sample_test


def test_dispatch_compiled_kernels_match_numpy(precision, monkeypatch):
    draws = log_gammas(coefficient=0.5)
    in_numpy = gaussian_stage(log_gamma, draws, keep=True)
    monkeypatch.setattr(dispatch, "MAX_NUMPY_ELEMENTS", 0)
    compiled = gaussian_stage(log_gamma, draws, keep=True)
    assert_logml_close(compiled, 0)
    for expected, actual in zip(*map(jax.tree.leaves, (in_numpy, compiled)), strict=True):
        assert isinstance(expected, jax.Array | float | int) and type(expected) is type(actual)
        assert np.asarray(expected).dtype == np.asarray(actual).dtype
        np.testing.assert_allclose(expected, actual, 0, 2e-3 if precision == "float32" else 1e-5)


def test_dispatch_new_shape_compiles_few_programs(compilations):
    assert_logml_close(jb.bridge(normal, normals(shape=(3, 701, 2)), 0, chain_axis=0), 0)
    assert 0 < len(compilations) <= 12  # A program is lowered and then compiled: two events.


TWO_CALLS_SCRIPT = """
import jax, jaxbridge as jb, numpy as np
def density(x):
    return -x @ x / 2
events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
for seed in range(2):
    events.clear()
    jb.bridge(density, np.random.default_rng(seed).normal(size=(1000, 2)), seed)
    print(sum(event.endswith("backend_compile_duration") for event in events))
"""


def test_dispatch_second_call_compiles_nothing():
    first, second = map(
        int, subprocess.check_output([sys.executable, "-c", TWO_CALLS_SCRIPT]).split()
    )
    assert first > 0 and second == 0


def test_buffer_large_max_evals_grows_on_demand(monkeypatch):
    capacities, update_slice = [], arrays.update_slice
    monkeypatch.setattr(
        "jaxbridge._estimators.bridge.direct.update_slice",
        lambda buffer, *rest: capacities.append(buffer.size) or update_slice(buffer, *rest),
    )
    estimate = gaussian_stage(log_gamma, log_gammas(), target_se=1.5e-4, max_evals=2e8, keep=True)
    assert_logml_close(estimate, 0, max_se=1.5e-4)
    assert min(capacities) < max(capacities) < 8 * estimate.num_evals
    assert np.isfinite(estimate.kept.log_proposal_at_proposals).all()


@pytest.mark.parametrize("width", [4, 8, 11])
def test_map_column_blocks_any_width_matches_single_call(width):
    points = normals(shape=(2, 5, width)).astype("float32")

    def sum_draws(points):
        return arrays.map_column_blocks(lambda part: part.sum(1), [points], 4)

    with arrays.use_numpy():
        np.testing.assert_allclose(sum_draws(points), points.sum(1), atol=1e-5)
    np.testing.assert_allclose(jax.jit(sum_draws)(points), points.sum(1), atol=1e-5)


def test_two_sample_test_mismatch_in_last_block_names_parameter(monkeypatch):
    monkeypatch.setattr(two_sample_test, "MAX_BLOCK_ELEMENTS", 0)
    draws = normals(shape=(4, 500, 40))
    assert_logml_close(gaussian_stage(normal, draws), 0)
    draws[..., 37] *= 0.6
    with raises_status(jb.Status.DENSITY_MISMATCH, match=r"position\[37\]"):
        gaussian_stage(normal, draws)


def test_limit_blas_threads_overlapping_contexts_restore_count():
    def get_thread_counts():
        return np.array([pool["num_threads"] for pool in threadpool_info() if "blas" in str(pool)])

    with threadpool_limits(2, "blas"):
        first, second = blas.limit_blas_threads(), blas.limit_blas_threads()
        first.__enter__()
        second.__enter__()
        assert (get_thread_counts() == 1).any()
        first.__exit__(None, None, None)  # as two threads may, in the order of entry
        second.__exit__(None, None, None)
        assert (get_thread_counts() == 2).all()
