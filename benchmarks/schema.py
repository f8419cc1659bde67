"""The columns of every table. A key is that of a row in the JSON; a label is the manual's."""

from typing import NamedTuple


class Column(NamedTuple):
    """`format_spec` formats a number. `template` wraps the number, or a one-word string."""

    key: str
    label: str
    format_spec: str = ""
    template: str = "{}"


CODE, RATIO, INTEGER = "`{}`", "{}×", ",.0f"

PROBLEM = Column("problem", "problem", template=CODE)
MODEL = Column("model", "model")
LIBRARY = Column("library", "library")
VERSION = Column("version", "version")
METHOD = Column("method", "method")
PRECISION = Column("precision", "precision")
ESTIMATOR = Column("estimator", "estimator", template=CODE)
DESCRIPTION = Column("description", "description")
DIMENSIONS = Column("num_dimensions", "parameters", INTEGER)
FINAL_STAGE = Column("final_stage", "final stage")
RUNS = Column("num_runs", "runs", INTEGER)
FAILED = Column("num_failed", "failed", INTEGER)
RMSE = Column("rmse", "RMSE", ".2g")
MEDIAN_SE = Column("median_se", "median `se`", ".2g")
COVERAGE = Column("coverage", "coverage", ".1%")
COVERED = Column("num_covered", "within 1.96 `se`", INTEGER)
OUTLIERS = Column("num_outliers", "beyond 5 `se`", INTEGER)
MAX_Z = Column("max_z", "largest error, in `se`", ".1f")
FIRST_SECONDS = Column("first_seconds", "first call, s", ".2g")
WARM_SECONDS = Column("warm_seconds", "warm, s", ".2g")
WARM_MS = Column("warm_ms", "warm, ms", ".2g")
COMPILATIONS = Column("num_compilations", "compilations after the first call", INTEGER)
PEAK_GB = Column("peak_gb", "peak memory, GB", ".2g")
DEFAULT_RMSE = Column("rmse", "default", ".2g")
DEFAULT_MS = Column("warm_ms", "default, ms", ".2g")
R_WARP3_RMSE = Column("r_warp3_rmse", "RMSE: R warp3", ".2g")
R_WARP3_MS = Column("r_warp3_ms", "R warp3, ms", ".2g")
BAYESFAST_RMSE = Column("bayesfast_rmse", "bayesfast", ".2g")
SPEEDUP = Column("speedup", "ratio", ".3g", RATIO)
EVALS_PER_DRAW = Column("evals_per_draw", "evaluations a draw", ".2g")
DENSITY_RATIO = Column("density_ratio", "over the density alone", ".2g", RATIO)
SE = Column("se", "`se`", ".2g")
ERROR = Column("error", "error", ".2g")
STAGES = Column("stages", "stages")
FAILURE_RATE = Column("failure_rate", "failed", ".0%")
CORRECT_RATE = Column("correct_rate", "correct", ".0%")

_ESTIMATORS = (MODEL, ESTIMATOR, FAILURE_RATE, RMSE, COVERAGE, MAX_Z)
_POSTERIOR, _DRAWS = Column("posterior", "posterior"), Column("draws", "draws")


def _build_time_columns(key: str, label: str, warm_label: str = "warm") -> tuple[Column, Column]:
    return (
        Column(f"{key}_first_seconds", f"{label}: first, s", ".2g"),
        Column(f"{key}_warm_ms", f"{warm_label}, ms", ".2g"),
    )


_SIZES = (*_build_time_columns("small", "small"), *_build_time_columns("large", "large"))

