"""What an estimate records of the symmetries of its density."""

import dataclasses
import itertools

import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Symmetry:
    """The label permutations and sign changes that leave the density invariant, and were counted.

    In a batch each array has the batch's leading axes, and a member with no symmetry has order 1.
    """

    log_order: jax.Array
    """The log of the number of equivalent copies of the posterior, such as log K!."""
    is_permuted: jax.Array
    """For each of `names`, whether the group permutes its elements."""
    is_negated: jax.Array
    """For each of `names`, whether the group changes its sign on the unconstrained scale."""
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    def describe(self) -> list[str]:
        """Return the lines that an estimate prints: one for each distinct group in a batch."""
        orders = np.exp(np.asarray(self.log_order, float))
        masks = (
            np.reshape(mask, (orders.size, -1)) for mask in (self.is_permuted, self.is_negated)
        )
        rows = np.column_stack([orders.ravel().round(), *masks])
        lines = []
        for row, count in zip(
            *np.unique(rows[rows[:, 0] > 1], axis=0, return_counts=True), strict=True
        ):
            kinds = zip(("label permutations", "sign changes"), row[1:].reshape(2, -1), strict=True)
            operations = " and ".join(
                f"{kind} of {', '.join(itertools.compress(self.names, mask))}"
                for kind, mask in kinds
                if mask.any()
            )
            subject = f"Symmetry in {count:,} of {orders.size:,}" if orders.ndim else "Symmetry"
            lines.append(f"{subject}: logml counts {row[0]:,.6g} copies, under {operations}.")
        return lines
