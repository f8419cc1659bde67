"""Posteriors with a known log marginal likelihood, by name. Data load on first use."""

from . import (
    banana,
    cauchy,
    cbpp,
    centered,
    funnel,
    groups,
    held_out,
    hier,
    lsat,
    lung,
    mroz,
    mtcars,
    oxboys,
    quine,
    radon,
    ring,
    rotated,
    schools,
    sleepstudy,
    wages,
    wells,
)
from ._problem import ExactSampler, NormalTransformSampler, NutsSampler, Problem

__all__ = ["PROBLEMS", "ExactSampler", "NormalTransformSampler", "NutsSampler", "Problem"]

_STANDARD = (hier, schools, wells, radon)
_FURTHER = (quine, lung, cbpp, wages, mtcars, mroz, sleepstudy, oxboys, lsat)
_REAL = {module.PROBLEM.name: module.PROBLEM for module in _STANDARD + _FURTHER}
_HARD = {module.PROBLEM.name: module.PROBLEM for module in (funnel, banana, cauchy, ring)}
_HARD |= {problem.name: problem for problem in rotated.PROBLEMS + held_out.PROBLEMS}
_CENTERED = {problem.name: problem for problem in (groups.PROBLEM, *centered.PROBLEMS)}
PROBLEMS = _REAL | _HARD | _CENTERED
