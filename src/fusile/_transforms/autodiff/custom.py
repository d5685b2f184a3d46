"""Telling autodiff what it cannot work out, or should leave alone."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusile import _trees, tree
from fusile._backends.device_table import Device
from fusile._core import batching, taping
from fusile._core.array import SCALARS, Array, Mode
from fusile._core.primitive import Primitive, Result, Saved, bind
from fusile._fusion import members
from fusile._numpy import creation
from fusile._runtime import Engine
from fusile._stored_names import importable_name
from fusile._transforms.autodiff.transforms import vjp


def stop_gradient(x: Any) -> Any:
    """The tree with the same values, which gradients treat as constants."""
    if type(x) is Array:
        return _untracked(x)
    return tree.map(lambda leaf: _untracked(leaf) if type(leaf) is Array else leaf, x)


def _untracked(x: Array) -> Array:
    copy = taping.detached(x)
    if x._mode in SCALARS:
        copy._mode = Mode.SCALAR
    return copy


class custom_vjp:
    """Gives a function a gradient rule of your own, with `defvjp`.

    Neither the function nor the rule's forward half is differentiated, so they may call kernels and NumPy.
    Arguments at `nondiff_argnums` get no gradient, and are passed to the backward half first.
    """

    def __init__(self, fun: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._function = fun
        self._signature = inspect.signature(fun)
        kinds = [parameter.kind for parameter in self._signature.parameters.values()]
        #: A call with this many arguments needs no binding, which is slow.
        self._positional = (
            None
            if inspect.Parameter.KEYWORD_ONLY in kinds
            else sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
        )
        self._name = getattr(fun, "__name__", repr(fun))
        self._static = tuple(nondiff_argnums)
        self._rule: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """`fwd(*args)` gives `(result, residuals)`; `bwd(residuals, g)` a cotangent for each argument."""
        self._rule = fwd, bwd

    def __reduce__(self) -> str | tuple[Any, ...]:
        return importable_name(self) or (type(self), (self._function, self._static), {"_rule": self._rule})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not taping.tapes or not taping.is_tracked(*tree.leaves((args, kwargs))):
            return self._function(*args, **kwargs)
        if self._rule is None:
            how = "defjvp(rule)" if hasattr(self, "defjvp") else "defvjp(fwd, bwd)"
            raise TypeError(f"{self._name} has no gradient rule yet. Call {self._name}.{how}.")
        if kwargs or len(args) != self._positional:
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                raise TypeError(f"{self._name}: a custom_vjp function takes no keyword-only arguments")
            args = bound.args
        return self._with_rule(args, *self._rule)

    def _with_rule(self, args: tuple[Any, ...], fwd: Callable[..., Any], bwd: Callable[..., Any]) -> Any:
        static = [args[number] for number in self._static]
        for leaf in tree.leaves(static):
            taping.refuse_tracked(leaf, f"{self._name}, at one of its nondiff_argnums,")
        inputs, structure = _trees.flatten(tuple(a for n, a in enumerate(args) if n not in self._static))

        # The innermost gradient uses the rule. Outer ones also need the residuals as functions of the
        # arguments, so for them the forward half is differentiated as it stands.
        *outer, innermost = taping.tapes_of(inputs)
        # Each place gets an array of its own, or a rule that calls `vjp` would count a tied one twice.
        walked = _trees.walk(args)
        lent = _trees.LentModules(walked, [_hidden_from(innermost, leaf) for leaf in walked.leaves])
        hidden = lent.copy
        if walked.structure.links:  # a module that appears twice stays one, so its gradient is taken once
            inputs = _once_each(inputs, [a for n, a in enumerate(hidden) if n not in self._static])
        starts = {tape: len(tape.records) for tape in outer}
        result, residuals = fwd(*hidden)
        lent.give_back()
        made = _trees.walk(result)
        _trees.refuse_hidden(f"the result of {self._name}", made, _trees.Use.GRADIENT)
        leaves = made.leaves
        if not all(
            tape in starts and _follow_from(tree.leaves(hidden), leaves, tape, starts[tape])
            for tape in taping.tapes_of(leaves)
        ):
            raise TypeError(f"{self._name} uses an array that a gradient depends on. Pass it as an argument.")
        residuals = tree.map(taping.save, residuals)
        device = next(x.device for x in inputs if taping.is_tracked(x))
        leaves = [_output(leaf, device) for leaf in leaves]
        outputs = [leaf for leaf in leaves if type(leaf) is Array]
        if members.around():  # what the backward half reads may differ among members whose results are alike
            batches = batching.batches_of(x for x in tree.leaves((static, residuals)) if type(x) is Array)
            outputs = [batching.spread(x, batches) for x in outputs]
        rule = _Rule(
            self._name,
            functools.partial(bwd, *static, residuals),
            structure,
            [x._value.engine if type(x) is Array else None for x in inputs],
            made.structure,
            [creation.zeros_like(leaf) if type(leaf) is Array else None for leaf in leaves],
        )
        tracked = iter(
            bind(_custom, *[x for x in inputs if type(x) is Array], rule=rule, outputs=iter(outputs))
        )
        return made.structure.build([next(tracked) if type(leaf) is Array else leaf for leaf in leaves])


class custom_jvp(custom_vjp):
    """Gives a function a rule for its tangent, with `defjvp`. Gradients use the transpose of that rule."""

    def defjvp(self, jvp: Callable[..., Any]) -> Callable[..., Any]:
        """`jvp(primals, tangents)` gives `(result, tangent)`, and must be linear in the tangents."""
        self.defvjp(functools.partial(_keep_arguments, self), functools.partial(_transposed, jvp))
        return jvp


def _keep_arguments(function: custom_jvp, *args: Any) -> tuple[Any, Any]:
    """An outer gradient goes through the rule again."""
    return function(*args), tuple(arg for n, arg in enumerate(args) if n not in function._static)


def _transposed(jvp: Callable[..., Any], *given: Any) -> Any:
    *static, primals, g = given
    zeros = tree.map(
        lambda x: creation.zeros_like(x) if isinstance(x, Array | np.ndarray) else _zero(x), primals
    )

    def tangent(tangents: Any) -> Any:
        pair = jvp(*static, primals, tangents)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError("a rule that is given to defjvp must return a pair (result, tangent)")
        return pair[1]

    return vjp(tangent, zeros)[1](g)[0]


def _zero(leaf: Any) -> Any:
    return 0 * leaf if isinstance(leaf, int | float | complex | np.number) else leaf


class _Rule(NamedTuple):
    """The backward half of one call. Its lists have None for each leaf that is no array."""

    name: str
    backward: Callable[[Any], Any]
    arguments: _trees.Structure
    engines: list[Engine | None]  #: of the arguments
    result: _trees.Structure
    zeros: list[Array | None]  #: like the result


def _infer(*inputs: Array, rule: _Rule, outputs: Iterator[Array]) -> list[Result]:
    return [Result(zero.shape, zero.dtype, zero._value.engine) for zero in rule.zeros if zero is not None]


def _lower(results: list[Result], *inputs: Array, rule: _Rule, outputs: Iterator[Array]) -> list[Array]:
    """The forward half has made them. They come as an iterator, so that the tape does not keep them."""
    return list(outputs)


def _pullback(
    gs: list[Array | None], wanted: Sequence[bool], saved: Saved, rule: _Rule, outputs: Iterator[Array]
) -> list[Array | None]:
    given = iter(gs)
    filled = [None if zero is None else zero if (g := next(given)) is None else g for zero in rule.zeros]
    copies = [None if g is None else g.copy() for g in filled]  # the rule may write to them
    pulled = rule.backward(rule.result.build(copies))

    subject, count = f"the backward rule of {rule.name}", len(rule.arguments.children)
    if not isinstance(pulled, tuple | list) or len(pulled) != count:
        raise TypeError(f"{subject} must return a tuple of {count} cotangent(s)")
    found: list[Any] = []
    for argument, g in zip(rule.arguments.children, pulled, strict=True):
        found += [None] * len(argument.paths()) if g is None else argument.pick(g)
    of_arrays = [(g, engine) for g, engine in zip(found, rule.engines, strict=True) if engine is not None]
    grads: list[Array | None] = []
    for (g, engine), shape, want in zip(of_arrays, saved.shapes, wanted, strict=True):
        g = creation.operand(rule.name, g, engine).copy() if want and g is not None else None
        if g is not None and g.shape != shape:
            raise ValueError(f"{subject} gave shape {g.shape} for an array of shape {shape}")
        if g is not None and not batching.batches_of([g]) <= members.around():
            raise TypeError(f"{subject} uses an array that fs.vmap maps. Pass it as an argument.")
        grads.append(g)
    return grads


_custom = Primitive("custom_vjp", _infer, _lower, _pullback, depends_on="shapes")


def _once_each(inputs: list[Any], arguments: list[Any]) -> list[Any]:
    """`inputs`, with None wherever an argument repeats one of its own leaves."""
    places = [
        (number, id(leaf)) for number, argument in enumerate(arguments) for leaf in tree.leaves(argument)
    ]
    firsts = {place: i for i, place in reversed(list(enumerate(places)))}
    return [x if firsts[places[i]] == i else None for i, x in enumerate(inputs)]


def _follow_from(inputs: list[Any], outputs: list[Any], tape: taping.Tape, start: int) -> bool:
    """Whether the tape's records from `start` on reach the outputs from the inputs alone."""
    reached: set[Any] = {edge[0] for edge in map(taping.edge_to, inputs) if edge}

    def are_reached(edges: Iterable[taping.Edge | None]) -> bool:
        return all(edge[0] in reached for edge in edges if edge and tape in edge[0].tapes)

    for made, edges, *_ in tape.records[start:]:
        if are_reached(edges):
            reached.update(made if isinstance(made, list) else [made])
    return are_reached(map(taping.edge_to, outputs))


def _output(leaf: Any, device: Device) -> Any:
    """A leaf of the forward half's result, ready to be tracked. A gradient would stop at one on the host."""
    is_numpy = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype in taping.DIFFERENTIABLE
    if is_numpy or isinstance(leaf, float | complex):
        return creation.asarray(leaf, device=device)
    return stop_gradient(leaf)


def _hidden_from(tape: taping.Tape, leaf: Any) -> Any:
    """A copy of a tracked array that only the other tapes track. It refuses writes, which would be lost."""
    if not taping.is_tracked(leaf):
        return leaf
    copy = leaf.copy()
    copy._variable.tapes = tuple(other for other in copy._variable.tapes if other is not tape)
    if copy._mode is Mode.WRITABLE:
        copy._mode = Mode.DIFFERENTIATED
    return copy
