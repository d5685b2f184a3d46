"""`fs.scipy.sparse` beside SciPy. The tests share a few matrices, so that they share kernels."""

import copy
import pickle

import numpy as np
import pytest
from thinning import is_pocl, thin

import fusile as fs
from fusile.scipy import sparse

theirs = pytest.importorskip("scipy.sparse")

rng = np.random.default_rng(0)
DENSE = rng.standard_normal((40, 30)) * (rng.random((40, 30)) < 0.2)
DENSE[7] = DENSE[:, 3] = 0
OTHER = rng.standard_normal((40, 30)) * (rng.random((40, 30)) < 0.2)
X, Y = rng.standard_normal((30, 20)), rng.standard_normal((40, 20))
TRIPLETS = rng.standard_normal(300), (rng.integers(0, 40, 300), rng.integers(0, 30, 300))

CLASSES = [f"{format}_{kind}" for format in ("csr", "csc", "coo") for kind in ("array", "matrix")]


def assert_like(found, expected, tolerance=1e-12):
    assert sparse.issparse(found) == theirs.issparse(expected)
    if theirs.issparse(expected):
        assert sparse.isspmatrix(found) == theirs.isspmatrix(expected)
        found.to_scipy().tocsr().check_format()
        found, expected = found.to_scipy().toarray(), expected.toarray()
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), tolerance, tolerance, strict=True)


@pytest.mark.parametrize("name", CLASSES)
def test_constructors_store_what_scipy_stores(device, name):
    thin(device)
    source = theirs.coo_array(TRIPLETS)
    for given in (DENSE, TRIPLETS, (3, 4), (0, 2), source, source.tocsr(), source.tocsc(), source.tolil()):
        expected = getattr(theirs, name)(given)
        for argument in (given, fs.to_device(given, device)) if not theirs.issparse(given) else [given]:
            found = getattr(sparse, name)(argument)
            assert (found.shape, found.nnz, found.device) == (expected.shape, expected.nnz, device)
            assert type(found.to_scipy()) is type(expected)
            for part in ("data", "row", "col") if name.startswith("coo") else ("data", "indices", "indptr"):
                np.testing.assert_allclose(np.asarray(getattr(found, part)), getattr(expected, part), 1e-12)
            assert_like(found.toarray(), expected.toarray())


FORMULAS = {
    "products": lambda a, b: (a @ X, a @ X[:, 0].copy(), Y.T @ a, Y[:, 0].copy() @ a, a.T @ Y, a.dot(X)),
    "sparse products": lambda a, b: (a @ b.T, a.multiply(b)),
    "sums": lambda a, b: (a + b, a - b, a + a, a + OTHER, OTHER - a, sum([a, b])),
    "scaling": lambda a, b: (2 * a, a * np.float64(3), a / 4, -a, abs(a), a.power(2), a.multiply(X[:, 0])),
    "totals": lambda a, b: (a.sum(), a.sum(0), a.sum(axis=-1), a.mean(1), a.trace()),
    "totals of named axes": lambda a, b: (b.sum((0, 1)), b.mean(axis=(1, 0)), b.sum((1,))),
    "diagonals": lambda a, b: [a.diagonal(k) for k in (0, 3, -15, 30)],
    "formats": lambda a, b: (a.T, a.tocsr(), a.tocsc(), a.tocoo(), a.astype(complex), a.conj()),
    "parts": lambda a, b: (
        a.tocsr()[3:30:2, ::-1],
        a.tocsr()[[5, 1, 5]],
        a.tocsc()[:, X[:, 0] > 0],
        a.tocsr()[2, -1],
        a.tocsr()[[], :],
    ),
}


@pytest.mark.parametrize("name", ["csr_array", "coo_array", "csc_matrix"])
@pytest.mark.parametrize("formula", FORMULAS)
def test_operations_give_scipys_values(device, formula, name):
    thin(device)
    found, expected = (
        FORMULAS[formula](getattr(xp, name)(TRIPLETS), xp.csr_array(OTHER)) for xp in (sparse, theirs)
    )
    for pair in zip(found, expected, strict=True):
        assert_like(*pair)


def test_the_star_multiplies_matrices_but_the_elements_of_arrays(device):
    thin(device)
    a, m, square = sparse.csr_array(DENSE), sparse.csr_matrix(DENSE), DENSE[:30]
    assert_like((a * fs.asarray(OTHER)).toarray(), DENSE * OTHER)
    assert_like((a**2).toarray(), DENSE**2)
    assert_like(m * fs.asarray(X), DENSE @ X)
    assert_like(fs.asarray(Y).T * m, Y.T @ DENSE)
    assert_like((m[:30] ** 2).toarray(), square @ square)
    assert_like((m[:30] ** 0).toarray(), np.eye(30))
    transposed = a.T
    a *= 2
    assert_like(transposed.toarray(), 2 * DENSE.T)