# Saved as JSON, and shown in the manual.
MANUAL_TABLES = {
    "standard": (
        *(PROBLEM, DIMENSIONS, R_WARP3_RMSE, DEFAULT_RMSE),
        Column("warp3_rmse_ratio", "ratio", ".2g"),
        *(R_WARP3_MS, DEFAULT_MS, SPEEDUP, EVALS_PER_DRAW, DENSITY_RATIO),
        Column("r_normal_ms", "R normal, ms", ".2g"),
        Column("normal_ms", '`"normal"`, ms', ".2g"),
        SPEEDUP._replace(key="normal_speedup"),
    ),
    "scales": (
        *(PROBLEM, DESCRIPTION, DIMENSIONS, R_WARP3_RMSE, DEFAULT_RMSE),
        *(R_WARP3_MS, DEFAULT_MS, SPEEDUP, EVALS_PER_DRAW),
    ),
    "hard": (
        *(PROBLEM, DESCRIPTION, DIMENSIONS, R_WARP3_RMSE, BAYESFAST_RMSE, DEFAULT_RMSE),
        Column("rmse_ratio", "ratio to the best peer", ".2g"),
        *(FINAL_STAGE, R_WARP3_MS, DEFAULT_MS, SPEEDUP, FIRST_SECONDS),
    ),
    "applied-cost": (
        *(PROBLEM, DIMENSIONS, Column("sampler_seconds", "sampler, CPU s", ".3g")),
        Column("first_fraction", "first call, as a fraction", ".2g"),
        Column("warm_fraction", "warm call", ".2g"),
        *(DENSITY_RATIO, SE, ERROR, STAGES, PEAK_GB),
    ),
    "applied-coverage": (PROBLEM, RUNS, FAILED, MEDIAN_SE, RMSE, COVERAGE, MAX_Z),
    "flow": (PROBLEM, BAYESFAST_RMSE, Column("rmse", '`"flow"`', ".2g"), WARM_MS, FIRST_SECONDS),
    "target-se": (PROBLEM, Column("max_se", "largest `se`", ".2g"), RMSE, RUNS, COVERED, WARM_MS),
    "large": (PROBLEM, DESCRIPTION, DIMENSIONS, RMSE, WARM_SECONDS, PEAK_GB),
    "scripts": (
        Column("quantity", "quantity"),
        Column("value", "measured", ".3g"),
        Column("unit", "unit"),
    ),
    "interfaces": (
        Column("interface", "default call through"),
        *_SIZES,
        *_build_time_columns("vmap", "`vmap`", "each"),
        *_build_time_columns("study", "`study`", "each"),
    ),
    "interfaces-estimators": (ESTIMATOR._replace(label="through NumPyro"), *_SIZES),
    "throughput-cpu": (
        *(Column("call", "call"), METHOD._replace(template='`"{}"`'), FIRST_SECONDS),
        *(Column("rate", "estimates per second", INTEGER), Column("r_rate", "R's", ".2g"), SPEEDUP),
        *(RMSE, Column("r_rmse", "R's", ".2g"), COVERAGE),
        Column("peak_mb", "peak memory, MB", INTEGER),
    ),
    "throughput-compilation": (
        *(Column("interface", "interface"), FIRST_SECONDS._replace(format_spec=".3g")),
        *(Column("nuts_seconds", "NUTS, s", ".3g"), Column("ratio", "ratio", ".2g", RATIO)),
    ),
    "throughput-latent": (
        *(PROBLEM, FIRST_SECONDS, WARM_MS, RUNS, FAILED, Column("max_se", "largest `se`", ".2g")),
        MAX_Z,
    ),
    "gpu-accuracy": (Column("call", "call"), PRECISION, SE, ERROR, MAX_Z._replace(label="in `se`")),
    "gpu-studies": (
        *(METHOD._replace(template='`"{}"`'), PRECISION),
        Column("rate", "estimates per second", INTEGER),
        *(Column("cpu_rate", "on the CPU", INTEGER), SPEEDUP, FIRST_SECONDS),
        *(RMSE, COVERAGE, FAILURE_RATE),
    ),
    "gpu-calls": (
        *(PROBLEM, DIMENSIONS, WARM_SECONDS, Column("cpu_warm_seconds", "on the CPU", ".2g")),
        *(SPEEDUP, FIRST_SECONDS, Column("cpu_first_seconds", "on the CPU", ".2g")),
        *(SE, ERROR, STAGES),
    ),
    "smc": (PROBLEM, LIBRARY, RMSE, FIRST_SECONDS, WARM_SECONDS),
    "calibration-gaussian": (
        *(_POSTERIOR, DIMENSIONS, _DRAWS, Column("ess", "ESS", ".2g"), PRECISION, METHOD),
        *(MEDIAN_SE, COVERAGE, Column("r_coverage", "R's", ".1%"), OUTLIERS, FAILED),
    ),
    "calibration-stages": (
        *(_POSTERIOR, _DRAWS),
        *(Column(method, f'`"{method}"`', ".1%") for method in ("auto", "flow", "annealed")),
    ),
    "calibration-fits": (
        _POSTERIOR._replace(template=CODE),
        Column("num_divergences", "median divergences", INTEGER),
        *(Column("call", "call"), _DRAWS, RUNS, FAILURE_RATE, MEDIAN_SE),
        *(COVERAGE, OUTLIERS, CORRECT_RATE),
    ),
    "calibration-symmetries": (MODEL, LIBRARY, RUNS, FAILED, MEDIAN_SE, RMSE, MAX_Z),
    "counts": (
        *(Column("family", "likelihood"), Column("total", "count", INTEGER)),
        *(RUNS, FAILED, MEDIAN_SE, RMSE, COVERAGE, MAX_Z),
    ),
    "comparisons": (
        Column("quantity", "quantity"),
        Column("value", "measured", ".2g"),
        Column("unit", "unit"),
    ),
    "comparisons-coverage": (
        *(Column("quantity", "quantity"), Column("num_values", "values", INTEGER), RUNS),
        *(MEDIAN_SE, COVERAGE, Column("min", "lowest", ".1%"), Column("max", "highest", ".1%")),
    ),
    "hypotheses": (
        *(PROBLEM, Column("log_bf", "exact log BF", ".3f"), RUNS, FAILED, MEDIAN_SE, RMSE),
        *(COVERAGE, MAX_Z, FIRST_SECONDS, Column("bridge_seconds", "`bridge`'s, s", ".2g")),
        WARM_SECONDS,
    ),
    "estimators-conjugate": _ESTIMATORS,
    "estimators-hier": _ESTIMATORS,
    "libraries-accuracy": (LIBRARY, Column("models", "models"), MAX_Z),
    "libraries-coverage": (MODEL, RUNS, COVERAGE),
    "libraries-evaluations": (
        *(MODEL, DIMENSIONS, Column("sampler_evals", "emcee's evaluations", INTEGER)),
        Column("num_evals", "the default's", INTEGER),
        *(Column("ratio", "ratio", ".2g"), SE, ERROR, STAGES),
    ),
    "libraries-speed": (PROBLEM, Column("ratio", "PyMC over JAX", ".2f", RATIO)),
    "stan": (
        *(MODEL, RUNS, MEDIAN_SE, RMSE, MAX_Z, Column("r_normal_rmse", "RMSE: R normal", ".2g")),
        *(R_WARP3_RMSE, WARM_MS, Column("r_normal_ms", "R normal, ms", ".2g"), R_WARP3_MS),
        SPEEDUP._replace(label="ratio to the faster"),
    ),
}

