"""Axes, legends and checks that the plots share."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._backend.extras import import_optional

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # `$` starts no formula


def prepare_axes(ax: "Axes | None", xlabel: str, ylabel: str, *, height: float = 4.0) -> "Axes":
    """Label `ax`, or the axes of a new figure that is `height` inches high, and return them."""
    if ax is None:
        pyplot = import_optional("matplotlib.pyplot", "plot")
        figure = pyplot.figure(figsize=(6.4, height), layout="constrained")
        return prepare_axes(figure.subplots(), xlabel, ylabel)
    if not hasattr(ax, "set_xlabel"):
        raise TypeError(
            f"ax must be one matplotlib Axes, not a {type(ax).__name__}. Pass options by keyword."
        )
    ax.set_xlabel(xlabel, **LITERAL_TEXT)
    ax.set_ylabel(ylabel, **LITERAL_TEXT)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def prepare_rows(ax: "Axes | None", xlabel: str, ylabel: str, names: Sequence[object]) -> "Axes":
    """Return axes with a labeled row for each name, at y = 0, 1, ... from the top."""
    labels = [textwrap.fill(str(name), width=28, max_lines=8, placeholder="…") for name in names]
    row_height = max(0.5, *(0.2 * (label.count("\n") + 1) for label in labels))  # inches
    ax = prepare_axes(ax, xlabel, ylabel, height=min(1.6 + row_height * len(names), 40))
    ax.set_yticks(range(len(names)), labels, **LITERAL_TEXT)
    ax.set_ylim(len(names) - 0.4, -0.6)
    return ax


def annotate_rows(ax: "Axes", title: str, texts: Sequence[str]) -> None:
    """Write a column of text to the right of the rows."""
    style: dict[str, Any] = {"fontsize": "small", "annotation_clip": False}
    ax.annotate(title, (1.02, 1), xycoords="axes fraction", va="bottom", color="0.35", **style)
    for row, text in enumerate(texts):
        ax.annotate(text, (1.02, row), xycoords=("axes fraction", "data"), va="center", **style)


def add_legend(ax: "Axes") -> "Axes":
    """Put a legend of the labeled artists above `ax`, where it hides no data, and return `ax`."""
    if ax.get_legend_handles_labels()[0]:
        ax.legend(
            loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, fontsize="small"
        )
    return ax


def check_unbatched(name: str, batch_shape: tuple[int, ...]) -> None:
    if batch_shape:
        raise ValueError(
            f"{name} is a batch of shape {batch_shape}. Select one element with "
            f"jax.tree.map(lambda leaf: leaf[0], {name})."
        )
