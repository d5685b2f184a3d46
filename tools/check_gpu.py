"""Checks this checkout on an NVIDIA GPU: the suite, NCCL ranks, random programs, and compute-sanitizer.

A missing device, tool or package is a failure. The stages run side by side, and each one's output is
printed when it ends.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INSTALL = 'pip install ".[cuda,distributed,test,ecosystem,reference]" cupy-cuda13x "jax[cuda13]" setuptools'
PACKAGES = ["setuptools", "pytest", "xdist", "cuda", "nvmath", "cupy", "torch", "jax", "dask", "distributed"]
PACKAGES += ["mpi4py"]

PROGRAMS = 3000
SANITIZED_PROGRAMS = {"memcheck": 200, "racecheck": 200}

#: Neither has clusters, and the first has no tensor cores either.
OLDER_CAPABILITIES = "7.6", "8.1"
BY_ARCHITECTURE = ["tests/core/test_schedules.py", "tests/core/test_absorption.py"]


def stages(cores: int) -> dict[str, list[str]]:
    python, sweep, jobs = sys.executable, "tests/programs/sweep.py", "tests/distributed/test_jobs.py"
    pytest = [python, "-m", "pytest", "-q", "-rfE", "--all-packages", "-m", "not pretrained"]
    found = {
        "suite": [*pytest, "-n", str(max(cores * 5 // 8, 1)), "--dist", "worksteal", f"--ignore={jobs}"],
        "NCCL ranks": [*pytest, "-n", "2", "--dist", "worksteal", jobs],
        "random programs": [python, sweep, f"--count={PROGRAMS}", f"--processes={max(cores * 3 // 8, 1)}"],
    }
    for capability in OLDER_CAPABILITIES:
        older = f"--capability={capability}"
        found[f"programs as {capability}"] = [
            python,
            sweep,
            older,
            "--count=250",
            "--processes=1",
            "--sample",
        ]
        found[f"schedules as {capability}"] = [*pytest, older, *BY_ARCHITECTURE]
    for tool, count in SANITIZED_PROGRAMS.items():
        sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
        found[tool] = [*sanitizer, python, sweep, f"--count={count}", "--processes=1", "--sample"]
    return found


def require_everything() -> None:
    if missing := [name for name in PACKAGES if not find_spec(name)]:
        sys.exit(f"These packages are missing: {', '.join(missing)}. Run: {INSTALL}")
    if not shutil.which("compute-sanitizer"):
        sys.exit("compute-sanitizer is not on the PATH. It comes with the CUDA toolkit.")
    build = run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"])
    if build.returncode:
        sys.exit(build.stdout)
    probe = (
        "import fusile, jax, torch; fusile.zeros(1, device='cuda').tolist(); "
        "jax.devices('gpu'); torch.zeros(1, device='cuda')"
    )
    if (result := run([sys.executable, "-c", probe])).returncode:
        sys.exit(f"{result.stdout}\nFusile, JAX and PyTorch must all reach a CUDA device.")


def run(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def main() -> int:
    start, failed = time.monotonic(), []
    with tempfile.TemporaryDirectory() as kernels, ThreadPoolExecutor(8) as pool:
        os.environ.update(
            PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])),
            FUSILE_TEST_DEVICES="cuda",
            FUSILE_CACHE_DIR=kernels,
            XLA_PYTHON_CLIENT_PREALLOCATE="false",  # or JAX takes most of the memory that all stages share
        )
        require_everything()
        running = {pool.submit(run, command): name for name, command in stages(os.cpu_count() or 1).items()}
        for stage in as_completed(running):
            name, result = running[stage], stage.result()
            failed += [name] * bool(result.returncode)
            verdict = "FAILED" if result.returncode else "passed"
            print(
                f"{result.stdout}\n== {name}: {verdict} after {time.monotonic() - start:.0f} s\n", flush=True
            )
    print(f"FAILED: {', '.join(failed)}" if failed else "All stages passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
