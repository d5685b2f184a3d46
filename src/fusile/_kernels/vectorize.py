"""NumPy's spelling of `elementwise`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fusile._kernels.elementwise import elementwise
from fusile._numpy import creation


def vectorize(pyfunc: Callable[..., Any], otypes: Sequence[Any] | None = None) -> Callable[..., Any]:
    """`elementwise`, which compiles `pyfunc` for the device, with the results converted to `otypes`."""
    compiled = elementwise(pyfunc)

    @functools.wraps(pyfunc)
    def vectorized(*args: Any, **kwargs: Any) -> Any:
        # To `elementwise` a list is a tree of numbers, and to NumPy it is an array.
        arrays = [
            creation.operand("vectorize", x) if isinstance(x, list | tuple | range) else x for x in args
        ]
        found = compiled(*arrays, **kwargs)
        if otypes is None:
            return found
        results = found if isinstance(found, tuple) else (found,)
        if len(results) != len(otypes):
            raise ValueError(f"vectorize: otypes has {len(otypes)} entries, for {len(results)} results")
        converted = tuple(x.astype(dtype) for x, dtype in zip(results, otypes, strict=True))
        return converted if isinstance(found, tuple) else converted[0]

    return vectorized
