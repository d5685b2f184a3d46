"""Every entry of the op table, on every device: values, dtypes and slopes."""

import itertools
import math

import numpy as np
import pytest
from differences import central_difference
from thinning import thin

import fusile as fs
from fusile import _dtypes as dt
from fusile._compiler.op import OPS
from fusile._numpy.elementwise import apply

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

#: These give NumPy's bits on real numbers. The others are within a few units in the last place.
EXACT = {
    *("add", "subtract", "multiply", "divide", "sqrt", "floor_divide", "remainder", "fmod", "reciprocal"),
    *("negative", "positive", "square", "abs", "fabs", "sign", "copysign", "nextafter", "ldexp", "heaviside"),
    *(
        "floor",
        "ceil",
        "trunc",
        "rint",
        "round",
        "real",
        "imag",
        "conj",
        "where",
        "chain",
        "chain_both",
        "one",
        "safe_scale",
    ),
}
#: Which zero they give for 0.0 and -0.0 depends on NumPy's platform, or on its dtype.
EITHER_ZERO = {"maximum", "minimum", "fmax", "fmin", "nextafter"}
#: In units in the last place, where a device's own library, or the reference, is known to be further off.
LOOSE = {"erf": 16, "erfc": 16, "gamma": 16, "lgamma": 16}
LOOSE["normal_cdf"] = 1024  # at -38, that is what one unit in the argument's last place makes of it
SPECIALS = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, math.inf, -math.inf, math.nan]


def samples(dtype):
    kind = dt.kind(dtype)
    if kind == "b":
        return np.array([False, True])
    if kind in "iu":
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 12, 63, 64, 100, info.max, info.max - 1, info.min, -1, -2, -7, -100]
        return np.array([value for value in values if value >= info.min], dtype)
    rng = np.random.default_rng(0)
    if kind == "c":
        return (
            (rng.standard_normal((24, 2)) * rng.choice([0.1, 1, 4], (24, 1)))
            .view(complex)[:, 0]
            .astype(dtype)
        )
    info = fs.finfo(dtype)
    extremes = [info.max, -info.max, info.smallest_normal, float(info.smallest_normal) / 8]
    return np.array([*SPECIALS, *extremes, *rng.standard_normal(12), *rng.uniform(-40, 40, 6)]).astype(dtype)


def grid(values):
    """Three operands, with every pair in the first two."""
    x, y = (part.ravel() for part in np.meshgrid(values, values))
    return x, y, np.roll(x, 5)


def accepting(dtype):
    for op in OPS.values():
        if op.reference is None:  # tests/scipy_surface has these
            continue
        if op.name == "tanh_slope":  # its operands are not free, so it is tested as the slope of tanh
            continue
        try:
            typed = op.resolve((dtype,) * op.arity)
        except TypeError:
            continue
        if op.name.startswith("portable") and dt.kind(dtype) != "f":
            continue
        # The library's own ops are for floats, but for the one that matmul uses.
        if typed.inputs[-1] is dtype and (op.public or op.name == "multiply_add" or dt.kind(dtype) in "fc"):
            yield op


def reference(op, operands):
    """NumPy's result. What is not exact is computed in double precision, and rounded."""
    typed = op.resolve(tuple(dt.canonical(x.dtype) for x in operands))
    if op.name == "reciprocal" and typed.output.kind in "iu":  # NumPy casts an infinity for 0
        return np.where(operands[0] == 0, 0, np.reciprocal(operands[0]))
    if op.name in ("gamma", "lgamma"):
        return np.array([unraised(op, float(x)) for x in operands[0]]).astype(typed.output)
    if dt.kind(typed.output) in "fc" and op.name not in EXACT:
        operands = [x.astype(np.result_type(dt.widened(x.dtype), float)) for x in operands]
    elif op.name != "nextafter":
        operands = [x.astype(dt.widened(dt.canonical(x.dtype))) for x in operands]
    return np.asarray(op.reference(*operands)).astype(typed.output)


def unraised(op, x):
    """C's result, where `math` raises."""
    try:
        return op.reference(x)
    except OverflowError:
        return math.inf
    except ValueError:
        return math.inf if op.name == "lgamma" else math.nan if x else math.copysign(math.inf, x)


