"""NumPy's casting rules, extended to bfloat16."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._dtypes import DType
from fusile._numpy import assignment


def allows(source: DType, target: DType, casting: Any) -> bool:
    if casting == "same_kind":
        return assignment.is_same_kind(source, target)
    if casting == "safe" and dt.bfloat16 in (source, target):
        return ops.result_type(source, target) is target
    return np.can_cast(source, target, casting)


def check(name: str, source: DType | type, target: DType, casting: str) -> None:
    """Raises unless the rule allows the cast. A Python number may become any dtype of its kind or above."""
    if isinstance(source, type):
        source = ops.result_type(source, target)
    if not allows(source, target, casting):
        raise TypeError(
            f"{name}: cannot cast {source} to {target} under the rule {casting!r}. "
            'Use astype, or pass casting="unsafe".'
        )
