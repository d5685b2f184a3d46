"""`Module`: an object whose attributes are its tree.

Its two modes, training and frozen, belong to the tree's structure and are no leaves. So `fs.jit` tells
them apart, while a model still lines up with its gradient and its checkpoint in either mode.
"""

from __future__ import annotations

import textwrap
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, TypeAlias, TypeVar

from fusile import _missing, _trees
from fusile._native import join_module, split_module
from fusile._trees import Role
from fusile.nn._operands import is_array, is_floating

_Tree = TypeVar("_Tree")

#: The attribute name, and then the keys and indices, that lead from a module to one of its own arrays.
_Place: TypeAlias = tuple[Any, ...]


@_missing.advising(_missing.MODULE_METHODS)
class Module:
    """The base of layers and models. Set attributes in `__init__`, and compute in `__call__`.

    Floating arrays among the attributes, at any depth, are the parameters. Attributes that `buffers` names
    are state instead: they get no gradient, can be written or rebound under `fs.grad`, and stay in float32
    when the model goes to half precision.
    """

    buffers: ClassVar[tuple[str, ...]] = ()
    training = True
    _frozen: bool | tuple[_Place, ...] = False  #: whether its own arrays are, or which of them

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        inherited = [name for base in cls.__bases__ for name in getattr(base, "buffers", ())]
        own = [cls.buffers] if isinstance(cls.buffers, str) else cls.buffers
        cls.buffers = tuple(dict.fromkeys([*inherited, *own]))
        if any(vars(base).get("__slots__") for base in cls.__mro__):
            raise TypeError(
                f"{cls.__name__}: a Module's attributes are its tree, so it cannot have __slots__"
            )
        if issubclass(cls, list | tuple | dict | set | deque):
            raise TypeError(
                f"{cls.__name__}: a Module's attributes are its tree, so it cannot be a container too. "
                "Keep the items in an attribute."
            )
        _missing.refuse_forward(cls)

    def __repr__(self) -> str:
        walked = _trees.walk(self)
        roles, arrays = walked.roles(), {id(leaf): leaf for leaf in walked.leaves if is_floating(leaf)}
        sizes = [(roles.get(key, Role.PARAMETER), array.size) for key, array in arrays.items()]
        total = sum(size for role, size in sizes if role is not Role.BUFFER)
        frozen = sum(size for role, size in sizes if role is Role.FROZEN)

        parts = [_labelled(name, value) for name, value in self._shown()]
        parts += ["training=False"] * (not self.training) + ["frozen=True"] * (self._frozen is True)
        count = f"  # {total:,} parameters" if total else ""
        count += f", {frozen:,} frozen" if frozen else ""
        return _bracketed(f"{type(self).__name__}(", parts, ")", _holds_module(vars(self))) + count

    def _shown(self) -> Iterable[tuple[str, Any]]:
        """What printing lists, with a label for each."""
        attributes = _trees.children(self) or {}
        return [(f"{name}=", value) for name, value in attributes.items() if value is not None]


def inference_mode(model: _Tree, on: bool = True) -> _Tree:
    """The model with dropout off and batch norm using its running statistics. The arrays are shared."""
    walked = _trees.walk(model)
    _trees.refuse_hidden("inference_mode", walked, _trees.Use.KEEP, lambda part: isinstance(part, Module))
    return _in_mode(walked, "training", not on)


def freeze(model: _Tree, on: bool = True, *, where: _trees.Where | None = None) -> _Tree:
    """The model or layer with no gradients, so that optimizers leave it alone. The arrays are shared.

    `where` chooses arrays as for `fs.tree.split`, and the others stay as they are.
    """
    if isinstance(on, str | list | tuple) or callable(on):
        raise TypeError(f"freeze: the second argument is True or False. Write where={on!r:.60}.")
    walked = _trees.walk(model)
    _trees.refuse_hidden("freeze", walked, _trees.Use.KEEP)
    if not walked.modules:
        raise TypeError(f"freeze: a {type(model).__name__} holds no Module. For arrays use fs.stop_gradient.")
    if where is None:
        return _in_mode(walked, "_frozen", bool(on))

    leaves, modules = walked.named(), list[Module]()
    chosen = _trees.chosen("freeze", leaves, where)
    held = {id(leaf) for module in walked.modules for leaf in _trees.leaves_of(module)}
    if loose := [path for path, leaf in leaves.items() if id(leaf) in chosen and id(leaf) not in held]:
        raise TypeError(f"freeze: {loose[0]!r} is in no Module. Use fs.tree.split or fs.stop_gradient.")
    copy = walked.structure.build(walked.leaves, modules)
    for module in modules:
        own = _own_parameters(module)
        if chosen.intersection(map(id, own.values())):
            before = own if module._frozen is True else module._frozen or ()
            places = tuple(place for place, x in own.items() if (on if id(x) in chosen else place in before))
            module._frozen = len(places) == len(own) or places or False
    return _rebuilt(copy)


def _in_mode(walked: _trees.Walk, mode: str, value: bool) -> Any:
    modules: list[Any] = []
    copy = walked.structure.build(walked.leaves, modules)
    for module in modules:
        vars(module)[mode] = value
    return _rebuilt(copy)


def _rebuilt(model: Any) -> Any:
    """With its modes stored as in every model that is made from it, so that `fs.jit` takes them as alike."""
    leaves, structure = _trees.flatten(model)
    return structure.build(leaves)


def _holds_module(node: Any) -> bool:
    return bool(_trees.walk(node).modules)


# Printing


def _labelled(label: str, value: Any) -> str:
    if is_array(value):
        return f"{label}{value.dtype}{list(value.shape)}"
    if isinstance(value, list | tuple):
        opening, closing = "[]" if isinstance(value, list) else "()"
        items = [_labelled("", item) for item in value]
        return _bracketed(label + opening, items, closing, _holds_module(value))
    if isinstance(value, dict):
        items = [_labelled(f"{key!r}: ", item) for key, item in value.items()]
        return _bracketed(f"{label}{{", items, "}", _holds_module(value))
    return label + (getattr(value, "__name__", None) or repr(value))


def _bracketed(opening: str, parts: list[str], closing: str, tall: bool) -> str:
    if not tall:
        return opening + ", ".join(parts) + closing
    return "\n".join([opening, *(textwrap.indent(part, "  ") for part in parts), closing])


# As a node of trees


def _roles(module: Module) -> Iterator[tuple[Any, Role]]:
    """A role holds for all below it, so a frozen module lets its layers speak for themselves."""
    for name, child in vars(module).items():
        if name in type(module).buffers:
            yield child, Role.BUFFER
        elif module._frozen is True and any(_bare_arrays(child, (name,))):
            yield child, Role.FROZEN
    if isinstance(module._frozen, tuple):
        yield [x for place, x in _own_parameters(module).items() if place in module._frozen], Role.FROZEN


def _own_parameters(module: Module) -> dict[_Place, Any]:
    children = [(name, child) for name, child in vars(module).items() if name not in type(module).buffers]
    return {place: x for name, child in children for place, x in _bare_arrays(child, (name,))}


def _bare_arrays(node: Any, place: _Place) -> Iterator[tuple[_Place, Any]]:
    """The floating arrays in `node` that are in no module."""
    if is_floating(node):
        yield place, node
    elif not isinstance(node, Module):
        for key, child in (_trees.children(node) or {}).items():
            yield from _bare_arrays(child, (*place, key))


_trees.register(Module, _trees.Kind(split_module, join_module, lambda cls, data, count: data[0], _roles))
