"""Targets from NumPy code. Draws have one shape where they can, to share compiled code."""

import functools
import logging
import math

import jax
import jax.numpy as jnp
import normals
import numpy as np
import pytest
from scipy import stats

import jaxbridge as jb

DRAWS = np.random.default_rng(0).normal(size=(4000, 2))
LOG_TAU = math.log(2 * math.pi)


def log_gaussian(x, shift=0.0):
    return shift - np.square(x).sum(-1) / 2


assert_logml_close = functools.partial(normals.assert_logml_close, max_se=0.025)


def test_from_numpy_large_offset_is_resolved_with_jax_in_float32():
    center, scale = np.array([2459000.1, 0.0]), np.array([0.001, 1.0])
    seen = set()

    def log_density(x):
        seen.add((type(x), x.dtype, x.shape))
        return -1e5 - float(np.square((x - center) / scale).sum()) / 2 - np.log(scale).sum()

    estimate = jb.bridge(jb.from_numpy(log_density), center + scale * DRAWS, 0)
    assert_logml_close(estimate, LOG_TAU - 1e5)
    assert seen == {(np.ndarray, np.dtype("float64"), (2,))}
    assert not jax.config.jax_enable_x64
    assert abs(jb.bayes_factor(estimate, -1e5).log_bf - LOG_TAU) < 4 * float(estimate.se)


def test_from_numpy_vectorized_gives_the_same_logml_in_few_calls(precision):
    sizes = []

    def record_batch_size(x):
        sizes.append(len(x))
        return log_gaussian(x)

    batched = jb.bridge(jb.from_numpy(record_batch_size, vectorized=True), DRAWS, 0)
    assert batched.logml == jb.bridge(jb.from_numpy(log_gaussian), DRAWS, 0).logml
    assert_logml_close(batched, LOG_TAU)
    assert len(sizes) < 100
    assert sum(sizes) <= batched.num_evals


@pytest.mark.parametrize("vectorized", [False, True])
def test_from_numpy_gradient_reduces_se(vectorized):
    without_gradient = jb.bridge(jb.from_numpy(log_gaussian, vectorized=True), DRAWS, 0)
    with_gradient = jb.bridge(
        jb.from_numpy(log_gaussian, vectorized=vectorized, grad=np.negative), DRAWS, 0
    )
    assert abs(float(with_gradient.logml) - LOG_TAU) < 4 * float(with_gradient.se) + 1e-9
    assert with_gradient.se < without_gradient.se / 3


def test_from_numpy_wrong_gradient_causes_no_bias():
    target = jb.from_numpy(log_gaussian, vectorized=True, grad=lambda x: 3 - 5 * x)
    assert_logml_close(jb.bridge(target, DRAWS, 0), LOG_TAU)


def test_from_numpy_args_and_constraints_are_accepted_by_either_call_but_not_both():
    def log_density(position, data):
        assert data == {"k": 2, "label": "any object"}
        prior = stats.norm.logpdf(position["z"])
        return prior + stats.binom.logpmf(data["k"], 10, position["theta"]), "a blob"

    draws = {"theta": np.random.default_rng(1).beta(3, 9, 4000), "z": DRAWS[:, 0]}
    options = {
        "args": ({"k": 2, "label": "any object"},),
        "constraints": {"theta": jb.bounds(0, 1)},
    }
    target = jb.from_numpy(log_density, vectorized=True, **options)
    first = jb.bridge(target, draws, 0)
    second = jb.bridge(jb.from_numpy(log_density, vectorized=True), draws, 0, **options)
    assert first.logml == second.logml
    assert_logml_close(first, -math.log(11))
    with pytest.raises(ValueError, match="not both"):
        jb.bridge(target, draws, 0, **options)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_from_numpy_nan_outside_the_support_is_zero_density():
    def log_density(x):
        return (0 * np.log(x) - x).sum(-1)

    draws = np.random.default_rng(2).exponential(size=(4000, 2))
    assert_logml_close(jb.bridge(jb.from_numpy(log_density, vectorized=True), draws, 0), 0)


class UserError(Exception):
    pass


