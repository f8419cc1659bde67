"""Format numbers and tables as text, HTML and pandas data frames."""

import html
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .extras import import_optional

MAX_DECIMALS = 8  # about float32's resolution at 1; a smaller error is printed with an exponent
MIN_FIXED_POINT_VALUE = 1e-4  # as in the `g` format, a smaller value is printed with an exponent

type Table = tuple[list[list[str]], list[str]]  # rows of cells, header first, and notes


def format_with_error(value: Any, error: Any) -> str:
    """Return `value ± error`, rounded to two significant digits of the error."""
    value, error = float(value), float(error)
    if not math.isfinite(value):
        return str(value)
    if not 0 < error < math.inf:
        return f"{value:.6g} ± {error:g}"
    if error < abs(value) < MIN_FIXED_POINT_VALUE:
        return f"{value:.2e} ± {error:.1e}"
    decimals = min(max(1 - math.floor(math.log10(float(f"{error:.1e}"))), 0), MAX_DECIMALS)
    error_text = f"{error:.{decimals}f}" if error >= 10 ** (1 - MAX_DECIMALS) else f"{error:.0e}"
    return f"{value:z.{decimals}f} ± {error_text}"


def format_target(target: object, shapes: Mapping[str, tuple[int, ...]]) -> str:
    """Return a target's type and the parameters that it integrates over, without its data."""
    parts = (f"{name}{list(shape) or ''}" for name, shape in shapes.items())
    return f"{type(target).__name__}({', '.join(parts)})"


def tabulate_batch(
    header: Iterable[str],
    batch_shape: tuple[int, ...],
    format_rows: Callable[[tuple[int, ...]], Iterable[Sequence[str]]],
    max_elements: int | None = None,
) -> Table:
    """Return `format_rows(index)` for the first batch elements, and a note that counts the rest."""
    indices = list(itertools.islice(np.ndindex(batch_shape), max_elements))
    rows = [["index", *header]]
    rows += [[str(list(index)), *row] for index in indices for row in format_rows(index)]
    num_omitted = math.prod(batch_shape) - len(indices)
    notes = [f"... and {num_omitted:,} more"] if num_omitted else []
    return rows if batch_shape else [row[1:] for row in rows], notes


def format_table(rows: Sequence[Sequence[str]], notes: Sequence[str] = ()) -> str:
    """Return rows of cells as aligned text, with notes below them."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
    return "\n".join([*lines, *notes])


def format_html_table(rows: Sequence[Sequence[str]], notes: Sequence[str] = ()) -> str:
    """Return a header row, further rows and notes below them as HTML, with all text escaped."""

    def format_row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    head, body = format_row(rows[0], "th"), "".join(format_row(row, "td") for row in rows[1:])
    footer = "".join(f"<p>{html.escape(note)}</p>" for note in notes)
    # The classes keep a notebook's MathJax from reading dollar signs as a formula.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<table><thead>{head}</thead><tbody>{body}</tbody></table>{footer}</div>"
    )


def to_data_frame(columns: Mapping[str, Any]) -> Any:
    """Return arrays of one shape as a pandas table, with a level of the index for each axis."""
    pandas = import_optional("pandas", "pandas")
    shape = np.shape(next(iter(columns.values())))
    index = pandas.MultiIndex.from_product(map(range, shape)) if len(shape) > 1 else None
    return pandas.DataFrame({name: np.ravel(part) for name, part in columns.items()}, index=index)
