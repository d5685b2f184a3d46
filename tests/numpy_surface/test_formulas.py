"""Elementwise functions, products and calculus, line by line against NumPy."""

from parity import agrees, refuses

test_pointwise = agrees("""
    np.where(b, m, 0), np.where(i, 1, 2.5), np.arctan2(m, f), np.power(w, 1.5), np.mod(i, 7), np.absolute(z)
    np.clip(m, -0.5, 0.5), np.clip(i, None, 3.5), f.clip(0), np.clip(h, min=m), np.clip(i, -2**40, 2**40)
    np.clip(odd, a_min=1, a_max=-1), np.clip(2, 0, v), np.clip(v, 0, 1, out=w), w
    y = np.clip(v, None, None); y[0] = 1; v
    np.round(m, 2), f.round(1), np.around(i, -1), np.round(i, 2)
    np.round(z, 1), np.round(odd), np.round(m * 99, -1)
    round(v[0] * 10), round(v[0], 2)
    np.select([m > 1, m > 0], [m, 2], -1), np.select([b], [f]), np.select([i > 0], [1], 0.5)
    np.piecewise(v, [v < 0, v > 1], [np.sin, 3, lambda x: x * x]), np.piecewise(k, k > 2, [1.5])
    np.piecewise(v, [v > 0, v > 9], [lambda x: x - x.mean(), np.max, np.cumsum])
    np.piecewise(2.0, True, [abs])
    np.copyto(m, f, where=b); np.copyto(k, 2.7, "unsafe"); np.putmask(v, v > 0, [1, 2]); m, k, v
    np.place(m, b, [1, 2, 3]); np.place(k, k == 2, 7.5); np.place(v, v > 9, []); m, k, v
    np.place(m.T, b, u); m
    np.choose(k[1:4], [u.astype("f4"), 0, 1.5]), np.choose(1, [2, 3]), np.array_equal(v, None)
    np.isclose(odd, odd), np.isclose(odd, odd + 1e-9, equal_nan=True)
    np.isclose(k, 2), np.isclose(1, v, atol=1)
    np.allclose(m, m + 1e-10), np.allclose(m, f), np.array_equal(h, h), np.array_equal(h, h, equal_nan=True)
    np.array_equal(m, v), np.array_equiv(m[:1], m[0]), np.array_equiv(m, v)
    np.nan_to_num(odd), np.nan_to_num(odd, nan=1, posinf=2, neginf=3)
    np.nan_to_num(k), np.nan_to_num(z * odd)
    x, y = kept = np.sinc(v[0]), np.nan_to_num(v[0]); x += 1; y += 1; kept
    np.nan_to_num(h, copy=False); h
    np.angle(z), np.angle(v, deg=True), np.sinc(k / 2), np.isposinf(odd), np.isneginf(odd), np.isreal(z)
    np.frexp(odd), np.frexp(np.nextafter(2.0 ** np.arange(-1070, 1024, 11), 0)), np.frexp(f), np.frexp(8)
    np.spacing(odd) * 1e16, np.spacing(f) * 1e7, np.real(z), np.imag(z), np.imag(k)
    np.modf(odd), np.divmod(i, 7), np.float_power(f, 2), np.real_if_close(v + 0j), z.conj(), b.conj()
""")

test_ufunc_keywords = agrees("""
    np.divide(m, i, out=np.zeros_like(m), where=b)
    np.add(m, 1, f), np.sqrt(w, out=(v,), where=[1, 0] * 3 + [1])
    np.add(i, 1, dtype=float), np.sqrt(k, dtype=np.float32), np.less(v, w, dtype=bool), np.abs(z, dtype=float)
    np.multiply(m, 10, out=i, casting="unsafe"), np.add(v, 1.5, dtype=int, casting="unsafe")
    np.subtract(b, True, dtype=int), np.negative(1.5, out=v)
    np.divmod(v, w, out=(v, w)), v, w, np.divmod(i, 7, out=(None, m)), m
    np.modf(v, out=(v, w)), v, w, np.frexp(m, out=(m, i)), m, i
""")

