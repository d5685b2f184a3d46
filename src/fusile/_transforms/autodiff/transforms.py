"""`grad`, `value_and_grad`, `vjp` and `jvp`, over trees."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile import _trees, tree
from fusile._core import taping
from fusile._core.array import Array, Mode, own, owner_of
from fusile._core.taping import Record, Tape, Variable
from fusile._fusion.evaluation import pending
from fusile._fusion.graph import Constant, as_view
from fusile._fusion.layout import is_contiguous
from fusile._fusion.operations import cast
from fusile._numpy import creation
from fusile._transforms.autodiff.backward import Cotangents, derive

_ARRAYS = (Array, np.ndarray)
_FLOATS = (float, complex, np.inexact)
_NUMERIC = (*_ARRAYS, *_FLOATS, int, np.integer)


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the gradient of the scalar `f` in its argument `argnums`, or in several.

    A gradient is a tree like its argument, with None for leaves that are not floating arrays, and for
    a model's buffers and frozen layers. With `has_aux`, `f` returns `(value, aux)` and the new function
    `(gradient, aux)`.
    """
    return _differentiated(f, argnums, has_aux, gives_value=False)


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `grad`, but the new function gives `(value, gradient)`, or `((value, aux), gradient)`."""
    return _differentiated(f, argnums, has_aux, gives_value=True)


def of_chosen(
    name: str, f: Callable[..., Any], argnums: int | Sequence[int]
) -> Callable[[tuple[Any, ...], dict[str, Any]], tuple[Callable[..., Any], tuple[Any, ...]]]:
    """From the arguments of a call, it gives `f` as a function of those at `argnums` alone, and those."""
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    are_first = numbers == list(range(len(numbers)))
    may_repeat = len(set(numbers)) < len(numbers) or min(numbers, default=0) < 0
    fewest = max([-number if number < 0 else number + 1 for number in numbers], default=0)

    def choose(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        if len(args) < fewest:
            raise TypeError(f"{name}: argnums is {argnums}, but there are {len(args)} positional arguments")
        if may_repeat and len({number % len(args) for number in numbers}) < len(numbers):
            raise ValueError(f"{name}: argnums is {argnums}, which names an argument twice")

        def chosen(*primals: Any) -> Any:
            if are_first:
                return f(*primals, *args[fewest:], **kwargs)
            merged = list(args)
            for number, primal in zip(numbers, primals, strict=True):
                merged[number] = primal
            return f(*merged, **kwargs)

        return chosen, args[:fewest] if are_first else tuple([args[number] for number in numbers])

    return choose


def _differentiated(
    f: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool, gives_value: bool
) -> Callable[..., Any]:
    choose = of_chosen("grad", f, argnums)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        forward = Forward("grad", *choose(args, kwargs), has_aux)
        forward.value = _loss(forward.value)
        seed = _filled(forward.value, 1)
        if not gives_value:
            del forward.value  # it is pending, and would keep the last layer's output all through the pass
        grads = forward.pull([seed], forward.records)
        if isinstance(argnums, int):
            grads = grads[0]
        if gives_value:
            return (forward.value, forward.aux) if has_aux else forward.value, grads
        return (grads, forward.aux) if has_aux else grads

    return gradient


def _loss(value: Any) -> Array:
    if isinstance(value, float | np.floating):
        value = creation.asarray(value)
    if type(value) is not Array or value.shape or dt.kind(value.dtype) != "f":
        found = (
            f"{value.dtype} of shape {value.shape}" if type(value) is Array else f"a {type(value).__name__}"
        )
        raise TypeError(
            f"grad: the function must return a real scalar, not {found}. "
            "Sum the result, pass has_aux=True for extra results, or use fs.vjp."
        )
    return value


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(f(*primals), pullback)`, and the auxiliary result with `has_aux`.

    The pullback takes a cotangent like the result and gives a tuple of cotangents like the primals.
    """
    forward = Forward("vjp", f, primals, has_aux)
    outputs, structure = _trees.flatten(forward.value)

    def pullback(cotangent: Any) -> Any:
        _trees.refuse_hidden("vjp's pullback", _trees.walk(cotangent), _trees.Use.GRADIENT)
        given = zip(structure.pick(cotangent), outputs, strict=True)
        return forward.pull(
            [_matching("cotangent", g, output) for g, output in given], forward.records.copy()
        )

    return (forward.value, pullback, forward.aux) if has_aux else (forward.value, pullback)


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`(f(*primals), tangent)`: the derivative of `f` along `tangents`. `has_aux` adds a third result."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError(
            "jvp: primals and tangents are tuples, with one entry for each argument of the function"
        )

    forward = Forward("jvp", f, tuple(primals), has_aux)
    given = forward.structure.pick(tuple(tangents))
    directions = [_matching("tangent", v, x) for v, x in zip(given, forward.inputs, strict=True)]
    _refuse_lost_tangents(forward, tuple(primals), given)
    tangent = _trees.flatten(forward.value)[1].build(forward.pushforward()(directions))
    return (forward.value, tangent, forward.aux) if has_aux else (forward.value, tangent)


