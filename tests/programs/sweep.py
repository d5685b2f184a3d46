"""Runs many large random programs in parallel. Fails if one differs from NumPy, or a schedule is missed."""

import argparse
import os
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import large_programs
import older_gpu
import schedule_coverage

import fusile as fs

#: For each multiprocessor. A schedule that loops over rows needs this much to be chosen.
ELEMENTS = 1 << 15


def check(device, seed):
    """The program's problems, the schedules that it reached first, and those that the device has."""
    with fs.default_device(device) as chosen, schedule_coverage.watching() as reached:
        limits = chosen._engine.limits
        try:
            problems = large_programs.differences(seed, ELEMENTS * limits.cores)
        except Exception:
            problems = [f"seed {seed}: {traceback.format_exc()}"]
    return problems, reached, schedule_coverage.everything(limits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--sample", action="store_true", help="too few to reach every schedule")
    parser.add_argument("--capability", help="an older compute capability for the GPU to pretend to")
    arguments = parser.parse_args()

    seeds = range(arguments.first, arguments.first + arguments.count)
    failed, counts, wanted = 0, Counter(), set()
    start = partial(older_gpu.pretend, arguments.capability)
    with ProcessPoolExecutor(arguments.processes, get_context("spawn"), start) as pool:
        for problems, reached, everything in pool.map(partial(check, arguments.device), seeds):
            failed += bool(problems)
            counts.update(reached)
            wanted |= reached if arguments.sample else everything
            for problem in problems:
                print(problem, flush=True)
    for name in sorted(wanted):
        print(f"{counts[name] or 'NEVER':>6}  {name}")
    print(f"{failed} of {len(seeds)} programs differ from NumPy")
    return bool(failed or wanted - set(counts))


if __name__ == "__main__":
    sys.exit(main())
