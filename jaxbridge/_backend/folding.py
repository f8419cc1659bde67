"""Constant folding in NumPy: the values in a `Program` that depend on no input, uncompiled."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.core import Tracer

from .program import ClosedProgram, Instruction, Program, get_operands

type _Thunk = Callable[[], Any]

_UFUNCS = {"abs": np.abs, "exp": np.exp, "log": np.log, "log1p": np.log1p, "sqrt": np.sqrt}
_UFUNCS |= {"add": np.add, "sub": np.subtract, "mul": np.multiply, "square": np.square}
_UFUNCS |= {"div": np.divide}  # The cast to an integer result truncates, as XLA does.
_UFUNCS |= {"and": np.bitwise_and, "not": np.invert, "is_finite": np.isfinite}
_UFUNCS |= {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "gt": np.greater}
_RULES: dict[str, Callable[..., Any]] = {
    **{name: lambda *x, ufunc=ufunc, **_: ufunc(*x) for name, ufunc in _UFUNCS.items()},
    # Every result is cast and reshaped to its abstract value, which completes these four.
    "copy": lambda x: x,
    "convert_element_type": lambda x, **_: x,
    "squeeze": lambda x, **_: x,
    "reshape": lambda x, *, dimensions, **_: x.transpose(dimensions or range(x.ndim)),
    "broadcast_in_dim": lambda x, *, shape, broadcast_dimensions, **_: np.broadcast_to(
        np.expand_dims(x, tuple({*range(len(shape))} - {*broadcast_dimensions})), shape
    ),
    "iota": lambda *, shape, dimension, **_: np.indices(shape)[dimension],
    "reduce_sum": lambda x, *, axes, **_: x.sum(axes),
    "select_n": lambda index, *cases: np.choose(index, cases),
    "slice": lambda x, *, start_indices, limit_indices, strides: x[
        *map(slice, start_indices, limit_indices, strides or [1] * x.ndim, strict=True)
    ],
}
_UNFUSED_PRIMITIVES = {"div", "exp", "log", "log1p", "sqrt"}
"""XLA does not repeat these inside a loop, so each one on a scalar is a kernel to compile."""


def fold_scalars(closed: ClosedProgram) -> ClosedProgram:
    """Replace costly functions of concrete scalars, as in a prior's normaliser, by constants."""
    is_concrete = tuple(not isinstance(value, Tracer) for value in closed.constants)
    program, steps, replaced = _plan_scalar_folding(closed.program, is_concrete)
    values = {}
    with np.errstate(all="ignore"):
        for index, instruction in steps:
            operands = [values[i] if i >= 0 else closed.constants[~i] for i in instruction.operands]
            values[index] = _apply_rule(instruction, list(map(np.asarray, operands)))
    return ClosedProgram(program, [*closed.constants, *(values[index] for index in replaced)])


@functools.lru_cache(maxsize=64)
def _plan_scalar_folding(
    program: Program, is_concrete: tuple[bool, ...]
) -> tuple[Program, list[tuple[int, Instruction]], list[int]]:
    """Return the new program, the variables to compute, and those that are its new constants."""
    constant_avals, instructions, replaced = list(program.constant_avals), [], []
    known = {~i for i, aval in enumerate(constant_avals) if is_concrete[i] and _is_scalar(aval)}
    steps, index = {}, len(program.input_avals)
    for instruction in program.instructions:
        if known.issuperset(instruction.operands) and _is_foldable(instruction):
            known.add(index)
            steps[index] = instruction
            if instruction.primitive.name in _UNFUSED_PRIMITIVES:
                operands, avals = (~len(constant_avals),), instruction.result_avals
                instruction = Instruction("primitive", lax.copy_p, (), operands, avals)
                constant_avals += avals
                replaced.append(index)
        instructions.append(instruction)
        index += len(instruction.result_avals)
    needed = set(replaced)
    for index in reversed(steps):
        if index in needed:
            needed.update(steps[index].operands)
    folded = dataclasses.replace(
        program, constant_avals=tuple(constant_avals), instructions=tuple(instructions)
    )
    return folded, [step for step in steps.items() if step[0] in needed], replaced


def _is_scalar(aval: Any) -> bool:
    return getattr(aval, "size", 0) == 1


def _is_foldable(instruction: Instruction) -> bool:
    """Accept only float64 results: the interpreter widens others, or rounds their operands."""
    if instruction.operation != "primitive" or instruction.primitive.name not in _RULES:
        return False
    (aval,) = instruction.result_avals
    return _is_scalar(aval) and aval.dtype == np.float64


def fold_outputs(program: Program, constants: Sequence[Any], indices: Sequence[int]) -> list[Any]:
    """Return these outputs, and evaluate only the instructions that they need.

    Raises:
        NotImplementedError: If one of those instructions has no rule.
    """
    thunks = [functools.partial(np.asarray, constant) for constant in constants]
    inputs = [functools.partial(np.zeros, aval.shape, aval.dtype) for aval in program.input_avals]
    outputs = _defer_program(program, thunks, inputs)
    with np.errstate(all="ignore"):
        return [outputs[index]() for index in indices]


def _defer_program(
    program: Program, constants: Sequence[_Thunk], inputs: Sequence[_Thunk]
) -> list[_Thunk]:
    variables = list(inputs)
    for instruction in program.instructions:
        operands = get_operands(instruction.operands, constants, variables)
        if instruction.operation == "call":
            count = len(instruction.bodies[0].constant_avals)
            variables += _defer_program(instruction.bodies[0], operands[:count], operands[count:])
        else:
            thunk = functools.cache(functools.partial(_force_rule, instruction, operands))
            variables += [thunk] * len(instruction.result_avals)
    return get_operands(program.outputs, constants, variables)


def _force_rule(instruction: Instruction, operands: list[_Thunk]) -> np.ndarray:
    if (name := instruction.primitive.name) not in _RULES:
        raise NotImplementedError(f"The primitive {name} has no NumPy rule.")
    return _apply_rule(instruction, [operand() for operand in operands])


def _apply_rule(instruction: Instruction, values: list[np.ndarray]) -> np.ndarray:
    (aval,) = instruction.result_avals
    if instruction.mantissa_bits == np.finfo(np.float32).nmant:
        values = [x.astype(np.float32) if x.dtype == np.float64 else x for x in values]
    result = _RULES[instruction.primitive.name](*values, **dict(instruction.params))
    return np.asarray(result).astype(aval.dtype).reshape(aval.shape)
