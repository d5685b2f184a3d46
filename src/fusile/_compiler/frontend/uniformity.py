"""Finds what may differ between the work-items of a group, to show that all of them meet each barrier."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fusile._compiler.typed_function import Branch, Effect, Exit, Instruction, Scope, Storage, Term

#: The effects that count as barriers, since some devices need one for them.
MEETINGS = frozenset({"barrier", "subgroup", "group"})


class Uniformity:
    """`varying` cells may hold different values, and `divergent` steps may be run by only some items.

    Each of those steps maps to the branch or the loop that is to blame.
    """

    def __init__(
        self, steps: Sequence[Instruction], varying: Iterable[Term], left_early: Iterable[Scope] = ()
    ) -> None:
        self.varying = set(varying)
        self.divergent: dict[Instruction, Instruction] = {}
        #: The loops that items leave at different times.
        self._uneven: dict[Scope, Instruction] = {loop: loop for loop in left_early}
        size = -1
        while size != (size := len(self.varying) + len(self._uneven)):
            self._visit(steps, None)

    def stray_barrier(self) -> Effect | None:
        return next((s for s in self.divergent if isinstance(s, Effect) and s.kind in MEETINGS), None)

    def is_uneven(self, loop: Scope) -> bool:
        return loop in self.divergent or loop in self._uneven

    def _visit(self, steps: Sequence[Instruction], outer: Instruction | None) -> dict[object, Instruction]:
        """Gives the labels of the scopes that only some items have left."""
        left: dict[object, Instruction] = {}
        for step in steps:
            blame = outer or next(iter(left.values()), None)
            if blame:
                self.divergent[step] = blame
            differs = not self.varying.isdisjoint(step.operands)
            if isinstance(step, Exit):
                if blame:
                    left[step.label] = blame
            elif isinstance(step, Branch):
                blame = blame or (step if differs else None)
                left |= self._visit(step.body, blame) | self._visit(step.otherwise, blame)
            elif isinstance(step, Scope):
                if differs:
                    self._uneven.setdefault(step, step)
                blame = blame or self._uneven.get(step)
                if blame and step.target:
                    self.varying.add(step.target)
                inner = self._visit(step.body, blame)
                if inner and step.repeats:
                    self._uneven.setdefault(step, next(iter(inner.values())))
                left |= {label: cause for label, cause in inner.items() if label is not step.label}
            elif step.target and (blame or _varies(step, differs)):
                self.varying.add(step.target)
        return left


def _varies(step: Instruction, operands_vary: bool) -> bool:
    if not isinstance(step, Effect):
        return operands_vary
    is_local = isinstance(storage := step.operands[0], Storage) and storage.space == "local"
    return step.kind != "group" and (operands_vary or is_local or step.kind in ("atomic", "subgroup"))
