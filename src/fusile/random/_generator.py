"""The generators, and their methods that pick and rearrange elements."""

from __future__ import annotations

import copy
import math
import operator
from typing import Any, Self

import numpy as np

import fusile as fs
from fusile import _dtypes as dt
from fusile._algorithms import samplers
from fusile._core import arguments, transfer
from fusile._core.array import Array
from fusile._numpy import assignment, creation, scans, sorting
from fusile._primitives import gather_scatter
from fusile.random._distributions import Distributions
from fusile.random._draws import Draws, GeneratorState, Size, unless, within

__all__ = ["Generator", "RandomState", "default_rng"]

#: A sample without replacement sorts the whole population, unless that is this many times larger.
_SPARSE = 64


class Generator(Distributions):
    """A stream of random arrays, with the methods of `numpy.random.Generator`. Make one with `default_rng`.

    Draws go to the device of their parameters, or to the default one. Threads may share a generator.
    """

    def __init__(self, seed: Any = None) -> None:
        self._state = GeneratorState(seed)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(Philox4x32-10)"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_state": self._state.numbers()}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        state = attributes["_state"]
        if not isinstance(state, dict):  # version 0.1.0 pickled an object
            state = vars(state) | {"seeds": state.seeds.state}
        vars(self).update(attributes, _state=GeneratorState.at(state))

    def get_state(self) -> Self:
        """A copy that goes on from here. `set_state` takes it, and `fs.nn.save` and pickle store it."""
        return copy.copy(self)

    def set_state(self, state: Generator) -> None:
        """Goes on from where the generator `state` is, which is left as it is."""
        if not isinstance(state, Generator):
            raise TypeError(f"set_state: expected a generator, as get_state gives, not {state!r:.60}")
        self._state.go_to(state._state.numbers())

    def spawn(self, n_children: int) -> list[Self]:
        """New generators, independent of this one and of each other."""
        children = [object.__new__(type(self)) for _ in range(n_children)]
        for child, state in zip(children, self._state.spawn(len(children)), strict=True):
            child._state = state
        return children

    def permutation(self, x: Any, axis: int = 0) -> Any:
        """A copy of `x` with its slices along `axis` in random order. A number stands for `arange(x)`.

        Strings and other objects stay on the host, in a NumPy array.
        """
        x = _population("permutation", x)
        if isinstance(x, np.ndarray):
            along = arguments.as_axis("permutation", axis, x.ndim)
            return x.take(transfer.peek(self.permutation(x.shape[along]), "permutation"), along)
        if isinstance(x, int):
            return _shuffled(self._draws("permutation", max(x, 0))).astype(dt.int64)
        along = arguments.as_axis("permutation", axis, x.ndim)
        return gather_scatter.take(x, _shuffled(self._beside("permutation", x, x.shape[along])), along)

    def shuffle(self, x: Any, axis: int = 0) -> None:
        """Puts the slices along `axis` of an array, or the items of a list, in random order in place."""
        if type(x) is Array:
            if not x.shape:
                raise TypeError("shuffle: a 0-d array has nothing to shuffle")
            x[...] = self.permutation(x, axis)
        elif isinstance(x, np.ndarray):
            x[...] = x.take(fs.to_numpy(self.permutation(x.shape[axis])), axis)
        elif axis:
            raise NotImplementedError(f"shuffle: a {type(x).__name__} has no axis {axis}")
        else:
            x[:] = [x[i] for i in fs.to_numpy(self.permutation(len(x)))]

    def permuted(self, x: Any, *, axis: int | None = None, out: Array | None = None) -> Array:
        """A copy with each line along `axis` in a random order of its own, or with all elements shuffled."""
        x = creation.operand("permuted", x)
        lines = x.reshape(x.size) if axis is None else fs.moveaxis(x, axis, -1)
        lines = sorting.reordered(lines, _shuffled(self._beside("permuted", x, lines.shape)))
        result = lines.reshape(x.shape) if axis is None else fs.moveaxis(lines, -1, axis).copy()
        return assignment.store_result("permuted", out, result)

    def choice(
        self,
        a: Any,
        size: Size = None,
        replace: bool = True,
        p: Any = None,
        axis: int = 0,
        shuffle: bool = True,
    ) -> Any:
        """A sample of the slices of `a` along `axis`, or of `arange(a)`, with chances `p` or equal ones.

        It is in random order, whether or not `shuffle` demands that. Strings and other objects stay on the
        host, in a NumPy array.
        """
        a = _population("choice", a)
        if isinstance(a, np.ndarray):
            along = arguments.as_axis("choice", axis, a.ndim)
            return a.take(transfer.peek(self.choice(a.shape[along], size, replace, p), "choice"), along)
        x = None if isinstance(a, int) else a
        along = 0 if x is None else arguments.as_axis("choice", axis, x.ndim)
        population = a if x is None else x.shape[along]
        draw = self._beside("choice", p if x is None else x, size)
        count = math.prod(draw.shape)
        if count and not 0 < population <= 2**63:
            raise ValueError(f"choice: cannot take a sample from a population of {population}")
        if not replace and count > max(population, 0):
            raise ValueError(
                f"choice: cannot take {count} from a population of {population} with replace=False"
            )
        if not count:
            picks = fs.empty(draw.shape, dt.int64, device=draw.engine.device)
        elif p is not None:
            picks = _weighted(draw, _chances(p, population, 0 if replace else count), replace)
        else:
            picks = (
                draw(samplers.up_to, dt.uint64, population - 1) if replace else _distinct(draw, population)
            )
        picks = picks.astype(dt.int64)
        if x is not None:
            return gather_scatter.take(x, picks, along)
        return picks[()] if size is None else picks

    def _beside(self, name: str, x: Any, size: Size) -> Draws:
        """Draws on the device of `x`, if that is an array."""
        draw = self._draws(name, size)
        return draw._replace(engine=x._value.engine) if type(x) is Array else draw