def _refuse_lost_tangents(forward: Forward, primals: tuple[Any, ...], tangents: list[Any]) -> None:
    """Each tangent must move an array that is differentiated, and a tied array moves in one direction."""
    structure, paths = forward.structure, forward.structure.paths()
    first_places: dict[int, int] = {}

    def name(place: int) -> str:
        return "primals" + "".join(f"[{key!r}]" for key in paths[place])

    leaves = zip(structure.pick(primals), forward.inputs, tangents, structure.within_modules(), strict=True)
    for place, (primal, alias, tangent, is_setting) in enumerate(leaves):
        if alias is not None:
            first = first_places.setdefault(id(alias), place)
            if _differ(tangents[first], tangent):
                raise ValueError(
                    f"jvp: {name(first)} and {name(place)} are one array, but have different tangents. "
                    "Give both places the same tangent, or make one of them a copy."
                )
        elif isinstance(tangent, _NUMERIC) and isinstance(primal, _NUMERIC):
            # Mapping over a tree's floating arrays passes its other leaves on, and those are no tangents.
            is_passed_on = tangent is primal and len(paths[place]) > 1 and not _is_floating(primal)
            could_move = isinstance(primal, _FLOATS) and not is_setting
            if (could_move or not is_passed_on) and _differ(tangent, None):
                raise ValueError(
                    f"jvp: {name(place)} has a tangent, but is not differentiated: only floating arrays are, "
                    "unless they are buffers or frozen. Make it such an array, or pass None as its tangent."
                )


def _differ(a: Any, b: Any) -> bool:
    """Whether two tangents may differ, where None is zero. Unless they are one object, it reads them."""
    if a is b:
        return False
    unequal = (0 if a is None else a) != (0 if b is None else b)
    return taping.is_tracked(a, b) or bool(unequal.any() if isinstance(unequal, _ARRAYS) else unequal)


