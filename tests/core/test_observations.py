"""The summary of observed values: what it ignores, and what it detects."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbridge._backend.arrays import use_numpy
from jaxbridge._core.observations import (
    ObservedArray,
    has_different_count,
    has_different_values,
    summarize_arrays,
)

SIZES = [3, 30, 900, 3000, 200_000]
DATA = {
    "normal": lambda rng, n: rng.normal(size=n),
    "lognormal": lambda rng, n: rng.lognormal(size=n),
    "offset": lambda rng, n: rng.normal(500, 1, size=n),
    "tiny": lambda rng, n: 1e-20 * rng.normal(size=n),
    "counts": lambda rng, n: rng.poisson(3, size=n) + np.arange(n) % 2.0,
    "rounded": lambda rng, n: rng.normal(5, 1, size=n).round(1),
}


def summarize(*arrays, is_complete=True):
    return summarize_arrays(list(map(ObservedArray, arrays)), is_complete)


def differs(first, second):
    first, second = jax.device_get((first, second))
    with use_numpy():
        return has_different_count(first, second) | has_different_values(first, second)


def standardize(y):
    return (y - y.mean()) / y.std()


@pytest.fixture(params=DATA)
def samples(request):
    return [DATA[request.param](np.random.default_rng(n), n) for n in SIZES]


def test_summary_of_reordered_split_or_narrowed_values_matches(samples):
    for y in samples:
        other = summarize(y[:1].astype(np.float32), y[:0:-1, None])
        np.testing.assert_array_equal(other.checksum, summarize(y).checksum)
        assert not differs(summarize(y), other)


def test_summary_with_one_changed_or_dropped_value_differs(samples):
    for y in samples:
        for index in range(3):
            changed = y.copy()
            changed[index] += 0.2 * y.std()
            assert differs(summarize(y), summarize(changed))
        assert differs(summarize(y), summarize(y[1:]))


def test_summary_of_transformed_values_differs(samples):
    for y in samples:
        positive = np.abs(y) + y.std()
        assert differs(summarize(y), summarize(standardize(y)))
        assert differs(summarize(y), summarize(y + 0.01 * y.std()))
        assert differs(summarize(positive), summarize(np.log(positive)))
        assert differs(summarize(standardize(y)), summarize(standardize(np.exp(standardize(y)))))


@pytest.mark.parametrize("name", ["normal", "lognormal", "offset", "counts", "rounded"])
def test_summary_of_transform_computed_in_float32_matches(name):
    for n in SIZES[1:]:
        y = DATA[name](np.random.default_rng(n), n)
        for transform in (standardize, lambda y: y - y.mean(), lambda y: np.log1p(abs(y)) / 3):
            assert not differs(summarize(transform(y)), summarize(transform(y.astype(np.float32))))


def test_summary_of_many_binary_values_detects_one_flip():
    y = np.random.default_rng(0).random(1_000_000) < 0.5
    assert not differs(summarize(y), summarize(y.astype(int)))
    assert differs(summarize(y), summarize(np.append(y[1:], ~y[0])))


def test_summary_ignores_missing_values_and_sign_of_zero():
    masked = ObservedArray(np.array([np.nan, 9, -0.0, np.inf, 1.5]), (np.arange(5) != 1,))
    assert not differs(summarize_arrays([masked], True), summarize(np.array([1.5, 1e-17, np.inf])))


def test_incomplete_summary_differs_only_if_it_has_more_values():
    complete = summarize(np.arange(5.0))
    for size, expected in [(4, False), (5, False), (6, True)]:
        incomplete = summarize(np.ones(size), is_complete=False)
        assert differs(complete, incomplete) == differs(incomplete, complete) == expected
        assert not differs(incomplete, summarize(np.ones(9), is_complete=False))


def test_summary_under_jit_and_vmap_matches_eager(precision):
    batch = np.random.default_rng(0).normal(500, 1, (2, 5000))
    traced = jax.jit(jax.vmap(summarize))(jnp.asarray(batch))
    assert differs(summarize(batch[0]), traced).tolist() == [False, True]
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b[1], 2e-7), summarize(batch[1]), traced
    )
