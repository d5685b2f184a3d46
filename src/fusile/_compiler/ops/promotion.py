"""NumPy 2's promotion, asked of NumPy wherever it has an answer.

bfloat16 is unknown to NumPy's rules, so float16 stands in for it. Where the two meet, float32 does.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler.op import Op, Type, Typing
from fusile._dtypes import DType


def _stand_ins(types: Sequence[Type]) -> list[Type]:
    half = dt.float32 if any(t is dt.float16 for t in types) else dt.float16
    return [half if t is dt.bfloat16 else dt.bool_ if t is bool else t for t in types]


def _restored(dtype: DType, types: Sequence[Type]) -> DType:
    dtype = dt.canonical(dtype)
    return dt.bfloat16 if dtype is dt.float16 and any(t is dt.bfloat16 for t in types) else dtype


@lru_cache(maxsize=4096, typed=True)
def result_type(*types: Type) -> DType:
    """The common dtype of dtypes and of Python's weak `int`, `float` and `complex`."""
    samples = [t(0) if isinstance(t, type) else t for t in _stand_ins(types)]
    return _restored(np.result_type(*samples), types)


def unsupported(op: Op, types: Sequence[Type]) -> TypeError:
    names = " and ".join(f"a Python {t.__name__}" if isinstance(t, type) else str(t) for t in types)
    common = dt.kind(result_type(*types))
    if common == "b":
        advice = {"subtract": "Use ^", "negative": "Use ~"}.get(op.name, "Convert to a number with astype")
    elif common == "c":
        advice = "Take the real part or the magnitude first"
    else:
        advice = "Convert to one integer dtype with astype first"
    return TypeError(f"{op.name}: not defined for {names}. {advice}.")


def like(ufunc: np.ufunc) -> Typing:
    """The dtypes of the loop that `ufunc` would choose."""

    def typing(op: Op, types: tuple[Type, ...]) -> tuple[DType, ...]:
        known = _stand_ins(types)
        if all(isinstance(t, type) for t in known):
            known = [np.dtype(t) for t in known]
        try:
            return tuple(_restored(dtype, types) for dtype in ufunc.resolve_dtypes((*known, None)))
        except TypeError:
            raise unsupported(op, types) from None

    return typing


def common(op: Op, types: tuple[Type, ...]) -> tuple[DType, ...]:
    return (result_type(*types),) * (len(types) + 1)


def comparison(op: Op, types: tuple[Type, ...]) -> tuple[DType, ...]:
    """Signed integers meet uint64 with no detour through float64."""
    dtype = result_type(*types)
    kinds = "".join(dt.kind(result_type(t)) for t in types)
    if dtype is dt.float64 and kinds in ("iu", "ui"):
        return (*[dt.int64 if kind == "i" else dt.uint64 for kind in kinds], dt.bool_)
    return dtype, dtype, dt.bool_


def logical(op: Op, types: tuple[Type, ...]) -> tuple[DType, ...]:
    return (dt.bool_,) * (len(types) + 1)


def choice(op: Op, types: tuple[Type, ...]) -> tuple[DType, ...]:
    return (dt.bool_, *common(op, types[1:]))


def part(op: Op, types: tuple[Type, ...]) -> tuple[DType, ...]:
    dtype = result_type(*types)
    return dtype, dt.real_part(dtype)


def assembly(op: Op, types: tuple[Type, ...]) -> tuple[DType, ...]:
    whole = result_type(*types, complex)
    return dt.real_part(whole), dt.real_part(whole), whole


def rounding(op: Op, types: tuple[Type, ...]) -> tuple[DType, ...]:
    dtype = result_type(*types)
    return (dt.float16 if dtype is dt.bool_ else dtype,) * 2
