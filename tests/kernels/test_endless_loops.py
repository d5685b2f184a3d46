"""A loop that never ends is a hang that the user can see, and not a result."""

import subprocess
import sys
import textwrap

import pytest

import fusile as fs
from fusile._compiler import c

ENDLESS = """
    import os, time
    import fusile as fs

    @fs.kernel
    def stores(x):
        while x[0] >= 0:
            x[1] += 1.0

    @fs.kernel
    def has_no_effect(x):
        v = x[0]
        while v >= 0:
            v *= 0.5
        x[1] = 3

    with fs.default_device({device!r}):
        {kernel}(fs.asarray([-1, 0], fs.float32), size=1)
        fs.synchronize()
        {kernel}(fs.asarray([0, 0], fs.float32), size=1)
        event = fs.current_stream().record()
    time.sleep(0.1)
    print(event.done(), flush=True)
    os._exit(0)
"""


@pytest.mark.parametrize("kernel", ["stores", "has_no_effect"])
def test_an_endless_loop_keeps_running(device, tmp_path, kernel):
    script = tmp_path / "spin.py"
    script.write_text(textwrap.dedent(ENDLESS).format(device=device.name, kernel=kernel))
    child = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60, check=False)
    assert child.stdout == "False\n", child.stderr


def counts_up(x, n):
    i = 0
    while i < n and x[0] > 0:
        i += 1
    x[0] = i


def counts_down(x, n):
    while 0 < n:  # noqa: SIM300
        n -= 2
    x[0] = n


def counts_away(x, n):
    while n > 0:
        n += 1
    x[0] = n


def may_skip_the_step(x, n):
    while n > 0:
        if x[0] > 0:
            continue
        n -= 1


def moves_the_bound(x, n):
    i = 0
    while i < n:
        i += 1
        n += 1


def counts_in_floats(x, n):
    v = x[0]
    while v < n:
        v += 1


@pytest.mark.parametrize(
    "function", [counts_up, counts_down, counts_away, may_skip_the_step, moves_the_bound, counts_in_floats]
)
def test_only_a_loop_that_may_not_end_pays_for_being_kept(function):
    with fs.profile() as profile:
        fs.kernel(function)(fs.zeros(1, fs.float32, device="cpu"), 0, size=1)
    source = c.translate(profile.launches[-1]._program.kernel, "cuda")
    assert ("pmevent" in source) == (function not in (counts_up, counts_down))
