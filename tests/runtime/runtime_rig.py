"""What the runtime's tests drive an engine with: a few kernels, and delays that the test ends.

Nothing here goes through fusion, so each call is exactly one operation.
"""

import itertools
import os
import subprocess
import sys
import textwrap
import threading
import time
import uuid
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path

import numpy as np

import fusile as fs
from fusile import _dtypes as dt
from fusile import _runtime as rt
from fusile._backends.cpu.backend import CpuBackend, CpuQueue
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._errors import KernelIndexError
from fusile._runtime.profiling import Label
from fusile._runtime.transfers import Download

LENGTH = 4
MIB = 1 << 20
ONE = (1, 1, 1)
PATIENCE = 20  # seconds after which a test that waits for something has failed


def add_kernel(name="add", checked=False):
    """out = x + amount. The checked one faults if the amount is negative."""
    b = Builder(name, group=ONE)
    x, out, amount = b.buffer(dt.int32, "x"), b.buffer(dt.int32, "out"), b.parameter(dt.int32, "amount")
    i = b.position("group_id")
    if checked:
        with b.when(amount < 0):
            b.fault(lambda details: KernelIndexError(f"bad amount {details[0]}", "user.py", 7), amount)
    out[i] = x[i] + amount
    b.kernel.aliased = True
    return b.finish()


def novel_kernel():
    """One that no cache has seen."""
    return add_kernel(f"add_{uuid.uuid4().hex}")


def endless_kernel():
    """Runs for hours."""
    b = Builder("endless", group=ONE)
    out = b.buffer(dt.int32)
    state = b.variable(b.astype(out[0], dt.uint64) + 1)
    steps = b.variable(0, dt.int32)  # a loop whose result is known may be left out
    with b.loop() as loop:
        state.set(state * 6364136223846793005 + 1442695040888963407)
        steps.set(steps + 1)
        with b.when(state == 0):
            b.leave(loop)
    out[0] = steps
    return b.finish()


def printing_kernel():
    b = Builder("speak", group=ONE)
    b.add_statement(ir.Print(("the device says ", b.buffer(dt.int32)[0].operand)))
    return b.finish()


class Rig:
    def __init__(self, engine):
        self.engine = engine
        self.kind = "cpu" if engine.device == "mock" else engine.device.name.partition(":")[0]

    @cached_property
    def plain(self):
        return self.engine.program(add_kernel())

    @cached_property
    def checked(self):
        return self.engine.program(add_kernel("checked_add", checked=True))

    def warm(self):
        """Loading a kernel can wait for an idle device, which it never is during a `held` block."""
        self.read(self.add(self.add(self.full(0), 1), 1, program=self.checked))
        return self

    def full(self, value):
        return self.engine.upload(np.full(LENGTH, value, np.int32))

    def add(self, x, amount, out=None, program=None, whole=True):
        program = program or self.plain
        out = out or self.engine.allocate(4 * LENGTH)
        overwritten = 0b10 if whole and out is not x else 0
        self.engine.launch(program, (LENGTH, 1, 1), ONE, [x, out], np.int32(amount).tobytes(), overwritten)
        return out

    def fail(self, x, amount=-1):
        return self.add(x, amount, program=self.checked)

    def read(self, memory):
        return _only_value(Download((memory, 0, 4 * LENGTH)).results()[0])

    def read_later(self, memory):
        download = Download((memory, 0, 4 * LENGTH))

        async def value():
            return _only_value(*await download.results_later())

        return value()

    def hold(self):
        """Stalls the current stream on the device, and returns the function that lets it go on."""
        action, release = _STALLS[self.kind](self.engine)
        self.engine.submit(rt.current_stream(), Label("hold", 0), action, [], [])
        once = itertools.count()

        def let_go():
            if next(once) == 0:
                timer.cancel()
                release()

        # If the runtime blocks where it should not, the test fails rather than hangs.
        timer = threading.Timer(PATIENCE, let_go)
        timer.daemon = True
        timer.start()
        return let_go

    @contextmanager
    def held(self):
        let_go = self.hold()
        try:
            yield let_go
        finally:
            let_go()


@contextmanager
def busy_block(rig, nbytes, count=1):
    """A stalled stream has yet to write a block that is back in the pool, and then to read it."""
    x, result = rig.full(1), rig.full(0)
    with rt.Stream():
        let_go = rig.hold()
        for block in [rig.engine.allocate(nbytes) for _ in range(count)]:
            rig.add(rig.add(x, 1, out=block), 1, out=result)
        del block
        stalled = rt.current_stream().record()
    try:
        yield stalled, let_go
    finally:
        let_go()
    assert rig.read(result) == 3


def _only_value(raw):
    (value,) = set(raw.view(np.int32).tolist())
    return value


def _stall_cpu(engine):
    return lambda queue: queue.hold(), rt.current_stream()._lanes[engine].queue.release


def _stall_opencl(engine):
    import pyopencl as cl

    event = cl.UserEvent(engine.backend._context)
    return lambda queue: queue.follow(None, event), lambda: event.set_status(0)


def _stall_cuda(engine):
    from cuda.bindings import driver

    from fusile._backends.cuda.driver import call

    flag = _cuda_flags(engine)[next(_flag_numbers) % 4096, :1]
    flag[0] = 0

    def wait_for_flag(queue):
        with engine.backend.context:
            call(driver.cuStreamWaitValue32, queue.stream, flag.ctypes.data, 1, 0)

    return wait_for_flag, lambda: flag.fill(1)


@cache
def _cuda_flags(engine):
    return engine.backend.pin(4096 * 64).view(np.uint32).reshape(4096, -1)


_flag_numbers = itertools.count()
_STALLS = {"cpu": _stall_cpu, "opencl": _stall_opencl, "cuda": _stall_cuda}


class MockQueue(CpuQueue):
    def __init__(self, backend):
        super().__init__(backend.limits.cores)
        self.backend = backend

    def poll(self, event, seconds):
        if self.backend.faulted:
            raise self.error("poll", 700)
        return super().poll(event, seconds)


class MockGpu(CpuBackend):
    """The CPU with the habits of a GPU's driver, and a switch that makes it fail without calling back."""

    queue_depth = 128
    host_memory = False
    loads_when_idle = True
    faulted = False

    def __init__(self):
        limits = fs.device("cpu")._engine.limits
        super().__init__(limits.cores, limits.memory_bytes, limits.vector_bytes)

    def new_queue(self):
        return MockQueue(self)


def mock_rig():
    return Rig(rt.Engine("mock", MockGpu())).warm()


@cache
def rig_for(device):
    return Rig(fs.device(device)._engine).warm()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def in_thread(function):
    """The result of calling it on a new thread."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def start_script(code, **environment):
    """A new interpreter that runs the code, with this module's names in scope."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-c", "from runtime_rig import *\n" + textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": path, **{name: str(value) for name, value in environment.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish_script(process):
    try:
        output, errors = process.communicate(timeout=3 * PATIENCE)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def run_script(code, **environment):
    """What the code printed. It must succeed."""
    result = finish_script(start_script(code, **environment))
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result.stdout.strip()
