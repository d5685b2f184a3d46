"""NumPy's seldom used functions and keywords, and its submodules."""

import pickle

import numpy as np
import pytest
from parity import agrees, refuses
from thinning import thin

import fusile as fs

test_functions = agrees("""
    np.packbits(b)
    np.packbits(i, 0, bitorder="little"), np.packbits(e > 0, 1)
    x = i.astype("u1"); np.unpackbits(x), np.unpackbits(x, 0, -3, "little"), np.unpackbits(x, 1, 50)
    np.apply_over_axes(np.sum, c, [0, -1]), np.asarray_chkfinite(v), np.mask_indices(3, np.triu, 1)
    np.sort_complex(z), np.sort_complex(k.astype("i1"))
    np.common_type(f, i), np.min_scalar_type(k.max()), np.min_scalar_type(f), np.min_scalar_type(-3)
    x = np.broadcast(u, s); x.shape, x.size, x.numiter, [float(p + q) for p, q in x], x.index
    np.array2string(v, precision=2), np.array_str(k), np.binary_repr(k[0])
    np.format_float_positional(v[0], 3)
    np.fromstring("1, 2.5", sep=","), np.fromiter(range(3), int), np.True_ & (k > 1)
    [np.shares_memory(m[:, ::2], x) for x in (m[:, 1::2], m[1], m.copy(), m[:0], m.T[::-1], [1])]
    np.may_share_memory(m[:, ::2], m[:, 1::2]), np.may_share_memory(m[0], m[1])
    [[x.flags[key] for key in "CFOWA"] for x in (m, m.T, m[::2], m[:1], e, np.broadcast_to(u, (2, 3)))]
    np.isfortran(m.T), np.require(m, "f4", "F").strides
    np.require(m[:2], None, ["O"]).base, np.require(m) is m
    [x.strides for x in (m.copy("F"), m.astype("f4", order="F"), np.ones_like(m, order="F"))]
    m.tobytes("F"), np.copy(m, order="F")
    np.eye(3, order="F").strides, np.isin(k, [2], kind="sort")
    np.concatenate([v, k], dtype=int, casting="unsafe"), np.vstack([f, m], casting="safe")
    m.var(0, mean=m.mean(0, keepdims=True) + 1), np.nanstd(h[:3], 1, mean=np.ones((3, 1)))
    x = np.zeros((7, 2)); np.fill_diagonal(x, u[:2], wrap=True); x
    np.trim_zeros(np.pad(m, 2)), np.trim_zeros(np.pad(m, 1), "f", axis=1), np.trim_zeros(0 * k, "f")
    np.histogram_bin_edges(v, 3, weights=w), np.i0(v), np.i0(f), np.i0(k)
    np.emath.sqrt(v), np.emath.log(w), np.emath.sqrt(-4), np.emath.power(v, 0.5), np.emath.logn(2, v)
""")

test_polynomials = agrees("""
    np.polynomial.hermite.hermval(v, u)
    np.polynomial.hermite.hermvander(v, 2)
    p = np.polynomial.Polynomial.fit(t, v, 2); [x.round(9) for x in (p(s), p.deriv().coef, p.convert().coef)]
    p = np.polynomial.Polynomial([2, -3, 1]); p.roots().round(9), (p**2 // p + 1).coef, str(p), p == p
    p = np.polynomial.Chebyshev(u, domain=[0, 4]); p(v), p.integ()(2.0), p.linspace(3), (2 * p - p).coef
    np.polynomial.polynomial.polyval(m, s), np.polynomial.polynomial.polyval(u.__array__(), s)
    [x.round(9) for x in np.polynomial.legendre.leggauss(3)]
    np.polynomial.laguerre.lag2poly(u), np.polynomial.hermite_e.hermeval2d(v, w, s)
""")

test_errors = refuses("""
    np.packbits(v)
    np.unpackbits(k)
    np.unpackbits(k.astype("u1"), count=-99)
    np.asarray_chkfinite(odd)
    np.concatenate([v, f[0]], casting="no")
    v.flags.writeable = False; v[0] = 1; v
    v.setflags(write=False); v[1:] += 1; v
    v.setflags(write=False); v[1:].flags.writeable = True; v
    np.polynomial.Polynomial([])
    np.polynomial.Polynomial(u) + np.polynomial.Chebyshev(u)
""")