def allowed(op, operands):
    """The op's operands, without those that it does not take, such as negative exponents of integers."""
    if op.name == "pow" and op.resolve(tuple(dt.canonical(x.dtype) for x in operands[:2])).output.kind == "i":
        return [operands[0], np.maximum(operands[1], operands[1].dtype.type(0))]
    if op.name == "portable_log":
        x, info = operands[0], fs.finfo(operands[0].dtype)
        where = fs.where if isinstance(x, fs.Array) else np.where
        return [where((x >= info.smallest_normal) & (x <= info.max), x, x.dtype.type(2))]
    return operands[: op.arity]


def evaluated(ops, operands):
    arrays = [fs.asarray(x) for x in operands]
    return fs.to_numpy([apply(op, *allowed(op, arrays)) for op in ops])


def mismatches(op, found, expected, ulps):
    if dt.kind(dt.canonical(found.dtype)) in "biu":
        return found != expected
    info = fs.finfo(found.dtype)
    found, expected = found.astype(complex), expected.astype(complex)
    scale = abs(expected)
    if op.name in ("lgamma", "logaddexp", "logaddexp2", "multiply_add"):  # they cancel near their zeros
        scale = np.maximum(scale, 16)
    tolerance = ulps * float(info.eps) * np.maximum(scale, float(info.smallest_normal))
    close = (abs(found - expected) <= tolerance) & np.isfinite(expected)
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    signed = (found == 0) & (expected == 0) & (np.signbit(found.real) != np.signbit(expected.real))
    return ~(close | same) | (signed & (op.name not in EITHER_ZERO))


@pytest.mark.parametrize("dtype", dt.ALL, ids=str)
def test_values_are_numpys(device, dtype):
    thin(device, keep=dtype in (dt.int8, dt.uint64, dt.float32))
    operands, ops = grid(samples(dtype)), list(accepting(dtype))
    wrong = {}
    for op, found in zip(ops, evaluated(ops, operands), strict=True):
        given = allowed(op, operands)
        ulps = 0 if op.name in EXACT else LOOSE.get(op.name, 16 if str(device).startswith("opencl") else 4)
        if dtype in dt.COMPLEX:
            ulps = 128 if op.name in ("pow", "log1p") else 16
        bad = mismatches(op, found, expected := reference(op, given), ulps)
        if op.name in ("multiply_add", "complex_from"):  # an overflow on the way may or may not show
            bad &= np.isfinite((given[0] * given[1]).astype(complex))
        if bad.any():
            wrong[op.name] = [x[bad][:3] for x in (*given, found, expected)]
    assert not wrong


def test_every_half_quotient_is_the_rounded_float32_one(device):
    """All 2**32 pairs on a GPU, and a sample of the divisors elsewhere."""
    host = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x, wide = fs.asarray(host), fs.asarray(host.astype(np.float32))
    step = 1 if device._engine.limits.gpu else 1021
    found, expected = x / x[::step, None], (wide / wide[::step, None]).astype(fs.float16)
    same = (found == expected) & (fs.signbit(found) == fs.signbit(expected))
    assert fs.all(same | (fs.isnan(found) & fs.isnan(expected)))


@pytest.mark.parametrize("dtype", dt.HALVES, ids=str)
@pytest.mark.parametrize("name", ["exp", "tanh"])
def test_shortened_half_functions_are_within_one_step_everywhere(device, name, dtype):
    host = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(host.astype(np.float64)).astype(dtype)
    found = fs.to_numpy(getattr(fs, name)(fs.asarray(host)))
    is_nan = np.isnan(expected.astype(np.float32))
    np.testing.assert_array_equal(np.isnan(found.astype(np.float32)), is_nan)
    steps = np.abs(found.view(np.uint16).astype(int) - expected.view(np.uint16))[~is_nan]
    assert steps.max() <= 1 and steps.mean() < 0.01


