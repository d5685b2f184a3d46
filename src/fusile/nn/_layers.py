"""The basic layers. One with weights computes in their dtype, and converts its input to it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

import fusile as fs
from fusile import Array
from fusile._core.recipes import repeatable
from fusile.nn._module import Module
from fusile.nn._operands import (
    as_array,
    chances,
    check_activation,
    check_sizes,
    filled,
    layer_input,
    normal,
    uniform,
)

Activation: TypeAlias = Callable[[Array], Array] | None


class Dense(Module):
    """activation(x @ weight + bias).

    Input (..., n_in), output (..., n_out). Parameters: `weight` (n_in, n_out) and `bias` (n_out,).
    """

    def __init__(
        self,
        n_in: int,
        n_out: int,
        activation: Activation = None,
        *,
        bias: bool = True,
        dtype: Any = np.float32,
        rng: Any = None,
    ) -> None:
        check_activation(self, activation)
        check_sizes(self, n_in=n_in, n_out=n_out)
        self.weight = uniform(rng, (n_in, n_out), math.sqrt(6 / (n_in + n_out)), dtype)
        self.bias = filled(n_out, 0, dtype) if bias else None
        self.activation = activation

    def __call__(self, x: Any) -> Array:
        y = _affine(type(self).__name__, x, self.weight, self.bias)
        return y if self.activation is None else self.activation(y)


@repeatable
def _affine(layer: str, x: Any, weight: Array, bias: Array | None) -> Array:
    y = layer_input(layer, x, weight, (..., weight.shape[0])) @ weight
    return y if bias is None else y + bias


class Chain(Module):
    """Layers and plain functions, applied one after the other. It indexes and slices like a list.

    Input as for the first layer, output as from the last. Parameters: those of `layers`.
    """

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        for number, layer in enumerate(layers):
            if not callable(layer):
                raise TypeError(f"Chain: layer {number} is a {type(layer).__name__}, which cannot be called")
        self.layers = list(layers)

    def __call__(self, x: Any) -> Any:
        for number, layer in enumerate(self.layers):
            try:
                x = layer(x)
            except Exception as error:
                error.add_note(f"in layer {number} of a {type(self).__name__}")
                raise
        return x

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __getitem__(self, index: int | slice) -> Any:
        return Chain(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __setitem__(self, index: int, layer: Callable[[Any], Any]) -> None:
        self.layers[index] = layer

    def _shown(self) -> Iterable[tuple[str, Any]]:
        return [("", layer) for layer in self.layers]


class Flatten(Module):
    """Joins all axes but the first.

    Input (batch, ...), output (batch, features). Parameters: none.
    """

    def __call__(self, x: Any) -> Array:
        return _flattened(x)


@repeatable
def _flattened(x: Any) -> Array:
    x = as_array(x)
    if not x.ndim:
        raise TypeError("Flatten: expected an input of shape (batch, ...), got ()")
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))


class Embedding(Module):
    """A table of `count` vectors, which integers look up.

    Input (...), output (..., size). Parameters: `weight` (count, size).
    """

    def __init__(self, count: int, size: int, *, dtype: Any = np.float32, rng: Any = None) -> None:
        check_sizes(self, count=count, size=size)
        self.weight = normal(rng, (count, size), dtype)

    def __call__(self, indices: Any) -> Array:
        indices = as_array(indices, self.weight)
        if indices.dtype.kind not in "iu":
            raise TypeError(f"Embedding: expected integers, got {indices.dtype} of shape {indices.shape}")
        return self.weight[indices]


class Dropout(Module):
    """In training, zeroes each element with probability `rate`, and scales the others to keep the mean.

    Input of any shape, output of the same. Parameters: none.
    """

    def __init__(self, rate: float, *, rng: Any = None) -> None:
        self.rate = checked_rate("Dropout: rate", rate)
        self.rng = None if rng is None else fs.random.default_rng(rng)

    def __call__(self, x: Any) -> Array:
        x = as_array(x)
        return dropped(x, self.rate, self.rng) if self.training and self.rate else x


def checked_rate(subject: str, rate: float) -> float:
    if not 0 <= rate < 1:
        raise ValueError(f"{subject} must be in [0, 1), not {rate}")
    return float(rate)


def dropped(x: Array, rate: float, rng: Any) -> Array:
    return fs.where(chances(rng, x) >= rate, x * (1 / (1 - rate)), 0)
