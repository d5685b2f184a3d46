"""Taking an object apart, so as to make others like it with different parts.

Unlike a tree's, such a copy is exact: it has every attribute, and none of the user's code runs.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

from fusile import _trees
from fusile._native import ABSENT, attributes_of, fetch
from fusile._transforms.jit import anatomy, purity
from fusile._transforms.jit.guards import Fetch

_FUNCTION_LABELS = ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__")


class Parts(NamedTuple):
    """`join(children)` is a shallow copy of the object.

    One that has `empty` can be among its own descendants: `join(children, empty())` fills it afterwards.
    """

    children: list[Any]
    join: Callable[..., Any]
    empty: Callable[[], Any] | None = None


def split(value: Any) -> Parts | None:
    """None if the object holds more than Python can see."""
    cls: Any = type(value)
    base = anatomy.native_base(cls)
    if cls in (list, tuple):
        return Parts(list(value), cls)
    if base is tuple and not (cls.__dictoffset__ and attributes_of(value)):
        return Parts(list(tuple.__iter__(value)), partial(tuple.__new__, cls))
    if cls in (dict, OrderedDict, defaultdict):
        return _split_dict(value)
    if cls is MethodType:
        return Parts([value.__func__, value.__self__], lambda parts: cls(*parts))
    if cls is FunctionType:
        return _split_function(value)
    if cls is partial:
        return Parts([value.func, value.args, value.keywords, vars(value)], _join_partial)
    if cls is slice:
        return Parts([value.start, value.stop, value.step], lambda parts: cls(*parts))
    if cls is deque:
        return Parts(list(value), partial(deque, maxlen=value.maxlen))
    if cls is CellType:
        return _split_object(value, base, [anatomy.CELL])
    if base in (object, SimpleNamespace) and (_trees.kind_of(cls) or not purity.is_ours(cls)):
        return _split_object(value, base, list(anatomy.slots_of(cls).values()))
    return None


def _split_dict(table: Any) -> Parts:
    cls, keys, count = type(table), tuple(table), len(table)
    factory = [table.default_factory] if cls is defaultdict else []
    if anatomy.is_atom(keys) and not factory:
        return Parts(list(table.values()), lambda parts: cls(zip(keys, parts, strict=True)))
    return Parts(
        [*keys, *table.values(), *factory],
        lambda parts: cls(*parts[2 * count :], zip(parts[:count], parts[count:], strict=False)),
    )


def _split_function(function: FunctionType) -> Parts:
    code, namespace = function.__code__, function.__globals__
    labels = {name: getattr(function, name) for name in _FUNCTION_LABELS}

    def join(parts: list[Any]) -> FunctionType:
        made = FunctionType(code, namespace, None, *parts[:2])
        made.__kwdefaults__, made.__dict__ = parts[2:]
        for name, label in labels.items():
            setattr(made, name, label)
        return made

    return Parts([function.__defaults__, function.__closure__, function.__kwdefaults__, vars(function)], join)


def _join_partial(parts: list[Any]) -> Any:
    made: Any = partial(print)
    made.__setstate__(tuple(parts))
    return made


def _split_object(value: Any, base: Any, slots: Sequence[Any]) -> Parts:
    attributes = attributes_of(value) if type(value).__dictoffset__ else {}
    filled = {slot: x for slot in slots if (x := fetch(Fetch.SLOT, value, slot)) is not ABSENT}
    names, slots = tuple(attributes), tuple(filled)
    empty = partial(base.__new__, type(value))

    def join(parts: list[Any], made: Any = None) -> Any:
        made = empty() if made is None else made
        if names:
            attributes_of(made).update(zip(names, parts, strict=False))
        for place, slot in enumerate(slots, len(names)):
            slot.__set__(made, parts[place])
        return made

    return Parts([*attributes.values(), *filled.values()], join, empty)
