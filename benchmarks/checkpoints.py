"""Finished parts of a measurement, cached so that an interrupted run can resume."""

import hashlib
import json
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

import jaxbridge
from reference_models.cache import CACHE_DIRECTORY, write_atomically

from .results import Row, format_row


@cache
def get_checkpoint_prefix() -> str:
    """Return a cache key that changes with jaxbridge's source code, so that no result is stale."""
    paths = sorted(Path(jaxbridge.__file__).parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
    return f"checkpoints/{digest[:12]}"


def load_or_measure[T](key: tuple, measure: Callable[[], T], resume: bool) -> T:
    """Store `measure()` as JSON. Times depend on the load, so only `resume` reuses them."""
    path = CACHE_DIRECTORY / get_checkpoint_prefix() / f"{'-'.join(map(str, key))}.json"
    if not (resume and path.exists()):
        write_atomically(path, lambda temporary: temporary.write_text(json.dumps(measure())))
    return json.loads(path.read_text())


def print_row(table: str, row: Row) -> Row:
    """Print a finished row to stderr, and return it."""
    print(format_row(table, row), file=sys.stderr, flush=True)
    return row
