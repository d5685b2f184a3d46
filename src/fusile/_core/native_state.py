"""All that the C extension knows of Python's side, handed over once. It imports nothing itself."""

from __future__ import annotations

from fusile import _dtypes as dt
from fusile import _native, tree
from fusile._core import filling, slopes, taping, views
from fusile._core.array import Array, Mode
from fusile._fusion import boundary, evaluation, graph, operations, plan
from fusile._fusion.operations import Special
from fusile._runtime import streams


class NativeState:
    """`_native/common.h` lists the same names."""

    # Streams
    thread_streams, task_streams = streams.thread_streams, streams.task_streams
    new_task_stack = streams.new_task_stack

    # The graph
    STORED, CONSTANT, VIEW, TABLE = Special.STORED, Special.CONSTANT, Special.VIEW, Special.TABLE
    Cast, Reduction = operations.Cast, operations.Reduction
    Procedure, Sibling = operations.Procedure, operations.Sibling
    float32, float64, complex128 = dt.float32, dt.float64, dt.complex128
    cast, convert, constant = operations.cast, dt.convert, filling.constant

    # Evaluating it
    lock, plans, run, most_roots = graph.lock, plan.plans, plan.run, evaluation.MOST_ROOTS
    check_dtype, cut, run_early = evaluation.check_dtype, evaluation.cut, evaluation.run_early
    boundaries, note_birth, touch = boundary.active, boundary.note_birth, boundary.touch

    # Arrays
    Array, WRITABLE, SCALAR, WEAK = Array, Mode.WRITABLE, Mode.SCALAR, Mode.WEAK
    leaves, position = tree.leaves, views.checked_position

    # Gradients
    tapes, differentiable, pass_through = taping.tapes, taping.DIFFERENTIABLE, taping.pass_through
    pulls_of, pull_with_arrays = slopes.pulls_of, slopes.pull_with_arrays


_native.connect(NativeState)
