"""NumPyro models whose prior, as written, does not integrate to 1."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from normals import assert_logml_close, raises_status
from numpyro import factor, handlers, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints, transforms
from numpyro.infer.reparam import CircularReparam
from scipy import special, stats

import jaxbridge as jb
from jaxbridge._core.layout import Layout
from jaxbridge._core.prior_summary import PriorSummary
from jaxbridge._estimators.inputs import read_key
from jaxbridge._estimators.normalization.correction import compute_correction
from jaxbridge._estimators.stopping import warn_unmet_target_se

bridge_gaussian = functools.partial(jb.bridge, method="gaussian")
Y = np.array([0.3, 1.1, 0.4, 2.0])
NORMAL = dist.Normal()


def draw_normals(*shape):
    return np.random.default_rng(0).normal(size=(4000, *shape))


def restrict(condition, name="restriction"):
    factor(name, jnp.where(jnp.all(condition), 0.0, -jnp.inf))


def sample_flat(name, support=constraints.real, shape=()):
    return sample(name, dist.ImproperUniform(support, (), shape))


def ordered_means(constant=None):
    restrict(jnp.diff(sample("x", NORMAL.expand([3]))) > 0)
    if constant is not None:
        factor("constant", constant)


def ordered_cutpoints():
    sample("prior", NORMAL, obs=sample_flat("x", constraints.ordered_vector, (4,)))


def positive_mean(location, y=1.0, lower=0.0):
    x = sample("x", dist.Normal(location, 1))
    restrict(x > lower)
    sample("y", dist.Normal(x, 1), obs=y)


def compute_positive_logml(location, y=1.0):
    log_ratio = special.log_ndtr((location + y) / 2**0.5) - special.log_ndtr(location)
    return stats.norm.logpdf(y, location, 2**0.5) + log_ratio


POSITIVE_DRAWS = {
    "x": stats.truncnorm.rvs(-(0.5**0.5), np.inf, 0.5, 0.5**0.5, 4000, random_state=0)
}
ESTIMATORS = {
    "bridge": lambda target, draws: bridge_gaussian(target, draws, 0),
    "importance": lambda target, draws: jb.importance(target, draws, 0),
    "harmonic_mean": lambda target, draws: jb.harmonic_mean(target, draws),
    "naive": lambda target, draws: jb.naive(target, 0),
    "smc": lambda target, draws: jb.smc(target, 0),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimator_restricted_prior_is_renormalized(name):
    estimate = ESTIMATORS[name](jb.from_numpyro(positive_mean, 0.0), POSITIVE_DRAWS)
    assert_logml_close(estimate, compute_positive_logml(0.0))
    assert abs(estimate.prior.log_mass + math.log(2)) < 4 * estimate.prior.log_mass_se
    assert estimate.se > estimate.prior.log_mass_se
    assert "The prior of x was renormalised" in repr(estimate)


def test_bridge_ordered_means_integrate_to_one(precision):
    draws = {"x": np.sort(draw_normals(3))}
    assert_logml_close(bridge_gaussian(jb.from_numpyro(ordered_means), draws, 0), 0)


def test_warn_unmet_target_se_with_large_error_of_prior_integral_names_that_cause():
    prior = PriorSummary({}, ("x",), log_mass=-1.0, log_mass_se=0.019)
    estimate = dataclasses.replace(jb.Estimate.from_logml(0.0, se=0.02), prior=prior)
    with pytest.warns(RuntimeWarning, match="integral of the restricted prior adds 0.019"):
        warn_unmet_target_se(estimate, 0.01, None, None)


def integrate_prior(model, position):
    """Return the correction for a model whose posterior is concentrated at this position."""
    target, rng = jb.from_numpyro(model), np.random.default_rng(0)
    center = jax.tree.map(lambda x: np.asarray(x)[None, None], target.unconstrain(position))
    layout = Layout.from_draws(center)
    points = layout.flatten(center)[0] + 0.01 * rng.normal(size=(2048, layout.size))
    return compute_correction(target, target.specify_prior(), layout, points, read_key(0))


def descending_effects():
    effects = sample("x", dist.Normal(0, sample("scale", dist.HalfCauchy())).expand([10]))
    restrict(jnp.diff(effects) < 0)


def one_ordered_row():
    restrict(jnp.diff(sample("x", NORMAL.expand([2, 3]))[0]) > 0)


def unequal_scales():
    restrict(jnp.diff(sample("x", dist.Normal(0, np.array([1.0, 3.0, 1.0])))) > 0)


def far_tails():
    restrict(sample("x", dist.Cauchy().expand([3])) > 20)


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("model", "position", "mass"),
    [
        (descending_effects, {"x": -np.arange(10.0), "scale": 1.0}, 1 / math.factorial(10)),
        (one_ordered_row, {"x": np.arange(6.0).reshape(2, 3)}, 1 / 6),
        (unequal_scales, {"x": np.arange(3.0)}, 0.25 + math.asin(-0.9) / (2 * math.pi)),
        (far_tails, {"x": np.full(3, 30.0)}, stats.cauchy.sf(20) ** 3),
    ],
)
def test_compute_correction_gives_the_exact_mass(model, position, mass):
    correction = integrate_prior(model, position)
    assert not correction.failures.any()
    assert abs(correction.log_mass - math.log(mass)) < 4 * correction.se < 0.1


@pytest.mark.optimised
def test_compute_correction_funnel_that_the_chains_cannot_explore_fails():
    def model():
        prior = dist.Normal(0, sample("scale", dist.LogNormal(0, 3)))
        sample("prior", prior, obs=sample_flat("x", shape=(6,)))

    assert integrate_prior(model, {"x": np.zeros(6), "scale": 1.0}).failures[0]


@pytest.mark.optimised
@pytest.mark.parametrize("name", ["bridge", "naive"])
def test_estimator_ordered_flat_site_with_a_density_integrates_to_one(name):
    draws = {"x": np.sort(draw_normals(4))}
    estimate = ESTIMATORS[name](jb.from_numpyro(ordered_cutpoints), draws)
    assert_logml_close(estimate, 0)
    assert estimate.prior.improper == ()


def test_bridge_model_with_its_own_constant_keeps_its_value():
    draws = {"x": np.sort(draw_normals(3))}
    target = jb.from_numpyro(ordered_means, math.log(6))
    estimate = bridge_gaussian(target, draws, 0)
    as_written = bridge_gaussian(target.declare_terms(likelihood="restriction"), draws, 0)
    assert_logml_close(estimate, 0)
    np.testing.assert_allclose(
        [estimate.logml, estimate.se], [as_written.logml, as_written.se], atol=1e-6
    )
    assert "renormalised" not in repr(estimate)

    target = jb.from_numpyro(ordered_means, 1.0)
    with raises_status(jb.Status.UNNORMALIZED_PRIOR, match="declare each constant"):
        bridge_gaussian(target, draws, 0)
    assert_logml_close(bridge_gaussian(target.declare_terms(likelihood="constant"), draws, 0), 1)
    assert_logml_close(bridge_gaussian(target.declare_terms(prior="constant"), draws, 0), 0)


def test_bridge_restriction_with_a_hyperparameter_truncates_the_joint_prior():
    def model():
        restrict(sample("x", dist.Normal(sample("mean", dist.Normal(-1, 1)), 1)) > 0)

    noise = np.random.default_rng(0).normal(size=(2, 30_000))
    mean, x = noise[0] - 1, noise.sum(0) - 1
    draws = {"mean": mean[x > 0][:4000], "x": x[x > 0][:4000]}
    assert_logml_close(bridge_gaussian(jb.from_numpyro(model), draws, 0), 0)


def test_compute_correction_model_with_its_conditional_constant_keeps_its_value():
    def model():
        mean = sample("mean", dist.Normal(0, 0.5))
        restrict(sample("x", dist.Normal(mean, 1)) > 0)
        factor("constant", -jax.scipy.special.log_ndtr(mean))

    correction = integrate_prior(model, {"mean": 0.0, "x": 1.0})
    assert not correction.failures.any() and correction.log_mass == correction.se == 0


def test_bridge_under_transformations_gives_exact_logml_and_derivative():
    def compute_logml(location):
        estimate = bridge_gaussian(
            jb.from_numpyro(positive_mean, location, 1 - location), POSITIVE_DRAWS, 0
        )
        return estimate.logml, estimate

    locations = np.array([0.0, 1.0])
    derivatives, batch = jax.jit(jax.vmap(jax.grad(compute_logml, has_aux=True)))(locations)
    steps = locations + np.array([[-1e-4], [0], [1e-4]])
    below, exact, above = compute_positive_logml(steps, 1 - steps)
    assert np.all(np.abs(batch.logml - exact) < 4 * batch.se)
    np.testing.assert_allclose(derivatives, (above - below) / 2e-4, atol=4 * 0.02)
    assert "integral is -0.69" in repr(batch)


def test_sensitivity_renormalizes_at_each_value():
    values = np.array([-0.5, 0.0, 1.0])
    make_target = functools.partial(jb.from_numpyro, positive_mean)
    curve = jb.sensitivity(
        make_target, POSITIVE_DRAWS, 0, fitted_at=0.0, values=values, method="gaussian"
    )
    assert np.all(np.abs(curve.logml - compute_positive_logml(values)) < 4 * curve.se)
    np.testing.assert_allclose(curve.prior.log_mass, special.log_ndtr(values), atol=0.005)


def test_bridge_ambiguous_term_raises_until_it_is_declared():
    def model(y):
        x = sample("x", NORMAL)
        factor("penalty", -(x**2) / 2)
        sample("y", dist.Normal(x, 1), obs=y)

    target, draws = jb.from_numpyro(model, 1.0), {"x": 1 / 3 + draw_normals() / 3**0.5}
    with pytest.raises(ValueError, match=r"penalty could be .*declare_terms\(prior=\['penalty'\]"):
        bridge_gaussian(target, draws, 0)
    exact = stats.norm.logpdf(1, 0, 1.5**0.5)
    assert_logml_close(bridge_gaussian(target.declare_terms(prior="penalty"), draws, 0), exact)
    estimate = bridge_gaussian(target.declare_terms(likelihood=["penalty"]), draws, 0)
    assert_logml_close(estimate, exact - math.log(2) / 2)
    with pytest.raises(ValueError, match=r"prior has the name 'other'.*'penalty'"):
        target.declare_terms(prior="other")
    with pytest.raises(ValueError, match="in both"):
        target.declare_terms(prior="penalty", likelihood="penalty")


def restrict_in_scan(x, y):
    scan(lambda carry, value: (carry, restrict(value > 0, "term")), 0, x)


CONTRASTS = np.array([[1.0, -1.0]])
TERMS = {
    "array argument": (lambda x, y: factor("term", -((y - x[0]) ** 2).sum()), Y, "likelihood"),
    "closure": (lambda x, y: factor("term", -((Y - x[0]) ** 2).sum()), None, "likelihood"),
    "statistic": (lambda x, y: factor("term", x[0] * y.mean()), Y, "likelihood"),
    "scalar argument": (lambda x, y: factor("term", x[0] * y), 2, "likelihood"),
    "indices": (lambda x, y: factor("term", x[y].sum()), np.array([0, 1, 1]), "likelihood"),
    "residual": (lambda x, y: sample("term", NORMAL, obs=y - x[0]), Y, "likelihood"),
    "callback": (
        lambda x, y: factor("term", jax.pure_callback(np.sum, x[0], x, vmap_method="sequential")),
        None,
        "likelihood",
    ),
    "constant": (lambda x, y: factor("term", 2.0), None, "likelihood"),
    "observed bound": (
        lambda x, y: (sample("y", NORMAL, obs=y), restrict(x[0] > y.max(), "term")),
        Y,
        "likelihood",
    ),
    "logarithm": (lambda x, y: factor("term", jnp.log(x[0] < x[1])), None, "prior"),
    "finite penalty": (lambda x, y: factor("term", -1e10 * (x[0] < x[1])), None, "prior"),
    "contrasts": (lambda x, y: restrict(CONTRASTS @ x > 0, "term"), None, "prior"),
    "scalar bound": (lambda x, y: restrict(x > y, "term"), 0.5, "prior"),
    "scan": (restrict_in_scan, None, "prior"),
    "array bound": (lambda x, y: restrict(x[0] > y, "term"), Y, None),
    "soft constraint": (lambda x, y: sample("term", NORMAL, obs=x.sum()), None, None),
}


@pytest.mark.parametrize("name", TERMS)
def test_specify_prior_assigns_each_term_its_role(name):
    statement, y, role = TERMS[name]
    target = jb.from_numpyro(lambda y: statement(sample("x", NORMAL.expand([2])), y), y)
    if role is None:
        with pytest.raises(ValueError, match="term could be part of the prior"):
            target.specify_prior()
    else:
        assert bool(target.specify_prior().integrals) == (role == "prior")


def t_test(d, power=1.0, name="variance"):
    variance = sample_flat(name, constraints.positive)
    factor("jeffreys", -power * jnp.log(variance))
    delta = sample("delta", dist.Cauchy(0, 2**-0.5))
    restrict(delta > 0)
    sample("d", dist.Normal(jnp.sqrt(variance) * delta, jnp.sqrt(variance)), obs=d)


def test_bridge_restriction_beside_an_improper_prior_gives_exact_logml():
    d, rng = np.array([1.2, 2.4, 1.3, 1.3, 0, 1, 1.8, 0.8, 4.6, 1.4]), np.random.default_rng(0)
    variance = d.var() * 10 / rng.chisquare(10, 100_000)
    delta = rng.normal(d.mean() / variance**0.5, 10**-0.5)
    accepted = (delta > 0) & (rng.uniform(size=delta.shape) < 1 / (1 + 2 * delta**2))
    draws = {"variance": variance[accepted][:4000], "delta": delta[accepted][:4000]}
    estimate = bridge_gaussian(jb.from_numpyro(t_test, d), draws, 0)
    assert_logml_close(estimate, -17.270717)
    assert "The prior of variance is improper" in repr(estimate)


def test_specify_prior_describes_improper_priors_by_their_form():
    def describe(model, *args):
        return [form for _, form in jb.from_numpyro(model, *args).specify_prior().improper]

    assert describe(t_test, Y) == describe(t_test, 2 * Y, 1.0, "other")
    traced = []
    jax.eval_shape(lambda d: traced.extend(describe(t_test, d)), Y)
    assert traced == describe(t_test, Y)
    models = [
        functools.partial(t_test, Y),
        functools.partial(t_test, Y, 0.5),
        lambda: sample_flat("x"),
        lambda: sample_flat("x", shape=(2,)),
        lambda: sample_flat("x", constraints.positive),
        lambda: restrict(sample_flat("x") > 0),
    ]
    assert len({form for model in models for form in describe(model)}) == len(models)
    assert describe(lambda: sample_flat("x", constraints.interval(0, 10))) == []
    assert describe(lambda: sample("x", NORMAL)) == []


@pytest.mark.optimised
@pytest.mark.parametrize("lower", [0.0, 1.0])
def test_bridge_restriction_under_an_improper_scale_needs_a_constant_mass(lower):
    def model(y):
        scale = sample_flat("scale", constraints.positive)
        restrict(sample("x", dist.Normal(0, scale)) > lower)
        sample("y", dist.LogNormal(jnp.log(scale), 0.1), obs=y)

    scale = 2 * np.exp(0.01 + 0.1 * draw_normals())
    x = stats.truncnorm.rvs(lower / scale, np.inf, scale=scale, random_state=1)
    run = functools.partial(bridge_gaussian, jb.from_numpyro(model, 2.0), {"scale": scale, "x": x})
    if lower:
        with raises_status(jb.Status.UNNORMALIZED_PRIOR, match="own prior is improper"):
            run(0, check=False)
    else:
        assert_logml_close(run(0), 0.005)


def build_mixture(*components, **options):
    return dist.MixtureGeneral(dist.Categorical(np.ones(2) / 2), list(components), **options)


def shift(base):
    return dist.TransformedDistribution(base, transforms.AffineTransform(1.0, 1.0))


class Doubled(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value) + math.log(2)


INVALID_PRIORS = {
    "spike": (
        lambda a: build_mixture(dist.Delta(0.0), NORMAL, support=constraints.real),
        "point mass",
    ),
    "latent spike": (
        lambda a: build_mixture(dist.Delta(a), NORMAL, support=constraints.real),
        "does not integrate",
    ),
    "uniforms": (
        lambda a: build_mixture(
            dist.Uniform(0, a), dist.Uniform(0, 4 * a), support=constraints.interval(0, a)
        ),
        "cuts off",
    ),
    "first support": (
        lambda a: build_mixture(dist.Uniform(0, a), dist.Uniform(0, 4.0)),
        "cuts off|integrate",
    ),
    "shifted half-normal": (lambda a: shift(dist.HalfNormal(a)), "does not integrate"),
    "wrong constant": (lambda a: Doubled(0, a).expand([3]), "does not integrate"),
}


@pytest.mark.parametrize("name", INVALID_PRIORS)
def test_from_numpyro_density_that_disagrees_with_its_sampler_raises(name):
    build_prior, message = INVALID_PRIORS[name]
    with numpyro.validation_enabled(False), pytest.raises((TypeError, ValueError), match=message):
        jb.from_numpyro(lambda: sample("x", build_prior(sample("a", dist.Gamma(2.0)))))


def test_from_numpyro_unusual_valid_densities_pass(precision):
    def model():
        scale = sample("scale", dist.InverseGamma(0.001, 0.001))
        sample("shifted", shift(dist.Gamma(3.0, scale).expand([2]).to_event(1)))
        sample(
            "slab",
            build_mixture(dist.Normal(0, 1e-4), dist.HalfCauchy(scale), support=constraints.real),
        )

    assert jb.from_numpyro(model).prior_structure.unverified.keys() == {"shifted", "slab"}


def test_specify_prior_traced_invalid_density_is_flagged():
    def is_valid(upper):
        prior = build_mixture(dist.Uniform(0, upper), dist.Uniform(0, 4.0))
        return jb.from_numpyro(lambda: sample("x", prior)).specify_prior().is_valid

    assert jax.vmap(is_valid)(np.array([1.0, 4.0])).tolist() == [False, True]


@pytest.mark.optimised
def test_bridge_custom_density_without_its_constant_is_renormalized():
    class Kernel(dist.Distribution):
        support = constraints.real

        def log_prob(self, value):
            return -(value**2) / 2

    target = jb.from_numpyro(lambda: sample("x", Kernel()))
    assert_logml_close(bridge_gaussian(target, {"x": draw_normals()}, 0), 0)


@pytest.mark.parametrize(
    "handler", [handlers.substitute(data={"x": 3.0}), handlers.seed(rng_seed=0)]
)
def test_naive_model_under_a_handler_that_fixes_draws_gives_exact_logml(handler):
    def model():
        sample("y", dist.Normal(sample("x", NORMAL), 1), obs=1.0)

    handler.fn = model
    assert_logml_close(jb.naive(jb.from_numpyro(handler), 0), stats.norm.logpdf(1, 0, 2**0.5))


def test_bridge_imputed_observation_is_integrated_out():
    def model(y):
        mean, missing = sample("mean", NORMAL), sample("missing", NORMAL.expand([1]).mask(False))
        sample("y", dist.Normal(mean, 1), obs=jnp.asarray(y).at[np.isnan(y).nonzero()].set(missing))

    noise = draw_normals(2)
    mean = Y.sum() / 5 + noise[:, 0] / 5**0.5
    draws = {"mean": mean, "missing": mean[:, None] + noise[:, 1:]}
    estimate = bridge_gaussian(jb.from_numpyro(model, np.append(Y, np.nan)), draws, 0)
    assert_logml_close(estimate, stats.multivariate_normal.logpdf(Y, cov=np.eye(4) + 1))
    assert estimate.prior.improper == ()


def test_specify_prior_restriction_of_a_reparameterized_site_raises():
    @handlers.reparam(config={"angle": CircularReparam()})
    def model():
        restrict(sample("angle", dist.VonMises(0.0, 1.0)) > 0)

    with pytest.raises(ValueError, match="restricts angle_unwrapped"):
        jb.from_numpyro(model).specify_prior()


@pytest.mark.parametrize("library", ["flax.linen", "equinox"])
def test_bridge_random_module_gives_exact_logml(library):
    nn = pytest.importorskip(library)
    from numpyro.contrib.module import random_eqx_module, random_flax_module

    def model(prior):
        if library == "equinox":
            network = random_eqx_module("net", nn.nn.Linear(1, 1, key=numpyro.prng_key()), prior)
        else:
            network = random_flax_module("net", nn.Dense(1), prior, input_shape=(1,))
        sample("y", dist.Normal(network(jnp.zeros(1))[0], 1), obs=1.0)

    target = jb.from_numpyro(model, NORMAL)
    (weight,), noise = target.shapes.keys() - {"net/bias"}, draw_normals(2)
    draws = {"net/bias": 0.5 + noise[:, :1] / 2**0.5, weight: noise[:, 1:, None]}
    assert_logml_close(bridge_gaussian(target, draws, 0), stats.norm.logpdf(1, 0, 2**0.5))
    with pytest.raises(ValueError, match="weights that have no prior"):
        jb.from_numpyro(model, {"bias": NORMAL})


def test_estimate_records_a_prior_only_for_a_model():
    draws = draw_normals()
    assert bridge_gaussian(NORMAL.log_prob, draws, 0).prior is None
    assert bridge_gaussian(jb.from_prior(NORMAL, lambda x: 0 * x), draws, 0).prior.describe() == []


@pytest.mark.parametrize("bound", [5.0, 50.0])
def test_bridge_flat_site_bounded_by_an_indicator_is_renormalized(bound):
    def model(bound):
        x = sample_flat("x")
        restrict(abs(x) < bound)
        sample("y", dist.Normal(x, 1), obs=0.0)

    estimate = bridge_gaussian(jb.from_numpyro(model, bound), {"x": draw_normals()}, 0)
    assert_logml_close(estimate, -math.log(2 * bound))
    assert estimate.prior.improper == ()


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (lambda x, a, b: jnp.diff(x) > 0, "abx"),
        (lambda x, a, b: (jnp.diff(x) < 0).all() & (x > 0).all(), "abx"),
        (lambda x, a, b: abs(a - b) < 1, "abx"),
        (lambda x, a, b: (a > 0) & (sample("z", NORMAL) > 0), "abx"),
        (lambda x, a, b: (x > 2) & (x < 3), "ab"),
        (lambda x, a, b: a**2 + b**2 < 9, "x"),
    ],
)
def test_specify_prior_flat_sites_are_improper_unless_an_indicator_bounds_them(condition, expected):
    def model():
        restrict(condition(sample_flat("x", shape=(6,)), sample_flat("a"), sample_flat("b")))

    assert dict(jb.from_numpyro(model).specify_prior().improper).keys() == set(expected)


def bound_by_maximum(y, bound):
    upper = sample("upper", dist.Pareto(1.0, 2.0))
    sample("y", dist.Uniform(0, upper), obs=y)
    restrict(upper > bound)


@pytest.mark.parametrize(
    "arguments",
    [
        (bound_by_maximum, Y, float(Y.max())),
        (lambda y: bound_by_maximum(y, float(Y.max())), Y),
        (lambda: bound_by_maximum(Y, Y.min()),),
    ],
    ids=["argument", "closure", "closed-over data"],
)
def test_specify_prior_indicator_at_an_observed_extreme_is_undecided(arguments, precision):
    target = jb.from_numpyro(*arguments)
    with pytest.raises(ValueError, match="restriction could be part of the prior"):
        target.specify_prior()
    assert not target.declare_terms(likelihood="restriction").specify_prior().integrals


@pytest.mark.parametrize(("y", "bound"), [(Y, 1.5), (np.array([0.0, 2.0]), 0.0)])
def test_specify_prior_indicator_at_another_bound_or_zero_is_prior(y, bound):
    assert jb.from_numpyro(bound_by_maximum, y, bound).specify_prior().terms == ("restriction",)
