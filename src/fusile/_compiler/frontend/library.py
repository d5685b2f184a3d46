"""The functions and attributes that the front end knows: builtins, and those of `math`, NumPy and Fusile.

A handler takes the translator, then the arguments of the call.
"""

from __future__ import annotations

import cmath
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from types import FunctionType
from typing import Any, TypeAlias

import numpy as np

from fusile import _scipy_ufuncs
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.frontend import prelude, simt, spans
from fusile._compiler.frontend.translator import Translator, spelled
from fusile._compiler.frontend.values import (
    WEAK,
    Computed,
    Range,
    Reference,
    Text,
    Value,
    View,
    describe,
    dtype_of,
    input_of,
    is_number,
    kind_of,
    read,
    span_of,
    type_of,
)
from fusile._compiler.op import OPS, Op
from fusile._errors import CompileError
from fusile._native import Shortcut

Handler: TypeAlias = Callable[..., Value]


def lookup(cx: Translator, callee: Value) -> Handler | Reference:
    """The handler for a call, or what to call instead, or the callee itself if it is to be inlined."""
    if isinstance(callee, np.dtype):
        return lambda cx, value: _astype(cx, value, callee)
    if isinstance(callee, _Method):
        return callee.handler
    if not isinstance(callee, Reference) or not callable(callee.target):
        raise cx.unexpected(callee, "a function")
    target = callee.target
    if (ours := _scipy_ufuncs.counterpart(target)) is not None:
        callee.identity()
        return lookup(cx, callee.beside(ours, callee.path))
    if isinstance(target, FunctionType) and hasattr(target, "__wrapped__"):
        # A wrapper has copied the name and the attributes of what it wraps, but may do something else.
        stands_in = getattr(target, "_scalar_function", None) is target.__wrapped__
        return lookup(cx, callee.attribute("_scalar_function")) if stands_in else callee
    if hasattr(target, "_scalar_function"):
        return callee.attribute("_scalar_function")
    found = _known(target)
    if found is not None:
        callee.identity()
        return (
            callee.beside(found, callee.path)
            if getattr(found, "__module__", "") == prelude.__name__
            else found
        )
    if isinstance(target, FunctionType):
        return callee
    if type(target) is Shortcut:
        return lookup(cx, callee.attribute("__wrapped__"))
    if isinstance(inspect.getattr_static(type(target), "__call__", None), FunctionType):
        return callee.attribute("__call__")
    raise CompileError(
        f"{callee.path} cannot be called in a kernel. Use math, fs.* on numbers, or a plain function."
    )


def _known(target: Any) -> Handler | None:
    if id(target) in _HANDLERS:
        return _HANDLERS[id(target)]
    if isinstance(getattr(target, "_op", None), Op):
        return partial(_apply, target._op)
    if isinstance(target, type) and issubclass(target, np.generic):
        return lambda cx, value: cx.cast(cx.number(value), cx.dtype(np.dtype(target)))
    module, name = str(getattr(target, "__module__", "")), getattr(target, "__name__", "")
    if module == "fusile.simt":
        return simt.HANDLERS.get(name)
    return _ARRAY_FUNCTIONS.get(name) if module.partition(".")[0] in ("fusile", "numpy") else None


def invoke(
    cx: Translator, callee: Value, handler: Handler, args: list[Value], keywords: dict[str, Value]
) -> Value:
    try:
        inspect.signature(handler).bind(cx, *args, **keywords)
    except TypeError as error:
        raise CompileError(f"this call of {describe(callee)} does not fit it in a kernel: {error}.") from None
    return handler(cx, *args, **keywords)


def explained(function: FunctionType, error: Exception) -> str | None:
    """Why a function of this package could not be inlined, for a message at the user's line."""
    module = function.__globals__.get("__name__", "")
    if module == prelude.__name__:
        return str(error).splitlines()[0]
    return "it works on whole arrays. Call it outside." if module.startswith("fusile.") else None


# Attributes


@dataclass(frozen=True)
class _Method:
    handler: Handler


def attribute(cx: Translator, value: Value, name: str) -> Value:
    if isinstance(value, Reference) and not value.is_data():
        return value.attribute(name)
    value = read(value)
    if isinstance(value, View):
        if name == "size":
            return reduce(partial(cx.apply, "multiply"), value.shape or [1])
        if name == "T":
            return replace(
                value, shape=value.shape[::-1], strides=value.strides[::-1], element=None, swept=None
            )
        known = {"shape": value.shape, "ndim": len(value.shape), "dtype": value.storage.dtype}
        if name in known:
            return known[name]
    if isinstance(value, np.dtype) and name in ("type", "itemsize"):
        return value if name == "type" else value.itemsize
    if is_number(value) or (isinstance(value, View) and (value.element or not value.shape)):
        if name in ("real", "imag"):
            return cx.apply(name, cx.number(value))
        if name == "dtype":
            return dtype_of(type_of(value))
        if name == "astype":
            return _Method(lambda cx, dtype: _astype(cx, value, dtype))
        if name in ("conj", "conjugate"):
            return _Method(lambda cx: cx.apply("conj", cx.number(value)))
    advice = " Arrays have .shape, .size, .ndim, .dtype and .T there." if isinstance(value, View) else ""
    raise CompileError(f"{describe(value)} has no attribute `{name}` in a kernel.{advice}")


