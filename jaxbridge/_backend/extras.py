"""Import optional dependencies."""

import importlib
from typing import Any


def format_install_command(extra: str) -> str:
    """Return the sentence that says how to install an extra."""
    return f'In a clone of jaxbridge, run pip install ".[{extra}]".'


def import_optional(module: str, extra: str) -> Any:
    """Import an optional library, or raise an `ImportError` that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = f"This needs {module}. {format_install_command(extra)}"
        raise ImportError(message, name=error.name) from error
