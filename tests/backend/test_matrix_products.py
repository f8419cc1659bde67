"""A batch of points turns `design @ beta` into a product of matrices, which a GPU would round."""

import re

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from normals import assert_logml_close, normals
from scipy import stats

import jaxbridge as jb

NUM_ROWS, NUM_COLUMNS, PRIOR_SD = 512, 16, 100.0
_rng = np.random.default_rng(0)
DESIGN = _rng.standard_normal((NUM_ROWS, NUM_COLUMNS))
Y = _rng.normal(DESIGN @ _rng.normal(0, PRIOR_SD, NUM_COLUMNS))
COVARIANCE = np.linalg.inv(DESIGN.T @ DESIGN + np.eye(NUM_COLUMNS) / PRIOR_SD**2)
MEAN = COVARIANCE @ DESIGN.T @ Y
DRAWS = {"beta": MEAN + normals(shape=(4000, NUM_COLUMNS)) @ np.linalg.cholesky(COVARIANCE).T}
EXACT = (
    stats.norm.logpdf(Y, DESIGN @ MEAN).sum()
    + stats.norm.logpdf(MEAN, 0, PRIOR_SD).sum()
    - stats.multivariate_normal.logpdf(MEAN, MEAN, COVARIANCE)
)


def model(design, y):
    beta = numpyro.sample("beta", dist.Normal(0, PRIOR_SD).expand([NUM_COLUMNS]))
    numpyro.sample("y", dist.Normal(design @ beta), obs=y)


def test_bridge_precisely_known_coefficients_matches_exact():
    assert_logml_close(jb.bridge(jb.from_numpyro(model, DESIGN, Y), DRAWS, 0), EXACT, max_se=0.01)


@pytest.mark.parametrize(
    "estimator",
    [
        lambda target, key: jb.bridge(target, DRAWS, key),
        lambda target, key: jb.bridge(target, DRAWS, key, method="annealed"),
        lambda target, key: jb.importance(target, DRAWS, key),
        jb.smc,
    ],
    ids=["bridge", "annealed", "importance", "smc"],
)
def test_estimators_lowered_products_use_highest_precision(estimator):
    program = jax.jit(lambda y, key: estimator(jb.from_numpyro(model, DESIGN, y), key))
    products = re.findall(r"stablehlo\.dot_general.*", program.lower(Y, 0).as_text())
    assert any(f"{NUM_ROWS}x{NUM_COLUMNS}" in product for product in products)
    assert all("HIGHEST" in product for product in products)
