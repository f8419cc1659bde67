"""A Python function, traced once and then independent of the Python objects that it read."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from .analysis import iterate_instructions
from .callbacks import Callback, CallbackDispatcher, call_in_callback_scope, create_dispatcher
from .compilation import compile_function
from .folding import fold_outputs, fold_scalars
from .interpreter import Context, cast_value, evaluate_program
from .isolation import call_isolated
from .predicates import round_data_predicates
from .private_api import bypass_array_cache, preserve_dtype
from .program import ClosedProgram, Program, convert_jaxpr, get_operands

_FLOAT64 = np.dtype(np.float64)
_IS_PROMOTED = contextvars.ContextVar("is_promoted", default=False)
_IS_TRACING = contextvars.ContextVar("is_tracing", default=False)


class _Signature(NamedTuple):
    program: Program
    locations: tuple[tuple[int, int | None], ...]
    """For each constant, its index in `arrays` and, for a scalar, its index in that array."""
    output_structure: Any
    dispatcher: CallbackDispatcher


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class TracedFunction:
    """A pytree whose leaves are a trace's constants, and whose structure is its program.

    Calling it evaluates the program in `dtype`, and returns floats in JAX's current precision.
    """

    arrays: Sequence[Any]
    signature: _Signature
    dtype: np.dtype = _FLOAT64

    def tree_flatten(self) -> tuple[Sequence[Any], tuple[_Signature, np.dtype]]:
        return self.arrays, (self.signature, self.dtype)

    @classmethod
    def tree_unflatten(cls, static: tuple[_Signature, np.dtype], arrays: Any) -> TracedFunction:
        return cls(arrays, *static)

    @property
    def program(self) -> Program:
        return self.signature.program

    @property
    def output_shapes(self) -> Any:
        """The result, with a `ShapeDtypeStruct` for each array."""
        avals = self.program.output_avals
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        return self.signature.output_structure.unflatten(shapes)

    def __call__(self, *args: Any) -> Any:
        return self.evaluate(*args, result_dtype=jnp.result_type(float))

    def evaluate(self, *args: Any, result_dtype: Any) -> Any:
        """Return the result with floats of this dtype, which may be wider than JAX's."""
        signature, context = self.signature, Context(self.dtype, self.signature.dispatcher)

        def evaluate_flat(arrays: Sequence[Any], inputs: list[Any]) -> list[Any]:
            constants = [
                arrays[index] if element is None else _get_element(arrays[index], element)
                for index, element in signature.locations
            ]
            inputs = [value.astype(self.dtype) if _is_float(value) else value for value in inputs]
            results = evaluate_program(signature.program, context, constants, *inputs)
            return [cast_value(result, result_dtype) for result in results]

        results = call_isolated(evaluate_flat, self.arrays, jax.tree.leaves(args), x64=True)
        return signature.output_structure.unflatten(results)

    def get_fixed_outputs(self, indices: Sequence[int]) -> list[Any]:
        """Return these leaves of the result, which must not depend on the inputs.

        Nothing is compiled for constants, or for simple functions of concrete constants.
        """
        outputs = [self.program.outputs[index] for index in indices]
        constants = [
            self.arrays[index] if element is None else np.asarray(self.arrays[index])[element]
            for index, element in self.signature.locations
        ]
        if all(output < 0 for output in outputs):
            return get_operands(outputs, constants, ())
        try:
            return fold_outputs(self.program, constants, indices)
        except NotImplementedError, RecursionError, jax.errors.TracerArrayConversionError:
            return _evaluate_at_zero(self, indices=tuple(indices))

    def to_float32(self) -> TracedFunction:
        """Return the same function, evaluated in float32."""
        with np.errstate(over="ignore"):
            arrays = [
                array.astype(np.float32) if array.dtype == np.float64 else array
                for array in self.arrays
            ]
        return dataclasses.replace(self, arrays=arrays, dtype=np.dtype(np.float32))


@functools.partial(compile_function, static_argnames=("indices",))
def _evaluate_at_zero(function: TracedFunction, indices: tuple[int, ...]) -> list[Any]:
    inputs = [jnp.zeros(aval.shape) for aval in function.program.input_avals]
    results = jax.tree.leaves(function(*inputs))
    return [results[index] for index in indices]


def _is_float(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, np.floating)


def _get_element(vector: Any, index: int) -> jax.Array:
    return jax.lax.index_in_dim(vector, index, keepdims=False)