def items(cx: Translator, value: Value) -> tuple[Value, ...]:
    value = read(value)
    if isinstance(value, View) and value.shape:
        raise CompileError(f"expected a tuple, not {describe(value)}. Loop over it, or over range(len(...)).")
    if not isinstance(value, tuple):
        raise cx.unexpected(value, "a tuple")
    return value


# Numbers


def _apply(op: Op, cx: Translator, *operands: Value) -> Value:
    if len(operands) != op.arity:
        raise CompileError(f"{op.name} takes {op.arity} numbers in a kernel, not {len(operands)}.")
    return cx.apply(op.name, *map(cx.number, operands))


def _astype(cx: Translator, x: Value, dtype: Value) -> Value:
    return cx.cast(cx.number(x), cx.dtype(dtype))


def _real(cx: Translator, value: Value) -> Value:
    """As `math` takes its arguments, but that a float keeps its dtype."""
    value = cx.number(value)
    return value if kind_of(value) == "f" else cx.cast(value, float)


def _math(name: str) -> Handler:
    def handler(cx: Translator, *operands: Value) -> Value:
        result = _apply(OPS[name], cx, *[_real(cx, x) for x in operands])
        return cx.cast(result, bool) if kind_of(result) == "b" else result

    return handler


def _cmath(name: str) -> Handler:
    return lambda cx, z: cx.apply(name, _complex(cx, z) if kind_of(cx.number(z)) != "c" else cx.number(z))


def _whole(name: str) -> Handler:
    def handler(cx: Translator, x: Value) -> Value:
        x = cx.number(x)
        return cx.cast(cx.apply(name, x) if kind_of(x) == "f" else x, int)

    return handler


def _round(cx: Translator, number: Value, ndigits: Value = None) -> Value:
    return _whole("rint")(cx, number) if ndigits is None else _round_to(cx, number, ndigits)


def _round_to(cx: Translator, x: Value, decimals: Value = 0) -> Value:
    x, digits = cx.number(x), cx.constant(decimals, "the number of digits")
    if digits == 0 or (digits > 0 and kind_of(x) in "iu"):
        return cx.apply("round", x)
    there, back = ("multiply", "divide") if digits > 0 else ("divide", "multiply")
    scale = 10.0 ** min(abs(digits), 308)
    return cx.cast(cx.apply(back, cx.apply("rint", cx.apply(there, x, scale)), scale), type_of(x))


def _log(cx: Translator, x: Value, base: Value = None) -> Value:
    result = cx.apply("log", _real(cx, x))
    return result if base is None else cx.apply("divide", result, _log(cx, base))


def _float(cx: Translator, x: Value = 0.0) -> Value:
    try:
        return float(x) if isinstance(x, str) else cx.cast(cx.number(x), float)
    except ValueError as error:
        raise CompileError(f"{error}.") from None


def _complex(cx: Translator, real: Value = 0, imag: Value = 0) -> Value:
    """Parts of float32 give complex64."""
    real, imag = cx.number(real), cx.number(imag)
    if "c" in (kind_of(real), kind_of(imag)):
        return cx.apply("add", real, cx.apply("multiply", imag, 1j))
    if type(real) is not Computed and type(imag) is not Computed:
        return complex(real, imag)
    return cx.apply("complex_from", _real(cx, real), _real(cx, imag))


def _extreme(name: str, comparison: str) -> Handler:
    """Python keeps the first unless a later one beats it, which matters for NaN and for slopes at ties."""

    def choose(cx: Translator, x: Value, y: Value) -> Value:
        if kind_of(x) in "iu" and kind_of(y) in "iu":
            return cx.apply(name, x, y)
        return cx.apply("where", cx.apply(comparison, y, x), y, x)

    def handler(cx: Translator, first: Value, *others: Value) -> Value:
        candidates = (first, *others) if others else items(cx, first)
        if not candidates:
            raise CompileError(f"an empty tuple has no {name}.")
        return reduce(partial(choose, cx), map(cx.number, candidates))

    return handler


def _stop_gradient(cx: Translator, x: Value) -> Value:
    x = read(x)
    if isinstance(x, tuple):
        return tuple(_stop_gradient(cx, item) for item in x)
    x = cx.number(x)
    if type(x) is not Computed:
        return x
    return replace(x, cell=cx.effect("pure", lambda b, value: b.variable(value), x, to=x.cell.dtype).cell)


# Sequences


def _len(cx: Translator, value: Value) -> Value:
    value = read(value)
    return value.shape[0] if isinstance(value, View) and value.shape else len(items(cx, value))


