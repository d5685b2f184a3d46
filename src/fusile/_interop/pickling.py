"""Pickles. They are a stored format: what each version passes to `fs.unpickle_array` never changes.

Version 1 holds the names of the dtype and the device, the shape, and little-endian elements in C order.
"""

from __future__ import annotations

import pickle
import warnings
from typing import Any, SupportsIndex

import numpy as np

from fusile import _dtypes as dt
from fusile._backends import device_table
from fusile._core import taping, transfer
from fusile._core.array import SCALARS, Array, Mode
from fusile._core.host_data import Host
from fusile._errors import DeviceError
from fusile._numpy import creation

VERSION = 1
_DTYPES = {dtype.name: dtype for dtype in dt.ALL}


def reduce(x: Array, protocol: SupportsIndex) -> tuple[Any, ...]:
    taping.refuse_tracked(x, "pickle")
    raw = elements_of(x)
    data = pickle.PickleBuffer(raw.data) if int(protocol) >= 5 else raw.tobytes()
    return unpickle_array, (VERSION, x.dtype.name, x.shape, x.device.name, x._mode in SCALARS, data)


def elements_of(x: Array) -> Host:
    return transfer.to_numpy(x).reshape(-1).view(np.uint8)


def unpickle_array(version: int, *fields: Any) -> Array:
    """What `pickle.load` calls to make an array. It is public so that stored pickles can rely on its name."""
    if version != VERSION:
        raise pickle.UnpicklingError(
            f"this array was pickled in format {version}, and this Fusile reads {VERSION}. Upgrade Fusile."
        )
    dtype, shape, name, is_scalar, data = fields
    try:
        device = device_table.device(name)
    except DeviceError:
        device = device_table.device(None)
        message = f"an array was pickled on {name}, which this machine lacks, so it goes to {device}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    x = creation.asarray(np.frombuffer(data, _DTYPES[dtype]).reshape(shape), device=device)
    if is_scalar:
        x._mode = Mode.SCALAR
    return x
