"""From random words to the basic distributions, one element at a time. The others are formulas in these."""

from __future__ import annotations

import math

import numpy as np

from fusile import _dtypes as dt
from fusile._algorithms.philox import Attempt, Bits
from fusile._compiler.ops import portable
from fusile._compiler.scalar import Scalar

#: Below this mean, events are counted one by one. Rejection's constants hold from here up.
_FEW_EVENTS = 10

#: From this shape up, a gamma draw is so close to its mean that the textbook's formulas cancel.
_NARROW_GAMMA = 1e5


def word(bits: Bits) -> Scalar:
    return bits.word()


def uniform(bits: Bits) -> Scalar:
    """In [0, 1), on an even grid."""
    digits = int(np.finfo(bits.dtype).nmant) + 1
    return (bits.word() >> (8 * bits.dtype.itemsize - digits)).astype(bits.dtype) * 2.0**-digits


def _open_uniform(bits: Bits, word: Scalar) -> Scalar:
    """In (0, 1), and finer towards 0, so that its logarithm has a long tail."""
    value = (word.astype(bits.dtype) + 0.5) * 2.0 ** (-8 * bits.dtype.itemsize)
    below_one = 1 - float(np.finfo(bits.dtype).epsneg)
    return bits.builder.select(value < 1, value, below_one)


def _exponential(bits: Bits, word: Scalar) -> Scalar:
    return -portable.log(bits.builder, _open_uniform(bits, word))


def exponential(bits: Bits) -> Scalar:
    return _exponential(bits, bits.word())


def _normal(bits: Bits, words: list[Scalar], turn: Scalar | int) -> Scalar:
    """Box and Muller's transform. A further quarter `turn` gives the other, independent, coordinate."""
    b, width = bits.builder, 8 * bits.dtype.itemsize
    radius = b.sqrt(2 * _exponential(bits, words[0]))
    signed = (words[1] | 3).astype(dt.canonical(f"i{bits.dtype.itemsize}"))
    cos, sin = portable.cos_and_sin(signed.astype(bits.dtype) * (math.pi / 2 * 2.0**-width))
    quarters = words[1].astype(dt.int32) + turn
    value = radius * b.select(quarters & 1 != 0, sin, cos)
    return b.select((quarters + 1) & 2 != 0, -value, value)


def normal(bits: Bits) -> Scalar:
    return _normal(bits, bits.pair(), bits.position.astype(dt.int32) & 1)


def up_to(bits: Bits, greatest: Scalar) -> Scalar:
    """An integer from 0 to `greatest` with no bias (Lemire 2019, "Fast Random Integer Generation...")."""
    b, count = bits.builder, greatest + 1
    chosen = b.variable(bits.word())
    with b.when(chosen * count < count):
        surplus = -count % count  # of the 2**64 words, over a multiple of the count
        with b.when(chosen * count < surplus), bits.attempts(chosen) as attempt:
            another = attempt.block(0)[0]
            attempt.accept(another * count >= surplus, another)
    return b.select(count == 0, chosen, b.primitive("mulhi", chosen, count))


def _gamma(bits: Bits, shape: Scalar) -> tuple[Scalar, Scalar]:
    """Marsaglia and Tsang's method (2000). A shape below 1 needs a factor, whose logarithm comes second."""
    b = bits.builder
    d = b.select(shape < 1, shape + 1, shape) - 1 / 3
    c, value = 1 / b.sqrt(9 * d), b.variable(shape)
    with bits.attempts(value) as attempt:
        x = _normal(bits, attempt.block(0), 0)
        v = (1 + c * x) ** 3
        bound = x * x / 2 + d * (1 - v + portable.log(b, v))
        w, is_narrow = c * x, d > _NARROW_GAMMA  # the same two, expanded in w
        bound = b.select(is_narrow, (x * w) ** 2 * (w * (1 / 15 - w / 18) - 1 / 12), bound)
        draw = b.select(is_narrow, d + d * (w * (3 + w * (3 + w))), d * v)
        attempt.accept((v > 0) & (-_exponential(bits, attempt.block(1)[0]) < bound) & (d < math.inf), draw)
    return value, b.select(shape < 1, -exponential(bits) / abs(shape), 0)


def gamma(bits: Bits, shape: Scalar) -> Scalar:
    value, log_factor = _gamma(bits, shape)
    return value * portable.exp(bits.builder, log_factor)


