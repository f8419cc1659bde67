"""Naive Monte Carlo, where the prior seldom reaches the likelihood."""

from functools import partial

import numpy as np
import pytest
from scalar_model import (
    assert_unreliable,
    make_target,
)

import jaxbridge as jb


@pytest.mark.parametrize(("y", "sd"), [(1.0, 1e-5), (7.0, 0.5)])
def test_naive_concentrated_likelihood_raises_poor_overlap(y, sd):
    assert_unreliable(partial(jb.naive, make_target(y, sd), 0), jb.Status.POOR_OVERLAP)
    assert np.isfinite(jb.naive(make_target(y, sd), 0, check=False).logml)


def test_naive_zero_likelihood_names_cause():
    call = partial(jb.naive, make_target(lower_bound=np.inf), 0)
    assert_unreliable(call, jb.Status.POOR_OVERLAP, match="zero or NaN at every point")
