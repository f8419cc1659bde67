"""Keep the outcome of comparisons between float32 data when a program runs in float64.

A float32 array holds 0.1 as 0.10000000149. Widened, it no longer equals the 0.1 of a Python or
NumPy constant, and a grouping, a threshold or a `floor` of the data would select another model.
"""

import dataclasses
import enum
import functools

import numpy as np

from .program import Instruction, Program, get_operands, is_inexact


class _Source(enum.IntEnum):
    """What a value is computed from. A result has the maximum over its operands."""

    EXACT_DATA = 0
    FLOAT32_DATA = 1
    INPUT = 2


_MANTISSA_BITS = {_Source.FLOAT32_DATA: 23, _Source.EXACT_DATA: 48}
"""Float64 data lose only the last four bits, in which 0.3 / 0.1 falls short of 3."""


@functools.lru_cache(maxsize=64)
def round_data_predicates(program: Program, sources: tuple[_Source, ...] = ()) -> Program:
    """Round the operands of each discrete operation that depends on no input.

    `sources` covers the constants and then the inputs. By default every input is variable.
    """
    sources = sources or (
        *(_get_data_source(aval) for aval in program.constant_avals),
        *[_Source.INPUT] * len(program.input_avals),
    )
    num_constants = len(program.constant_avals)
    constants, values, instructions = sources[:num_constants], list(sources[num_constants:]), []
    for instruction in program.instructions:
        operands = get_operands(instruction.operands, constants, values)
        source = max(
            [*operands, *map(_get_data_source, instruction.result_avals)], default=_Source(0)
        )
        values += [source] * len(instruction.result_avals)
        if instruction.bodies:
            instruction = instruction._replace(bodies=_convert_bodies(instruction, operands))
        if source in _MANTISSA_BITS and _is_discrete(instruction):
            instruction = instruction._replace(mantissa_bits=_MANTISSA_BITS[source])
        instructions.append(instruction)
    return dataclasses.replace(program, instructions=tuple(instructions))


def _get_data_source(aval: object) -> _Source:
    return _Source(getattr(aval, "dtype", None) == np.float32)


def _is_discrete(instruction: Instruction) -> bool:
    is_rounding = instruction.primitive.name in ("floor", "ceil", "round")
    return is_rounding or not any(map(is_inexact, instruction.result_avals))


def _convert_bodies(instruction: Instruction, operands: list[_Source]) -> tuple[Program, ...]:
    bodies, start = [], 0
    for index, body in enumerate(instruction.bodies):
        constants = operands[start : (start := start + len(body.constant_avals))]
        inputs = operands[len(operands) - len(body.input_avals) :]
        if instruction.operation == "scan":  # The carry may become variable.
            first, end = dict(instruction.params)["carry"]
            inputs[first:end] = [_Source.INPUT] * (end - first)
        elif instruction.operation == "while" or (index and instruction.operation != "cond"):
            inputs = [_Source.INPUT] * len(body.input_avals)
        bodies.append(round_data_predicates(body, (*constants, *inputs)))
    return tuple(bodies)
