"""The progress bar of long computations."""

from typing import Any


def create_progress_bar(label: str, total: int, unit: str) -> Any:
    """Return a tqdm bar that appears after one second, and only in a terminal or a notebook.

    Do not call it under a trace.
    """
    from tqdm.auto import tqdm

    return tqdm(desc=label, total=total, unit=unit, delay=1, leave=False, disable=None)
