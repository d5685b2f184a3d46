"""The iterative solvers' arguments, and their derivatives.

The iterations are not differentiated. With `A0` a constant copy of `A`, the step `x + solve(A0, b - A(x))`
leaves the solution as it is, and gives it one more order of exact derivatives in `b` and in whatever `A`
reads. Its pullback solves the adjoint system.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import fusile as fs
from fusile import _dtypes as dt
from fusile._core import batching, taping
from fusile._core.array import Array
from fusile._core.primitive import Primitive, Saved, bind, like_operand
from fusile._numpy import creation
from fusile._primitives import checks, sparse
from fusile._runtime import recorder
from fusile.scipy.sparse._arrays import entries_of, issparse, made
from fusile.scipy.sparse._entries import Entries
from fusile.scipy.sparse.linalg._iterations import Problem, conjugate_gradients, restarted_gmres
from fusile.scipy.sparse.linalg._operators import LinearOperator, Map, as_matrix, aslinearoperator, conjugate

__all__ = ["cg", "gmres"]

_Method: TypeAlias = Callable[[Problem], tuple[Array, Array]]

_RTOL = 1e-5


def cg(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: Any = _RTOL,
    atol: Any = 0.0,
    maxiter: int | None = None,
    M: Any = None,
    callback: Map | None = None,
) -> tuple[Array, Any]:
    """Solves `A @ x = b` by conjugate gradients, for a Hermitian, positive definite `A`.

    Gives `x`, and 0 if the residual's norm came within `max(rtol * norm(b), atol)`, or else `maxiter`.
    `M` approximates the inverse of `A`. `callback(x)` is called after each step.
    """
    call = _Call("cg", A, b, x0, M, rtol, atol, maxiter)
    method = partial(conjugate_gradients, steps=call.maxiter)
    return call.solved(partial(method, callback=callback), method, is_hermitian=True)


def gmres(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: Any = _RTOL,
    atol: Any = 0.0,
    restart: int | None = None,
    maxiter: int | None = None,
    M: Any = None,
    callback: Map | None = None,
    callback_type: str | None = None,
) -> tuple[Array, Any]:
    """As `cg`, for any square `A`, with up to `maxiter` cycles of `restart` steps, which is by default 20.

    With `callback_type="x"` the callback gets `x` after each cycle, and with "pr_norm" the relative norm of
    the preconditioned residual after each step. The default, "legacy", also makes `maxiter` count steps.
    """
    if callback_type not in (None, "x", "pr_norm", "legacy"):
        raise ValueError(f'gmres: callback_type is "x", "pr_norm" or "legacy", not {callback_type!r}')
    if restart is not None and operator.index(restart) < 1:
        raise ValueError(f"gmres: restart must be at least 1, not {restart}")
    call = _Call("gmres", A, b, x0, M, rtol, atol, maxiter)
    method = partial(restarted_gmres, cycles=call.maxiter, restart=min(restart or 20, len(call.b)))
    watched = (
        partial(method, after_cycle=callback)
        if callback_type == "x"
        else partial(method, after_step=callback)
    )
    if callback and callback_type in (None, "legacy"):
        watched = partial(watched, most_steps=call.maxiter)
    return call.solved(watched, method, is_hermitian=False)


class _Call:
    def __init__(
        self, name: str, A: Any, b: Any, x0: Any, M: Any, rtol: Any, atol: Any, maxiter: Any
    ) -> None:
        engine = creation.engine_among(fs.tree.leaves((b, A, x0)))
        b = creation.operand(name, b, engine)
        with fs.default_device(b.device):
            self.A, self.M = _linear(name, A), None if M is None else fs.stop_gradient(_linear(name, M))
        shape, n = self.A.shape, self.A.shape[0]
        if shape != (n, n) or b.shape not in ((n,), (n, 1)) or (self.M is not None and self.M.shape != shape):
            others = f"b has {b.shape}" + ("" if self.M is None else f" and M has {self.M.shape}")
            raise ValueError(f"{name}: A has shape {shape} and {others}, which is no square system")
        if atol is None or (type(atol) is not Array and atol < 0):
            raise ValueError(f"{name}: atol must be a number that is not negative, unlike {atol}")
        self.name, self.rtol, self.atol = name, fs.stop_gradient(rtol), fs.stop_gradient(atol)
        self.maxiter = 10 * n if maxiter is None else operator.index(maxiter)

        b = b.reshape(n).astype(dt.widened(dt.inexact(b.dtype)))
        is_typed = not isinstance(self.A, LinearOperator) or "dtype" in vars(self.A)
        self.b = b.astype(
            fs.result_type(b, self.A.dtype if is_typed else self.A @ fs.stop_gradient(b)), copy=False
        )
        if isinstance(x0, str) and x0 == "Mb":
            x0 = self.b if self.M is None else self.M @ self.b
        if x0 is not None:
            x0 = fs.stop_gradient(creation.operand(name, x0, b._value.engine)).astype(self.b.dtype)
            if x0.shape not in ((n,), (n, 1)):
                raise ValueError(f"{name}: A has shape {shape}, but x0 has {x0.shape}")
        self.x0 = None if x0 is None else x0.reshape(n)

    def solved(self, watched: _Method, method: _Method, is_hermitian: bool) -> tuple[Array, Any]:
        A, b = fs.stop_gradient(self.A), fs.stop_gradient(self.b)
        times, M = _map(A), None if self.M is None else _map(self.M)
        size = fs.linalg.norm(b)
        x, has_failed = watched(Problem(times, M, b, self.x0, fs.maximum(self.rtol * size, self.atol)))
        if taping.is_under_grad() and taping.is_tracked(residual := self.b - self.A @ x):
            rtol = fs.maximum(self.rtol, fs.fmin(self.atol / size, _RTOL))
            preconditioners = M, M and _transposed_preconditioner(self.M, b, is_hermitian)
            inverse = _Inverse(self.name, method, _snapshots(A, x), preconditioners, rtol, ~has_failed)
            x = bind(_step, residual, x, inverse=inverse)
            for _ in taping.tapes_of([residual])[1:]:
                x = bind(_step, self.b - self.A @ x, x, inverse=inverse)
        info = fs.where(has_failed, self.maxiter, 0)
        return x, info if recorder.is_inside_jit() or batching.is_member(info) else int(fs.to_numpy(info))


def _linear(name: str, A: Any) -> Any:
    return aslinearoperator(A) if hasattr(A, "matvec") else as_matrix(name, A)


def _map(A: Any) -> Map:
    """The product with a vector, as a constant of its dtype."""
    if issparse(A):  # so that no step has to put the entries in order
        A = made("coo", False, Entries(*sparse.by_rows(*entries_of(A))))
    if isinstance(A, LinearOperator):
        return lambda v: fs.stop_gradient(A.matvec(v.copy())).astype(v.dtype, copy=False, casting="same_kind")
    return lambda v: (A @ v).astype(v.dtype, copy=False, casting="same_kind")


def _transposed(function: Map, like: Array) -> Map:
    """It keeps what the function reads now."""
    _, pullback = fs.vjp(function, like)
    return lambda v: fs.stop_gradient(pullback(v)[0])


def _snapshots(A: Any, x: Array) -> tuple[Map, Map]:
    """The products with `A` and its transpose. An operator's variables may change meanwhile."""
    if not isinstance(A, LinearOperator):
        return _map(A), _map(A.T)
    _, pullback = fs.vjp(A.matvec, x)

    def transposed(v: Array) -> Array:
        return pullback(v)[0]

    return lambda v: _transposed(transposed, x)(v), lambda v: fs.stop_gradient(transposed(v))


