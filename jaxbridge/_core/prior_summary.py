"""What an estimate records of a model's prior."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._backend.formatting import format_with_error


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PriorSummary:
    """The improper parts of a prior, and the constant by which the rest was renormalised."""

    improper: tuple[tuple[str, str], ...] = dataclasses.field(default=(), metadata={"static": True})
    """The name of each variable with an improper prior, and a description of that prior's form.
    Two models share an improper prior if the descriptions are equal."""
    renormalized: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    """The variables over which the prior was integrated."""
    log_mass: jax.Array | None = None
    """The log of that integral. `logml` is that of the density as written, minus this."""
    log_mass_se: jax.Array | None = None
    """Its standard error, which `se` includes."""

    def describe(self) -> list[str]:
        """Return the lines that an estimate prints."""
        lines = [
            f"The prior of {name} is improper ({form}), so logml has an arbitrary constant."
            for name, form in self.improper
        ]
        if self.log_mass is None or self.log_mass_se is None:
            return lines
        is_known = np.isfinite(self.log_mass)
        log_mass, se = np.asarray(self.log_mass)[is_known], np.asarray(self.log_mass_se)[is_known]
        if log_mass.any():
            ends = (log_mass.argmin(), log_mass.argmax())
            values = dict.fromkeys(format_with_error(log_mass[end], se[end]) for end in ends)
            lines.append(
                f"The prior of {', '.join(self.renormalized)} was renormalised: as written, the "
                f"log of its integral is {' to '.join(values)}."
            )
        return lines


def stack_summaries(summaries: Sequence[PriorSummary | None]) -> PriorSummary | None:
    """Return the summary of a batch, with every improper prior that a member has."""
    parts = [summary for summary in summaries if summary is not None]
    if len(parts) < len(summaries):
        return None
    improper = tuple(dict.fromkeys(entry for part in parts for entry in part.improper))
    names = tuple(dict.fromkeys(name for part in parts for name in part.renormalized))
    if not names:
        return PriorSummary(improper)
    rows = [(0, 0) if p.log_mass is None else (p.log_mass, p.log_mass_se) for p in parts]
    return PriorSummary(improper, names, *jnp.array(rows).T)
