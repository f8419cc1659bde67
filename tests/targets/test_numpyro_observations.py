"""Which values of a NumPyro model count as its data."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan
from summaries import assert_summary_of

import jaxbridge as jb

Y = np.random.default_rng(0).lognormal(size=12)
PADDED, MASK = np.append(Y, [np.nan, 7, 7]), np.arange(15) < 12


def summarize_model(likelihood):
    def model():
        likelihood(sample("mu", dist.Normal()))

    return jb.from_numpyro(model).refresh().summarize_observations()


def observe(mu, y=Y, name="y"):
    sample(name, dist.Normal(mu), obs=y)


def observe_in_scan(mu):
    def step(previous, row):
        y, is_observed = row
        sample("y", dist.Normal(previous).mask(is_observed), obs=y)
        return previous / 2 + mu, None

    scan(step, mu, (PADDED.reshape(5, 3), MASK.reshape(5, 3)))


def observe_in_plate(mu):
    with numpyro.plate("rows", 15), handlers.mask(mask=MASK):
        observe(mu, PADDED)


def observe_events(mu):
    rows = dist.Normal(mu, jnp.ones((5, 3))).to_event(1).mask(np.arange(5) < 4)
    sample("y", rows, obs=PADDED.reshape(5, 3))


def observe_with_discrete_site(mu):
    with numpyro.plate("rows", 12):
        observe(mu * sample("z", dist.Bernoulli(0.5), infer={"enumerate": "parallel"}))


def observe_with_prior_term(mu):
    cutpoints = sample("c", dist.ImproperUniform(dist.constraints.ordered_vector, (), (3,)))
    observe(0.0, cutpoints, "prior")
    observe(mu)


CONSTANT_FORMS = {
    "array": observe,
    "JAX array": lambda mu, y=jnp.asarray(Y): observe(mu, y),  # noqa: B008
    "scalars": lambda mu: [observe(mu, float(y), f"y{i}") for i, y in enumerate(Y)],
    "condition": handlers.condition(lambda mu: sample("y", dist.Normal(mu)), {"y": Y}),
    "plate and mask": observe_in_plate,
    "masked events": observe_events,
    "masked site": lambda mu: [observe(mu), sample("z", dist.Normal().mask(False), obs=1.0)],
    "restriction": lambda mu: [observe(mu), numpyro.factor("f", jnp.where(mu > 0, 0, -jnp.inf))],
    "prior term": observe_with_prior_term,
    "discrete site": observe_with_discrete_site,
    "slices": lambda mu: [observe(mu, jnp.asarray(Y)[i : i + 6], f"y{i}") for i in (0, 6)],
    "computed mask": lambda mu: sample("y", dist.Normal(mu).mask(jnp.arange(15) < 12), obs=PADDED),
}
COMPUTED_FORMS = {
    "scan": observe_in_scan,
    "gather": lambda mu: observe(mu, jnp.asarray(Y)[np.argsort(Y)]),
}
PARTIAL_FORMS = {
    "factor": lambda mu: numpyro.factor("rest", dist.Normal(mu).log_prob(Y[5:])),
    "Jacobian": lambda mu: numpyro.factor("rest", -np.log(Y).sum()),
    "residuals": lambda mu: observe(0.0, Y[5:] - mu, "rest"),
    "imputation": lambda mu: observe(0.0, jnp.where(MASK, PADDED, mu), "rest"),
    "weights": handlers.scale(lambda mu: observe(mu, Y[5:], "rest"), 2.0),
    "latent mask": lambda mu: sample("rest", dist.Normal().mask(mu < Y), obs=Y),
}


@pytest.mark.parametrize("form", CONSTANT_FORMS)
def test_summary_of_given_data_is_complete_and_compiles_nothing(form, compilations):
    summary = summarize_model(CONSTANT_FORMS[form])
    assert not compilations
    assert_summary_of(summary, Y, True)


@pytest.mark.parametrize("form", COMPUTED_FORMS)
def test_summary_of_data_computed_in_model_is_complete(form, precision):
    assert_summary_of(summarize_model(COMPUTED_FORMS[form]), Y, True)


@pytest.mark.parametrize("form", PARTIAL_FORMS)
def test_summary_with_data_in_other_terms_is_incomplete(form):
    summary = summarize_model(lambda mu: [observe(mu, Y[:5]), PARTIAL_FORMS[form](mu)])
    assert_summary_of(summary, Y[:5], False)


def test_summary_counts_broadcast_value_for_each_row():
    summary = summarize_model(lambda mu: sample("k", dist.Poisson(mu**2).expand([4]), obs=2))
    assert_summary_of(summary, np.full(4, 2), True)


def test_summary_of_model_with_only_factor_is_none():
    assert summarize_model(lambda mu: numpyro.factor("f", -(mu**2))) is None


def test_summary_with_traced_data_matches_eager(precision):
    summary = jax.jit(lambda y: summarize_model(lambda mu: observe(mu, y[::-1])))(Y)
    assert_summary_of(summary, Y, True)


def test_summary_of_target_passed_through_jit_needs_no_further_run_of_model():
    def model(y):
        runs.append(None)
        observe(sample("mu", dist.Normal()), y)

    def summarize(target):
        runs.clear()
        return target.refresh().summarize_observations()

    runs = []
    assert_summary_of(jax.jit(summarize)(jb.from_numpyro(model, Y)), Y, True)
    assert len(runs) == 1
