"""The data, labels and input checks of the plots."""

import dataclasses

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from replications import replicate_nested

import jaxbridge as jb
from jaxbridge._core.layout import Layout
from jaxbridge._estimate import LogDensities, Summary, attach_labels

NAMES = ("cost $5 or $6", r"$\nonsense{$")
RNG = np.random.default_rng(0)
AT_DRAWS, AT_PROPOSALS = RNG.normal(0.5, 1, 5000), RNG.normal(-0.5, 1, 5000)


@pytest.fixture(autouse=True)
def close_figures():
    plt.switch_backend("Agg")
    yield
    plt.close("all")


@pytest.fixture
def estimate():
    solved = jb.solve(AT_DRAWS, np.where(np.arange(5000) < 500, -np.inf, AT_PROPOSALS))
    points = {side: RNG.normal(size=(128, 2)) for side in ("draws", "proposals")}
    summary = dataclasses.replace(solved.summary, **points, names=NAMES)
    return dataclasses.replace(solved, summary=summary)


def get_legend_text(ax):
    return " ".join(text.get_text() for text in ax.get_legend().get_texts())


@pytest.mark.parametrize("name", ["overlap", "iterations", "proposal", "compare"])
def test_plot_with_default_or_given_axes_is_labeled_and_fits_figure(name, estimate):
    result = dict(zip(NAMES, [estimate, 0.3], strict=True)) if name == "compare" else estimate
    ax = getattr(jb.plot, name)(result)
    ax.figure.canvas.draw()  # fails if a name is read as a formula
    assert ax.get_xlabel() and ax.get_ylabel()
    for text in (ax.xaxis.label, ax.yaxis.label, ax.get_legend()):
        assert all(
            ax.figure.bbox.contains(*corner) for corner in text.get_window_extent().corners()
        )
    user_ax = plt.subplots()[1]
    assert getattr(jb.plot, name)(result, ax=user_ax) is user_ax


def test_overlap_with_infinite_ratios_reports_hidden_fraction(estimate):
    ax = jb.plot.overlap(estimate)
    assert sum(bar.get_height() for bar in ax.containers[1]) == pytest.approx(0.9, abs=0.01)
    assert "10% out of view" in get_legend_text(ax)


def test_overlap_with_kept_densities_plots_all_four(estimate):
    padded = np.array([5.0, 6, np.nan])
    kept = LogDensities(np.array([1.0, 2]), np.array([3.0, 4]), padded, padded + 2)
    draws, proposals, _ = jb.plot.overlap(dataclasses.replace(estimate, kept=kept)).lines
    assert draws.get_xydata().tolist() == [[3, 1], [4, 2]]
    assert proposals.get_xydata().tolist() == [[7, 5], [8, 6]]


def get_row_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def label_points(estimate, size):
    """Return an estimate whose proposal is too wide for `z[-2]`, and shifted for `w[1, 0]`."""
    layout = Layout.from_draws({"w": np.zeros((1, 1, 2, 2)), "z": np.zeros((1, 1, size))})
    draws, proposals = RNG.normal(size=(2, 128, layout.size))
    proposals[:, -2] *= 5
    proposals[:, 2] += 1
    proposals[0] = np.nan
    summary = Summary(draws=draws, proposals=proposals)
    return attach_labels(dataclasses.replace(estimate, summary=summary), "gaussian", layout)


@pytest.mark.parametrize("size", [20, 1000])
def test_proposal_by_default_draws_worst_fits_first(estimate, size):
    labeled = label_points(estimate, size)
    ax = jb.plot.proposal(labeled)
    assert get_row_labels(ax)[:2] == [f"z[{size - 2}]", "w[1, 0]"] and len(ax.get_yticks()) == 8
    assert f"of {size + 4:,}" in ax.get_ylabel() and labeled.summary.draws.shape[1] <= 64


def test_proposal_with_names_draws_those_or_names_remedy(estimate):
    labeled = label_points(estimate, 1000)
    labels = get_row_labels(jb.plot.proposal(labeled, parameters=["z[3]", "w[0,1]", "z"]))
    assert labels[:3] == ["z[3]", "w[0, 1]", "z[998]"] and len(labels) <= 10
    assert len(get_row_labels(jb.plot.proposal(labeled, parameters="w"))) == 4
    absent = f"z[{min(set(range(4, 1004)) - set(labeled.summary.indices)) - 4}]"
    with pytest.raises(ValueError, match=r"'z': \(1000,\).*keep=True"):
        jb.plot.proposal(labeled, parameters=absent)
    kept = label_points(dataclasses.replace(estimate, kept=LogDensities(*np.zeros((4, 1)))), 1000)
    assert get_row_labels(jb.plot.proposal(kept, parameters=absent)) == [absent]
    with pytest.raises(TypeError, match="Pass names"):
        jb.plot.proposal(labeled, parameters=[0])


