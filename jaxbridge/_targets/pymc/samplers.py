"""Replacements for PyTensor's incorrect JAX samplers, which would bias prior draws."""

from typing import Any, cast

import jax
import jax.numpy as jnp
from numpyro.distributions import VonMises
from pytensor.graph.basic import Apply
from pytensor.graph.rewriting.basic import node_rewriter, out2in
from pytensor.link.jax.dispatch.random import jax_sample_fn
from pytensor.tensor.random.basic import CategoricalRV, VonMisesRV


class _Categorical(CategoricalRV):
    """PyTensor weights by the odds p / (1 − p), which biases a mixture's components."""


class _VonMises(VonMisesRV):
    """With no size, PyTensor gives all the means under one concentration the same noise."""


def _sample_categorical(key: jax.Array, size: Any, dtype: Any, p: Any) -> jax.Array:
    return jax.random.categorical(key, jnp.log(p), shape=size)


def _sample_von_mises(key: jax.Array, size: Any, dtype: Any, mean: Any, concentration: Any) -> Any:
    shape = jnp.broadcast_shapes(jnp.shape(mean), jnp.shape(concentration))
    angles = VonMises(jnp.asarray(mean, dtype), jnp.asarray(concentration, dtype))
    return angles.expand(shape if size is None else tuple(map(int, size))).sample(key)


cast(Any, jax_sample_fn).register(_Categorical)(lambda *_, **__: _sample_categorical)
cast(Any, jax_sample_fn).register(_VonMises)(lambda *_, **__: _sample_von_mises)


@node_rewriter([CategoricalRV, VonMisesRV])
def _replace_sampler(_: Any, node: Any) -> list[Any] | None:
    if isinstance(node.op, _Categorical | _VonMises):
        return None
    op = _Categorical() if isinstance(node.op, CategoricalRV) else _VonMises()
    return Apply(op, node.inputs, [output.type() for output in node.outputs]).outputs


SAMPLER_REWRITES = out2in(_replace_sampler)