def test_complex_special_values_are_numpys(device):
    thin(device)
    z = np.array([complex(x, y) for x, y in itertools.product(SPECIALS, repeat=2)], np.complex64)
    names = "sqrt exp log sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh abs sign isinf isnan"
    ops = [OPS[name] for name in names.split()]
    wrong = {}
    for op, found in zip(ops, evaluated(ops, [z]), strict=True):
        expected = op.reference(z)
        # C leaves the signs open where the argument has a NaN, or an infinite angle.
        signed = np.isfinite(z) | (~np.isnan(z) & (op.name[0] == "a" or op.name in ("sqrt", "log")))
        for ours, theirs in [(found.real, expected.real), (found.imag, expected.imag)]:
            ours, theirs = ours.astype(float), theirs.astype(float)
            bad = ~np.isclose(abs(ours), abs(theirs), rtol=1e-5, atol=1e-6, equal_nan=True)
            bad |= signed & ~np.isnan(theirs) & (np.signbit(ours) != np.signbit(theirs))
            if bad.any():
                wrong[op.name] = z[bad][:4], found[bad][:4], expected[bad][:4]
    assert not wrong


@pytest.mark.parametrize("op", [op for op in OPS.values() if isinstance(op.reference, np.ufunc)], ids=repr)
def test_result_dtypes_are_numpys(op):
    examples = [*[np.ones(1, dtype) for dtype in dt.ALL if dtype is not dt.bfloat16], 1, 1.0, 1j]
    for operands in itertools.product(examples, repeat=op.arity):
        types = tuple(dt.canonical(x.dtype) if isinstance(x, np.ndarray) else type(x) for x in operands)
        try:
            expected = op.reference(*operands).dtype
        except TypeError:
            with pytest.raises(TypeError, match=op.name):
                op.resolve(types)
        else:
            assert op.resolve(types).output == expected, types


def test_bfloat16_promotes_like_a_half():
    def result(other):
        return OPS["add"].resolve((dt.bfloat16, other)).output

    assert [result(other) for other in (float, int, dt.int8, dt.bfloat16)] == [dt.bfloat16] * 4
    assert [result(other) for other in (dt.float16, dt.int16, complex)] == [
        dt.float32,
        dt.float32,
        dt.complex64,
    ]


def test_integers_compare_exactly(device):
    signed = np.array([-1, 2**63 - 1, 2**63 - 1, 5])
    unsigned = np.array([2**64 - 1, 2**63, 2**63 - 1, 4], np.uint64)
    small = np.array([-128, 0, 5, 127], np.int8)
    pairs = [
        (signed, unsigned),
        (unsigned, signed),
        (small, 300),
        (-300, small),
        (unsigned, -1),
        (signed, 2**70),
    ]
    ops = [op for op in OPS.values() if op.simplifies and op.name != "pow"]
    cases = list(itertools.product(ops, pairs))
    found = [apply(op, *[x if type(x) is int else fs.asarray(x) for x in pair]) for op, pair in cases]
    np.testing.assert_array_equal(fs.to_numpy(found), [op.reference(*pair) for op, pair in cases])


def test_scalar_exponents_keep_numpys_values_and_dtypes(device):
    bases = [np.array([-np.inf, -0.0, 2.25, 3], np.float32), np.array([-2, 0, 4, 9], np.int8)]
    cases = list(itertools.product(bases, [-1.0, 0, 0.5, 1, 2, 2.0, 3]))
    for found, (x, p) in zip(fs.to_numpy([fs.asarray(x) ** p for x, p in cases]), cases, strict=True):
        np.testing.assert_allclose(found, x**p, rtol=1e-6, strict=True)
    with pytest.raises(ValueError, match="negative integer powers"):
        fs.arange(3) ** -1


@pytest.mark.parametrize("shape", [(37,), (5, 33), (3, 1001)])
def test_only_a_negative_exponent_that_exists_is_a_fault(device, shape):
    """A work-item beyond the end must not check an exponent of its own making."""
    host = np.random.default_rng(0).integers(1, 5, shape)
    exponents = fs.asarray(host)
    powers = 3 ** (exponents - 1)
    found = fs.to_numpy([powers - powers.max(-1, keepdims=True), (2 ** (exponents.T - 1)).sum(-1)])
    expected = 3 ** (host - 1)
    np.testing.assert_array_equal(found[0], expected - expected.max(-1, keepdims=True))
    np.testing.assert_array_equal(found[1], (2 ** (host.T - 1)).sum(-1))
    with pytest.raises(ValueError, match="an exponent is -1"):
        fs.to_numpy(3 ** (exponents - 2))


