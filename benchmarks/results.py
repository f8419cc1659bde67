"""Save a table as JSON, and format it as Markdown. This module uses the standard library alone."""

import json
import math
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

from .schema import DIAGNOSTIC_TABLES, MANUAL_TABLES, Column

type Value = str | int | float | None
type Row = dict[str, Value]
type Table = tuple[str, list[Row]]

RESULTS_DIRECTORY = Path(__file__).parent / "results"
TABLES = MANUAL_TABLES | DIAGNOSTIC_TABLES
# The entries of an environment that a caption shows.
CAPTION_TEMPLATES = {
    "processor": "{}",
    "num_cores": "{} cores",
    "device": "device {}",
    "python": "Python {}",
    "jax": "JAX {}",
    "numpyro": "NumPyro {}",
    "pymc": "PyMC {}",
    "R": "R {}",
    "bridgesampling": "bridgesampling {}",
}


def save_result(directory: Path, name: str, provenance: dict, rows: list[Row]) -> None:
    """Write a table of the manual, one row to a line. Diagnostic and empty tables are skipped."""
    if name not in MANUAL_TABLES or not rows:
        return
    keys = [column.key for column in MANUAL_TABLES[name]]
    lines = [
        json.dumps({key: _replace_nan(row[key]) for key in keys if key in row}, ensure_ascii=False)
        for row in rows
    ]
    header = json.dumps(provenance, indent=2, ensure_ascii=False).removesuffix("\n}")
    body = ",\n".join(f"    {line}" for line in lines)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f"{name}.json").write_text(f'{header},\n  "rows": [\n{body}\n  ]\n}}\n', "utf-8")


def format_result(directory: Path, name: str) -> str:
    """Return a saved table, with a caption that gives its version, environment and command."""
    path = directory / f"{name}.json"
    if not path.exists():
        return "Not measured yet."
    result = json.loads(path.read_text("utf-8"))
    details = ", ".join(
        template.format(result["environment"][key])
        for key, template in CAPTION_TEMPLATES.items()
        if key in result["environment"]
    )
    caption = f"Measured with jaxbridge {result['jaxbridge_version']}"
    caption += f" ({details})." if details else "."
    return f"{format_table(name, result['rows'])}\n\n{caption}\nCommand: `{result['command']}`"


def format_table(name: str, rows: list[Row]) -> str:
    """Return Markdown."""
    labels = _join_cells(column.label for column in TABLES[name])
    rules = _join_cells("---:" if column.format_spec else "---" for column in TABLES[name])
    return "\n".join([labels, rules, *(format_row(name, row) for row in rows)])


def format_row(name: str, row: Row) -> str:
    """Return one line. A cell is empty if its key is absent, and a dash if it is None or NaN."""
    return _join_cells(format_cell(row.get(column.key, ""), column) for column in TABLES[name])


def _join_cells(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_cell(value: Value, column: Column) -> str:
    if _replace_nan(value) is None:
        return "–"
    if isinstance(value, str):
        return column.template.format(value) if value and " " not in value else value
    text = format(value, column.format_spec)
    if column.format_spec.endswith("g"):  # Significant digits, without an exponent.
        text = format(Decimal(text), ",f")
    return column.template.format(text)


def _replace_nan(value: Value) -> Value:
    return None if isinstance(value, float) and not math.isfinite(value) else value
