"""Each assumption about a private API of JAX's callbacks, NumPyro, PyMC and PyTensor."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import NUTS, reparam
from numpyro.infer.autoguide import AutoDiagonalNormal
from numpyro.infer.util import potential_energy

from jaxbridge._backend import private_models


def model():
    numpyro.sample("x", dist.Exponential())


def trace_model(model):
    return handlers.trace(handlers.seed(model, 0)).get_trace()


def test_jax_callback_logger_receives_the_exception(caplog):
    def raise_error():
        raise ZeroDivisionError

    with caplog.at_level(logging.ERROR), pytest.raises(jax.errors.JaxRuntimeError):
        jax.pure_callback(raise_error, np.int32(0)).block_until_ready()
    # A successful callback clears the failure, which JAX would report at its next barrier.
    jax.jit(lambda: jax.pure_callback(lambda: np.int32(0), np.int32(0)))()
    (record,) = caplog.records
    assert record.name == private_models.JAX_CALLBACK_LOGGER
    assert record.exc_info[0] is ZeroDivisionError


@pytest.mark.parametrize(("enabled", "expected"), [(True, -np.inf), (False, 1.0)])
def test_set_validate_args_determines_the_density_outside_the_support(enabled, expected):
    distribution = dist.Exponential(validate_args=not enabled)
    private_models.set_validate_args(distribution, enabled)
    assert jax.jit(distribution.log_prob)(-1.0) == expected


def test_get_mask_returns_the_mask_or_true():
    mask = np.array([True, False])
    assert np.array_equal(private_models.get_mask(dist.Normal().expand([2]).mask(mask)), mask)
    assert private_models.get_mask(dist.Normal()) is True


@pytest.mark.parametrize(
    "predicate", [private_models.is_in_scan, private_models.is_control_flow_replay]
)
def test_scan_predicate_is_true_only_for_a_site_in_scan(predicate):
    trace = trace_model(lambda: scan(lambda carry, _: (carry, model()), 0, None, length=2))
    assert predicate(trace["x"])
    assert not predicate(trace_model(model)["x"])


def test_format_jacobian_site_name_matches_potential_energy():
    with handlers.trace() as trace:
        potential_energy(model, (), {}, {"x": jnp.array(0.5)})
    assert trace[private_models.format_jacobian_site_name("x")]["fn"].log_factor == 0.5


def test_has_model_is_false_for_a_potential_function():
    assert private_models.has_model(NUTS(model))
    assert not private_models.has_model(NUTS(potential_fn=jnp.square))


def test_circular_suffixes_match_circular_reparam():
    @handlers.substitute(substitute_fn=lambda site: None if site.get("is_observed") else 0.5)
    @handlers.reparam(config={"x": reparam.CircularReparam()})
    def circular_model():
        numpyro.sample("x", dist.VonMises(0.0, 1.0))

    suffixes = private_models.CIRCULAR_LATENT_SUFFIX, private_models.CIRCULAR_FACTOR_SUFFIX
    assert set(trace_model(circular_model)) == {"x", *(f"x{suffix}" for suffix in suffixes)}


def test_neutra_suffix_matches_the_masked_site_of_neutra_reparam():
    guide = AutoDiagonalNormal(model)
    params = {n: site["value"] for n, site in trace_model(guide).items() if site["type"] == "param"}
    trace = trace_model(reparam.NeuTraReparam(guide, params).reparam(model))
    site = trace[guide.prefix + private_models.NEUTRA_LATENT_SUFFIX]
    assert private_models.get_mask(site["fn"]) is False
    assert f"_x{private_models.NEUTRA_FACTOR_SUFFIX}" in trace


def test_module_param_suffix_matches_eqx_module():
    nn = pytest.importorskip("equinox").nn
    from numpyro.contrib.module import eqx_module

    trace = trace_model(lambda: eqx_module("net", nn.Linear(1, 1, key=jax.random.key(0))))
    assert set(trace) == {f"net{private_models.MODULE_PARAM_SUFFIX}"}


@pytest.fixture
def pm():
    return pytest.importorskip("pymc")


def test_get_default_transform_matches_the_model(pm):
    with pm.Model() as pymc_model:
        variables = pm.HalfNormal("scale"), pm.Normal("mean")
    for rv in variables:
        assert private_models.get_default_transform(rv) is pymc_model.rvs_to_transforms[rv]


def test_lacks_random_method_is_true_only_for_a_custom_dist_without_one(pm):
    assert private_models.lacks_random_method(pm.CustomDist.dist(logp=lambda x: -x))
    assert not private_models.lacks_random_method(pm.CustomDist.dist(random=lambda rng, size: 0.0))
    assert not private_models.lacks_random_method(pm.Normal.dist())


def test_op_names_match_pymc(pm):
    hurdle = pm.HurdleGamma.dist(0.5, 2, 1)
    cholesky = pm.LKJCholeskyCov.dist(2, 2, pm.HalfNormal.dist(shape=2), compute_corr=False)
    assert type(hurdle.owner.op).__name__ == private_models.HURDLE_OP
    assert type(cholesky.owner.op).__name__ == private_models.LKJ_CHOLESKY_COV_OP


def test_pytensor_key_entry_is_in_the_converted_generator(pm):
    from pytensor.link.jax.dispatch import jax_typify

    assert private_models.PYTENSOR_KEY_ENTRY in jax_typify(np.random.default_rng(0))
