"""Optimizers, learning-rate schedules and gradient clipping.

An optimizer holds only its settings. All that changes is in the state, as arrays, so a step has the same
kernels and the same `fs.jit` signature every time, and `fs.nn.save` can store it.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import fusile as fs
import fusile.nn  # ahead of its own module, or a thread that imports it takes their locks in the other order
from fusile import Array, _stored_names, _trees, tree
from fusile._core.recipes import repeatable
from fusile.nn._magnitudes import scaled_norm
from fusile.nn._operands import as_array, converted, is_floating, smallest_normal, wide_dtype, widened

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "State",
    "clip_by_global_norm",
    "clip_by_value",
    "cosine_decay",
    "exponential_decay",
    "global_norm",
    "linear_decay",
]

_Tree = TypeVar("_Tree")

#: Takes the number of steps done so far, as a floating 0-d array, and gives the learning rate.
_Schedule: TypeAlias = Callable[[Any], Array]
_Slots: TypeAlias = dict[str, Array]
_Settings: TypeAlias = tuple[Any, ...]


class State(NamedTuple):
    """What an optimizer carries from one step to the next."""

    step: Array  #: how many updates were made
    slots: dict[str, _Slots]  #: by the dotted name of each parameter


@dataclasses.dataclass(frozen=True)
class _Optimizer(abc.ABC):
    lr: float | Array | _Schedule = 1e-3

    @abc.abstractmethod
    def _slot_names(self) -> tuple[str, ...]:
        """What is kept for each parameter. It starts as zeros."""

    @abc.abstractmethod
    def _settings(self) -> _Settings:
        """The numbers that the two rules below take. To be repeatable, those depend on nothing else."""

    @staticmethod
    @abc.abstractmethod
    def _moved(settings: _Settings, p: Array, g: Array, slots: list[Array], *scalars: Array) -> list[Array]:
        """A parameter and its slots after one step, all in at least float32."""

    @staticmethod
    def _scalars(settings: _Settings, rate: Array, step: Array) -> tuple[Array, ...]:
        """What `_moved` needs that is the same for all parameters. The first step is number 1."""
        return (rate,)

    def init(self, model: Any) -> State:
        """The state before the first step. Half-precision parameters get a float32 master copy in it."""
        walked = _trees.walk(model)
        _trees.refuse_hidden(f"{type(self).__name__}.init", walked, _trees.Use.GRADIENT)
        parameters = _parameters(walked, walked.named())
        if not parameters:
            advice = "Make a parameter of a number with fs.asarray."
            raise TypeError(
                f"{type(self).__name__}.init: there are no floating arrays to train in {model!r:.60}. "
                + ("All are frozen or buffers." if any(map(is_floating, walked.leaves)) else advice)
            )
        slots: dict[str, _Slots] = {}
        for name, p in parameters.items():
            slots[name] = {slot: fs.zeros_like(widened(p)) for slot in self._slot_names()}
            if p.dtype != wide_dtype(p.dtype):
                slots[name]["master"] = widened(p)
        device = next(iter(parameters.values())).device
        state = State(_storable(fs.zeros((), fs.int32, device=device)), slots)
        fs.eval(state)
        return state

    def update(self, model: _Tree, grads: Any, state: State) -> tuple[_Tree, State]:
        """The model and the state after one step. The arguments are left as they are.

        Buffers, frozen layers and leaves whose gradient is None are passed on untouched. If that is all
        of them, it raises.
        """
        if not isinstance(state, State):
            raise TypeError(
                f"{type(self).__name__}.update: takes (model, grads, state), with a state from init, "
                f"but the third is of type {type(state).__name__}"
            )
        walked = _trees.walk(model)
        _trees.refuse_hidden(f"{type(self).__name__}.update", walked, _trees.Use.GRADIENT)
        leaves = walked.named()
        given, slots = _trees.walk(grads), dict(state.slots)
        is_alike = given.structure == walked.structure
        gradients = dict(zip(leaves, given.leaves, strict=True)) if is_alike else given.named()
        names, settings = self._slot_names(), self._settings()
        scalars: dict[Any, tuple[Array, ...]] = {}
        moved: dict[int, Array] = {}
        made = [_storable(state.step + 1)]
        for name, p in _parameters(walked, leaves).items():
            if name not in gradients:
                raise self._misfit(
                    f"the gradients have no {name!r}. Take them with respect to this model, or if it is no "
                    "parameter, name it in its Module's buffers."
                )
            if (g := gradients[name]) is None:
                continue
            kind = p._value.engine, p.dtype
            if kind not in scalars:
                scalars[kind] = self._shared(settings, state.step.to_device(p.device), wide_dtype(p.dtype))
            kept = slots.get(name)
            old = None if kept is None else list(map(kept.get, names))
            try:
                new = _stepped(self._moved, settings, p, g, old, kept and kept.get("master"), scalars[kind])
            except _Misfit as misfit:
                raise self._misfit(str(misfit).format(name=repr(name))) from None
            moved[id(leaves[name])], slots[name] = (
                new[0],
                dict(zip((*names, "master"), new[1:], strict=False)),
            )
            made += new
        if not moved:
            raise self._misfit(
                "there is nothing to train: no parameter has a gradient. "
                "Is the whole model frozen, or are all gradients None?"
            )

        fs.eval(*made)  # together, so that parameters share kernels and no graph reaches into the next step
        return walked.structure.build([moved.get(id(leaf), leaf) for leaf in walked.leaves]), State(
            made[0], slots
        )

    def _shared(self, settings: _Settings, done: Array, dtype: Any) -> tuple[Array, ...]:
        rate = self.lr(done.astype(dtype)) if callable(self.lr) else self.lr
        scalars = _scalars_at(self._scalars, settings, fs.asarray(rate, dtype, device=done.device), done)
        fs.eval(*scalars)  # or each element of each parameter would compute them
        return scalars

    def _misfit(self, complaint: str) -> ValueError:
        return ValueError(f"{type(self).__name__}.update: {complaint}")

    def _require(self, name: str, value: Any, below: float = math.inf) -> None:
        if _is_schedule(value):
            if name != "lr":
                raise TypeError(
                    f"{type(self).__name__}: only lr can be a schedule, and {name} must be a number"
                )
        elif not (isinstance(value, int | float) or hasattr(value, "shape")):
            raise TypeError(
                f"{type(self).__name__}: {name} must be a number, not {value!r:.60}. "
                "The model goes to init and update."
            )
        if isinstance(value, numbers.Real) and not 0 <= float(value) < below:
            raise ValueError(f"{type(self).__name__}: {name} must be in [0, {below}), not {value}")


class _Misfit(Exception):
    """Its message has a place for the parameter's name."""


