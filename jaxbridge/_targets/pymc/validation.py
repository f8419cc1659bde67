"""Reject models whose density is random or unnormalized, which MCMC tolerates."""

from typing import Any

import numpy as np
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pytensor.graph.basic import equal_computations
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RNGConsumerOp

from ..._backend import private_models
from .ordered import flatten_transform, get_ordered_transform, is_exchangeable

_POINT_MASS_OPS = {"CensoredRV", "DiracDeltaRV", private_models.HURDLE_OP}
_UNNORMALIZED_OPS = {"CARRV", "ICARRV"}
# A round trip may change a draw by these amounts, and rounding near a bound may alter this many
# draws. Heuristics, far above float64 rounding.
ROUND_TRIP_RTOL, ROUND_TRIP_ATOL, MAX_ROUND_TRIP_FAILURES = 1e-5, 1e-9, 2


def check_variables(model: Any) -> None:
    """Raise unless every free variable is continuous and every density has its constant."""
    if not model.free_RVs:
        raise ValueError(
            "The model has no free variables. With none, the marginal likelihood is the likelihood."
        )
    for rv in model.free_RVs:
        if not rv.dtype.startswith("float"):
            raise TypeError(
                f"The free variable {rv.name} is discrete, and only continuous ones can be "
                "integrated. Sum it out, with pm.Mixture or pymc_extras.marginalize, and fit "
                "again. If it stands for missing counts, drop those rows."
            )
        if _POINT_MASS_OPS & _get_op_names(rv):
            raise TypeError(
                f"The prior of {rv.name} has a point mass, which an integral over continuous draws "
                "misses. Use pm.Truncated, or compare the point and the rest as two models."
            )
        steps = [step.name for step in flatten_transform(model.rvs_to_transforms[rv])]
        if "circular" in steps and len(steps) > 1:
            raise ValueError(
                f"{rv.name} chains the circular transform with another, so the integral is "
                "infinite. Pass only one, as default_transform."
            )
    for rv in model.basic_RVs:
        op_names = _get_op_names(rv)
        check_not_random(bool(op_names & {"MinibatchRandomVariable", "SimulatorRV"}))
        for op_name in op_names & _UNNORMALIZED_OPS:
            raise ValueError(
                f"{rv.name} has the distribution {op_name.removesuffix('RV')}, whose density in "
                "PyMC lacks its normalising constant. Write it as pm.MvNormal with a precision "
                "matrix."
            )


def check_not_random(is_random: bool) -> None:
    """Raise if the density is random."""
    if is_random:
        raise ValueError(
            "The model's density is random: it has a Minibatch or total_size, a Simulator, or a "
            "random variable that is not registered in the model. Use all the data and an explicit "
            "likelihood, and give each random variable a name."
        )


def find_narrowing_candidates(model: Any) -> list[str]:
    """Return the variables with a proper prior, whose transform may not cover its support."""
    return [
        rv.name
        for rv in model.free_RVs
        if (transform := model.rvs_to_transforms[rv]) is not None
        and not (is_improper(rv) or private_models.lacks_random_method(rv))
        and not _is_default_transform(rv, transform)
    ]


def check_round_trip(name: str, transform: Any, before: np.ndarray, after: np.ndarray) -> None:
    """Raise if prior draws change on a round trip through the unconstrained scale."""
    before, after = (part.reshape(len(part), -1) for part in (before, after))
    tolerance = ROUND_TRIP_RTOL * np.abs(before).max(1, keepdims=True) + ROUND_TRIP_ATOL
    failed = np.isfinite(before).all(1) & ~(np.abs(after - before) <= tolerance).all(1)
    if failed.sum() > MAX_ROUND_TRIP_FAILURES:
        steps = " and ".join(step.name for step in flatten_transform(transform))
        raise ValueError(
            f"The {steps} transform of {name} is narrower than its prior: it cuts off "
            f"{100 * failed.mean():.2g}% of the mass, so the prior does not integrate to 1. Use a "
            "distribution that is normalised there, such as pm.Truncated, or write the density "
            "with pm.Flat and pm.Potential."
        )


def check_prior_sampler(model: Any) -> None:
    """Raise unless forward sampling draws from the free variables' terms of the density."""
    for rv in model.free_RVs:
        if is_improper(rv):
            reason = "is flat, apart from any Potential"
        elif private_models.lacks_random_method(rv):
            reason = "has no random method"
        elif is_partly_observed(rv):
            reason = "is tied to observed elements"
        elif get_ordered_transform(model.rvs_to_transforms[rv]) and not is_exchangeable(rv):
            reason = "is ordered, with elements that are not exchangeable"
        else:
            continue
        raise ValueError(
            f"This method needs a proper prior that can be sampled, but that of {rv.name} "
            f"{reason}. Use bridge, which needs only the density."
        )


def is_improper(rv: Any) -> bool:
    """Return whether a variable's prior is improper."""
    return bool({"FlatRV", "HalfFlatRV"} & _get_op_names(rv))


def is_partly_observed(rv: Any) -> bool:
    """Return whether a variable holds the missing elements of a multivariate observation."""
    return "PartialObservedRV" in _get_op_names(rv)


def is_plain(rv: Any) -> bool:
    """Return whether a variable is built only from PyMC's library of normalised distributions."""
    random_ops = (op for op in _get_ops(rv) if isinstance(op, RNGConsumerOp))
    return all(
        type(op).__module__.startswith(("pymc.distributions.", "pytensor."))
        and not isinstance(op, CustomDistRV | CustomSymbolicDistRV)
        for op in random_ops
    )


def _is_default_transform(rv: Any, transform: Any) -> bool:
    if private_models.LKJ_CHOLESKY_COV_OP in _get_op_names(rv):
        # Its transform covers only the positive values of sd_dist.
        scales = rv.owner.inputs[-1]
        return getattr(private_models.get_default_transform(scales), "name", "") == "log"
    if type(transform).__module__.startswith("pymc.dims"):
        if transform.name not in ("log", "logodds"):
            return transform.name != "interval"
        return getattr(private_models.get_default_transform(rv), "name", "") == transform.name
    default = private_models.get_default_transform(rv)
    inputs = rv.type(), *rv.owner.inputs
    return type(default) is type(transform) and equal_computations(
        [default.forward(*inputs)], [transform.forward(*inputs)]
    )


def _get_op_names(rv: Any) -> set[str]:
    return {cls.__name__ for op in _get_ops(rv) for cls in type(op).__mro__}


def _get_ops(rv: Any) -> list[Any]:
    """Return the `Op`s of a variable's distribution, and of those that it is built from."""
    named = [part for part in ancestors(rv.owner.inputs) if part.name]
    return [
        getattr(part.owner.op, "core_op", part.owner.op)
        for part in ancestors([rv], blockers=named)
        if part.owner is not None and (part is rv or not part.name)
    ]
