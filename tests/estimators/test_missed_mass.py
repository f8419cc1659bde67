"""Draws that lack part of the posterior, or that are too few or slightly wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray
from hierarchies import SCHOOLS, logistic_funnel, sample_centered_schools, sample_logistic_funnel
from jax.scipy import stats
from normals import assert_logml_close, gaussian_stage, metropolis, normal, normals, raises_status
from numpyro.infer import MCMC, NUTS

import jaxbridge as jb

bridge = functools.partial(jb.bridge, key=0, chain_axis=0)
bridge_schools = functools.partial(bridge, SCHOOLS.log_density, args=SCHOOLS.args)


@pytest.mark.parametrize("min_tau", [0.0, 0.1, 0.5, 1.0])
def test_bridge_truncated_funnel_counts_whole_mass(min_tau, precision):
    estimate = bridge_schools(sample_centered_schools(min_tau=min_tau))
    assert_logml_close(estimate, SCHOOLS.logml, max_se=0.004)


def test_bridge_target_se_below_error_of_missed_mass_names_that_cause():
    with pytest.warns(RuntimeWarning, match="neck of a funnel.*non-centred"):
        estimate = bridge_schools(
            sample_centered_schools(min_tau=0.03),
            method="gaussian",
            target_se=1e-3,
            max_evals=50_000,
        )
    assert_logml_close(estimate, SCHOOLS.logml, max_se=0.1)


def test_bridge_truncated_funnel_of_logistic_latents_raises_missed_mass():
    with raises_status(jb.Status.MISSED_MASS):
        bridge(logistic_funnel, sample_logistic_funnel(min_log_scale=-1.5))


def test_bridge_truncated_funnel_with_binomial_likelihood_counts_whole_mass():
    """Each group has one success in one trial, which has probability ½ at every scale."""

    def log_density(x):
        prior = stats.norm.logpdf(x[0], -1) + stats.norm.logpdf(x[1:], 0, jnp.exp(x[0])).sum()
        return prior + jax.nn.log_sigmoid(x[1:]).sum()

    rng = np.random.default_rng(0)
    log_scale = rng.normal(-1, 1, (8000, 1))
    effects = np.exp(log_scale) * rng.normal(size=(8000, 8))
    effects *= np.where(rng.logistic(size=effects.shape) < effects, 1, -1)
    draws = np.hstack([log_scale, effects])[log_scale[:, 0] > -2][:4000].reshape(4, 1000, 9)
    assert_logml_close(bridge(log_density, draws), -8 * np.log(2), max_se=0.0125)


@pytest.mark.parametrize("method", ["gaussian", "normal"])
def test_fixed_method_truncated_funnel_names_scale_and_remedy(method):
    with raises_status(jb.Status.MISSED_MASS, match=r"position\[1\]: the estimated .*non-centred"):
        bridge_schools(sample_centered_schools(min_tau=0.5), method=method)


@pytest.mark.parametrize("estimator", [jb.importance, jb.harmonic_mean])
def test_other_estimator_truncated_funnel_raises_missed_mass(estimator):
    draws, key = sample_centered_schools(min_tau=0.5), [0] * (estimator is jb.importance)
    with raises_status(jb.Status.MISSED_MASS):
        estimator(SCHOOLS.log_density, draws, *key, args=SCHOOLS.args, chain_axis=0)


def test_bridge_under_vmap_flags_only_truncated_funnels():
    draws = np.stack([sample_centered_schools(1, min_tau) for min_tau in (0.0, 0.08, 0.5)])
    batch = jax.jit(jax.vmap(functools.partial(bridge_schools, method="gaussian")))(draws)
    assert batch.status.tolist() == [jb.Status.OK, jb.Status.OK, jb.Status.MISSED_MASS]
    assert (np.abs(batch.logml - SCHOOLS.logml) < 4 * batch.se)[:2].all()


def test_bridge_funnel_with_edge_of_support_misses_nothing():
    def log_density(x):
        return jnp.where(x[0] > -1.5, logistic_funnel(x), -jnp.inf)

    estimate = gaussian_stage(log_density, sample_logistic_funnel(min_log_scale=-1.5))
    assert_logml_close(estimate, float(stats.norm.logcdf(1.0)))


def test_bridge_centered_nuts_fit_is_right_and_reports_divergences():
    def model(y, s):
        mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
        theta = numpyro.sample("theta", dist.Normal(mu, tau).expand(y.shape))
        numpyro.sample("y", dist.Normal(theta, s), obs=y)

    mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=4000, progress_bar=False)
    mcmc.run(jax.random.key(0), *SCHOOLS.args)
    target, count = (
        jb.from_numpyro(model, *SCHOOLS.args),
        mcmc.get_extra_fields()["diverging"].sum(),
    )
    assert_logml_close(jb.bridge(target, mcmc, 0), SCHOOLS.logml, max_se=0.004)
    with raises_status(jb.Status.MISSED_MASS, match=f"Parameter tau: .* {count} divergences"):
        jb.bridge(target, mcmc, 0, method="gaussian")


@pytest.mark.parametrize("seed", range(10))
def test_bridge_seven_effective_draws_raises(seed):
    with raises_status(jb.Status.TOO_FEW_DRAWS, jb.Status.NOT_MIXED):
        bridge(normal, normals(seed, coefficient=0.999))


@pytest.mark.parametrize("seed", range(4))
def test_bridge_curved_improper_ridge_raises_quickly(seed):
    def compute_log_density(x, xp=jnp):
        return -xp.square((2 - x[..., 0] - x[..., 1] ** 2) / 0.1) / 2

    starts = np.tile([1.0, 1.0], (4, 1))
    draws = metropolis(lambda x: compute_log_density(x, np), starts, 0.2, seed, length=4000)
    with pytest.raises(jb.UnreliableEstimate) as exc_info:
        bridge(compute_log_density, draws[:, ::4])
    assert exc_info.value.estimate.num_evals < 500_000


def test_bridge_gaussian_draws_of_nearly_gaussian_density_covers():
    estimates = [
        bridge(lambda x: stats.t.logpdf(x, 100).sum(), normals(seed, (4, 1000, 50)), key=seed)
        for seed in range(8)
    ]
    z_scores = np.abs([estimate.logml / estimate.se for estimate in estimates])
    assert z_scores.max() < 4 and np.mean(z_scores < 1.96) >= 0.75


def test_bridge_gaussian_draws_of_heavy_tailed_density_raises():
    with raises_status(jb.Status.DENSITY_MISMATCH):
        bridge(lambda x: stats.t.logpdf(x, 4).sum(), normals())


def test_bridge_mass_below_float32_resolution_is_counted():
    """The scale is LogNormal(0, 3), and the effects are centred on a common mean."""

    def log_density(x):
        prior = stats.norm.logpdf(x[0], 0, 3) + stats.norm.logpdf(x[1])
        return prior + stats.norm.logpdf(x[2:], x[1], jnp.exp(x[0])).sum()

    noise = normals(shape=(1, 8000, 7))[0]
    log_scale, mean = 3 * noise[:, :1], noise[:, 1:2]
    draws = np.hstack([log_scale, mean, mean + np.exp(log_scale) * noise[:, 2:]])
    draws = draws[np.abs(log_scale[:, 0] - 2) < 5][:4000].reshape(4, 1000, 7)
    assert_logml_close(bridge(log_density, draws), 0.0, max_se=0.0125)


@pytest.mark.parametrize("has_edge", [False, True])
def test_bridge_many_divergences_raise_unless_support_has_edge(has_edge):
    def log_density(x):
        return jnp.where(has_edge & (x[0] > x[1]), -jnp.inf, normal(x))

    draws, dims = normals(), ("chain", "draw")
    if has_edge:
        draws[..., :2].sort()
    tree = xarray.DataTree.from_dict(
        {
            "posterior": xarray.Dataset({"x": ((*dims, "element"), draws)}),
            "sample_stats": xarray.Dataset({"diverging": (dims, normals(1)[..., 0] > 0.5)}),
        }
    )
    estimate = jb.bridge(lambda position: log_density(position["x"]), tree, 0, check=False)
    if has_edge:
        assert_logml_close(estimate, -np.log(2))
    else:
        assert estimate.status is jb.Status.MISSED_MASS
