"""Input that would give a wrong estimate with a small standard error, if it were not checked."""

import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from densities import IMPROPER
from normals import (
    SHAPE,
    assert_logml_close,
    gaussian_stage,
    log_gamma,
    log_gammas,
    metropolis,
    normal,
    normals,
    raises_status,
)

from jaxbridge import Status

DRAWS = log_gammas()


@pytest.fixture(params=["gaussian", "normal"])
def method(request):
    return request.param


def copy_and_set(draws, index, value):
    draws = draws.copy()
    draws[index] = value
    return draws


@pytest.mark.parametrize(
    "draws",
    [
        normals() / 2,
        normals() * [1, 1, 1.25],
        normals() + np.array([0, 0.3, 0]),
        normals() + 30,
        normals(coefficient=0.9) / 2,
        np.abs(normals()),
        normals() @ np.linalg.cholesky(np.eye(3) / 2 + 0.5).T,
    ],
    ids=["narrow", "wide", "shifted", "far", "slow", "one-sided", "correlated"],
)
def test_bridge_draws_from_other_density_raises_density_mismatch(draws, method, precision):
    with raises_status(Status.DENSITY_MISMATCH):
        gaussian_stage(normal, draws, method=method)


def test_bridge_missing_jacobian_raises_density_mismatch(method):
    with raises_status(Status.DENSITY_MISMATCH, match="Jacobian"):
        gaussian_stage(lambda x: log_gamma(x) - x[1], DRAWS, method=method)


def test_bridge_undeclared_bound_raises_density_mismatch(method):
    draws = copy_and_set(normals(), (..., 0), np.random.default_rng(1).exponential(size=SHAPE[:2]))
    with raises_status(Status.DENSITY_MISMATCH, match="bounds are declared in constraints"):
        gaussian_stage(lambda x: normal(x[1:]) - x[0], draws, method=method)


@pytest.mark.parametrize(
    ("column", "status"),
    [
        (0.5, Status.CONSTANT_COLUMN),
        (DRAWS[..., 0], Status.DEPENDENT_COLUMNS),
        (DRAWS[..., 0] / 3 - DRAWS[..., 1], Status.DEPENDENT_COLUMNS),
        (np.log(np.exp(DRAWS[..., :2]).mean(-1)), Status.DENSITY_MISMATCH),
        (DRAWS[..., 0] * DRAWS[..., 1], Status.DENSITY_MISMATCH),
        (DRAWS[..., 2].round(), Status.INTEGER_COLUMN),
        (DRAWS[..., 2].round() + 0.5, Status.DENSITY_MISMATCH),
    ],
    ids=["constant", "copy", "linear", "smooth", "product", "integer", "discrete"],
)
def test_bridge_degenerate_column_raises_its_status(column, status, method, precision):
    with raises_status(status, match=r"position\[2\]" if status.invalid else ""):
        gaussian_stage(log_gamma, copy_and_set(DRAWS, (..., 2), column), method=method)


def test_bridge_undeclared_simplex_raises_dependent_columns(precision):
    draws = np.random.default_rng(0).dirichlet([2, 3, 4], SHAPE[:2])
    with raises_status(Status.DEPENDENT_COLUMNS, match="declare a simplex"):
        gaussian_stage(lambda x: jnp.log(x) @ np.array([1, 2, 3]), draws)


def test_bridge_ignored_parameter_raises_flat_direction():
    with raises_status(Status.FLAT_DIRECTION, match=r"position\[1\]"):
        gaussian_stage(lambda x: log_gamma(x[::2]), DRAWS)


@pytest.mark.parametrize("kind", IMPROPER)
def test_bridge_infinite_integral_raises_its_status(kind):
    def density(x):
        return IMPROPER[kind](x, jnp)

    chains = metropolis(lambda x: IMPROPER[kind](x.T, np), np.zeros((20, 3)), step=1.4)
    # These replications drift so far along the plateau that the density is constant to rounding.
    flat_indices = (1, 3, 4) if kind == "plateau" else ()
    for index, draws in enumerate(np.split(chains, 5)):
        status = Status.FLAT_DIRECTION if index in flat_indices else Status.IMPROPER_POSTERIOR
        with raises_status(status, match="infinite"):
            gaussian_stage(density, draws)


