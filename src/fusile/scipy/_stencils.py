"""Weighted sums over sliding windows, which filters and convolutions share."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

import fusile as fs
from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._core import host_data
from fusile._core.array import Array
from fusile._core.elementwise import apply
from fusile._numpy import creation
from fusile._numpy.contractions import summed_product
from fusile._numpy.windows import sliding_window_view
from fusile._primitives.convolution import convolution
from fusile._primitives.convolution.form import Form
from fusile._primitives.windows import Sliding

#: Weights that are on the host stay there, and travel as a kernel's arguments.
Weights: TypeAlias = Array | np.ndarray[Any, Any]

#: A kernel combines up to so many neighbours. With more rows than that a CPU stops fetching them ahead.
MOST_TERMS = 50

#: For this many results, a pass for each `MOST_TERMS` takes longer than the Python that writes it out.
LARGE = 1 << 18

#: A reduction of up to so many fuses. Beyond that, a convolution's kernel is 7 to 15 times as fast on a CPU.
_UNROLLED = 16


def as_weights(name: str, weights: Any) -> Weights:
    holds_arrays = any(type(leaf) is Array for leaf in fs.tree.leaves(weights))
    return creation.operand(name, weights) if holds_arrays else host_data.as_numpy(name, weights)


def folded(combine: Callable[[Array, Array], Array], terms: Iterable[Array], width: int = 1) -> Array:
    """Combines terms in order, each of which reads `width` neighbours.

    They should be made one by one: a graph that outgrew a kernel would store every term that it held.
    """
    rest = iter(terms)
    total = next(rest)
    for number, term in enumerate(rest, start=1):
        if number % (MOST_TERMS // width) == 0:
            fs.eval(total)
        total = combine(total, term)
    return total


def correlated(name: str, x: Array, weights: Weights, skips_zeros: bool = False) -> Array:
    """The sum of each whole window of `x` times `weights`, of the same rank, in the dtype of `x`.

    With `skips_zeros`, an infinity or a NaN under a weight of 0 is left out.
    """
    shape = [n - k + 1 for n, k in zip(x.shape, weights.shape, strict=True)]
    if 0 in shape:
        return creation.zeros_like(x, shape=shape)
    windows, weights = sliding_window_view(x, weights.shape), weights.astype(x.dtype, copy=False)
    if not isinstance(weights, Array):
        skips_zeros = skips_zeros and not weights.all()
        count = np.count_nonzero(weights) if skips_zeros else weights.size
        # A convolution's kernel cannot skip zeros, and gains on a line of weights only across long rows.
        is_along_rows = weights.size in weights.shape and (weights.shape[-1] > 1 or shape[-1] < MOST_TERMS)
        is_awkward = (skips_zeros or is_along_rows) and math.prod(shape) >= LARGE
        if count and (count <= MOST_TERMS or is_awkward) and x.dtype not in dt.HALVES:
            terms = (windows[..., *at] * w for at, w in np.ndenumerate(weights) if w or not skips_zeros)
            return folded(operator.add, terms)
    factors, axes = creation.operand(name, weights, x._value.engine), tuple(range(x.ndim, 2 * x.ndim))
    if skips_zeros:
        return apply(ops.chain, factors, windows).sum(axes)
    if dt.kind(x.dtype) != "f" or factors.size <= _UNROLLED:
        return summed_product(windows, factors, axes)
    ones, zeros = (1,) * x.ndim, (0,) * x.ndim
    form = Form("output", Sliding(factors.shape, ones, ones, zeros, zeros), 1, zeros)
    return convolution(form, x[None, None], factors[None, None]).reshape(shape)