def trace_function(
    function: Callable[..., Any], *shapes: Any, is_random: bool = False
) -> TracedFunction:
    """Trace a function now, with the current values of everything that it reads.

    It is traced in float64, so that no constant is rounded. Code that fails in float64, or would
    compute something else, is traced in the user's precision.

    Args:
        function: A function of pytrees of arrays.
        *shapes: Its arguments, as pytrees of objects with `shape` and `dtype`.
        is_random: Whether the function samples, and so need not repeat its float32 numbers.
    """
    if jax.enable_x64.value and not _IS_PROMOTED.get():
        return _pack_constants(*_trace_program(function, shapes))
    # Any exception, such as that of a float32 carry, falls back. A real error recurs there.
    with contextlib.suppress(Exception), jax.enable_x64(True):
        closed, output_structure = _trace_program(function, shapes)
        if not _depends_on_precision(closed.program, is_random):
            program = round_data_predicates(closed.program)
            return _pack_constants(closed._replace(program=program), output_structure)
    with jax.enable_x64(False):
        closed, output_structure = _trace_program(function, shapes)
    program = round_data_predicates(closed.program)
    return _pack_constants(closed._replace(program=program), output_structure)


@contextlib.contextmanager
def promote_to_float64() -> Iterator[None]:
    """Turn on `jax_enable_x64`, and remember that the user's code was written for float32."""
    token = _IS_PROMOTED.set(True)
    try:
        with jax.enable_x64(True):
            yield
    finally:
        _IS_PROMOTED.reset(token)


def call_compiled(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, from a new trace and from cached code if it has that structure."""
    if _IS_TRACING.get():
        return function(*args)
    args = jax.tree.map(preserve_dtype, args)
    return call_in_callback_scope(lambda: _apply_function(trace_function(function, *args), args))


@compile_function
def _apply_function(function: TracedFunction, args: tuple[Any, ...]) -> Any:
    return function(*args)


def _trace_program(function: Callable[..., Any], shapes: Any) -> tuple[ClosedProgram, Any]:
    def get_input_type(leaf: Any) -> jax.ShapeDtypeStruct:
        dtype = jnp.result_type(float) if _is_float(leaf) else leaf.dtype
        return jax.ShapeDtypeStruct(leaf.shape, dtype)

    def call_function(*args: Any) -> Any:
        token = _IS_TRACING.set(True)
        try:
            return function(*args)
        finally:
            _IS_TRACING.reset(token)

    with bypass_array_cache(), jax.default_matmul_precision("highest"):
        # JAX caches traces by the function's identity, so it gets a new function.
        jaxpr, outputs = jax.make_jaxpr(call_function, return_shape=True)(
            *jax.tree.map(get_input_type, shapes)
        )
        program, constants = convert_jaxpr(jaxpr, with_derivatives=True)
    return ClosedProgram(_intern_program(program), constants), jax.tree.structure(outputs)


@functools.lru_cache(maxsize=64)
def _depends_on_precision(program: Program, is_random: bool) -> bool:
    """Return whether a float64 trace differs from the float32 one by more than rounding."""
    for instruction, operand_avals in iterate_instructions(program):
        # One key gives other numbers in float64.
        if instruction.primitive.name.startswith(("random_", "rng_")) and not is_random:
            return True
        # JAX converts what a callback receives and returns to the precision of its own thread.
        if instruction.operation == "callback" and any(
            aval.dtype.itemsize == 8 for aval in (*operand_avals[1:], *instruction.result_avals)
        ):
            return True
    return False


def _pack_constants(closed: ClosedProgram, output_structure: Any) -> TracedFunction:
    """Store the scalars of each dtype in one vector, since each argument slows every call."""
    closed = fold_scalars(closed)
    arrays: list[Any] = []
    indices: dict[Any, int] = {}
    scalars = collections.defaultdict[np.dtype, list[Any]](list)
    locations, callbacks = [], []

    for value, aval in zip(closed.constants, closed.program.constant_avals, strict=True):
        if aval is None:
            callbacks.append(Callback(value))
            value = np.uint32(callbacks[-1].id)
        dtype = value.dtype if aval is None else aval.dtype
        is_scalar = aval is None or not (aval.shape or isinstance(value, Tracer))
        is_packed = is_scalar and isinstance(dtype, np.dtype)
        key = dtype if is_packed else id(value)
        if key not in indices:
            indices[key] = len(arrays)
            arrays.append(None if is_packed else preserve_dtype(value))
        locations.append((indices[key], len(scalars[dtype]) if is_packed else None))
        if is_packed:
            scalars[dtype].append(value)
    for dtype, values in scalars.items():
        arrays[indices[dtype]] = preserve_dtype(np.array(values, dtype))

    dispatcher = create_dispatcher(callbacks, arrays)
    signature = _Signature(closed.program, tuple(locations), output_structure, dispatcher)
    return TracedFunction(arrays, signature)


@functools.lru_cache(maxsize=64)
def _intern_program(program: Program) -> Program:
    """Return an earlier equal program, so that caches compare it by identity."""
    return program
