"""An estimate as text and as HTML."""

import itertools
from typing import TYPE_CHECKING

import numpy as np

from .._backend.formatting import format_html_table, format_with_error
from .._core.status import Status

if TYPE_CHECKING:
    from . import Estimate

MAX_PRINTED_ROWS = 8

type Rows = list[tuple[str, str, str, str]]  # each element's index, logml, status and evaluations


def format_text(estimate: "Estimate", rows: Rows, notes: list[str]) -> str:
    """Return one line for a single estimate, and a line for each row of a batch."""
    if shape := np.shape(estimate.logml):
        lines = [f"Estimate(batch of shape {shape}, method={estimate.method!r})"]
        for index, logml, status, _ in rows:
            lines.append(f"  {index} {logml}" + ("" if status == "OK" else f"  {status}"))
    else:
        _, logml, _, num_evals = rows[0]
        lines = [f"Estimate(logml={logml}, method={estimate.method!r}, num_evals={num_evals})"]
    return "\n".join([*lines, *notes])


def format_html(estimate: "Estimate", rows: Rows, notes: list[str]) -> str:
    """Return a table, whose index column only a batch has."""
    table = [("index", "logml", "status", "evaluations", "method")]
    table += [(*row, estimate.method) for row in rows]
    return format_html_table([row[0 if np.ndim(estimate.logml) else 1 :] for row in table], notes)


def format_rows(estimate: "Estimate") -> tuple[Rows, list[str]]:
    """Return the rows of the first batch elements, and notes."""
    parts = (estimate.logml, estimate.se, estimate.code, estimate.num_evals)
    logml, se, codes, evals = np.broadcast_arrays(*map(np.asarray, parts))
    rows = [
        (
            str(list(index)),
            format_with_error(logml[index], se[index]),
            str(Status(int(codes[index]))),
            f"{int(evals[index]):,}",
        )
        for index in itertools.islice(np.ndindex(logml.shape), MAX_PRINTED_ROWS)
    ]
    notes = [f"  ... and {logml.size - len(rows):,} more"] if logml.size > len(rows) else []
    for code, count in zip(*np.unique(codes[codes > 0], return_counts=True), strict=True):
        status = Status(int(code))
        subject = f"{count:,} unreliable" if logml.ndim else "Unreliable"
        notes.append(f"{subject} ({status}): {status.cause} {status.cure}")
    if fraction := np.nan_to_num(estimate.nan_share).max(initial=0):
        amount = f"{'up to ' * bool(logml.ndim)}{100 * fraction:.2g}%"
        notes.append(
            f"The density was NaN or +inf at {amount} of the proposed points, which counted as "
            "outside its support."
        )
    for part in filter(None, (estimate.prior, estimate.symmetry)):
        notes += part.describe()
    return rows, notes
