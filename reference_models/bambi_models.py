"""Bambi models, each with a value found by quadrature that uses neither Bambi nor PyMC."""

import bambi as bmb
import numpy as np
import pandas as pd
from scipy import special, stats


def table() -> pd.DataFrame:
    """Return simulated rows. The predictor is far from 0, so that centring it matters."""
    rng = np.random.default_rng(7)
    group, x = np.arange(48) % 6, rng.normal(10, 2, 48)
    y = 1 + 0.5 * (x - 10) + rng.normal(0, 1, 6)[group] + rng.normal(0, 1, 48)
    grade = pd.Categorical(np.array(["a", "b", "c"])[np.digitize(y, [0.3, 1.5])], ordered=True)
    return pd.DataFrame(
        {
            "x": x,
            "y": y,
            "group": np.array(list("uvwxyz"))[group],
            "kind": np.array(list("pqr"))[np.arange(48) // 16],
            "success": (y > 1).astype(int),
            "count": rng.poisson(np.exp(y / 2)),
            "size": np.exp(y / 2),
            "share": special.expit(y),
            "grade": grade,
        }
    )


def build(name: str) -> tuple[bmb.Model, float]:
    """Return the "plain", "mixed" or "logistic" model, and its log marginal likelihood."""
    data = table()
    centered_x = (data.x - data.x.mean()).to_numpy()
    priors = {
        "Intercept": bmb.Prior("Normal", mu=0, sigma=3),
        "x": bmb.Prior("Normal", mu=0, sigma=1),
    }
    if name == "logistic":
        a, b = np.meshgrid(np.linspace(-4, 4, 201), np.linspace(-3, 5, 201))
        eta = a[..., None] + b[..., None] * centered_x
        terms = special.log_expit(eta * (2 * data.success.to_numpy() - 1)).sum(-1)
        terms += stats.norm.logpdf(a, 0, 3) + stats.norm.logpdf(b)
        model = bmb.Model("success ~ x", data, family="bernoulli", priors=priors)
        return model, float(special.logsumexp(terms) + 2 * np.log(0.04))

    priors["sigma"] = bmb.Prior("HalfNormal", sigma=2)
    if name == "mixed":
        priors["1|group"] = bmb.Prior("Normal", mu=0, sigma=priors["sigma"])
    formula = "y ~ x" if name == "plain" else "y ~ x + (1|group)"
    return bmb.Model(formula, data, priors=priors), gaussian_logml(data, name == "mixed")


def gaussian_logml(data: pd.DataFrame, mixed: bool) -> float:
    """Return the value for `y ~ x`, with `(1|group)` if mixed, under the priors of `build`."""
    centered_x, group, y = (
        part.to_numpy() for part in (data.x - data.x.mean(), data.group, data.y)
    )
    # The coefficients integrate out in closed form, which leaves the log scales.
    log_scales = np.arange(-12, 3, 0.05)
    log_weights = stats.halfnorm.logpdf(np.exp(log_scales), scale=2) + log_scales + np.log(0.05)
    terms = []
    for sd, log_weight in (
        zip(np.exp(log_scales), log_weights, strict=True) if mixed else [(0.0, 0.0)]
    ):
        group_covariance = sd**2 * (group[:, None] == group)
        eigenvalues, eigenvectors = np.linalg.eigh(
            9 + np.outer(centered_x, centered_x) + group_covariance
        )
        scales = np.sqrt(eigenvalues.clip(0) + np.exp(2 * log_scales)[:, None])
        terms.append(
            log_weight + log_weights + stats.norm.logpdf(y @ eigenvectors, 0, scales).sum(1)
        )
    return float(special.logsumexp(terms))
