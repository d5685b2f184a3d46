"""What all optimizers share: finding a model's parameters, keeping their state, and launching a step."""

from __future__ import annotations

import abc
import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import fusile as fs
from fusile import Array, _missing, _trees
from fusile import _dtypes as dt
from fusile._core.recipes import repeatable
from fusile.nn._operands import as_array, converted, is_floating, wide_dtype, widened
from fusile.optim._schedules import Schedule

_Tree = TypeVar("_Tree")

_Slots: TypeAlias = dict[str, Array]
Settings: TypeAlias = tuple[Any, ...]


class State(NamedTuple):
    """What an optimizer carries from one step to the next."""

    step: Array  #: how many updates were made
    slots: dict[str, _Slots]  #: by the dotted name of each parameter


@_missing.advising(_missing.OPTIMIZER_METHODS)
class Optimizer(abc.ABC):
    @abc.abstractmethod
    def _rules(self, leaves: dict[str, Any], parameters: Collection[str]) -> dict[str, Rule]:
        """The rule for each of the named parameters, which are among the leaves."""

    def init(self, model: Any) -> State:
        """The state before the first step. Half-precision parameters get a float32 master copy in it."""
        found = Parameters.of(self, "init", model).required(self)
        slots: dict[str, _Slots] = {}
        for name, rule in self._rules(found.leaves, found.arrays).items():
            p = found.arrays[name]
            slots[name] = {slot: fs.zeros_like(widened(p)) for slot in rule._slot_names()}
            if p.dtype != wide_dtype(p.dtype):
                slots[name]["master"] = widened(p)
        state = State(found.counter(), slots)
        fs.eval(state)
        return state

    def update(self, model: _Tree, grads: Any, state: State) -> tuple[_Tree, State]:
        """The model and the state after one step. The arguments are left as they are.

        Buffers, frozen layers and leaves whose gradient is None are passed on untouched. If that is all
        of them, it raises.
        """
        check_state(self, "update", "(model, grads, state)", state, State)
        return self._update(model, grads, state, None)

    def _update(self, model: _Tree, grads: Any, state: State, go: Array | None) -> tuple[_Tree, State]:
        """Where `go` is false, all keeps its value."""
        found, given = Parameters.of(self, "update", model), _trees.walk(grads)
        is_alike = given.structure == found.walked.structure
        gradients = dict(zip(found.leaves, given.leaves, strict=True)) if is_alike else given.named()
        slots, moved = dict(state.slots), dict[str, Array]()
        shared: dict[Any, tuple[tuple[str, ...], Settings, tuple[Array, ...]]] = {}
        made = [storable(state.step + (1 if go is None else go))]
        for name, rule in self._rules(found.leaves, found.arrays).items():
            if name not in gradients:
                raise self._misfit(
                    f"the gradients have no {name!r}. Take them with respect to this model, or if it is no "
                    "parameter, name it in its Module's buffers."
                )
            if (g := gradients[name]) is None:
                continue
            p = found.arrays[name]
            if (kind := (id(rule), p._value.engine, p.dtype)) not in shared:
                shared[kind] = rule._shared(state.step.to_device(p.device), wide_dtype(p.dtype))
            names, settings, scalars = shared[kind]
            kept = slots.get(name)
            old, master = (None, None) if kept is None else (list(map(kept.get, names)), kept.get("master"))
            try:
                new = _stepped(rule._moved, settings, p, g, old, master, scalars, go)
            except _Misfit as misfit:
                raise self._misfit(str(misfit).format(name=repr(name))) from None
            moved[name], slots[name] = new[0], dict(zip((*names, "master"), new[1:], strict=False))
            made += new
        if not moved:
            raise self._misfit(
                "there is nothing to train: no parameter has a gradient. "
                "Is the whole model frozen, or are all gradients None?"
            )

        fs.eval(*made)  # together, so that parameters share kernels and no graph reaches into the next step
        return found.replaced(moved), State(made[0], slots)

    def _misfit(self, complaint: str) -> ValueError:
        return ValueError(f"{type(self).__name__}.update: {complaint}")


@dataclasses.dataclass(frozen=True)
class Rule(Optimizer):
    """An optimizer that treats all parameters alike."""

    lr: float | Array | Schedule = 1e-3

    @abc.abstractmethod
    def _slot_names(self) -> tuple[str, ...]:
        """What is kept for each parameter. It starts as zeros."""

    @abc.abstractmethod
    def _settings(self) -> Settings:
        """The numbers that the two rules below take. To be repeatable, those depend on nothing else."""

    @staticmethod
    @abc.abstractmethod
    def _moved(settings: Settings, p: Array, g: Array, slots: list[Array], *scalars: Array) -> list[Array]:
        """A parameter and its slots after one step, all in at least float32."""

    @staticmethod
    def _scalars(settings: Settings, rate: Array, step: Array) -> tuple[Array, ...]:
        """What `_moved` needs that is the same for all parameters. The first step is number 1."""
        return (rate,)

    def _rules(self, leaves: dict[str, Any], parameters: Collection[str]) -> dict[str, Rule]:
        return dict.fromkeys(parameters, self)

    def _shared(self, done: Array, dtype: Any) -> tuple[tuple[str, ...], Settings, tuple[Array, ...]]:
        """The names of the slots, the settings and the scalars of one step."""
        rate, settings = self.lr(done.astype(dtype)) if callable(self.lr) else self.lr, self._settings()
        scalars = _scalars_at(self._scalars, settings, fs.asarray(rate, dtype, device=done.device), done)
        fs.eval(*scalars)  # or each element of each parameter would compute them
        return self._slot_names(), settings, scalars