BUILDERS = [
    lambda xp: xp.eye(4, 6, k=1),
    lambda xp: xp.eye_array(5, k=-2, format="coo"),
    lambda xp: xp.identity(3, format="csc"),
    lambda xp: xp.diags([1.0, -2.0, 1.0], [-1, 0, 1], shape=(5, 7)),
    lambda xp: xp.diags_array([[1.0, 0, 3], [4.0, 5]], offsets=[0, -1]),
    lambda xp: xp.diags(X[0], 2),
    lambda xp: xp.kron(xp.csr_array(DENSE), xp.eye(3)),
    lambda xp: xp.kron(xp.eye(2), DENSE, format="csr"),
    lambda xp: xp.kronsum(xp.csr_array(DENSE[:30]), xp.csr_array(OTHER[:9, :9])),
    lambda xp: xp.bmat([[xp.eye(40), xp.csr_matrix(DENSE)], [None, xp.eye(30)]]),
    lambda xp: xp.vstack([xp.csr_array(DENSE), xp.coo_array(OTHER)]),
]


@pytest.mark.parametrize("build", BUILDERS)
def test_builders_give_scipys_matrices(device, build):
    thin(device)
    assert_like(build(sparse), build(theirs))


@pytest.mark.parametrize(("ours", "other"), [("float32", "complex64"), ("int8", "int8"), ("bool", "bool")])
def test_products_have_scipys_dtypes(device, ours, other):
    thin(device)
    a, x = (DENSE * 50).astype(ours), (X[:, 0] * (30 + 9j if other == "complex64" else 30)).astype(other)
    found, expected = sparse.csr_array(a) @ x, theirs.csr_array(a) @ x
    assert found.dtype == expected.dtype and np.allclose(found, expected, 1e-5, 1e-2)


@pytest.mark.parametrize("columns", [(), (3,)])
def test_rows_of_very_unequal_length_repeat_bit_for_bit(device, columns):
    lengths = np.concatenate(
        [np.zeros(5000, int), [70_000, 127, 128, 0, 254], rng.integers(0, 9, 3000), [900]]
    )
    starts = np.append(0, lengths.cumsum())
    parts = rng.standard_normal(starts[-1]), rng.integers(0, 500, starts[-1]), starts
    a, expected = sparse.csr_array(parts), theirs.csr_array(parts)
    for ours, host in (a, expected), (a.T, expected.T):
        x = rng.standard_normal((ours.shape[1], *columns))
        assert_like(ours @ x, host @ x, 1e-10)
        assert np.array_equal(ours @ x, ours @ x)
    if is_pocl(device):
        return
    replayed, scales = fs.jit(lambda a, x: fs.vmap(lambda s: (a * s) @ x)(fs.arange(2.0))), np.arange(2.0)
    for x in rng.standard_normal((3, 500, *columns)):
        assert_like(replayed(a, fs.asarray(x)), np.multiply.outer(scales, expected @ x), 1e-10)


def test_a_warm_product_is_one_launch_and_no_transfer(device):
    a, x = sparse.csr_array(DENSE), fs.asarray(X[:, 0])
    fs.synchronize(a @ x)
    with fs.profile() as p:
        fs.synchronize(sparse.csr_array((a.data, a.indices, a.indptr), a.shape) @ x)
    assert len(p.launches) == 1 and not p.transfers and not p.compiles


def test_gradients_reach_the_values_and_the_dense_operand(device):
    thin(device)

    def loss(a, x):
        return ((a @ x) ** 2).sum()

    a, x = sparse.csr_array(DENSE), fs.asarray(X)
    of_a, of_x = fs.grad(loss, (0, 1))(a, x)
    assert_like(of_a.toarray(), 2 * DENSE @ X @ X.T * (DENSE != 0))
    assert_like(of_x, 2 * DENSE.T @ DENSE @ X)

    values, places = TRIPLETS
    whole = theirs.coo_array(TRIPLETS).toarray()

    def slope(values):
        return fs.grad(lambda v: loss(sparse.csr_array((v, places)), x))(values)

    gradient, curvature = fs.jvp(slope, (fs.asarray(values),), (fs.asarray(values),))
    assert_like(gradient, (2 * whole @ X @ X.T)[places], 1e-10)
    assert_like(curvature, gradient, 1e-10)  # the slope is linear


