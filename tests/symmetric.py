"""Normalised densities that are sums of copies of one mode, with exact draws from that mode."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from normals import normal

SHAPE = (4, 1000)
CENTERS = np.array([-6.0, 1.0, 7.0])


def permute(permutation, **axes):
    """Return the map that permutes these axes of each named array."""

    def apply(position):
        result = dict(position)
        for name, array_axes in axes.items():
            for axis in np.atleast_1d(array_axes):
                result[name] = result[name].take(np.array(permutation), axis=axis)
        return result

    return apply


def list_permutations(size, **axes):
    return [permute(order, **axes) for order in itertools.permutations(range(size))]


def list_sign_changes(size, name):
    def negate(signs):
        return lambda position: position | {name: position[name] * np.array(signs)}

    return [negate(signs) for signs in itertools.product([1.0, -1.0], repeat=size)]


def compose_groups(first, second):
    return [lambda x, f=f, g=g: f(g(x)) for f in first for g in second]


def symmetrize(log_density, group):
    """Return the mean of a density over a group, which has the same integral."""

    def evaluate(position):
        images = jax.tree.map(lambda *x: jnp.stack(x), *(apply(position) for apply in group))
        return jax.nn.logsumexp(jax.vmap(log_density)(images)) - np.log(len(group))

    return evaluate


def build_gaussian_mode(centers, seed=0, sd=0.5):
    """Return the log density of independent normals with these named means, and its draws."""
    rng = np.random.default_rng(seed)
    draws = {name: rng.normal(c, sd, SHAPE + np.shape(c)) for name, c in centers.items()}
    return lambda x: sum(normal(x[name], c, sd) for name, c in centers.items()), draws


def switch_labels(draws, group, by_chain=False):
    """Apply an element of the group to each draw, or to each chain. Its axes must be negative."""
    choices = np.random.default_rng(1).integers(len(group), size=SHAPE)
    if by_chain:
        choices[:] = np.arange(SHAPE[0])[:, None] % len(group)
    images = [apply(draws) for apply in group]
    indices = (choices, *np.indices(SHAPE))
    return {name: np.array([image[name] for image in images])[indices] for name in draws}


def dirichlet(value, concentration):
    return stats.dirichlet.logpdf(value, np.array(concentration, float))
