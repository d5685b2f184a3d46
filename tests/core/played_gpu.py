"""A device with the limits of an NVIDIA GPU, which notes its launches and runs none."""

import pkgutil
from contextlib import contextmanager
from importlib import import_module
from inspect import isfunction
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import fusile as fs
from fusile import _algorithms
from fusile._algorithms import groups
from fusile._backends.cpu.backend import CpuBackend, CpuQueue
from fusile._fusion import plan
from fusile._runtime import Engine, Gemm, Limits
from fusile._runtime.programs import compilers
from fusile._runtime.protocol import Routine

#: By compute capability: the multiprocessors of a T4, an A100, an RTX 4090, an H100, a B200 and an RTX 5090.
CORES = {75: 40, 80: 108, 89: 128, 90: 132, 100: 148, 120: 170}


def limits_of(architecture):
    return Limits(
        simt=True,
        gpu=True,
        cores=CORES[architecture],
        warp=32,
        group_size=1024,
        shared_bytes=48 << 10,
        argument_bytes=32_764,
        allocation_bytes=16 << 30,
        memory_bytes=16 << 30,
        float64=True,
        cluster=8 if architecture >= 90 else 1,
        half_row_multiple=8,
        tensor_cores=architecture >= 80,
        square_products=architecture == 90,
        early_starts=architecture >= 90,
    )


class PlayedBackend(CpuBackend):
    host_memory = calls_later = False

    def __init__(self, architecture):
        self.limits = limits_of(architecture)

    def new_queue(self):
        return CpuQueue(1)

    def allocate(self, nbytes, queue=None):
        memory = np.zeros(nbytes, np.uint8)
        return memory, memory.ctypes.data

    def routine(self, spec):
        """It has cuBLAS, and no other library."""
        return Routine("gemm", lambda *_: None) if isinstance(spec, Gemm) and spec.dtype.kind != "i" else None


class Launch(NamedTuple):
    builder: str
    kernel: object
    grid: tuple
    argument_bytes: int


class PlayedEngine(Engine):
    def __init__(self, device, backend):
        super().__init__(device, backend)
        self.launches, self.builders = [], {}

    def program(self, *kernel_and_keeper):
        """It is never loaded, so each of its launches takes the slow path."""
        with patch.object(compilers, "submit"):
            return super().program(*kernel_and_keeper)

    def launch_slowly(self, program, grid, group, memories, scalars, overwritten):
        argument_bytes = 8 * len(memories) + len(scalars)
        self.launches.append(Launch(self.builders[program], program.kernel, grid, argument_bytes))


def name_of(builder):
    return f"{builder.__module__.removeprefix('fusile._algorithms.')}.{builder.__name__}"


def algorithms():
    """The builders of kernels in `_algorithms`. They are looked up, so that no new one is overlooked."""
    modules = pkgutil.walk_packages(_algorithms.__path__, f"{_algorithms.__name__}.")
    return {
        name_of(value)
        for module in modules
        for value in vars(import_module(module.name)).values()
        if isfunction(value)
        and value.__module__ == module.name
        and value.__annotations__.get("return") in ("ir.Kernel", "Kernel", "Template")
    }


@contextmanager
def playing(architecture):
    """Makes it the default device, and gives the list of its launches."""
    device = fs.Device(fs.device("cpu").name, 0)
    engine = device._engine = PlayedEngine(device, PlayedBackend(architecture))
    program_of, step_of = groups._program, plan._kernel_step

    def noting_algorithm(engine, build, variant):
        program, pack = program_of(engine, build, variant)
        engine.builders[program] = name_of(build)
        return program, pack

    def noting_step(engine, launch, *rest):
        step = step_of(engine, launch, *rest)
        engine.builders[step.code] = name_of(launch.build)
        return step

    with (
        fs.default_device(device),
        patch.object(groups, "_program", noting_algorithm),
        patch.object(plan, "_kernel_step", noting_step),
    ):
        yield engine.launches
    engine.drain()
    engine.allocator.release(0)  # the caches of kernels keep the engine
