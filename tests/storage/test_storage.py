"""Saving and loading: every type of result, the stored sample, and damaged files."""

import collections
import dataclasses
import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from replications import make_estimate, replicate_nested

import jaxbridge as jb
from jaxbridge._core.prior_summary import PriorSummary
from jaxbridge._core.symmetry import Symmetry
from jaxbridge._targets.bambi import Centred

SAMPLE_PATH = Path(__file__).parents[1] / "data" / "results-v1.npz"
Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.npz"


def build_target(scale=1.0):
    def model():
        x = numpyro.sample("x", dist.Normal(0, scale).expand([2]))
        numpyro.sample("y", dist.Normal(x), obs=np.zeros(2))

    return jb.from_numpyro(model)


def build_results():
    """Return one result of each type. data/results-v1.npz holds them."""
    draws = {"x": np.random.default_rng(0).normal(0, 0.5**0.5, (400, 2))}
    estimate = jb.bridge(build_target(), draws, 0, method="normal", keep=True)
    models = {"fit": estimate, ("exact", 1.5): -3.0, frozenset("a"): -100_000.0012345}
    comparison = jb.compare(models, reference=("exact", 1.5))
    return {
        "estimate": estimate,
        "batch": jb.Estimate.from_logml(np.array([[1.0, np.nan]]), 0.1),
        "factor": jb.bayes_factor(estimate, -3.0, names=("H1", "H0")),
        "comparison": comparison,
        "inclusion": jb.inclusion_bayes_factors(
            comparison, dict(zip(models, [["x"], [], []], strict=True))
        ),
        "curve": jb.sensitivity(build_target, draws, 0, fitted_at=1.0, values=[0.9, 1.1]),
        "study": jb.study(replicate_nested, 0, 4, truth=1.0),
        "other": [None, True, 2**70, "α", -np.inf, np.float32(0.1)],
    }


def assert_trees_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for left, right in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        if isinstance(right, jb.Study):
            assert_trees_equal(vars(left), vars(right))
        else:
            np.testing.assert_array_equal(left, right, strict=True)


def test_load_of_each_saved_result_is_equal_in_any_precision(path, precision):
    results = build_results()
    jb.save(path, results)
    jax.config.update("jax_enable_x64", False)
    loaded = jb.load(str(path))
    assert_trees_equal(loaded, results)
    assert list(loaded) == list(results)
    for name in ("estimate", "batch", "factor", "comparison", "inclusion", "curve"):
        assert repr(loaded[name]) == repr(results[name])


def test_load_of_stored_version_1_sample_has_expected_results():
    results = jb.load(SAMPLE_PATH)
    estimate = results["estimate"]
    assert abs(estimate.logml + np.log(4 * np.pi)) < 4 * estimate.se < 0.1
    assert estimate.kept.log_density_at_draws.shape == (200,) and estimate.stages
    assert results["batch"].reliable.tolist() == [[True, False]]
    assert results["factor"].favored == "H1"
    assert results["comparison"].logml[2] == -100_000.0012345
    assert results["comparison"].reference == ("exact", 1.5)
    assert results["inclusion"].log_bf[0] == pytest.approx(estimate.logml + 3 + np.log(2))
    assert results["curve"].values.tolist() == pytest.approx([0.9, 1.1])
    assert results["study"]["batch"].logml.shape == (4, 2)
    assert results["other"] == [None, True, 2**70, "α", -np.inf, np.float32(0.1)]
    assert "logml" in repr(results) and jb.compare({0: estimate, 1: estimate}).prob[0] == 0.5


def test_load_of_estimate_keeps_particles_prior_and_symmetry(path):
    estimate = dataclasses.replace(
        make_estimate(1.0),
        particles=Centred(x=np.ones((3, 2))),
        prior=PriorSummary((("s", "flat above 0"),), ("x",), np.float32(-0.7), np.float32(0.1)),
        symmetry=Symmetry(np.log(6.0), np.array([True]), np.array([False]), ("x",)),
        terms=("x",),
    )
    jb.save(path, estimate)
    assert_trees_equal(jb.load(path), estimate)
    assert repr(jb.load(path)) == repr(estimate)