def _population(name: str, given: Any) -> Any:
    """A count, an array, or a NumPy array of items that no device can hold."""
    found: Any = given if type(given) is Array else creation.on_a_device(given, None)
    found = np.asarray(given) if found is None else found
    if not found.ndim:
        return operator.index(given)
    return found if type(found) is Array or found.dtype.kind in "OSUMm" else creation.operand(name, given)


def _shuffled(draw: Draws) -> Array:
    """A permutation along the last axis: the order of keys so wide that ties are too rare to matter."""
    return sorting.order_of(draw(samplers.word, dt.uint64))


def _distinct(draw: Draws, population: int) -> Array:
    count = math.prod(draw.shape)
    plenty = 2 * count + 64
    if population < _SPARSE * plenty:
        return _shuffled(draw._replace(shape=(population,)))[:count].reshape(draw.shape)
    # The first distinct ones of plenty. The chance that there are too few of those is below 2**-200.
    picks = draw._replace(shape=(plenty,))(samplers.up_to, dt.uint64, population - 1)
    order = sorting.order_of(picks)
    earliest = gather_scatter.take(order, fs.searchsorted(gather_scatter.take(picks, order), picks))
    is_repeat = earliest != fs.arange(plenty, device=picks.device)
    return gather_scatter.take(picks, sorting.order_of(is_repeat)[:count].reshape(draw.shape))


def _chances(p: Any, population: int, needed: int) -> Any:
    given = getattr(p, "dtype", dt.float64)
    tolerance = math.sqrt(fs.finfo(given if given.kind == "f" else dt.float64).eps)
    p = within("choice", "p", p, 1 + tolerance)
    if np.shape(p) != (population,):
        raise ValueError(f"choice: p has shape {np.shape(p)}, but the population is {population}")
    p = unless(abs(p.sum() - 1) > tolerance, "choice: the chances p do not add up to 1", p)
    return unless((p > 0).sum() < needed, "choice: p has too few entries above 0 for replace=False", p)


def _weighted(draw: Draws, p: Any, replace: bool) -> Array:
    p = creation.operand("choice", p, draw.engine)
    if replace:
        # A parallel sum may step by a rounding error where a chance is 0, which must never be picked.
        bounds = scans.scan("maximum", fs.where(p > 0, fs.cumsum(p), 0), 0)
        return fs.searchsorted(bounds / bounds[-1], draw(samplers.uniform, dt.float64), side="right")
    # The order in which exponential clocks with these rates ring. Scaled up, no rate overflows its time.
    times = draw._replace(shape=p.shape)(samplers.exponential, dt.float64) / (abs(p) * 2.0**100)
    return sorting.order_of(times)[: math.prod(draw.shape)].reshape(draw.shape)


class RandomState(Generator):
    """A generator that also has NumPy's older method names, as the default generator does."""

    def seed(self, seed: Any = None) -> None:
        """Starts over, from `seed` or from the system's entropy."""
        self._state.reseed(seed)

    def rand(self, *shape: int) -> Array:
        """Uniform in [0, 1)."""
        return self.random(shape or None)

    def randn(self, *shape: int) -> Array:
        """Normal with mean 0 and deviation 1."""
        return self.standard_normal(shape or None)

    def randint(self, low: Any, high: Any = None, size: Size = None, dtype: Any = dt.int64) -> Array:
        """Integers from `low` up to `high`, or from 0 up to `low`."""
        return self.integers(low, high, size, dtype)

    def random_integers(self, low: Any, high: Any = None, size: Size = None) -> Array:
        """Integers from `low` to `high`, or from 1 to `low`, with both ends."""
        low, high = (1, low) if high is None else (low, high)
        return self.integers(low, high, size, endpoint=True)

    def random_sample(self, size: Size = None) -> Array:
        """Uniform in [0, 1)."""
        return self.random(size)

    def _width(self, width: Any) -> Any:
        return width  # the older `uniform` takes its ends in either order


def default_rng(seed: Any = None) -> Generator:
    """A new generator, or `seed` itself if it is one.

    A seed is an integer, a sequence of them, a `SeedSequence`, or one of NumPy's generators. None takes the
    system's entropy. One seed gives the same numbers on every device.
    """
    return seed if isinstance(seed, Generator) else Generator(seed)
