"""The reference models in PyMC."""

import pymc as pm

from .problems import PROBLEMS


def build(name: str) -> pm.Model:
    """Return a model of `data.EXACT`, or "hier" (which is "H0"), "wells" or "radon"."""
    with pm.Model() as model:
        if name == "beta-binomial":
            pm.Binomial("k", 10, pm.Beta("theta", 1, 1), observed=2)
        elif name == "schools":
            y, standard_errors = PROBLEMS[name].args
            mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
            pm.Normal("y", mu + tau * pm.Normal("z", shape=8), standard_errors, observed=y)
        elif name == "wells":
            design, y = PROBLEMS[name].args
            logit = pm.Data("design", design) @ pm.Normal("beta", 0, 2.5, shape=5)
            pm.Bernoulli("y", logit_p=logit, observed=y)
        elif name == "radon":
            county, basement, y = PROBLEMS[name].args
            mu, beta = pm.Normal("mu", 0, 10), pm.Normal("beta", 0, 10)
            a = pm.Normal("a", mu, pm.HalfNormal("sd_a"), shape=85)
            mean = a[pm.Data("county", county)] + beta * pm.Data("basement", basement)
            pm.Normal("y", mean, pm.HalfNormal("sd_y"), observed=y)
        elif name in ("hier", "H0", "H1"):
            (y,) = PROBLEMS["hier"].args
            mu = pm.Normal("mu") if name == "H1" else 0
            theta = pm.Normal("theta", mu, pm.InverseGamma("v", 1, 1) ** 0.5, shape=20)
            pm.Normal("y", theta, 1, observed=y)
        else:
            raise ValueError(f"name={name!r} is not a reference model that is written in PyMC.")
    return model
