"""Each form of symmetry, in a density whose integral is 1."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from normals import assert_logml_close, gaussian_stage, normal, normals, raises_status
from numpyro.distributions import constraints
from symmetric import (
    CENTERS,
    SHAPE,
    build_gaussian_mode,
    compose_groups,
    dirichlet,
    list_permutations,
    list_sign_changes,
    permute,
    switch_labels,
    symmetrize,
)

import jaxbridge as jb
from jaxbridge._core.target import Draws
from jaxbridge._estimators.sample import prepare_sample
from jaxbridge._targets.function import read_target

MATRIX = np.array([[3.0, -4.0, 9.0], [8.0, 4.0, -3.0]])


def exchange(*pairs):
    def apply(x):
        return x | {a: x[b] for a, b in pairs} | {b: x[a] for a, b in pairs}

    return [dict, apply]


FORMS = {
    "any axis beside unrelated arrays": (
        {"mean": MATRIX.T, "scale": MATRIX + 1, "slope": CENTERS, "shift": 3.0},
        list_permutations(3, mean=-2, scale=-1),
    ),
    "separate scalars": (
        {"mu1": -3.0, "mu2": 4.0, "s_1": 1.0, "s_2": 5.0, "tau": 2.0},
        exchange(("mu1", "mu2"), ("s_1", "s_2")),
    ),
    "unrelated names": ({"ka": 1.0, "ke": 6.0, "volume": 3.0}, exchange(("ka", "ke"))),
    "some components": ({"mean": CENTERS}, [dict, permute([2, 1, 0], mean=-1)]),
    "opposite means": ({"mean": np.array([-5.0, 0.0, 5.0])}, list_permutations(3, mean=-1)),
    "one sign": ({"a": 4.0, "b": 3.0}, [dict, lambda x: x | {"a": -x["a"]}]),
    "signs and permutations": (
        {"loadings": np.array([[4.0, 4.0], [4.0, -4.0], [2.0, 2.0]])},
        compose_groups(list_sign_changes(2, "loadings"), list_permutations(2, loadings=-1)),
    ),
    "two sets of components": (
        {"a": np.array([1.0, 6.0]), "b": np.array([-2.0, 5.0])},
        compose_groups(list_permutations(2, a=-1), list_permutations(2, b=-1)),
    ),
}


def build_form(name):
    centers, group = FORMS[name]
    log_density, draws = build_gaussian_mode(centers)
    return symmetrize(log_density, group), draws, group


def assert_group_counted(estimate, order):
    assert_logml_close(estimate, 0.0, max_se=0.01)
    assert np.exp(estimate.symmetry.log_order) == pytest.approx(order, rel=1e-5)


@pytest.mark.parametrize("name", FORMS)
def test_bridge_with_any_labeling_counts_whole_group(name):
    log_density, draws, group = build_form(name)
    for labeled in (draws, switch_labels(draws, group), switch_labels(draws, group, True)):
        assert_group_counted(gaussian_stage(log_density, labeled), len(group))


def test_bridge_with_transition_matrix_permutes_both_axes():
    counts = np.array([[60, 5, 10], [20, 40, 4], [3, 30, 90]])
    group = list_permutations(3, mean=-1, transition=(-2, -1))
    at_means, draws = build_gaussian_mode({"mean": CENTERS})
    rng = np.random.default_rng(0)
    draws["transition"] = np.stack([rng.dirichlet(row, SHAPE) for row in counts], 2)
    log_density = symmetrize(
        lambda x: at_means(x) + sum(map(dirichlet, x["transition"], counts, strict=True)), group
    )
    declared = {"transition": constraints.simplex}
    assert_group_counted(
        gaussian_stage(log_density, switch_labels(draws, group), constraints=declared), 6
    )


def test_bridge_with_scalar_weight_reflects_it(precision):
    group = [dict, lambda x: {"mean": x["mean"][..., ::-1], "weight": 1 - x["weight"]}]
    at_means, draws = build_gaussian_mode({"mean": np.array([1.0, 2.0])})
    draws["weight"] = np.random.default_rng(0).beta(20, 10, SHAPE)
    log_density = symmetrize(lambda x: at_means(x) + stats.beta.logpdf(x["weight"], 20, 10), group)
    draws = switch_labels(draws, group)
    is_sorted = draws["mean"][..., 0] < draws["mean"][..., 1]
    draws = {
        "mean": np.sort(draws["mean"]),
        "weight": np.where(is_sorted, draws["weight"], 1 - draws["weight"]),
    }
    estimate = gaussian_stage(log_density, draws, constraints={"weight": jb.bounds(0, 1)})
    assert_group_counted(estimate, 2)
    assert "label permutations of mean and sign changes of weight" in repr(estimate)


def test_prepare_sample_with_overlapping_modes_accepts_sampler_record():
    group = [dict, lambda x: {"a": -x["a"]}]
    at_mode, draws = build_gaussian_mode({"a": 0.6})
    log_density, draws = symmetrize(at_mode, group), {"a": np.abs(draws["a"])}
    target, _ = read_target(log_density, draws, (), 0, None)
    record = jax.vmap(jax.vmap(log_density))(draws)
    _, sample = prepare_sample(target, Draws(draws, record))
    assert sample.symmetry is not None
    assert sample.diagnostics.code == jb.Status.OK


def test_bridge_with_ordered_constraint_keeps_value_of_ordered_region():
    log_density, draws = build_gaussian_mode({"mean": CENTERS})
    log_density = symmetrize(log_density, list_permutations(3, mean=-1))
    estimate = gaussian_stage(log_density, draws, constraints={"mean": constraints.ordered_vector})
    assert_logml_close(estimate, -np.log(6))
    assert estimate.symmetry is None


def test_bridge_with_covered_unimodal_density_keeps_value_and_precision(precision):
    draws = normals()
    flat, named = (
        gaussian_stage(normal, draws),
        gaussian_stage(lambda x: normal(x["x"]), {"x": draws}),
    )
    assert named.symmetry is None
    assert_logml_close(named, 0.0, max_se=1.1 * flat.se)


def test_bridge_with_sorted_draws_of_unimodal_density_gives_whole_integral():
    estimate = gaussian_stage(lambda x: normal(x["x"]), {"x": np.sort(normals())})
    assert_logml_close(estimate, 0.0, max_se=0.01)


def test_bridge_with_unequal_priors_refuses_only_if_other_mode_has_mass():
    at_mode, draws = build_gaussian_mode({"mean": np.array([-3.0, 4.0])})

    def log_density(x, weight):
        return jnp.logaddexp(at_mode(x), at_mode({"mean": x["mean"][::-1]}) + np.log(weight))

    assert_logml_close(gaussian_stage(log_density, draws, args=(1e-6,)), 0.0)
    with raises_status(jb.Status.MISSED_MASS, match="mean.*label switching with unequal priors"):
        gaussian_stage(log_density, draws, args=(0.9,))


def test_bridge_with_overlapping_sign_changes_refuses():
    log_density, draws = build_gaussian_mode({"a": 4.0, "b": 5.0, "c": 6.0})
    group = [dict] + [lambda x, n=n: x | {k: -x[k] for k in n} for n in ("ab", "bc", "ac")]
    with raises_status(jb.Status.MISSED_MASS, match="cannot be counted"):
        gaussian_stage(symmetrize(log_density, group), draws)


def test_bridge_under_vmap_counts_each_members_group_or_gives_status():
    centers, both_sets = FORMS["two sets of components"]
    at_mode, draws = build_gaussian_mode(centers)
    group = compose_groups(list_sign_changes(2, "a"), list_permutations(2, a=-1))
    densities = [at_mode, symmetrize(at_mode, group), symmetrize(at_mode, both_sets)]

    def estimate_member(draws, index):
        return gaussian_stage(lambda x: jnp.stack([f(x) for f in densities])[index], draws)

    batch = jax.tree.map(lambda *x: np.stack(x), draws, draws, switch_labels(draws, group), draws)
    estimates = jax.jit(jax.vmap(estimate_member))(batch, np.array([0, 1, 1, 2]))
    assert (np.abs(estimates.logml[:3]) < 4 * estimates.se[:3]).all()
    np.testing.assert_allclose(np.exp(estimates.symmetry.log_order[:3]), [1, 8, 8], rtol=1e-5)
    assert estimates.symmetry.describe()[-1] == (
        "Symmetry in 2 of 4: logml counts 8 copies, under label permutations of a and sign changes "
        "of a."
    )
    assert estimates.status[3] == jb.Status.MISSED_MASS
    assert np.isnan(estimates.logml[3])


def test_grad_in_symmetry_breaking_argument_averages_over_copies():
    symmetric, draws, _ = build_form("one sign")

    def estimate_logml(tilts):
        def log_density(x):
            return symmetric(x) + tilts[0] * x["a"] + tilts[1] * x["a"] ** 2

        return gaussian_stage(log_density, draws).logml

    gradient = jax.jit(jax.grad(estimate_logml))(jnp.zeros(2))
    np.testing.assert_allclose(gradient, [0, 16.25], atol=4 * 4.1 / 4000**0.5)  # both sds are 4


def test_sensitivity_with_symmetry_breaking_values_counts_every_copy():
    symmetric, draws, _ = build_form("one sign")
    tilts = np.array([0.0, 0.2])
    curve = jb.sensitivity(
        lambda tilt: lambda x: symmetric(x) + tilt * x["a"],
        draws,
        0,
        fitted_at=0.0,
        values=tilts,
        chain_axis=0,
    )
    exact = np.log(np.cosh(4 * tilts)) + (0.5 * tilts) ** 2 / 2
    assert (np.abs(curve.logml - exact) < 4 * curve.se).all()
    assert "2 copies" in repr(curve)


@pytest.mark.parametrize("method", ["normal", "warp3", "annealed", "importance", "harmonic_mean"])
def test_estimator_with_one_labeling_counts_whole_group(method):
    log_density, draws, _ = build_form("one sign")
    if method == "importance":
        estimate = jb.importance(log_density, draws, 0, chain_axis=0)
    elif method == "harmonic_mean":
        estimate = jb.harmonic_mean(log_density, draws, chain_axis=0)
    else:
        estimate = gaussian_stage(log_density, draws, method=method)
    assert_logml_close(estimate, 0.0)


def test_bridge_on_host_counts_near_images_and_skips_distant_ones():
    visited = []

    def log_density(x):
        visited.append(x["rate"].min())
        modes = np.logaddexp(-2 * (x["a"] - 3) ** 2, -2 * (x["a"] + 3) ** 2)
        return modes - 2 * (x["rate"] - 100) ** 2 - np.log(np.pi)

    _, draws = build_gaussian_mode({"a": 3.0, "rate": 100.0})
    assert_group_counted(gaussian_stage(jb.from_numpy(log_density, vectorized=True), draws), 2)
    assert min(visited) > 80


def test_bridge_with_flat_vector_names_label_switching_only_for_permutation():
    log_density, draws, group = build_form("some components")

    def estimate_flat(draws):
        return gaussian_stage(lambda x: log_density({"mean": x}), draws)

    by_chain = switch_labels(draws, group, by_chain=True)["mean"]
    for switched in (by_chain, by_chain.reshape(1, -1, 3)):
        with raises_status(jb.Status.LABEL_SWITCHING, match="label switching"):
            estimate_flat(switched)
    with raises_status(jb.Status.NOT_MIXED):
        estimate_flat(draws["mean"] + 2.5 * np.arange(4)[:, None, None] % 5)


def test_search_without_symmetry_adds_no_compilation_and_no_trace(compilations):
    counts, traces = [3, 8, 20], []
    draws = np.random.default_rng(0).dirichlet(counts, (4, 997))

    def log_density(weights):
        traces.append(weights)
        (array,) = jax.tree.leaves(weights)
        return dirichlet(array, counts) + jnp.tanh(array.sum())  # a program of this test alone

    # Another density compiles the shared code, so that both calls compile all of their own.
    gaussian_stage(lambda x: dirichlet(x, counts), draws[:, 1:], constraints=constraints.simplex)
    totals = []
    for position in (draws, {"weights": draws}):
        compilations.clear(), traces.clear()
        gaussian_stage(log_density, position, constraints=constraints.simplex)
        totals.append((len(compilations), len(traces)))
    assert all(named <= flat for flat, named in zip(*totals, strict=True))


@pytest.mark.parametrize(
    ("is_allowed", "is_traced"),
    [(lambda m: m[0] < m[1], False), (lambda m: m[0] < 4, False), (lambda m: m[0] < m[1], True)],
    ids=["order", "bound", "order under jit"],
)
def test_bridge_with_partly_restricted_components_reports_missed_mass(is_allowed, is_traced):
    centers = np.array([-8.0, 0.0, 8.0])

    def log_density(position):
        mean = position["mean"]
        log_modes = stats.norm.logpdf(mean[np.array([*itertools.permutations(range(3))])], centers)
        return jnp.where(is_allowed(mean), jax.nn.logsumexp(log_modes.sum(1)), -jnp.inf)

    draws = {"mean": np.random.default_rng(0).normal(centers, 1, (4, 500, 3))}
    estimate = functools.partial(jb.bridge, log_density, key=0, chain_axis=0, method="normal")
    if is_traced:
        assert jax.jit(estimate)(draws).status == jb.Status.MISSED_MASS
    else:
        with raises_status(jb.Status.MISSED_MASS, match="excludes only some"):
            estimate(draws)


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_search_under_jit_with_constant_data_relabels_only_symmetric_density(is_symmetric):
    def log_density(position):
        modes = (normal(position["a"], mean) for mean in (8.0, -8.0 if is_symmetric else 8.0))
        return jnp.logaddexp(*modes) + normal(position["b"], np.array([20.0, 40.0]))

    def estimate(draws):
        position = {"a": draws[..., :1], "b": draws[..., 1:]}
        return jb.bridge(log_density, position, 0, chain_axis=0, method="normal")

    draws = normals() + np.array([8.0, 20.0, 40.0])
    traced = jax.jit(estimate).trace(draws)
    assert ("_select_one_factor" in str(traced.jaxpr)) == is_symmetric
    assert_logml_close(traced.lower().compile()(draws), np.log(2))
