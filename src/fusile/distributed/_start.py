"""Joining the job, choosing this rank's device, and leaving in a way that strands no other rank."""

from __future__ import annotations

import atexit
import os
import sys
from functools import partial
from typing import Any

from fusile._backends import device_table, discovery, mpi
from fusile._backends.device_table import Device
from fusile._primitives.collectives.channel import Channel
from fusile.distributed._world import World, checked_timeout

DEFAULT_TIMEOUT = 600.0

_world: World | None = None


def init(device: str | Device | None = None, *, timeout: float | None = None) -> World:
    """Joins the processes that `mpiexec` or `srun` has started. With no launcher it gives a world of one.

    The ranks of a machine take its GPUs in turn, unless `device` or FUSILE_DEVICE has a number, as "cuda:1"
    does. That device becomes the default. A rank waits `timeout` seconds for the others, by default 600.
    From here on, an exception that nothing catches ends all ranks. A second call gives the same world.
    """
    global _world
    seconds = DEFAULT_TIMEOUT if timeout is None else checked_timeout(timeout)
    if _world is None:
        _world = _joined(device, seconds)
        device_table.prefer(_world.device)
    elif device is not None and _own_device(device, _world.device._index) is not _world.device:
        raise ValueError(
            f"fs.distributed.init: this rank has {_world.device} already, and cannot take {device}"
        )
    elif timeout is not None:
        _world.timeout = seconds
    return _world


def _joined(device: str | Device | None, timeout: float) -> World:
    if mpi.is_launched():
        with mpi.deadline(timeout):
            ranks = mpi.Ranks()
            if ranks.size > 1:
                sys.excepthook = partial(_end_the_job, ranks, sys.excepthook, os.getpid())
                chosen = _own_device(device, ranks.local_rank)
                channel = Channel(ranks, chosen._engine, timeout)
                atexit.register(_leave, channel, os.getpid())
                return World(chosen, channel, timeout)
    return World(_own_device(device, 0), None, timeout)


def _own_device(given: str | Device | None, local_rank: int) -> Device:
    """A launcher may show each rank only its own GPU. NCCL itself refuses ranks that share one."""
    named = device_table.device(given)
    if isinstance(given, Device) or ":" in (given or os.environ.get("FUSILE_DEVICE", "")):
        return named
    found = discovery.find(named._kind)
    alike = [index for index in found.usable() if found.descriptions[index].gpu == named._description.gpu]
    return device_table.device(f"{named._kind}:{alike[local_rank % len(alike)]}")


def _end_the_job(ranks: mpi.Ranks, report: Any, process: int, *exception: Any) -> None:
    if os.getpid() != process:  # a forked child is no rank
        return report(*exception)
    try:
        exception[1].add_note(f"This ends the job, from rank {ranks.rank} of {ranks.size}.")
        report(*exception)
    finally:
        ranks.abort()


def _leave(channel: Channel, process: int) -> None:
    if os.getpid() == process and not channel.ranks.is_finalized():
        channel.close()
