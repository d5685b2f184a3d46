"""What belongs to the host: files, iterables and settings. NumPy does the work, and arrays are moved."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, ContextDecorator, nullcontext
from typing import Any

import numpy as np
from numpy import get_printoptions, printoptions, set_printoptions

from fusile._array import Array
from fusile._array.arguments import DeviceLike
from fusile._array.creation import asarray
from fusile._array.transfer import to_numpy

__all__ = [
    "errstate", "frombuffer", "fromiter", "genfromtxt", "get_printoptions", "geterr", "load", "loadtxt",
    "printoptions", "save", "savetxt", "savez", "savez_compressed", "set_printoptions", "seterr",
]  # fmt: skip


def fromiter(iter: Iterable[Any], dtype: Any, count: int = -1, *, device: DeviceLike = None) -> Array:
    """A vector of the numbers that an iterable gives."""
    return asarray(np.fromiter(iter, dtype, count), device=device)


def frombuffer(
    buffer: Any, dtype: Any = float, count: int = -1, offset: int = 0, *, device: DeviceLike = None
) -> Array:
    """A vector that is a copy of the bytes in a buffer."""
    return asarray(np.frombuffer(buffer, dtype, count, offset), device=device)


def save(file: Any, arr: Any) -> None:
    """Writes an array to a .npy file."""
    np.save(file, to_numpy(arr), allow_pickle=False)


def savez(file: Any, *args: Any, **kwds: Any) -> None:
    """Writes arrays to a .npz file, under their keywords."""
    np.savez(file, *to_numpy(args), allow_pickle=False, **to_numpy(kwds))


def savez_compressed(file: Any, *args: Any, **kwds: Any) -> None:
    """`savez` with compression."""
    np.savez_compressed(file, *to_numpy(args), allow_pickle=False, **to_numpy(kwds))


def load(file: Any, *, device: DeviceLike = None) -> Any:
    """The array in a .npy file, or a dictionary of those in a .npz file."""
    found = np.load(file)
    if isinstance(found, np.ndarray):
        return asarray(found, device=device)
    with found:
        return _Archive({name: asarray(x, device=device) for name, x in found.items()})


class _Archive(dict[str, Array], AbstractContextManager["_Archive"]):
    """The arrays of a .npz file. It is closed already, but programs treat it as NumPy's open one."""

    @property
    def files(self) -> list[str]:
        return list(self)

    def close(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass


def savetxt(fname: Any, X: Any, *args: Any, **kwargs: Any) -> None:
    """Writes a vector or a matrix as text. The further arguments are those of `numpy.savetxt`."""
    np.savetxt(fname, to_numpy(X), *args, **kwargs)


def loadtxt(fname: Any, *args: Any, device: DeviceLike = None, **kwargs: Any) -> Array:
    """The numbers in a text file. The further arguments are those of `numpy.loadtxt`."""
    return asarray(np.loadtxt(fname, *args, **kwargs), device=device)


def genfromtxt(fname: Any, *args: Any, device: DeviceLike = None, **kwargs: Any) -> Array:
    """The numbers in a text file with gaps. The further arguments are those of `numpy.genfromtxt`."""
    return asarray(np.genfromtxt(fname, *args, **kwargs), device=device)


def geterr() -> dict[str, str]:
    """What happens on each kind of floating-point error, which on a device is always nothing."""
    return dict.fromkeys(["divide", "over", "under", "invalid"], "ignore")


def seterr(all: str | None = None, **kinds: str | None) -> dict[str, str]:
    """Accepts "ignore" for any kind of floating-point error, and refuses every other treatment."""
    if unknown := kinds.keys() - geterr():
        raise TypeError(f"there is no kind of floating-point error named {', '.join(sorted(unknown))}")
    for kind, treatment in {"all": all, **kinds}.items():
        if treatment not in (None, "ignore"):
            raise ValueError(
                f"{kind}={treatment!r} is not supported, since devices report no floating-point errors. "
                "Check results with isfinite."
            )
    return geterr()


class errstate(nullcontext[None], ContextDecorator):
    """A `with` block or a decorator for `seterr`. It changes nothing, since "ignore" is all that there is."""

    def __init__(self, **kinds: str | None) -> None:
        super().__init__()
        seterr(**kinds)
