"""The distributions, as formulas in a few basic draws. Gradients flow to the parameters of a formula."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import fusile as fs
from fusile import _dtypes as dt
from fusile._algorithms import samplers
from fusile._compiler import ops
from fusile._core import arguments, batching, host_data
from fusile._core.array import Array
from fusile._core.elementwise import apply
from fusile._core.views import as_scalar
from fusile._integers import power_above
from fusile._numpy import assignment, creation
from fusile._primitives import checks
from fusile.random._draws import (
    Draws,
    GeneratorState,
    Size,
    floating,
    not_negative,
    number,
    positive,
    unless,
    within,
)
from fusile.random._single_draws import single_floats_are_weak

_GREATEST_MEAN = 2**63 - 10 * math.sqrt(2**63)  # leaves ten deviations below the end of int64
_REAL = dt.float64

exp, log = partial(apply, ops.portable_exp), partial(apply, ops.portable_log)


@single_floats_are_weak
class Distributions:
    """The methods of a generator that draw numbers. Parameters may be arrays, and broadcast to `size`."""

    _state: GeneratorState

    def _draws(self, name: str, size: Size, *parameters: Any) -> Draws:
        """They have the shape `size` or else the parameters', and their device if they have one."""
        shape = arguments.broadcast(name, *[getattr(x, "shape", ()) for x in parameters])
        if size is not None:
            given, shape = shape, arguments.as_shape(name, size)
            if given and not arguments.broadcasts_to(given, shape):
                raise ValueError(f"{name}: parameters of shape {given} do not broadcast to the size {shape}")
        return Draws(name, self._state, creation.engine_among(parameters) or arguments.engine_of(None), shape)

    def _standard(
        self, name: str, sampler: Any, size: Size, dtype: Any, out: Array | None, *given: Any
    ) -> Array:
        dtype = floating(name, dtype)
        if type(out) is not Array:
            return assignment.store_result(name, out, self._draws(name, size, *given)(sampler, dtype, *given))
        if out.dtype is not dtype:
            raise TypeError(f"{name}: out has dtype {out.dtype}, not {dtype}. Pass dtype= to match.")
        if size is not None and arguments.as_shape(name, size) != out.shape:
            raise ValueError(f"{name}: out has shape {out.shape}, not the size {size}")
        draw = self._draws(name, out.shape, out, *given)
        return assignment.store_result(name, out, draw(sampler, dtype, *given))

    # Uniform

    def random(self, size: Size = None, dtype: Any = _REAL, out: Array | None = None) -> Array:
        """Uniform in [0, 1)."""
        return self._standard("random", samplers.uniform, size, dtype, out)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Size = None, *, dtype: Any = _REAL) -> Array:
        """Uniform from `low` up to `high`."""
        dtype = floating("uniform", dtype)
        low, high = number(low, dtype), number(high, dtype)
        with np.errstate(all="ignore"):
            width, most = high - low, float(np.finfo(dtype).max)
        ends = f" from {low} to {high}" if isinstance(width, float) else ""
        too_far = (abs(width) > most) | (width != width) | (abs(low) > most) | (abs(high) > most)
        width = unless(too_far, f"uniform: the range{ends} is not finite in {dtype}", width, OverflowError)
        x = low + self._draws("uniform", size, low, high)(samplers.uniform, dtype) * self._width(width)
        # Rounding gives each end half the chance of other numbers, so those of `high` go to `low`.
        return as_scalar(fs.where((x < high) | (width <= 0), x, low))

    def _width(self, width: Any) -> Any:
        return unless(width < 0, "uniform: high must not be less than low", width)

    def integers(
        self, low: Any, high: Any = None, size: Size = None, dtype: Any = dt.int64, endpoint: bool = False
    ) -> Array:
        """Integers from `low` up to `high`, or from 0 up to `low`, with no bias. `endpoint` includes it."""
        dtype = dt.canonical(dtype)
        if dtype.kind not in "biu":
            raise TypeError(f"integers: dtype must be an integer type, not {dtype}")
        low, high = map(_whole, (0, low) if high is None else (low, high))
        draw = self._draws("integers", size, low, high)
        if 0 in draw.shape:
            return fs.empty(draw.shape, dtype, device=draw.engine.device)
        valid, beyond = range(2) if dtype is dt.bool_ else dt.integer_range(dtype), int(not endpoint)
        ends = f"{low} to {high}" if isinstance(low, int) and isinstance(high, int) else "low to high"
        first = unless(low < valid[0], f"integers: {ends} begins out of bounds for {dtype}", _wrapped(low))
        last = unless(
            high > valid[-1] + beyond, f"integers: {ends} ends out of bounds for {dtype}", _wrapped(high)
        )
        with np.errstate(over="ignore"):
            greatest = last - first - np.uint64(beyond)
        empty = low > high if endpoint else low >= high
        greatest = unless(empty, f"integers: the range from {ends} is empty", greatest)
        return (draw(samplers.up_to, dt.uint64, greatest) + first).astype(dtype)

    def bytes(self, length: int) -> bytes:
        """`length` random bytes, on the host."""
        return fs.to_numpy(self.integers(256, size=operator.index(length), dtype=dt.uint8)).tobytes()

    def triangular(self, left: Any, mode: Any, right: Any, size: Size = None) -> Array:
        """With a density that rises in a line from `left` to `mode`, and falls in one to `right`."""
        left, mode, right = map(number, (left, mode, right))
        wrong = (left > mode) | (mode > right) | (left == right)
        width = unless(wrong, "triangular: needs left <= mode <= right, and left < right", right - left)
        width = unless(width == math.inf, "triangular: the range is not finite", width, OverflowError)
        u = self._draws("triangular", size, left, mode, right)(samplers.uniform, _REAL)
        span = creation.operand("triangular", width, u._value.engine)
        unit = fs.where(span > 1e100, 2.0**600, fs.where(span < 1e-100, 2.0**-600, 1.0))  # lets squares fit
        rising = fs.sqrt(u * (span / unit * ((mode - left) / unit))) * unit
        falling = fs.sqrt((1 - u) * (span / unit * ((right - mode) / unit))) * unit
        return as_scalar(fs.where(u * width < mode - left, left + rising, right - falling))

    # Normal

    def standard_normal(self, size: Size = None, dtype: Any = _REAL, out: Array | None = None) -> Array:
        """Normal with mean 0 and deviation 1."""
        return self._standard("standard_normal", samplers.normal, size, dtype, out)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Size = None, *, dtype: Any = _REAL) -> Array:
        """Normal with mean `loc` and deviation `scale`."""
        dtype = floating("normal", dtype)
        loc, scale = number(loc, dtype), not_negative("normal", "scale", scale, dtype)
        return self._draws("normal", size, loc, scale)(samplers.normal, dtype) * scale + loc

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Size = None) -> Array:
        """With a logarithm that is normal with this mean and deviation."""
        return exp(self.normal(mean, not_negative("lognormal", "sigma", sigma), size))

    def standard_cauchy(self, size: Size = None) -> Array:
        """Cauchy with median 0 and scale 1."""
        return self.standard_normal(size) / self.standard_normal(size)

    def multivariate_normal(
        self,
        mean: Any,
        cov: Any,
        size: Size = None,
        check_valid: str = "warn",
        tol: float = 1e-8,
        *,
        method: str = "svd",
    ) -> Array:
        """Normal vectors along a last axis. `cov` is factored where it is, by "svd", "eigh" or "cholesky".

        Unless `check_valid` is "ignore", one that is not symmetric and positive semidefinite to within `tol`
        makes it "warn" or "raise". Checking one on a device waits for it. Under `vmap` it cannot warn.
        """
        name, mean, cov = "multivariate_normal", number(mean), number(cov)
        if method not in ("svd", "eigh", "cholesky") or check_valid not in ("warn", "raise", "ignore"):
            raise ValueError(f"{name}: unknown method {method!r} or check_valid {check_valid!r}")
        if np.ndim(mean) != 1 or np.shape(cov) != 2 * mean.shape:
            raise ValueError(
                f"{name}: needs shapes (n,) and (n, n), not {np.shape(mean)} and {np.shape(cov)}"
            )
        xp: Any = fs if type(cov) is Array else np
        if method == "cholesky":
            factor = xp.linalg.cholesky(cov)
        else:
            variances, axes = xp.linalg.eigh(cov) if method == "eigh" else xp.linalg.svd(cov)[1::-1]
            factor = axes * xp.sqrt(abs(variances))
        if method != "cholesky" and check_valid != "ignore":
            wrong = ~xp.isclose(factor @ factor.T, cov, rtol=tol, atol=tol).all()
            message = f"{name}: cov is not symmetric and positive semidefinite"
            if check_valid == "raise":
                factor = (
                    checks.refusing(wrong, ValueError, message, factor)
                    if xp is fs
                    else unless(wrong, message, factor)
                )
            elif not (xp is fs and batching.is_member(wrong)) and wrong:
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        draw = self._draws(name, None, mean, cov)._replace(shape=_batch(name, size) + mean.shape)
        return draw(samplers.normal, _REAL) @ factor.T + mean

    def wald(self, mean: Any, scale: Any, size: Size = None) -> Array:
        """The inverse Gaussian, by the method of Michael, Schucany and Haas (1976)."""
        mean, scale = positive("wald", "mean", mean), positive("wald", "scale", scale)
        draw = self._draws("wald", size, mean, scale)
        y = draw(samplers.normal, _REAL) ** 2 * (mean / (2 * scale))
        ratio = 1 + y + fs.sqrt(y) * fs.sqrt(y + 2)
        return mean * fs.where(draw(samplers.uniform, _REAL) * (1 + ratio) <= ratio, 1 / ratio, ratio)

    def vonmises(self, mu: Any, kappa: Any, size: Size = None) -> Array:
        """Angles from -pi to pi, with the mode `mu` and the concentration `kappa`."""
        mu, kappa = number(mu), not_negative("vonmises", "kappa", kappa)
        angle = 2 * fs.atan(self._draws("vonmises", size, mu, kappa)(samplers.vonmises, _REAL, kappa)) + mu
        return angle - math.tau * fs.rint(angle / math.tau)

    # Exponential

    def standard_exponential(
        self, size: Size = None, dtype: Any = _REAL, method: str = "zig", out: Array | None = None
    ) -> Array:
        """Exponential with mean 1. There is one way to draw it, whichever `method` is named."""
        return self._standard("standard_exponential", samplers.exponential, size, dtype, out)

    def exponential(self, scale: Any = 1.0, size: Size = None) -> Array:
        """Exponential with mean `scale`."""
        scale = not_negative("exponential", "scale", scale)
        return self._draws("exponential", size, scale)(samplers.exponential, _REAL) * scale

    def _located(self, name: str, loc: Any, scale: Any, size: Size) -> tuple[Any, Any, Array, Array]:
        """The parameters, and two exponential draws."""
        loc, scale = number(loc), not_negative(name, "scale", scale)
        draw = self._draws(name, size, loc, scale)
        return loc, scale, draw(samplers.exponential, _REAL), draw(samplers.exponential, _REAL)

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Size = None) -> Array:
        """Laplace's double exponential."""
        loc, scale, x, y = self._located("laplace", loc, scale, size)
        return (x - y) * scale + loc

    def logistic(self, loc: Any = 0.0, scale: Any = 1.0, size: Size = None) -> Array:
        """Logistic."""
        loc, scale, x, y = self._located("logistic", loc, scale, size)
        return log(x / y) * scale + loc

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Size = None) -> Array:
        """Gumbel's distribution of maxima."""
        loc, scale, x, _ = self._located("gumbel", loc, scale, size)
        return -log(x) * scale + loc

    def rayleigh(self, scale: Any = 1.0, size: Size = None) -> Array:
        """The length of a normal vector in the plane."""
        scale = not_negative("rayleigh", "scale", scale)
        return fs.sqrt(2 * self._draws("rayleigh", size, scale)(samplers.exponential, _REAL)) * scale

    def weibull(self, a: Any, size: Size = None) -> Array:
        """Weibull with shape `a` and scale 1."""
        a = not_negative("weibull", "a", a)
        x = self._draws("weibull", size, a)(samplers.exponential, _REAL)
        return as_scalar(fs.where(a == 0, 0.0, exp(log(x) / a)))

    def pareto(self, a: Any, size: Size = None) -> Array:
        """Pareto's second kind, which begins at 0, with shape `a`."""
        a = positive("pareto", "a", a)
        x = self._draws("pareto", size, a)(samplers.exponential, _REAL) / a
        return as_scalar(fs.where(x < 1e-6, x + x * x * (0.5 + x / 6), exp(x) - 1))  # near 0 that cancels

    def power(self, a: Any, size: Size = None) -> Array:
        """In [0, 1], with a density proportional to `x ** (a - 1)`."""
        a = positive("power", "a", a)
        return exp(-self._draws("power", size, a)(samplers.exponential, _REAL) / a)

    # Gamma

    def standard_gamma(
        self, shape: Any, size: Size = None, dtype: Any = _REAL, out: Array | None = None
    ) -> Array:
        """Gamma with scale 1."""
        shape = not_negative("standard_gamma", "shape", shape, floating("standard_gamma", dtype))
        return self._standard("standard_gamma", samplers.gamma, size, dtype, out, shape)

    def gamma(self, shape: Any, scale: Any = 1.0, size: Size = None) -> Array:
        """Gamma, whose mean is `shape * scale`."""
        shape, scale = not_negative("gamma", "shape", shape), not_negative("gamma", "scale", scale)
        return self._draws("gamma", size, shape, scale)(samplers.gamma, _REAL, shape) * scale

    def beta(self, a: Any, b: Any, size: Size = None) -> Array:
        """Beta, whose mean is `a / (a + b)`."""
        a, b = positive("beta", "a", a), positive("beta", "b", b)
        return 1 / (1 + exp(_log_ratio(self._draws("beta", size, a, b), b, a)))

    def dirichlet(self, alpha: Any, size: Size = None) -> Array:
        """Shares along a last axis, which add up to 1."""
        alpha = not_negative("dirichlet", "alpha", alpha)
        if np.ndim(alpha) != 1:
            raise ValueError(f"dirichlet: alpha needs one axis, not shape {np.shape(alpha)}")
        draw = self._draws("dirichlet", _batch("dirichlet", size) + alpha.shape, alpha)
        largest = alpha.max(initial=0)
        logs = draw(samplers.log_gamma, _REAL, alpha, largest)
        weights = exp(logs - logs.max(-1, keepdims=True, initial=-math.inf))
        return fs.where(alpha == 0, 0, weights / weights.sum(-1, keepdims=True))

    def chisquare(self, df: Any, size: Size = None) -> Array:
        """Chi-squared with `df` degrees of freedom."""
        return self.gamma(positive("chisquare", "df", df) / 2, 2.0, size)

    def standard_t(self, df: Any, size: Size = None) -> Array:
        """Student's t with `df` degrees of freedom."""
        df = positive("standard_t", "df", df)
        draw = self._draws("standard_t", size, df)
        return draw(samplers.student, _REAL, df / 2, draw(samplers.normal, _REAL))

    def f(self, dfnum: Any, dfden: Any, size: Size = None) -> Array:
        """Fisher's F."""
        dfnum, dfden = positive("f", "dfnum", dfnum), positive("f", "dfden", dfden)
        draw = self._draws("f", size, dfnum, dfden)
        # More degrees of freedom than this change no digit of a draw, and could overflow the last quotient.
        above, below = (fs.minimum(creation.operand("f", df, draw.engine), 1e40) for df in (dfnum, dfden))
        return exp(_log_ratio(draw, above / 2, below / 2)) / above * below

    def noncentral_chisquare(self, df: Any, nonc: Any, size: Size = None) -> Array:
        """Chi-squared of normal draws whose squared means add up to `nonc`."""
        name = "noncentral_chisquare"
        df, nonc = positive(name, "df", df), within(name, "nonc", nonc, _GREATEST_MEAN)
        draw = self._draws(name, size, df, nonc)
        count = draw(samplers.poisson, _REAL, nonc / 2, result=dt.int64)
        return 2 * draw(samplers.gamma, _REAL, df / 2 + count)

    def noncentral_f(self, dfnum: Any, dfden: Any, nonc: Any, size: Size = None) -> Array:
        """Fisher's F with a noncentral chi-squared above."""
        name = "noncentral_f"
        dfnum, dfden, nonc = positive(name, "dfnum", dfnum), positive(name, "dfden", dfden), number(nonc)
        draw = self._draws(name, size, dfnum, dfden, nonc)
        above = self.noncentral_chisquare(creation.operand(name, dfnum, draw.engine), nonc, draw.shape)
        return above * dfden / (2 * draw(samplers.gamma, _REAL, dfden / 2) * dfnum)

    # Counts

    def poisson(self, lam: Any = 1.0, size: Size = None) -> Array:
        """Poisson with mean `lam`."""
        lam = within("poisson", "lam", lam, _GREATEST_MEAN)
        return self._draws("poisson", size, lam)(samplers.poisson, _REAL, lam, result=dt.int64)

    def binomial(self, n: Any, p: Any, size: Size = None) -> Array:
        """Successes in `n` trials that each have the chance `p`."""
        n, p = _trials("binomial", n), within("binomial", "p", p)
        return self._draws("binomial", size, n, p)(samplers.binomial, _REAL, n, p, 1 - p, result=dt.int64)

    def geometric(self, p: Any, size: Size = None) -> Array:
        """Trials up to and with the first success."""
        p = within("geometric", "p", positive("geometric", "p", p))
        return self._draws("geometric", size, p)(samplers.geometric, _REAL, p, result=dt.int64)

    def negative_binomial(self, n: Any, p: Any, size: Size = None) -> Array:
        """Failures before the `n`-th success."""
        name = "negative_binomial"
        n, p = positive(name, "n", n), within(name, "p", positive(name, "p", p))
        too_many = ((1 - p) * (n + 10 * n**0.5) > _GREATEST_MEAN * p) | (n != n) | (n == math.inf)
        p = unless(too_many, f"{name}: n is too large or p too small for counts that fit int64", p)
        draw = self._draws(name, size, n, p)
        mean = fs.minimum(draw(samplers.gamma, _REAL, n) * ((1 - p) / p), _GREATEST_MEAN)
        return draw(samplers.poisson, _REAL, mean, result=dt.int64)

    def logseries(self, p: Any, size: Size = None) -> Array:
        """From 1 up, with chances in proportion to `p**k / k`."""
        p = within("logseries", "p", p)
        p = unless(p == 1, "logseries: p must be less than 1", p)
        return self._draws("logseries", size, p)(samplers.logseries, _REAL, p, result=dt.int64)

    def zipf(self, a: Any, size: Size = None) -> Array:
        """From 1 up, with chances in proportion to `k**-a`."""
        a = number(a)
        a = unless((a <= 1) | (a != a), "zipf: a must be greater than 1", a)
        return self._draws("zipf", size, a)(samplers.zipf, _REAL, a, result=dt.int64)

    def hypergeometric(self, ngood: Any, nbad: Any, nsample: Any, size: Size = None) -> Array:
        """How many good items are among `nsample` that are taken without replacement."""
        name = "hypergeometric"
        good, bad = within(name, "ngood", _whole(ngood), 10**9), within(name, "nbad", _whole(nbad), 10**9)
        taken = not_negative(name, "nsample", _whole(nsample))
        taken = unless(taken > good + bad, f"{name}: nsample is more than ngood + nbad", taken)
        draw = self._draws(name, size, good, bad, taken)
        return draw(samplers.hypergeometric, _REAL, good, bad, taken, result=dt.int64)

    def multivariate_hypergeometric(
        self, colors: Any, nsample: Any, size: Size = None, method: str = "marginals"
    ) -> Array:
        """How many of each colour are among `nsample` items taken without replacement, along a last axis."""
        name = "multivariate_hypergeometric"
        if method not in ("marginals", "count") or np.ndim(colors) != 1:
            raise ValueError(f'{name}: needs a vector of colors, and the method "marginals" or "count"')
        colors, taken = within(name, "colors", _whole(colors), 10**9), not_negative(name, "nsample", nsample)
        taken = unless(taken > colors.sum(), f"{name}: nsample is more than there are items", taken)
        return _shared_out(
            self._draws(name, size, taken, colors.sum()),
            taken,
            colors,
            lambda draw, counts, _, left, right: draw(
                samplers.hypergeometric, _REAL, left, right, counts.astype(_REAL), result=dt.int64
            ),
        )

    def multinomial(self, n: Any, pvals: Any, size: Size = None) -> Array:
        """How `n` trials fall among the outcomes along a last axis. The last has the chance left over."""
        name = "multinomial"
        n, p = _trials(name, n), within(name, "pvals", pvals)
        if not np.ndim(p) or not p.shape[-1]:
            raise ValueError(f"{name}: pvals needs a last axis with outcomes, not shape {np.shape(p)}")
        spare = 1 - p[..., :-1].sum(-1, keepdims=True)
        spare = unless(spare < -1e-12, f"{name}: the pvals before the last add up to more than 1", spare)
        draw = self._draws(name, size, n, p[..., 0])
        weights = fs.zeros(p.shape, device=draw.engine.device)
        weights[..., :-1], weights[..., -1:] = p[..., :-1], spare * (spare > 0)

        def to_the_left(draw: Draws, counts: Array, whole: Array, *halves: Array) -> Array:
            chances = [fs.where(whole > 0, half / whole, side) for side, half in enumerate(halves)]
            return draw(samplers.binomial, _REAL, counts, *chances, result=dt.int64)

        return _shared_out(draw, n, weights, to_the_left)


