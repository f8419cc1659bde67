"""Which values of a PyMC or Bambi model count as its data."""

import jax
import numpy as np
import pytest
from summaries import assert_summary_of

import jaxbridge as jb

pm = pytest.importorskip("pymc")

import pandas as pd  # noqa: E402
import pymc.dims as pmd  # noqa: E402
import pytensor.tensor as pt  # noqa: E402
import xarray  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Y = np.random.default_rng(0).poisson(5, size=12) + 1.0


@pytest.fixture(autouse=True)
def float64(default_precision):
    """PyMC's JAX back end switches float64 on when it is imported, and relies on it."""
    jax.config.update("jax_enable_x64", True)


def build_model(likelihood):
    with pm.Model(coords={"row": range(12)}) as model:
        likelihood(pm.Normal("mu"))
    return model


def observe(mu, y=Y, name="y"):
    pm.Normal(name, mu, observed=y)


GIVEN_FORMS = {
    "two variables": lambda mu: [observe(mu, Y[:5]), observe(mu, pd.Series(Y[5:]), "z")],
    "integer data": lambda mu: observe(mu, pm.Data("data", Y.astype(int))),
    "counts": lambda mu: pm.Poisson("y", pt.exp(mu), observed=Y),
    "missing values": lambda mu: observe(mu, np.append(np.nan, Y)),
    "dims": lambda mu: pmd.Normal("y", mu, observed=xarray.DataArray(Y, dims="row"), dims="row"),
    "restriction": lambda mu: [observe(mu), pm.Potential("p", pt.switch(mu > -99, 0, -np.inf))],
}


@pytest.mark.parametrize("form", GIVEN_FORMS)
def test_summary_of_given_data_is_complete_and_compiles_nothing(form, compilations):
    model = build_model(GIVEN_FORMS[form])
    target = jb.from_pymc(model)
    compilations.clear()
    summary = target.summarize_observations()
    assert not compilations
    assert_summary_of(summary, Y, True)


@pytest.mark.parametrize("term", [lambda mu: -((mu - Y[5:]) ** 2), lambda _: pt.constant(-3.0)])
def test_summary_with_other_potential_is_incomplete(term):
    model = build_model(lambda mu: [observe(mu, Y[:5]), pm.Potential("rest", term(mu))])
    assert_summary_of(jb.from_pymc(model).summarize_observations(), Y[:5], False)


@pytest.mark.parametrize("transform", [lambda y: y, lambda y: 2 * y])
def test_summary_follows_data_of_target(transform):
    def summarize(y):
        return jb.from_pymc(model, data={"data": y}).summarize_observations()

    model = build_model(lambda mu: observe(mu, transform(pm.Data("data", Y))))
    target = jb.from_pymc(model)
    pm.set_data({"data": Y + 1}, model)
    assert_summary_of(target.summarize_observations(), transform(Y), True)
    assert_summary_of(jb.from_pymc(model).summarize_observations(), transform(Y + 1), True)
    for function in (summarize, jax.jit(summarize)):
        assert_summary_of(function(Y + 2), transform(Y + 2), True)


def test_summary_of_bambi_model_has_response_of_kept_rows():
    bambi = pytest.importorskip("bambi")
    table = pd.DataFrame({"y": Y, "x": np.append(np.nan, np.arange(11))})
    target = jb.from_bambi(bambi.Model("log(y) ~ x", table, dropna=True))
    assert_summary_of(target.summarize_observations(), np.log(Y[1:]), True)
