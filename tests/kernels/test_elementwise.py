"""Scalar functions: the language, fusion, and dual numbers."""

import cmath
import dataclasses
import functools
import linecache
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fusile as fs

X = np.linspace(-3, 3, 12, dtype=np.float32)


def softplus(v, k):
    return v if v * k > 4 else math.log1p(math.exp(v * k)) / k


def newton_root(a, steps):
    root = a
    for _ in range(steps):
        root = (root + a / root) / 2
        if abs(root * root - a) < 1e-13:
            break
    return root


def on_host(function, *arrays):
    return np.array([function(*values) for values in np.broadcast(*arrays)])


def test_a_power_of_python_ints_is_never_silently_truncated(device):
    def series(x, digits, power):
        total = 10
        total **= -digits
        total += 10**-digits
        for k in range(-3, 1):
            total += 2**k
        return x * total + 3**power

    x = fs.asarray(X)
    assert_allclose(fs.to_numpy(fs.elementwise(series)(x, 2, 3)), series(X, 2, 3), rtol=1e-6)
    with pytest.raises(fs.KernelError, match="to the power -1 is no int"):
        fs.to_numpy(fs.elementwise(series)(x, 2, -1))


def test_a_negative_power_of_integers_is_a_value_error_with_its_line(device):
    def raised(base, exponent):
        return base**exponent if exponent != -5 else 0

    bases = fs.asarray(np.int32([2, 1, 3]))
    assert fs.elementwise(raised)(bases, fs.asarray(np.int32([3, -5, 0]))).tolist() == [8, 0, 1]
    with pytest.raises(ValueError, match="to the power -2 is no int") as caught:
        fs.to_numpy(fs.elementwise(raised)(bases, fs.asarray(np.int32([3, -2, 0]))))
    assert caught.value.lineno == raised.__code__.co_firstlineno + 1


def test_broadcasts_and_fuses_with_its_neighbours(device):
    x, k = fs.asarray(X), fs.asarray(np.float32([[1], [2]]))
    with fs.profile() as p:
        y = np.asarray(1 + fs.elementwise(softplus)(x * 2, k))
    assert len(p.launches) == 1 and "softplus" in p.launches[0].name
    assert_allclose(y.ravel(), 1 + on_host(softplus, X * 2, [[1], [2]]), rtol=1e-6)
    assert y.shape == (2, 12) and y.dtype == np.float32


def test_tuples_of_results_share_one_run(device, capfd):
    @fs.elementwise
    def polar(x, y):
        print("once")
        return math.hypot(x, y), (x > y, int(x))

    radius, (larger, whole) = fs.to_numpy(polar(fs.asarray(X[:1]), 4))
    assert (radius, larger, whole) == (5, False, -3)
    assert (radius.dtype, larger.dtype, whole.dtype) == (np.float32, np.bool_, np.int64)
    assert capfd.readouterr().out == "once\n"


def test_branches_on_a_column_are_vectorized_on_the_cpu():
    @fs.elementwise
    def gate(v, first, second):
        return v if first else math.tanh(v) if second else math.exp(v)

    with fs.default_device("cpu"), fs.profile() as p:
        flags = fs.asarray(np.ones((2, 64, 1), "f4"))
        fs.synchronize(gate(fs.asarray(np.ones((64, 64), "f4")), *flags))
    assert any(instruction in p.launches[-1].assembly for instruction in ("divps", "fdiv\tv"))


def test_unread_arguments_still_broadcast(device):
    ones = fs.elementwise(lambda x, y: 1.0)(fs.asarray(X), fs.zeros((2, 1), dtype=fs.int8))
    assert_array_equal(np.asarray(ones), np.ones((2, 12), np.float32), strict=True)
    assert float(fs.elementwise(softplus)(9.0, k=1)) == 9


