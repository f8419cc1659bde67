"""The cost of the density alone, as jaxbridge compiles it. No public function exposes that."""

from typing import Any

from jaxbridge._core.precision import retry_in_float64
from jaxbridge._estimators.sample import prepare_sample
from jaxbridge._targets.function import read_target

from .timing import Timing, time_calls

NUM_WARM_CALLS = 5
MAX_WARM_SECONDS = 0.5  # One call suffices for a slow density.


def time_density(density: Any, draws: Any, args: tuple = ()) -> Timing:
    """Time the evaluation of a function or a target at all of its (chain, draw, ...) draws."""
    target, posterior = read_target(density, draws, args, 0, None)

    def time_evaluations() -> Timing:
        compiled, sample = prepare_sample(target, posterior)
        points = sample.draws.reshape(-1, sample.draws.shape[-1]).copy()
        calls = [lambda: compiled(points)] * (1 + NUM_WARM_CALLS)
        return time_calls(calls, max_warm_seconds=MAX_WARM_SECONDS)

    with target.evaluating():
        return retry_in_float64(time_evaluations)
