"""Which inputs and constants each output of a `Program` is computed from, and how."""

import enum
import functools
from collections.abc import Iterable, Sequence

from .program import Instruction, Program, is_inexact


class Flow(enum.IntEnum):
    """How a value reaches another. A path has the minimum over its operations."""

    INDEX = 1
    """It only selects elements of another array."""
    STEP = 2
    """Through a comparison or a rounding, so that the result is piecewise constant in it."""
    SMOOTH = 3
    COPY = 4
    """Its elements are only moved."""


type Dependence = dict[int, Flow]
"""The maximum over the paths from each source. Keys are as in `Instruction.operands`."""

_ROUNDING = {"floor", "ceil", "round", "sign"}
_MOVEMENT = {"broadcast_in_dim", "concatenate", "convert_element_type", "copy", "device_put"}
_MOVEMENT |= {"dynamic_slice", "dynamic_update_slice", "gather", "reshape", "rev", "scatter"}
_MOVEMENT |= {"select_n", "slice", "squeeze", "stack", "transpose"}


@functools.lru_cache(maxsize=64)
def find_dependences(program: Program, with_scalars: bool = False) -> list[Dependence]:
    """Return the sources of each output: inputs, callbacks, and constants.

    A constant of one element counts only if `with_scalars`.
    """
    constants = [
        {~index: Flow.COPY} if with_scalars or aval is None or aval.size > 1 else {}
        for index, aval in enumerate(program.constant_avals)
    ]
    inputs = [{index: Flow.COPY} for index in range(len(program.input_avals))]
    return _propagate_program(program, constants, inputs)


def _propagate_program(
    program: Program, constants: Sequence[Dependence], inputs: Sequence[Dependence]
) -> list[Dependence]:
    values = list(inputs)

    def read_value(index: int) -> Dependence:
        return constants[~index] if index < 0 else values[index]

    for instruction in program.instructions:
        results = _propagate_instruction(instruction, list(map(read_value, instruction.operands)))
        values += (
            result if is_inexact(aval) else _merge_dependences([result], Flow.STEP)
            for result, aval in zip(results, instruction.result_avals, strict=True)
        )
    return list(map(read_value, program.outputs))


def _propagate_instruction(
    instruction: Instruction, operands: list[Dependence]
) -> list[Dependence]:
    name, bodies = instruction.primitive.name, []
    if not instruction.bodies or instruction.operation == "while":
        if name == "gather":
            operands = [operands[0], _merge_dependences(operands[1:], Flow.INDEX)]
        limit = Flow.COPY if name in _MOVEMENT else Flow.STEP if name in _ROUNDING else Flow.SMOOTH
        return [_merge_dependences(operands, limit)] * len(instruction.result_avals)
    for body in instruction.bodies:
        count = len(body.constant_avals)
        bodies.append(functools.partial(_propagate_program, body, operands[:count]))
        operands = operands[count:]
    if instruction.operation == "cond":
        index = _merge_dependences(operands[:1], Flow.STEP)
        branches = (body(operands[1:]) for body in bodies)
        return [_merge_dependences([index, *parts]) for parts in zip(*branches, strict=True)]
    start, end = dict(instruction.params).get("carry", (0, 0))
    while True:  # The carry of a scan grows to a fixed point.
        results = bodies[0](operands)
        carry = list(map(_merge_dependences, zip(operands[start:end], results, strict=False)))
        if carry == operands[start:end]:
            return results
        operands[start:end] = carry


def _merge_dependences(parts: Iterable[Dependence], limit: Flow = Flow.COPY) -> Dependence:
    merged: Dependence = {}
    for part in parts:
        for source, flow in part.items():
            merged[source] = max(merged.get(source, Flow.INDEX), min(flow, limit))
    return merged
