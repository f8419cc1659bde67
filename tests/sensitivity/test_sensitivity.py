"""logml over a range of a hyperparameter, against exact values. All draws have one shape."""

import hierarchy
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from jax.scipy.stats import norm

import jaxbridge as jb

SCALES = [0.25, 0.5, 1.0, 2.0, 4.0]
EXACT = np.array([-37.389236, -37.433139, -37.798306, -38.383232, -39.046967])
NORMAL_DRAWS = np.random.default_rng(0).normal(size=(4000, 2))


def make_hierarchy_target(scale):
    return jb.from_numpyro(hierarchy.model, hierarchy.Y, scale)


def make_truncated_normal(value):
    """A normal's first coordinate has this mean and sd, and is truncated at this upper bound."""
    mean, sd, bound = value
    return lambda x: (
        jnp.where(x[0] < bound, norm.logpdf(x[0], mean, sd), -jnp.inf) + norm.logpdf(x[1])
    )


def compute_curve(values, draws=NORMAL_DRAWS, fitted_at=(0.0, 1.0, np.inf), **options):
    return jb.sensitivity(
        make_truncated_normal, draws, 0, fitted_at=fitted_at, values=values, **options
    )


def assert_curve_close(curve, exact, max_se):
    assert np.all(curve.reliable)
    assert np.all(np.abs(np.asarray(curve.logml) - exact) < 4 * np.asarray(curve.se))
    assert np.all(np.asarray(curve.se) < max_se)


def test_sensitivity_hierarchical_model_matches_exact(precision):
    curve = jb.sensitivity(
        make_hierarchy_target, hierarchy.sample_posterior(0), 0, fitted_at=1.0, values=SCALES
    )
    assert isinstance(curve, jb.Estimate) and curve.logml.dtype == precision
    assert_curve_close(curve, EXACT, 0.02)
    single = jb.bridge(make_hierarchy_target(1.0), hierarchy.sample_posterior(0), 0)
    assert curve.logml[2] == pytest.approx(float(single.logml), abs=1e-5)
    assert curve.se[2] == pytest.approx(float(single.se), rel=1e-2)


@pytest.mark.parametrize("container", [np.array, jnp.array, tuple, iter])
def test_sensitivity_values_in_any_container_are_accepted(container):
    values = container([4.0, 0.5])
    curve = jb.sensitivity(
        make_hierarchy_target,
        hierarchy.sample_posterior(0),
        0,
        fitted_at=np.float32(1),
        values=values,
    )
    assert_curve_close(curve, EXACT[[4, 1]], 0.02)
    assert curve.values.tolist() == curve.to_pandas()["value"].tolist() == [4.0, 0.5]
    assert repr(curve).splitlines()[2].split()[0] == "0.5"


def test_sensitivity_replications_are_calibrated_or_out_of_reach():
    near = [(1.0, 1.0, np.inf), (0.0, 0.3, np.inf), (0.0, 1.3, np.inf)]
    far = [(7.0, 1.0, np.inf), (0.0, 12.0, np.inf), (0.0, 1e-3, np.inf)]
    z_scores = []
    for seed in range(100):
        draws = np.random.default_rng(seed).normal(size=(4000, 2))
        draws = (
            np.repeat(draws[:1000], 4, axis=0) if seed % 2 else draws
        )  # a sampler that often rejects
        curve = jb.sensitivity(
            make_truncated_normal, draws, seed, fitted_at=(0.0, 1.0, np.inf), values=near + far
        )
        assert curve.status.tolist() == 3 * [jb.Status.OK] + 3 * [jb.Status.OUT_OF_REACH]
        assert np.isnan(curve.logml[3:]).all()
        z_scores.append(np.asarray(curve.logml / curve.se)[:3])
    assert np.all(np.abs(np.sqrt(np.mean(np.square(z_scores), 0)) - 1) < 4 / np.sqrt(200))


