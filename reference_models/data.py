"""The small problems that are also written in NumPy and PyMC, and their exact values."""

from .problems import hier, schools
from .problems.calibration import CALIBRATION_PROBLEMS

SMALL_PROBLEMS = {
    "beta-binomial": CALIBRATION_PROBLEMS["binomial"],
    "H0": hier.PROBLEM,
    "H1": hier.H1_PROBLEM,
    "schools": schools.PROBLEM,
}
EXACT = {name: problem.logml for name, problem in SMALL_PROBLEMS.items()}
