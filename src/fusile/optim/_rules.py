"""The rules by which one parameter takes a step."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import fusile as fs
from fusile import Array
from fusile.nn._operands import smallest_normal
from fusile.optim._optimizer import Rule, Settings, require


@dataclasses.dataclass(frozen=True)
class SGD(Rule):
    """Gradient descent: velocity = momentum * velocity + g, and p -= lr * velocity."""

    momentum: float = 0.0
    _: dataclasses.KW_ONLY
    nesterov: bool = False
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        require(self, "lr", self.lr)
        require(self, "momentum", self.momentum, below=1)
        require(self, "weight_decay", self.weight_decay)
        if self.nesterov and not self.momentum:
            raise ValueError("SGD: nesterov=True needs a momentum")

    def _slot_names(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def _settings(self) -> Settings:
        return float(self.momentum), bool(self.nesterov), float(self.weight_decay)

    @staticmethod
    def _moved(settings: Settings, p: Array, g: Array, slots: list[Array], *scalars: Array) -> list[Array]:
        (momentum, nesterov, weight_decay), (rate,) = settings, scalars
        if weight_decay:
            g = g + weight_decay * p
        if not momentum:
            return [p - rate * g]
        velocity = momentum * slots[0] + g
        return [p - rate * (g + momentum * velocity if nesterov else velocity), velocity]


@dataclasses.dataclass(frozen=True)
class Adam(Rule):
    """Steps along the running mean of the gradient, divided by its running root mean square."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        require(self, "lr", self.lr)
        require(self, "eps", self.eps)
        for beta in self.betas:
            require(self, "betas", beta, below=1)

    def _slot_names(self) -> tuple[str, ...]:
        return "mean", "square"

    def _settings(self) -> Settings:
        return *map(float, self.betas), float(self.eps)

    @staticmethod
    def _scalars(settings: Settings, rate: Array, step: Array) -> tuple[Array, ...]:
        # This is 1 - beta**step, which as written would lose four of float32's seven digits.
        first, second = (-fs.expm1(step * (math.log(beta) if beta else -math.inf)) for beta in settings[:2])
        return rate, rate / first, 1 / fs.sqrt(second)

    @staticmethod
    def _moved(settings: Settings, p: Array, g: Array, slots: list[Array], *scalars: Array) -> list[Array]:
        (beta1, beta2, eps), (mean, square), (_, unbiased_rate, unbias) = settings, slots, scalars
        mean = beta1 * mean + (1 - beta1) * g
        size, old = (abs(g), square.real) if g.dtype.kind == "c" else (g, square)
        # A kernel would take these roots in float64, which some devices lack.
        weights = beta2, 1 - beta2, beta2**0.5, (1 - beta2) ** 0.5
        root, square = _running_square(old, size, weights, smallest_normal(old.dtype))
        p = p - unbiased_rate * (mean / (root * unbias + eps))
        return [p, mean, square if size is g else square.astype(g.dtype)]


@fs.elementwise
def _running_square(old: Any, g: Any, weights: tuple[float, ...], smallest: Any) -> Any:
    """The new root mean square, and what is stored: its square, or minus itself if that does not fit."""
    keep, take, keep_root, take_root = weights
    square = keep * old + take * g * g
    if old >= 0 and smallest <= square < math.inf:
        return math.sqrt(square), square
    root = math.hypot(keep_root * (math.sqrt(old) if old > 0 else -old), take_root * g)
    square = root * root
    return root, square if root == 0 or smallest <= square < math.inf else -root


@dataclasses.dataclass(frozen=True)
class AdamW(Adam):
    """Adam that also shrinks each parameter by lr * weight_decay, apart from the gradient."""

    weight_decay: float = dataclasses.field(default=0.01, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "weight_decay", self.weight_decay)

    def _settings(self) -> Settings:
        return *super()._settings(), float(self.weight_decay)

    @staticmethod
    def _moved(settings: Settings, p: Array, g: Array, slots: list[Array], *scalars: Array) -> list[Array]:
        return Adam._moved(settings[:-1], p - scalars[0] * settings[-1] * p, g, slots, *scalars)
