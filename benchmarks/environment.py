"""The hardware and versions that a result was measured with."""

import os
import platform
import tomllib
from importlib import metadata
from pathlib import Path

import jax

from .process import ROOT


def describe_environment(extra_packages: tuple[str, ...] = ()) -> dict[str, str | int]:
    """Describe this machine. This initializes the JAX backend."""
    device = jax.devices()[0]
    packages = ("jax", "numpy", "blackjax", *extra_packages)
    return {
        "processor": _read_processor_name(),
        "num_cores": os.process_cpu_count(),
        "platform": device.platform,
        "device": device.device_kind,
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    } | {package: _get_package_version(package) for package in packages}


def read_version(checkout: Path = ROOT) -> str:
    """Read the version of a checkout of jaxbridge, which need not be the installed one."""
    return tomllib.loads((checkout / "pyproject.toml").read_text("utf-8"))["project"]["version"]


def _read_processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor()


def _get_package_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