@pytest.mark.parametrize(
    ("function", "given", "expected"),
    [
        (lambda v: v * 0.1 + math.sqrt(2), "f4", "f4"),
        (lambda v: math.exp(v) * math.pi, "f2", "f2"),
        (lambda v: v + 1, "i1", "i1"),
        (lambda v: v / 2, "i4", "f8"),
        (lambda v: math.sqrt(v), "i1", "f8"),
        (lambda v: v if v > 0 else 0, "f4", "f4"),
        (lambda v: v if v > 0 else 0.5, "i4", "f8"),
        (lambda v: v if v > 0 else np.float64(v), "f4", "f8"),
        (lambda v: 1.0 if v > 0 else 0.0, "f4", "f4"),
        (lambda v: v * 1j, "f4", "c8"),
        (lambda v: math.floor(v), "f4", "i8"),
        (lambda v: fs.astype(v, fs.uint8) + v.dtype.type(1), "i2", "i2"),
    ],
)
def test_types_are_numpys_with_weak_literals(function, given, expected):
    assert fs.elementwise(function)(fs.ones(2, dtype=given)).dtype == expected


def test_float32_code_has_no_float64(device):
    scale = 0.1

    @fs.elementwise
    def f(v, k):
        total = 0.0
        sign = 1.0 if v > 0 else -1.0
        for i in range(3):
            total += math.sin(v * i) * sign * scale + k
        return total

    with fs.profile() as p:
        fs.synchronize(f(fs.asarray(X), 2.5))
    if not str(device).startswith("cpu"):
        assert "double" not in p.launches[0].source
    assert "sign" in p.launches[0].source and "total" in p.launches[0].source


def library_calls(v, n):
    whole = (
        round(v),
        math.ceil(v),
        math.gcd(n, 12),
        math.isqrt(n),
        math.comb(n, 2),
        math.factorial(n),
        7 // n,
    )
    parts = (
        *math.modf(v),
        *math.frexp(v),
        *divmod(v, 0.7),
        math.remainder(v, 2),
        math.ldexp(v, n),
        math.ulp(v),
    )
    rest = (
        math.log(n, 3),
        round(v, 2),
        sum((v, n, 1)),
        max(v, 0, 1 - n),
        math.dist((v, 0), (1, n)),
        int(n) ** -1,
    )
    flags = (math.isclose(v, 3), n in (2, 5), any((v > 2, n == 1)), 1 < n <= 4, (n, 1) == (2, 1), n > 3 or v)
    return (*whole, *parts, *rest, *flags, cmath.exp(complex(v, n)).imag, np.clip(v, -1, n), float("-inf"))


def test_builtins_and_math(device):
    v, n = X.astype(float), np.arange(1, 13)
    found = fs.to_numpy(fs.elementwise(library_calls)(fs.asarray(v), fs.asarray(n)))
    assert_allclose(
        np.transpose(found), [library_calls(*pair) for pair in zip(v.tolist(), n.tolist(), strict=True)]
    )


