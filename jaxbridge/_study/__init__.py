"""Simulation studies: many replications of a function that returns estimates."""

import dataclasses
import numbers
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from .._backend.dispatch import is_traced
from .._backend.progress import create_progress_bar
from .._estimate import Estimate
from .._estimators.inputs import read_key
from .batches import choose_batch_config, run_batches
from .checkpoint import Checkpoint
from .program import Replication, trace_replication
from .result import Study
from .truth import match_truth

# Results are held in host memory. These heuristic limits catch a mistyped size before it is filled.
MAX_REPLICATIONS = 100_000_000
MAX_RESULT_GIB = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Record:
    """The fields of an estimate that a study keeps. Their names are a checkpoint's column names."""

    logml: jax.Array
    se: jax.Array
    status: jax.Array
    num_evals: jax.Array
    method: str = dataclasses.field(metadata={"static": True})


def study(
    fn: Callable[[jax.Array], Any],
    key: jax.Array | int,
    replications: int,
    *,
    truth: Any = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Any:
    """Run a function many times, in compiled batches, and summarise the estimates that it returns.

    Replication `i` is `fn(jax.random.fold_in(key, i))`. Up to rounding, its result does not depend
    on the batch size, the devices, the number of replications or an interruption. A replication
    that fails a check counts in `Study.refused`, and affects no other.

    Args:
        fn: A function of one JAX key that works under `jax.jit` and `jax.vmap`. It returns an
            `Estimate`, or any pytree of estimates and arrays.
        key: A JAX key or an integer seed.
        replications: How many times to run it.
        truth: The true logml: a number, or a pytree prefix of the result with None where it is
            unknown. Where each replication has its own data, pass a JAX function that returns
            those from the same key that `fn` gets.
        batch_size: How many replications run at once, over all cores or devices together. The
            default is chosen from the size of the largest array in one replication.
        mesh: A `jax.sharding.Mesh` of any shape, over whose devices each batch is sharded. If it
            spans processes, each must make the same call, and each gets the whole result.
        checkpoint: A file in which to keep the finished replications. If it exists, the study
            resumes from it, and may extend it to more replications.

    Returns:
        What `fn` returns, with each `Estimate` replaced by a `Study`. Every other array is a NumPy
        array with a leading replication axis.

    Raises:
        ValueError: If an option is invalid, or the checkpoint is damaged or from another study.
            The file is then not modified.

    Example:
        >>> import jax, jax.scipy.stats as stats, jaxbridge as jb
        >>> def replicate(key):
        ...     draws = jax.random.normal(key, (1000, 3))
        ...     return jb.bridge(lambda x: stats.norm.logpdf(x).sum(), draws, key, method="normal")
        >>> result = jb.study(replicate, 0, 200, truth=0.0)
        >>> result.logml.shape, bool(result.rmse < 0.02)
        ((200,), True)
    """
    if not callable(fn):
        raise TypeError(
            f"fn must be a function of a key, not {type(fn).__name__}. The order of the arguments "
            "is (fn, key, replications)."
        )
    replications = _read_count("replications", replications)
    batch_size = None if batch_size is None else _read_count("batch_size", batch_size)
    if not (mesh is None or isinstance(mesh, Mesh)):
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}. For all devices, pass "
            'jax.make_mesh((jax.device_count(),), ("replication",)).'
        )
    key_data = jax.random.key_data(read_key(key))
    if is_traced(key_data):
        raise TypeError("study compiles and batches fn itself. Call it outside any trace.")
    key_data = np.asarray(key_data)

    replication = trace_replication(lambda key: _extract_records(fn(key)), key_data)
    outputs = jax.tree.leaves_with_path(replication.output_structs, is_leaf=_is_record)
    if not outputs:
        raise TypeError("fn returned nothing. Return an Estimate, or a pytree of estimates.")
    shapes = {path: output.logml.shape for path, output in outputs if _is_record(output)}
    if is_stacked := callable(truth):
        truth_replication = trace_replication(truth, key_data)
        truth = _run_replications("truth", truth_replication, replications, batch_size, mesh, None)
    truths = match_truth(truth, shapes, replications, is_stacked)
    return jax.tree.map_with_path(
        lambda path, leaf: Study(**vars(leaf), truth=truths.get(path)) if path in shapes else leaf,
        _run_replications("study", replication, replications, batch_size, mesh, checkpoint),
        is_leaf=_is_record,
    )


def _run_replications(
    label: str,
    replication: Replication,
    num_replications: int,
    batch_size: int | None,
    mesh: Mesh | None,
    path: str | os.PathLike[str] | None,
) -> Any:
    """Return the outputs of all replications, stacked along axis 0. `path` is a checkpoint."""
    structs, treedef = jax.tree.flatten(replication.output_structs)
    if not structs:  # A callable truth may return only None.
        return replication.output_structs
    gib = num_replications * sum(struct.size * struct.dtype.itemsize for struct in structs) / 2**30
    if gib > MAX_RESULT_GIB:
        raise ValueError(
            f"The results of replications={num_replications:,} would take {gib:,.1f} GiB, and the "
            f"limit is {MAX_RESULT_GIB} GiB. Return summaries instead of draws or data."
        )
    columns = [np.empty((num_replications, *struct.shape), struct.dtype) for struct in structs]
    config = choose_batch_config(replication, num_replications, batch_size, mesh)
    checkpoint = None if path is None else Checkpoint(path, replication, config)
    num_done = checkpoint.restore_columns(columns) if checkpoint else 0
    try:
        with create_progress_bar(label, num_replications - num_done, " replications") as bar:
            for batch in run_batches(replication, config, range(num_done, num_replications)):
                for column, values in zip(columns, batch, strict=True):
                    column[num_done : num_done + len(values)] = values
                num_done += len(batch[0])
                if checkpoint:
                    checkpoint.save_columns(columns, num_done)
                bar.update(len(batch[0]))
    finally:
        if checkpoint:  # An interrupt or an error loses no finished batch.
            checkpoint.save_columns(columns, num_done, force=True)
    return jax.tree.unflatten(treedef, columns)


def _extract_records(result: Any) -> Any:
    def extract_record(leaf: Any) -> Any:
        if not isinstance(leaf, Estimate):
            return leaf
        return _Record(leaf.logml, leaf.se, leaf.code, leaf.num_evals, leaf.method)

    return jax.tree.map(extract_record, result, is_leaf=lambda node: isinstance(node, Estimate))


def _is_record(node: object) -> bool:
    return isinstance(node, _Record)


def _read_count(name: str, count: Any) -> int:
    value = np.asarray(count).item() if getattr(count, "shape", None) == () else count
    is_integer = isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0
    if not (is_integer and 1 <= float(value) <= MAX_REPLICATIONS):
        raise ValueError(
            f"{name} is {count!r}. It must be a whole number from 1 to {MAX_REPLICATIONS:,}."
        )
    return int(float(value))
