"""The division of each chain into training draws and held-out draws."""

import numpy as np
import pytest

from jaxbridge._numerics.splits import Split, merge_folds, thin_folds


def make_indices(length):
    """Return two chains whose values are 100 × the chain's index plus the draw's."""
    return 100 * np.arange(2)[:, None] + np.arange(length)


@pytest.mark.parametrize(
    ("split", "training", "held_out"),
    [
        (Split.HALF, [[0, 1, 2]], [[3, 4, 5, 6]]),
        (Split.HOLDOUT, [[0, 1, 2, 3, 4]], [[5, 6]]),
        (Split.CYCLIC, [[5, 6], [1, 2], [3, 4]], [[1, 2], [3, 4], [5, 6]]),
    ],
)
def test_split_seven_draws_divides_every_chain_alike(split, training, held_out):
    for actual, expected in zip(split.apply(make_indices(7)), (training, held_out), strict=True):
        np.testing.assert_array_equal(actual, np.hstack([expected, np.add(expected, 100)]))


@pytest.mark.parametrize("length", [9, 10, 11])
@pytest.mark.parametrize("split", Split)
def test_split_any_length_holds_out_no_training_draw(split, length):
    for training, held_out in zip(*split.apply(make_indices(length)), strict=True):
        assert np.intersect1d(training, held_out).size == 0


@pytest.mark.parametrize(
    ("split", "start"), [(Split.HALF, 5), (Split.HOLDOUT, 8), (Split.CYCLIC, 2)]
)
def test_merge_folds_held_out_draws_restores_chain_order(split, start):
    draws = make_indices(11)[..., None] * [1, -1]
    np.testing.assert_array_equal(merge_folds(split.apply(draws)[1], 2), draws[:, start:])


@pytest.mark.parametrize(("min_points", "stride"), [(4, 5), (6, 3), (11, 1), (1000, 1)])
def test_thin_folds_min_points_sets_stride_in_every_chain(min_points, stride):
    folds = np.stack([make_indices(10), -make_indices(10)])
    thinned = thin_folds(folds.reshape(2, 20), 2, min_points)
    np.testing.assert_array_equal(thinned, folds[..., ::stride].reshape(2, -1))
    assert thinned.shape[1] >= min(min_points, 20)