def _transposed_preconditioner(M: Any, like: Array, is_hermitian: bool) -> Map:
    if is_hermitian:
        times = _map(M)
        return lambda v: conjugate(times(conjugate(v)))
    if isinstance(M, LinearOperator):
        try:
            M.rmatvec(like.copy())
        except NotImplementedError:
            return _transposed(M.matvec, like)
    return _map(M.T)


class _Inverse(NamedTuple):
    """Of a constant matrix. The pairs are the product with it and with its transpose."""

    name: str
    method: _Method
    products: tuple[Map, ...]
    preconditioners: tuple[Map | None, ...]
    rtol: Array
    must_converge: Array  #: as the first solve did

    @property
    def T(self) -> _Inverse:
        return self._replace(products=self.products[::-1], preconditioners=self.preconditioners[::-1])

    def times(self, g: Array) -> Array:
        b = fs.stop_gradient(g)
        size = fs.linalg.norm(b)
        x, has_failed = self.method(
            Problem(self.products[0], self.preconditioners[0], b, None, self.rtol * size)
        )
        message = f"{self.name}: the system for the derivative did not converge. Raise maxiter or rtol."
        x = checks.unless(
            has_failed & self.must_converge & fs.isfinite(size), np.linalg.LinAlgError, message, x
        )
        return bind(_step, g, x, inverse=self)


def _pullback(g: Array, wanted: Sequence[bool], saved: Saved, inverse: _Inverse) -> list[Array | None]:
    return [inverse.T.times(g) if wanted[0] else None, g]


#: Has the value of `x`, and the derivatives of `x + inverse @ r`.
_step = Primitive("solve", like_operand, lambda result, r, x, inverse: taping.detached(x), _pullback)
