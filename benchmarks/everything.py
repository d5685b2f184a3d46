"""Runs, one after the other, the benchmarks of docs/performance.md for the default device.

It fails if one finds a wrong result. If an NVIDIA GPU is also OpenCL's first device, the two are compared.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fusile as fs

ROOT = Path(__file__).resolve().parent.parent

#: These two share a kernel cache that starts empty, for the times of first calls.
FIRST_CALLS = ["run.py --json build/figures.json", "run.py --peers none"]

ON_A_GPU = [
    "programs.py",
    "networks.py --compile resnet train",
    "networks.py decode large",
    "frontier.py",
    "run.py --table patterns --peers compile,jax",
    "run.py --table awkward",
    "waiting.py",
    "waiting.py --device opencl",
    "models.py --dtype float16",
    "models.py",
    "transforms.py",
    "algorithms.py",
    "kernels.py",
    "linear_algebra.py",
    "scientific.py",
    "run.py --device opencl --peers cuda,pyopencl",
    "run.py --device opencl --peers cuda --table matmul",
]
ON_THE_CPU = ["programs.py", "simulations.py", "frontier.py", "algorithms.py"]


def fails(command, **variables):
    print(f"\n== {command}, at {time.strftime('%X')}", flush=True)
    words = shlex.split(f"benchmarks/{command}")
    return subprocess.run([sys.executable, *words], cwd=ROOT, env=os.environ | variables).returncode != 0


def is_also_opencl(device):
    others = [each for each in fs.devices() if each is not device]
    return any(each == "opencl:0" and each._description.model == device._description.model for each in others)


def main():
    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as kernels:
        failed = [command for command in FIRST_CALLS if fails(command, FUSILE_CACHE_DIR=kernels)]
    if fs.device(None) == "cpu":
        failed += filter(fails, ON_THE_CPU)
    else:
        has_both = is_also_opencl(fs.device(None))
        failed += filter(fails, [command for command in ON_A_GPU if has_both or "opencl" not in command])
    return f"These failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
