"""Polynomials as vectors of coefficients, with the highest power first, and as `poly1d` objects."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.exceptions import RankWarning

from fusile import _dtypes as dt
from fusile._core import transfer
from fusile._core.array import Array
from fusile._numpy import creation, ranges
from fusile._numpy.calculus import convolve
from fusile._numpy.contractions import vecdot
from fusile._numpy.dtypes import finfo, inexact_type
from fusile._numpy.editing import trim_zeros
from fusile._numpy.inspection import isscalar
from fusile._numpy.joining import concat, stack
from fusile._numpy.padding import pad
from fusile._numpy.pointwise import array_equal, choose_by, isclose
from fusile._numpy.searching import flatnonzero
from fusile._numpy.sorting import sort
from fusile._numpy.ufuncs import abs, sqrt
from fusile._numpy.views import with_rank
from fusile._primitives import checks

__all__ = [
    "poly", "poly1d", "polyadd", "polyder", "polydiv", "polyfit", "polyint", "polymul", "polysub", "polyval",
    "roots", "vander",
]  # fmt: skip

_ARRAYS = (Array, np.ndarray, np.generic)


def _coefficients(name: str, *polynomials: Any) -> list[Array]:
    found = [with_rank(p, 1) for p in creation.operands(name, *map(_bare, polynomials))]
    if any(p.ndim != 1 for p in found):
        raise ValueError(f"{name}: coefficients must be vectors, not shapes {[p.shape for p in found]}")
    return found


def _bare(p: Any) -> Any:
    return p.coeffs if isinstance(p, poly1d) else p


def _like(coefficients: Array, *given: Any) -> Any:
    """A `poly1d` if any of the polynomials that were given is one."""
    return poly1d(coefficients) if any(isinstance(p, poly1d) for p in given) else coefficients


def polyval(p: Any, x: Any) -> Any:
    """The polynomial with the coefficients `p` at `x`, by Horner's rule. A `poly1d` as `x` is substituted."""
    if isinstance(x, poly1d):
        p, y = creation.operand("polyval", _bare(p), x.coeffs._value.engine), 0 * x
    else:
        p, x = creation.operands("polyval", _bare(p), x)
        y = creation.zeros_like(x)
    for coefficient in p:
        y = y * x + coefficient
    return y


def _aligned(name: str, a1: Any, a2: Any) -> list[Array]:
    found = _coefficients(name, a1, a2)
    return [pad(p, (max(map(len, found)) - len(p), 0)) for p in found]


def polyadd(a1: Any, a2: Any) -> Any:
    """The sum of two polynomials."""
    return _like(operator.add(*_aligned("polyadd", a1, a2)), a1, a2)


def polysub(a1: Any, a2: Any) -> Any:
    """The difference of two polynomials."""
    return _like(operator.sub(*_aligned("polysub", a1, a2)), a1, a2)


def polymul(a1: Any, a2: Any) -> Any:
    """The product of two polynomials. It waits, to drop their leading zeros."""
    a, b = map(_trimmed, _coefficients("polymul", a1, a2))
    return _like(convolve(a, b), a1, a2)


def _trimmed(coefficients: Array) -> Array:
    rest = trim_zeros(coefficients, "f")
    return rest if rest.size else creation.zeros_like(coefficients, shape=1)


def polydiv(u: Any, v: Any) -> tuple[Any, Any]:
    """The quotient and the remainder. It waits, to drop the remainder's leading zeros."""
    rest, divisor = _coefficients("polydiv", u, v)
    rest = rest.astype(inexact_type(rest, divisor))
    digits = []
    for place in range(len(rest) - len(divisor) + 1):
        digits.append(1 / divisor[0] * rest[place])
        rest[place : place + len(divisor)] -= digits[-1] * divisor
    quotient = stack(digits) if digits else creation.zeros_like(rest, shape=1)
    kept = flatnonzero(~isclose(rest, 0))
    return _like(quotient, u, v), _like(rest[int(kept[0]) if kept.size else -1 :], u, v)


def polyint(p: Any, m: int = 1, k: Any = None) -> Any:
    """The `m`-th antiderivative. `k` is the constant of each integration or of all, by default 0."""
    if m < 0:
        raise ValueError(f"polyint: the order, {m}, is negative")
    (coefficients,) = _coefficients("polyint", p)
    _, constants = _coefficients("polyint", coefficients, False if k is None else k)
    if len(constants) != 1 and len(constants) < m:
        raise ValueError(f"polyint: {m} integrations need that many constants or one, not {len(constants)}")
    for step in range(m):
        powers = ranges.arange(len(coefficients), 0, -1, device=coefficients.device)
        coefficients = concat([coefficients / powers, constants[step % len(constants), None]])
    return _like(coefficients, p)


