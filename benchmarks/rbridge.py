"""Run R's bridgesampling over many sets of draws, in one R process."""

import inspect
import itertools
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from reference_models.problems import Problem

R_DIRECTORY = Path(__file__).parent / "r"
METHODS = ("normal", "warp3")
NUM_CHECKED_DRAWS = 5  # Of each set, at which the R and JAX densities must agree.


class Runs(NamedTuple):
    """One value for each set of draws. A failure leaves NaN in `logml` and `se`."""

    logml: np.ndarray
    se: np.ndarray  # The `cv` of `error_measures`, which R offers for "normal" alone.
    seconds: np.ndarray


def run_problem(
    problem: Problem,
    sets: Iterable[np.ndarray],
    methods: Sequence[str],
    rscript: str,
    seeds: Iterable[int] | None = None,
) -> dict[str, Runs]:
    """Estimate logml from each set of draws by each method, timing only `bridge_sampler`.

    `r/densities/NAME.R` defines `log_density(x, data)`, and optionally `prepare(data)`, which
    converts the data (to one-based indices, for example). The names in `data` are those of the
    parameters of `problem.log_density`.

    Args:
        problem: A problem that has an R density.
        sets: Unconstrained draws, each of shape (chain, draw, dimension).
        methods: Methods of `bridge_sampler`, each with its defaults.
        rscript: The Rscript of an R that has bridgesampling.
        seeds: Of R's proposals, one for each set. By default, the sets' indices.

    Raises:
        RuntimeError: R failed, as it does if the two densities differ at a few draws of a set.
    """
    _, *names = inspect.signature(problem.log_density).parameters
    data = dict(zip(names, problem.args, strict=True))
    evaluate = jax.jit(jax.vmap(lambda x, args: problem.log_density(x, *args), in_axes=(0, None)))

    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        shutil.copyfile(R_DIRECTORY / "densities" / f"{problem.name}.R", directory / "density.R")
        num_sets = 0
        for draws, seed in zip(sets, seeds or itertools.count(), strict=False):
            _write_set(directory / str(num_sets), np.asarray(draws, float), data, evaluate)
            _write_array(directory / str(num_sets) / "seed", seed)
            num_sets += 1
        command = [rscript, R_DIRECTORY / "driver.R", directory, str(num_sets), *methods]
        if exit_code := subprocess.run(command, check=False).returncode:
            raise RuntimeError(f"{rscript} exited with code {exit_code}; its message is above.")
        shape = num_sets, len(methods), len(Runs._fields)
        results = np.fromfile(directory / "results").reshape(shape)
    return {method: Runs(*results[:, index].T) for index, method in enumerate(methods)}


def get_versions(rscript: str) -> dict[str, str]:
    """Return the versions of R and of bridgesampling."""
    code = 'cat(format(getRversion()), format(packageVersion("bridgesampling")))'
    output = subprocess.run([rscript, "-e", code], check=True, stdout=subprocess.PIPE, text=True)
    return dict(zip(("R", "bridgesampling"), output.stdout.split(), strict=True))


def _write_set(
    directory: Path,
    draws: np.ndarray,
    data: Mapping[str, ArrayLike],
    evaluate: Callable[..., jax.Array],
) -> None:
    if draws.ndim != 3:
        raise ValueError(
            f"A set of draws must have shape (chain, draw, dimension), not {draws.shape}."
        )
    flat_draws = draws.reshape(-1, draws.shape[-1])
    points = flat_draws[np.linspace(0, len(flat_draws) - 1, NUM_CHECKED_DRAWS, dtype=int)]
    (directory / "data").mkdir(parents=True)
    _write_array(directory / "draws", draws)
    _write_array(directory / "points", points)
    with jax.enable_x64(True):
        _write_array(directory / "log_density", evaluate(points, tuple(data.values())))
    for name, values in data.items():
        _write_array(directory / "data" / name, values)


def _write_array(path: Path, values: ArrayLike) -> None:
    """Write what `read_array` in driver.R reads: binary, so that both sides get the same bits."""
    array = np.asarray(values)
    header = np.array([array.dtype.kind in "iub", array.ndim, *array.shape], np.int32)
    path.write_bytes(header.tobytes() + array.astype(np.float64).tobytes(order="F"))
