"""Fourier transforms through cuFFT: unscaled, out of place, over the last axes of dense arrays.

Plans own no workspace, so one serves every stream of a device, which makes one call at a time.
"""

from __future__ import annotations

import math
from collections.abc import Hashable

from cuda.bindings import driver

from fusile._backends.cuda.blas import DATA_TYPES
from fusile._backends.cuda.driver import call, loading
from fusile._backends.cuda.scratch import Scratch
from fusile._dtypes import COMPLEX
from fusile._errors import DeviceError, OutOfMemoryError
from fusile._runtime.protocol import Transform

FORWARD, INVERSE = -1, 1
MOST_PLANS = 64


class Fourier:
    def __init__(self, scratch: Scratch) -> None:
        with loading("cuFFT"):
            from nvmath.bindings import cufft

            cufft.get_version()
        self._cufft = cufft
        self._scratch = scratch
        self._plans: dict[Hashable, tuple[int, int]] = {}  #: the latest used is last
        self._captured: set[int] = set()  #: plans whose tables a graph may read at any time

    def transform(self, stream: int, spec: Transform, source: int, target: int) -> None:
        cufft, direction = self._cufft, INVERSE if spec.inverse else FORWARD
        key = spec[:-1]  # one plan serves both directions
        try:
            is_new = key not in self._plans
            plan, nbytes = self._plans[key] = self._plan(spec) if is_new else self._plans.pop(key)
            if int(call(driver.cuStreamIsCapturing, stream)):
                self._captured.add(plan)
            elif is_new:
                self._evict()
            cufft.set_stream(plan, stream)
            if not nbytes:
                cufft.xt_exec(plan, source, target, direction)
                return
            with self._scratch.borrow(stream, nbytes) as workspace:
                cufft.set_work_area(plan, workspace)
                cufft.xt_exec(plan, source, target, direction)
        except cufft.cuFFTError as error:
            kind = OutOfMemoryError if "ALLOC_FAILED" in str(error) else DeviceError
            raise kind(f"fft: cuFFT failed with {error} for {spec}") from None

    def _evict(self) -> None:
        idle = [key for key, (plan, _) in self._plans.items() if plan not in self._captured]
        for key in idle[:-MOST_PLANS]:
            self._cufft.destroy(self._plans.pop(key)[0])  # freeing its tables waits for their readers

    def _plan(self, spec: Transform) -> tuple[int, int]:
        """A new plan, and the bytes of workspace that it needs."""
        cufft = self._cufft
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
