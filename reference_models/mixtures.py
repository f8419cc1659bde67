"""Mixtures and a factor model, with exact marginal likelihoods and exact posterior draws."""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

import jaxbridge as jb

Draws = dict[str, np.ndarray]
LABELINGS = ("sorted", "by chain", "switching")
SHAPE = (4, 1000)
"""Chains and draws."""


@dataclasses.dataclass(frozen=True)
class NormalMixture:
    """A mixture of normals with conjugate priors, and few enough observations to sum over subsets.

    weight ~ Dirichlet(concentration), variance ~ InverseGamma(shape, shape), and
    mean ~ Normal(prior_means, sqrt(variance / prior_count)).
    """

    prior_means: tuple[float, ...]
    """One for each component. Components with equal ones are exchangeable."""
    separation: float
    """The distance between neighbouring clusters of the data, whose sd is 1."""
    prior_count: float = 0.01
    concentration: float = 4.0
    shape: float = 8.0
    num_observations: int = 12

    @property
    def observations(self) -> np.ndarray:
        num_components = len(self.prior_means)
        clusters = np.arange(self.num_observations) % num_components - (num_components - 1) / 2
        noise = np.random.default_rng(0).standard_normal(self.num_observations)
        return self.separation * clusters + noise

    @property
    def logml(self) -> float:
        total = self.concentration * len(self.prior_means)
        constant = math.lgamma(total) - math.lgamma(total + self.num_observations)
        return constant + float(self._log_partial_sums[-1][-1])

    def build_numpyro_target(self) -> jb.Target:
        return jb.from_numpyro(self.run_numpyro_model)

    def run_numpyro_model(self) -> None:
        concentration = np.full(len(self.prior_means), self.concentration)
        weight = numpyro.sample("weight", dist.Dirichlet(concentration))
        with numpyro.plate("components", len(self.prior_means)):
            variance = numpyro.sample("variance", dist.InverseGamma(self.shape, self.shape))
            scale = jnp.sqrt(variance / self.prior_count)
            mean = numpyro.sample("mean", dist.Normal(np.array(self.prior_means), scale))
        components = dist.Normal(mean, jnp.sqrt(variance))
        mixture = dist.MixtureSameFamily(dist.Categorical(weight), components)
        numpyro.sample("y", mixture, obs=self.observations)

    def build_pymc_model(self) -> Any:
        import pymc as pm

        size = len(self.prior_means)
        with pm.Model() as model:
            weight = pm.Dirichlet("weight", np.full(size, self.concentration))
            variance = pm.InverseGamma("variance", self.shape, self.shape, shape=size)
            mean = pm.Normal("mean", self.prior_means, (variance / self.prior_count) ** 0.5)
            pm.NormalMixture("y", weight, mean, sigma=variance**0.5, observed=self.observations)
        return model

    def sample_posterior(self, rng: np.random.Generator, labeling: str = "switching") -> Draws:
        """Return exact draws. Any other of `LABELINGS` needs exchangeable components."""
        components, allocations = np.arange(len(self.prior_means)), self._sample_allocations(rng)
        counts, precisions, centers, shapes, rates = self._posteriors[:, components, allocations]
        variance = rates / rng.gamma(shapes)
        weight = rng.gamma(self.concentration + counts)
        draws = {
            "mean": rng.normal(centers, np.sqrt(variance / precisions)),
            "variance": variance,
            "weight": weight / weight.sum(-1, keepdims=True),
        }
        if labeling == "switching":
            return draws
        order = draws["mean"].argsort(-1)
        if labeling == "by chain":
            order = np.stack([np.roll(chain, index, -1) for index, chain in enumerate(order)])
        return {name: np.take_along_axis(value, order, -1) for name, value in draws.items()}

    @functools.cached_property
    def _posteriors(self) -> np.ndarray:
        """Return (count, precision, centre, shape, rate) for each component and subset of data."""
        is_member = (
            np.arange(2**self.num_observations)[:, None] >> np.arange(self.num_observations) & 1
        )
        offsets = self.observations - np.array(self.prior_means)[:, None]
        counts, sums, squares = is_member.sum(1), offsets @ is_member.T, offsets**2 @ is_member.T
        precisions = self.prior_count + counts
        centers = np.array(self.prior_means)[:, None] + sums / precisions
        rates = self.shape + (squares - sums**2 / precisions) / 2
        return np.array(
            np.broadcast_arrays(counts, precisions, centers, self.shape + counts / 2, rates)
        )

    @functools.cached_property
    def _log_terms(self) -> np.ndarray:
        """Return each component's factor of the marginal likelihood, for each subset."""
        counts, precisions, _, shapes, rates = self._posteriors
        log_likelihood = (
            np.log(self.prior_count / precisions) - counts * math.log(2 * math.pi)
        ) / 2
        log_likelihood += special.gammaln(shapes) - shapes * np.log(rates)
        log_likelihood -= math.lgamma(self.shape) - self.shape * math.log(self.shape)
        return log_likelihood + np.log(special.poch(self.concentration, counts))

    @functools.cached_property
    def _log_partial_sums(self) -> list[np.ndarray]:
        """Return, for each k and subset, the sum over its allocations to components 0 to k."""
        earlier = latest = np.zeros(1, int)
        for bit in 2 ** np.arange(self.num_observations):  # every pair of disjoint subsets
            earlier = np.concatenate([earlier, earlier + bit, earlier])
            latest = np.concatenate([latest, latest, latest + bit])
        sums = [self._log_terms[0]]
        for terms in self._log_terms[1:]:
            sums.append(np.full(len(terms), -np.inf))
            np.logaddexp.at(sums[-1], earlier + latest, sums[-2][earlier] + terms[latest])
        return sums

    def _sample_allocations(self, rng: np.random.Generator) -> np.ndarray:
        """Return each component's subset as a bit mask, of shape (chain, draw, component)."""
        subsets = np.arange(2**self.num_observations)
        allocations = np.zeros((*SHAPE, len(self.prior_means)), int)
        remaining = allocations[..., 0]
        remaining += subsets[-1]
        for component in range(len(self.prior_means) - 1, 0, -1):
            for available in np.unique(remaining):
                choices, rows = subsets[subsets & ~available == 0], remaining == available
                earlier = self._log_partial_sums[component - 1][available - choices]
                weights = special.softmax(earlier + self._log_terms[component, choices])
                allocations[rows, component] = rng.choice(choices, rows.sum(), p=weights)
            remaining -= allocations[..., component]
        return allocations