def test_gradients_pass_through_the_constructors(device):
    thin(device)

    def total(d, dense):
        a = sparse.kron(sparse.eye(2), sparse.diags(d, 1)) + sparse.csr_array(dense)
        return (a.toarray() * OTHER[:20, :20]).sum()

    of_d, of_dense = fs.grad(total, (0, 1))(fs.asarray(X[0, :9]), fs.asarray(DENSE[:20, :20]))
    assert_like(of_d, np.diagonal(OTHER[:10, :10] + OTHER[10:20, 10:20], 1))
    assert_like(of_dense, (OTHER * (DENSE != 0))[:20, :20])


def test_vmap_maps_the_values_or_the_dense_operand(device):
    thin(device)
    a, xs = sparse.coo_array(TRIPLETS), fs.asarray(X.T)
    whole, scales = a.to_scipy().toarray(), np.arange(20.0)
    assert_like(fs.vmap(lambda x: a @ x)(xs), (whole @ X).T)
    stacked = fs.vmap(lambda s: a * s)(scales)
    assert_like(fs.vmap(lambda a, x: a @ x)(stacked, xs), (whole @ X * scales).T)
    of_each = fs.vmap(fs.grad(lambda a, x: (a @ x).sum()), (None, 0))(a, xs)
    assert_like(of_each.data, X.T[:, a.col])
    with pytest.raises(ValueError, match=r"data has shape \(20, 300\)"):
        stacked @ X


@pytest.mark.filterwarnings("error")
def test_a_replay_sees_new_values_and_new_places(device):
    thin(device)

    @fs.jit
    def step(a, x):
        shifted = a + sparse.eye_array(40, 30)
        return shifted.T @ (shifted @ x), shifted

    for dense in DENSE, 2 * DENSE, DENSE[::-1], DENSE:
        y, shifted = step(sparse.csr_array(dense), fs.asarray(X))
        expected = dense + np.eye(40, 30)
        assert_like(shifted.toarray(), expected)
        assert_like(y, expected.T @ expected @ X)


def test_arrays_move_and_are_stored_as_trees(device):
    thin(device)
    a = sparse.csr_array(DENSE)
    moved = fs.cpu({"a": a}, np.float32)["a"]
    assert (moved.device, moved.dtype) == (fs.device("cpu"), np.float32)
    for other in fs.to_device(moved, device, np.float64), pickle.loads(pickle.dumps(a)), copy.deepcopy(a):
        assert_like(other @ X, DENSE @ X, 1e-5)
    assert_like(fs.tree.map(fs.add, a, sparse.csr_array(DENSE)).toarray(), 2 * DENSE)
    with pytest.raises(ValueError, match="the trees differ"):
        fs.tree.map(fs.add, a, sparse.csr_array(DENSE[::-1]))


def test_an_index_out_of_range_is_an_index_error(device):
    ones, bad = np.ones(2), theirs.csr_array(np.eye(2))
    bad.indices[1] = 7
    for given in [
        (ones, ([0, 2], [0, 1])),
        (ones, fs.asarray([[0, 1], [0, -1]])),
        (ones, fs.asarray([0, 1 << 32]), [0, 1, 2]),
        (ones, [0, 1], [0, 1, 3]),
        bad,
    ]:
        with pytest.raises(IndexError, match=r"out of range for 2|ends at 3"):
            sparse.csr_array(given, shape=(2, 2))
    a = sparse.csr_array(DENSE)
    with pytest.raises(IndexError):
        a[40, 0]
    with pytest.raises(ValueError, match="read-only"):
        a.indices[0] = 99
    assert_like(a @ X, DENSE @ X)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda xp: xp.csr_array(DENSE) @ Y,
        lambda xp: X @ xp.csr_array(DENSE),
        lambda xp: xp.csr_array(DENSE) @ 2,
        lambda xp: xp.csr_array(DENSE) + 1,
        lambda xp: xp.csr_array(DENSE) + xp.eye_array(3),
        lambda xp: xp.csr_array(([1.0], [0], [0, 1]), shape=(3, 3)),
        lambda xp: xp.coo_array(([1.0, 2.0], ([0], [0]))),
        lambda xp: xp.coo_array(([1.0], ([5], [0])), shape=(2, 2)),
        lambda xp: xp.csr_array((-1, 2)),
        lambda xp: xp.diags([[1.0, 2.0]], [0], shape=(4, 4)),
        lambda xp: xp.eye(3, format="nonsense"),
    ],
)
def test_mistakes_raise_what_scipy_raises(mistake):
    with pytest.raises((ValueError, TypeError, NotImplementedError, AttributeError)) as expected:
        mistake(theirs)
    with pytest.raises(ValueError if expected.type is AttributeError else expected.type):
        mistake(sparse)
