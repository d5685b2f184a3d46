"""Recurrent layers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import fusile as fs
from fusile import Array
from fusile.nn._activations import sigmoid
from fusile.nn._module import Module
from fusile.nn._operands import (
    as_array,
    check_sizes,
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
        h, c = self._start(x, state)
        driven = x @ self.input_weight + self.bias  # for all steps at once
        outputs = fs.zeros((*x.shape[:-1], h.shape[-1]), x.dtype, device=x.device)
        for t in range(x.shape[-2]):
            i, f, g, o = fs.split(widened(driven[..., t, :] + h @ self.hidden_weight), 4, axis=-1)
            c = sigmoid(f) * c + sigmoid(i) * fs.tanh(g)
            h = (sigmoid(o) * fs.tanh(c)).astype(x.dtype, copy=False)
            fs.eval(h, c)  # in one kernel, and so that every step has the same one
            outputs[..., t, :] = h
        return outputs, (h, c)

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
