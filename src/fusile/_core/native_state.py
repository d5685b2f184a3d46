"""All that the C extension knows of Python's side, handed over once. It imports nothing itself."""

from __future__ import annotations

import numpy as np

from fusile import _dtypes as dt
from fusile import _native, _sizes, tree
from fusile._core import arguments, elementwise, filling, mirrors, recipes, scalars, slopes, taping, views
from fusile._core.array import Array, Mode
from fusile._fusion import boundary, evaluation, graph, layout, members, operations, plan, twins, writes
from fusile._fusion.operations import Special
from fusile._runtime import engine, faults, recorder, streams, transfers


class NativeState:
    """`_native/common.h` lists the same names."""

    # Streams
    thread_streams, task_streams = streams.thread_streams, streams.task_streams
    new_task_stack, task_number = streams.new_task_stack, streams.task_number
    GraphFaults = faults.GraphFaults

    # What the caller has switched on
    jit_state, forbidden, tf32 = recorder.local, transfers.forbidden, engine.tf32_is_allowed

    # The graph
    STORED, CONSTANT, VIEW, TABLE = Special.STORED, Special.CONSTANT, Special.VIEW, Special.TABLE
    WRITE, Cast, Reduction = Special.WRITE, operations.Cast, operations.Reduction
    Procedure, Sibling, Merged = operations.Procedure, operations.Sibling, operations.Merged
    float32, float64 = dt.float32, dt.float64
    complex64, complex128 = dt.complex64, dt.complex128
    cast, convert, constant = operations.cast, dt.convert, filling.constant

    # Evaluating it
    lock, plans, make_plan, most_roots = graph.lock, plan.plans, plan.make_plan, evaluation.MOST_ROOTS
    check_dtype, cut, run_early = evaluation.check_dtype, evaluation.cut, evaluation.run_early
    run_oldest = evaluation.run_oldest
    composed = layout.composed
    prepare_write, prepare_effect = writes.prepare_write, writes.prepare_effect
    save_carefully = writes.save_carefully
    boundaries, note_birth, touch = boundary.active, boundary.note_birth, boundary.touch
    MEMBER, make_member, write_members = Special.MEMBER, members.make_member, writes.write_members
    after_axes = members.after_axes
    twins, make_twin, note_reordered = twins.active, twins.make_twin, twins.note_reordered

    # Arrays
    Array, WRITABLE, SCALAR, WEAK = Array, Mode.WRITABLE, Mode.SCALAR, Mode.WEAK
    leaves, position, prepare_shape = tree.leaves, views.checked_position, views.prepare_shape
    mirrors, typed_for = mirrors.live, elementwise.typed_for
    dtypes = {dtype: dtype for dtype in dt.ALL}  # noqa: RUF012

    # Single elements
    element_dtypes, element_types, scalar_entry = scalars.DTYPES, scalars.TYPES, scalars.entry
    default_engine, catch_up = arguments.engine_of, scalars.catch_up
    ndarray, bool_, int32, int64 = np.ndarray, dt.bool_, dt.int32, dt.int64

    # Classes of sizes
    Key, Register, Size = _sizes.Key, _sizes.Register, _sizes.Size
    learn, constant_types = recipes.learn, recipes.constant_types

    # Gradients
    tapes, differentiable, pass_through = taping.tapes, taping.DIFFERENTIABLE, taping.pass_through
    pulls_of, pull_with_arrays = slopes.pulls_of, slopes.pull_with_arrays


_native.connect(NativeState)
