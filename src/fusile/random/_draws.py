"""A generator's state, and one draw from it as a pending array.

The state is a key and a count of draws, both on the host. A draw takes the next count, whatever its size.
A loop under `fs.jit` counts its draws on the device, and the host adds them before the next.
"""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusile import _dtypes as dt
from fusile._algorithms.groups import position_type
from fusile._algorithms.philox import Sample
from fusile._compiler.scalar import Scalar
from fusile._core import arguments, host_data, taping
from fusile._core.array import Array
from fusile._core.primitive import Result
from fusile._dtypes import DType
from fusile._fusion import boundary
from fusile._fusion.evaluation import check_dtype
from fusile._fusion.layout import Shape
from fusile._numpy import creation
from fusile._primitives import checks, random_bits
from fusile._runtime import Engine, submitting

Size: TypeAlias = int | Sequence[int] | None

_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class GeneratorState:
    def __init__(self, seed: Any) -> None:
        self.restart(seed)

    def restart(self, seed: Any) -> None:
        if isinstance(seed, Array):
            seed = seed.tolist()
        elif isinstance(seed, np.random.Generator | np.random.BitGenerator):
            seed = np.random.default_rng(seed).integers(2**63, size=2).tolist()
        seeds = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
        key = int(seeds.generate_state(1, np.uint64)[0])
        if recording := boundary.current():
            recording.note_seeding(self)
        with _lock:
            self.seeds, self.key, self.draws = seeds, key, 0
            self._owed: Callable[[], int] | None = None
            # A generator that a replayed function seeds gives the same numbers at every call.
            self.born = None if seed is None else recording

    def reseed(self, seed: Any) -> None:
        """`restart`, which a replayed function repeats in its turn among the draws."""
        recording = boundary.current()
        if recording is None or recording is self.born:
            return self.restart(seed)
        recording.note_seeding(self)
        seeds = None if seed is None else GeneratorState(seed).seeds
        if seeds is not None:
            self.seeds = seeds  # for a `spawn` that follows in the function, which does not wait for the run
        numbers = {} if seeds is None else seed_numbers(seeds)

        def take_nothing() -> tuple[()]:
            nonlocal seeds
            self.restart(seeds)
            seeds = np.random.SeedSequence(**numbers) if numbers else None  # spawning changes the one in use
            return ()

        recording.supply(arguments.engine_of(None), take_nothing, 0)

    def take(self) -> tuple[int, int]:
        self.catch_up()
        with _lock:
            self.draws += 1
            return self.key, self.draws - 1

    def lend(self) -> tuple[int, int]:
        self.catch_up()
        with _lock:
            self._owed = _being_launched
            return self.key, self.draws

    def owe(self, count: Callable[[], int]) -> None:
        self._owed = count

    def catch_up(self) -> None:
        while owed := self._owed:
            count = owed()
            with submitting, _lock:  # a run holds the first from `lend` to `owe`
                if self._owed is _being_launched:
                    return
                if self._owed is owed:
                    self.draws, self._owed = self.draws + count, None

    def spawn(self, count: int) -> list[GeneratorState]:
        with _lock:
            seeds = self.seeds.spawn(count)
        children = [GeneratorState(each) for each in seeds]
        for child in children:
            child.born = self.born
        return children

    def numbers(self) -> dict[str, Any]:
        """All of the state, as JSON can hold it. This is a stored format."""
        self._refuse_replay("read")
        self.catch_up()
        with _lock:
            return {"seeds": seed_numbers(self.seeds), "key": self.key, "draws": self.draws}

    def go_to(self, numbers: dict[str, Any]) -> None:
        self._refuse_replay("set")
        found = np.random.SeedSequence(**numbers["seeds"]), int(numbers["key"]), int(numbers["draws"])
        with _lock:
            self.seeds, self.key, self.draws = found
            self._owed = None

    @classmethod
    def at(cls, numbers: dict[str, Any]) -> GeneratorState:
        state = cls(0)
        state.go_to(numbers)
        return state

    def _refuse_replay(self, action: str) -> None:
        recording = boundary.current()
        if recording and (recording is not self.born or recording.has_drawn_in_loop(self)):
            raise RuntimeError(
                f"fs.jit: a generator's state cannot be {action} inside the function, since a replay would "
                "not repeat that. Do it outside, or use seed or spawn."
            )


def _being_launched() -> int:
    return 0


def seed_numbers(seeds: np.random.SeedSequence) -> dict[str, Any]:
    """The keywords that make `seeds` again, as integers and lists of them."""
    return {name: _integers(value) for name, value in seeds.state.items()}


def _integers(value: Any) -> Any:
    return [_integers(part) for part in value] if np.iterable(value) else int(value)


class Draws(NamedTuple):
    """The arrays that one call of a generator's method draws, all of one shape."""

    name: str
    state: GeneratorState
    engine: Engine
    shape: Shape

    def __call__(
        self, sampler: Callable[..., Scalar], dtype: DType, *parameters: Any, result: DType | None = None
    ) -> Array:
        """The sampler computes in `dtype`, and gives that or `result`. A count stays an integer."""
        engine, shape = self.engine, self.shape
        check_dtype(engine, dtype)
        creation.check_fits(self.name, engine, shape, position_type(math.prod(shape)))
        given = []
        for parameter in parameters:
            x = creation.operand(self.name, parameter, engine)
            given.append(x if x.dtype.kind == "i" and dtype.kind == "f" else x.astype(dtype, copy=False))
            taping.refuse_tracked(given[-1], self.name)
        words = boundary.draw_words(engine, self.state)
        like = Result(shape, dtype if result is None else result, engine)
        return random_bits.draw(Sample(sampler, dtype), words, like, *given)


# Parameters


def floating(name: str, dtype: Any) -> DType:
    found = dt.canonical(dtype)
    if found is not dt.float32 and found is not dt.float64:
        raise TypeError(f"{name}: dtype must be float32 or float64, not {found}. Use astype on the result.")
    return found


def number(value: Any, dtype: DType = dt.float64) -> Any:
    """A real parameter: a Python float, or an array of `dtype` on the host or on a device."""
    if isinstance(value, int | float):
        return float(value)
    found: Any = value if type(value) is Array else creation.on_a_device(value, None)
    found = host_data.as_numpy("random", value) if found is None else found
    if found.dtype.kind == "c":
        raise TypeError(f"a distribution's parameters must be real, not {found.dtype}")
    return found.astype(dtype, copy=False) if found.shape or type(found) is Array else float(found)


def unless(wrong: Any, message: str, value: Any, error: type[Exception] = ValueError) -> Any:
    """`value`, or an error if any of `wrong` holds. A device reports that when the result is read."""
    if type(wrong) is not Array:
        if wrong is not False and np.any(wrong):
            raise error(message)
        return value
    x = creation.operand("random", value, wrong._value.engine)
    return checks.unless(wrong, error, message, x)


def positive(name: str, label: str, value: Any, dtype: DType = dt.float64) -> Any:
    x = number(value, dtype)
    return unless(x <= 0, f"{name}: {label} must be positive{_but(x)}", x)


def not_negative(name: str, label: str, value: Any, dtype: DType = dt.float64) -> Any:
    x = number(value, dtype)
    return unless(x < 0, f"{name}: {label} must not be negative{_but(x)}", x)


def within(name: str, label: str, value: Any, most: float = 1) -> Any:
    x = number(value)
    return unless((x < 0) | (x > most) | (x != x), f"{name}: {label} must be from 0 to {most}{_but(x)}", x)


def _but(x: Any) -> str:
    return f", but is {x}" if isinstance(x, float) else ""