def _shared_out(draw: Draws, n: Any, weights: Any, to_the_left: Callable[..., Array]) -> Array:
    """The outcomes are halved over and over, and a draw shares each part's count between its halves."""
    *batch, outcomes = weights.shape
    levels = [fs.zeros((*batch, power_above(outcomes)), device=draw.engine.device)]
    levels[0][..., :outcomes] = weights
    while levels[-1].shape[-1] > 1:
        levels.append(levels[-1][..., ::2] + levels[-1][..., 1::2])
    counts = fs.full(draw.shape, n, dt.int64, device=draw.engine.device)[..., None]
    for whole, parts in zip(levels[:0:-1], levels[-2::-1], strict=True):
        left = to_the_left(
            draw._replace(shape=counts.shape), counts, whole, parts[..., ::2], parts[..., 1::2]
        )
        counts = fs.stack([left, counts - left], -1).reshape(*draw.shape, parts.shape[-1])
    return counts[..., :outcomes].copy()


def _log_ratio(draw: Draws, above: Any, below: Any) -> Array:
    """Of two gamma draws with these shapes."""
    largest = fs.maximum(*[creation.operand(draw.name, x, draw.engine) for x in (above, below)])
    return draw(samplers.log_gamma, _REAL, above, largest) - draw(samplers.log_gamma, _REAL, below, largest)


def _trials(name: str, n: Any) -> Any:
    n = _whole(n)
    n = unless((n < 0) | (n >= 2**63), f"{name}: n must be from 0 to 2**63 - 1", n)
    return n if isinstance(n, int) else n.astype(dt.int64)


def _batch(name: str, size: Size) -> tuple[int, ...]:
    return () if size is None else arguments.as_shape(name, size)


def _whole(given: Any) -> Any:
    """An integer parameter: a Python int, or an array on the host or on a device. Fractions are dropped."""
    value = given
    if type(value) is not Array:
        if not np.ndim(value):
            return int(value)
        value = host_data.as_numpy("random", value)
    if value.dtype.kind in "iu":
        return value
    if type(value) is not Array and (abs(value) >= 2**63).any():  # a list of such integers fits no one dtype
        return np.vectorize(int, otypes=[object])(np.asarray(given, object))
    return value.astype(dt.int64)


def _wrapped(value: Any) -> Any:
    if isinstance(value, int) or value.dtype == object:
        return np.uint64(value % 2**64)
    return value.astype(dt.uint64)
