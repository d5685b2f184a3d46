"""Arrays that a walk of a tree would miss, because a leaf holds them. They are refused, never passed over."""

from __future__ import annotations

import dis
import enum
import functools
import weakref
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np

from fusile._native import objects_among, referents
from fusile._trees.functions import BINDERS, references
from fusile._trees.kinds import Role, is_module, kinds
from fusile._trees.walks import Walk


class Use(enum.Enum):
    """What a tree is walked for. Hidden arrays matter inside a module, and for some uses outside too."""

    MAP = enum.auto()
    GRADIENT = enum.auto()  #: floating arrays matter anywhere, but for those of buffers
    KEEP = enum.auto()  #: to be moved, stored or given a mode, for which hidden layers matter anywhere


class _Sort(enum.Enum):
    EMPTY = enum.auto()  #: holds nothing, or leads to all of a program
    ARRAY = enum.auto()
    FOREIGN_ARRAY = enum.auto()
    WRAPPER = enum.auto()  #: has caches and handles, which are not the user's
    OTHER = enum.auto()


class _Sorts(dict[type, _Sort]):
    def __missing__(self, cls: type) -> _Sort:
        package = str(cls.__module__).partition(".")[0]
        if issubclass(cls, _EMPTY) or package == "logging":
            sort = _Sort.EMPTY
        elif hasattr(cls, "__dlpack__"):
            sort = _Sort.ARRAY if package == "fusile" else _Sort.FOREIGN_ARRAY
        elif kinds[cls] is None and (package == "fusile" or hasattr(cls, "cache_info")):
            sort = _Sort.WRAPPER
        else:
            sort = _Sort.OTHER
        self[cls] = sort
        return sort


_EMPTY = (NoneType, int, float, complex, str, bytes, np.generic, np.dtype)
_EMPTY += (type, ModuleType, BuiltinFunctionType, FrameType, CodeType)  # type: ignore[assignment]
_sorts = _Sorts()


def refuse_hidden(name: str, walked: Walk, use: Use, also: Callable[[Any], bool] | None = None) -> None:
    """Raises TypeError, with its path, for a leaf that hides an array or something that `also` accepts."""
    if use is Use.MAP and not walked.modules:
        return
    suspects = {
        id(leaf): leaf for leaf in objects_among(walked.leaves) if _sorts[type(leaf)] is not _Sort.EMPTY
    }
    for leaf in suspects.values():
        parts = held_by(leaf, walked.modules)
        if _sorts[type(leaf)] is _Sort.FOREIGN_ARRAY and not isinstance(leaf, np.ndarray):
            parts.append(leaf)
        if parts and any(is_array(part) or (also and also(part)) for part in parts):
            _judge(name, walked, use, also, leaf, parts)


def _judge(
    name: str, walked: Walk, use: Use, also: Callable[[Any], bool] | None, leaf: Any, parts: list[Any]
) -> None:
    if use is Use.GRADIENT and walked.roles().get(id(leaf)) is Role.BUFFER:
        return
    layer = next(filter(is_module, parts), None)
    insides = walked.structure.within_modules()
    for path, each, is_inside in zip(walked.structure.paths(), walked.leaves, insides, strict=True):
        if each is not leaf or not (
            is_inside or use is Use.GRADIENT or (use is Use.KEEP and layer is not None)
        ):
            continue
        # To a function a NumPy array is a constant, like a number. So it is outside a model.
        all_count = layer is not None or (is_inside and type(leaf) is not FunctionType)
        arrays = [x for x in parts if is_array(x) and (all_count or _sorts[type(x)] is _Sort.ARRAY)]
        lost = [x for x in arrays if use is not Use.GRADIENT or is_floating(x)]
        lost += filter(also, parts) if also else []
        if lost:
            where = repr(".".join(map(str, path))) if path else "the value"
            raise TypeError(f"{name}: {where} {_complaint(leaf, lost[0] if layer is None else layer)}")


def _complaint(leaf: Any, lost: Any) -> str:
    if lost is leaf:
        return f"is another library's {type(leaf).__name__}, which would be passed over. Use fs.asarray."
    what = f"an array of shape {tuple(lost.shape)}" if is_array(lost) else f"a {type(lost).__name__}"
    advice = "Make that an attribute of a Module (one of its buffers, if it is not to be trained)"
    if type(leaf) in BINDERS:
        return (
            f"is {leaf.__qualname__}, a function that holds {what} where it would be passed over. {advice}."
        )
    cls = type(leaf).__name__
    return f"is a {cls} that holds {what} where it would be passed over. {advice}, or use fs.tree.register."


def is_array(value: Any) -> bool:
    if issubclass(type(value), np.ndarray):
        return value.dtype.kind not in "OSUMm"
    return _sorts[type(value)] in (_Sort.ARRAY, _Sort.FOREIGN_ARRAY)


def is_floating(array: Any) -> bool:
    return any(word in str(getattr(array, "dtype", "float")) for word in ("float", "complex"))


def held_by(leaf: Any, linked: Collection[Any] = ()) -> list[Any]:
    """The objects that a leaf hides from a walk of its tree, but for numbers, strings and their like.

    A new tree rebinds the leaf's own references to the modules in `linked`, so those are not hidden.
    """
    found, seen = [leaf, *_weakly_held(leaf)], {id(leaf)}
    for holder in found:
        for part in _parts(holder, linked if holder is leaf else ()):
            if _sorts[type(part)] is not _Sort.EMPTY and id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return found[1:]


def _weakly_held(leaf: Any) -> list[Any]:
    """Only a leaf's own weak reference is followed. Those deeper down are mostly registries."""
    if type(leaf) in weakref.ProxyTypes:
        with suppress(AttributeError, ReferenceError):
            return [leaf.__repr__.__self__]
    return [leaf()] if issubclass(type(leaf), weakref.ref) else []


def _parts(holder: Any, linked: Collection[Any]) -> list[Any]:
    if type(holder) in BINDERS:
        parts = [part for part in references(holder) if not (is_module(part) and id(part) in map(id, linked))]
        if type(holder) is MethodType:
            return [*parts, holder.__func__]
        # A global array is a constant of the code, which a module's own methods could read just as well.
        layers = filter(is_module, map(holder.__globals__.get, _global_names(holder.__code__)))
        return [*parts, *layers, holder.__kwdefaults__]
    sort = _sorts[type(holder)]
    if sort is _Sort.WRAPPER:
        attributes: Iterable[tuple[str, Any]] = getattr(holder, "__dict__", {}).items()
        return [x for name, x in attributes if name == "__wrapped__" or is_array(x)]
    if issubclass(type(holder), np.ndarray) and holder.dtype == object:
        return list(holder.flat)
    return referents(holder) if sort is _Sort.OTHER else []


@functools.lru_cache(maxsize=4096)
def _global_names(code: CodeType) -> frozenset[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return frozenset(own).union(*[_global_names(x) for x in code.co_consts if isinstance(x, CodeType)])