def test_an_array_can_be_locked_and_unlocked(device):
    x, double = fs.ones(2), fs.jit(lambda x: x.__imul__(2))
    double(x)
    x.flags.writeable = False
    with pytest.raises(ValueError, match=r"flags\.writeable"):
        double(x)
    x.flags["W"] = True
    assert double(x).tolist() == [4, 4]
    with pytest.raises(ValueError, match="cannot make this array writeable"):
        x.view(fs.int64).setflags(write=True)
    with pytest.raises(ValueError, match=r"fs\.jit"):
        fs.jit(lambda x: x.setflags(write=False))(x)


def test_a_series_stays_on_the_device(device):
    thin(device, keep=False)
    from fusile.polynomial.chebyshev import Chebyshev, chebval

    x, c = fs.linspace(-1, 1, 5), fs.asarray([1.0, 2, 3])
    with fs.forbid_transfers():
        slopes = fs.grad(lambda x, c: chebval(x, c).sum(), (0, 1))(x, c)
    fs.testing.assert_allclose(slopes[0], 2 + 12 * x)
    fs.testing.assert_allclose(slopes[1], [5, 0, 0], atol=1e-12)
    again = pickle.loads(pickle.dumps(Chebyshev(c)))
    assert type(again(x)) is type(again.coef) is fs.Array and np.polynomial.chebyshev.np is np


def test_raw_files(device, tmp_path):
    fs.arange(6, dtype=fs.int16).reshape(2, 3).T.tofile(tmp_path / "x")
    x = fs.fromfile(tmp_path / "x", fs.int16, offset=2)
    assert (x.device, x.tolist()) == (device, [3, 1, 4, 2, 5])


@pytest.mark.parametrize(
    "source",
    [
        "np.array(['a', 'bc'])",
        "np.asarray(np.array(['a'], object))",
        "np.array([1, None], dtype=object)",
        "np.zeros(2, [('x', np.float32), ('name', 'U3')])",
        "np.full(2, 'a')",
        "np.full_like(np.ones(2), 'a', dtype='U1')",
        "np.arange('2020-01', '2020-03', dtype='datetime64[D]') + np.timedelta64(1, 'D')",
        "np.fromiter(iter('ab'), 'U1')",
        "np.unique(['b', 'a', 'b'])",
        "np.char.mod('%d', np.arange(2))",
        "np.rec.fromarrays([np.arange(2), np.ones(2)])",
        "np.ma.masked_where(np.arange(3) > 1, np.arange(3.0))",
        "np.ma.sqrt(np.arange(-1.0, 2))",
        "np.ma.array(np.arange(3), mask=np.arange(3) > 1) + np.ones(3)",
    ],
)
def test_what_no_device_holds_is_numpys(source):
    assert repr(eval(source, {"np": fs})) == repr(eval(source, {"np": np}))


def test_numbers_do_not_stay_on_the_host():
    for source in "[1, None]", "[2**70]", "[1.0], fs.longdouble", "['a'], device='cpu'":
        with pytest.raises(TypeError, match="cannot live on a device"):
            eval(f"fs.asarray({source})")
    x = fs.ones(2)
    assert type(fs.unique(["b", "a"], return_inverse=True)[1]) is type(np.emath.sqrt(x)) is fs.Array
    with pytest.raises(RuntimeError, match="masked_invalid"), fs.forbid_transfers():
        fs.ma.masked_invalid(x)
    with pytest.raises(TypeError, match="cannot write"):
        fs.ma.put(x, 0, 5)


def test_testing_and_typing():
    from fusile.exceptions import AxisError
    from fusile.testing import assert_array_equal, assert_equal, assert_raises
    from fusile.typing import NDArray

    x = fs.arange(3)
    assert_equal({"x": [x, x.sum()]}, {"x": [np.arange(3), 3]})
    assert_raises(AxisError, fs.sum, x, 1)
    with pytest.raises(AssertionError, match="Mismatched elements: 2 / 3"):
        assert_array_equal(x, 2 * x)
    assert (NDArray[fs.float32] | None).__args__[0].__origin__ is fs.Array
