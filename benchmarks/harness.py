"""Timing that all benchmarks share."""

import math
import statistics
import time


def seconds_per_call(call, wait, calls=10, rounds=7):
    """The median over rounds of `calls` calls and one `wait(last result)`, after a round to warm up."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def geometric_mean(values):
    return math.exp(statistics.fmean(map(math.log, values)))
