"""Krylov methods, with all their numbers on the device.

A step that is taken after convergence changes nothing. So the members of a batch can end at different steps,
`fs.jit` can record a fixed number of them, and the host need not ask after each.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import fusile as fs
from fusile._core import batching
from fusile._core.array import Array
from fusile._core.recipes import repeatable
from fusile._fusion import members
from fusile._integers import round_up
from fusile._runtime import recorder
from fusile.scipy.sparse.linalg._operators import Map, conjugate


class Problem(NamedTuple):
    """To make the norm of `b - A(x)` at most `tolerance`."""

    A: Map
    M: Map | None
    b: Array
    x: Array | None
    tolerance: Array


def conjugate_gradients(problem: Problem, steps: int, callback: Map | None = None) -> tuple[Array, Array]:
    """Gives the solution, and whether the steps ran out. As in SciPy, the last one is not tested."""
    A, M, _, _, tolerance = problem
    x, r = _start(problem)
    rr = _dot(r, r)
    z = M(r) if M else r
    p, rho, next_look = z, _dot(r, z) if M else rr, 0
    goes_on = fs.zeros_like(rr, bool)
    for step in range(steps):
        goes_on = fs.sqrt(rr) > tolerance
        if callback or step == next_look:
            if not _may_hold(goes_on):
                break
            next_look += 1 + step // 8  # a look makes the device idle, and a step too many wastes it
        x, r, rr = _descended(x, r, p, A(p), rho, goes_on)
        z = M(r) if M else r
        rho, before = _dot(r, z) if M else rr, rho
        p = _turned(p, z, rho, before, goes_on)
        fs.eval(x, r, p, rr, rho)
        if callback:
            callback(x)
    return _ended(x, rr, goes_on)


@repeatable
def _descended(x: Array, r: Array, p: Array, Ap: Array, rho: Array, goes_on: Array) -> tuple[Array, ...]:
    alpha = _ratio(goes_on, rho, _dot(p, Ap))
    r = r - alpha * Ap
    return x + alpha * p, r, _dot(r, r)


@repeatable
def _turned(p: Array, z: Array, rho: Array, before: Array, goes_on: Array) -> Array:
    return z + _ratio(goes_on, rho, before) * p


def restarted_gmres(
    problem: Problem,
    cycles: int,
    restart: int,
    most_steps: int | None = None,
    after_step: Map | None = None,
    after_cycle: Map | None = None,
) -> tuple[Array, Array]:
    """Gives the solution, and whether it misses the tolerance.

    A cycle minimizes the preconditioned residual, so its target is an estimate of what that is when the true
    one is small enough. The `caution` in that estimate follows SciPy's rule, so both take the same steps.
    """
    A, M, b, _, tolerance = problem
    M = M or (lambda v: v)
    x, r = _start(problem)
    size, residual, eps = _norm(b), _norm(r), float(fs.finfo(b.dtype).eps)
    goes_on, caution = residual > tolerance, fs.ones_like(size)
    target = _norm(M(b)) * fs.minimum(caution, tolerance / size)
    steps_left = cycles * restart if most_steps is None else most_steps
    for _ in range(cycles):
        if steps_left <= 0 or not _may_hold(goes_on):
            break
        basis = _Arnoldi(M(r), restart, goes_on)
        while basis.count < min(restart, steps_left) and _may_hold(basis.grows):
            basis.extend(lambda v: M(A(v)), target, eps)
            if after_step:
                after_step(basis.residual / size)
        steps_left -= basis.count
        x = x + basis.best_step()
        residual = _norm(r := b - A(x))
        if after_cycle:
            after_cycle(x)
        goes_on = goes_on & (residual > tolerance) & ~basis.is_complete
        caution = fs.where(
            basis.residual <= target, fs.maximum(caution / 4, eps), fs.minimum(caution * 1.5, 1)
        )
        target = basis.residual * fs.minimum(caution, tolerance / residual)
        fs.eval(x, r, residual, goes_on, caution, target)
    return _ended(x, residual, residual > tolerance)


class _Arnoldi:
    """An orthonormal basis of a Krylov space, and the QR factors of the operator in that basis."""

    def __init__(self, r: Array, most: int, grows: Array) -> None:
        self.count, self.grows, self.is_complete = 0, grows, fs.zeros_like(grows)
        self.residual = self._first = _norm(r)
        self._vectors = fs.zeros_like(r, shape=(most + 1, len(r)))
        self._vectors[0] = r * _ratio(grows, 1, self._first)
        self._rotations = fs.eye(most + 1, dtype=r.dtype, device=r.device)  #: their product, which is Q.H
        self._columns = fs.zeros_like(r, shape=(most, most + 1))  #: those of R

    def extend(self, A: Callable[[Array], Array], target: Array, eps: float) -> None:
        j, Q = self.count, self._rotations
        V = self._vectors[: round_up(j + 1, 8)]  # a few rows of zeros spare a kernel for each count
        w, h = A(V[j]), fs.zeros_like(Q[0])
        before = _norm(w)
        for _ in range(2):  # Gram and Schmidt's classical form reads all vectors at once, but is needed twice
            shares = conjugate(V @ conjugate(w))
            w = w - shares @ V
            h[: len(V)] += shares
        after = _norm(w)
        is_new = self.grows & ~(after <= eps * before)
        self._vectors[j + 1] = w * _ratio(is_new, 1, after)

        column, below = fs.where(self.grows, Q @ h, 0), fs.where(is_new, after, 0)
        length = fs.hypot(abs(column[j]), below)
        c, s = fs.where(length == 0, 0, column[j] / length), fs.where(length == 0, 1, below / length)
        upper, lower = Q[j].copy(), Q[j + 1].copy()
        Q[j], Q[j + 1] = conjugate(c) * upper + s * lower, c * lower - s * upper
        self._columns[j] = column
        self._columns[j, j] = length

        self.residual = fs.where(self.grows, self._first * abs(Q[j + 1, 0]), self.residual)
        self.is_complete = self.is_complete | (self.grows & ~is_new)
        self.count, self.grows = j + 1, is_new & (self.residual > target)
        fs.eval(self.residual, self.is_complete, self.grows)

    def best_step(self) -> Array:
        """By back substitution, which passes over a column of zeros."""
        rest, weights = self._first * self._rotations[:, 0], fs.zeros_like(self._rotations[0])
        for j in reversed(range(self.count)):
            pivot = self._columns[j, j]
            weights[j] = _ratio(pivot != 0, rest[j], pivot)
            rest = rest - weights[j] * self._columns[j]
            fs.eval(rest)
        used = round_up(self.count, 8)
        return weights[:used] @ self._vectors[:used]


def _start(problem: Problem) -> tuple[Array, Array]:
    """The first guess and its residual."""
    if problem.x is None:
        return fs.zeros_like(problem.b), problem.b
    x = fs.where(problem.b.any(), problem.x, 0)
    return x, problem.b - problem.A(x)


def _ended(x: Array, residual: Array, has_failed: Array) -> tuple[Array, Array]:
    is_sound = fs.isfinite(residual)
    return fs.where(is_sound, x, fs.nan), has_failed | ~is_sound


@repeatable
def _dot(u: Array, v: Array) -> Array:
    """The real part, which is all of it where this is used."""
    return (conjugate(u) * v).real.sum()


def _norm(v: Array) -> Array:
    return fs.sqrt(_dot(v, v))


def _ratio(is_wanted: Array, a: Any, b: Array) -> Array:
    return fs.where(is_wanted, a / b, 0)


def _may_hold(condition: Array) -> bool:
    """For any member of a batch. Under `fs.jit` the host cannot ask."""
    if recorder.is_inside_jit():
        return True
    for batch in members.in_order(batching.batches_of([condition])):
        condition = batching.joined(condition, batch).any()
    return bool(fs.to_numpy(condition))