@repeatable
def _scalars_at(rule: Any, settings: _Settings, rate: Array, done: Array) -> tuple[Array, ...]:
    return rule(settings, rate, done.astype(rate.dtype) + 1)


@repeatable
def _stepped(
    rule: Any, settings: _Settings, p: Array, g: Any, slots: Any, master: Any, scalars: tuple[Array, ...]
) -> list[Array]:
    """A parameter, its slots, and in half precision its master copy, after one step."""
    g = as_array(g, p)
    if g.shape != p.shape:
        raise _Misfit(f"{{name}} has shape {p.shape}, but its gradient has {g.shape}")
    if slots is None or any(slot is None or slot.shape != p.shape for slot in slots):
        raise _Misfit(
            f"the state has nothing for {{name}} of shape {p.shape}. "
            "Call init again after changing the optimizer or the model, or unfreezing a layer. "
            "If it is no parameter, name it in its Module's buffers."
        )
    dtype = wide_dtype(p.dtype)
    g = converted(g.conj(), dtype)  # the loss rises fastest along the conjugate
    wide, *slots = rule(settings, p if dtype is p.dtype else _resumed(p, master), g, slots, *scalars)
    masters = [] if wide.dtype is p.dtype else [wide]
    return [_storable(x) for x in (converted(wide, p.dtype), *slots, *masters)]


