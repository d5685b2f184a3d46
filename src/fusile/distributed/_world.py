"""The ranks of a job, as one of them sees it."""

from __future__ import annotations

import numbers
import operator
import os
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import fusile as fs
from fusile import _dtypes as dt
from fusile._backends.device_table import Device
from fusile._core.array import Array
from fusile._core.elementwise import as_dtype
from fusile._primitives.collectives.agreement import Call
from fusile._primitives.collectives.channel import Channel
from fusile._primitives.collectives.collective import Request, communicate
from fusile._runtime import recorder
from fusile._runtime.protocol import Collective
from fusile.distributed import _checkpoints, _overlap
from fusile.distributed._leaves import Leaves, described

_Function = TypeVar("_Function", bound=Callable[..., Any])

OPS = ("sum", "mean", "min", "max")


class World:
    """All the ranks of a job. Get it from `fs.distributed.init`.

    Every rank must call the same collectives in the same order, with trees of the same names, shapes and
    dtypes. They give new arrays, and like all other work they return before it has run.
    """

    def __init__(self, device: Device, channel: Channel | None, timeout: float) -> None:
        self._device, self._channel, self._timeout = device, channel, timeout
        self._turn = channel and channel.turn  # where `fs.jit` finds it

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._channel.rank if self._channel else 0

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._channel.size if self._channel else 1

    @property
    def device(self) -> Device:
        """This rank's device, on which the arrays of its collectives must be."""
        return self._device

    @property
    def timeout(self) -> float:
        """The seconds that a collective waits for the other ranks. It can be set."""
        return self._channel.timeout if self._channel else self._timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        if self._channel:
            self._channel.timeout = checked_timeout(seconds)
        else:
            self._timeout = checked_timeout(seconds)

    def __repr__(self) -> str:
        return f"<World: rank {self.rank} of {self.size}, on {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a World belongs to its process, and cannot be copied. Call fs.distributed.init().")

    # Collectives

    def broadcast(self, tree: Any, root: int = 0) -> Any:
        """The tree of rank `root`. The others give one like it, whose values do not matter."""
        root = self._checked_rank("broadcast", "root", root)
        return self._move(f"broadcast from rank {root}", tree, Collective("broadcast", source=root))

    def all_reduce(self, tree: Any, op: str = "sum") -> Any:
        """The "sum", "mean", "min" or "max" over the ranks, element by element.

        Dtypes stay, except that a sum of booleans is int64, and a mean of integers or booleans is floating.
        """
        return self._reduce("all_reduce", tree, op)

    def all_gather(self, tree: Any) -> Any:
        """The arrays of all ranks, stacked along a new first axis."""
        return self._move("all_gather", tree, Collective("all_gather"))

    def reduce_scatter(self, tree: Any, op: str = "sum") -> Any:
        """`all_reduce(x, op)[rank]`, for arrays whose first axis has an entry for each rank."""
        return self._reduce("reduce_scatter", tree, op)

    def exchange(self, tree: Any, *, to: int | None, source: int | None) -> Any:
        """Sends the tree to one rank, and gives what another has sent. All ranks call it.

        With `to=None` this rank sends nothing, and with `source=None` it gets zeros.
        """
        to = None if to is None else self._checked_rank("exchange", "to", to)
        source = None if source is None else self._checked_rank("exchange", "source", source)
        if self.size == 1 and to != source:
            raise ValueError(f"exchange: the only rank has to={to}, but source={source}")
        return self._move("exchange", tree, Collective("exchange", to=to, source=source))

    def barrier(self, *, wait: bool = True) -> None:
        """Waits until every rank has come here, and has finished the work on its current stream.

        With `wait=False` only the stream waits, and `await fs.aio.synchronize()` can follow.
        """
        communicate(self._request(Collective("all_reduce", op="sum"), Call("barrier")), [])
        if wait and (notes := recorder.local.recorder):
            notes.assumes_success = True  # each replay then ends with a wait
        elif wait:
            fs.synchronize()

    # Training

    def data_parallel(self, loss: _Function, *, bucket_bytes: int = 16 << 20) -> _Function:
        """`loss`, but its gradient in its first argument is the mean of all ranks' gradients.

        They travel in buckets of about `bucket_bytes`, each as soon as the backward pass has made it.
        The value remains this rank's own.
        """
        if not callable(loss):
            raise TypeError(f"data_parallel: expected a function of a model, got {loss!r:.60}")
        return loss if self._channel is None else _overlap.data_parallel(self, loss, bucket_bytes)

    def save(self, path: str | os.PathLike[str], tree: Any) -> None:
        """`fs.nn.save` of rank 0's tree, with each `SplitState` made whole. All ranks call it, and wait.

        Whatever happens to any rank, `path` holds either its old contents or all of the new ones.
        """
        _checkpoints.save(self, path, tree)

    def load(self, path: str | os.PathLike[str], like: Any) -> Any:
        """`fs.nn.load` on every rank, which keeps its own part of each `SplitState` in `like`."""
        return _checkpoints.load(self, path, like)

    def _request(self, spec: Collective, call: Call, aside: bool = False) -> Request:
        return Request(self._channel, self._device._engine, spec, call, aside)

    def _move(self, title: str, tree: Any, spec: Collective) -> Any:
        leaves = Leaves(title, tree, self._device._engine)
        return leaves.rebuilt(communicate(self._request(spec, leaves.call), leaves.arrays))

    def _reduce(self, kind: str, tree: Any, op: str) -> Any:
        if op not in OPS:
            raise ValueError(f"{kind}: op is one of {', '.join(map(repr, OPS))}, not {op!r}")
        leaves, size = Leaves(f"{kind} with op={op!r}", tree, self._device._engine), self.size
        arrays = leaves.arrays
        if kind == "reduce_scatter" or op in ("min", "max"):
            for name, x in zip(leaves.names, arrays, strict=True):
                if kind == "reduce_scatter" and x.shape[:1] != (size,):
                    raise ValueError(
                        f"{kind}: {described(name)} has shape {x.shape}, but needs a first axis of {size}, "
                        "with an entry for each rank"
                    )
                if op in ("min", "max") and x.dtype.kind == "c":
                    raise TypeError(f"{kind}: {described(name)} is complex, and so has no {op}")
        request = self._request(Collective(kind, op="sum" if op == "mean" else op), leaves.call)
        if op == "mean":
            totals = communicate(request, list(map(_summand, arrays)))
            return leaves.rebuilt(
                [_overlap.mean(total, size, x.dtype) for total, x in zip(totals, arrays, strict=True)]
            )
        if op == "sum" and dt.bool_ in {x.dtype for x in arrays}:
            arrays = [x.astype(dt.int64) if x.dtype is dt.bool_ else x for x in arrays]
        return leaves.rebuilt(communicate(request, arrays))

    def _checked_rank(self, method: str, name: str, given: int) -> int:
        if not 0 <= (rank := operator.index(given)) < self.size:
            raise ValueError(f"{method}: {name}={rank} is no rank of a world of {self.size}")
        return rank


def _summand(x: Array) -> Array:
    """What a mean adds up."""
    if dt.kind(x.dtype) in "fc":
        return as_dtype(x, dt.widened(x.dtype))
    return x.astype(dt.float64 if x._value.engine.limits.float64 else dt.float32)


def checked_timeout(seconds: float) -> float:
    if not (isinstance(seconds, numbers.Real) and float(seconds) > 0):
        raise ValueError(f"fs.distributed: timeout is a positive number of seconds, not {seconds!r}")
    return float(seconds)
