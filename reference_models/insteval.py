"""Ratings of lectures, with crossed intercepts: 73,421 rows, 2,972 students and 1,128 lecturers."""

from functools import cache

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import linalg, sparse, stats

from .applied import AppliedModel, sample_standard_normal
from .cache import load_or_compute
from .problems._integration import integrate_gauss_hermite
from .problems._problem import encode_groups, load_r_dataset

MEAN_SD = 2.0


def insteval(student: np.ndarray, lecturer: np.ndarray, y: np.ndarray) -> None:
    mean = numpyro.sample("mean", dist.Normal(0, MEAN_SD))
    sd = numpyro.sample("sd", dist.HalfNormal(1).expand([2]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    u = sd[0] * sample_standard_normal("u", student.max() + 1)
    v = sd[1] * sample_standard_normal("v", lecturer.max() + 1)
    numpyro.sample("y", dist.Normal(mean + u[student] + v[lecturer], sigma), obs=y)


@cache
def load_insteval() -> tuple[np.ndarray, ...]:
    table = load_r_dataset("lme4", "InstEval")
    return *map(encode_groups, (table["s"], table["d"])), stats.zscore(table["y"].to_numpy(float))


def compute_logml(student: np.ndarray, lecturer: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Integrate the mean and the effects in closed form, and the three scales by quadrature."""
    ones, rows = np.ones(len(y)), np.arange(len(y))
    students = sparse.csr_array((ones, (rows, student)))
    others = sparse.hstack([sparse.csr_array((ones, (rows, lecturer))), ones[:, None]], "csr")
    cross, gram = students.T @ others, (others.T @ others).toarray()
    counts, student_sums, other_sums = students.sum(0), students.T @ y, others.T @ y

    def compute_log_joint(log_scales: np.ndarray) -> float:
        student_sd, lecturer_sd, sigma = scales = np.exp(log_scales)
        # Precisions are in units of 1 / sigma². The students' block is diagonal: eliminate it.
        student_prior = (sigma / student_sd) ** 2
        other_prior = (sigma / np.append(np.full(len(gram) - 1, lecturer_sd), MEAN_SD)) ** 2
        diagonal = counts + student_prior
        scaled = cross / diagonal[:, None]
        cholesky = linalg.cholesky(gram + np.diag(other_prior) - cross.T @ scaled, lower=True)
        sums = linalg.solve_triangular(cholesky, other_sums - scaled.T @ student_sums, lower=True)
        squares = y @ y - student_sums**2 @ (1 / diagonal) - sums @ sums
        log_det = np.log(diagonal / student_prior).sum()
        log_det += np.log(np.diag(cholesky) ** 2 / other_prior).sum()
        log_det += len(y) * np.log(2 * np.pi * sigma**2)
        prior = (stats.halfnorm.logpdf(scales) + log_scales).sum()
        return prior - (log_det + squares / sigma**2) / 2

    start = np.log([0.25, 0.4, 0.9])
    return integrate_gauss_hermite(lambda x: np.apply_along_axis(compute_log_joint, 1, x), start)


def load_reference() -> tuple[float, float]:
    return tuple(load_or_compute("logml/insteval", lambda: compute_logml(*load_insteval())))


MODEL = AppliedModel(insteval, load_insteval, load_reference)
