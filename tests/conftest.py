import gc
import importlib
import os

import jax
import numpyro  # noqa: F401  ArviZ's lazy import of it breaks if a submodule is imported first.
import pytest


def pytest_addoption(parser):
    parser.addoption("--require-stan", action="store_true", help="fail if there is no CmdStan")


def pytest_configure(config):
    config.addinivalue_line("markers", "stan: needs CmdStanPy and CmdStan")
    # Tracing makes many short-lived objects, and source locations only serve a profiler.
    gc.set_threshold(200_000)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # Compilation is most of the time, so workers and later runs share what is compiled.
    if hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def pytest_collection_modifyitems(items):
    """Start with the longest tests, so that no worker waits for one at the end.

    One worker then has all of Stan's, and no other waits for a program that it is compiling.
    """
    longest = ("test_tutorial.py", "test_how_tos.py", "test_traced.py")
    items.sort(key=lambda item: not (item.get_closest_marker("stan") or item.path.name in longest))


@pytest.fixture(autouse=True)
def default_precision():
    """Start each test in float32, whatever a library has enabled since."""
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(params=["float32", "float64"])
def precision(request, default_precision):
    """Run a test with JAX in each precision."""
    jax.config.update("jax_enable_x64", request.param == "float64")
    return request.param


@pytest.fixture(autouse=True)
def disable_optimization(request):
    """Optimising costs more time than it saves, except in tests that are marked `optimised`."""
    is_optimized = request.node.get_closest_marker("optimised") is not None
    jax.config.update("jax_disable_most_optimizations", not is_optimized)


@pytest.fixture
def compilations():
    """The list of lowering and compilation events during a test."""
    events = []

    def record_event(event, duration, **details):
        if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.fixture(autouse=True)
def require_cmdstan(request, monkeypatch):
    """Skip a test that is marked `stan` if there is no CmdStan, unless `--require-stan` is set."""
    if request.node.get_closest_marker("stan") is None:
        return
    try:
        importlib.import_module("cmdstanpy").cmdstan_path()
    except (ImportError, ValueError) as error:
        if request.config.getoption("--require-stan"):
            raise
        pytest.skip(f"This test needs CmdStanPy and CmdStan: {error}")
    if "JAXBRIDGE_STAN_CACHE" not in os.environ and hasattr(request.config, "cache"):
        monkeypatch.setenv("JAXBRIDGE_STAN_CACHE", str(request.config.cache.mkdir("stan")))
