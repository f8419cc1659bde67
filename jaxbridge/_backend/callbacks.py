"""The Python functions that a traced program calls. Compiled code finds them by an id.

So the code neither keeps a function alive nor is compiled again for a new one.
"""

import contextvars
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .dispatch import is_deferred, is_traced
from .private_api import strip_batching

_REGISTRY = weakref.WeakValueDictionary[int, "Callback"]()
_IDS = itertools.count()
_SCOPE = contextvars.ContextVar[list["Callback"] | None]("callback_scope", default=None)


class Callback:
    """A function that stays registered for as long as this object lives."""

    def __init__(self, function: Callable[..., Any]):
        self.function, self.id = function, next(_IDS)
        _REGISTRY[self.id] = self


@dataclasses.dataclass(frozen=True)
class CallbackDispatcher:
    """The one function that compiled code calls."""

    retained: tuple[Callback, ...] = ()
    """Those that may run after the current scope has ended."""

    def __call__(self, callback_id: Any, *operands: Any) -> Any:
        return _REGISTRY[np.asarray(callback_id).item(0)].function(*operands)


def create_dispatcher(callbacks: Sequence[Callback], constants: Any) -> CallbackDispatcher:
    """Give a program's callbacks an owner: the current scope if possible, or else its code."""
    scope = _SCOPE.get()
    if scope is None or not callbacks or is_deferred(constants):
        return CallbackDispatcher(tuple(callbacks))
    scope += callbacks
    return CallbackDispatcher()


def call_in_callback_scope[Result](function: Callable[[], Result]) -> Result:
    """Return `function()`, and keep the callbacks that it traces until its result is computed."""
    callbacks: list[Callback] = []
    token = _SCOPE.set(callbacks)
    try:
        result = function()
    finally:
        _SCOPE.reset(token)
    if callbacks:
        arrays = map(strip_batching, jax.tree.leaves(result))
        jax.block_until_ready([array for array in arrays if not is_traced(array)])
    return result
