"""Replication functions, shared with the subprocesses of tests: `python replications.py JOB`."""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxbridge as jb


def make_estimate(logml, se=1.0, status=0):
    """Return an estimate that costs nothing to compile."""
    logml, se, status = jnp.broadcast_arrays(logml, se, jnp.int32(status))
    zero = 0 * status
    return jb.Estimate(logml, se, status, zero, zero + 7, zero, zero, method="synthetic")


def replicate_cheap(key):
    return {"estimate": make_estimate(jax.random.normal(key)), "key_data": jax.random.key_data(key)}


def replicate_stored(key):
    """The function of data/study-v1.npz. Its results are the same in every release of JAX."""
    key_data = jax.random.key_data(key)
    # "words" is a column name in the stored file.
    return {"estimate": make_estimate((key_data[0] % 1024) / 512 - 1, 0.5), "words": key_data}


def replicate_solve(key):
    """A bridge between N(0, 1) and N(1, 1), with loops whose lengths differ between keys."""
    draws, proposals = jax.random.normal(key, (2, 500)) + jnp.array([[0], [1]])
    return jb.solve(0.5 - draws, 0.5 - proposals)


def replicate_nested(key):
    noise = jax.random.normal(key)
    a, b = make_estimate(1 + noise), make_estimate(jnp.array([2.0, 3.0]) + noise)
    return {"pair": (a, a), "batch": b, "factor": jb.bayes_factor(a, -1.0), "noise": noise}


def _run_on_mesh(output_path, shape):
    mesh = jax.make_mesh(shape, ("a", "b"))
    path = Path(output_path).with_name("checkpoint.npz")
    jb.study(replicate_cheap, 1, 10, mesh=mesh, batch_size=8, checkpoint=path)
    resumed = jb.study(replicate_cheap, 1, 21, mesh=mesh, batch_size=8, checkpoint=path)["key_data"]
    result = jb.study(replicate_solve, 1, 21, mesh=mesh, batch_size=8)
    np.savez(output_path, logml=result.logml, se=result.se, resumed=resumed, devices=mesh.size)


def run_on_four_devices(output_path):
    jax.config.update("jax_num_cpu_devices", 4)
    _run_on_mesh(output_path, (2, 2))


def run_distributed(output_path, address, rank):
    from jaxlib import _jax

    # Gloo would listen on the address of the machine's name, and JAX has no setting for that.
    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    _run_on_mesh(output_path, (2, 1))


def run_until_killed(path):
    jb.study(replicate_cheap, 1, 10**7, batch_size=1, checkpoint=path)


def print_peak_memory(num_replications):
    """Print the peak memory after a study, and after one with ten times the replications."""

    def replicate_large(key):
        return make_estimate(
            jnp.sin(jax.random.uniform(key) * jnp.arange(50_000.0)).cumsum().mean()
        )

    for replications in (int(num_replications), 10 * int(num_replications)):
        jb.study(replicate_large, 0, replications)
        print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
