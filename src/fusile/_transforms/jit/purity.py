"""The code that need not be followed, because its result depends on its arguments alone.

Any other Python is followed line by line, and any other native code may have state that no guard can see.
"""

from __future__ import annotations

import abc
import bisect
import builtins
import cmath
import collections
import copy
import dataclasses
import functools
import heapq
import itertools
import math
import operator
import sys
import types
import typing
from typing import Any

import ml_dtypes
import numpy as np

from fusile._native import Shortcut
from fusile._stored_names import importable_name

#: The exceptions among the functions and classes of the modules below, and among Fusile's.
_STATEFUL = {
    "__import__", "__loader__", "breakpoint", "compile", "exec", "globals", "hash", "id", "input", "open",
    "print", "from_dlpack", "fromfile", "fromregex", "genfromtxt", "load", "loadtxt", "memmap", "save",
    "savetxt", "savez", "savez_compressed", "get_printoptions", "getbufsize", "geterr", "geterrcall",
    "info", "printoptions", "set_printoptions", "setbufsize", "seterr", "seterrcall", "show_config",
    "show_runtime", "test", "Event", "Generator.spawn", "Stream", "current_stream", "memory_stats",
    "profile", "reclaim", "register",
}  # fmt: skip

#: Attributes of pure types that do input or output, or lead to the interpreter's own state.
STATEFUL_ATTRIBUTES = {"__closure__", "__globals__", "__subclasses__", "ctypes", "dump", "tofile"}

#: Through these attributes and functions, code reads attributes that it does not name.
REFLECTING_ATTRIBUTES = {
    "__delattr__", "__dict__", "__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__",
    "__setattr__", "format", "format_map",
}  # fmt: skip
_REFLECTING: list[Any] = [
    getattr, hasattr, setattr, delattr, vars, dir, operator.attrgetter, operator.methodcaller,
    copy.copy, copy.deepcopy, dataclasses.asdict, dataclasses.astuple,
    object.__getattribute__, object.__setattr__, str.format, str.format_map,
]  # fmt: skip

_MODULES = [
    bisect, builtins, cmath, heapq, itertools, math, operator,
    ml_dtypes, np, np.dtypes, np.fft, np.linalg, np.lib.stride_tricks,
]  # fmt: skip
_OTHERS: list[Any] = [
    collections.OrderedDict, collections.defaultdict, collections.deque, functools.partial, functools.reduce,
    dataclasses.fields, dataclasses.is_dataclass, dataclasses.replace,
    types.FunctionType, types.MethodType, types.ModuleType, types.SimpleNamespace,
    types.GenericAlias, typing.Annotated, typing.Generic,
    abc.ABCMeta.__instancecheck__, abc.ABCMeta.__subclasscheck__, np.c_, np.r_, np.s_, np.mgrid, np.ogrid,
]  # fmt: skip
#: `Optional`, `Tuple` and their kin, which the annotations of an inner function name.
_OTHERS += [
    each
    for each in map(vars(typing).get, typing.__all__)
    if type(each).__module__ == "typing" and not isinstance(each, type)
]


def _members(module: types.ModuleType) -> list[Any]:
    """Other packages add to `builtins`, as `site` does. Its `eval` shares a name with a pure one of ours."""
    names = set(getattr(module, "__all__", vars(module))) - _STATEFUL
    members = [member for name in names if callable(member := vars(module).get(name))]
    if module is builtins:
        return [
            each for each in members if getattr(each, "__module__", None) == "builtins" and each is not eval
        ]
    return members


#: By id, so that asking runs no `__hash__` or `__eq__`.
_PURE = {id(each): each for each in itertools.chain(_REFLECTING, _OTHERS, *map(_members, _MODULES))}

_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)


def is_pure(value: Any) -> bool:
    cls = type(value)
    if id(value) in _PURE or cls is Shortcut:
        return True
    if cls is np.ufunc:
        return value.types != ["O" * value.nin + "->" + "O" * value.nout]  # that one calls Python
    if cls in _DESCRIPTORS:
        return is_pure(value.__objclass__) and value.__name__ not in STATEFUL_ATTRIBUTES
    return cls is types.FunctionType and is_ours(value) and not is_stateful(value) and _is_exported(value)


def _is_exported(function: types.FunctionType) -> bool:
    """One that a transform has made is not, and holds the user's function in its closure."""
    return not function.__closure__ or (
        _package(function.__module__) == "fusile" and bool(importable_name(function))
    )


def is_stateful(value: types.FunctionType | type) -> bool:
    """Known to be, so that following it would only hide the cause."""
    if is_ours(value):
        return value.__qualname__ in _STATEFUL
    return (
        _package(_module_of(value)) == "numpy"
        and id(value) not in _PURE
        and isinstance(value, types.FunctionType)
    )


def is_reflecting(value: Any) -> bool:
    return any(value is each for each in _REFLECTING)


def is_pure_module(name: object) -> bool:
    """Whichever of its functions a computed name picks is taken to be pure."""
    return _package(name) == "fusile" or any(
        name == module.__name__ for module in _MODULES if module is not builtins
    )


def is_ours(value: types.FunctionType | type) -> bool:
    return _package(_module_of(value)) == "fusile"


def is_unfollowed(cls: type) -> bool:
    """Whether the class has Python methods that are not followed, and so may read any attribute."""
    return _package(cls.__module__) in ("fusile", "numpy")


def compiles_python(value: types.FunctionType | type) -> bool:
    """Whether it is the part of Fusile that reads the user's functions without running them."""
    return str(_module_of(value)).startswith("fusile._kernels.")


def is_library(namespace: dict[str, Any]) -> bool:
    """Whether those are the globals of Fusile, NumPy or the standard library."""
    package = _package(namespace.get("__name__"))
    return package in ("fusile", "numpy") or package in sys.stdlib_module_names


def _module_of(value: types.FunctionType | type) -> object:
    return value.__globals__.get("__name__") if isinstance(value, types.FunctionType) else value.__module__


def _package(module: object) -> str:
    return str(module).partition(".")[0]