@pytest.mark.parametrize("error", [UserError("no"), ValueError("no"), KeyboardInterrupt()])
@pytest.mark.parametrize("num_successes", [0, 6000])
def test_from_numpy_exception_in_fn_propagates_unchanged(error, num_successes, caplog):
    calls = []

    def raise_error(x):
        calls.append(x)
        if len(calls) > num_successes:
            raise error
        return log_gaussian(x)

    with caplog.at_level(logging.ERROR), pytest.raises(type(error)) as caught:
        jb.bridge(jb.from_numpy(raise_error), DRAWS, 0)
    assert caught.value is error
    assert caught.traceback[-1].name == "raise_error"
    assert len(calls) == num_successes + 1
    assert not caplog.records
    jax.effects_barrier()
    assert_logml_close(jb.bridge(jb.from_numpy(log_gaussian, vectorized=True), DRAWS, 0), LOG_TAU)


def test_from_numpy_exception_in_grad_propagates():
    def raise_error(x):
        raise UserError

    with pytest.raises(UserError):
        jb.bridge(jb.from_numpy(log_gaussian, grad=raise_error), DRAWS, 0)


@pytest.mark.parametrize(
    ("fn", "options", "error", "message"),
    [
        (np.negative, {}, ValueError, "scalar for one draw"),
        (lambda x: None, {}, TypeError, "real numbers"),
        (
            lambda x: log_gaussian(x).sum(),
            {"vectorized": True},
            ValueError,
            "one number for each position",
        ),
        (
            log_gaussian,
            {"vectorized": True, "grad": np.transpose},
            ValueError,
            "grad must return the shape",
        ),
        (log_gaussian, {"grad": True}, TypeError, "grad must be a function"),
        (log_gaussian, {"args": 1.0}, TypeError, "args must be a tuple"),
    ],
)
def test_from_numpy_invalid_function_raises(fn, options, error, message):
    with pytest.raises(error, match=message):
        jb.bridge(jb.from_numpy(fn, **options), DRAWS, 0)


def test_from_numpy_new_function_is_used_without_recompiling(caplog):
    jb.bridge(jb.from_numpy(log_gaussian, vectorized=True), DRAWS, 0)
    with jax.log_compiles():
        other = jb.bridge(jb.from_numpy(lambda x: log_gaussian(x, 5.0), vectorized=True), DRAWS, 0)
    assert "Compiling" not in caplog.text
    assert_logml_close(other, LOG_TAU + 5)


def test_from_numpy_traced_args_work_under_jit_and_vmap():
    def estimate(shift):
        target = jb.from_numpy(
            lambda x, shift: log_gaussian(x, shift), vectorized=True, args=(shift,)
        )
        return jb.bridge(target, DRAWS, 0, method="normal")

    shifts = jnp.array([0.0, 3.0, jnp.nan])
    batch = jax.jit(jax.vmap(estimate))(shifts)
    assert batch.reliable.tolist() == [True, True, False]
    assert np.all(np.abs(batch.logml - shifts - LOG_TAU)[:2] < 4 * batch.se[:2])


@pytest.mark.parametrize(
    ("vectorized", "add_blobs"),
    [
        (False, lambda value: [value, 1.0, "a blob"]),
        (False, lambda value: np.array([value, 1.0])),
        (True, lambda values: [(value, "a blob") for value in values]),
        (True, lambda values: np.column_stack([values, -values])),
    ],
)
def test_from_numpy_emcee_blobs_are_ignored(vectorized, add_blobs):
    emcee = pytest.importorskip("emcee")

    def log_density(x):
        return -(x**2).sum(-1) / 2

    def with_blobs(x):
        return add_blobs(log_density(x))

    sampler = emcee.EnsembleSampler(12, 2, with_blobs, vectorize=vectorized)
    start = np.random.default_rng(0).normal(size=(12, 2))
    sampler.run_mcmc(emcee.State(start, random_state=np.random.RandomState(0).get_state()), 450)
    estimate = jb.bridge(jb.from_numpy(with_blobs, vectorized=vectorized), sampler, 0)
    assert abs(estimate.logml - np.log(2 * np.pi)) < 4 * estimate.se < 0.1
