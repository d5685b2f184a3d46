"""Recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import fusile as fs
from fusile import Array
from fusile import _dtypes as dt
from fusile._core import filling, taping
from fusile._core.primitive import Primitive, Result, Saved, bind
from fusile._core.recipes import repeatable
from fusile._primitives.concat import concat
from fusile.nn._activations import sigmoid
from fusile.nn._module import Module
from fusile.nn._operands import (
    as_array,
    check_sizes,
    converted,
    generator,
    layer_input,
    uniform,
    wide_dtype,
    widened,
)


class LSTM(Module):
    """A long short-term memory. Its weights hold the input, forget, cell and output gates side by side.

    Input (..., time, n_in), output (..., time, n_hidden) with the last state. Parameters: `input_weight`
    (n_in, 4 * n_hidden), `hidden_weight` (n_hidden, 4 * n_hidden) and `bias` (4 * n_hidden,).
    """

    def __init__(self, n_in: int, n_hidden: int, *, dtype: Any = np.float32, rng: Any = None) -> None:
        check_sizes(self, n_in=n_in, n_hidden=n_hidden)
        rng, bound = generator(rng), 1 / math.sqrt(n_hidden)
        self.input_weight = uniform(rng, (n_in, 4 * n_hidden), bound, dtype)
        self.hidden_weight = uniform(rng, (n_hidden, 4 * n_hidden), bound, dtype)
        self.bias = uniform(rng, (4 * n_hidden,), bound, dtype)

    def __call__(self, x: Any, state: tuple[Any, Any] | None = None) -> tuple[Array, tuple[Array, Array]]:
        """The outputs and the last state.

        A state is a pair (h, c) of shape (..., n_hidden), and starts as zeros. The cell `c` is a running
        sum, so it stays in at least float32.
        """
        x = layer_input(type(self).__name__, x, self.input_weight, (..., "time", len(self.input_weight)))
        h, c = (part[..., None, :] for part in self._start(x, state))  # each step has a time axis of 1
        outputs = []
        for drive in bind(_steps, x @ self.input_weight + self.bias):  # one product for all steps
            gates = _gates(drive, h, self.hidden_weight)
            c = _next_cell(gates, c)
            h = _next_output(gates, c)
            outputs.append(h)
        return concat(outputs or [h[..., :0, :]], x.ndim - 2), (h[..., 0, :], c[..., 0, :])

    def _start(self, x: Array, state: tuple[Any, Any] | None) -> tuple[Array, Array]:
        shape = (*x.shape[:-2], len(self.hidden_weight))
        zeros = fs.zeros(shape, x.dtype, device=x.device)
        h, c = (zeros, zeros) if state is None else (as_array(part, x) for part in state)
        if h.shape != shape or c.shape != shape:
            raise ValueError(
                f"LSTM: an input of shape {x.shape} needs a state of two arrays of shape {shape}, "
                f"got {h.shape} and {c.shape}"
            )
        return h.astype(x.dtype, copy=False), c.astype(wide_dtype(x.dtype), copy=False)


class GRU(Module):
    """A gated recurrent unit. Its weights hold the reset, update and new gates side by side.

    Input (..., time, n_in), output (..., time, n_hidden) with the last state. Parameters: `input_weight`
    (n_in, 3 * n_hidden), `hidden_weight` (n_hidden, 3 * n_hidden), and `input_bias` and `hidden_bias`, each
    (3 * n_hidden,).
    """

    def __init__(self, n_in: int, n_hidden: int, *, dtype: Any = np.float32, rng: Any = None) -> None:
        check_sizes(self, n_in=n_in, n_hidden=n_hidden)
        rng, bound = generator(rng), 1 / math.sqrt(n_hidden)
        self.input_weight = uniform(rng, (n_in, 3 * n_hidden), bound, dtype)
        self.hidden_weight = uniform(rng, (n_hidden, 3 * n_hidden), bound, dtype)
        self.input_bias = uniform(rng, (3 * n_hidden,), bound, dtype)
        self.hidden_bias = uniform(rng, (3 * n_hidden,), bound, dtype)

    def __call__(self, x: Any, state: Any = None) -> tuple[Array, Array]:
        """The outputs and the last state, which has shape (..., n_hidden) and starts as zeros."""
        x = layer_input(type(self).__name__, x, self.input_weight, (..., "time", len(self.input_weight)))
        shape = (*x.shape[:-2], len(self.hidden_weight))
        h = fs.zeros(shape, x.dtype, device=x.device) if state is None else as_array(state, x)
        if h.shape != shape:
            raise ValueError(
                f"GRU: an input of shape {x.shape} needs a state of shape {shape}, got {h.shape}"
            )
        h, outputs = h.astype(x.dtype)[..., None, :], []
        for drive in bind(_steps, x @ self.input_weight + self.input_bias):
            h = _next_state(drive, _gates(self.hidden_bias, h, self.hidden_weight), h)
            outputs.append(h)
        return concat(outputs or [h[..., :0, :]], x.ndim - 2), h[..., 0, :]


# An LSTM's step is three functions, since a recipe has a gradient for only one result.


@repeatable
def _gates(drive: Array, h: Array, weight: Array) -> Array:
    return drive + h @ weight


@repeatable
def _next_cell(gates: Array, c: Array) -> Array:
    i, f, g, _, c = bind(_parts, widened(gates), c, count=4)
    return sigmoid(f) * c + sigmoid(i) * fs.tanh(g)


@repeatable
def _next_output(gates: Array, c: Array) -> Array:
    *_, o, cell = bind(_parts, widened(gates), c, count=4)
    h = converted(sigmoid(o) * fs.tanh(cell), gates.dtype)
    fs.eval(h, c)  # in one kernel, and so that every step has the same one
    return h


@repeatable
def _next_state(drive: Array, echo: Array, h: Array) -> Array:
    """Of a GRU, from what its input and its state each add to the gates."""
    r, z, n, old = bind(_parts, widened(drive), widened(h), count=3)
    echo_r, echo_z, echo_n, _ = bind(_parts, widened(echo), old, count=3)
    new = fs.tanh(n + sigmoid(r + echo_r) * echo_n)
    h = converted(new + sigmoid(z + echo_z) * (old - new), h.dtype)
    fs.eval(h)
    return h


# Slices would do in place of these two primitives, but the backward pass would add the cotangent of each to
# the whole in a launch of its own.


def _infer_steps(x: Array) -> list[Result]:
    return [Result((*x.shape[:-2], 1, x.shape[-1]), x.dtype)] * x.shape[-2]


def _lower_steps(results: list[Result], x: Array) -> list[Array]:
    x = taping.untracked(x)
    return [x[..., t : t + 1, :].copy() for t in range(len(results))]


def _pull_steps(gs: list[Array | None], wanted: Sequence[bool], saved: Saved) -> list[Array]:
    zeros = fs.zeros_like(next(g for g in gs if g is not None))
    return [concat([zeros if g is None else g for g in gs], zeros.ndim - 2)]


def _infer_parts(gates: Array, c: Array, count: int) -> list[Result]:
    return [Result(c.shape, gates.dtype)] * count + [Result(c.shape, c.dtype)]


def _lower_parts(results: list[Result], gates: Array, c: Array, count: int) -> list[Array]:
    """Each of the gates, and the cell."""
    rows = taping.untracked(gates).reshape(*c.shape[:-1], count, c.shape[-1])
    return [*(rows[..., number, :].copy() for number in range(count)), taping.untracked(c).copy()]


def _pull_parts(
    gs: list[Array | None], wanted: Sequence[bool], saved: Saved, count: int
) -> list[Array | None]:
    fs.eval(gs)  # as in the forward pass; left pending, the cell's would grow from step to step
    total: Any = None
    for number, g in enumerate(gs[:count]):
        if g is not None:
            is_mine = filling.iota(g._value.engine, (count, 1), dt.int32) == number
            total = fs.where(is_mine, g[..., None, :], 0 if total is None else total)
    return [None if total is None else total.reshape(saved.shapes[0]), gs[count]]


_steps = Primitive("steps", _infer_steps, _lower_steps, _pull_steps)
_parts = Primitive("gates and cell", _infer_parts, _lower_parts, _pull_parts, depends_on="shapes")
