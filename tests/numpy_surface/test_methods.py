"""`einsum`, editing, ordering, and the methods of arrays and of ufuncs, line by line against NumPy."""

from parity import agrees, refuses

test_einsum = agrees("""
    np.einsum("ij,kj->ik", m, f), np.einsum("ij,jk", m, m.T), np.einsum("i,i", v, z), np.einsum("i,j", u, k)
    np.einsum("ii", s), np.einsum("ii->i", s), np.einsum("ji", m), np.einsum("ij->", i), np.einsum("ij->j", b)
    np.einsum("bij,bkj->kib", c, c), np.einsum("bij,ij->b", c, m), np.einsum("bij,ab->a", c, s)
    np.einsum("...j,...j->...", c, m), np.einsum("i...,ii", c, s), np.einsum("...,...", 2, m[:, :1])
    np.einsum("ij, ij -> i", m, m[:1, :1]), np.einsum("ij,ik->jk", e, e), np.einsum("aB,Bc", b, b.T)
    np.einsum("ab,bcd,cd,a->b", s, c, m, u, optimize=True), np.einsum("i,i,i->", v, w, t)
    np.einsum(m, [0, 1], c, [2, 0, 1]), np.einsum(c, [..., 0], [0, ...]), np.einsum("ij->i", i, dtype=float)
    np.einsum("ii->i", s)[...] = 0; s
    [np.einsum("ab,bc,c,a", s, s, u, u, optimize=how) for how in ("optimal", ("greedy", 3), None)]
    np.einsum_path("ab,bcd,cd,a->b", s, c, m, u)
    np.einsum("ab,b,a", s, u, u, optimize=["einsum_path", (0, 1, 2)])
""")

test_editing = agrees("""
    np.delete(v, -1), np.delete(m, 1, 0), np.delete(m, np.s_[1:3], 1), np.delete(v, np.s_[::2])
    np.delete(m, [0, 0, -1], 1), np.delete(v, v > 0), np.delete(m, k), np.delete(v, [])
    np.insert(v, 0, 1), np.insert(k, -1, u), np.insert(m, 1, 9, 0), np.insert(s, 3, u, 1)
    np.insert(s, [1], u[:, None], 1), np.insert(v, k, w), np.insert(m, [3, -5, 3], 0, 1)
    none = np.zeros(0, bool); v[none] = 1; v, v[none], c[:, none], c[b[:3, :0]], c[b[:0, :4], 1:]
    np.compress([0, 1, 1], m, 0), v.compress(v > 0), np.extract(b, m), np.trim_zeros(np.pad(k, 2), "f")
    np.choose(k % 3, [v, w, 0]), k.choose([v, w], mode="wrap"), np.choose(k, [1, 2], mode="clip")
    np.apply_along_axis(np.sum, 0, m), np.apply_along_axis(lambda r, n: np.outer(r, r) * n, 1, s, 2)
    np.unravel_index(m.argmax(), m.shape), np.unravel_index(k, (2, 3), order="F")
    np.ravel_multi_index((k, k % 2), (6, 2)), np.ravel_multi_index((k, k), (2, 3), ("wrap", "clip"), "F")
    np.where(b), np.tril_indices(3), np.triu_indices(3, 1, 4)
    np.triu_indices_from(m), m[np.ix_(b[:, 0], k[:3])]
""")

test_ordering = agrees("""
    np.partition(v, 3)[3], np.partition(m, [0, -1], 0)[[0, -1]], v[v.argpartition(2)[2]]
    np.lexsort((v, k)), np.lexsort([i % 3, b], 0), np.lexsort(i % 2)
    np.union1d(k, i), np.intersect1d(k, [2, 5, 9.0]), np.intersect1d(k, i % 4, return_indices=True)
    np.setdiff1d(k, [2]), np.setdiff1d([3, 1, 2], [1], True), np.setxor1d(k, [2, 7])
""")

test_array_methods = agrees("""
    m.cumsum(), i.cumprod(1), m.argsort(0), m.take([0, 7]), u.repeat(2), t.searchsorted(v), b.nonzero()
    m.T.sort(); v.put([0, 2], [8, 9]); w.partition(2); m, v, w[2]
    m.reshape(2, -1, order="F"), m.ravel("F"), c.flatten("F"), e.ravel(), i.astype(float, casting="safe")
    m.T.flat[3], m.flat[2:9:3], m.T.flat[k], list(s.T.flat), len(m.flat), np.array(m.T.flat), k.tobytes()
    s.flat[::4] += 1; m.T.flat[2:7] = [1, 2]; i.flat = 3; c.T.flat[k] = 0; s, m, i, c
    list(np.ndenumerate(s[:2])), np.fromiter(range(3), float), np.frombuffer(k.tobytes(), int)
    v.base is None, v[1:][1:].base is v, v.view().base is v
    v.view(np.int64), f.view("u4").view("f4"), i.view("u4"), z.view(float), m[:, :4].copy().view(complex)
    b.view("u1"), f.astype("f2").view("i2"), (k + 15000).astype("u2").view("f2")
    z[1:].real = w[1:]; z.imag = 2; v.real = 1; z, v
    re, im, bits = z.real, z[::-1].imag[1:], v.view("i8"); z *= 2j; z[k] = 1; np.add.at(v, k, 1); re, im, bits
    bits = z.real.view("u8"); before = bits + 0; z += 1; before, bits
    m == None, m != None, None == v, v == "text", v[0] == None, None in v, v == object()
    part = (z * 2).real; part[0] = 1; part -= 2; part
""")