def polyder(p: Any, m: int = 1) -> Any:
    """The `m`-th derivative."""
    (coefficients,) = _coefficients("polyder", p)
    if m < 0:
        raise ValueError(f"polyder: the order, {m}, is negative")
    for _ in range(m):
        powers = ranges.arange(len(coefficients) - 1, 0, -1, device=coefficients.device)
        coefficients = coefficients[:-1] * powers
    return _like(coefficients, p)


def _eigenvalues(matrix: Array) -> Array:
    """They are real if they all can be. `linalg` is built on this package, so the namespace finds it."""
    values = matrix.__array_namespace__().linalg.eigvals(matrix)
    return values if matrix.dtype in dt.COMPLEX or values.imag.any() else values.real


def roots(p: Any) -> Array:
    """Where the polynomial is zero: the eigenvalues of its companion matrix. It waits for the device."""
    (given,) = _coefficients("roots", p)
    with_zeros = trim_zeros(given.astype(inexact_type(given)), "f")
    core = trim_zeros(with_zeros, "b")
    if len(core) > 1:
        companion = ranges.eye(len(core) - 1, k=-1, dtype=core.dtype, device=core.device)
        companion[0] = -core[1:] / core[0]
        found = _eigenvalues(companion)
    else:
        found = creation.empty(0, device=core.device)
    return pad(found, (0, len(with_zeros) - len(core)))


def poly(seq_of_zeros: Any) -> Array:
    """The monic polynomial with these roots, or the characteristic one of a square matrix.

    Complex roots make it wait, since the result is real if they come in conjugate pairs.
    """
    zeros = with_rank(creation.operand("poly", seq_of_zeros), 1)
    if zeros.ndim == 2 and zeros.shape[0] == zeros.shape[1] > 0:
        zeros = _eigenvalues(zeros)
    elif zeros.ndim != 1:
        raise ValueError(f"poly: needs a vector of roots or a square matrix, got shape {zeros.shape}")
    product = creation.zeros_like(zeros, inexact_type(zeros), shape=len(zeros) + 1)
    product[0] = 1
    for zero in zeros:
        product[1:] -= zero * product[:-1]
    if zeros.dtype in dt.COMPLEX and array_equal(sort(zeros), sort(zeros.conj())):
        return product.real.copy()
    return product if len(zeros) else product[0]


def vander(x: Any, N: int | None = None, increasing: bool = False) -> Array:
    """The matrix whose columns are the first `N` powers of the vector `x`, by default the highest first."""
    x = creation.operand("vander", x)
    if x.ndim != 1:
        raise ValueError(f"vander: needs a vector, got shape {x.shape}")
    exponents = creation.iota(len(x) if N is None else N, dt.int64, x.device)
    return x[:, None] ** (exponents if increasing else exponents[::-1])


def polyfit(
    x: Any,
    y: Any,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: Any = None,
    cov: bool | str = False,
) -> Any:
    """The polynomial of degree `deg` that fits the points, or each column of `y`, in least squares.

    `w` multiplies the residuals. Singular values below `rcond` times the largest count as zero, which gives
    a `RankWarning`. With `full`, the result is followed instead by the squared residuals, the rank, the
    singular values and `rcond`. With `cov` it is followed by its covariance, which is scaled by the
    residuals' variance unless `cov` is "unscaled". Like `linalg`, on which it is built, it waits.
    """
    (x, y), terms = creation.operands("polyfit", x, y), int(deg) + 1
    if deg < 0:
        raise ValueError(f"polyfit: the degree, {deg}, is negative")
    if x.ndim != 1 or y.ndim not in (1, 2) or len(x) != len(y) or not x.size:
        raise TypeError(f"polyfit: needs shapes (n,) and (n,) or (n, k), got {x.shape} and {y.shape}")
    rcond = len(x) * finfo(inexact_type(x)).eps if rcond is None else rcond
    powers, sides = vander(x + 0.0, terms), y if y.ndim == 2 else y[:, None]
    if w is not None:
        w = creation.operand("polyfit", w, x._value.engine)
        if w.shape != x.shape:
            raise TypeError(f"polyfit: weights of shape {w.shape} do not fit {len(x)} points")
        powers, sides = powers * w[:, None], sides * w[:, None]

    # Columns of one length make the rank independent of the unit of `x`.
    lengths = sqrt(vecdot(powers, powers, axis=0).real)
    lengths = choose_by(lengths == 0, 1, lengths)
    linalg = x.__array_namespace__().linalg  # it is built on this package
    q, r = linalg.qr(powers / lengths)
    scaled, _, rank, singular_values = linalg.lstsq(r, q.conj().T @ sides, rcond)
    solution = scaled / lengths[:, None]
    fit = solution.reshape(terms, *y.shape[1:])
    squares = (abs(sides - powers @ solution) ** 2).sum(0)
    is_determined = checks.has_full_rank("polyfit", rank, terms)
    if full:
        return fit, squares if len(x) > terms and is_determined else squares[:0], rank, singular_values, rcond

    if not is_determined:
        message = f"polyfit: the points barely determine a degree of {deg}. Lower it, or center x."
        warnings.warn(message, RankWarning, stacklevel=2)
    if not cov:
        return fit
    if cov != "unscaled" and len(x) <= terms:
        raise ValueError(f"polyfit: scaling the covariance takes more than {terms} points, not {len(x)}")
    factor = linalg.inv(r) / lengths[:, None]
    variance = 1.0 if cov == "unscaled" else squares / (len(x) - terms)
    covariance = (factor @ factor.conj().T)[..., None] * variance
    return fit, covariance if y.ndim == 2 else covariance[..., 0]


