"""Barriers wherever they may stand. On the CPU these cut the loop over a group's items."""

from contextlib import nullcontext

import numpy as np
import pytest
from thinning import is_pocl

from fusile import _dtypes as dt
from fusile._compiler.builder import Builder


@pytest.mark.parametrize("group", [(32, 1, 1), None])
def test_tree_sum_in_a_while_loop(run, group):
    b = Builder("tree", group=group)
    out, x, partial = b.buffer(dt.int32), b.buffer(dt.int32), b.shared(dt.int32, 32)
    me, width = b.position("local_id"), b.variable(16, dt.int32)
    partial[me] = x[b.global_id()]
    with b.loop() as loop:
        with b.when(width == 0):
            b.leave(loop)
        b.barrier()
        with b.when(me < width):
            partial[me] = partial[me] + partial[me + width]
        width.set(width >> 1)
    with b.when(me == 0):
        out[b.position("group_id")] = partial[0]
    data = np.arange(96, dtype=np.int32).reshape(3, 32) ** 2
    found, _ = run(b.finish(), [np.zeros(3, np.int32), data], grid=(3, 1, 1), group=(32, 1, 1))
    np.testing.assert_array_equal(found, data.sum(1))


def test_values_and_local_arrays_outlive_barriers_in_nested_loops_and_branches(run):
    def reference(x):
        history, is_odd = [], x % 2 == 1
        for i in range(3):
            history.append(x)
            for j in range(i, 4):
                if j == 2:
                    continue
                x = (x.T if j % 2 else x[::-1]) + j
        return np.where(is_odd, x, -x) + history[1]

    b = Builder("nested", group=(4, 2, 2))
    data, tile, history = b.buffer(dt.int32), b.shared(dt.int32, 16), b.local(dt.int32, 3)
    row, column = b.position("local_id", 2) * 2 + b.position("local_id", 1), b.position("local_id")
    x = b.variable(data[row * 4 + column])
    is_odd = x % 2 == 1
    with b.range(0, 3) as i:
        history[i] = x
        with b.range(i, b.parameter(dt.int32)) as j, b.block() as iteration:
            b.barrier()
            with b.when(j == 2):
                b.leave(iteration)
            tile[row * 4 + column] = x
            with b.when(j % 2 == 1) as branch:
                b.barrier()
                x.set(tile[column * 4 + row] + j)
            with b.otherwise(branch):
                b.barrier()
                x.set(tile[(3 - row) * 4 + column] + j)
    data[row * 4 + column] = b.select(is_odd, x, -x) + history[1]
    start = np.arange(16, dtype=np.int32).reshape(4, 4) * 3
    np.testing.assert_array_equal(run(b.finish(), [start], [4])[0], reference(start))


def test_items_may_part_ways_after_the_last_barrier(run):
    b = Builder("part", group=(8, 1, 1))
    data, me = b.buffer(dt.int32), b.position("local_id")
    with b.block() as function:
        data[me + 8] = me * me
        b.barrier()
        with b.when(me % 3 == 1):
            b.leave(function)
        data[me] = data[15 - me]
    (found,) = run(b.finish(), [np.full(16, -1, np.int32)])
    assert found[:8].tolist() == [49, -1, 25, 16, -1, 4, 1, -1]


def test_a_counter_may_differ_between_items_whose_trip_counts_agree(run):
    b = Builder("strided", group=(8, 1, 1))
    data, tile, me = b.buffer(dt.int32), b.shared(dt.int32, 8), b.position("local_id")
    with b.range(0, 24, 8) as base, b.range(me, 8, 8) as i:
        tile[me] = data[base + i]
        b.barrier()
        data[base + i] = tile[7 - me]
        b.barrier()
    start = np.arange(24, dtype=np.int32).reshape(3, 8)
    np.testing.assert_array_equal(run(b.finish(), [start])[0], start[:, ::-1])


def test_large_local_arrays_outlive_a_barrier(run):
    b = Builder("large", group=(64, 1, 1))
    data, mine, me = b.buffer(dt.int32), b.local(dt.int32, 1024), b.position("local_id")
    with b.range(0, 1024) as i:
        mine[i] = i * me
    b.barrier()
    data[me] = mine[data[me]]
    start = np.arange(64, dtype=np.int32) * 16
    np.testing.assert_array_equal(run(b.finish(), [start])[0], start * np.arange(64))


