"""Makes a work-item that has faulted harmless: it ends soon, meets its barriers, and touches no wrong memory.

It goes on after a bad index, up to its next loop iteration. There, and after `raise` or `assert`, it stops.
Stopping is a jump to the end, unless other items may be waiting at a barrier. Then the item only leaves its
loops and goes on with no access to memory, since its variables no longer hold what the front end worked out.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from fusile import _dtypes as dt
from fusile._compiler.frontend.uniformity import MEETINGS, Uniformity
from fusile._compiler.typed_function import Assign, Branch, Cell, Effect, Exit, Instruction, Scope, Term, walk
from fusile._errors import CompileError

#: A loop with constant bounds and no more iterations than this just runs to its end.
SHORT_LOOP = 1024


def contain(steps: list[Instruction], varying: Collection[Term]) -> list[Instruction]:
    """`varying` are the inputs that differ within a group. A barrier that depends on them is an error."""
    kinds = {step.kind for step in walk(steps) if isinstance(step, Effect)}
    if not kinds & MEETINGS:
        return _Containment(None).rewritten(steps) if kinds & {"fault", "stop"} else steps
    uniformity = Uniformity(steps, varying)
    if barrier := uniformity.stray_barrier():
        cause = getattr(uniformity.divergent[barrier], "origin")  # noqa: B009
        what = "barrier" if barrier.kind == "barrier" else "subgroup call"
        raise barrier.origin.mark(
            CompileError(
                f"this {what} may be reached by only some work-items of a group: line {cause.lineno} "
                f"(`{cause.text}`) can go differently for each. Move the {what} out, or use a condition "
                "that is the same for the whole group."
            )
        )
    if not kinds & {"fault", "stop"}:
        return steps
    # One item may leave a loop early, unless a later barrier depends on what the loop computes.
    left_early: list[Scope] = []
    for loop in filter(_may_run_long, walk(steps)):
        assert isinstance(loop, Scope)
        if not (attempt := Uniformity(steps, varying, [*left_early, loop])).stray_barrier():
            uniformity = attempt
            left_early.append(loop)
    return _Containment(uniformity).rewritten(steps)


def _may_run_long(step: Instruction) -> bool:
    if not (isinstance(step, Scope) and step.repeats):
        return False
    bounds = [bound for bound in step.operands if isinstance(bound, int)]
    return len(bounds) < 3 or (bounds[1] - bounds[0]) // bounds[2] > SHORT_LOOP


class _Containment:
    def __init__(self, uniformity: Uniformity | None) -> None:
        self.uniformity = uniformity
        self.whole = Scope()
        self.faulted = Cell(dt.bool_, "faulted")
        self.may_end = Cell(dt.bool_, "may_end")  # it has faulted, and nobody would wait for it
        self.stopped = Cell(dt.bool_, "stopped")
        self.can_be_stopped = False

    def rewritten(self, steps: list[Instruction]) -> list[Instruction]:
        self.can_be_stopped = any(
            self._is_alone(step)
            and (_may_run_long(step) or (isinstance(step, Effect) and step.kind == "stop"))
            for step in walk(steps)
        )
        self.whole.body = self._steps(steps)
        return [*[Assign(flag, (False,)) for flag in (self.faulted, self.may_end, self.stopped)], self.whole]

    def _is_alone(self, step: Instruction) -> bool:
        """Whether an item may be here without the rest of a group that has barriers."""
        if self.uniformity is None:
            return False
        return (
            self.uniformity.is_uneven(step) if isinstance(step, Scope) else step in self.uniformity.divergent
        )

    def _steps(self, steps: Sequence[Instruction]) -> list[Instruction]:
        return [new for step in steps for new in self._step(step)]

    def _step(self, step: Instruction) -> list[Instruction]:
        alone = self._is_alone(step)
        if isinstance(step, Branch):
            return [replace(step, body=self._steps(step.body), otherwise=self._steps(step.otherwise))]
        if isinstance(step, Scope):
            body = self._steps(step.body)
            if _may_run_long(step) and alone:
                body.insert(0, Branch((self.faulted,), [Assign(self.stopped, (True,)), Exit(step.label)]))
            elif _may_run_long(step):
                body.insert(0, Branch((self.may_end,), [Exit(self.whole.label)]))
            return [replace(step, body=body)]
        if not isinstance(step, Effect):
            return [step]
        if step.kind == "stop" and not alone:
            return [step, Exit(self.whole.label)]
        if step.kind in ("stop", "fault"):
            flags = [self.stopped] if step.kind == "stop" else [] if alone else [self.may_end]
            return [step, *[Assign(flag, (True,)) for flag in (self.faulted, *flags)]]
        if self.uniformity and self.can_be_stopped and step.kind in ("load", "store", "atomic", "print"):
            if step.target is None:
                return [Branch((self.stopped,), [], [step])]
            if step.target in self.uniformity.varying:  # a load that all share may decide on a barrier
                found = Cell(step.target.dtype)
                access: list[Instruction] = [replace(step, target=found), Assign(step.target, (found,))]
                return [Branch((self.stopped,), [Assign(step.target, (0,))], access)]
        return [step]
