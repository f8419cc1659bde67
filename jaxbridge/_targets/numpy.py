"""The target made of a function that JAX cannot trace."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._backend.dispatch import is_traced
from .._core.layout import format_key_path, get_position_struct, restore_key_order
from .._core.target import Draws, PyTree, Target
from .._readers.emcee import has_blobs
from .bound_function import BoundFunction, check_args
from .function import FunctionTarget, broadcast_constraints, read_function_draws
from .host_callback import evaluate_host_density, float64_context


def from_numpy(
    fn: Callable[..., Any],
    *,
    vectorized: bool = False,
    grad: Callable[..., Any] | None = None,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
) -> Target:
    """Make a target from NumPy or SciPy code, or from any other black box.

    The function gets NumPy arrays in float64, whatever JAX's precision, and an exception that it
    raises reaches the caller as it is. It is called at points beyond the draws too: outside its
    support it must return `-inf` or NaN, unless `constraints` keeps the points inside.

    Args:
        fn: `fn(position, *args)` is log(prior × likelihood) with every constant. A position has the
            structure of one draw. As in emcee, it may return blobs after the log density.
        vectorized: Whether `fn` and `grad` take many positions, stacked on a leading axis, and
            return a result for each. That is usually many times faster.
        grad: `grad(position, *args)` is the gradient of `fn`, with the structure of the position.
            It is optional, and improves the proposal.
        args: Further arguments, which are passed on untouched.
        constraints: As for `bridge`. These and `args` may be given to the estimator instead.

    Returns:
        A pytree to pass to an estimator in place of a log density.

    Example:
        >>> import jaxbridge as jb, numpy as np
        >>> from scipy import stats
        >>> def log_density(theta):
        ...     return stats.binom.logpmf(2, 10, theta)  # times a uniform prior
        >>> target = jb.from_numpy(log_density, vectorized=True, constraints=jb.bounds(0, 1))
        >>> draws = np.random.default_rng(0).beta(3, 9, 4000)
        >>> print(f"{jb.bridge(target, draws, 1).logml:.1f}")
        -2.4
    """
    if not callable(fn):
        raise TypeError(f"from_numpy takes the log density function, not {type(fn).__name__}.")
    if not (grad is None or callable(grad)):
        raise TypeError(f"grad must be a function that returns the gradient, not {grad!r}.")
    return _make_target(_HostFunction(fn, grad, vectorized), check_args(args), constraints)


def _make_target(
    function: _HostFunction, args: tuple[Any, ...], constraints: PyTree
) -> NumPyTarget:
    traced = {index: arg for index, arg in enumerate(args) if is_traced(arg)}
    concrete = tuple(None if index in traced else arg for index, arg in enumerate(args))
    return NumPyTarget(traced, constraints, dataclasses.replace(function, args=concrete))


class _HostTarget(Target):
    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        return float64_context()

    @property
    def on_host(self) -> bool:
        return True


class _HostFunctionTarget(_HostTarget, FunctionTarget):
    """A `NumPyTarget` that is bound to the structure of its positions."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NumPyTarget(_HostTarget):
    """A function on the host, which takes the structure of its positions from the draws."""

    traced_args: dict[int, Any]
    constraints: PyTree
    function: _HostFunction = dataclasses.field(metadata={"static": True})

    def read(self, draws: Any, chain_axis: int | None) -> Draws:
        return read_function_draws(draws, chain_axis, self.constraints)

    def pair(
        self, draws: Any, chain_axis: int | None, args: tuple[Any, ...], constraints: PyTree
    ) -> tuple[Target, Draws]:
        if (args and self.function.args) or not (constraints is None or self.constraints is None):
            raise ValueError("Pass args and constraints to from_numpy or the estimator, not both.")
        target = _make_target(self.function, args, self.constraints) if args else self
        if constraints is not None:
            target = dataclasses.replace(target, constraints=constraints)
        if has_blobs(draws):
            function = dataclasses.replace(target.function, has_blobs=True)
            target = dataclasses.replace(target, function=function)
        draws = target.read(draws, chain_axis)
        return target._bind_structure(draws.values, get_position_struct(draws.values)), draws

    def adapt(self, values: PyTree) -> Target:
        return self._bind_structure(values, get_position_struct(values)).adapt(values)

    def unconstrain(self, position: PyTree) -> PyTree:
        return self._bind_structure(position, position).unconstrain(position)

    def log_density(self, unconstrained: PyTree) -> jax.Array:
        return self._bind_structure(unconstrained, unconstrained).log_density(unconstrained)

    def _bind_structure(self, template: PyTree, position: PyTree) -> Target:
        # The callbacks may outlive this call, so they get the key order without the arrays.
        template = restore_key_order(template, jax.tree.map(lambda _: 0, template))
        host = dataclasses.replace(self.function, template=template)
        gradient = host.compute_gradients if host.grad else None
        density = functools.partial(evaluate_host_density, host.compute_values, gradient)
        constraints = broadcast_constraints(self.constraints, position)
        return _HostFunctionTarget(
            BoundFunction(density, (self.traced_args,)), constraints, template
        )