ITEMS, VARIABLES = 12, 3


def random_program(rng, depth, uniform=True, scopes=0):
    """Nested (kind, numbers, body, otherwise). Barriers and leaves stand only where all items agree."""
    kinds = ["mix", "mix"] + ["if some", "for"] * (depth > 0)
    if uniform:
        kinds += ["rotate"] * 2 + ["if all", "block", "for"] * (depth > 0) + ["leave"] * (scopes > 0)
    program = []
    for kind in rng.choice(kinds, rng.integers(2, 5)):
        inner = (depth - 1, uniform and kind != "if some", scopes + (kind in ("for", "block")))
        count = {"if some": 2, "if all": 2, "for": 1, "block": 1}.get(kind, 0)
        bodies = [random_program(rng, *inner) for _ in range(count)]
        program.append((kind, *rng.integers(VARIABLES, size=2).tolist(), *bodies))
    return program


def interpret(program, values, active, turn, scopes=0):
    """Runs all items in lockstep. Gives the number of scopes that are still to be left."""
    for kind, i, j, *bodies in program:
        leaving = 0
        if kind == "mix":
            values[i] = np.where(active, values[i] * 3 + values[j] + turn, values[i])
        elif kind == "rotate":
            values[i] = np.roll(values[j], -1)
        elif kind == "leave":
            leaving = (i % scopes + 1) * (turn % 3 == j)
        elif kind == "if some":
            chosen = values[i] & 2 == 0
            interpret(bodies[0], values, active & chosen, turn)
            interpret(bodies[1], values, active & ~chosen, turn)
        elif kind == "if all":
            leaving = interpret(bodies[(turn + i) % 2], values, active, turn, scopes)
        else:
            for step in range(i + 1) if kind == "for" else [0]:
                if leaving := interpret(bodies[0], values, active, turn + step, scopes + 1):
                    leaving -= 1
                    break
        if leaving:
            return leaving
    return 0


def emit(b, program, values, tile, turn, scopes=()):
    for kind, i, j, *bodies in program:
        if kind == "mix":
            values[i].set(values[i] * 3 + values[j] + turn)
        elif kind == "rotate":
            tile[b.position("local_id")] = values[j]
            b.barrier()
            values[i].set(tile[(b.position("local_id") + 1) % ITEMS])
            b.barrier()
        elif kind == "leave":
            with b.when(turn % 3 == j):
                b.leave(scopes[-1 - i % len(scopes)])
        elif kind.startswith("if"):
            with b.when(values[i] & 2 == 0 if kind == "if some" else (turn + i) % 2 == 0) as branch:
                emit(b, bodies[0], values, tile, turn, scopes)
            with b.otherwise(branch):
                emit(b, bodies[1], values, tile, turn, scopes)
        else:
            with b.block() as scope, b.range(0, i + 1) if kind == "for" else nullcontext(0) as step:
                emit(b, bodies[0], values, tile, turn + step, (*scopes, scope))


@pytest.mark.parametrize("seed", range(8))
def test_random_control_flow(run, device, seed):
    if is_pocl(device):
        pytest.skip("PoCL stalls on barriers in such tangles")
    program = random_program(np.random.default_rng(seed), depth=3)
    b = Builder("tangle", group=(ITEMS, 1, 1))
    data, me = b.buffer(dt.int32), b.position("local_id")
    values = [b.variable(data[i * ITEMS + me]) for i in range(VARIABLES)]
    emit(b, program, values, b.shared(dt.int32, ITEMS), b.parameter(dt.int32))
    for i, value in enumerate(values):
        data[i * ITEMS + me] = value
    expected = np.arange(VARIABLES * ITEMS, dtype=np.int32).reshape(VARIABLES, ITEMS)
    (found,) = run(b.finish(), [expected], [seed])
    interpret(program, expected, np.ones(ITEMS, bool), seed)
    np.testing.assert_array_equal(found, expected)
