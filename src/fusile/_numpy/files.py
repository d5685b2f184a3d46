"""NumPy's file formats. NumPy reads and writes them, and a save replaces its file atomically."""

from __future__ import annotations

import codecs
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import IO, Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from fusile import _dtypes as dt
from fusile._core import host_data
from fusile._core.arguments import DeviceLike
from fusile._core.array import Array
from fusile._core.host_data import Host
from fusile._core.transfer import to_numpy
from fusile._files import replacing
from fusile._numpy.host_kinds import placed

__all__ = [
    "frombuffer", "fromfile", "fromiter", "fromstring", "genfromtxt", "load", "loadtxt", "save",
    "savetxt", "savez", "savez_compressed",
]  # fmt: skip

#: How a .npy file of bfloat16 begins its header. NumPy reads it as raw bytes, which it would write as "|V2".
_BFLOAT16_HEADER = b"{'descr': '<V2'"


def save(file: Any, arr: Any, allow_pickle: bool = False) -> None:
    """Writes an array to a .npy file. Objects are refused, whatever `allow_pickle` says."""
    host = _storable("save", arr)
    with _writing(file, ".npy") as stream:
        np.save(stream, host)


def savez(file: Any, *args: Any, allow_pickle: bool = False, **kwds: Any) -> None:
    """Writes arrays to a .npz file, under their keywords."""
    _save_archive(np.savez, file, args, kwds)


def savez_compressed(file: Any, *args: Any, allow_pickle: bool = False, **kwds: Any) -> None:
    """`savez` with compression."""
    _save_archive(np.savez_compressed, file, args, kwds)


def _save_archive(write: Callable[..., None], file: Any, args: Any, kwds: dict[str, Any]) -> None:
    args, kwds = to_numpy((args, kwds))
    unnamed = [_storable(write.__name__, x) for x in args]
    named = {key: _storable(f"{write.__name__} of {key!r}", x) for key, x in kwds.items()}
    with _writing(file, ".npz") as stream:
        write(stream, *unnamed, allow_pickle=False, **named)


def _storable(name: str, value: Any) -> Host:
    """The value as a NumPy array that `load` can give back."""
    host = host_data.as_numpy(name, to_numpy(value))
    if host.dtype.hasobject:
        raise ValueError(
            f"{name}: a {type(value).__name__} of Python objects cannot be saved. Use fs.nn.save for a tree."
        )
    if host.dtype != dt.bfloat16 and descr_to_dtype(dtype_to_descr(host.dtype)) != host.dtype:
        raise TypeError(f"{name}: NumPy's format has no name for {host.dtype}. Convert it with astype.")
    return host


def _writing(file: Any, suffix: str) -> AbstractContextManager[Any]:
    if hasattr(file, "write"):
        return nullcontext(file)
    return replacing(os.fspath(file).removesuffix(suffix) + suffix)


def load(
    file: Any, mmap_mode: str | None = None, allow_pickle: bool = False, *, device: DeviceLike = None
) -> Any:
    """The array in a .npy file, or a dictionary of those in a .npz file.

    Strings, dates and records cannot live on a device, so they come as NumPy arrays. So do objects, which
    need `allow_pickle`. The file is read at once, so `mmap_mode` must be one that leaves it as it is.
    """
    if mmap_mode not in (None, "r", "c"):
        raise ValueError(f"load: with mmap_mode={mmap_mode!r}, writes would not reach the file. Use fs.save.")
    with nullcontext(file) if hasattr(file, "read") else open(file, "rb") as stream:
        is_bfloat16 = _holds_bfloat16(stream)
        found = np.load(stream, allow_pickle=allow_pickle)
        if isinstance(found, np.ndarray):
            return placed(found.view(dt.bfloat16) if is_bfloat16 else found, device)
        if not hasattr(found, "zip"):  # a plain pickle
            return found
        with found:
            archive = NpzFile()
            for member in found.zip.namelist():
                with found.zip.open(member) as part:
                    archive[member.removesuffix(".npy")] = load(part, None, allow_pickle, device=device)
            return archive


def _holds_bfloat16(stream: IO[bytes]) -> bool:
    start = stream.tell()
    head = stream.read(32)
    stream.seek(start)
    return head.startswith(np.lib.format.MAGIC_PREFIX) and _BFLOAT16_HEADER in head