@dataclasses.dataclass(frozen=True, eq=False)
class _HostFunction:
    """The user's functions, called on `rows`: positions that are stacked on a leading axis."""

    fn: Callable[..., Any]
    grad: Callable[..., Any] | None
    vectorized: bool
    args: tuple[Any, ...] = ()
    """None stands for each traced argument, whose value is passed to the callback."""
    template: PyTree = None
    has_blobs: bool = False
    """Whether the sampler stored blobs. Otherwise an array of results may be unsummed terms."""

    def compute_values(self, rows: PyTree, traced_args: dict[int, Any]) -> np.ndarray:
        num_rows = len(jax.tree.leaves(rows)[0])
        results = self._call(self.fn, rows, traced_args)
        arrays = [np.asarray(self._drop_blobs(result)) for result in results]
        for array in arrays:
            if array.dtype.kind not in "fiu":
                raise TypeError(f"The log density must return real numbers, not {array}.")
            if self.vectorized and array.size != num_rows:
                raise ValueError(
                    "With vectorized=True, the log density must return one number for each "
                    f"position, but for {num_rows} positions, stacked on the leading axis of shape "
                    f"{jax.tree.map(np.shape, rows)}, it returned shape {array.shape}. Sum its "
                    "terms. For an array with blobs, pass emcee's sampler as the draws."
                )
            if not self.vectorized and array.size != 1:
                raise ValueError(
                    f"The log density must return a scalar for one draw, not shape {array.shape}. "
                    "Sum its terms. If the draws hold several chains, pass chain_axis."
                )
        return np.concatenate(arrays, axis=None)

    def compute_gradients(self, rows: PyTree, traced_args: dict[int, Any]) -> list[np.ndarray]:
        leaves, structure = jax.tree.flatten_with_path(rows)
        results = map(structure.flatten_up_to, self._call(self.grad, rows, traced_args))
        gradients = []
        for (path, leaf), parts in zip(leaves, zip(*results, strict=True), strict=True):
            gradient = np.asarray(parts, float)
            expected = leaf.shape if self.vectorized else leaf.shape[1:]
            if gradient[0].squeeze().shape != tuple(size for size in expected if size != 1):
                raise ValueError(
                    f"grad must return the shape {expected} for {format_key_path(path)}, not "
                    f"{gradient.shape[1:]}."
                )
            gradients.append(gradient.reshape(leaf.shape))
        return gradients

    def _drop_blobs(self, result: Any) -> Any:
        """Return the log density from (log density, *blobs), or from a row of that per position."""

        def select_first(row: Any) -> Any:
            is_array_row = self.has_blobs and getattr(row, "ndim", 0) == 1
            return row[0] if (isinstance(row, tuple | list) or is_array_row) and len(row) else row

        if not self.vectorized:
            return select_first(result)
        if isinstance(result, list) or (self.has_blobs and np.iterable(result)):
            return [select_first(row) for row in result]
        return result[0] if isinstance(result, tuple) else result

    def _call(self, function: Any, rows: PyTree, traced_args: dict[int, Any]) -> list[Any]:
        """Return one result for all rows if `vectorized`, or else one result for each row."""
        rows, traced_args = jax.tree.map(
            lambda x: x.astype(np.float64) if x.dtype.kind == "f" else x, (rows, traced_args)
        )
        args = [traced_args.get(index, arg) for index, arg in enumerate(self.args)]
        leaves, structure = jax.tree.flatten(rows)
        inputs = [rows] if self.vectorized else map(structure.unflatten, zip(*leaves, strict=True))
        return [function(restore_key_order(self.template, x), *args) for x in inputs]
