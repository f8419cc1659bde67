"""Run a PyTensor graph in JAX or, if it has no JAX form, as PyTensor compiles it."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from jax.core import eval_context
from pytensor.compile.maker import function as compile_function
from pytensor.compile.mode import JAX, get_default_mode
from pytensor.gradient import NullTypeGradError, grad
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.link.jax.dispatch.basic import jax_funcify
from pytensor.tensor.random.type import RandomType
from pytensor.xtensor.basic import xtensor_from_tensor

from ..._backend.private_models import PYTENSOR_KEY_ENTRY
from ..._core.target import PyTree
from ..host_callback import BatchedFunction, call_host, evaluate_host_density
from .rewrites import PERFORMANCE_REWRITES
from .samplers import SAMPLER_REWRITES

# PyMC's own JAX density drops the checks on parameters, and so may be finite where it must be zero.
_PARAMETER_CHECK_REWRITE = "local_check_parameter_to_ninf_switch"

ShapedVariable = tuple[Any, tuple[int, ...]]


class Program:
    """`program(row, data)` evaluates a pytree of variables.

    Args:
        outputs: The pytree.
        row: The variables that a row holds, by name. With None, the row is a key that seeds the
            graph's random variables.
        data: The shared variables whose values are passed.
        fixed: The values of the other shared variables.
    """

    def __init__(
        self,
        outputs: PyTree,
        row: Mapping[str, ShapedVariable] | None,
        data: Sequence[ShapedVariable],
        fixed: Mapping[Any, Any],
    ):
        graphs, self._structure = jax.tree.flatten(outputs)
        graphs = [pt.as_tensor(graph, allow_xtensor_conversion=True) for graph in graphs]
        self._names = None if row is None else sorted(row)
        inputs = [*(row[name] for name in sorted(row)), *data] if row else data
        tensors = {var: pt.tensor(dtype=var.dtype, shape=shape) for var, shape in inputs}
        rngs = {var: var.type() for var in graph_inputs(graphs) if isinstance(var.type, RandomType)}
        constants = {var: _make_constant(var, value) for var, value in fixed.items()}
        replacements = {var: _copy_dims(var, new) for var, new in (tensors | constants).items()}
        self._graphs: Any = clone_replace(graphs, replacements | rngs)
        self._inputs, self._rngs = list(tensors.values()), list(rngs.values())

        graph = FunctionGraph([*self._inputs, *self._rngs], self._graphs, clone=True)
        JAX.including(_PARAMETER_CHECK_REWRITE).optimizer.rewrite(graph)
        PERFORMANCE_REWRITES.rewrite(graph)
        SAMPLER_REWRITES.rewrite(graph)
        self.is_random = any(graph.clients[rng] for rng in graph.inputs[len(tensors) :])
        """Whether the result depends on random numbers."""
        self._jax_function = self._convert_to_jax(graph)

    @property
    def on_host(self) -> bool:
        """Whether the graph has no JAX form."""
        return self._jax_function is None

    def __call__(self, row: Any, data: list[Any]) -> PyTree:
        if self._names is None:
            arrays = [jax.random.bits(row, (2,), jnp.uint32)]
        else:
            arrays = [row[name] for name in self._names]
        if self._jax_function is not None:
            return self._structure.unflatten(self._jax_function(arrays, data))
        if self._names and self._structure == jax.tree.structure(0):
            return evaluate_host_density(self._host_function, self._host_gradient, arrays, data)
        dtype = jnp.result_type(float)
        shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape in self._output_shapes]
        return self._structure.unflatten(call_host(self._host_function, shapes, arrays, data))

    def _convert_to_jax(self, graph: FunctionGraph) -> Callable[..., Any] | None:
        def run(row: list[Any], data: list[Any]) -> Any:
            arrays, keys = [*row, *data], [None] * len(self._rngs)
            if self._names is None:
                seed = jax.random.wrap_key_data(arrays.pop(0), impl="philox4x32")
                keys = jax.random.split(seed, len(keys))
            dtypes = [_get_struct(tensor).dtype for tensor in self._inputs]
            arrays = map(jnp.asarray, arrays, dtypes, strict=True)
            results = function(*arrays, *({PYTENSOR_KEY_ENTRY: key} for key in keys))
            return [jnp.asarray(result, float) for result in results]

        types = list(map(_get_struct, self._inputs))
        num_row_inputs = len(self._names or ())
        row = types[:num_row_inputs] or [jax.ShapeDtypeStruct((2,), jnp.uint32)]
        batch = [jax.ShapeDtypeStruct((2, *part.shape), part.dtype) for part in row]
        compiled = jax.jit(run)
        try:
            with warnings.catch_warnings(), eval_context(), jax.enable_x64(True):
                warnings.filterwarnings("ignore", "Skipping")  # assertions on shapes
                function = cast(Callable[..., Any], jax_funcify)(graph)
            with jax.default_matmul_precision("highest"):  # The estimators then reuse this trace.
                jax.eval_shape(jax.vmap(compiled, (0, None)), batch, types[num_row_inputs:])
        except Exception:  # A missing Op or a value-dependent shape raises many exception types.
            return None
        return compiled

    @functools.cached_property
    def _output_shapes(self) -> list[tuple[int, ...]]:
        shapes = self._compile([graph.shape for graph in self._graphs], "FAST_COMPILE")
        ones = [np.ones(tensor.type.shape, tensor.dtype) for tensor in self._inputs]
        rngs = [np.random.default_rng(0) for _ in self._rngs]
        return [tuple(map(int, shape)) for shape in shapes(*ones, *rngs)]

    @functools.cached_property
    def _host_function(self) -> BatchedFunction:
        return self._compile_batched(self._graphs)

    @functools.cached_property
    def _host_gradient(self) -> BatchedFunction | None:
        row = self._inputs[: len(self._names or ())]
        try:
            gradients = grad(self._graphs[0], row, disconnected_inputs="ignore")
        except NotImplementedError, NullTypeGradError:
            return None
        return self._compile_batched(gradients)

    def _compile_batched(self, graphs: Any) -> BatchedFunction:
        function = self._compile(graphs, get_default_mode().including(_PARAMETER_CHECK_REWRITE))
        rngs = [np.random.default_rng(0) for _ in self._rngs]

        def evaluate(row: list[Any], data: list[Any]) -> list[Any]:
            if self._names is not None:
                return function(*row, *data, *rngs)
            return function(*data, *np.random.default_rng(row[0]).spawn(len(rngs)))

        def evaluate_all(rows: list[Any], data: list[Any]) -> list[np.ndarray]:
            results = [evaluate(list(row), data) for row in zip(*rows, strict=True)]
            return [np.stack(parts) for parts in zip(*results, strict=True)]

        return evaluate_all

    def _compile(self, graphs: Any, mode: Any) -> Any:
        inputs = [*self._inputs, *self._rngs]
        options: dict[str, Any] = {"on_unused_input": "ignore", "allow_input_downcast": True}
        return compile_function(inputs, graphs, mode=mode, **options)


def _get_struct(tensor: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tensor.type.shape, jax.dtypes.canonicalize_dtype(tensor.dtype))


def _make_constant(variable: Any, value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return pt.constant(value, dtype=variable.dtype)
    return variable.type.make_constant(value)  # a sparse matrix


def _copy_dims(variable: Any, tensor: Any) -> Any:
    """Give a tensor the named axes of a variable from `pymc.dims`."""
    dims = getattr(variable.type, "dims", None)
    return tensor if dims is None else xtensor_from_tensor(tensor, dims)
