import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fusile as fs

da = pytest.importorskip("dask.array")
HOST = np.random.default_rng(0).standard_normal((8, 6))


@pytest.mark.parametrize(
    "program",
    [
        "np.exp(d).sum(axis=0)",
        "d.std(axis=1)",
        "d.mean()",
        "d.max(axis=0)",
        "d.T @ d",
        "da.concatenate([d, d[::2]]).rechunk(5)",
        "da.where(d > 0, d, x[0]) + x",
        "d.cumsum(axis=0)",
    ],
)
def test_chunks_stay_on_the_device(quick_device, program):
    def run(x):
        return eval(program, {"np": np, "da": da, "x": x, "d": da.from_array(x, (4, 3))}).compute()

    found = run(fs.asarray(HOST))
    assert type(found) is fs.Array and found.device == quick_device
    np.testing.assert_allclose(fs.to_numpy(found), run(HOST))


def test_tokens_and_sizes(device):
    from dask.base import tokenize
    from dask.sizeof import sizeof

    x = fs.zeros(1000)
    before = tokenize(x)
    assert before == tokenize(fs.zeros(1000)) != tokenize(fs.zeros(1000, fs.int64))
    x[5] = 1
    assert tokenize(x) != before
    assert x.nbytes <= sizeof(x) < x.nbytes + 200


def test_a_cluster_of_two_processes(sharing_device):
    pytest.importorskip("distributed")
    example = Path(__file__).parents[2] / "examples" / "dask_cluster.py"
    command = [sys.executable, example, "--rows", "4000", "--device", str(sharing_device)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert finished.returncode == 0, finished.stderr
    assert f"2 workers gave a fusile array on {sharing_device}" in finished.stdout
    assert "agree" in finished.stdout