def two_modes(x, mean, sd):
    return jnp.logaddexp(normal(x) + math.log(0.9), normal(x, mean, sd) + math.log(0.1))


@pytest.mark.parametrize(("mean", "sd"), [(20.0, 1.0), (3.0, 1.0), (0.0, 0.01)])
def test_bridge_chains_in_separate_modes_raises_not_mixed(mean, sd):
    draws = normals()
    draws[2:] = mean + sd * draws[2:]
    with raises_status(Status.NOT_MIXED):
        gaussian_stage(two_modes, draws, args=(mean, sd))


WARMUP_DECAY = np.exp(-np.arange(1000) / 20)[:, None]


@pytest.mark.parametrize(
    "draws",
    [
        copy_and_set(DRAWS, 1, DRAWS[1, 0]),
        copy_and_set(DRAWS, (1, ..., 2), 0.3),
        DRAWS - 30 * WARMUP_DECAY,
        DRAWS - 1e9 * WARMUP_DECAY,
    ],
    ids=["stuck", "stuck in one parameter", "warm-up", "warm-up from afar"],
)
def test_bridge_unconverged_chains_raises_not_mixed(draws):
    with raises_status(Status.NOT_MIXED):
        gaussian_stage(log_gamma, draws)


def test_bridge_identical_chains_raises_repeated_draws():
    with raises_status(Status.REPEATED_DRAWS, match="own seed"):
        gaussian_stage(log_gamma, DRAWS[[0, 0, 0, 0]])


def test_bridge_resampled_draws_raises_unless_duplicates_are_adjacent():
    indices = np.random.default_rng(0).integers(500, size=4000)
    with raises_status(Status.REPEATED_DRAWS, match="next to each other"):
        gaussian_stage(log_gamma, DRAWS[0, indices].reshape(SHAPE))
    assert_logml_close(gaussian_stage(log_gamma, DRAWS[0, np.sort(indices)].reshape(SHAPE)), 0)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_bridge_nonfinite_draw_names_chain_and_draw(value):
    with raises_status(Status.NONFINITE_DRAW, match=r"position\[1\] at chain 2, draw 17"):
        gaussian_stage(log_gamma, copy_and_set(DRAWS, (2, 17, 1), value))


def corrupted_density(x, value):
    return jnp.where(x[0] > 4, value, log_gamma(x))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_bridge_nonfinite_density_names_chain_and_draw(value):
    with raises_status(Status.NONFINITE_DENSITY, match=f"{value} at chain 3, draw 5"):
        gaussian_stage(corrupted_density, copy_and_set(DRAWS, (3, 5, 0), 4.5), args=(value,))


def test_bridge_unavoidable_float32_reports_low_precision():
    estimate = jax.jit(lambda constant: gaussian_stage(log_gamma, DRAWS, args=(constant,)))(1e8)
    assert estimate.status is Status.LOW_PRECISION
    with raises_status(Status.LOW_PRECISION, match="jax_enable_x64"):
        gaussian_stage(normal, (6e6 + normals()).astype(np.float32), args=(6e6,))


def test_bridge_thin_curved_density_raises_poor_overlap(method):
    def banana(x):
        return normal(x[0]) + normal(x[1], x[0] ** 2, 1e-3) + normal(x[2], x[0] ** 3, 1e-3)

    draws = normals() * [1, 1e-3, 1e-3]
    draws[..., 1:] += draws[..., :1] ** [2, 3]
    with raises_status(Status.POOR_OVERLAP, match='method="auto"'):
        gaussian_stage(banana, draws, method=method)


