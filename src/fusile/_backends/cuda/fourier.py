"""Fourier transforms through cuFFT: unscaled, out of place, over the last axes of dense arrays.

Plans own no workspace, so one serves every stream of a device, which makes one call at a time.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet, WeakValueDictionary

from cuda.bindings import driver

from fusile._backends.cuda.blas import DATA_TYPES
from fusile._backends.cuda.driver import call, loading
from fusile._dtypes import COMPLEX
from fusile._errors import DeviceError, OutOfMemoryError
from fusile._native import CufftPlan
from fusile._runtime.protocol import NativeCall, Routine, Transform

if TYPE_CHECKING:
    from fusile._backends.cuda.backend import CudaQueue

FORWARD, INVERSE = -1, 1
MOST_PLANS = 64


class _Plan(CufftPlan):
    """It outlasts its handle while the warm path holds it, and may be given another."""


@dataclass(eq=False)
class _Use:
    """It lives as long as one routine, and so as long as any graph that has captured that."""

    plan: _Plan


class Fourier:
    def __init__(self) -> None:
        self._plans: WeakValueDictionary[Hashable, _Plan] = WeakValueDictionary()
        self._made: dict[_Plan, None] = {}  #: those with a handle, of which the latest used here is last
        self._captured: WeakSet[_Use] = WeakSet()  #: a graph may read their plans' tables at any time

    def routine(self, spec: Transform) -> Routine:
        plan = self._plan_for(spec)
        native = NativeCall(plan, (1, 1, 1), (INVERSE if spec.inverse else FORWARD,))
        return Routine("fft", partial(self._transform, spec, _Use(plan)), spec, native=native)

    def _transform(self, spec: Transform, use: _Use, queue: CudaQueue, source: int, target: int) -> None:
        (cufft, path), plan, stream = self._library, use.plan, queue.stream
        plan.is_free = False
        try:
            if is_new := plan not in self._made:
                plan.hold(path, *self._new_handle(spec))
            self._made[plan] = self._made.pop(plan, None)
            if int(call(driver.cuStreamIsCapturing, stream)):
                self._captured.add(use)
            elif is_new:
                self._evict()
            cufft.set_stream(plan.handle, stream)
            with queue.borrow(plan.workspace_bytes) if plan.workspace_bytes else nullcontext(0) as workspace:
                if workspace:
                    cufft.set_work_area(plan.handle, workspace)
                cufft.xt_exec(plan.handle, source, target, INVERSE if spec.inverse else FORWARD)
        except cufft.cuFFTError as error:
            kind = OutOfMemoryError if "ALLOC_FAILED" in str(error) else DeviceError
            raise kind(f"fft: cuFFT failed with {error} for {spec}") from None
        plan.is_free = True

    @cached_property
    def _library(self) -> tuple[Any, str]:
        """Its bindings and its path."""
        with loading("cuFFT") as path:
            from nvmath.bindings import cufft

            cufft.get_version()
        return cufft, path

    def _plan_for(self, spec: Transform) -> _Plan:
        return self._plans.setdefault(spec[:-1], _Plan())  # one serves both directions

    def _evict(self) -> None:
        captured = {use.plan for use in self._captured}
        for plan in [plan for plan in self._made if plan not in captured][:-MOST_PLANS]:
            plan.is_free = False
            del self._made[plan]
            self._library[0].destroy(plan.handle)  # freeing its tables waits for their readers

    def _new_handle(self, spec: Transform) -> tuple[int, int]:
        """With the bytes of workspace that it needs."""
        cufft = self._library[0]
        whole = list(spec.lengths)
        half = [*whole[:-1], whole[-1] // 2 + 1]
        source = whole if spec.target in COMPLEX else half
        target = whole if spec.source in COMPLEX else half
        working = spec.source if spec.source in COMPLEX else spec.target
        plan = cufft.create()
        try:
            cufft.set_auto_allocation(plan, 0)
            nbytes = cufft.xt_make_plan_many(
                plan,
                len(whole),
                whole,
                *(source, 1, math.prod(source), DATA_TYPES[spec.source]),
                *(target, 1, math.prod(target), DATA_TYPES[spec.target]),
                spec.batch,
                DATA_TYPES[working],
            )
        except BaseException:
            cufft.destroy(plan)
            raise
        # Planning fills its tables on the default stream, which ours do not wait for.
        call(driver.cuStreamSynchronize, 0)
        return plan, nbytes