class Forward:
    """One run of a function, with the records that it leaves."""

    def __init__(self, name: str, f: Callable[..., Any], primals: tuple[Any, ...], has_aux: bool) -> None:
        self.tape = Tape(derive if name == "grad" and not taping.is_under_grad() else None)
        self.inputs: list[Array | None] = []
        self.aux: Any
        self._structures: list[_trees.Structure] = []
        self._lent: list[_trees.LentModules] = []
        try:
            taping.tapes.append(self.tape)  # within the `try`, since Ctrl-C may be raised as it returns
            result = f(*[self._tracked(name, primal) for primal in primals])
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(f"{name}: with has_aux=True the function must return a pair (value, aux)")
            self.value, self.aux = result if has_aux else (result, None)
            outputs = [self.value] if type(self.value) is Array else tree.leaves(self.value)
            self.edges = list(map(taping.edge_to, outputs))
        finally:
            taping.tapes.remove(self.tape)
            self.records, self.tape.records = self.tape.records, []  # results must not keep them alive
            while self._lent:
                self._lent.pop().give_back()
        self.variables: list[Variable | None] = []
        for alias in self.inputs:
            self.variables.append(None if alias is None else alias._variable)
            if alias is not None:
                alias._mode = Mode.WRITABLE

    @property
    def structure(self) -> _trees.Structure:
        return _trees.Structure(tuple, None, tuple(self._structures))

    def _tracked(self, name: str, primal: Any) -> Any:
        """What the function gets. Leaves are tied within an argument, but not across arguments."""
        if type(primal) is Array:
            self._structures.append(_trees.LEAF)
            self.inputs.append(alias := self._alias(primal))
            return primal if alias is None else alias
        primal = _promoted(primal)
        walked = _trees.walk(primal)
        _trees.refuse_hidden(name, walked, _trees.Use.GRADIENT)
        self._structures.append(walked.structure)
        # Frozen leaves and buffers have no alias, so the function gets the caller's own.
        made: dict[int, Array | None] = dict.fromkeys(walked.roles())
        given = []
        for leaf in walked.leaves:
            if id(leaf) not in made:
                made[id(leaf)] = self._alias(leaf)
            self.inputs.append(alias := made[id(leaf)])
            given.append(leaf if alias is None else alias)
        self._lent.append(lent := _trees.LentModules(walked, given))
        return lent.copy

    def _alias(self, leaf: Any) -> Array | None:
        """A pending copy of an argument, which the tape starts from. An outer tape goes on through it."""
        if not isinstance(leaf, _ARRAYS) or leaf.dtype not in taping.DIFFERENTIABLE:
            return None
        x = leaf if type(leaf) is Array else creation.operand("grad", leaf)
        alias = x.copy() if taping.edge_to(x) else taping.detached(x)
        if alias._variable is None:
            alias._variable = Variable(alias, (self.tape,))
        else:
            alias._variable.tapes += (self.tape,)
        alias._mode = Mode.DIFFERENTIATED
        return alias

    def outputs(self) -> list[Array | None]:
        """The leaves of the value that can have a derivative, and None for the others."""
        return [x if type(x) is Array and _is_floating(x) else None for x in tree.leaves(self.value)]

    def pushforward(self) -> Callable[[Sequence[Array | None]], list[Array | None]]:
        """For one call, the map from a tangent of each of the `inputs` to one of each of the `outputs`.

        A pullback is linear, and its own pullback is the pushforward. So each operation has one rule, and a
        custom_vjp works in both modes. Elementwise work on the stand-in cotangent is never launched.
        """

        def pulled(*cotangents: Any) -> list[Array | None]:
            return self.structure.pick(self.pull(cotangents, self.records))

        stand_ins = [None if x is None else _filled(x, 0) for x in self.outputs()]
        transposed = Forward("jvp", pulled, tuple(stand_ins), has_aux=False)

        def push(tangents: Sequence[Array | None]) -> list[Array | None]:
            places = {
                id(x): place for place, x in enumerate(self.inputs) if tangents[place] is not None
            }  # of tied ones, one
            seeds = [
                v if places.get(id(self.inputs[place])) == place else None for place, v in enumerate(tangents)
            ]
            return list(transposed.pull(seeds, transposed.records))

        return push

    def pull(self, seeds: Sequence[Array | None], records: list[Record]) -> Any:
        """The cotangents of the primals, for a cotangent of each leaf of the value. It uses up `records`."""
        cotangents = Cotangents()
        for edge, seed in zip(self.edges, seeds, strict=True):
            if edge and seed is not None and self.tape in edge[0].tapes:
                cotangents.add(edge, seed)
        cotangents.pull_back(self.tape, records)

        grads: dict[Variable | None, Array | None] = {None: None}
        claimed = {id(owner_of(seed)) for seed in seeds if seed is not None}
        for x, variable in zip(self.inputs, self.variables, strict=True):
            if x is None or variable in grads:
                continue
            g = cotangents.take(variable)
            if g is None:
                g = _filled(x, 0)
            elif (owner := id(owner_of(g))) in claimed or (g._base is not None and not _is_whole(g)):
                g = g.copy()  # each gradient is an array of its own, in C order
            else:
                claimed.add(owner)
            grads[variable] = g
        found = map(grads.get, self.variables)
        return tuple([next(found) if each is _trees.LEAF else each.build(found) for each in self._structures])


def _promoted(primal: Any) -> Any:
    """A bare Python float is differentiated. Inside a tree it is a setting, such as a layer's epsilon."""
    return creation.operand("grad", primal) if isinstance(primal, _FLOATS) else primal


def _is_floating(leaf: Any) -> bool:
    return isinstance(leaf, _ARRAYS) and leaf.dtype in taping.DIFFERENTIABLE


def _filled(like: Array, number: int) -> Array:
    dtype = like.dtype
    return own(pending(like._value.engine, cast(dtype), (Constant(number, dtype),), dtype, like.shape))


def _is_whole(g: Array) -> bool:
    """Whether a view shows all of its owner, in C order."""
    view = as_view(g._value)
    return g._mode is Mode.WRITABLE and g.size == owner_of(g).size and is_contiguous(view.shape, view.strides)


def _matching(what: str, given: Any, primal: Any) -> Array | None:
    if given is None or not _is_floating(primal):
        return None
    value = given if type(given) is Array else creation.asarray(given, primal.dtype, device=primal.device)
    if value.dtype in dt.COMPLEX and primal.dtype not in dt.COMPLEX:
        raise TypeError(f"a {what} of dtype {value.dtype} does not match its array, of dtype {primal.dtype}")
    if value.shape != primal.shape:
        raise ValueError(f"a {what} of shape {value.shape} does not match its array, of shape {primal.shape}")
    return creation.operand(what, value, primal._value.engine)
