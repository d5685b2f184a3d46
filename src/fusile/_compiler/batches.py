"""Several float32 quotients, square roots or powers at once, for CUDA. They have the bits of single ones.

Its compiler gives each a test and a branch of its own, for operands near the ends of the range, and overlaps
none with the next. Here they share one branch, and the instructions on its quick side are the compiler's own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce

from fusile import _dtypes as dt
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar

#: A *moderate* number is within this many powers of two of 1. No step of dividing two leaves the range.
_OCTAVES = 60


def _roots(b: Builder, xs: Sequence[Scalar]) -> list[Scalar]:
    quick = [ir.Register(dt.float32) for _ in xs]
    for root, x in zip(quick, xs, strict=True):
        b.add_statement(ir.Instruction("root", (root,), args=(x.operand,)))
    above_least = [b.primitive("bitcast", x, dtype=dt.uint32) - (127 - _OCTAVES << 23) for x in xs]
    is_safe = reduce(b.maximum, above_least) <= 2 * _OCTAVES << 23
    roots = _guarded(b, is_safe, [Scalar(b, dt.float32, root) for root in quick], map(b.sqrt, xs))
    b.once(_key(roots), lambda: is_safe)  # they are moderate too
    return roots


def _reciprocals(b: Builder, xs: Sequence[Scalar]) -> list[Scalar]:
    return _guarded(b, _are_moderate(b, xs), [b.primitive("reciprocal", x) for x in xs], (1 / x for x in xs))


def _quotients(b: Builder, xs: Sequence[Scalar], ys: Sequence[Scalar]) -> list[Scalar]:
    """One numerator for all is most often 1, which saves half of the instructions."""
    quick = [b.variable(b.primitive("reciprocal", y)) for y in ys]
    with b.provided(xs[0] != 1 if _is_one_value(xs) else None):
        for reciprocal, x, y in zip(quick, xs, ys, strict=True):
            estimate = x * reciprocal
            reciprocal.set(b.primitive("fma", reciprocal, b.primitive("fma", -y, estimate, x), estimate))
    return _guarded(b, _are_moderate(b, xs) & _are_moderate(b, ys), quick, map(b.divide, xs, ys))


def _powers(b: Builder, xs: Sequence[Scalar], ys: Sequence[Scalar]) -> list[Scalar]:
    if len(xs) % 4 or not _is_one_value(ys):
        return list(map(b.pow, xs, ys))
    cells = b.local(dt.float32, len(xs), "powers")
    for place, x in enumerate(xs):
        cells[place] = x
    for first in range(0, len(xs), 4):
        start = cells.buffer, ir.Literal(dt.int32, first)
        b.add_statement(ir.Instruction("four_powers", places=(start,), args=(ys[0].operand,)))
    return [cells[place] for place in range(len(xs))]


#: By the name of the op. Each takes a builder, and for each operand its values.
FUNCTIONS: dict[str, Callable[..., list[Scalar]]] = {
    "sqrt": _roots,
    "reciprocal": _reciprocals,
    "divide": _quotients,
    "pow": _powers,
}


def _is_one_value(xs: Sequence[Scalar]) -> bool:
    return all(x is xs[0] for x in xs)


def _key(xs: Sequence[Scalar]) -> tuple[object, ...]:
    return ("moderate", *dict.fromkeys(x.operand for x in xs))


def _are_moderate(b: Builder, xs: Sequence[Scalar]) -> Scalar:
    """A NaN may pass, since it gives a NaN either way."""

    def test() -> Scalar:
        sizes = [abs(x) for x in {x.operand: x for x in xs}.values()]
        least, most = (reduce(partial(b.call, name), sizes) for name in ("fmin", "fmax"))
        return (least >= 2.0**-_OCTAVES) & (most <= 2.0**_OCTAVES)

    return b.once(_key(xs), test)


def _guarded(b: Builder, is_safe: Scalar, quick: Sequence[Scalar], careful: Iterable[Scalar]) -> list[Scalar]:
    """`careful` is lazy, so that it is computed within the branch."""
    results = [b.variable(x) for x in quick]
    with b.when(~is_safe):
        for result, value in zip(results, careful, strict=True):
            result.set(value)
    return [result.get() for result in results]
