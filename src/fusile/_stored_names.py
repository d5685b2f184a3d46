"""The names by which pickles find Fusile's functions and classes.

A new pickle names public paths only, which `publish` sees to. Those of version 0.1.0 name the private
modules in `_MODULES`, and have to open wherever the code has gone since:

- A module that is gone needs nothing. An empty one stands in for it, and looks names up in the public
  module above it.
- A name that is not found that way, or that has left a module which is still there, needs an entry in
  `_MOVED`. tests/interop/test_pickling.py fails until it has one.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from types import MethodType, ModuleType
from typing import Any

#: By package. This is a record of what was stored, so it never changes.
_MODULES = {
    "fusile": "_array _autodiff _errors _interop _jit _kernels _numpy _runtime",
    "fusile._array": """array creation elementwise flattening joining methods products reductions rolling
        scans searching sets sorting taking transfer ufunc views""",
    "fusile._autodiff": "custom transforms",
    "fusile._interop": "dlpack pickling",
    "fusile._jit": "function",
    "fusile._kernels": "elementwise kernel vectorize",
    "fusile._numpy": """calculus contractions curves dtypes editing einsum grids histograms host inspection
        matrices nans padding partitions pointwise polynomials positions quantiles rearranging set_algebra
        signals stacking statistics windows""",
    "fusile._runtime": "device_table engine faults profiling streams transfers",
    "fusile.fft": "_frequencies _transforms",
    "fusile.linalg": "_decompositions _norms _products _systems",
    "fusile.nn": """_activations _attention _checkpoint _convolution _layers _losses _module _normalization
        _recurrent""",
    "fusile.random": "_draws _generator",
}

#: A stored name, and where to find what it stands for.
_MOVED = {
    "fusile._array.flattening:Flat": "fusile:flatiter",
    "fusile._array.methods:Methods": "fusile:Array",
    "fusile._array.ufunc:Ufunc": "fusile:ufunc",
    "fusile._array.ufunc:_named": "fusile:__getattribute__",
    "fusile._interop.pickling:restore": "fusile:unpickle_array",
    "fusile._numpy.grids:_Grid": "fusile:mgrid.__class__",
    "fusile._numpy.grids:_Joiner": "fusile:r_.__class__",
    "fusile._numpy.inspection:NamespaceInfo": "fusile:__array_namespace_info__",
    "fusile._numpy.inspection:__array_namespace_info__": "fusile:__array_namespace_info__",
    "fusile._numpy.inspection:may_share_memory": "fusile:may_share_memory",
    "fusile._numpy.windows:as_strided": "fusile.lib.stride_tricks:as_strided",
    "fusile._numpy.windows:sliding_window_view": "fusile.lib.stride_tricks:sliding_window_view",
    "fusile._runtime.faults:Ledger": "builtins:object",  # a stream is loaded as a new one
    "fusile._runtime.streams:_Lanes": "builtins:object",
    "fusile.random._draws:State": "types:SimpleNamespace",  # a generator reads its attributes
}


def publish(module: str, namespace: dict[str, Any], names: Iterable[str]) -> None:
    """Makes the functions and classes of those names belong to a public module. It calls this last."""
    for name in names:
        value: Any = namespace.get(name)
        is_named = hasattr(value, "__qualname__") and not isinstance(value, MethodType)
        if is_named and getattr(value, "__module__", "").startswith("fusile.") and "._" in value.__module__:
            value.__module__ = module
            if namespace.get(value.__qualname__) is not value:
                value.__qualname__ = name
    # Only the modules that lack a name get a `__getattr__`, which slows every use of their attributes.
    for stored in _MOVED:
        home, _, name = stored.partition(":")
        if home in sys.modules and name not in vars(sys.modules[home]):
            _redirect(sys.modules[home])


def importable_name(wrapper: Any) -> str | None:
    """The name under which a wrapper has taken its function's place, if it has. Pickle finds it by that."""
    name: str = getattr(wrapper, "__qualname__", "")
    found: Any = sys.modules.get(wrapper.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is wrapper else None


def _redirect(module: ModuleType) -> None:
    vars(module)["__getattr__"] = functools.partial(_find, module)


def _find(module: ModuleType, name: str) -> Any:
    place = _MOVED.get(f"{module.__name__}:{name}")
    if place is None and isinstance(module.__loader__, _StandIns) and not name.startswith("__"):
        place = f"{module.__name__.partition('._')[0]}:{name}"
    if place is None:
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
    home, _, path = place.partition(":")
    return functools.reduce(getattr, path.split("."), importlib.import_module(home))


class _StandIns:
    """The last finder that an import asks, so it hears only of modules that are gone."""

    def find_spec(self: Any, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, last = name.rpartition(".")
        return ModuleSpec(name, self, is_package=True) if last in _MODULES.get(package, "").split() else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _redirect(module)


sys.meta_path.append(_StandIns())
