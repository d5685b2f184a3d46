"""Real jobs: MPI processes on the CPU and on OpenCL, and NCCL ranks that share one GPU."""

import re

import pytest
from launching import launch

from fusile import nn

EXAMPLES = ["the_heat_example", "the_training_example"]


def assert_passed(job, size):
    assert job.returncode == 0 and "Traceback" not in job.stdout, job.stdout
    assert all(f"rank {rank} of {size} is done" in job.stdout for rank in range(size)), job.stdout


def test_jobs_of_several_sizes_compute_what_one_process_does(device, tmp_path):
    """Each goes on from the checkpoint of the one before. With no names, a job runs all checks."""
    checks = {
        "cpu": {3: [], 2: EXAMPLES, 1: ["every_collective", "trees_and_new_arrays", *EXAMPLES]},
        "cuda": {3: ["every_collective", "the_training_example"], 2: []},  # ranks take turns on the GPU
        "opencl": {2: ["replay", "batches", "bad_arguments"]},  # it borrows the CPU's, and compiles slowly
    }[device._kind]
    for size, names in checks.items():
        assert_passed(launch(size, device, "on_each_rank.py", tmp_path, *names), size)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", r"Traceback.*LookupError: no such shard\nThis ends the job, from rank 1 of 2"),
        ("is killed", ""),  # the launcher notices, and has its own words
        ("exits", "different calls: all_reduce with op='sum' on rank 0; the end of the program on rank 1"),
        ("never starts", "init: not all ranks arrived within 1 s"),
        ("never arrives", "DeviceError: all_reduce .* failed on rank 0: not all ranks arrived within 1 s"),
        ("stalls", "DeviceError: .*all_reduce .* failed on rank 0: its data did not arrive within 1 s"),
    ],
    ids=["raises", "killed", "exits", "never_starts", "never_arrives", "stalls"],
)
def test_a_rank_that_goes_wrong_ends_the_job_and_leaves_the_checkpoint(device, tmp_path, how, message):
    if device != "cpu" and not (device._kind == "cuda" and how in ("raises", "never arrives", "stalls")):
        pytest.skip("it takes the same path as on the CPU")
    job = launch(2, device, "failing.py", tmp_path, how)
    assert job.returncode != 0 and "it went on" not in job.stdout, job.stdout
    assert re.search(message, job.stdout, re.DOTALL), job.stdout
    if how != "never starts":
        assert nn.load(tmp_path / "checkpoint")["x"].tolist() == [2, 4]


def test_a_launcher_of_another_mpi_is_noticed(tmp_path):
    pytest.importorskip("mpi4py")
    job = launch(1, "cpu", "failing.py", tmp_path, "nothing", SLURM_STEP_NUM_TASKS="4")
    assert job.returncode != 0 and "the launcher has started 4 processes" in job.stdout, job.stdout