def _is_schedule(value: Any) -> bool:
    return callable(value) and not isinstance(value, fs.nn.Module)


def _parameters(walked: _trees.Walk, leaves: dict[str, Any]) -> dict[str, Array]:
    """The leaves that are trained. A tied one is listed once, under its first name."""
    passed = set(walked.roles())
    parameters = {}
    for name, leaf in leaves.items():
        if is_floating(leaf) and id(leaf) not in passed:
            passed.add(id(leaf))
            parameters[name] = as_array(leaf)
    return parameters


def _storable(x: Array) -> Array:
    """Arithmetic on 0-d arrays gives scalars, which `fs.jit` tells from the arrays of the first step."""
    return x if x.ndim else x[...]


def _resumed(p: Array, master: Array | None) -> Array:
    """The master copy keeps steps that half precision would round away, unless `p` was changed by hand."""
    return widened(p) if master is None else fs.where(master.astype(p.dtype) == p, master, widened(p))


@dataclasses.dataclass(frozen=True)
class SGD(_Optimizer):
    """Gradient descent: velocity = momentum * velocity + g, and p -= lr * velocity."""

    momentum: float = 0.0
    _: dataclasses.KW_ONLY
    nesterov: bool = False
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        self._require("lr", self.lr)
        self._require("momentum", self.momentum, below=1)
        self._require("weight_decay", self.weight_decay)
        if self.nesterov and not self.momentum:
            raise ValueError("SGD: nesterov=True needs a momentum")

    def _slot_names(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def _settings(self) -> _Settings:
        return float(self.momentum), bool(self.nesterov), float(self.weight_decay)

    @staticmethod
    def _moved(settings: _Settings, p: Array, g: Array, slots: list[Array], *scalars: Array) -> list[Array]:
        (momentum, nesterov, weight_decay), (rate,) = settings, scalars
        if weight_decay:
            g = g + weight_decay * p
        if not momentum:
            return [p - rate * g]
        velocity = momentum * slots[0] + g
        return [p - rate * (g + momentum * velocity if nesterov else velocity), velocity]


@dataclasses.dataclass(frozen=True)
class Adam(_Optimizer):
    """Steps along the running mean of the gradient, divided by its running root mean square."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        self._require("lr", self.lr)
        self._require("eps", self.eps)
        for beta in self.betas:
            self._require("betas", beta, below=1)

    def _slot_names(self) -> tuple[str, ...]:
        return "mean", "square"

    def _settings(self) -> _Settings:
        return *map(float, self.betas), float(self.eps)

    @staticmethod
    def _scalars(settings: _Settings, rate: Array, step: Array) -> tuple[Array, ...]:
        # This is 1 - beta**step, which as written would lose four of float32's seven digits.
        first, second = (-fs.expm1(step * (math.log(beta) if beta else -math.inf)) for beta in settings[:2])
        return rate, rate / first, 1 / fs.sqrt(second)

    @staticmethod
    def _moved(settings: _Settings, p: Array, g: Array, slots: list[Array], *scalars: Array) -> list[Array]:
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
        self._require("weight_decay", self.weight_decay)

    def _settings(self) -> _Settings:
        return *super()._settings(), float(self.weight_decay)

    @staticmethod
    def _moved(settings: _Settings, p: Array, g: Array, slots: list[Array], *scalars: Array) -> list[Array]:
        return Adam._moved(settings[:-1], p - scalars[0] * settings[-1] * p, g, slots, *scalars)


# Schedules


class _Made:
    """A schedule of this module. It is pickled as the call that made it."""

    def __init__(self, rate: _Schedule, call: Callable[[], _Schedule]) -> None:
        self._rate, self._call = rate, call

    def __call__(self, step: Any) -> Array:
        return self._rate(step)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call, ()


def cosine_decay(peak: float, steps: int, *, warmup: int = 0, final: float = 0.0) -> _Schedule:
    """Rises in a line to `peak` over `warmup` steps, then falls along half a cosine to `final` at `steps`."""
    return _decay(cosine_decay, _half_cosine, peak, steps, warmup, final)


def linear_decay(peak: float, steps: int, *, warmup: int = 0, final: float = 0.0) -> _Schedule:
    """Rises in a line to `peak` over `warmup` steps, then falls in a line to `final` at `steps`."""
    return _decay(linear_decay, _line, peak, steps, warmup, final)


def exponential_decay(initial: float, steps: int, factor: float, *, staircase: bool = False) -> _Schedule:
    """Shrinks by `factor` every `steps` steps: smoothly, or all at once with `staircase`."""
    if steps < 1 or factor <= 0:
        raise ValueError(f"exponential_decay: needs steps >= 1 and factor > 0, got {steps} and {factor}")
    call = functools.partial(exponential_decay, initial, steps, factor, staircase=staircase)
    return _Made(functools.partial(_exponential, initial, steps, factor, staircase), call)


def _decay(maker: Any, curve: _Schedule, peak: float, steps: int, warmup: int, final: float) -> _Schedule:
    if not 0 <= warmup < steps:
        raise ValueError(
            f"{maker.__name__}: needs 0 <= warmup < steps, got warmup={warmup} and steps={steps}"
        )
    call = functools.partial(maker, peak, steps, warmup=warmup, final=final)
    return _Made(functools.partial(_warmed_up, curve, peak, steps, warmup, final), call)


# Pickles of version 0.1.0 call the four functions below, with these arguments.


def _warmed_up(curve: _Schedule, peak: float, steps: int, warmup: int, final: float, step: Any) -> Array:
    step = as_array(step)
    progress = fs.minimum((step - warmup) / (steps - warmup), 1)
    return fs.where(
        step < warmup, peak * (step + 1) / max(warmup, 1), final + (peak - final) * curve(progress)
    )


def _half_cosine(progress: Array) -> Array:
    return 0.5 + 0.5 * fs.cos(math.pi * progress)


def _line(progress: Array) -> Array:
    return 1 - progress


def _exponential(initial: float, steps: int, factor: float, staircase: bool, step: Any) -> Array:
    periods = as_array(step) / steps
    return initial * factor ** (fs.floor(periods) if staircase else periods)


# Clipping


def global_norm(grads: Any) -> Array:
    """The Euclidean norm of all floating leaves together, in at least float32. Tied leaves count once."""
    norm, scale = _scaled_global_norm(grads)
    return norm / scale


def _scaled_global_norm(grads: Any) -> tuple[Array, Array]:
    distinct = {id(g): as_array(g) for g in tree.leaves(grads) if is_floating(g)}
    return scaled_norm(list(distinct.values()) or [fs.zeros((), fs.float32)])


def clip_by_global_norm(grads: _Tree, max_norm: float) -> _Tree:
    """The gradients, scaled down together if their `global_norm` is above `max_norm`."""
    if not max_norm > 0:
        raise ValueError(f"clip_by_global_norm: max_norm must be positive, not {max_norm}")
    norm, scale = _scaled_global_norm(grads)
    fits = norm / scale <= float(max_norm)
    # Two factors, since the norm may overflow, and their product underflow.
    first, second = fs.where(fits, 1, scale), fs.where(fits, 1, float(max_norm) / norm)
    fs.eval(first, second)
    return _map_floating(lambda g: (widened(g) * first * second).astype(g.dtype, copy=False), grads)


def clip_by_value(grads: _Tree, limit: float) -> _Tree:
    """The gradients with each element, or each part of a complex one, brought within [-limit, limit]."""
    if not limit > 0:
        raise ValueError(f"clip_by_value: limit must be positive, not {limit}")

    def clipped(g: Array) -> Array:
        if g.dtype.kind == "c":
            return clipped(g.real) + 1j * clipped(g.imag)
        return fs.minimum(fs.maximum(g, -float(limit)), float(limit))

    return _map_floating(clipped, grads)


def _map_floating(f: Callable[[Array], Array], grads: _Tree) -> _Tree:
    return tree.map(lambda g: f(as_array(g)) if is_floating(g) else g, grads)


def __dir__() -> list[str]:
    return __all__


_stored_names.publish(__name__, globals(), __all__)
