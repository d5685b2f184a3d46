"""Seeded random functions give on a device what they give in Python on NumPy scalars.

Every variable keeps one type, since a path that Python does not take cannot promote it there. Only ops that
round alike everywhere are used, so results are compared bit for bit. FUSILE_FUZZ_SEEDS sets how many run.
"""

import os
import random
import runpy

import numpy as np
import pytest
from thinning import thin

import fusile as fs

SEEDS = int(os.environ.get("FUSILE_FUZZ_SEEDS", "24"))

#: The variables of each type: float32, int32, and Python's int, whose spans the front end tracks.
NAMES = {"real": ["x", "y", "double"], "fixed": ["m", "π"], "plain": ["i", "j", "k"]}
TABLE = np.arange(11, dtype=np.float32) ** 2 - 20


class Writer:
    def __init__(self, seed, smooth=False):
        self.random = random.Random(seed)
        self.smooth = smooth  #: it writes only what can be differentiated
        self.helpers = []
        self.loops = 0

    def pick(self, *choices):
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def expression(self, kind, depth):
        if depth <= 0 or self.random.random() < 0.15:
            return self.pick(*NAMES[kind])

        def sub(kind=kind):
            return self.expression(kind, depth - 1)

        return self.pick(
            *getattr(self, kind)(sub),
            lambda: f"({sub()} if {self.condition(depth - 1)} else {sub()})",
            lambda: f"{self.pick('min', 'max')}({sub()}, {sub()})",
            lambda: f"{self.pick('abs', '-')}({sub()})",
            lambda: f"({sub()}, {sub()}, {sub()})[{sub('plain')} % 6 - 3]",
        )

    def real(self, sub):
        common = [
            lambda: f"({sub()} {self.pick('+', '-', '*')} {sub()})",
            lambda: f"({self.pick('0.1', '2', '-1.5', 'scale', lambda: sub('plain') + ' % 5')} * {sub()})",
            lambda: f"({sub()} / (1 + abs({sub()})))",
            lambda: f"np.sqrt(1 + abs({sub()}))",
            lambda: f"({sub()} + table[{sub('plain')} % 22 - 11])",
            lambda: (
                f"{self.pick(*self.helpers)}({sub()}, {sub()}, {sub('fixed')})[0]" if self.helpers else sub()
            ),
        ]
        rough = [
            lambda: f"({sub()} {self.pick('/', '//', '%')} {sub()})",
            lambda: f"np.float32({sub('fixed')})",
        ]
        return common if self.smooth else common + rough

    def fixed(self, sub):
        return [
            lambda: f"({sub()} {self.pick('+', '-', '*', '//', '%', '&', '|', '^', '<<', '>>')} {sub()})",
            lambda: (
                f"({sub()} {self.pick('+', '*', '//', '%', '>>')} {self.pick('3', '-7', '8', sub('plain'))})"
            ),
            lambda: f"(~{sub()})",
            lambda: f"np.int32({self.condition(1)})",
        ]

    def plain(self, sub):
        """They stay within 32 bits, which NumPy demands of them, but what is in between does not."""
        return [
            lambda: f"(({sub()} {self.pick('+', '-', '*')} {sub()}) % {self.pick(7, 16, 2**31 - 1)})",
            lambda: f"(({sub()} + {self.pick(1, -5, 2**31 - 1)}) // {self.pick(3, 4, -5)})",
            lambda: f"(({sub()} << {self.pick(1, 20)} ^ {sub()}) >> 21)",
            lambda: f"({sub()} {self.pick('&', '|', '^')} {self.pick(sub, 12, -4)})",
            lambda: f"(int({sub('fixed')}) // 4)",
            lambda: str(self.pick(0, 1, 5, "count")),
        ]

    def condition(self, depth):
        kind = self.pick("real", "fixed", "plain", "plain")

        def side():
            return self.expression(kind, depth - 1)

        def comparison():
            return self.pick("<", "<=", ">", ">=", "!=", "<" if self.smooth else "==")

        if depth <= 0:
            return f"{side()} {comparison()} {self.pick(side, '1', '4')}"
        return self.pick(
            lambda: f"{side()} {comparison()} {side()}",
            lambda: f"{self.pick(-2, 0)} {comparison()} {side()} {comparison()} {side()}",
            lambda: f"({self.condition(depth - 1)} {self.pick('and', 'or')} {self.condition(depth - 1)})",
            lambda: f"(not {self.condition(depth - 1)})",
        )

    def block(self, depth, in_loop):
        lines = [line for _ in range(self.random.randint(1, 3)) for line in self.statement(depth, in_loop)]
        return [f"    {line}" for line in lines]

    def statement(self, depth, in_loop):
        kind = self.pick("real", *NAMES)
        a, b = self.random.sample(NAMES[kind], 2)
        simple = [
            lambda: [f"{a} = {self.expression(kind, 2)}"],
            lambda: [f"{a}, {b} = {self.expression(kind, self.pick(0, 1))}, {a}"],
            lambda: [f"{a} {'^=' if kind == 'plain' else self.pick('+=', '-=')} {self.expression(kind, 2)}"],
        ]
        if depth == 0:
            return self.pick(*simple)
        jumps = ["break", "continue"] * 2 if in_loop else []
        return self.pick(
            *simple,
            lambda: [
                f"if {self.condition(1)}:",
                *self.block(depth - 1, in_loop),
                *self.otherwise(depth, in_loop),
            ],
            lambda: [
                f"if {self.condition(1)}:",
                *self.block(0, in_loop),
                f"    {self.pick(self.result, *jumps)}",
            ],
            lambda: [*self.loop(), *self.block(depth - 1, True), *self.otherwise(depth, in_loop)],
            lambda: [*self.loop(), *self.block(depth - 1, True)],
        )

    def otherwise(self, depth, in_loop):
        return self.pick([], lambda: ["else:", *self.block(depth - 1, in_loop)])

    def loop(self):
        self.loops += 1
        fuel, name, bound = (
            f"fuel{self.loops}",
            self.pick(*NAMES["plain"]),
            f"{self.expression('plain', 1)} % 5",
        )
        bounds = self.pick(
            "3", "count", bound, f"-2, {bound}, 2", f"{bound}, -1, -1", f"0, 3, {bound} * 2 - 3"
        )
        return self.pick(
            [f"for {name} in range({bounds}):"],
            [f"for {name} in range({bounds}):"],
            [f"for {name} in (2, i, -1):"],
            [f"{fuel} = 0", f"while {fuel} < 4 and {self.condition(1)}:", f"    {fuel} += 1"],
            [f"{fuel} = {bound}", "while True:", f"    {fuel} -= 1", f"    if {fuel} < 0:", "        break"],
        )

    def result(self):
        return f"return {self.expression('real', 1)} + y + double, m ^ π, i + 3 * j + 9 * k"

    def function(self, name, depth):
        start = ["double, π = x - y, m // 3", "i, j, k = int(m) % 9 - 2, 1, count"]
        body = [line for _ in range(depth + 1) for line in self.statement(depth, False)]
        return [f"def {name}(x, y, m):", *[f"    {line}" for line in (*start, *body, self.result())]]

    def module(self):
        lines = ["import numpy as np", "scale, count = 0.3, 3", *self.function("helper", 1)]
        self.helpers.append("helper")
        return "\n".join([*lines, *self.function("f", 3), ""])


