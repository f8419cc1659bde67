import itertools

import numpy as np
import pytest

from jaxbridge._backend.arrays import use_numpy
from jaxbridge._core.relabeling import ComponentAxes, GroupFactor

IMAGES = [
    (np.array(order), np.array(signs))
    for order in itertools.permutations(range(3))
    for signs in itertools.product([1, -1], repeat=3)
]


@pytest.fixture
def factor():
    """Three exchangeable scalars with free signs, and pivots that overlap."""
    axes = ComponentAxes(np.array([[0, 1, 2], [-1] * 3]), np.array([[1] * 3, [0] * 3]))
    pivots = np.array([0.3, 1.0, -1.5]), np.array([0.5, 2.0, 1.0])
    with use_numpy():
        yield GroupFactor(
            axes, np.ones((3, 3), bool), np.array([1, 2, 0]), np.eye(3, dtype=bool), *pivots
        )


def compute_weights(factor, point):
    images = np.array([signs * point[order] for order, signs in IMAGES])
    return images, np.exp(factor.compute_log_weights(images) - factor.log_order)


def test_weights_over_group_sum_to_one(factor):
    for point in np.random.default_rng(0).normal(0, 3, (5, 3)):
        assert compute_weights(factor, point)[1].sum() == pytest.approx(1)


def test_relabel_chooses_each_image_with_its_weight(factor):
    images, weights = compute_weights(factor, np.array([0.4, -0.9, 1.3]))
    relabeled = factor.relabel(np.tile(images[5], (20_000, 1)), 0)
    counts = (relabeled[:, None] == images).all(2).sum(0)
    assert counts.sum() == 20_000
    assert (np.abs(counts - 20_000 * weights) < 4 * np.sqrt(20_000 * weights) + 1).all()