# Only printed: the cases behind a table, the figures in the manual's prose, and other checkouts.
DIAGNOSTIC_TABLES = {
    "peers-cases": (
        *(PROBLEM, LIBRARY, METHOD, RUNS, FAILED, RMSE),
        Column("max_error", "largest error, failed sets included", ".2g"),
        *(MEDIAN_SE, COVERED, FINAL_STAGE, FIRST_SECONDS, WARM_MS),
        *(EVALS_PER_DRAW, COMPILATIONS, PEAK_GB),
    ),
    "interfaces-cases": (
        *(ESTIMATOR, Column("interface", "interface"), Column("call", "call")),
        *(Column("size", "size"), FIRST_SECONDS, WARM_MS, RUNS, FAILED, MEDIAN_SE),
        Column("rms_z", "RMS error, in `se`", ".2f"),
    ),
    "baseline-speed": (
        PROBLEM,
        Column("baseline_version", "baseline version"),
        Column("baseline_first_seconds", "baseline: first call, s", ".3g"),
        Column("first_seconds", "this version, s", ".3g"),
        Column("first_ratio", "ratio", ".2f", RATIO),
        Column("baseline_warm_ms", "baseline: warm, ms", ".3g"),
        Column("warm_ms", "this version, ms", ".3g"),
        Column("warm_ratio", "ratio", ".2f", RATIO),
    ),
    "baseline-closures": (
        Column("checkout", "checkout"),
        *(VERSION, Column("num_calls", "calls", INTEGER), COMPILATIONS, WARM_MS),
        Column("memory_growth_mb", "memory growth, MB", INTEGER),
    ),
    "calibration-cases": (_POSTERIOR, _DRAWS, METHOD, RUNS, FAILED, COVERAGE, OUTLIERS),
    "naive-radon": (RUNS, FAILED, Column("mean_error", "mean error, unchecked", ".0f")),
    "accuracy-cases": (LIBRARY, MODEL, Column("status", "status"), MEDIAN_SE, RMSE, MAX_Z),
    "coverage-cases": (MODEL, RUNS, FAILED, RMSE, Column("rms_z", "RMS error, in `se`", ".2f")),
    "libraries-priors": (
        *(Column("group", "priors"), RUNS, MAX_Z, Column("max_se", "largest `se`", ".2g")),
        Column("rejected", "rejected"),
    ),
}
