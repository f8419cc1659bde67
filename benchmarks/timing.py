"""The timer of every benchmark. Use it under `run_in_fresh_process`, for a cold first call."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import jax

COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


@dataclass
class Timing:
    """One value for each call. Memory is that of the whole process, after the call."""

    seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    num_compilations: list[int] = field(default_factory=list)
    resident_bytes: list[float] = field(default_factory=list)
    peak_bytes: list[float] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)

    @property
    def first_seconds(self) -> float:
        return self.seconds[0]

    @property
    def warm_seconds(self) -> float:
        """The median time of the calls after the first."""
        return median(self.seconds[1:])

    @property
    def warm_cpu_seconds(self) -> float:
        """The same for CPU time, which sums over threads."""
        return median(self.cpu_seconds[1:])


def time_calls(
    calls: Iterable[Callable[[], Any]],
    summarize: Callable[[Any], Any] = lambda _: None,
    max_warm_seconds: float = math.inf,
) -> Timing:
    """Time each call until its result is ready, and keep `summarize(result)`.

    Neither `summarize` nor the work of a generator of `calls` is timed. The remaining calls are
    skipped once those after the first have taken more than `max_warm_seconds` in total.
    """
    jax.devices()  # A user who has draws has already initialized the backend.
    timing, events = Timing(), []

    def record_event(event: str, *_: object, **__: object) -> None:
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        for call in calls:
            events.clear()
            start, cpu_start = time.perf_counter(), time.process_time()
            result = jax.block_until_ready(call())
            timing.seconds.append(time.perf_counter() - start)
            timing.cpu_seconds.append(time.process_time() - cpu_start)
            timing.num_compilations.append(events.count(COMPILE_EVENT))
            timing.resident_bytes.append(_read_memory_bytes("VmRSS"))
            timing.peak_bytes.append(_read_memory_bytes("VmHWM"))
            timing.results.append(summarize(result))
            if sum(timing.seconds[1:]) > max_warm_seconds:
                break
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    return timing


def count_warm_compilations(timing: Timing) -> int:
    """Count the compilations after a cold first call, which must itself have compiled."""
    if not timing.num_compilations[0]:
        raise RuntimeError(f"The first call emitted no {COMPILE_EVENT}; update COMPILE_EVENT.")
    return sum(timing.num_compilations[1:])


def time_interleaved(functions: list[Callable[[int], Any]], num_warm_calls: int) -> list[float]:
    """Return each function's median warm seconds. They alternate, to run under the same load."""
    calls = (partial(function, key) for key in range(num_warm_calls + 1) for function in functions)
    warm_seconds = time_calls(calls).seconds[len(functions) :]
    return [median(warm_seconds[index :: len(functions)]) for index in range(len(functions))]


def _read_memory_bytes(name: str) -> float:
    """Read a Linux process statistic, or NaN elsewhere. `getrusage` inherits the parent's peak."""
    status = Path("/proc/self/status")
    for line in status.read_text().splitlines() if status.exists() else ():
        if line.startswith(f"{name}:"):
            return 1024 * int(line.split()[1])
    return math.nan
