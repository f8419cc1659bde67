"""The harmonic mean, against exact values."""

from functools import partial

import numpy as np
from scalar_model import (
    assert_matches_exact,
    assert_unreliable,
    compute_logml,
    get_posterior,
    make_target,
    sample_posterior,
)

import jaxbridge as jb


def test_harmonic_mean_draws_from_other_density_raises_density_mismatch():
    call = partial(jb.harmonic_mean, make_target(), sample_posterior(sd=0.35))
    assert_unreliable(call, jb.Status.DENSITY_MISMATCH)


def test_harmonic_mean_undeclared_bound_raises_heavy_tails():
    draws = get_posterior().isf(get_posterior().sf(1.0) * np.random.default_rng(0).random(4000))
    assert_unreliable(
        partial(jb.harmonic_mean, make_target(lower_bound=1.0), draws), jb.Status.HEAVY_TAILS
    )


def test_harmonic_mean_autocorrelated_draws_inflate_se():
    independent = jb.harmonic_mean(make_target(), sample_posterior(), shrink=0.5)
    repeated = jb.harmonic_mean(make_target(), np.repeat(sample_posterior()[:400], 10), shrink=0.5)
    assert_matches_exact(repeated, compute_logml(), max_se=0.1)
    assert 0.7 < repeated.se / independent.se / np.sqrt(10) < 1.4
