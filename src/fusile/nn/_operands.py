"""What the layers share: checking sizes and inputs, drawing weights, and float32 for half precision."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any

import numpy as np

import fusile as fs
from fusile import Array
from fusile import _dtypes as dt
from fusile._numpy import creation

_ARRAYS = (Array, np.ndarray)

#: Set while `load` makes a model. The first weights that it replaces are then never computed.
leaves_weights_pending = ContextVar("leaves_weights_pending", default=False)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, _ARRAYS)


def is_floating(leaf: Any) -> bool:
    return isinstance(leaf, _ARRAYS) and (leaf.dtype.kind in "fc" or leaf.dtype == dt.bfloat16)


def as_array(x: Any, beside: Array | None = None) -> Array:
    """`x`, uploaded to the device of `beside` if it is on the host."""
    return (
        x if isinstance(x, Array) else creation.asarray(x, device=None if beside is None else beside.device)
    )


def as_floating(x: Any) -> Array:
    x = as_array(x)
    return x if is_floating(x) else x.astype(dt.float32)


def wide_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dt.float32 if dtype.itemsize == 2 else dtype


def widened(x: Array) -> Array:
    """A floating array in at least float32. The conversion fuses, so it costs no memory."""
    return x.astype(dt.float32) if x.dtype.itemsize == 2 else x


def converted(x: Array, dtype: np.dtype[Any]) -> Array:
    """`x.astype(dtype, copy=False)`, but quicker where that is `x`."""
    return x if x.dtype is dtype else x.astype(dtype, copy=False)


@cache
def smallest_normal(dtype: np.dtype[Any]) -> float:
    return float(np.finfo(dtype).smallest_normal)


def layer_input(
    layer: str, x: Any, weight: Array, expected: tuple[Any, ...], hint: Callable[[Any], str] | None = None
) -> Array:
    """`x` in the dtype of the layer's weight, once its shape is checked.

    `expected` holds extents, names that stand for any extent, and perhaps a leading `...`.
    `hint` gives what to add to the error, from the shape that was found.
    """
    if isinstance(x, tuple) and any(isinstance(part, Array) for part in x):
        raise TypeError(
            f"{layer}: expected an array, got a tuple of {len(x)}. Pick one, such as the "
            "outputs from an LSTM's (outputs, state)."
        )
    if isinstance(x, np.ndarray) and x.dtype == np.float64:  # fewer bytes travel, and the device may lack it
        x = x.astype(weight.dtype, copy=False)
    x = as_array(x, weight)
    if not _fits(x.shape, expected):
        pattern = ", ".join("..." if extent is ... else str(extent) for extent in expected)
        raise ValueError(
            f"{layer}: expected an input of shape ({pattern}) for a weight of shape "
            f"{weight.shape}, got {x.shape}{hint(x.shape) if hint else ''}"
        )
    return x if x.dtype == weight.dtype or x.dtype.kind == "c" else x.astype(weight.dtype)


@lru_cache(maxsize=1024)
def _fits(shape: tuple[int, ...], expected: tuple[Any, ...]) -> bool:
    fixed = expected[1:] if expected[0] is ... else expected
    ranks_agree = len(shape) >= len(fixed) if expected[0] is ... else len(shape) == len(fixed)
    pairs = zip(reversed(fixed), reversed(shape), strict=False)
    return ranks_agree and all(want == got for want, got in pairs if not isinstance(want, str))


def check_sizes(layer: object, **sizes: int) -> None:
    for name, size in sizes.items():
        if not hasattr(size, "__index__"):
            raise TypeError(f"{type(layer).__name__}: {name} must be an integer, not {size!r}")
        if operator.index(size) < 1:
            raise ValueError(f"{type(layer).__name__}: {name} must be at least 1, not {size}")


def check_activation(layer: object, activation: Any) -> None:
    if activation is not None and not callable(activation):
        raise TypeError(
            f"{type(layer).__name__}: activation must be a function, such as fs.nn.relu, not {activation!r}"
        )


def generator(rng: Any) -> Any:
    """`rng` as a generator. It may be one already, or a seed, or None for the default one."""
    return fs.random if rng is None or rng is fs.random else fs.random.default_rng(rng)


def chances(rng: Any, x: Array) -> Array:
    """A float32 in [0, 1) for each element of `x`."""
    with fs.default_device(x.device):
        return generator(rng).random(x.shape, dtype=dt.float32)


def uniform(rng: Any, shape: tuple[int, ...], bound: float, dtype: Any) -> Array:
    """Weights between -bound and bound."""
    return parameter((2 * generator(rng).random(shape, dtype=dt.float32) - 1) * bound, dtype)


def normal(rng: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    return parameter(generator(rng).standard_normal(shape, dtype=dt.float32), dtype)


def filled(size: int, value: float, dtype: Any) -> Array:
    return parameter(fs.full(size, value, dt.float32), dtype)


def parameter(values: Array, dtype: Any) -> Array:
    values = values.astype(dtype)
    if not is_floating(values):
        raise TypeError(f"a layer's dtype must be floating, not {values.dtype}")
    if not leaves_weights_pending.get():
        fs.eval(values)  # left pending, it would give the first step kernels of its own
    return values
