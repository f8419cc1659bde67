"""The scalars of eager results behave as Python numbers do, and the results stay pytrees."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from normals import gaussian_stage, log_gamma, log_gammas

import jaxbridge as jb

FIELDS = dict.fromkeys(["logml", "se", "effective_draws", "nan_share", "re2", "percentage"], float)
FIELDS |= {"niter": int, "num_evals": int, "code": int, "reliable": bool}


@pytest.fixture
def estimate(precision):
    return gaussian_stage(log_gamma, log_gammas())


def assert_python_number(value, expected_type=float):
    assert isinstance(value, expected_type)
    assert {json.loads(json.dumps(value)): True}[value]
    assert round(value, 2) == pytest.approx(float(f"{value:.2f}"))


def test_eager_estimate_has_python_numbers(estimate):
    for result in (estimate, estimate + 1, pickle.loads(pickle.dumps(estimate))):
        for name, expected_type in FIELDS.items():
            assert_python_number(getattr(result, name), expected_type)
    assert_python_number(estimate.stages[0].se)
    assert_python_number(estimate.stages[0].num_evals, int)


def test_other_results_have_python_numbers(estimate):
    factor = jb.bayes_factor(estimate, 1)
    for result in (factor, pickle.loads(pickle.dumps(factor))):
        for value in (result.log_bf, result.se, result.bf):
            assert_python_number(value)
    assert_python_number(jb.compare({"a": estimate, "b": 1}).prob[0])
    study = jb.study(lambda key: jb.Estimate.from_logml(jax.random.normal(key), 1), 0, 4, truth=0)
    assert json.loads(json.dumps(study.summary())) == study.summary()


def test_eager_estimate_stacks_and_passes_through_jit(estimate):
    restored = jax.jit(lambda value: value)(estimate)
    assert repr(restored) == repr(estimate)
    for stack in (np.stack, jnp.stack):
        batch = jax.tree.map(lambda *leaves, stack=stack: stack(leaves), estimate, restored)
        assert batch.logml.tolist() == [estimate.logml] * 2 and batch.reliable.all()