def test_load_of_named_tuple_and_averaged_draws_keeps_contents(path):
    xarray = pytest.importorskip("xarray")
    fit = xarray.Dataset({"b": (("draw", "term"), np.ones((30, 2)))}, {"term": ["x", "y"]})
    averaged = jb.average_draws(jb.compare({"a": 0.0, "b": 0.0}), {"a": fit, "b": {}}, 0)
    jb.save(path, Pair(averaged, jb.Status.NOT_MIXED))
    loaded = jb.load(path)
    assert loaded.first.identical(averaged) and loaded.second == jb.Status.NOT_MIXED


@pytest.mark.parametrize(
    "value", [print, np.array([{}]), jnp.zeros(2, jnp.bfloat16), jb.from_numpy(np.sum)]
)
def test_save_of_unsupported_value_names_it_and_leaves_file(path, value):
    path.write_bytes(b"notes")
    with pytest.raises(TypeError, match=r"result\['a'\]\[1\]"):
        jb.save(path, {"a": [0, value]})
    assert path.read_bytes() == b"notes"


def test_save_of_masked_array_or_path_as_model_name_gives_remedy(path):
    with pytest.raises(TypeError, match="masked elements"):
        jb.save(path, np.ma.masked_less([0, 1], 1))
    with pytest.raises(TypeError, match="as the names of the models"):
        jb.save(path, jb.compare({path: 0.0}))


def test_save_under_trace_or_with_swapped_arguments_raises(path):
    with pytest.raises(TypeError, match=r"result\.logml is a tracer"):
        jax.jit(lambda x: jb.save(path, jb.Estimate.from_logml(x)))(1.0)
    with pytest.raises(TypeError, match=r"save\(path, result\)"):
        jb.save(jb.bayes_factor(0, 1), path)


def test_save_that_fails_leaves_previous_file(path, monkeypatch):
    jb.save(path, 1)

    def fail_write(file, **_):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", fail_write)
    with pytest.raises(OSError, match="No space"):
        jb.save(path, 2)
    assert jb.load(path) == 1 and list(path.parent.iterdir()) == [path]


def test_load_with_any_changed_byte_raises_or_gives_same_result(path):
    result = jb.bayes_factor(np.array([1.0, 2.0]), 0)
    jb.save(path, result)
    content, num_rejected = path.read_bytes(), 0
    for index in range(len(content)):
        path.write_bytes(content[:index] + bytes([content[index] ^ 4]) + content[index + 1 :])
        try:
            assert_trees_equal(jb.load(path), result)
        except ValueError as error:
            num_rejected += "is damaged" in str(error)
    assert num_rejected > 0.8 * len(content)


def test_load_of_damaged_or_foreign_file_raises_and_leaves_it(path):
    for content in (b"", b"notes", SAMPLE_PATH.read_bytes()[:-30], pickle.dumps(1.0)):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"is damaged.*not modified"):
            jb.load(path)
        assert path.read_bytes() == content and list(path.parent.iterdir()) == [path]
    with pytest.raises(FileNotFoundError):
        jb.load(path.with_name("absent"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"result": {"type": "Path", "fields": {}}}, "type 'Path'"),
        ({"result": {"type": "BayesFactor", "fields": {"new": 1}}}, "BayesFactor.new"),
    ],
)
def test_load_of_later_format_names_what_is_unknown(path, changes, message):
    np.savez(path, header=json.dumps({"format": "jaxbridge.result", "version": 1} | changes))
    with pytest.raises(ValueError, match=f"{message}.*later release"):
        jb.load(path)


def test_load_of_checkpoint_has_structure_of_study(path):
    def replicate(key):
        keys = {"a.b['c']": 0, "it's \"]": 1}
        by_key = {name: make_estimate(jax.random.normal(key) + x) for name, x in keys.items()}
        return replicate_nested(key), by_key, {0.5: 1.0, 2: 2.0}, {("a", 1): 3.0}

    result = jb.study(replicate, 0, 5, checkpoint=path)
    assert_trees_equal(jb.load(path), result)
