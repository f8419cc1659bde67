"""Read the intermediate values of a traced restriction."""

import dataclasses
import itertools
from typing import Any

import jax

from .._backend.program import Instruction, Program, get_operands
from .._backend.traced_function import TracedFunction


def list_avals(program: Program) -> list[Any]:
    """Return the type of each value, by its index. Constants have negative indices."""
    results = (aval for each in program.instructions for aval in each.result_avals)
    return [*program.input_avals, *results, *program.constant_avals[::-1]]


def expose_values(function: TracedFunction, program: Program, indices: list[int]) -> TracedFunction:
    """Return a function of the same inputs, whose result is a dict of these sorted indices."""
    avals = list_avals(program)
    exposed = dataclasses.replace(
        program, outputs=tuple(indices), output_avals=tuple(avals[index] for index in indices)
    )
    structure = jax.tree.structure(dict.fromkeys(indices, 0))
    signature = function.signature._replace(program=exposed, output_structure=structure)
    return dataclasses.replace(function, signature=signature)


def inline_calls(program: Program) -> Program:
    """Replace each call of a jitted function, such as `jnp.ptp`, by its instructions."""
    instructions: list[Instruction] = []
    counter = itertools.count(len(program.input_avals))

    def append_body(body: Program, arguments: list[int]) -> list[int]:
        """`arguments` are the new indices of its constants and inputs. Return its outputs'."""
        num_constants = len(body.constant_avals)
        constants, variables = arguments[:num_constants], arguments[num_constants:]
        for each in body.instructions:
            operands = get_operands(each.operands, constants, variables)
            if each.operation == "call":
                variables += append_body(each.bodies[0], operands)
            else:
                instructions.append(each._replace(operands=tuple(operands)))
                variables += itertools.islice(counter, len(each.result_avals))
        return get_operands(body.outputs, constants, variables)

    constants = [~index for index in range(len(program.constant_avals))]
    outputs = append_body(program, [*constants, *range(len(program.input_avals))])
    return dataclasses.replace(program, instructions=tuple(instructions), outputs=tuple(outputs))
