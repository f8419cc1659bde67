"""PyMC models that hold one prior and no data, so that the log marginal likelihood is 0."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions import transforms

COV = np.array([[2.0, 0.6, 0.2], [0.6, 1.0, -0.3], [0.2, -0.3, 0.5]])
ADJACENCY = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])
KNOTS = np.linspace(0, 2, 9)


def _build_normal() -> Any:
    return pm.Normal.dist(0, 2)


# One unconstrained coordinate.
SCALARS: dict[str, Callable[[], Any]] = {
    "Normal": lambda: pm.Normal("x", 1, 2),
    "HalfNormal": lambda: pm.HalfNormal("x", 2),
    "TruncatedNormal": lambda: pm.TruncatedNormal("x", 0, 1, lower=0.5, upper=3),
    "Uniform": lambda: pm.Uniform("x", -1, 4),
    "Beta": lambda: pm.Beta("x", 0.7, 3),
    "Kumaraswamy": lambda: pm.Kumaraswamy("x", 2, 5),
    "Exponential": lambda: pm.Exponential("x", 3),
    "Gamma": lambda: pm.Gamma("x", 2, 3),
    "InverseGamma": lambda: pm.InverseGamma("x", 3, 2),
    "ChiSquared": lambda: pm.ChiSquared("x", 3),
    "LogNormal": lambda: pm.LogNormal("x", 1, 0.5),
    "LogitNormal": lambda: pm.LogitNormal("x", 0.5, 1),
    "Weibull": lambda: pm.Weibull("x", 2, 3),
    "Wald": lambda: pm.Wald("x", 1, 2),
    "Pareto": lambda: pm.Pareto("x", 3, 2),
    "Rice": lambda: pm.Rice("x", nu=2, sigma=1),
    "Laplace": lambda: pm.Laplace("x", 0, 2),
    "AsymmetricLaplace": lambda: pm.AsymmetricLaplace("x", kappa=2, mu=0, b=1),
    "StudentT": lambda: pm.StudentT("x", 4, mu=1, sigma=2),
    "HalfStudentT": lambda: pm.HalfStudentT("x", 4, sigma=2),
    "SkewStudentT": lambda: pm.SkewStudentT("x", 3, 5),
    "Cauchy": lambda: pm.Cauchy("x", 0, 2),
    "HalfCauchy": lambda: pm.HalfCauchy("x", 5),
    "Logistic": lambda: pm.Logistic("x", 1, 2),
    "Gumbel": lambda: pm.Gumbel("x", 1, 2),
    "Moyal": lambda: pm.Moyal("x", 0, 1),
    "SkewNormal": lambda: pm.SkewNormal("x", mu=0, sigma=1, alpha=4),
    "ExGaussian": lambda: pm.ExGaussian("x", mu=0, sigma=1, nu=2),
    "Triangular": lambda: pm.Triangular("x", lower=0, c=1, upper=4),
    "VonMises": lambda: pm.VonMises("x", 0, 0.5),
    "VonMises at π": lambda: pm.VonMises("x", np.pi, 3),
    "Interpolated": lambda: pm.Interpolated("x", KNOTS, 1 + KNOTS),
    "NormalMixture": lambda: pm.NormalMixture("x", [0.3, 0.7], mu=[-1, 1], sigma=[1, 0.7]),
    "Truncated Gamma": lambda: pm.Truncated("x", pm.Gamma.dist(2, 1), lower=0.5, upper=4),
    "HalfNormal, no transform": lambda: pm.HalfNormal("x", 1, default_transform=None),
    "Gamma, softplus": lambda: pm.Gamma("x", 2, 1, default_transform=transforms.log_exp_m1),
}

# Three unconstrained coordinates.
VECTORS: dict[str, Callable[[], Any]] = {
    "MvNormal": lambda: pm.MvNormal("x", np.zeros(3), cov=COV),
    "MvStudentT": lambda: pm.MvStudentT("x", 5, mu=np.zeros(3), scale=COV),
    "GaussianRandomWalk": lambda: pm.GaussianRandomWalk(
        "x", 0.1, 1, init_dist=_build_normal(), steps=2
    ),
    "AR": lambda: pm.AR("x", [0.5], init_dist=_build_normal(), steps=2),
    "ordered Normal": lambda: pm.Normal("x", 0, 1, shape=3, transform=transforms.ordered),
    "ordered Gamma": lambda: pm.Gamma("x", 3, 1, shape=3, transform=transforms.ordered),
    "ordered unequal Normals": lambda: pm.Normal("x", [-1, 0, 2], transform=transforms.ordered),
    "Dirichlet": lambda: pm.Dirichlet("x", [1, 2, 3, 0.8]),
    "StickBreakingWeights": lambda: pm.StickBreakingWeights("x", 2, 3),
    "ZeroSumNormal": lambda: pm.ZeroSumNormal("x", 2, shape=4),
    "LKJCorr": lambda: pm.LKJCorr("x", n=3, eta=2),
    "LKJCholeskyCov": lambda: _build_cholesky_prior(pm.Exponential.dist(1, shape=2)),
    "Wishart": lambda: pm.Wishart("x", 5, COV[:2, :2]),
}

# Priors that `from_pymc` rejects, each with a substring of the error message.
REFUSED: dict[str, tuple[Callable[[], Any], str]] = {
    "Normal, log transform": (lambda: pm.Normal("x", 2, 1, transform=transforms.log), "narrower"),
    "Exponential, interval": (
        lambda: pm.Exponential("x", 1, default_transform=transforms.Interval(0, 6)),
        "narrower",
    ),
    "LKJCholeskyCov, signed scales": (
        lambda: _build_cholesky_prior(pm.Normal.dist(shape=2)),
        "narrower",
    ),
    "ordered MvNormal": (
        lambda: pm.MvNormal("x", np.zeros(3), cov=COV, transform=transforms.ordered),
        "ordered transform cuts off",
    ),
    "Censored": (lambda: pm.Censored("x", _build_normal(), lower=0, upper=None), "point mass"),
    "HurdleGamma": (lambda: pm.HurdleGamma("x", 0.5, 2, 1), "point mass"),
    "Poisson": (lambda: pm.Poisson("x", 3), "discrete"),
    "CAR": (lambda: pm.CAR("x", np.zeros(3), ADJACENCY, 0.5, 1), "normalising constant"),
    "ICAR": (lambda: pm.ICAR("x", ADJACENCY), "normalising constant"),
}


def _build_cholesky_prior(scales: Any) -> Any:
    return pm.LKJCholeskyCov("x", n=2, eta=2, sd_dist=scales, compute_corr=False)


def model_of(prior: Callable[[], Any]) -> pm.Model:
    """Return the model that holds only this prior."""
    with pm.Model() as model:
        prior()
    return model


def exact_draws(model: pm.Model, seed: int) -> dict[str, np.ndarray]:
    """Return 4 × 1,000 independent draws by forward sampling, with rejection if `x` is ordered."""
    x = model["x"]
    if "_LKJCholeskyCov" in type(x.owner.op).__name__:  # It cannot be batched.
        draws = pm.draw(x, 4000, random_seed=seed, mode="FAST_COMPILE")
    else:
        batched = pm.distributions.shape_utils.change_dist_size(x, 30_000, expand=True)
        draws = pm.draw(batched, random_seed=seed, mode="FAST_COMPILE")
    if getattr(model.rvs_to_transforms[x], "name", "") in ("ordered", "chain"):
        draws = draws[(np.diff(draws) > 0).all(1)]
    return {"x": draws[:4000].reshape(4, 1000, *draws.shape[1:])}