def test_nothing_traps(device):
    f = fs.elementwise(
        lambda v: (math.log(v - 1), math.sqrt(-1), 1 / v, int(v) // 0, fs.where(v, 1, 2), fs.exp(v))
    )
    assert_array_equal(fs.to_numpy(f(fs.zeros(()))), [np.nan, np.nan, np.inf, 0, 2, 1])


def test_python_ints_do_not_wrap_at_32_bits(device):
    @fs.elementwise
    def collatz(start, big):
        n, peak = int(start), 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            peak = max(peak, n)
        return peak, big * big, start < big * 4

    found = collatz(fs.asarray([159487], dtype=fs.int32), 2**30)
    assert [x.item() for x in found] == [17202377752, 2**60, True]


def test_calls_take_defaults_keywords_methods_and_other_functions(device):
    @dataclasses.dataclass
    class Line:
        slope: float

        def __call__(self, v, *extra, offset=0.5):
            return self.slope * v + offset + sum(extra)

        @fs.elementwise
        def twice(self, v):
            return self(self(v), offset=0)

    inner = fs.elementwise(softplus)
    steps = (Line(2.0), functools.partial(inner, k=2), lambda v: Line.__call__(line, v, 1, 2), fs.tanh)
    line = Line(-0.25)

    @fs.elementwise
    def chain(v):
        for step in steps:
            v = step(v)
        return line.twice(v)

    expected = np.tanh(-0.25 * on_host(softplus, 2 * X + 0.5, 2) + 3.5)
    assert_allclose(np.asarray(chain(fs.asarray(X))), -0.25 * (-0.25 * expected + 0.5), rtol=1e-5)
    assert_allclose(np.asarray(fs.elementwise(line)(fs.asarray(X))), line(X))


def test_the_librarys_functions_work_on_scalars(device):
    def f(v):
        rounded = fs.clip(v, 0, 1) + fs.round(v) + fs.divmod(v, 2)[1]
        return fs.nn.gelu(v, approximate=True) + fs.nn.silu(v) + rounded

    assert_array_equal(*fs.to_numpy([g(fs.asarray(X)) for g in (f, fs.elementwise(f))]), strict=True)


def test_a_wrapper_is_not_taken_for_what_it_wraps():
    for wrapped in (fs.tanh, fs.nn.sigmoid, fs.real, fs.elementwise(softplus)):
        wrapper = functools.wraps(wrapped)(lambda v: v + 7)
        assert float(fs.elementwise(lambda v, f: f(v))(1.0, wrapper)) == 8


def test_an_integer_argument_must_fit_as_in_numpy():
    add, x = fs.elementwise(lambda v, k: v + k), fs.zeros((), dtype=fs.uint8)
    assert int(add(x, 255)) == 255
    for k in (256, -1):
        with pytest.raises(fs.CompileError, match=f"{k} out of bounds for uint8"):
            add(x, k)


@fs.elementwise
def doubled(v):
    return 2 * v


def test_functions_can_be_pickled():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert float(pickle.loads(pickle.dumps(fs.elementwise(softplus)))(9.0, 1)) == 9


def test_new_numbers_and_new_closures_compile_nothing(device):
    def scaled(k):
        return fs.elementwise(lambda v, n: v * k + n)

    x = fs.asarray(X)
    fs.synchronize(scaled(0.5)(x, 1))
    with fs.profile() as p:
        for k in (1.5, -2.0):
            assert_array_equal(np.asarray(scaled(k)(x, -7)), X * k - 7)
    assert p.compiles == []


def test_captures_are_read_at_the_call(device):
    table, k, activation = fs.asarray(X), 2.0, math.floor
    f = fs.elementwise(lambda i: activation(table[i] * k) + table.shape[0])
    first = f(fs.arange(3))
    table[:] = 0
    k, activation, table = 3, math.ceil, fs.asarray(X)[::-2]
    assert_array_equal(np.asarray(f(fs.arange(3))), np.ceil(X[::-2][:3] * 3) + 6)
    assert_array_equal(np.asarray(first), np.floor(X[:3] * 2) + 12)


def test_a_bad_index_into_a_table_is_raised_by_the_read(device):
    table = fs.asarray(X)
    looked_up = fs.elementwise(lambda i: table[i])(fs.asarray([0, -12, 12]))
    with pytest.raises(IndexError, match=r"index 12 is out of bounds for table of shape \(12,\)"):
        np.asarray(looked_up + 1)


# Where the source is found


def test_lambdas_on_one_line_are_told_apart():
    first, second, outer = lambda v: v + 1, lambda v: v * 5, lambda v: lambda v: v - 3
    assert [float(fs.elementwise(f)(2.0)) for f in (first, second, outer(0))] == [3, 10, -1]


def test_a_notebook_cell_can_be_run_again(monkeypatch):
    for factor in (2, 3):
        text = f"def f(v):\n    return v * {factor}\n"
        monkeypatch.setitem(linecache.cache, "<cell>", (len(text), None, text.splitlines(True), "<cell>"))
        exec(compile(text, "<cell>", "exec"), names := {})
        assert float(fs.elementwise(names["f"])(1.0)) == factor


def test_a_script(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import fusile as fs\nprint(float(fs.elementwise(lambda v: v + 1)(fs.ones((), device='cpu'))))"
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "2.0\n"


# Gradients


def test_gradient_through_a_run_time_loop(device):
    a = np.array([0.5, 2.0, 9.0])

    def total(a):
        return fs.elementwise(newton_root)(a, fs.asarray([50, 50, 50])).sum()

    def slopes(a):
        return fs.grad(total)(a).sum()

    assert_allclose(np.asarray(fs.grad(total)(fs.asarray(a))), 0.5 * a**-0.5)
    assert_allclose(np.asarray(fs.grad(slopes)(fs.asarray(a))), -0.25 * a**-1.5)
    _, tangent = fs.jvp(total, (fs.asarray(a),), (fs.asarray(a),))
    assert_allclose(float(tangent), (0.5 * a**0.5).sum())


def test_backward_pass_is_one_kernel_and_the_sums(device):
    @fs.elementwise
    def gate(c, f, bias, z):
        return (c, f) if z else (c * math.tanh(f + bias), f * f)

    def loss(c, f, bias):
        first, second = gate(c, f, bias, z)
        return (first + 3 * second).sum()

    host = np.random.default_rng(0).standard_normal((3, 64, 64))
    c, f, bias, z = map(fs.asarray, (host[0], host[1], host[2, 0], host[2] > 0))
    with fs.profile() as p:
        fs.synchronize(fs.grad(loss, (0, 1))(c, f, bias))
    assert len(p.launches) == 1

    t, kept = np.tanh(host[1] + host[2, 0]), host[2] > 0
    inner = np.where(kept, 0, host[0] * (1 - t * t))
    expected = np.where(kept, 1, t), inner + np.where(kept, 3, 6 * host[1]), inner.sum(0)
    for found, wanted in zip(fs.to_numpy(fs.grad(loss, (0, 1, 2))(c, f, bias)), expected, strict=True):
        assert_allclose(found, wanted, atol=1e-12)


def test_slopes_at_kinks_and_in_untaken_branches(device):
    @fs.elementwise
    def f(a, b, c, d):
        return abs(a) + 0**b + fs.where(c > 0, math.sqrt(c), 0) + d * fs.stop_gradient(d) + int(d)

    found = fs.grad(lambda *args: f(*args), (0, 1, 2, 3))(*map(fs.asarray, (0.0, 2.0, -1.0, 3.0)))
    assert fs.to_numpy(found) == (0, 0, 0, 3)


def test_complex_gradients_match_those_of_arrays(device):
    def f(z, r):
        return (fs.exp(z * r) * fs.conj(z) + abs(z) * fs.sign(z) + 1j * z.imag).real * r

    z, r = fs.asarray([0.3 + 0.4j, -1 + 2j]), fs.asarray([0.5, -0.7])
    found, expected = (fs.grad(lambda z, r, g=g: g(z, r).sum(), (0, 1))(z, r) for g in (fs.elementwise(f), f))
    assert_allclose(fs.to_numpy(found), fs.to_numpy(expected))


def test_the_pullback_sees_tables_and_arguments_as_they_were(device):
    table, scale = fs.asarray([1.0, 2.0, 3.0])[::-1], fs.asarray([2.0, 2.0])
    f = fs.elementwise(lambda v, tree: v * table[int(v)] * tree["scale"])
    _, pullback = fs.vjp(lambda v: f(v, {"scale": scale}), fs.asarray([0.5, 2.5]))
    table[:], scale[:] = 0, 0
    assert_array_equal(np.asarray(pullback(fs.ones(2))[0]), [6, 2])


def test_a_gradient_is_never_lost_in_a_capture_or_a_table():
    with pytest.raises(fs.KernelArgumentError, match="gradient depends on captured variable w"):
        fs.grad(lambda w: fs.elementwise(lambda v: v * w)(1.0))(fs.ones(()))
    with pytest.raises(fs.KernelArgumentError, match=r"argument 1 \(tables\)\[0\]"):
        fs.grad(lambda w: fs.elementwise(lambda tables: tables[0][1])((w,)))(fs.ones(2))


def test_what_a_loop_sets_can_be_read_after_it_if_the_call_makes_it_run(device):
    def escape(c, most):
        z = 0.0
        for i in range(most):  # noqa: B007
            last, z = z, z * z + c
            if z > 2:
                break
        return i + last

    c = np.linspace(0, 1, 9)
    for most in (20, 1):
        assert_allclose(fs.to_numpy(fs.elementwise(escape)(fs.asarray(c), most)), on_host(escape, c, most))
    with pytest.raises(fs.CompileError, match="`i` may be unset"):
        fs.elementwise(escape)(fs.asarray(c), 0)
