"""Random stateful programs, run with `fs.jit` and without it, while their state is changed from outside."""

import random
import warnings

import pytest
from numpy.testing import assert_equal

import fusile as fs

#: The same lines serve as the jitted function's and as the changes between its calls.
PROGRAM = """
import collections, dataclasses, numpy as np, fusile as fs

def vector(n):
    return fs.full(4, n, fs.float32)

class Box:
    k = 1
    def __init__(self, n):
        self.u = vector(n)
    def scaled(self, x):
        return x * self.k

class Slotted:
    __slots__ = ("k", "u")

@dataclasses.dataclass
class State:
    u: object
    k: int

K, U = 1, vector(1)
box, other, slotted, state = Box(2), Box(3), Slotted(), State(vector(4), 1)
slotted.k, slotted.u = 1, vector(5)
table, items, log = {{"k": 1, "u": vector(6)}}, [vector(7), 1], []
host, counter, rng = np.ones(4, np.float32), iter(range(999)), fs.random.default_rng(0)

def make(k, u):
    def body(x, given):
        global K, U, box, other
        nonlocal k, u
        {body}
        return {result}

    def change(number, x, given):
        global K, U, box, other
        nonlocal k, u
        {changes}

    return body, change, lambda: [{everything}]
"""

ARRAYS = ["U", "u", "box.u", "other.u", "slotted.u", "given.u", "state.u", 'table["u"]', "items[0]"]
NUMBERS = ["K", "k", "box.k", "other.k", "Box.k", "slotted.k", "given.k", 'table["k"]', "items[1]", "host[0]"]


def expression(rng):
    array, number = rng.choice([*ARRAYS, "x"]), rng.choice(NUMBERS)
    forms = [array, f"{array}[::-1]", f"({array} + x) % 7", f"{array} * int({number}) % 7"]
    forms += [f"box.scaled({array}) % 7", f"({array} + len(log) + host) % 7"]
    return rng.choice([*forms, f"({array} + (rng.random(4, fs.float32) > 0.5)) % 7"])


def statement(rng, rarity):
    """Those that cannot be replayed come once in `rarity`."""
    target, number = rng.choice(ARRAYS), rng.choice(NUMBERS)
    if rng.randrange(rarity) == 0:
        forms = [f"{number} = {number} % 3 + 1", f"{number} = {rng.randint(1, 3)}"]
        return rng.choice([*forms, f"log.append({target})", "x = (x + next(counter)) % 7", "box = Box(1)"])
    forms = [f"{target} = {expression(rng)}", f"{target}[...] = {expression(rng)}", f"x = {expression(rng)}"]
    forms += [f"if {number} > 1: {target} = {expression(rng)}", "box, other = other, box"]
    return rng.choice(forms)


def source(rng):
    indent = "\n" + " " * 8
    changes = [statement(rng, 2).removeprefix("if ").split(": ")[-1] for _ in range(6)]
    return PROGRAM.format(
        body=indent.join(statement(rng, 10) for _ in range(rng.randint(1, 4))),
        result=f"{expression(rng)}, {rng.choice(ARRAYS)}",
        changes=indent.join(f"if number == {n}: {line}" for n, line in enumerate(changes)),
        everything=", ".join([*ARRAYS, *NUMBERS, "log"]).replace("given", "state"),
    )


def run(text, wrap, seed):
    rng, namespace, seen = random.Random(seed), {"__name__": __name__}, []
    exec(text, namespace)
    vector, state = namespace["vector"], namespace["state"]
    body, change, everything = namespace["make"](1, vector(8))
    f = wrap(body)
    for step in range(16):
        result = f(state.u if rng.random() < 0.1 else vector(step), state)
        arrays = [leaf for leaf in fs.tree.leaves((result, everything())) if type(leaf) is fs.Array]
        seen.append((fs.to_numpy((result, everything())), [[a is b for a in arrays] for b in arrays]))
        change(rng.randrange(16), vector(step), state)
    return seen, f


@pytest.mark.parametrize("batch", range(4))
def test_generated_programs(device, batch):
    replays = 0
    for seed in range(10 * batch, 10 * batch + (10 if device == "cpu" else 2)):
        text = source(random.Random(seed))
        expected, _ = run(text, lambda f: f, seed)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fs.jit (runs|has recorded)")
            found, f = run(text, fs.jit, seed)
        assert_equal(found, expected, text)
        replays += f._variants.replays
    assert replays