def log_gamma(bits: Bits, shape: Scalar, largest: Scalar) -> Scalar:
    """The logarithm of `gamma`, plus a constant, for ratios of draws whose shapes go up to `largest`.

    If all are tiny, one draw dwarfs the others with a chance in proportion to its shape. That stays so when
    the shapes are scaled up to where the logarithms fit. Huge ones are divided out, to keep their digits.
    """
    b = bits.builder
    value, log_factor = _gamma(bits, b.select(largest < 1e-200, shape * 1e100, shape))
    return portable.log(b, b.select(largest > 1e16, b.maximum(value / largest, 3e-308), value)) + log_factor


def student(bits: Bits, shape: Scalar, normal: Scalar) -> Scalar:
    """normal / sqrt(gamma / shape), which may fit where the gamma draw underflows."""
    b = bits.builder
    value, log_factor = _gamma(bits, shape)
    plain = normal / b.sqrt(value * portable.exp(b, log_factor) / shape)
    return b.select(
        log_factor > -600, plain, normal * b.sqrt(shape / value) * portable.exp(b, -0.5 * log_factor)
    )


def _trials(bits: Bits, word: Scalar, p: Scalar) -> Scalar:
    """How many it takes to the first success."""
    b = bits.builder
    return b.select(p == 1, 1, b.ceil(_exponential(bits, word) / b.abs(portable.log1p(b, -p))))


def geometric(bits: Bits, p: Scalar) -> Scalar:
    trials = _trials(bits, bits.word(), p)
    return bits.builder.select(trials < 2.0**63, trials.astype(dt.int64), 2**63 - 1)


def _proposal(bits: Bits, attempt: Attempt, a: Scalar, slope: Scalar, centre: Scalar) -> tuple[Scalar, ...]:
    """Hörmann's transformed rejection (1993): a count, its hat's margin, a uniform, and its height."""
    u, v = (_open_uniform(bits, word) for word in attempt.block(0))
    margin = 0.5 - abs(u - 0.5)
    count = bits.builder.floor((2 * a / margin + slope) * (u - 0.5) + centre)
    return count, margin, v, v / (a / (margin * margin) + slope)


# Above 2**53 a float cannot hold every count. So these two draw a step from the whole part of the mean, and
# add the two as integers.


def poisson(bits: Bits, mean: Scalar) -> Scalar:
    b = bits.builder
    base, result = b.select(mean < _FEW_EVENTS, 0, b.floor(mean)), b.variable(0, bits.dtype)
    with b.when(mean < _FEW_EVENTS) as few:
        time = b.variable(0, bits.dtype)
        with bits.attempts(result) as attempt:
            time.set(time + _exponential(bits, attempt.block(0)[0]))
            attempt.accept(time > mean, result)
            result.set(result + 1)
    with b.otherwise(few):
        slope, fraction = 0.931 + 2.53 * b.sqrt(mean), mean - base
        a, scale = -0.059 + 0.02483 * slope, 1.1239 + 1.1328 / (slope - 3.4)
        with bits.attempts(result) as attempt:
            step, margin, v, height = _proposal(bits, attempt, a, slope, fraction + 0.43)
            attempt.accept((margin >= 0.07) & (v <= 0.9277 - 3.6224 / (slope - 2)), step)
            log_mass = portable.log_poisson(b, base + step, mean, step - fraction)
            attempt.accept((step >= -base) & (portable.log(b, height * scale) <= log_mass), step)
    return base.astype(dt.int64) + result.astype(dt.int64)


def binomial(bits: Bits, count: Scalar, success: Scalar, failure: Scalar) -> Scalar:
    """`count` is an integer. The two chances add up to 1, and the smaller is the one whose digits matter."""
    b = bits.builder
    n, p, result = count.astype(bits.dtype), b.minimum(success, failure), b.variable(0, bits.dtype)
    mean = n * p
    base = b.select(mean < _FEW_EVENTS, 0, b.floor(mean))
    with b.when(mean < _FEW_EVENTS) as few:
        trials = b.variable(0, bits.dtype)
        with bits.attempts(result) as attempt:
            trials.set(trials + _trials(bits, attempt.block(0)[0], p))
            attempt.accept(trials > n, result)
            result.set(result + 1)
    with b.otherwise(few):
        deviation, fraction = b.sqrt(mean * (1 - p)), mean - base
        slope = 1.15 + 2.53 * deviation
        a, scale = -0.0873 + 0.0248 * slope + 0.01 * p, (2.83 + 5.1 / slope) * deviation

        def log_mass(step: Scalar) -> Scalar:
            """Up to a constant: successes and failures are Poisson counts that happen to add up to n."""
            successes = portable.log_poisson(b, base + step, mean, step - fraction)
            return successes + portable.log_poisson(b, n - base - step, n - mean, fraction - step)

        with bits.attempts(result) as attempt:
            step, margin, v, height = _proposal(bits, attempt, a, slope, fraction + 0.5)
            possible = (step >= -base) & (step <= n - base)
            attempt.accept(possible & (margin >= 0.07) & (v <= 0.92 - 4.2 / slope), step)
            log_ratio = log_mass(step) - log_mass(b.floor(fraction + p))  # the second is the mode
            attempt.accept(possible & (portable.log(b, height * scale) <= log_ratio), step)
    rarer = base.astype(dt.int64) + result.astype(dt.int64)
    return b.select(success > failure, count - rarer, rarer)