class NpzFile(dict[str, Array], AbstractContextManager["NpzFile"]):
    """The arrays of a .npz file. It is closed already, but programs treat it as NumPy's open one."""

    @property
    def files(self) -> list[str]:
        return list(self)

    def close(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass


def savetxt(
    fname: Any,
    X: Any,
    fmt: Any = "%.18e",
    delimiter: str = " ",
    newline: str = "\n",
    header: str = "",
    footer: str = "",
    comments: str = "# ",
    encoding: str | None = None,
) -> None:
    """Writes a vector or a matrix as text. The further arguments are those of `numpy.savetxt`."""
    host = host_data.as_numpy("savetxt", to_numpy(X))
    style = fmt, delimiter, newline, header, footer, comments, encoding
    if hasattr(fname, "write"):
        np.savetxt(fname, host, *style)
        return
    with replacing(fname) as file, _compressing(file, os.path.splitext(fname)[1]) as stream:
        text = codecs.getwriter(encoding or "utf-8")(stream)
        np.savetxt(text, host, *style)


def _compressing(file: IO[bytes], suffix: str) -> AbstractContextManager[Any]:
    import bz2  # these three are slow to import
    import gzip
    import lzma

    if suffix == ".gz":
        return gzip.GzipFile("", "wb", fileobj=file)
    module = {".bz2": bz2, ".xz": lzma, ".lzma": lzma}.get(suffix)
    return module.open(file, "wb") if module else nullcontext(file)


def loadtxt(
    fname: Any,
    dtype: Any = float,
    comments: Any = "#",
    delimiter: Any = None,
    converters: Any = None,
    skiprows: int = 0,
    usecols: Any = None,
    unpack: bool = False,
    ndmin: int = 0,
    encoding: str | None = None,
    max_rows: int | None = None,
    *,
    quotechar: str | None = None,
    like: Any = None,
    device: DeviceLike = None,
) -> Any:
    """The numbers in a text file. The further arguments are those of `numpy.loadtxt`.

    Records and text stay in NumPy arrays. With `unpack=True`, columns of several dtypes come as a list.
    """
    return _read_text(np.loadtxt, **locals())


def genfromtxt(
    fname: Any,
    dtype: Any = float,
    comments: Any = "#",
    delimiter: Any = None,
    skip_header: int = 0,
    skip_footer: int = 0,
    converters: Any = None,
    missing_values: Any = None,
    filling_values: Any = None,
    usecols: Any = None,
    names: Any = None,
    excludelist: Any = None,
    deletechars: str = " !#$%&'()*+,-./:;<=>?@[\\]^{|}~",
    replace_space: str = "_",
    autostrip: bool = False,
    case_sensitive: bool | str = True,
    defaultfmt: str = "f%i",
    unpack: bool | None = None,
    usemask: bool = False,
    loose: bool = True,
    invalid_raise: bool = True,
    max_rows: int | None = None,
    encoding: str | None = None,
    *,
    ndmin: int = 0,
    like: Any = None,
    device: DeviceLike = None,
) -> Any:
    """`loadtxt` for a file with gaps. The further arguments are those of `numpy.genfromtxt`."""
    return _read_text(np.genfromtxt, **locals())


def _read_text(read: Callable[..., Any], fname: Any, device: DeviceLike, **options: Any) -> Any:
    # Spreadsheets begin a file with a byte order mark, for which `genfromtxt` would give NaN.
    if not isinstance(fname, str | os.PathLike):
        fname = _without_byte_order_mark(fname)
    elif codecs.lookup(options["encoding"] or "utf-8").name == "utf-8":
        options["encoding"] = "utf-8-sig"
    found = read(fname, **options)
    parts = found if isinstance(found, list) else [found]
    if any(np.ma.is_masked(part) for part in parts):
        raise TypeError(
            f"{read.__name__}: values are missing, and a Fusile array has no mask. "
            f"Read the file with numpy.{read.__name__}, and pass the result's .filled(value) to fs.asarray."
        )
    return [placed(part, device) for part in parts] if isinstance(found, list) else placed(found, device)


def _without_byte_order_mark(lines: Iterable[Any]) -> Iterator[Any]:
    for line in lines:
        yield line.removeprefix(codecs.BOM_UTF8 if isinstance(line, bytes) else "\ufeff")


def fromfile(
    file: Any,
    dtype: Any = float,
    count: int = -1,
    sep: str = "",
    offset: int = 0,
    *,
    device: DeviceLike = None,
) -> Any:
    """A vector of the raw elements in a file, or with `sep` of the numbers in its text."""
    return placed(np.fromfile(file, dtype, count, sep, offset), device)


def fromstring(
    string: Any, dtype: Any = float, count: int = -1, *, sep: str, device: DeviceLike = None
) -> Any:
    """A vector of the numbers in a text, which `sep` separates."""
    return placed(np.fromstring(string, dtype, count, sep=sep), device)


def fromiter(iter: Iterable[Any], dtype: Any, count: int = -1, *, device: DeviceLike = None) -> Any:
    """A vector of the items that an iterable gives."""
    return placed(np.fromiter(iter, dtype, count), device)


def frombuffer(
    buffer: Any, dtype: Any = float, count: int = -1, offset: int = 0, *, device: DeviceLike = None
) -> Any:
    """A vector that is a copy of the bytes in a buffer."""
    return placed(np.frombuffer(buffer, dtype, count, offset), device)
