"""`numpy.polynomial`, with coefficients and values on the device.

Its modules are Python that only calls `np`. Each is loaded a second time, under this package's name, and
then has Fusile for its `np`. The constants that it has made by then stay on the host.
"""

import importlib.util as _util
import sys as _sys
import typing as _typing
from types import ModuleType as _ModuleType

import numpy as _np

import fusile as _fs
from fusile._core.transfer import read_all as _read_all

if _typing.TYPE_CHECKING:
    from numpy.polynomial import *  # noqa: F403

_SERIES = {
    "polynomial": "Polynomial", "chebyshev": "Chebyshev", "legendre": "Legendre", "laguerre": "Laguerre",
    "hermite": "Hermite", "hermite_e": "HermiteE",
}  # fmt: skip

__path__: list[str] = []


def _eigvals(matrix: _fs.Array) -> _fs.Array:
    """Real roots are to come as real numbers. `linalg` does not wait to find out whether they are."""
    found = _fs.linalg.eigvals(matrix)
    return found if matrix.dtype.kind == "c" or found.imag.any() else found.real.copy()


def _array_or_series(x: _typing.Any) -> _typing.Any:
    """To substitute one series in another, NumPy would put it in an array of objects."""
    return x if isinstance(x, _base.ABCPolyBase) else _fs.asarray(x)


def _like(module: _ModuleType, **changes: object) -> _ModuleType:
    changed = _ModuleType(module.__name__)
    vars(changed).update(changes, __getattr__=lambda name: getattr(module, name))
    return changed


_linalg = _like(_fs.linalg, eigvals=_eigvals)
_namespace = _like(
    _fs, linalg=_linalg, lib=_np.lib, ndarray=_fs.Array | _np.ndarray, asanyarray=_array_or_series
)


def _load(name: str) -> _typing.Any:
    spec: _typing.Any = _util.find_spec(f"numpy.polynomial.{name}")
    module = _sys.modules[f"{__name__}.{name}"] = globals()[name] = _ModuleType(f"{__name__}.{name}")
    module.__package__ = __name__
    exec(spec.loader.get_code(spec.name), vars(module))
    for key, value in vars(module).items():
        if value is _np or value is _np.linalg:
            setattr(module, key, _namespace if value is _np else _linalg)
    return module


def _printing(theirs: _typing.Any, method: str) -> _typing.Any:
    """NumPy writes a series from its own scalars, so it gets a copy on the host."""

    def write(self: _typing.Any, *spec: str) -> str:
        parts = _read_all((self.coef, self.domain, self.window), "printing")
        return getattr(theirs(*parts, self.symbol), method)(*spec)

    return write


_load("polyutils")
_base = _load("_polybase")
for _module, _name in _SERIES.items():
    _series = globals()[_name] = getattr(_load(_module), _name)
    for _method in "__repr__", "__str__", "__format__", "_repr_latex_":
        setattr(_series, _method, _printing(getattr(_np.polynomial, _name), _method))

if not _typing.TYPE_CHECKING:
    set_default_printstyle = _np.polynomial.set_default_printstyle
    __all__ = sorted(name for name in globals() if not name.startswith("_"))
