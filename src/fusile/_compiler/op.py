"""What an elementwise op is. The ops themselves are declared in `ops`."""

from __future__ import annotations

import cmath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, TypeAlias

from fusile import _dtypes as dt
from fusile._dtypes import DType

if TYPE_CHECKING:
    from fusile._compiler.builder import Builder
    from fusile._compiler.scalar import Scalar

#: An operand's type. `int`, `float` and `complex` stand for Python's numbers, which are weak.
Type: TypeAlias = DType | type

#: Gives the dtypes that the operands are converted to, then the dtype of the result. Raises TypeError.
Typing: TypeAlias = Callable[["Op", tuple[Type, ...]], tuple[DType, ...]]

#: Called with a builder and the operands. Half precision arrives as float32 and is rounded afterwards.
Code: TypeAlias = Callable[..., "Scalar"]

OPS: dict[str, Op] = {}

_NUMBERS = (int, float, complex)


@dataclass(frozen=True, slots=True)
class IrCode:
    """The code of an op that is one of the IR's primitives."""

    name: str

    def __call__(self, builder: Builder, *operands: Scalar) -> Scalar:
        return builder.primitive(self.name, *operands)


@dataclass(frozen=True, eq=False, slots=True)
class Typed:
    """An op at fixed dtypes. There is one object for each, so it hashes by identity."""

    op: Op
    inputs: tuple[DType, ...]
    output: DType
    primitive: str | None  #: the one that does it all, with no conversion before or after

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def cost(self) -> int:
        return self.op.cost

    @property
    def check(self) -> Typed | None:
        """Itself if it can fault, as a power of signed integers does."""
        return self if self.op.name == "pow" and self.output.kind == "i" else None

    def emit(self, builder: Builder, operands: Sequence[Any]) -> Scalar:
        return builder.emit(self, operands)

    def made_of(self) -> tuple[object, ...]:
        return self.op, self.inputs, self.output


class OwnOp:
    """The op of one primitive, which is in no table and has no slopes."""

    def __init__(self, name: str, cost: int, code: Callable[..., Scalar | None]) -> None:
        self.name, self.cost, self._code = name, cost, code

    def emit(self, builder: Builder, operands: Sequence[Any]) -> Scalar | None:
        return self._code(builder, *operands)

    def made_of(self) -> tuple[object, ...]:
        return self.name, self.cost, self._code


def own_op(name: str, cost: int) -> Callable[[Callable[..., Scalar | None]], Callable[..., OwnOp]]:
    """Decorates `code(builder, *operands, **options)`. Called with options, it gives the one op for them."""
    return lambda code: lru_cache(1024)(lambda **options: OwnOp(name, cost, partial(code, **options)))


class Slope:
    """The derivative of an op in one operand, written once for arrays and for scalars in kernels.

    The formula names what it needs: `xp` (a namespace with every op, and `astype`), the operands `x`, `y`
    and `z`, and the result `out`. Autodiff saves only those. It returns the slope, which may be a Python
    number. A map that is linear but no multiplication, such as `where` or `conj`, names `g` too and
    returns the cotangent `g` pulled back through it. On real values that is also the pushed tangent.

    `g` has the dtype of the result. A formula that names it gets the operands as they were passed; any
    other gets them converted to that dtype, so `xp.astype` must take Python numbers too. Half precision
    is converted to float32, in which a slope fits wherever its product with `g` does.
    """

    def __init__(self, formula: Callable[..., Any]) -> None:
        self.formula = formula
        self.needs = formula.__code__.co_varnames[: formula.__code__.co_argcount]
        self.values = tuple(name for name in self.needs if name not in ("xp", "g"))

    def times(self, xp: Any, g: Any, values: Mapping[str, Any]) -> Any:
        """`g` times the slope, where a zero `g` gives zero whatever the slope is."""
        takes_g, operands = "g" in self.needs, []
        if self.values and not takes_g:
            g = xp.astype(g, dt.widened(g.dtype))
        for name in self.needs:
            value = xp if name == "xp" else g if name == "g" else values[name]
            operands.append(value if takes_g or value is xp else _promoted(xp, value, g.dtype))
        slope = self.formula(*operands)
        return slope if takes_g else chained(xp, g, slope)


def _promoted(xp: Any, value: Any, dtype: DType) -> Any:
    own = getattr(value, "dtype", None)
    if own is dtype or (own is not None and own.kind == "c" and dtype.kind != "c"):
        return value
    return xp.astype(value, dtype)


def chained(xp: Any, g: Any, slope: Any) -> Any:
    """The `chain` op, or less where the slope is a finite Python number."""
    if isinstance(slope, _NUMBERS) and cmath.isfinite(slope):
        return g if slope == 1 else -g if slope == -1 else g * slope
    return xp.chain(g, slope)


class Op:
    """One entry of the op table.

    `reference` computes it on the host. Those of `fs.scipy.special` have None, and tests of their own.
    `code` maps kind letters of the last converted operand ("b", "iu", "fc"...) to the code for them.
    `slopes` has a formula for each operand, or None where the result is constant in it.
    `cost` is roughly the number of instructions, which decides whether to recompute or to store.
    `simplifies` names the Python numbers with which `ops.simplify` can change it.
    Unless it `widens`, its code sees half precision.
    """

    def __init__(
        self,
        name: str,
        arity: int,
        typing: Typing,
        reference: Any,
        code: Mapping[str, Code],
        slopes: Sequence[Callable[..., Any] | None] = (),
        *,
        cost: int = 1,
        public: bool = True,
        simplifies: tuple[type, ...] = (),
        widens: bool = True,
    ) -> None:
        self.name = name
        self.arity = arity
        self.reference = reference
        self.code = {kind: emit for kinds, emit in code.items() for kind in kinds}
        self.slopes = tuple(Slope(slope) if slope else None for slope in slopes or [None] * arity)
        self.cost = cost
        self.public = public
        self.simplifies = simplifies
        self.widens = widens
        self.resolved: dict[tuple[Type, ...], Typed] = {}
        self._typing = typing
        self._typed: dict[tuple[DType, ...], Typed] = {}
        OPS[name] = self

    def resolve(self, types: tuple[Type, ...]) -> Typed:
        """The op for operands of these types, by NumPy's promotion."""
        # NumPy says that `float == float64`, but their hashes differ, so the dictionary tells them apart.
        typed = self.resolved.get(types)
        if typed is None:
            dtypes = self._typing(self, types)
            code, output = self.code.get(dt.kind(dtypes[-2])), dtypes[-1]
            is_plain = set(dtypes) == {output} and output not in dt.HALVES
            primitive = code.name if is_plain and isinstance(code, IrCode) else None
            typed = self._typed.setdefault(dtypes, Typed(self, dtypes[:-1], output, primitive))
            self.resolved[types] = typed
        return typed

    def __repr__(self) -> str:
        return f"Op({self.name!r})"
