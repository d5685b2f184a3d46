"""Seeded random programs that are large enough to reach every schedule, with NumPy as the reference.

A program is run once with `xp = numpy` and once with `xp = fusile`, and makes the same choices both times.
Results must be equal, apart from sums of floats, which carry the error that reordering them explains.
"""

import math
import random
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

import fusile as fs

INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [np.dtype(each) for each in ("float16", ml_dtypes.bfloat16, "float32", "float64")]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS, np.dtype("complex64"), np.dtype("complex128")]
USUAL_DTYPES = [np.dtype(each) for each in ("float32", "float32", "float64", "int16", "int32")]

#: A prime, so that no two rows of an operand repeat each other.
POOL = 1_000_003


@cache
def pool(dtype, extreme):
    """Numbers to cut operands from. Complex ones are small and whole, so that their products are exact."""
    rng = np.random.default_rng(DTYPES.index(dtype))
    if dtype in FLOATS:
        return (rng.standard_normal(POOL) + 0.25).astype(dtype)
    if dtype.kind == "c":
        return (rng.integers(-2, 4, POOL) + 1j * rng.integers(-3, 3, POOL)).astype(dtype)
    if dtype.kind == "b":
        return rng.random(POOL) < (0.001 if extreme else 0.5)
    if not extreme:
        return rng.integers(-100 * (dtype.kind == "i"), 100, POOL).astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = rng.integers(low, high, POOL, dtype, endpoint=True)
    values[rng.integers(0, POOL, POOL // 100)] = rng.choice(np.array([low, high, 0], dtype), POOL // 100)
    return values


class Result(NamedTuple):
    value: object
    slack: object = None  #: how far it may be off, on NumPy's side. None if it must be equal


def epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


class Program:
    def __init__(self, xp, seed, elements):
        """`elements` is about the size of the largest array."""
        self.xp, self.random, self.elements = xp, random.Random(seed), elements
        self.choose, self.chance = self.random.choice, lambda p: self.random.random() < p
        self.dtype = self.choose(DTYPES if self.chance(0.6) else USUAL_DTYPES)
        self.family = FAMILIES[seed % len(FAMILIES)]

    # Sizes

    def length(self, least, most):
        """Schedules change at powers of two and at their eighths, so most lengths are at or beside one."""
        most = max(most, least)
        anywhere = round(math.exp(self.random.uniform(math.log(least), math.log(most))))
        power = 1 << anywhere.bit_length() - 1
        edge = self.choose([power, 2 * power, power + self.random.randrange(8) * power // 8])
        found = self.choose(
            [anywhere, edge, edge, edge + 1, edge - 1, edge + self.choose([-8, -4, 2, 4, 16])]
        )
        return min(max(found, least), most)

    def matrix(self, least, most):
        """Rows of such a length: a few, or enough to fill a device."""
        length = self.length(least, min(most, self.elements))
        room = max(self.elements // length, 1)
        return self.length(*self.choose([(1, min(room, 20)), (1, room), (room // 4 + 1, room)])), length

    # Operands

    def array(self, shape):
        values = np.roll(pool(self.dtype, self.chance(0.6)), self.random.randrange(POOL))
        return self.xp.asarray(np.resize(values, shape))

    def operand(self, shape, views=0.3):
        """An array, or a view of one that is shifted, strided, reversed or transposed."""
        if not self.chance(views):
            return self.array(shape)
        if len(shape) > 1 and self.chance(0.3):
            return self.array((*shape[:-2], shape[-1], shape[-2])).swapaxes(-1, -2)
        axis = self.random.randrange(len(shape))
        n, margin = shape[axis], self.choose([1, 2, 4, 8])
        extent, part = self.choose(
            [
                (n + margin, slice(margin, None)),
                (n + margin, slice(n)),
                (2 * n, slice(None, None, 2)),
                (n, slice(None, None, -1)),
            ]
        )
        return self.array((*shape[:axis], extent, *shape[axis + 1 :]))[(*[slice(None)] * axis, part)]

    def partner(self, shape):
        """Something that broadcasts to the shape."""
        return self.operand(tuple(self.choose([n, n, 1]) for n in shape))

    def expression(self, x, most=3):
        """A few exactly rounded operations on `x`."""
        for _ in range(self.random.randint(0, most)):
            x = self.choose(self.operations(x.dtype))(x, lambda x=x: self.partner(x.shape).astype(x.dtype))
        return x

    def operations(self, dtype):
        """Each takes an array, and a function that makes another."""
        xp, target = self.xp, self.choose(INTEGERS)
        if dtype.kind == "b":
            return [lambda x, y: ~x, lambda x, y: x ^ y(), lambda x, y: x & y(), lambda x, y: x | y()]
        found = [lambda x, y: -x, lambda x, y: x + y(), lambda x, y: y() - x, lambda x, y: x * y()]
        if dtype.kind == "c":
            return found[:3]
        found += [
            lambda x, y: abs(x),
            lambda x, y: xp.maximum(xp.maximum(-x, -y()), -y()),
            lambda x, y: xp.minimum(x, y()),
            lambda x, y: xp.clip(-x, -y(), y()).astype(dtype),  # NumPy clips bfloat16 as float32
            lambda x, y: xp.where(x < (z := -y()), x, z),
        ]
        if dtype in FLOATS:
            return [*found, lambda x, y: x / (abs(y()) + dtype.type(1)), lambda x, y: xp.sqrt(abs(x))]
        return [
            *found,
            *[lambda x, y: -x] * 3,
            lambda x, y: ~x,
            lambda x, y: x // y(),
            lambda x, y: x % y(),
            lambda x, y: x >> (y() & 7),
            lambda x, y: x.astype(target),
        ]

    def whole(self, x):
        """-1, 0 or 1, which add up exactly in any order."""
        if x.dtype not in FLOATS:
            return x
        return (x > x.dtype.type(0.5)).astype(x.dtype) - (x < x.dtype.type(0)).astype(x.dtype)

    # Reductions

    def statistic(self, x, axis, keepdims, names=None):
        ordered = ["max", "min", "max", "min", "argmax", "argmin"]
        name = self.choose(names or [*ordered, "sum", "sum", "mean", "mean", "std", "var", "any", "all"])
        if name.startswith("arg") and isinstance(axis, tuple):
            name = name.removeprefix("arg")
        if name in (*ordered, "any", "all") or (name == "sum" and x.dtype.kind in "biu"):
            return Result(getattr(x, name)(axis=axis, keepdims=keepdims))
        if self.xp is fs:
            return Result(getattr(x, name)(axis=axis, keepdims=keepdims), 0)

        wide = x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)
        dtype = np.dtype(np.float64) if x.dtype.kind in "biu" else x.dtype
        value = getattr(wide, name)(axis=axis, keepdims=keepdims)
        dtype = ml_dtypes.finfo(dtype).dtype if name in ("std", "var") else dtype
        step = np.clip(epsilon(dtype), 1e-14, epsilon(np.float32))  # NumPy's own sums are no better than that
        summing = (32 + 3 * math.sqrt(x.size / np.size(value))) * step
        sizes = getattr(abs(wide), "sum" if name == "sum" else "mean")(axis=axis, keepdims=keepdims)
        scale = sizes**2 + abs(value) if name == "var" else sizes + abs(value)
        tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal)
        return Result(
            np.asarray(value).astype(dtype), summing * scale + 2 * epsilon(dtype) * abs(value) + tiny
        )

    def centred(self, x, axis):
        """An expression that walks its rows again."""
        if x.dtype.kind == "b":
            return Result(x ^ x.all(axis=axis, keepdims=True))
        centre, slack = self.statistic(x, axis, True, ["max", "min"] + ["mean"] * (x.dtype in FLOATS))
        value = x - centre
        if slack is not None and self.xp is np:
            slack = slack + epsilon(x.dtype) * abs(value.astype(np.float64))
        return Result(value, slack)

    def statistics(self, shape, axis, views=0.3):
        """Several reductions of one array, to be read together, and perhaps what is computed from them."""
        x = self.expression(self.operand(shape, views), 2)
        keepdims = self.chance(0.5)
        count = self.choose([1, 1, 2, 3, 4, 5])
        results = [self.statistic(self.expression(x, 1), axis, keepdims) for _ in range(count)]
        if self.chance(0.5):
            lowered = self.centred(x, axis)
            results = results[self.choose([0, 1, count]) :]
            if lowered.slack is None and self.chance(0.4):
                results.append(self.statistic(lowered.value, axis, keepdims))
            results.append(self.written(lowered))
        return results

    # Writes

    def written(self, result):
        """The result itself, or the array that it has been assigned into through a view."""
        value, slack = result
        if slack is not None or value.dtype != self.dtype or not value.ndim or self.chance(0.7):
            return result
        target = self.operand(value.shape, views=0.7)
        if self.chance(0.5):
            target[...] = value
        else:
            target += value
        if self.chance(0.3):
            target[1:] = target[:-1].copy() if self.xp is np else target[:-1]
        return Result(target)

    # The families of programs

    def elementwise(self):
        shape = self.choose([(self.length(1, self.elements),), self.matrix(2, 1 << 17)])
        x = self.expression(self.operand(shape, 0.5), 4)
        return [self.written(Result(self.expression(x))) for _ in range(self.choose([1, 1, 2]))]

    def scaled_rows(self):
        rows, length = self.matrix(1 << 14, 1 << 18)
        x = self.expression(self.operand((rows, length)), 1)
        return [self.written(Result(x + self.operand((length,), 0.1)))]

    def short_rows(self):
        length = self.length(2, 128)
        return self.statistics(
            (self.length(self.elements // length // 8, self.elements // length), length), -1
        )

    def rows(self):
        return self.statistics(self.matrix(16, 1 << 15), -1)

    def long_rows(self):
        return self.statistics(self.matrix(1 << 14, 1 << 19), -1)

    def everything(self):
        shape = self.choose([(self.length(1 << 10, self.elements),), self.matrix(2, 1 << 12)])
        return self.statistics(shape, None)

    def columns(self):
        return self.statistics(self.matrix(*self.choose([(8, 1 << 13), (1 << 13, 1 << 18)]))[::-1], 0)

    def some_axes(self):
        rows, length = self.matrix(2, 1 << 10)
        outer = self.length(1, min(rows, 300))
        return self.statistics((outer, rows // outer, length), self.choose([0, 1, (0, 1), (0, 2), (1, 2)]))

    def rows_and_columns(self):
        length = self.length(32, 1 << 11)
        x = self.operand((self.length(self.elements // length, 2 * self.elements // length), length), 0.1)
        lowered = self.centred(x, -1)
        sources = [x] if lowered.slack is not None else [x, lowered.value]
        return [lowered, *[self.statistic(each, 0, False, ["sum", "max", "min"]) for each in sources]]

    def transposed(self):
        side = self.length(32, math.isqrt(self.elements))
        shape = side, self.length(self.elements // side // 8, self.elements // side)
        x = self.expression(self.operand(shape, 0.1), 1) + self.operand(shape[::-1], 0.1).T
        if self.chance(0.4):
            return [self.written(Result(x))]
        axis = self.choose([None, 0, 1])
        return [self.statistic(x, axis, False) for _ in range(self.choose([1, 2]))]

    def stencil(self):
        rank = self.choose([2, 3])
        most = round(self.elements ** (1 / rank))
        u = self.array(tuple(self.length(most // 4 + 3, most) for _ in range(rank)))
        inner = total = u[(slice(1, -1),) * rank]
        for _ in range(self.random.randint(2, 5)):
            shifts = [self.choose([slice(None, -2), slice(1, -1), slice(2, None)]) for _ in range(rank)]
            total = self.choose([self.xp.add, self.xp.maximum])(total, u[tuple(shifts)])
        if self.chance(0.5):
            return [Result(total)]
        inner[...] = total
        return [Result(u)]

    def products(self):
        """Many rows times a few columns, batches of small matrices, or one large pair."""
        if self.chance(0.2):
            batch, k, n = (), self.length(17, 1 << 10), self.length(2, 16)
            m = self.length(self.elements // k, 2 * self.elements // k)
        elif self.chance(0.7):
            sides = self.choose([[2, 3, 4, 5, 7, 8, 12, 16], [3, 5, 7, 9], [8, 12, 16]])
            m, k, n = (self.choose(sides) for _ in range(3))
            most = self.elements // (4 * max(m, n) * k) + 1
            batch = (self.length(most // 2 + 1, most),)
        else:
            batch, (m, k, n) = (), (self.length(1, math.isqrt(self.elements) // 6) for _ in range(3))
        a, b = (self.whole(self.operand((*batch, *shape), 0.25)) for shape in ((m, k), (k, n)))
        if self.xp is np and a.dtype in FLOATS:
            return [Result((a.astype(np.float32) @ b.astype(np.float32)).astype(a.dtype))]
        return [Result(a @ b)]

    def pairs(self):
        """Reductions over every pair of two sets of points."""
        count, parts = self.length(32, 1 << 13), self.choose([1, 2, 3, 4])
        p, q = (
            self.operand((n, parts))
            for n in (self.length(self.elements // count, 2 * self.elements // count), count)
        )
        x = p[:, None] * q
        if self.chance(0.5) and x.dtype.kind != "c":
            x = x.max(-1)
        if x.dtype in FLOATS and self.chance(0.5):
            x = x / self.xp.sqrt(abs(x) + x.dtype.type(1))
        axis = self.choose([0, 1, 1, (0, 1)])
        return [self.statistic(x, axis, False) for _ in range(self.choose([1, 1, 2]))]

    def joins(self):
        rows, length = self.matrix(2, 1 << 10)
        inner, unit = self.choose([(), (), (self.length(2, 8),)]), self.choose([1, 2, 4, 8])
        widths = [self.length(1, length // 2) * unit for _ in range(self.choose([2, 2, 3, 6]))]
        parts = [
            self.expression(self.operand((rows // unit + 1, n, *inner)), 1).astype(self.dtype) for n in widths
        ]
        return [self.written(Result(self.expression(self.xp.concat(parts, 1), 2)))]

    def algorithms(self):
        """Scans, sorts, and reads and writes through indices."""
        xp, shape = self.xp, self.matrix(2, self.elements // 4)
        x, axis = self.expression(self.operand(shape), 1), self.choose([0, 1, 1])
        rng = np.random.default_rng(self.random.randrange(POOL))
        picks = xp.asarray(rng.integers(-shape[0], shape[0], self.length(1, shape[0])))
        plain = x.astype(np.float32) if x.dtype in FLOATS[:2] else x

        def added():
            total = self.whole(plain).copy()
            xp.add.at(total, picks, total[: len(picks)].copy())
            return total

        def assigned():
            target = x.copy()
            target[picks] = x[: len(picks)]
            return target

        choices = [
            lambda: xp.cumsum(self.whole(plain), axis),
            lambda: xp.maximum.accumulate(x, axis),
            lambda: xp.sort(plain, axis),
            lambda: xp.argsort(plain, axis, stable=True),
            lambda: x[picks],
            lambda: x[x == x[::-1]],
            lambda: xp.concat([x, self.expression(x, 1).astype(x.dtype)], axis),
            added,
            assigned,
        ]
        return [Result(self.choose(choices)())]


FAMILIES = [
    *[Program.elementwise, Program.short_rows, Program.rows, Program.long_rows, Program.columns] * 2,
    *[Program.everything, Program.some_axes, Program.rows_and_columns, Program.transposed],
    *[Program.scaled_rows, Program.stencil, Program.products, Program.products, Program.algorithms],
    *[Program.pairs, Program.joins],
]


def differences(seed, elements, runs=2):
    """Describes each result of a program that is not NumPy's.

    Only from the second run on do kernels follow each other closely enough to race.
    """
    with np.errstate(all="ignore"):
        program = Program(np, seed, elements)
        expected = program.family(program)
        for _ in range(runs):
            program = Program(fs, seed, elements)
            found = fs.to_numpy([result.value for result in program.family(program)])
            problems = [
                f"seed {seed} ({program.family.__name__}, {program.dtype}), result {number}: {problem}"
                for number, pair in enumerate(zip(found, expected, strict=True))
                if (problem := _difference(*pair))
            ]
            if problems:
                return problems
    return []


def _difference(found, expected):
    value = np.asarray(expected.value)
    if (found.dtype, found.shape) != (value.dtype, value.shape):
        return f"{found.dtype}{list(found.shape)} for {value.dtype}{list(value.shape)}"
    wrong = found != value
    if expected.slack is not None and wrong.any():
        wide = np.complex128 if found.dtype.kind == "c" else np.float64
        wrong = wrong & ~(abs(found.astype(wide) - value.astype(wide)) <= expected.slack)
    if not wrong.any():
        return None
    first = tuple(np.argwhere(wrong)[0].tolist())
    return f"{wrong.sum()} of {list(value.shape)} wrong, such as {found[first]} for {value[first]} at {first}"
