"""Refuse an index beyond an array in a restriction. JAX would read the nearest element instead."""

import numpy as np
from jax.lax import GatherScatterMode

from .._backend.dependence import find_dependences
from .._backend.dispatch import is_traced
from .._backend.traced_function import TracedFunction
from .programs import expose_values, list_avals


def check_indices(restriction: TracedFunction) -> None:
    """Raise if a concrete index is out of range, unless it is read with a `mode`."""
    program, avals = restriction.program, list_avals(restriction.program)
    reads = [
        each
        for each in program.instructions
        if each.primitive.name == "dynamic_slice"
        or (
            each.primitive.name == "gather"
            and dict(each.params)["mode"] == GatherScatterMode.PROMISE_IN_BOUNDS
        )
    ]
    for read in () if is_traced(restriction.arrays) else reads:
        (array, *operands), params = read.operands, dict(read.params)
        exposed = expose_values(restriction, program, sorted(set(operands)))
        if any(source >= 0 for each in find_dependences(exposed.program) for source in each):
            continue
        starts = exposed.get_fixed_outputs([exposed.program.outputs.index(i) for i in operands])
        if is_traced(starts):
            continue
        limits = np.subtract(avals[array].shape, params["slice_sizes"])
        if read.primitive.name == "gather":
            starts, limits = starts[0], limits[list(params["dimension_numbers"].start_index_map)]
        if np.any((np.asarray(starts) < 0) | (np.asarray(starts) > limits)):
            raise ValueError(
                f"restriction reads an index that is out of range for an array of shape "
                f"{avals[array].shape}. Indices count from 0, for a Stan model too."
            )
