"""Each assumption about JAX's private API."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbridge._backend import private_api


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacrev])
def test_is_eager_is_false_under_each_transformation(transform):
    observed = []
    transform(lambda x: observed.append(private_api.is_eager()) or x)(jnp.ones(1))
    assert observed == [False] and private_api.is_eager()


def test_bypass_array_cache_reads_current_values_and_leaves_no_entry():
    data = np.array([1.0])

    def trace_constant():
        return jax.make_jaxpr(lambda x: x * data)(1.0).consts[0]

    cached = trace_constant()
    data[0] = 2459000.1
    with private_api.bypass_array_cache(), jax.enable_x64(True):
        current = trace_constant()
    assert cached[0] == 1 and current[0] == 2459000.1 and current.dtype == np.float64
    del cached
    assert trace_constant().dtype == np.float32


def test_preserve_dtype_passes_float64_through_jit():
    result = jax.jit(lambda x: x)(private_api.preserve_dtype(2459000.1))
    assert np.asarray(result).item() == 2459000.1


def test_expand_high_primitives_keeps_the_result():
    jaxpr = jax.make_jaxpr(jnp.searchsorted)(jnp.arange(4.0), 1.5)
    expanded = private_api.expand_high_primitives(jaxpr)
    assert not expanded.is_high
    assert jax.core.eval_jaxpr(expanded, expanded.consts, jnp.arange(4.0), 1.5) == [2]


def test_strip_batching_removes_only_vmap_tracers():
    observed = []

    def record(x):
        observed.append(isinstance(private_api.strip_batching(x), jax.core.Tracer))
        return x

    jax.vmap(record)(jnp.ones(1))
    jax.jacrev(jax.vmap(record))(jnp.ones(1))
    assert observed == [False, True]


def test_get_external_effects_omits_only_internal_refs():
    def function(x):
        jax.debug.print("{}", jax.new_ref(x)[...])

    jaxpr = jax.make_jaxpr(function)(1.0)
    assert len(jaxpr.effects) == 2 and len(private_api.get_external_effects(jaxpr)) == 1


def test_jaxprs_in_params_yields_each_branch():
    jaxpr = jax.make_jaxpr(lambda x: jax.lax.cond(x > 0, jnp.sin, jnp.cos, x))(1.0)
    bodies = private_api.jaxprs_in_params(jaxpr.eqns[-1].params)
    assert [body.eqns[0].primitive.name for body in bodies] == ["cos", "sin"]
