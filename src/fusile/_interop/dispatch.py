"""NumPy's functions on Fusile arrays: each goes to Fusile's function of the same name, or is an error."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import cache
from inspect import Parameter, signature
from typing import Any

import numpy as np

import fusile
from fusile import _missing, _scipy_ufuncs, tree
from fusile._backends import device_table
from fusile._core import transfer
from fusile._core.array import Array
from fusile._interop import dask_chunks, lending
from fusile._numpy import creation
from fusile._numpy.ufunc import UFUNCS

#: These change their first argument.
_WRITERS = frozenset(["copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"])

_RENAMED = {"numpy.lib.scimath": ["emath"]}


def call_ufunc(x: Array, ufunc: np.ufunc, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
    outputs = kwargs.get("out", ())
    if any(_is_foreign(type(each), "__array_ufunc__") for each in (*inputs, *outputs)):
        return _leave_to_others()
    name = ufunc.__name__
    path = [name] if method == "__call__" else [name, method]
    if getattr(np, name, None) is not ufunc:
        if _scipy_ufuncs.counterpart(ufunc) is not None:
            path = ["scipy", "special", *path]
        elif name not in UFUNCS:  # SciPy's cbrt is welcome
            raise TypeError(f"the ufunc {name!r} is not one of Fusile's. {_missing.on_the_host(name)}")
    if len(outputs) == 1:
        kwargs["out"] = outputs[0]
    return _call(
        _counterpart(path, getattr(ufunc, method) if path[1:] else ufunc),
        inputs,
        kwargs,
        writes_first=method == "at",
    )


def call_function(
    x: Array, func: Any, types: Collection[type], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    package, *modules = func.__module__.split(".")
    if package != "numpy" or any(_is_foreign(kind, "__array_function__") for kind in types):
        return _leave_to_others()
    name = func.__name__
    ours = _counterpart([*_RENAMED.get(func.__module__, modules), name], func)
    if kwargs:
        args, kwargs = _respelled(func, ours, args, kwargs)
    with device_table.default_device(x.device):  # for like=x
        return _call(ours, args, kwargs, writes_first=name in _WRITERS)


def _is_foreign(kind: type, protocol: str) -> bool:
    plain = getattr(np.ndarray, protocol)
    return kind is not Array and getattr(kind, protocol, plain) is not plain


def _leave_to_others() -> Any:
    dask_chunks.register()
    return NotImplemented


def _counterpart(path: list[str], theirs: Callable[..., Any]) -> Callable[..., Any]:
    found: Any = fusile
    for name in path:
        found = getattr(found, name, None)
    if not callable(found):
        name = ".".join(["numpy", *path])
        raise TypeError(f"Fusile has no counterpart of {name}. {_missing.on_the_host(name)}")
    return lending.reading(found) if found == theirs else found


@cache
def _parameters(function: Callable[..., Any]) -> Mapping[str, Parameter]:
    try:
        return signature(function).parameters
    except ValueError:
        return {}


def _respelled(
    theirs: Callable[..., Any], ours: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Passes on NumPy's keywords where Fusile has none: by position, or not at all if they hold defaults."""
    known, kwargs = _parameters(ours), dict(kwargs)
    unnamed = sum(each.kind is Parameter.POSITIONAL_ONLY for each in known.values())
    for position, (name, parameter) in enumerate(_parameters(theirs).items()):
        if name not in kwargs or (name in known and known[name].kind is not Parameter.POSITIONAL_ONLY):
            continue
        value = kwargs[name]
        if position == len(args) < unnamed:
            args = (*args, kwargs.pop(name))
        elif isinstance(value, str | bool | None) and value == parameter.default:
            del kwargs[name]
    return args, kwargs


def _call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], writes_first: bool
) -> Any:
    """A NumPy array that is to be written, as in `host += x`, gets a stand-in on the device."""
    host = args[0] if writes_first and args else kwargs.get("out")
    if not isinstance(host, np.ndarray):
        return function(*args, **kwargs)
    if not host.flags.writeable:
        raise ValueError("the NumPy array that would receive the result is read-only")
    beside = next(x for x in tree.leaves((args, kwargs)) if type(x) is Array)
    stand_in = creation.implicit("a NumPy function", host, beside._value.engine)
    args, kwargs = tree.map(lambda x: stand_in if x is host else x, (args, kwargs))
    result = function(*args, **kwargs)
    host[...] = transfer.read(stand_in, "writing to a NumPy array")
    return host if result is stand_in else result
