"""Seeded random programs run on NumPy and Fusile in step, and every array must agree bit for bit.

FUSILE_TEST_PROGRAMS sets how many there are.
"""

import operator
import os
import random
import warnings

import numpy as np
import pytest
from checks import assert_same, draw
from thinning import is_pocl

import fusile as fs

DTYPES = ["bool", "int8", "uint8", "int32", "uint32", "int64", "float16", "float32", "float32", "float64"]
BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "eq", "and_", "xor"]
IN_PLACE = ["iadd", "isub", "imul", "itruediv", "ior"]
SHAPES = [(), (1,), (7,), (24,), (4, 6), (6, 6), (1, 6), (6, 1), (2, 3, 4), (20, 20), (3, 0), (5, 36)]


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.arrays = []
        self.shapes = self.random.sample(SHAPES, 2)
        for _ in range(3):
            self.create()

    def run(self, f, *operands, keep=True):
        """Applies `f(xp, *operands)` on both sides. What NumPy refuses, Fusile must refuse alike."""
        hosts, arrays = zip(*operands, strict=True)
        try:
            expected = f(np, *hosts)
        except (TypeError, ValueError, OverflowError, IndexError) as error:
            kind = next(k for k in (TypeError, ValueError, OverflowError, IndexError) if isinstance(error, k))
            with pytest.raises((kind, ValueError) if kind is TypeError else (kind, TypeError)):
                f(fs, *arrays)
            return
        found = f(fs, *arrays)
        if keep:
            if isinstance(expected, np.generic):
                expected, found = np.array(expected), fs.array(found)
            elif expected.base is None and not any(expected is host for host in hosts):
                expected = expected.copy(order="C")  # so that both agree on which reshapes are views
            self.arrays.append((expected, found))

    def pick(self):
        return self.random.choice(self.arrays[-6:] if self.random.random() < 0.7 else self.arrays)

    def partner(self, shape):
        if self.random.random() < 0.25:
            number = self.random.choice([0, 1, 3, -2, 0.5, -1.25, 0.1, True, np.float32(1.5), np.int8(3)])
            return number, number
        fitting = [pair for pair in self.arrays if pair[0].shape == shape[len(shape) - pair[0].ndim :]]
        return self.random.choice(fitting) if fitting and self.random.random() < 0.8 else self.pick()

    def index(self, shape):
        def part(extent):
            if extent and self.random.random() < 0.2:
                return self.random.randrange(-extent, extent)
            start, stop = self.random.choice(
                [(None, None), (1, None), (None, -1), (2, None), (None, -2), (1, -1)]
            )
            step = self.random.choice([1, 1, 1, 2, -1])
            return slice(stop, start, step) if step < 0 else slice(start, stop, step)

        return (*[part(extent) for extent in shape], *self.random.choice([(...,), (...,), (None,)]))

    def create(self):
        shape, dtype = self.random.choice(self.shapes), self.random.choice(DTYPES)
        host = draw(shape, dtype, self.random.randrange(100))
        self.run(
            self.random.choice(
                [
                    lambda xp, _: xp.array(host),
                    lambda xp, _: xp.array(host),
                    lambda xp, _: xp.ones(shape, dtype),
                    lambda xp, _: xp.arange(host.size).astype(dtype).reshape(shape),
                ]
            ),
            (None, None),
        )

    def binary(self):
        op, a = getattr(operator, self.random.choice(BINARY)), self.pick()
        self.run(lambda xp, x, y: op(x, y), *self.random.sample([a, self.partner(a[0].shape)], 2))

    def chain(self):
        a = self.pick()
        self.run(
            lambda xp, x, y: xp.where(x > y, x * 3 + y, xp.sqrt(abs(x * 1.0))), a, self.partner(a[0].shape)
        )

    def convert(self):
        a, dtype = self.pick(), self.random.choice(DTYPES)
        if a[0].dtype.kind != "f" or "int" not in dtype:  # NumPy leaves floats out of range undefined
            self.run(lambda xp, x: x.astype(dtype), a)

    def view(self):
        a = self.pick()
        index, order = self.index(a[0].shape), self.random.sample(range(a[0].ndim), a[0].ndim)
        shape = self.random.choice([(-1,), (2, -1), (-1, 3), (2, -1, 2), a[0].shape[::-1]])
        views = [
            lambda x: x[index],
            lambda x: x[index],
            lambda x: x.transpose(order),
            lambda x: x.reshape(shape),
        ]
        chosen = self.random.choice(views)
        self.run(lambda xp, x: chosen(x), a)

    def reduce(self):
        a = self.pick()
        name = self.random.choice(
            ["max", "min", "argmax", "argmin", "any"] + ["sum"] * 2 * (a[0].dtype.kind != "f")
        )
        options = {
            "axis": self.random.choice([None, *range(a[0].ndim)]),
            "keepdims": self.random.random() < 0.6,
        }
        zero = (
            False if name not in ("max", "min") or a[0].dtype.kind != "f" else 0.0
        )  # either zero may win a tie
        self.run(lambda xp, x: getattr(x, name)(**options) + zero, a)

    def join(self):
        a = self.pick()
        b, axis = self.partner(a[0].shape), self.random.choice([0, -1])
        if isinstance(b[0], np.ndarray):
            self.run(lambda xp, x, y: xp.concat([x, y], axis), a, b)

    def whole_numbers(self, a):
        """An array whose sums are exact in any order: `a` itself if it is one, so that writes to it count."""
        if isinstance(a[0], np.ndarray) and (
            a[0].dtype == np.float16 or not np.isin(a[0], range(-3, 4)).all()
        ):
            dtype = self.random.choice(["float32", "float64", "int32"])
            self.run(lambda xp, x: (x > 0).astype(dtype) * 2 - (x < 1), a)
            return self.arrays[-1]
        return a

    def product(self):
        a = self.whole_numbers(self.pick())
        b = self.whole_numbers(self.partner(a[0].shape))
        if isinstance(b[0], np.ndarray) and min(a[0].ndim, b[0].ndim) > 1:
            f = self.random.choice([lambda x, y: x @ y.mT, lambda x, y: x.mT @ y, lambda x, y: x @ y])
            self.run(lambda xp, x, y: f(x, y), a, b)
            self.unsigned_zeros()

    def scan(self):
        a = self.whole_numbers(self.pick())
        axis = self.random.choice([None, *range(a[0].ndim)])
        self.run(lambda xp, x: x.cumsum(axis), a)
        self.unsigned_zeros()

    def unsigned_zeros(self):
        """The sign of a zero sum depends on whether it began at 0."""
        if self.arrays[-1][0].dtype.kind == "f" and (self.arrays[-1][0] == 0).any():
            self.run(lambda xp, x: x + 0, self.arrays.pop())

    def sort(self):
        a = self.whole_numbers(self.pick())
        name, axis = self.random.choice(["sort", "argsort"]), self.random.choice([None, *range(a[0].ndim)])
        self.run(lambda xp, x: getattr(xp, name)(x, axis=axis, stable=True), a)

    def in_place(self):
        op, a = getattr(operator, self.random.choice(IN_PLACE)), self.pick()
        self.run(lambda xp, x, y: op(x, y), a, self.partner(a[0].shape), keep=False)

    def assign(self):
        a = self.pick()
        index = self.index(a[0].shape)
        b = self.partner(a[0][index].shape)
        if np.can_cast(np.asarray(b[0]).dtype, a[0].dtype, "same_kind"):
            self.run(
                lambda xp, x, y: x.__setitem__(index, y.copy() if xp is np and np.ndim(y) else y),
                a,
                b,
                keep=False,
            )

    def shift(self):
        """Writes an expression of an array over a window of that array."""
        a = self.pick()
        target, source = self.index(a[0].shape), self.index(a[0].shape)
        source = self.random.choice([source, target, (*target[:-1], ...)])
        self.run(lambda xp, x: x.__setitem__(target, x[source] * x[source] + x[target]), a, keep=False)

    def drop(self):
        if len(self.arrays) > 2:
            self.arrays.pop(self.random.randrange(len(self.arrays)))

    def read(self):
        expected, found = self.pick()
        assert_same(found, expected)

    def launch(self):
        fs.eval([self.pick()[1] for _ in range(3)])


STEPS = {
    Program.create: 1,
    Program.binary: 6,
    Program.chain: 2,
    Program.convert: 1,
    Program.view: 6,
    Program.reduce: 3,
    Program.join: 1,
    Program.product: 3,
    Program.scan: 1,
    Program.sort: 1,
    Program.in_place: 2,
    Program.assign: 2,
    Program.shift: 1,
    Program.drop: 6,
    Program.read: 1,
    Program.launch: 1,
}


@pytest.mark.parametrize("batch", range(4))
def test_a_random_program_agrees_with_numpy(device, batch):
    count = int(os.environ.get("FUSILE_TEST_PROGRAMS", 8 if is_pocl(device) else 40))
    for seed in range(batch, count, 4):
        print("seed", seed)
        with warnings.catch_warnings(action="ignore"):
            program = Program(seed)
            for step in program.random.choices(list(STEPS), list(STEPS.values()), k=50):
                step(program)
        fs.eval([found for _, found in program.arrays])
        for expected, found in program.arrays:
            assert_same(found, expected)