def test_textbook_method_low_ess_raises_too_few_draws():
    for seed in range(20):
        draws = normals(seed, (4, 1000, 10), coefficient=0.995)
        with raises_status(Status.TOO_FEW_DRAWS):
            gaussian_stage(normal, draws, method="normal")


def test_textbook_method_singular_covariance_raises_too_few_draws():
    with raises_status(Status.TOO_FEW_DRAWS):
        gaussian_stage(normal, normals(shape=(1, 150, 100)), method="normal")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"draws": DRAWS[0, :3], "chain_axis": None}, ValueError, "too few draws: 3"),
        ({"draws": DRAWS[0, :0], "chain_axis": None}, ValueError, "too few draws: 0"),
        ({"draws": {}}, ValueError, "no draws"),
        ({"draws": None}, ValueError, "no draws"),
        ({"draws": DRAWS[..., :0]}, ValueError, "no parameters"),
        ({"draws": {"a": DRAWS, "b": DRAWS[:, 1:]}}, ValueError, "a has 4 × 1000, b has 4 × 999"),
        ({"draws": DRAWS.astype(int)}, TypeError, "are integers"),
        ({"draws": DRAWS.astype(complex)}, TypeError, "dtype complex"),
        ({"chain_axis": None}, ValueError, "which axis counts chains"),
        ({"draws": {"x": DRAWS}, "chain_axis": None}, ValueError, "chain_axis=0"),
        ({"chain_axis": 2}, ValueError, "chain_axis is 2"),
        ({"logdensity_fn": jnp.square}, ValueError, "must return a scalar"),
        ({"logdensity_fn": lambda x: None}, ValueError, "must return a scalar"),
        ({"logdensity_fn": lambda x: (x.sum(), x)}, ValueError, "must return a scalar"),
        ({"logdensity_fn": lambda x: x.sum() + 1j}, TypeError, "real"),
        ({"logdensity_fn": lambda x: np.sum(np.log(x))}, TypeError, "from_numpy"),
        ({"logdensity_fn": lambda x: 0.0 if x[0] > 0 else -1.0}, TypeError, "from_numpy"),
        ({"logdensity_fn": DRAWS}, TypeError, "The order is"),
        ({"args": np.ones(3)}, TypeError, r"args=\(data,\)"),
        ({"key": 1.5}, TypeError, "key must be"),
        ({"key": None}, TypeError, "key must be"),
        ({"key": np.zeros((4, 2), "uint32")}, TypeError, "use jax.vmap"),
        ({"method": "warp"}, ValueError, "warp3"),
        ({"target_se": 0}, ValueError, "target_se must be"),
        ({"target_se": math.nan}, ValueError, "target_se must be"),
        ({"target_se": np.full(2, 0.01)}, ValueError, "target_se must be"),
        ({"max_evals": 10**12}, ValueError, "limit of 200,000,000"),
    ],
)
def test_bridge_invalid_argument_names_it(arguments, error, message):
    defaults = {"logdensity_fn": lambda x: jax.tree.leaves(x)[0].sum(), "draws": DRAWS}
    with pytest.raises(error, match=message):
        gaussian_stage(**defaults | arguments)


@pytest.mark.parametrize(
    ("shape", "method", "message"),
    [
        ((4, 3_000_000, 1), "auto", "10,000,000 draws"),
        ((4, 1_000_000, 100), "auto", "200,000,000 values"),
        ((1, 10**9, 100), "auto", "200,000,000 values"),
        ((4, 100, 100_001), "auto", "limit is 100,000"),
        ((4, 5000, 5001), "warp3", "limit of 5,000"),
    ],
)
def test_bridge_oversized_input_raises_before_copying(shape, method, message):
    with pytest.raises(ValueError, match=message):
        gaussian_stage(normal, np.broadcast_to(0.5, shape), method=method)


def test_manual_status_table_lists_every_status():
    text = (Path(__file__).parents[2] / "docs/trust.md").read_text("utf-8")
    assert set(re.findall(r"^\| `([A-Z_]+)`", text, re.MULTILINE)) == set(Status.__members__) - {
        "OK"
    }
