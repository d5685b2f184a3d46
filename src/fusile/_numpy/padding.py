"""`pad`. Axes are padded one after another, and a leading edge is the trailing edge of the reversed array."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._core import arguments
from fusile._core.array import Array
from fusile._numpy import creation, ranges, reductions
from fusile._numpy.joining import concat
from fusile._numpy.quantiles import median
from fusile._numpy.ufuncs import rint
from fusile._numpy.views import broadcast_to, moveaxis
from fusile._primitives.write import finished

__all__ = ["pad"]

_STATISTICS: dict[str, Any] = {
    "median": median,
    "maximum": reductions.max,
    "minimum": reductions.min,
    "mean": reductions.mean,
}

#: Each mode's keyword, and its default.
_OPTIONS: dict[str, tuple[str | None, Any]] = {
    "constant": ("constant_values", 0),
    "empty": (None, 0),
    "edge": (None, None),
    "wrap": (None, None),
    "linear_ramp": ("end_values", 0),
    **dict.fromkeys(["reflect", "symmetric"], ("reflect_type", "even")),
    **dict.fromkeys(_STATISTICS, ("stat_length", None)),
}


def pad(
    array: Any,
    pad_width: Any,
    mode: str = "constant",
    *,
    constant_values: Any = ...,
    end_values: Any = ...,
    stat_length: Any = ...,
    reflect_type: Any = ...,
) -> Array:
    """`array` with `pad_width` more elements before and after each axis.

    The modes are NumPy's, with its keywords: "constant" (`constant_values`), "edge", "wrap", "reflect" and
    "symmetric" (`reflect_type`), "linear_ramp" (`end_values`), "maximum", "minimum", "mean" and "median"
    (`stat_length`), and "empty".
    """
    x = creation.operand("pad", array)
    if mode not in _OPTIONS:
        raise ValueError(f"pad: mode {mode!r} is not supported. The modes are {', '.join(_OPTIONS)}.")
    keyword, default = _OPTIONS[mode]
    named = {
        "constant_values": constant_values,
        "end_values": end_values,
        "stat_length": stat_length,
        "reflect_type": reflect_type,
    }
    given = {name: value for name, value in named.items() if value is not ...}
    if unknown := given.keys() - {keyword}:
        raise ValueError(f"pad: mode {mode!r} does not take {', '.join(sorted(unknown))}")
    widths, options = _widths(pad_width, x.ndim), _pairs(given.get(keyword or "", default), x.ndim)
    shape = [before + n + after for n, (before, after) in zip(x.shape, widths, strict=True)]
    creation.checked_request("pad", shape, x.dtype, x.device)
    if mode in ("constant", "empty") and x.ndim and all(v is options[0][0] for pair in options for v in pair):
        return _framed(x, shape, widths, options[0][0])

    result = x
    for axis, ((before, after), (first, last)) in enumerate(zip(widths, options, strict=True)):
        if not before and not after:
            continue
        if not x.shape[axis] and mode != "constant":
            raise ValueError(
                f"pad: axis {axis} of shape {x.shape} is empty, so mode {mode!r} cannot extend it"
            )
        rows = moveaxis(result, axis, 0)
        leading = [run[::-1] for run in _continued(rows[::-1], before, mode, first)[::-1]]
        parts = [*leading, rows, *_continued(rows, after, mode, last)]
        result = concat([moveaxis(part, 0, axis) for part in parts], axis)
    return x.copy() if result is x else result


def _framed(x: Array, shape: list[int], widths: list[tuple[int, int]], value: Any) -> Array:
    """Two launches, however many axes there are."""
    result = creation.full_like(x, value, shape=shape)
    result[tuple(slice(before, before + n) for n, (before, _) in zip(x.shape, widths, strict=True))] = x
    return finished(result)


def _pairs(value: Any, ndim: int) -> list[tuple[Any, Any]]:
    """A value for before and one for after each axis, from as few as were given."""
    if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
        return [(value, value)] * ndim
    try:
        return [(before, after) for before, after in np.broadcast_to(np.asarray(value), (ndim, 2)).tolist()]
    except ValueError:
        raise ValueError(
            f"pad: {value} does not give a pair (before, after) for each of {ndim} axes"
        ) from None


def _widths(pad_width: Any, ndim: int) -> list[tuple[int, int]]:
    if isinstance(pad_width, dict):
        by_axis = {arguments.as_axis("pad", axis, ndim): width for axis, width in pad_width.items()}
        pad_width = [_pairs(by_axis.get(axis, 0), 1)[0] for axis in range(ndim)]
    pairs = [arguments.integers("pad", pair) for pair in _pairs(pad_width, ndim)]
    if any(min(pair) < 0 for pair in pairs):
        raise ValueError(f"pad: the widths {pad_width} include a negative one. Use a slice to crop.")
    return [(before, after) for before, after in pairs]


def _continued(rows: Array, count: int, mode: str, option: Any) -> list[Array]:
    """Runs of rows, `count` in all, that follow the last of `rows`."""
    shape = (count, *rows.shape[1:])
    if not count:
        return []
    if mode == "constant":
        return [creation.full_like(rows, option, shape=shape)]
    if mode == "linear_ramp":
        return [ranges.linspace(option, rows[-1], count, endpoint=False, dtype=rows.dtype)[::-1]]
    if mode in _STATISTICS:
        return [broadcast_to(_statistic(rows, mode, option), shape)]
    if option not in (None, "even", "odd"):
        raise ValueError(f'pad: reflect_type is "even" or "odd", not {option!r}')
    if mode == "edge" or len(rows) == 1:
        return [broadcast_to(rows[-1:], shape)]

    runs: list[Array] = []
    skipped = int(mode == "reflect")
    for source in itertools.cycle([rows] if mode == "wrap" else [rows[::-1], rows]):
        run = source[skipped : skipped + count]
        if option == "odd":  # mirrored in value as well, about the row that it follows
            change = run - source[0]
            run = (runs[-1] if runs else rows)[-1] + (change if len(runs) % 2 else -change)
        runs.append(run)
        count -= len(run)
        if not count:
            break
    return runs


def _statistic(rows: Array, mode: str, length: int | None) -> Array:
    if length is not None and length <= 0:
        raise ValueError(f"pad: stat_length must be positive, not {length}")
    value = _STATISTICS[mode](rows if length is None else rows[-length:], axis=0)
    is_fraction = dt.kind(rows.dtype) in "iu" and value.dtype is not rows.dtype
    return (rint(value) if is_fraction else value).astype(rows.dtype, copy=False)
