"""A tree's parameters as one vector. This lies below the arrays, so it asks them for their namespace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusile._trees.hidden import is_array, is_floating
from fusile._trees.walks import Walk


def raveled(walked: Walk) -> tuple[Any, Callable[[Any], Any]]:
    """`tree.ravel`."""
    roles = walked.roles()
    arrays = {id(x): x for x in walked.leaves if is_array(x) and is_floating(x) and id(x) not in roles}
    if not arrays:
        raise TypeError(
            f"tree.ravel: {walked.tree!r:.60} has no floating arrays, apart from buffers and frozen ones"
        )
    xp = _namespace(*arrays.values())
    whole = xp.concat([x.reshape(-1) for x in arrays.values()])

    def unravel(vector: Any) -> Any:
        """The tree with the vector's numbers as its parameters, in their own dtypes."""
        xp = _namespace(vector, whole)
        vector = xp.asarray(vector, device=None if isinstance(whole, np.ndarray) else whole.device)
        if vector.shape != whole.shape:
            raise ValueError(f"unravel: expected a vector of shape {whole.shape}, got {vector.shape}")
        made, start = {}, 0
        for key, x in arrays.items():
            part = vector[start : start + x.size].reshape(x.shape)
            made[key] = (part.real if x.dtype.kind != "c" else part).astype(x.dtype)
            start += x.size
        return walked.structure.build([made.get(id(leaf), leaf) for leaf in walked.leaves])

    return whole, unravel


def _namespace(*values: Any) -> Any:
    """Fusile, unless all the arrays are NumPy's."""
    return next(
        (x.__array_namespace__() for x in values if is_array(x) and not isinstance(x, np.ndarray)), np
    )
