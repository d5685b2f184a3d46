"""Rotary positions. Turning queries and keys by their positions makes a score depend on their distance."""

from __future__ import annotations

from typing import Any

import fusile as fs
from fusile import Array
from fusile import _dtypes as dt
from fusile._core import arguments, filling
from fusile._core.recipes import repeatable
from fusile.nn._operands import as_array, as_floating, converted, wide_dtype, widened


@repeatable
def rotary_angles(positions: Any, width: int, base: float = 10000.0) -> Array:
    """positions * base ** (-2 * i / width) for each pair i, of shape (..., width / 2).

    They are in float32, unless the positions are float64.
    """
    if width < 2 or width % 2 or not base > 0:
        raise ValueError(f"rotary_angles: needs an even width and a positive base, got {width} and {base}")
    positions = widened(as_floating(positions))
    pairs = filling.iota(positions._value.engine, (int(width) // 2,), positions.dtype)
    return positions[..., None] / float(base) ** (2 * pairs / int(width))


@repeatable
def rotary(x: Any, cos: Any, sin: Any, *, interleaved: bool = False) -> Array:
    """Turns each pair of features by an angle, whose `cos` and `sin` broadcast to (..., width / 2).

    Feature i pairs with i + width / 2, or if they are `interleaved` 2 * i with 2 * i + 1.
    """
    x = as_floating(x)
    cos, sin = (converted(as_array(each, x), wide_dtype(x.dtype)) for each in (cos, sin))
    shape = (*x.shape[:-1], x.shape[-1] // 2) if x.ndim and x.shape[-1] % 2 == 0 else None
    if shape is None or not all(
        each.ndim and arguments.broadcasts_to(each.shape, shape) for each in (cos, sin)
    ):
        raise ValueError(
            "rotary: needs x (..., width) with an even width, and cos and sin that broadcast to "
            f"(..., width / 2), got {x.shape}, {cos.shape} and {sin.shape}"
        )
    # (a, b) becomes (a, b) * cos + (-b, a) * sin. On an axis of its own, a pair needs no slicing or joining.
    axis = -1 if interleaved else -2
    pairs = widened(x).reshape(*shape[:-1], *((shape[-1], 2) if interleaved else (2, shape[-1])))
    cos, sin = fs.expand_dims(cos, axis), fs.expand_dims(sin, axis)
    is_first = filling.iota(x._value.engine, (2,) if interleaved else (2, 1), dt.int32) == 0
    turned = pairs * cos + fs.flip(pairs, axis) * fs.where(is_first, -sin, sin)
    return converted(turned, x.dtype).reshape(x.shape)