test_products = agrees("""
    np.dot(v, w), np.dot(m, m.T), m.T.dot(c), np.dot(c, m[0]), np.dot(2, v), np.dot(e.T, e), np.dot(b, b.T)
    np.vdot(z, z), np.vdot(m, i.T), np.inner(m, c), np.inner(z, z), np.outer(m, u)
    np.tensordot(c, m), np.tensordot(c, c, ([1, 0], [1, 0]))
    np.tensordot(u, v, 0), np.tensordot(c, s, (0, 1))
    np.vecdot(z, z), np.vecdot(c, m), np.vecdot(i, i, axis=0), np.vecdot(b, b), np.vecmat(u, s)
    np.kron(s, m), np.kron(u, s), np.cross(u, s), np.cross(s, s[::-1], axis=0), np.cross([1, 0, 0], k[:3])
""")

test_calculus = agrees("""
    np.diff(v), np.diff(m, 2, 0), np.diff(b), np.diff(i, prepend=0, append=i), np.diff(u, 5)
    np.ediff1d(m, to_begin=0, to_end=[1, 2])
    np.gradient(v), np.gradient(k, 0.5), np.gradient(f, 2.0, 3.0), np.gradient(m, axis=1, edge_order=2)
    np.gradient(v, t), np.gradient(v, t, edge_order=2), np.gradient(m, t[:4], 2)
    np.trapezoid(v), np.trapezoid(v, t), np.trapezoid(i, dx=0.1, axis=0), np.trapezoid(m, t[:4], axis=0)
    [np.convolve(v, w[:n], mode) for mode in ("full", "same", "valid") for n in (3, 4)], np.convolve(k[:2], k)
    [np.correlate(z[:n], z, mode) for mode in ("full", "same", "valid") for n in (4, 7)]
    np.correlate(long, long[:40])
""")

test_questions = agrees("""
    np.shape(m), np.shape([[1, 2]]), np.shape([v, v]), np.ndim(3), np.size(m), np.size(m, 1)
    np.isscalar(v[0]), np.isscalar(v), np.isscalar(2)
    np.iscomplexobj(z), np.isrealobj([1]), isinstance(v, np.ndarray)
    np.finfo(f.dtype).eps, np.iinfo(np.int8).min
    np.result_type(f, 1.0), np.result_type(i, np.float32), np.double
    np.can_cast(np.int64, np.float32), np.can_cast(f.dtype, float), np.can_cast(float, "f2", "same_kind")
    np.issubdtype(f.dtype, np.floating), np.issubdtype(np.int8, np.floating), np.promote_types("i1", "u1")
    np.isdtype(i.dtype, ("bool", "integral"))
    np.isdtype(f.dtype, "integral"), np.isdtype(f.dtype, np.float32)
    np.may_share_memory(v, v[2:]), np.may_share_memory(v[:2], v[2:]), np.may_share_memory(v, v.copy())
""")

test_bad_input = refuses("""
    np.where(b, m)
    np.clip(v, a_min=0, a_max=1, min=0)
    np.clip(i, 0.5, 2, out=i)
    round(v)
    np.select([i], [m])
    np.select([b], [m, m])
    np.copyto(i, m)
    np.copyto(v, m)
    np.place(v, v > 0, [])
    np.place(v, b, 1)
    np.add(m, 1, out=i)
    np.add(m, 1, dtype=int)
    np.add(m, 1, out=f, casting="safe")
    np.sin(k, dtype=int)
    np.add(m, 1, out=m, where=i)
    np.add(m, 1, colour=2)
    np.dot(m, m)
    np.tensordot(m, m, 1)
    np.vdot(v, u)
    np.vecdot(m, m[:, :1])
    np.cross(v, v)
    np.diff(v, -1)
    np.gradient(v[:1])
    np.gradient(m, 1, 2, 3)
    np.gradient(v, u)
    np.convolve(v, [])
    np.convolve(m, v)
    np.finfo(int)
    np.isdtype(f.dtype, "float")
""")
