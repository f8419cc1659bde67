"""Estimates over a range of a hyperparameter."""

import dataclasses
from typing import Any

import jax
import numpy as np

from .._backend.formatting import format_with_error
from .._core.status import Status
from .._estimate import Estimate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Sensitivity(Estimate):
    """A batch of estimates that knows its hyperparameter values, if those are numbers."""

    values: jax.Array | None = None
    fitted_at: jax.Array | None = None
    """The value that the draws were made at, repeated for each estimate."""

    def to_pandas(self) -> Any:
        """Return a `pandas.DataFrame` with a row for each value."""
        frame = super().to_pandas()
        if self.values is not None:
            frame.insert(0, "value", np.ravel(self.values))
        return frame

    def _format_rows(self) -> tuple[list[tuple[str, str, str, str]], list[str]]:
        """List every member of one curve, under its value."""
        first, notes = super()._format_rows()
        if self.values is None or np.ndim(self.values) != 1:
            return first, notes
        columns = jax.device_get((self.values, self.logml, self.se, self.code, self.num_evals))
        rows = [
            (
                f"{value:<9.4g}",
                format_with_error(logml, se),
                str(Status(int(code))),
                f"{int(evals):,}",
            )
            for value, logml, se, code, evals in zip(*columns, strict=True)
        ]
        return rows, notes[len(first) < len(rows) :]
