"""Finds a kernel on disk by what it is built from, so that a later process neither builds nor prints it.

An entry has the kernel's source, which leads to its binary as any source does, and what its launches need.
Its key spells out the builder and its arguments, and has the edition of the library's code. So a builder must
depend on nothing else. What that edition does not cover, such as a user's function, cannot be spelled out.
Such a kernel is built in every process, and so is one that can fault, whose sites are code.
"""

from __future__ import annotations

import dataclasses
import enum
import pickle
import struct
import sys
from collections.abc import Callable, Hashable
from functools import cache, lru_cache, partial
from types import FunctionType, NoneType
from typing import Any

from fusile import _dtypes as dt
from fusile._compiler import ir
from fusile._compiler.op import Op
from fusile._compiler.ops import table
from fusile._edition import edition
from fusile._fusion import operations
from fusile._fusion.emitter import Formula, Template
from fusile._runtime import Engine, Limits, Program
from fusile._runtime.programs import Recalled, Translation

#: By address, the objects of which there is only one.
_NAMES = {id(dtype): dtype.name for dtype in dt.ALL} | {
    id(value): f"{module.__name__}.{name}"
    for module in (table, operations)
    for name, value in vars(module).items()
    if type(value) in (Op, operations.Reducer)
}


class _Foreign(Exception):
    """Something that could mean another thing in another process."""


def program_of(
    engine: Engine, build: Callable[..., ir.Kernel | Template], *arguments: Hashable
) -> tuple[Program, list[int], list[Formula]]:
    """The program of what `build(*arguments)` gives, and the rest of its template."""

    def built() -> Template:
        made = build(*arguments)
        return made if isinstance(made, Template) else Template(made, [], [])

    def store(translation: Translation) -> None:
        if key and not kernel.faults and edition():  # building and printing may have loaded more code
            engine.cache.write(key, pickle.dumps((translation, buffers, scalars)))

    key = _key(engine, (build, *arguments))
    if entry := key and engine.cache.read(key):
        translation, buffers, scalars = pickle.loads(entry)
        return engine.program(Recalled(translation, lambda: built().kernel)), buffers, scalars
    kernel, buffers, scalars = built()
    return engine.program(kernel, store), buffers, scalars


def _key(engine: Engine, origin: tuple[Hashable, ...]) -> str | None:
    try:
        spelling = _spelled(origin)
    except _Foreign:
        return None
    setting = _setting(engine.limits, len(sys.modules))
    return setting and engine.cache.key(setting, repr(spelling))


@lru_cache(8)
def _setting(limits: Limits, modules: int) -> str | None:
    """It is worked out again after an import. The limits keep most devices' sources apart."""
    code = edition()
    return code and f"{code} {limits}"


def _spelled(thing: Any) -> Any:
    """As lists of plain values. An object that compares by identity must say what it is `made_of`."""
    kind: Any = type(thing)
    if kind is int or kind is bool or kind is NoneType or kind is str:
        return thing
    if kind is tuple:
        return ["tuple", *map(_spelled, thing)]
    if name := _NAMES.get(id(thing)):
        return [name]
    if kind is float:
        return struct.pack("d", thing)
    if kind is partial:
        return ["partial", *map(_spelled, (thing.func, thing.args, *thing.keywords.items()))]
    if kind is FunctionType:
        code = thing.__code__
        return ["function", _own(thing.__globals__.get("__name__"), code.co_qualname), code.co_firstlineno]
    name, parts = _layout(kind)
    return [name, *map(_spelled, parts(thing))]


@cache
def _layout(kind: Any) -> tuple[str, Callable[[Any], Any]]:
    """The name of a class, and what gives all that an instance holds."""
    name = _own(kind.__module__, kind.__qualname__)
    if hasattr(kind, "made_of"):
        return name, kind.made_of
    if issubclass(kind, tuple) and not kind.__dictoffset__:
        return name, iter
    if issubclass(kind, enum.Enum):
        return name, lambda member: [member.name]
    if dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__:
        fields = [field.name for field in dataclasses.fields(kind)]
        return name, lambda instance: [getattr(instance, field) for field in fields]
    raise _Foreign


def _own(module: str | None, name: str) -> str:
    """A lambda has no name of its own, and what is defined within a function may hold its values."""
    if not str(module).startswith("fusile.") or "<" in name:
        raise _Foreign
    return f"{module}.{name}"