def load(tmp_path, seed, table, smooth=False):
    path = tmp_path / "fuzzed.py"
    path.write_text(Writer(seed, smooth).module(), encoding="utf-8")
    return [runpy.run_path(str(path), {"table": x})["f"] for x in (table, fs.asarray(table))]


def inputs(seed, dtype):
    rng = np.random.default_rng(seed)
    x, y = (3 * rng.standard_normal((2, 64))).astype(dtype)
    return x, y, np.concatenate([np.arange(-8, 24), rng.integers(-(2**31), 2**31, 32)]).astype(np.int32)


def in_python(function, *arrays):
    with np.errstate(all="ignore"):
        return [np.array(column) for column in zip(*map(function, *arrays), strict=True)]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_functions_agree_with_python(device, tmp_path, seed):
    thin(device, keep=seed % 6 == 0)
    (host, function), arrays = load(tmp_path, seed, TABLE), inputs(seed, np.float32)
    expected = in_python(host, *arrays)
    if seed % 3:
        found = fs.elementwise(function)(*map(fs.asarray, arrays))
    else:

        @fs.kernel
        def each(sources, targets):
            i = fs.simt.global_id()
            targets[0][i], targets[1][i], targets[2][i] = function(
                sources[0][i], sources[1][i], sources[2][i]
            )

        found = [fs.zeros(64, dtype=column.dtype) for column in expected]
        each([fs.asarray(x) for x in arrays], found, size=64)
    for ours, theirs in zip(fs.to_numpy(found), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("seed", range(SEEDS // 3))
def test_random_gradients_agree_with_finite_differences(device, tmp_path, seed):
    thin(device, keep=seed % 6 == 0)
    (host, function), (x, y, m) = load(tmp_path, seed, TABLE.astype(float), smooth=True), inputs(seed, float)

    def loss(x, y):
        return fs.elementwise(function)(x, y, fs.asarray(m))[0].sum()

    gradients = fs.to_numpy(fs.grad(loss, (0, 1))(fs.asarray(x), fs.asarray(y)))
    for found, (dx, dy) in zip(gradients, np.eye(2), strict=True):
        below, here, above = (in_python(host, x + t * dx, y + t * dy, m)[0] for t in (-1e-6, 0, 1e-6))
        left, right = (here - below) / 1e-6, (above - here) / 1e-6
        smooth = np.isclose(left, right, rtol=1e-3, atol=1e-4) & (abs(here) < 1e5)
        assert smooth.sum() > 16
        np.testing.assert_allclose(found[smooth], ((left + right) / 2)[smooth], rtol=1e-3, atol=1e-4)
