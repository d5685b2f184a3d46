"""What to tell somebody who asks `fusile` for a name that it lacks."""

from __future__ import annotations

import numpy as np

_ADVICE = {
    "frompyfunc": "Use @fs.elementwise, which compiles a scalar function for the device.",
    "matrix asmatrix bmat": "Use 2-d arrays and @.",
    "polynomial": "Use fs.polyfit, fs.polyval and fs.poly1d, which put the highest power first.",
    "ma": "Use fs.where, the nan-reductions, or where= of a reduction.",
    "nditer": "Loop over fs.ndindex(x.shape), or write the loop as a @fs.kernel.",
    "shares_memory": "Use fs.may_share_memory, which compares ranges of addresses.",
    "testing": "Use numpy.testing on fs.to_numpy(x).",
    "BitGenerator MT19937 PCG64 PCG64DXSM Philox SFC64": "Use fs.random.default_rng(seed).",
    "ranf sample": "Use fs.random.random.",
    "row_stack": "Use fs.vstack.",
    "longdouble clongdouble float128 complex256 object_ str_ bytes_ void datetime64 timedelta64": (
        "Devices hold booleans, integers, and real and complex floats of up to 64 bits a part."
    ),
}


def explain(name: str, submodule: str = "") -> str:
    path = f".{submodule}" if submodule else ""
    message = f"module 'fusile{path}' has no attribute {name!r}"
    if name.startswith("_") or name not in dir(getattr(np, submodule) if submodule else np):
        return message
    advice = next(
        (text for names, text in _ADVICE.items() if name in names.split()), on_the_host(f"numpy{path}.{name}")
    )
    return f"{message}, although NumPy has. {advice}"


def on_the_host(name: str) -> str:
    return f"To use {name} on the host, move arrays with fs.to_numpy and fs.asarray."