class Grouped(Optimizer):
    """Another optimizer for some parameters, such as one with its own rate or with no weight decay.

    The keys of `groups` choose arrays as for `fs.tree.split`. A parameter goes to the first group that
    chooses it, or else to `default`.
    """

    def __init__(self, default: Rule, groups: Mapping[Any, Rule]) -> None:
        if not isinstance(groups, Mapping) or not all(
            isinstance(x, Rule) for x in (default, *groups.values())
        ):
            raise TypeError(
                "Grouped: takes an SGD, Adam or AdamW, and a dict of those by pattern, "
                "as in Grouped(AdamW(1e-3), {'*.bias': Adam(1e-3)})"
            )
        self.default, self.groups = default, tuple(groups.items())

    def __repr__(self) -> str:
        return f"Grouped({self.default}, {dict(self.groups)})"

    def _rules(self, leaves: dict[str, Any], parameters: Collection[str]) -> dict[str, Rule]:
        rules: dict[int, Rule] = {}
        for where, rule in reversed(self.groups):
            rules |= dict.fromkeys(_trees.chosen("Grouped", leaves, where), rule)
        return {name: rules.get(id(leaves[name]), self.default) for name in parameters}


class Parameters(NamedTuple):
    """A model, taken apart."""

    walked: _trees.Walk
    leaves: dict[str, Any]
    arrays: dict[str, Array]  #: the leaves that are trained. A tied one is listed once, under its first name

    @staticmethod
    def of(owner: object, method: str, model: Any) -> Parameters:
        walked = _trees.walk(model)
        _trees.refuse_hidden(f"{type(owner).__name__}.{method}", walked, _trees.Use.GRADIENT)
        leaves, passed, arrays = walked.named(), set(walked.roles()), {}
        for name, leaf in leaves.items():
            if is_floating(leaf) and id(leaf) not in passed:
                passed.add(id(leaf))
                arrays[name] = as_array(leaf)
        return Parameters(walked, leaves, arrays)

    def required(self, owner: object) -> Parameters:
        if not self.arrays:
            advice = "Make a parameter of a number with fs.asarray."
            raise TypeError(
                f"{type(owner).__name__}.init: there are no floating arrays to train in "
                f"{self.walked.tree!r:.60}. "
                + ("All are frozen or buffers." if any(map(is_floating, self.walked.leaves)) else advice)
            )
        return self

    def counter(self) -> Array:
        """A zero on the model's device."""
        return storable(fs.zeros((), dt.int32, device=next(iter(self.arrays.values())).device))

    def replaced(self, arrays: dict[str, Array]) -> Any:
        """The model with other arrays for some parameters."""
        new = {id(self.leaves[name]): x for name, x in arrays.items()}
        return self.walked.structure.build([new.get(id(leaf), leaf) for leaf in self.walked.leaves])


class _Misfit(Exception):
    """Its message has a place for the parameter's name."""


@repeatable
def _scalars_at(rule: Any, settings: Settings, rate: Array, done: Array) -> tuple[Array, ...]:
    return rule(settings, rate, done.astype(rate.dtype) + 1)


@repeatable
def _stepped(
    rule: Any, settings: Settings, p: Array, g: Any, slots: Any, master: Any, scalars: Any, go: Array | None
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
    start = p if dtype is p.dtype else _resumed(p, master)
    moved = rule(settings, start, g, slots, *scalars)
    if go is not None:
        moved = [fs.where(go, new, old) for new, old in zip(moved, (start, *slots), strict=True)]
    wide, *slots = moved
    masters = [] if wide.dtype is p.dtype else [wide]
    return [storable(x) for x in (converted(wide, p.dtype), *slots, *masters)]


def _resumed(p: Array, master: Array | None) -> Array:
    """The master copy keeps steps that half precision would round away, unless `p` was changed by hand."""
    return widened(p) if master is None else fs.where(master.astype(p.dtype) == p, master, widened(p))


def storable(x: Array) -> Array:
    """Arithmetic on 0-d arrays gives scalars, which `fs.jit` tells from the arrays of the first step."""
    return x if x.ndim else x[...]


# Checks


def require(owner: object, name: str, value: Any, below: float = math.inf) -> None:
    kind = type(owner).__name__
    if callable(value) and not isinstance(value, fs.nn.Module):
        if name != "lr":
            raise TypeError(f"{kind}: only lr can be a schedule, and {name} must be a number")
    elif not (isinstance(value, int | float) or hasattr(value, "shape")):
        raise TypeError(
            f"{kind}: {name} must be a number, not {value!r:.60}. "
            "The model goes to init and update, and optim.Grouped gives parameters their own settings."
        )
    if isinstance(value, numbers.Real) and not 0 <= float(value) < below:
        raise ValueError(f"{kind}: {name} must be in [0, {below}), not {value}")


def check_state(owner: object, method: str, parameters: str, state: Any, expected: type) -> None:
    if not isinstance(state, expected):
        raise TypeError(
            f"{type(owner).__name__}.{method}: takes {parameters}, with a state from init, "
            f"but that is of type {type(state).__name__}"
        )
