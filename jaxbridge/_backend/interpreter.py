"""Evaluate a `Program` with its floating-point operations in a chosen precision."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from .private_api import Primitive
from .program import EmbeddedJaxprs, Instruction, Program, get_operands, is_inexact
from .special_functions import compute_betaln

_GENERIC_PRIMITIVES = {
    value.name
    for module in (lax, lax.linalg)
    for value in vars(module).values()
    if isinstance(value, Primitive)
} - {"bitcast_convert_type", "nextafter", "reduce_precision"} | {"add_any"}
"""These mean the same in either precision. Any other runs in the dtype that it was traced in."""
_RETYPED_DTYPES = {np.dtype(name) for name in ("float32", "float64", "complex64", "complex128")}


class Context(NamedTuple):
    """What every instruction of one evaluation shares."""

    dtype: np.dtype
    """float32 or float64."""
    run_callback: Callable[..., Any]
    """The host function that callbacks call, with their id and then their operands."""


type _Body = Callable[..., list[Any]]


def evaluate_program(
    program: Program, context: Context, constants: Sequence[Any], *inputs: Any
) -> list[Any]:
    """Return the outputs. It must be called with `jax_enable_x64` on."""
    values, avals = list(inputs), list(program.input_avals)
    for instruction in program.instructions:
        operands = get_operands(instruction.operands, constants, values)
        if bits := instruction.mantissa_bits:
            operands = [_round_mantissa(operand, bits) for operand in operands]
        if _runs_as_traced(instruction):
            operand_avals = get_operands(instruction.operands, program.constant_avals, avals)
            pairs = zip(operands, operand_avals, strict=True)
            operands = [
                _convert_value(value, getattr(aval, "dtype", value.dtype)) for value, aval in pairs
            ]
            results = _bind_primitive(instruction, operands, context, None)
        else:
            results = _RULES[instruction.operation](instruction, operands, context)
        values += (cast_value(result, context.dtype) for result in results)
        avals += instruction.result_avals
    outputs = get_operands(program.outputs, constants, values)
    return [cast_value(output, context.dtype) for output in outputs]


def cast_value(value: Any, precision: Any) -> Any:
    """Convert a 32-bit or 64-bit inexact value to a precision, and leave others as they are."""
    return _convert_value(value, _convert_dtype(value.dtype, precision))


def _convert_value(value: Any, dtype: Any) -> Any:
    if dtype == value.dtype or isinstance(value, jax.Ref):
        return value
    return lax.convert_element_type(value, dtype)


def _convert_dtype(dtype: Any, precision: Any) -> Any:
    if dtype not in _RETYPED_DTYPES:
        return dtype
    return np.dtype(precision) if dtype.kind == "f" else np.result_type(precision, np.complex64)


def _round_mantissa(value: Any, bits: int) -> Any:
    return lax.reduce_precision(value, 11, bits) if value.dtype == np.float64 else value


def _runs_as_traced(instruction: Instruction) -> bool:
    if instruction.operation != "primitive":
        return instruction.operation == "callback"
    has_jaxprs = any(isinstance(value, EmbeddedJaxprs) for _, value in instruction.params)
    return has_jaxprs or instruction.primitive.name not in _GENERIC_PRIMITIVES


def _bind_primitive(
    instruction: Instruction, operands: list[Any], context: Context, precision: Any
) -> list[Any]:
    primitive, params = instruction.primitive, dict(instruction.params)
    for name, value in params.items():
        if isinstance(value, EmbeddedJaxprs):
            params[name] = value.value
        elif precision and isinstance(value, np.dtype):
            params[name] = _convert_dtype(value, precision)
    if instruction.operation == "callback":
        params["callback"] = context.run_callback
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def _evaluate_primitive(
    instruction: Instruction, operands: list[Any], context: Context
) -> list[Any]:
    operands = [cast_value(operand, context.dtype) for operand in operands]
    return _bind_primitive(instruction, operands, context, context.dtype)


def _evaluate_static_pow(
    instruction: Instruction, operands: list[Any], context: Context
) -> list[Any]:
    base, exponent = cast_value(operands[0], context.dtype), dict(instruction.params)["exponent"]
    if exponent % 1 == 0:
        return [lax.integer_pow(base, int(exponent))]
    return [lax.pow(base, np.array(exponent, base.dtype))]


def _evaluate_betaln(instruction: Instruction, operands: list[Any], context: Context) -> list[Any]:
    dtype = _convert_dtype(instruction.result_avals[0].dtype, context.dtype)
    return [compute_betaln(*operands).astype(dtype)]


def _close_bodies(
    instruction: Instruction, operands: list[Any], context: Context
) -> tuple[list[_Body], list[Any]]:
    """Return the sub-programs as functions of their inputs, and the remaining operands."""
    remaining, bodies = iter(operands), []
    for program in instruction.bodies:
        constants = list(itertools.islice(remaining, len(program.constant_avals)))
        bodies.append(functools.partial(evaluate_program, program, context, constants))
    return bodies, [cast_value(operand, context.dtype) for operand in remaining]


def _evaluate_call(instruction: Instruction, operands: list[Any], context: Context) -> list[Any]:
    (body, *_), inputs = _close_bodies(instruction, operands, context)
    return body(*inputs)


def _evaluate_cond(instruction: Instruction, operands: list[Any], context: Context) -> list[Any]:
    branches, (index, *inputs) = _close_bodies(instruction, operands, context)
    return lax.switch(index, branches, *inputs)


def _evaluate_while(instruction: Instruction, operands: list[Any], context: Context) -> list[Any]:
    # A tolerance that was traced in float64 may never be met in float32.
    context = context._replace(dtype=np.dtype(np.float64))
    (condition, body), inputs = _close_bodies(instruction, operands, context)
    params = dict(instruction.params)
    middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return lax.while_loop(
        lambda state: condition(*inputs[:middle], *state)[0],
        lambda state: body(*inputs[middle:end], *state),
        inputs[end:],
    )


def _evaluate_scan(instruction: Instruction, operands: list[Any], context: Context) -> list[Any]:
    (body,), inputs = _close_bodies(instruction, operands, context)
    params = dict(instruction.params)
    start, end = params.pop("carry")

    def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = body(*inputs[:start], *carry, *row)
        return outputs[: end - start], outputs[end - start :]

    carry, stacked = lax.scan(step, inputs[start:end], inputs[end:], **params)
    return [*carry, *stacked]


def _evaluate_nondifferentiable(
    instruction: Instruction, operands: list[Any], context: Context
) -> list[Any]:
    reason = dict(instruction.params)["reason"]
    return _evaluate_call(instruction, forbid_derivative(reason, operands), context)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def forbid_derivative[Tree](reason: str, values: Tree) -> Tree:
    """Return the values. Differentiating them raises `ValueError(reason)`."""
    return values


@forbid_derivative.defjvp
def _raise_reason(reason: str, *_: Any) -> Any:
    raise ValueError(reason)


def _evaluate_custom_derivative(
    instruction: Instruction, operands: list[Any], context: Context
) -> list[Any]:
    """Attach the traced rule. Constants are arguments, as the rule may outlive their trace."""
    num_args = len(instruction.bodies[0].input_avals) - dict(instruction.params)["num_consts"]
    start = len(operands) - num_args
    operands = [cast_value(operand, context.dtype) for operand in operands]
    reason = "A function with a custom derivative has none in a value that it closes over."
    consts, args = forbid_derivative(reason, operands[:start]), operands[start:]

    def evaluate(consts: list[Any], args: list[Any]) -> list[Any]:
        return _evaluate_call(instruction, [*consts, *args], context)

    def apply_rule(primals: Any, derivatives: list[Any]) -> Iterator[Any]:
        (_, rule), inputs = _close_bodies(instruction, [*primals[0], *primals[1]], context)
        return iter(rule(*inputs, *filter(is_inexact, derivatives)))

    def push_forward(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        results, derivatives = evaluate(*primals), apply_rule(primals, tangents[1])
        return results, [
            next(derivatives) if is_inexact(result) else np.zeros(result.shape, jax.float0)
            for result in results
        ]

    def pull_back(primals: Any, cotangents: list[Any]) -> tuple[None, list[Any]]:
        derivatives = apply_rule(primals, cotangents)
        return None, [next(derivatives) if is_inexact(arg) else None for arg in primals[1]]

    if instruction.operation == "custom_jvp":
        function = jax.custom_jvp(evaluate)
        function.defjvp(push_forward)
    else:
        function = jax.custom_vjp(evaluate)
        function.defvjp(lambda *primals: (evaluate(*primals), primals), pull_back)
    return function(consts, args)


_RULES: dict[str, Callable[[Instruction, list[Any], Context], list[Any]]] = {
    "primitive": _evaluate_primitive,
    "static_pow": _evaluate_static_pow,
    "betaln": _evaluate_betaln,
    "call": _evaluate_call,
    "cond": _evaluate_cond,
    "while": _evaluate_while,
    "scan": _evaluate_scan,
    "custom_jvp": _evaluate_custom_derivative,
    "nondifferentiable": _evaluate_nondifferentiable,
    "custom_vjp": _evaluate_custom_derivative,
}
