"""Studies in subprocesses: several devices, two processes, a kill, and peak memory."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import replications

import jaxbridge as jb


@pytest.fixture
def start_job():
    """Start jobs of replications.py, and leave none running."""
    processes = []
    environment = os.environ | {
        "PYTHONPATH": str(Path(jb.__file__).parents[1]),
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_X64": "0",
        "no_proxy": "127.0.0.1",
    }

    def start_process(*arguments):
        command = [sys.executable, replications.__file__, *map(str, arguments)]
        processes.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


def assert_matches_one_device(output_path, num_devices):
    result, expected = np.load(output_path), jb.study(replications.replicate_solve, 1, 21)
    assert result["devices"] == num_devices
    assert np.allclose(result["logml"], expected.logml, rtol=0, atol=1e-5)
    assert np.allclose(result["se"], expected.se, rtol=1e-3)
    assert np.array_equal(
        result["resumed"], jb.study(replications.replicate_cheap, 1, 21)["key_data"]
    )


def test_study_on_four_devices_matches_one_device(start_job, tmp_path):
    assert start_job("run_on_four_devices", tmp_path / "result.npz").wait(300) == 0
    assert_matches_one_device(tmp_path / "result.npz", 4)
    # One device resumes the checkpoint of four.
    resumed = jb.study(replications.replicate_cheap, 1, 30, checkpoint=tmp_path / "checkpoint.npz")
    assert np.array_equal(
        resumed["key_data"], jb.study(replications.replicate_cheap, 1, 30)["key_data"]
    )


def test_study_in_two_processes_without_shared_directory_matches_one_device(start_job, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    output_paths = [tmp_path / str(rank) / "result.npz" for rank in range(2)]
    for output_path in output_paths:
        output_path.parent.mkdir()
    jobs = [
        start_job("run_distributed", output_path, address, rank)
        for rank, output_path in enumerate(output_paths)
    ]
    assert [job.wait(300) for job in jobs] == [0, 0]
    for output_path in output_paths:
        assert_matches_one_device(output_path, 2)
    assert [output_path.with_name("checkpoint.npz").exists() for output_path in output_paths] == [
        True,
        False,
    ]


def test_study_after_kill_resumes_from_checkpoint(start_job, tmp_path):
    path = tmp_path / "study.npz"

    def read_num_done():
        with np.load(path) as file:
            return json.loads(file["header"].item())["done"]

    job = start_job("run_until_killed", path)
    while not (path.exists() and read_num_done() > 5):  # Each read must find a complete file.
        assert job.poll() is None
        time.sleep(0.02)
    job.kill()
    job.wait()
    num_replications = read_num_done() + 10
    resumed = jb.study(replications.replicate_cheap, 1, num_replications, checkpoint=path)
    expected = jb.study(replications.replicate_cheap, 1, num_replications)
    assert np.allclose(resumed["estimate"].logml, expected["estimate"].logml, atol=1e-6)
    assert read_num_done() == num_replications


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_study_with_ten_times_the_replications_has_same_peak_memory(start_job):
    small_peak, large_peak = map(
        int, start_job("print_peak_memory", 400).communicate(timeout=300)[0].split()
    )
    assert large_peak < 1.2 * small_peak