def test_ldexp_rounds_once_into_the_subnormals(device):
    x, n = np.meshgrid(samples(dt.float32), [-(2**40), -300, -277, -150, -149, -130, 0, 127, 128, 276, 2**40])
    np.testing.assert_array_equal(
        np.asarray(fs.ldexp(fs.asarray(x), fs.asarray(n))), np.ldexp(x, n), strict=True
    )


# Slopes


def differentiable(dtype):
    return [
        op
        for op in accepting(dtype)
        if any(op.slopes) and dt.kind(op.resolve((dtype,) * op.arity).output) in "fc"
    ]


def point(op, dtype):
    """Operands away from every kink, pole and cut."""
    values = np.array([[0.31, 0.62, 0.83], [0.47, 0.26, 0.54], [0.9, -0.4, 0.2]])[: op.arity]
    if dtype in dt.COMPLEX:
        return values + 0.4j * values[:, ::-1]
    if op.name == "acosh":
        return values + 1
    return values if "log" in op.name or op.name in ("sqrt", "pow") else values * [1, -1, 1]


@pytest.mark.parametrize("dtype", [dt.float64, dt.complex128], ids=str)
def test_slopes_match_finite_differences(device, dtype):
    thin(device)
    ops, weight = differentiable(dtype), 1 if dtype is dt.float64 else 0.6 - 0.8j

    def loss(points):
        return sum(
            (apply(op, *operands) * weight).real.sum() for op, operands in zip(ops, points, strict=True)
        )

    def along(direction, op, position):
        directions = direction * np.eye(op.arity)[position]
        return central_difference(lambda *x: (op.reference(*x) * weight).real, point(op, dtype), directions)

    gradients = fs.to_numpy(fs.grad(loss)([list(map(fs.asarray, point(op, dtype))) for op in ops]))
    for op, gradient in zip(ops, gradients, strict=True):
        for position, found in enumerate(gradient):
            expected = along(1, op, position)
            if dtype in dt.COMPLEX:
                expected = expected - 1j * along(1j, op, position)
            np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-8, err_msg=f"{op} in {position}")


def test_slopes_can_be_differentiated_again(device):
    thin(device)
    ops, direction = differentiable(dt.float64), np.array([[1.0], [-0.7], [0.4]])
    lines = [(op, point(op, dt.float64), direction[: op.arity]) for op in ops]

    def loss(steps):
        moved = [
            [fs.asarray(x) + t * float(d[0]) for x, d in zip(*line[1:], strict=True)]
            for line, t in zip(lines, steps, strict=True)
        ]
        return sum(apply(op, *operands).real.sum() for op, operands in zip(ops, moved, strict=True))

    curvatures = fs.grad(lambda steps: sum(g.sum() for g in fs.grad(loss)(steps)))([fs.zeros(3) for _ in ops])
    for (op, x, d), found in zip(lines, fs.to_numpy(curvatures), strict=True):
        before, here, after = (np.real(op.reference(*(x + t * d))) for t in (-1e-4, 0, 1e-4))
        np.testing.assert_allclose(
            found, (before - 2 * here + after) / 1e-8, rtol=1e-4, atol=1e-6, err_msg=op.name
        )


def test_slopes_at_kinks(device):
    def loss(a, b, c, d, e):
        kinks = abs(a) + 0.0**b + fs.maximum(c, 0) + fs.where(d > 0, fs.sqrt(d), 0) + e**0.0 + fs.hypot(e, e)
        return kinks.sum()

    found = fs.grad(loss, (0, 1, 2, 3, 4))(*[fs.asarray([x]) for x in (0.0, 2.0, 0.0, -1.0, 0.0)])
    np.testing.assert_array_equal(fs.to_numpy(found), [[0], [0], [0.5], [0], [0]])