@dataclasses.dataclass(frozen=True)
class FactorModel:
    """Independent factors, each with two indicators, unit noise and standard normal loadings.

    The sign of each factor is free. With `has_equal_data` the factors are exchangeable too.
    """

    num_factors: int
    has_scores: bool = False
    """Whether the factor scores are parameters, and not integrated out."""
    has_equal_data: bool = False
    num_observations: int = 20

    @property
    def observations(self) -> np.ndarray:
        """Shape (observation, indicator, factor)."""
        rng = np.random.default_rng(0)
        shape = (self.num_observations, 2, 1 if self.has_equal_data else self.num_factors)
        values = np.array([[2.0], [-1.2]]) * rng.standard_normal(shape)[
            :, :1
        ] + rng.standard_normal(shape)
        return np.broadcast_to(values, (*shape[:2], self.num_factors))

    @property
    def logml(self) -> float:
        _, step, log_density = self._grid
        return float((special.logsumexp(log_density, 0) + 2 * math.log(step)).sum())

    def build_numpyro_target(self) -> jb.Target:
        return jb.from_numpyro(self.run_numpyro_model)

    def run_numpyro_model(self) -> None:
        loadings = numpyro.sample("loadings", dist.Normal().expand((2, self.num_factors)))
        if self.has_scores:
            shape = (self.num_observations, self.num_factors)
            scores = numpyro.sample("scores", dist.Normal().expand(shape))
            numpyro.sample("y", dist.Normal(scores[:, None] * loadings), obs=self.observations)
        else:
            likelihood = dist.LowRankMultivariateNormal(
                jnp.zeros(2), loadings.T[..., None], jnp.ones(2)
            )
            numpyro.sample("y", likelihood, obs=self.observations.mT)

    def sample_posterior(self, rng: np.random.Generator, labeling: str = "switching") -> Draws:
        """Return draws for one of `LABELINGS`, exact up to a grid of a thirtieth of an sd."""
        points, step, log_density = self._grid
        columns = [rng.choice(points, SHAPE, p=special.softmax(column)) for column in log_density.T]
        loadings = np.stack(columns, -1) + step * rng.uniform(
            -0.5, 0.5, (*SHAPE, 2, self.num_factors)
        )
        if labeling != "switching":
            loadings *= np.sign(loadings[:, :, :1])
        if labeling == "by chain":
            loadings[::2, ..., ::2] *= -1
            loadings[2:, ..., 1::2] *= -1
        if not self.has_scores:
            return {"loadings": loadings}
        precision = 1 + np.square(loadings).sum(2, keepdims=True)
        centers = np.einsum("cdjk,ijk->cdik", loadings, self.observations) / precision
        return {"loadings": loadings, "scores": rng.normal(centers, precision**-0.5)}

    @functools.cached_property
    def _grid(self) -> tuple[np.ndarray, float, np.ndarray]:
        """Return points of one factor's loadings, their spacing, and each factor's log density."""
        axis, step = np.linspace(-5, 5, 801, retstep=True)
        points = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
        precision = 1 + np.square(points).sum(1, keepdims=True)
        scatter = np.einsum("ijk,ilk->kjl", self.observations, self.observations)
        explained = ((points @ scatter) * points).sum(2).T / precision
        log_density = (explained - self.num_observations * np.log(precision)) / 2
        log_density += stats.norm.logpdf(self.observations).sum((0, 1))
        return points, float(step), log_density + stats.norm.logpdf(points).sum(1, keepdims=True)