test_ufunc_methods = agrees("""
    np.add.reduce(i), np.multiply.reduce(m, None), np.maximum.reduce(c, (0, 2), keepdims=True)
    np.logical_or.reduce([b, m > 1]), np.logical_and.reduce(i, 1), np.minimum.reduce(m, initial=0, where=b)
    np.bitwise_xor.reduce(i, None), np.bitwise_and.reduce(i, 1, where=b), np.gcd.reduce(k * 6)
    np.logaddexp.reduce(long), np.hypot.reduce(m, 1), np.fmax.reduce(h, 1), np.logical_xor.reduce(i > 0)
    np.subtract.reduce(m), np.divide.reduce(k + 1, initial=9), np.logaddexp.reduce(e), np.hypot.reduce(-w[:1])
    np.add.accumulate(i), np.multiply.accumulate(m, 1), np.maximum.accumulate(long), np.fmin.accumulate(h, 1)
    np.logaddexp.accumulate(v), np.subtract.accumulate(m, -1), np.logical_or.accumulate(b, 1)
    np.subtract.outer(u, m), np.less.outer(v, [0, 1]), np.add.outer(k, k, dtype=float)
    np.add.at(v, k, w); np.maximum.at(t, k, w); np.subtract.at(i, (k % 4, k % 5), 1); v, t, i
    np.multiply.at(v, k, w); np.add.at(m, (slice(None), k % 5), 1); np.minimum.at(i, 0, 2); v, m, i
    np.negative.at(v, k); np.power.at(w, k, t); np.bitwise_or.at(i, k % 2, 3); v, w, i
""")

test_bad_input = refuses("""
    np.einsum("ij,jk", m, m)
    np.einsum("ii", m)
    np.einsum("i", m)
    np.einsum("ij->k", m)
    np.einsum("ij->ii", m)
    np.einsum("i..", m)
    np.einsum("...i->i", m)
    np.einsum("i,i", v)
    np.einsum("i->", v, dtype=int)
    np.einsum("i,i,i", v, v, v, optimize="fastest")
    k ** -k
    np.power(2, k - 1)
    np.power(k, k.dtype.type(-1))
    np.power.reduce(k - 1)
    np.power.accumulate(k - 1)
    np.power.at(k, [0, 0], [2, -1]); k
    k **= k - 1; k
    np.delete(v, 7)
    np.delete(v, [9])
    np.insert(v, 8, 0)
    np.insert(v, [1, 9], 0)
    np.choose(k, [1, 2])
    np.unravel_index(k, (2, 2))
    np.unravel_index(v, 9)
    np.ravel_multi_index((k, k), (2, 9))
    np.partition(v, 7)
    np.lexsort((v, u))
    m.astype(int, casting="safe")
    m.ravel("X")
    v.imag = 1; v
    v.view(complex)
    np.sin.reduce(v)
    np.fmax.reduce(e)
    np.subtract.reduce(m, None)
    np.less.reduce(v)
    np.add.at(v, k)
    np.add.at(v, [7], 1); v
""")


test_scalars_change_only_by_rebinding = agrees("""
    r = np.linalg.norm(v); old = r; r *= 2; q = np.linalg.cond(s); first = q; q += 1; old, r, first, q
    r = np.linalg.matrix_norm(m); old = r; r -= 1; q = np.choose(k[1], v); first = q; q += 1; old, first
    r = v.sum(); p = np.atleast_1d(r); p *= 2; q = r[None]; q += 1; y = r.reshape(1); y += 3; r, p, q, y
    r = v.sum(); p = r.T; p *= 2; q = r[...]; q += 1; y = r.squeeze(); y += 3; r, p, q, y
""")

test_keywords_for_second_arguments = agrees("""
    np.repeat(m, repeats=2, axis=0), np.take(v, indices=k), np.take_along_axis(v, indices=k, axis=0)
""")

test_reduceat = agrees("""
    np.add.reduceat(v, [0, 2, 3]), np.add.reduceat(v, k), np.add.reduceat(i, [1, 4], -1)
    np.maximum.reduceat(h, [0, 2], 1), np.minimum.reduceat(c, [2, 0], axis=1), np.multiply.reduceat(z, [0, 4])
    np.subtract.reduceat(k, [0, 3]), np.logical_or.reduceat(i, [0, 3]), np.add.reduceat(b, [0, 1])
    np.add.reduceat(v, []), np.add.reduceat(v, range(7)), np.add.reduceat(e, [0, 1], 1)
    np.add.reduceat(i, [0], dtype=float), np.add.reduceat(v, [0, 2, 4], out=u), u, v
    np.add.reduceat(np.ones(5000, np.float16), [0, 4000])
""")

test_bad_segments = refuses("""
    np.add.reduceat(v, [0, 7])
    np.add.reduceat(v, [-1])
    np.add.reduceat(v, u)
    np.add.reduceat(v, [[0]])
    np.add.reduceat(v, [0], 1)
    np.add.reduceat(v[0], [0])
    np.less.reduceat(v, [0])
    np.sin.reduceat(v, [0])
""")

test_scalars_serve_as_numbers = agrees("""
    import math; math.trunc(v[1] * -9), v[0].is_integer(), v[0].round().is_integer(), k[0].is_integer()
    np.fft.fftfreq(k[0], 0.5), np.fft.rfftfreq(k[4], w[0]), np.hanning(k.astype("u1")[4]), np.hamming(1.0)
""")

test_helpers = agrees("""
    np.iterable(v), np.iterable(v[0]), np.iterable([1]), np.errstate(divide="ignore")(np.log)(k)
""")