def _reflected(of_elements: Callable[..., Any], of_polynomials: Callable[..., Any]) -> Callable[..., Any]:
    """An operator with a `poly1d` on the right. As in NumPy, an array on the left sees only coefficients."""

    def method(self: poly1d, other: Any) -> Any:
        if isinstance(other, _ARRAYS):
            return of_elements(other, self.coeffs)
        return of_polynomials(other, self)

    return method


def _product(a: Any, b: Any) -> poly1d:
    return poly1d(_bare(a) * _bare(b)) if isscalar(a) or isscalar(b) else polymul(a, b)


def _quotient(a: Any, b: Any) -> Any:
    return poly1d(_bare(a) / _bare(b)) if isscalar(a) or isscalar(b) else polydiv(a, b)


class poly1d:
    """A polynomial that can be called and calculated with, from its coefficients or with `r` its roots.

    Making one waits for the device, to drop leading zeros. `p[k]` is the coefficient of the `k`-th power.
    """

    __module__ = "fusile"
    __array_ufunc__ = None  # so that NumPy leaves `host * p` to this class, which works on the device

    def __init__(self, c_or_r: Any, r: bool = False, variable: str | None = None) -> None:
        (given,) = _coefficients("poly1d", poly(c_or_r) if r else c_or_r)
        self._coeffs = _trimmed(given)
        self.variable: str = variable or getattr(c_or_r, "variable", "x")

    @property
    def coeffs(self) -> Array:
        """The coefficients, with the highest power first."""
        return self._coeffs

    @property
    def order(self) -> int:
        """The degree."""
        return len(self._coeffs) - 1

    @property
    def roots(self) -> Array:
        """Where the polynomial is zero."""
        return roots(self)

    c = coef = coefficients = coeffs
    o, r = order, roots

    def deriv(self, m: int = 1) -> poly1d:
        """The `m`-th derivative."""
        return polyder(self, m)

    def integ(self, m: int = 1, k: Any = 0) -> poly1d:
        """The `m`-th antiderivative, with the constants `k`."""
        return polyint(self, m, k)

    def __call__(self, val: Any) -> Any:
        return polyval(self, val)

    def __len__(self) -> int:
        return self.order

    def __iter__(self) -> Iterator[Array]:
        return iter(self._coeffs)

    def __getitem__(self, power: int) -> Array:
        if 0 <= power <= self.order:
            return self._coeffs[self.order - power]
        return creation.zeros_like(self._coeffs, shape=())[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return self._coeffs.__array__(dtype, copy)

    def __repr__(self) -> str:
        return repr(self._on_the_host())

    def __str__(self) -> str:
        return str(self._on_the_host())

    def _on_the_host(self) -> np.poly1d:
        return np.poly1d(transfer.peek(self._coeffs, "printing"), variable=self.variable)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, poly1d):
            return array_equal(self._coeffs, other._coeffs)
        return self._coeffs == other if isinstance(other, _ARRAYS) else NotImplemented

    def __ne__(self, other: object) -> Any:
        if isinstance(other, poly1d):
            return not self == other
        return self._coeffs != other if isinstance(other, _ARRAYS) else NotImplemented

    __add__, __radd__ = polyadd, _reflected(operator.add, polyadd)
    __sub__, __rsub__ = polysub, _reflected(operator.sub, polysub)
    __mul__, __rmul__ = _product, _reflected(operator.mul, _product)
    __truediv__, __rtruediv__ = _quotient, _reflected(operator.truediv, _quotient)

    def __neg__(self) -> poly1d:
        return poly1d(-self._coeffs)

    def __pow__(self, exponent: int) -> poly1d:
        if exponent < 0 or exponent != int(exponent):
            raise ValueError(f"poly1d: the exponent must be a whole number from 0 up, not {exponent}")
        one = creation.ones(1, int, device=self._coeffs.device)
        return poly1d(functools.reduce(convolve, [self._coeffs] * int(exponent), one))