def _range(cx: Translator, first: Value, stop: Value = None, step: Value = 1) -> Range:
    bounds = (0, first, step) if stop is None else (first, stop, step)
    start, stop, step = (cx.integer(bound, "a bound of a range") for bound in bounds)
    source = input_of(step)
    if source and source.value > 0:  # as in a grid-stride loop, which then needs no division
        cx.assumptions[None, 0, source] = None
        step = spans.above(step, 0, strictly=True)
    low, high = span_of(step)
    if low == high == 0:
        raise CompileError("the step of a range cannot be zero.")
    if low <= 0 <= high:
        with cx.into(cx.branch(cx.apply("equal", step, 0)).body):
            cx.fault("stop", ["ValueError: the step of a range cannot be zero"])
    return Range(start, stop, step)


def _reversed(cx: Translator, sequence: Value) -> Value:
    if isinstance(sequence, Range) and span_of(sequence.step) == (1, 1):
        return Range(cx.apply("subtract", sequence.stop, 1), cx.apply("subtract", sequence.start, 1), -1)
    return items(cx, sequence)[::-1]


def _zip(cx: Translator, *sequences: Value, strict: Value = False) -> Value:
    columns = [items(cx, sequence) for sequence in sequences]
    if read(strict) and len(set(map(len, columns))) > 1:
        raise CompileError(f"zip: the tuples have different lengths, {[*map(len, columns)]}.")
    return tuple(zip(*columns, strict=False))


# Text


def text(cx: Translator, value: Value) -> list[Value]:
    """A value as strings and real numbers."""
    value = read(value)
    if isinstance(value, Text):
        return value
    if isinstance(value, tuple):
        return spelled([text(cx, item) for item in value])
    if value is None or isinstance(value, (str, np.dtype, *WEAK)):
        return [str(value)]
    value = cx.number(value)
    if kind_of(value) == "c":
        return ["complex(", cx.apply("real", value), ", ", cx.apply("imag", value), ")"]
    return [value]


def _print(cx: Translator, *values: Value, sep: Value = " ") -> None:
    pieces = [piece for value in values for piece in (*text(cx, value), *text(cx, sep))]
    pieces = pieces[: len(pieces) - len(text(cx, sep))]

    def code(b: Builder, *numbers: Any) -> None:
        operands = iter(numbers)
        b.add_statement(ir.Print(tuple(p if isinstance(p, str) else next(operands).operand for p in pieces)))

    cx.effect("print", code, *[piece for piece in pieces if not isinstance(piece, str)])


#: The ops that `math` has under the same name. The table below overrides those that it treats otherwise.
_FLOAT_FUNCTIONS = [name for name in OPS if hasattr(math, name)]

_KNOWN: dict[Any, Handler] = {
    **{op.reference: partial(_apply, op) for op in OPS.values() if isinstance(op.reference, np.ufunc)},
    **{getattr(math, name): _math(name) for name in _FLOAT_FUNCTIONS},
    **{getattr(cmath, name): _cmath(name) for name in _FLOAT_FUNCTIONS if hasattr(cmath, name)},
    **{getattr(math, name): _whole(name) for name in ("floor", "ceil", "trunc")},
    **prelude.REPLACEMENTS,
    math.degrees: _math("rad2deg"),
    math.radians: _math("deg2rad"),
    math.log: _log,
    math.ldexp: lambda cx, x, i: cx.apply("ldexp", _real(cx, x), cx.integer(i, "the exponent")),
    abs: partial(_apply, OPS["abs"]),
    pow: partial(_apply, OPS["pow"]),
    min: _extreme("minimum", "less"),
    max: _extreme("maximum", "greater"),
    round: _round,
    bool: lambda cx, x=False: cx.truth(x),
    int: lambda cx, x=0: cx.cast(cx.number(x), int),
    float: _float,
    complex: _complex,
    len: _len,
    range: _range,
    tuple: items,
    reversed: _reversed,
    zip: _zip,
    enumerate: lambda cx, sequence, start=0: tuple(
        enumerate(items(cx, sequence), cx.constant(start, "the start"))
    ),
    print: _print,
}
if hasattr(math, "fma"):
    _KNOWN[math.fma] = simt.HANDLERS["fma"]

#: By identity, because a callable need not be hashable.
_HANDLERS = {id(target): handler for target, handler in _KNOWN.items()}

#: Functions of NumPy and Fusile that are not ufuncs, by name.
_ARRAY_FUNCTIONS: dict[str, Handler] = {
    **{name: partial(_apply, OPS[name]) for name in ("where", "real", "imag")},
    "round": _round_to,
    "astype": _astype,
    "clip": prelude.clip,
    "divmod": prelude.REPLACEMENTS[divmod],
    "modf": prelude.REPLACEMENTS[math.modf],
    "stop_gradient": _stop_gradient,
}