def test_sensitivity_moving_bound_matches_exact():
    draws = np.stack([-np.abs(NORMAL_DRAWS[:, 0]), NORMAL_DRAWS[:, 1]], axis=1)
    bounds = np.array([-0.5, 0.0, 0.5])
    curve = compute_curve([(0.0, 1.0, bound) for bound in bounds], draws, fitted_at=(0.0, 1.0, 0.0))
    assert_curve_close(curve, np.asarray(norm.logcdf(bounds)), 0.05)


def test_sensitivity_numpy_target_keeps_float64():
    def make_target(mean):
        def log_density(x):
            return -np.square(x - [mean, 0]).sum(-1) / 2 - 1e5 * mean

        return jb.from_numpy(log_density, vectorized=True)

    curve = jb.sensitivity(make_target, NORMAL_DRAWS, 0, fitted_at=0, values=[0, 1])
    assert_curve_close(curve, np.log(2 * np.pi) - np.array([0, 1e5]), 0.03)


def test_sensitivity_without_check_masks_only_invalid_values():
    curve = compute_curve(
        [(7.0, 1.0, np.inf), (0.0, np.nan, np.inf), (0.5, 1.0, np.inf)], check=False
    )
    assert curve.status.tolist() == [jb.Status.OUT_OF_REACH, jb.Status.NONFINITE_DENSITY, 0]
    assert np.isnan(curve.logml).tolist() == [False, True, False]


def test_sensitivity_wrong_fitted_at_raises_density_mismatch():
    with pytest.raises(jb.UnreliableEstimate, match="do not come from this density"):
        compute_curve([(0.0, 1.0, np.inf)], fitted_at=(0.5, 1.0, np.inf))


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"values": 2.0}, TypeError, "list or an array"),
        ({"values": []}, ValueError, "There are 0 values"),
        ({"values": range(10**9)}, ValueError, "from 1 to 1,000"),
        ({"make_target": 3}, TypeError, "function that makes the target"),
        ({"make_target": lambda scale: 3.0}, TypeError, "returned a float"),
    ],
)
def test_sensitivity_invalid_argument_names_it(overrides, error, message):
    options = {"make_target": make_hierarchy_target, "fitted_at": 1.0, "values": SCALES} | overrides
    with pytest.raises(error, match=message):
        jb.sensitivity(draws=hierarchy.sample_posterior(0), key=0, **options)


def test_sensitivity_vmap_isolates_invalid_member():
    def run_sensitivity(draws):
        return jb.sensitivity(
            make_hierarchy_target, draws, 0, fitted_at=1.0, values=[2.0], method="normal"
        )

    draws = jax.tree.map(
        lambda leaf: np.stack([leaf, leaf + np.nan]), hierarchy.sample_posterior(1)
    )
    curves = jax.jit(jax.vmap(run_sensitivity))(draws)
    assert curves.status.tolist() == [[jb.Status.OK], [jb.Status.NONFINITE_DRAW]]
    assert abs(curves.logml[0, 0] - EXACT[3]) < 4 * curves.se[0, 0] < 0.04


def test_plot_sensitivity_curve_marks_fitted_and_unreliable_values():
    values = [4.0, 1e-5, 1.0, 0.25]
    curve = jb.sensitivity(
        make_hierarchy_target, hierarchy.sample_posterior(0), 0, fitted_at=1.0, values=values
    )
    ax = jb.plot.sensitivity(curve)
    lines = {line.get_label(): line for line in ax.lines}
    assert list(lines["no reliable estimate"].get_xdata()) == pytest.approx([1e-5])
    assert lines["fitted here"].get_xdata()[0] == 1
    assert np.allclose(np.array(ax.lines[0].get_ydata(), float)[1:], EXACT[::2], atol=0.05)
    labelled = jb.plot.sensitivity(curve, ["$a^$", "b", "c", "d"], ax=plt.subplots()[1])
    labelled.figure.canvas.draw()
    assert labelled.get_xticklabels()[0].get_text() == "$a^$"
    with pytest.raises(ValueError, match="2 values for 4"):
        jb.plot.sensitivity(curve, [1, 2])
    plt.close("all")