def hypergeometric(bits: Bits, good: Scalar, bad: Scalar, taken: Scalar) -> Scalar:
    """Stadlober's ratio of uniforms (1989). The counts are whole floats."""
    b, total = bits.builder, good + bad
    left = total - taken
    means = [good * taken / total, good * left / total, bad * taken / total, bad * left / total]
    variance = means[0] * bad * left / (total * b.maximum(total - 1, 1))
    width = math.sqrt(8 / math.e) * b.sqrt(variance + 0.5) + (3 - math.sqrt(12 / math.e))
    mode = b.floor((taken + 1) * (good + 1) / (total + 2))

    def log_mass(k: Scalar) -> Scalar:
        """Up to a constant: the cells of the table are Poisson counts that happen to have its margins."""
        cells = zip([k, good - k, taken - k, bad - taken + k], means, strict=True)
        w, x, y, z = (portable.log_poisson(b, count, mean, count - mean) for count, mean in cells)
        return w + x + y + z

    least, most = b.maximum(taken - bad, 0), b.minimum(taken, good)
    result = b.variable(least)
    with b.when(least < most):
        peak = log_mass(mode)
        with bits.attempts(result) as attempt:
            u, v = (_open_uniform(bits, word) for word in attempt.block(0))
            k = b.floor(means[0] + 0.5 + width * (v - 0.5) / u)
            attempt.accept((least <= k) & (k <= most) & (2 * portable.log(b, u) <= log_mass(k) - peak), k)
    return result.astype(dt.int64)


def logseries(bits: Bits, p: Scalar) -> Scalar:
    """Kemp's method (1981): a geometric draw whose chance is itself drawn."""
    b, result = bits.builder, bits.builder.variable(1, bits.dtype)
    with bits.attempts(result) as attempt:
        first, second = attempt.block(0)
        trials = _trials(bits, first, portable.exp(b, _open_uniform(bits, second) * portable.log1p(b, -p)))
        attempt.accept(trials < 2.0**63, trials)
    return result.astype(dt.int64)


def zipf(bits: Bits, a: Scalar) -> Scalar:
    """Devroye's rejection (1986). As in NumPy, the tail ends where int64 does."""
    b, result = bits.builder, bits.builder.variable(1, bits.dtype)

    def fall(x: Scalar | float) -> Scalar:
        """1 - exp(-(a - 1) * x), with all its digits."""
        y = (a - 1) * x
        return b.select(y < 1e-5, y - y * y * (0.5 - y / 6), 1 - portable.exp(b, -y))

    with bits.attempts(result) as attempt:
        u, v = (_open_uniform(bits, word) for word in attempt.block(0))
        k = b.floor(portable.exp(b, -portable.log1p(b, -u * fall(63 * math.log(2))) / (a - 1)))
        attempt.accept((k < 2.0**63) & (v * k * fall(portable.log1p(b, 1 / k)) <= fall(math.log(2))), k)
    return result.astype(dt.int64)


def vonmises(bits: Bits, kappa: Scalar) -> Scalar:
    """The tangent of half the angle. Best and Fisher's method (1979), in terms that do not cancel.

    The proposal is a wrapped Cauchy angle, whose half has a tangent that is Cauchy with the scale `spread`.
    """
    b, result = bits.builder, bits.builder.variable(kappa * 0)
    root = b.select(kappa > 1e100, 2 * kappa, b.sqrt(1 + 4 * kappa * kappa))
    least = 0.5 + 0.5 / (root + 2 * kappa)  # of `c`, at the mode
    spread = b.sqrt(least / (least + 2 * kappa))
    with bits.attempts(result) as attempt:
        words = attempt.block(0)
        t = spread * _normal(bits, words, 0) / _normal(bits, words, 1)
        c = least + 2 * kappa * (t * t / (1 + t * t))
        attempt.accept(-_exponential(bits, attempt.block(1)[0]) <= portable.log(b, c) + 1 - c, t)
    return result
