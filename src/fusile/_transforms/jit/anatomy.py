"""Where objects keep their state, and how to get at it without running any of the user's code."""

from __future__ import annotations

import abc
import array
import gc
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from operator import attrgetter, itemgetter, methodcaller
from typing import Any, TypeAlias, TypeVar

import numpy as np

from fusile._backends.device_table import Device
from fusile._native import ABSENT
from fusile._numpy.scalar_types import ScalarType
from fusile._primitives.sparse import Labels
from fusile._transforms.jit import purity

_T = TypeVar("_T")

Getter: TypeAlias = Any  #: a function of an object, or the descriptor of one of its slots

_ATOMS = {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented), Device}
_ATOMS |= {types.CodeType, types.GenericAlias, types.UnionType, type(vars(abc.ABC)["_abc_impl"])}
_ATOMS |= {types.GetSetDescriptorType, types.MemberDescriptorType, type(vars(namedtuple("_", "x"))["x"])}
_ATOMS |= {type(sys.float_info), type(sys.version_info)}


def is_atom(value: Any) -> bool:
    """It cannot change, and leads to nothing that can."""
    cls = type(value)
    return (
        cls in _ATOMS
        or value is ABSENT
        or issubclass(cls, np.dtype | ScalarType | Labels)
        or (cls is tuple and all(map(is_atom, value)))
    )


def _items(cls: type[Iterable[Any]]) -> Getter:
    return lambda value: tuple(cls.__iter__(value))


def _fields(cls: type, *names: str) -> list[Getter]:
    return [vars(cls)[name] for name in names]


def _current(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def _referents(value: Any) -> tuple[Any, ...]:
    return tuple(gc.get_referents(value))


def host_layout(host: Any) -> tuple[Any, ...]:
    return type(host), host.dtype.str, host.dtype.type, host.shape, host.strides, host.flags.writeable


#: For each native type that guards can see through, what holds its state. That is besides its attributes, and
#: the items of a list, a tuple or a dict.
PARTS: dict[type, Sequence[Getter]] = {
    **dict.fromkeys([object, list, tuple, dict, types.SimpleNamespace, threading.local], ()),
    int: [int.__index__],
    float: [float.hex],
    str: [str.__repr__],
    bytearray: [bytearray.hex],
    array.array: [array.array.tobytes, *_fields(array.array, "typecode")],
    np.ndarray: [host_layout, np.ndarray.tobytes],
    np.generic: [host_layout, methodcaller("tobytes")],
    set: [_items(set)],
    frozenset: [_items(frozenset)],
    deque: [_items(deque), *_fields(deque, "maxlen")],
    OrderedDict: [_items(OrderedDict)],
    defaultdict: _fields(defaultdict, "default_factory"),
    slice: _fields(slice, "start", "stop", "step"),
    partial: _fields(partial, "func", "args", "keywords"),
    property: _fields(property, "fget", "fset", "fdel"),
    staticmethod: _fields(staticmethod, "__func__"),
    classmethod: _fields(classmethod, "__func__"),
    types.MethodType: _fields(types.MethodType, "__func__", "__self__"),
    types.BuiltinMethodType: [attrgetter("__self__"), attrgetter("__name__")],
    types.MethodWrapperType: [attrgetter("__self__"), attrgetter("__name__")],
    types.MappingProxyType: [_referents],
    weakref.ref: [weakref.ref.__call__],
    ContextVar: [_current],
    **dict.fromkeys([attrgetter, itemgetter, methodcaller], (methodcaller("__reduce__"),)),
}

#: Equal ones may be one object at one call and two at the next, and it makes no difference.
WITHOUT_IDENTITY = {tuple, frozenset, slice, np.generic, int, float, str, weakref.ref}
WITHOUT_IDENTITY |= {types.MethodType, types.BuiltinMethodType, types.MethodWrapperType}

_HEAP_TYPE = 1 << 9


def _cached(function: Callable[[type], _T]) -> Callable[[type], _T]:
    return lru_cache(maxsize=1024)(function)


def is_written_in_python(cls: type) -> bool:
    """Such a class adds no state to its bases' but attributes."""
    for member in vars(cls).values():
        if type(member) in (types.MethodDescriptorType, types.WrapperDescriptorType):
            if member.__objclass__ is cls:
                return False
        elif type(member) is types.BuiltinMethodType and member.__self__ is cls:
            return False
    return bool(cls.__flags__ & _HEAP_TYPE)


@_cached
def native_base(cls: type) -> type:
    """The native type whose layout the instances have."""
    if issubclass(cls, np.generic) and not issubclass(cls, np.void):
        return np.generic
    while cls.__base__ and cls not in PARTS and (is_written_in_python(cls) or cls.__module__ == "typing"):
        cls = cls.__base__
    return cls


def is_foreign(value: Any) -> bool:
    """Whether an instance may have state that no guard can see."""
    cls = type(value)
    base = native_base(cls)
    if base is np.ndarray:
        return cls is not base or value.dtype.hasobject or value.dtype.kind == "T"
    if base in (types.BuiltinMethodType, types.MethodWrapperType):
        is_function = value.__self__ is None or type(value.__self__) is types.ModuleType
        return is_function or value.__name__ in purity.STATEFUL_ATTRIBUTES
    return base not in PARTS


def is_inert(value: Any) -> bool:
    """It is foreign, but does nothing unless one of its methods is named."""
    cls = type(value)
    is_active = not {"__call__", "__next__", "__array__", "__dlpack__"}.isdisjoint(dir(cls))
    return not (is_active or is_atom(value) or cls is types.ModuleType) and is_foreign(value)


def class_attributes(cls: type) -> dict[str, Any]:
    """The dict that `vars(cls)` shows."""
    found: dict[str, Any] = gc.get_referents(vars(cls))[0]
    return found


def thread_attributes(local: threading.local) -> Any:
    return threading.local.__getattribute__(local, "__dict__")


CELL = vars(types.CellType)["cell_contents"]


@_cached
def slots_of(cls: type) -> dict[str, Any]:
    members = [item for base in cls.__mro__[::-1] if "__slots__" in vars(base) for item in vars(base).items()]
    return {name: member for name, member in members if type(member) is types.MemberDescriptorType}
