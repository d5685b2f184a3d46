"""Krylov methods, with all their numbers on the device.

A step that is taken after convergence changes nothing. So the members of a batch can end at different steps,
`fs.jit` can record a whole cycle of them, and the host need not ask after each.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import fusile as fs
from fusile._core import batching
from fusile._core.array import Array
from fusile._core.recipes import repeatable
from fusile._fusion import members
from fusile._integers import round_up
from fusile._runtime import recorder
from fusile.scipy.sparse.linalg._operators import Map, conjugate

_State = TypeVar("_State", "_Descent", "_Restart")


class Problem(NamedTuple):
    """To make the norm of `b - A(x)` at most `tolerance`."""

    A: Map
    M: Map | None
    b: Array
    x: Array | None
    tolerance: Array


class _Descent(NamedTuple):
    goes_on: Array
    went_on: Array  #: before the last step
    x: Array
    r: Array
    rr: Array
    p: Array
    rho: Array


def conjugate_gradients(problem: Problem, steps: int, callback: Map | None = None) -> tuple[Array, Array]:
    """Gives the solution, and whether the steps ran out. As in SciPy, the last one is not tested."""
    A, M, _, _, tolerance = problem

    def preconditioned(r: Array, rr: Array) -> tuple[Array, Array]:
        return (z := M(r), _dot(r, z)) if M else (r, rr)

    def step(old: _Descent) -> _Descent:
        x, r, rr = _descended(old.x, old.r, old.p, A(old.p), old.rho, old.goes_on)
        z, rho = preconditioned(r, rr)
        p = _turned(old.p, z, rho, old.rho, old.goes_on)
        if callback:
            callback(x)
        return _Descent(fs.sqrt(rr) > tolerance, old.goes_on, x, r, rr, p, rho)

    x, r = _start(problem)
    rr = _dot(r, r)
    goes_on = fs.sqrt(rr) > tolerance
    first = _Descent(goes_on, fs.zeros_like(goes_on), x, r, rr, *preconditioned(r, rr))
    count, last = _iterated(step, first, steps, is_watched=bool(callback), looks_seldom=True)
    return _ended(last.x, last.rr, last.went_on & (count == steps))


@repeatable
def _descended(x: Array, r: Array, p: Array, Ap: Array, rho: Array, goes_on: Array) -> tuple[Array, ...]:
    alpha = _ratio(goes_on, rho, _dot(p, Ap))
    r = r - alpha * Ap
    return x + alpha * p, r, _dot(r, r)


@repeatable
def _turned(p: Array, z: Array, rho: Array, before: Array, goes_on: Array) -> Array:
    return z + _ratio(goes_on, rho, before) * p


class _Restart(NamedTuple):
    """What a cycle leaves to the next.

    A cycle minimizes the preconditioned residual, so its `target` is an estimate of what that is when the
    true one is small enough. The `caution` in it follows SciPy's rule, so that both take the same steps.
    """

    goes_on: Array
    x: Array
    r: Array
    residual: Array
    caution: Array
    target: Array


def restarted_gmres(
    problem: Problem,
    cycles: int,
    restart: int,
    most_steps: float = math.inf,
    after_step: Map | None = None,
    after_cycle: Map | None = None,
) -> tuple[Array, Array]:
    """Gives the solution, and whether it misses the tolerance."""
    A, _, b, _, tolerance = problem
    M = problem.M or (lambda v: v)
    size, eps, is_watched = _norm(b), float(fs.finfo(b.dtype).eps), bool(after_step or after_cycle)

    def cycle(old: _Restart) -> _Restart:
        nonlocal most_steps
        basis = _Arnoldi(M(old.r), restart, old.goes_on)
        while basis.count < min(restart, most_steps) and (_is_blind(is_watched) or _holds(basis.grows)):
            basis.extend(lambda v: M(A(v)), old.target, eps)
            if after_step:
                after_step(basis.residual / size)
        if most_steps < math.inf:
            most_steps -= basis.count
        x = old.x + basis.best_step()
        residual = _norm(r := b - A(x))
        if after_cycle:
            after_cycle(x)
        goes_on = old.goes_on & (residual > tolerance) & ~basis.is_complete & (most_steps > 0)
        has_met = basis.residual <= old.target
        caution = fs.where(has_met, fs.maximum(old.caution / 4, eps), fs.minimum(old.caution * 1.5, 1))
        target = basis.residual * fs.minimum(caution, tolerance / residual)
        return _Restart(goes_on, x, r, residual, caution, target)

    x, r = _start(problem)
    residual, target = _norm(r), _norm(M(b)) * fs.minimum(1, tolerance / size)
    first = _Restart(residual > tolerance, x, r, residual, fs.ones_like(size), target)
    _, last = _iterated(cycle, first, cycles, is_watched)
    return _ended(last.x, last.residual, last.residual > tolerance)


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


def _iterated(
    step: Callable[[_State], _State], state: _State, most: int, is_watched: bool, looks_seldom: bool = False
) -> tuple[Any, _State]:
    """The number of steps that it took for `goes_on` to fail or for them to run out, and the last state."""
    if _is_blind(is_watched):
        return fs.while_loop(
            lambda s: s[1].goes_on & (s[0] < most), lambda s: (s[0] + 1, step(s[1])), (0, state)
        )
    next_look = 0
    for count in range(most):
        if count == next_look:
            if not _holds(state.goes_on):
                return count, state
            # A look makes the device idle, and a step too many wastes it.
            next_look += 1 + (count // 8 if looks_seldom and not is_watched else 0)
        state = step(state)
        fs.eval(*state)
    return most, state


def _is_blind(is_watched: bool) -> bool:
    """Whether the host is not to ask if a solve has ended. For a callback it must, which `fs.jit` refuses."""
    return recorder.is_inside_jit() and not is_watched


def _holds(condition: Array) -> bool:
    """For any member of a batch."""
    for batch in members.in_order(batching.batches_of([condition])):
        condition = batching.joined(condition, batch).any()
    return bool(fs.to_numpy(condition))