def test_compare_of_many_models_draws_most_probable():
    ax = jb.plot.compare({index: -abs(index - 700.1) * 50 for index in range(1024)})
    assert get_row_labels(ax)[:3] == ["700", "701", "699"] and "20 of 1,024" in ax.get_ylabel()


@pytest.mark.parametrize(("log_bf", "scale"), [(3.0, "linear"), (690.0, "symlog")])
def test_inclusion_draws_sorted_log10_factors(log_bf, scale):
    comparison = jb.compare({0: jb.Estimate.from_logml(0.0, 0.1), 1: log_bf})
    result = jb.inclusion_bayes_factors(comparison, {0: ["both", NAMES[0]], 1: ["both", NAMES[1]]})
    ax = jb.plot.inclusion(result)
    ax.figure.canvas.draw()
    assert get_row_labels(ax) == [NAMES[1], NAMES[0], "both"] and ax.get_xscale() == scale
    widths = [bar.get_width() for bar in ax.patches]
    np.testing.assert_allclose(widths, np.array([log_bf, -log_bf]) / np.log(10))
    with pytest.raises(TypeError, match="not a Comparison"):
        jb.plot.inclusion(comparison)


def test_iterations_of_solver_end_at_logml(estimate):
    path = jb.plot.iterations(estimate).lines[0].get_ydata()
    assert len(path) == estimate.niter + 1
    assert path[-1] == pytest.approx(float(estimate.logml), abs=1e-5)


def test_compare_with_dollar_names_plots_probabilities_and_intervals(estimate):
    comparison = jb.compare(dict(zip(NAMES, [estimate, 0.3], strict=True)))
    ax = jb.plot.compare(comparison)
    assert tuple(label.get_text() for label in ax.get_yticklabels()) == NAMES[::-1]
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], comparison.prob[::-1])
    widths = [np.ptp(segment[:, 0]) for segment in ax.collections[0].get_segments()]
    np.testing.assert_allclose(widths, 3.92 * comparison.prob_se, rtol=1e-3)


def test_plot_with_missing_data_batch_or_wrong_type_raises(estimate):
    without_summary = dataclasses.replace(estimate, summary=Summary())
    for plot in (jb.plot.overlap, jb.plot.iterations, jb.plot.proposal):
        with pytest.raises(ValueError, match="to draw"):
            plot(without_summary)
        with pytest.raises(ValueError, match="batch"):
            plot(jax.tree.map(lambda part: np.stack([part, part]), estimate))
        with pytest.raises(TypeError, match="not a float"):
            plot(1.0)


def test_study_with_one_or_several_estimates_plots_histogram_or_rows():
    result = jb.study(replicate_nested, 0, 30, truth={"pair": 1.0, "batch": [2, 3]})
    histogram = jb.plot.study(result["pair"][0])
    assert sum(bar.get_width() * bar.get_height() for bar in histogram.patches) == pytest.approx(1)
    assert histogram.lines[0].get_ydata().max() == pytest.approx(0.3989, abs=1e-3)
    ax = plt.subplots()[1]
    assert jb.plot.study({"$a^$": result["pair"][0], "b": result["batch"]}, ax=ax) is ax
    ax.figure.canvas.draw()
    assert [label.get_text() for label in ax.get_yticklabels()] == ["$a^$", "b[0]", "b[1]"]
    assert ax.patches[0].get_width() == pytest.approx(3.92, abs=1e-3)
    with pytest.raises(TypeError, match="holds no Study"):
        jb.plot.study(result["noise"])


def test_proposal_with_positional_or_integer_parameters_names_argument(estimate):
    with pytest.raises(TypeError, match="ax must be one matplotlib Axes, not a list"):
        jb.plot.proposal(estimate, ["mu"])
    with pytest.raises(TypeError, match="parameters is 0"):
        jb.plot.proposal(estimate, parameters=0)
