"""`vmap` gives what a loop over the members gives, alone and with the other transforms."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checks import assert_close, draw, launches
from thinning import cpu_only, thin

import fusile as fs
from fusile import nn
from fusile._compiler.op import OPS
from fusile._numpy.elementwise import apply

pytestmark = pytest.mark.usefixtures("device")


def arrays(*shapes):
    return [fs.asarray(draw(shape, seed=seed)) for seed, shape in enumerate(shapes)]


def looped(f, in_axes):
    def loop(*args):
        count = next(len(x) for x, axis in zip(args, in_axes, strict=True) if axis == 0)
        picks = [
            [x if axis is None else x[i] for x, axis in zip(args, in_axes, strict=True)] for i in range(count)
        ]
        return fs.tree.map(lambda *results: fs.stack(results), *[f(*each) for each in picks])

    return loop


def assert_alike(found, expected, tolerance=1e-4):
    for a, b in zip(fs.tree.leaves(found), fs.tree.leaves(expected), strict=True):
        assert_close(a, fs.to_numpy(b), tolerance)


def positions(x, count=4):
    return (abs(fs.stop_gradient(x)) * 100).astype(fs.int32) % count


def written(a, b):
    out = fs.zeros((5, 4), fs.float32)
    before = out + 1
    out[1:] = a
    out[::2, 0] *= b[0, :3]
    out[0] += out[4]
    return out * before


def scattered(a, b):
    out = a.copy()
    out[positions(b[0])] = b
    fs.add.at(out, (positions(a[0]), 1), b[1])
    return out


@fs.elementwise
def bent(x, y):
    return x * y if x > 0 else x - y


@fs.custom_vjp
def product_and_double(a, b):
    return a * b, 2 * b


product_and_double.defvjp(
    lambda a, b: ((a * b, 2 * b), (a, b)), lambda saved, g: (g[0] * saved[1], g[0] * saved[0] + 2 * g[1])
)


def definite(a):
    return a @ a.T + fs.eye(4, dtype=fs.float32)


#: Each takes two (4, 4) arrays. Together they bind every primitive.
PROGRAMS = {
    "views": lambda a, b: a.T[::-1, None, 1:] * b.reshape(2, 8)[1, :3] + a.diagonal()[1],
    "reductions": lambda a, b: (a.sum(0) * b.max(), (a + b).argmin(), fs.tile(a * b + 1, 2).prod()),
    "products": lambda a, b: (a @ b, a[0] @ b, a @ b[0], a[0] @ b[1], fs.stack([a, a]) @ b),
    "library products": lambda a, b: (
        fs.tile(a, (5, 6)) @ fs.tile(b, (6, 5)),
        fs.tile(a, (5, 6)) @ fs.tile(b[0], 6),
    ),
    "writes": written,
    "gathers": lambda a, b: (
        a[positions(b)],
        a[:, positions(b[0])],
        a[positions(b[0, 0])],
        a[[0, 2], positions(b[0, :2])],
    ),
    "scatters": scattered,
    "joins": lambda a, b: (fs.concat([a, b[:1]]), fs.stack([a[0, 0], b[0, 0]]), fs.roll(a, 1, 0) * b),
    "scans": lambda a, b: (fs.cumsum(a + b, 0), fs.cumprod(a * b, 1)),
    "sorts": lambda a, b: (fs.sort(a * b, 0), fs.searchsorted(fs.sort(a[0]), b)),
    "transforms": lambda a, b: abs(fs.fft.rfft2(a * b + 3)),
    "solves": lambda a, b: (
        fs.linalg.solve(definite(a), b),
        fs.linalg.det(a + b),
        fs.linalg.pinv(fs.stack([definite(a)] * 2)) @ b,
    ),
    "factorizations": lambda a, b: (fs.linalg.cholesky(definite(a)) * b, fs.linalg.eigvalsh(definite(a + b))),
    "own functions": lambda a, b: (bent(a, b), *product_and_double(a, b)),
    "attention": lambda a, b: nn.attention(a, b, b, causal=True),
    "loss": lambda a, b: nn.cross_entropy(a, positions(b[0])),
}
AXES = [(0, 0), (0, None), (None, 0)]


def operands(in_axes):
    return arrays(*[(4, 4) if axis is None else (3, 4, 4) for axis in in_axes])


def scalar(f):
    def loss(*args):
        return sum(fs.sin(y).sum() for y in fs.tree.leaves(f(*args)) if y.dtype.kind == "f")

    return loss


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_kind_of_operation(device, name):
    thin(device, keep=name in ("scatters", "library products"))
    for in_axes in AXES if device == "cpu" else AXES[:1]:
        f, args = PROGRAMS[name], operands(in_axes)
        assert_alike(fs.vmap(f, in_axes)(*args), looped(f, in_axes)(*args))


@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients_inside_and_outside(device, name):
    cpu_only(device, keep=name in ("library products", "scatters", "transforms", "solves", "factorizations"))
    f, in_axes = PROGRAMS[name], AXES[1 + len(name) % 2]
    args, slopes = operands(in_axes), fs.grad(scalar(f), (0, 1))
    expected = looped(slopes, in_axes)(*args)
    assert_alike(fs.vmap(slopes, in_axes)(*args), expected, 1e-3)
    shared = [g.sum(0) if axis is None else g for g, axis in zip(expected, in_axes, strict=True)]
    assert_alike(fs.grad(scalar(fs.vmap(f, in_axes)), (0, 1))(*args), shared, 1e-3)


def test_every_op(device):
    cpu_only(device)
    rows, row = (abs(x) + 0.25 for x in arrays((3, 5), (5,)))

    def results(x):
        for op in [op for op in OPS.values() if op.reference]:
            given = [x, row, x][: op.arity]
            try:
                yield apply(op, *given)
            except TypeError:
                yield apply(op, *[(each * 4).astype(fs.int32) for each in given])

    assert_alike(fs.vmap(lambda x: list(results(x)))(rows), list(results(rows)))


@pytest.mark.parametrize("f", [fs.matmul, written, lambda a, b: a[positions(b)] * b])
def test_it_nests_and_has_second_derivatives(device, f):
    cpu_only(device)
    a, b = arrays((2, 4, 4), (3, 4, 4))
    nested, loops = (each(each(f, (None, 0)), (0, None)) for each in (fs.vmap, looped))
    assert_alike(nested(a, b), loops(a, b))

    def curvature(f):
        return fs.jvp(fs.grad(scalar(f), (0, 1)), (a, b), (a, b))[1]

    assert_alike(curvature(nested), curvature(loops), 1e-3)


def test_a_gradient_between_two_batches(device):
    thin(device)

    def by(vmap):
        return vmap(fs.grad(scalar(vmap(written, (0, None))), 1), (0, None))(*arrays((2, 3, 4, 4), (4, 4)))

    assert_alike(by(fs.vmap), by(looped))


def test_it_composes_with_jit_in_either_order():
    a, b = operands((0, None))
    inside, outside = fs.vmap(fs.jit(written), (0, None)), fs.jit(fs.vmap(written, (0, None)))
    for factor in 1, 2, 3:
        expected = looped(written, (0, None))(a * factor, b)
        assert_alike([inside(a * factor, b), outside(a * factor, b)], [expected] * 2)
    assert outside._variants.replays


def test_axes_follow_the_trees():
    x, y = draw((2, 3)), draw((3, 2), seed=1)

    def f(given, scale, *, shift):
        return {"sum": given["x"] + given["y"][0] * scale + shift, "same": given["y"][1], "one": 1}

    in_axes, out_axes = ({"x": -1, "y": (0, None)}, None), {"sum": 1, "same": None, "one": 0}
    found = fs.vmap(f, in_axes, out_axes)({"x": x, "y": (y, "label")}, 2, shift=y[:, 0])
    assert_close(found["sum"], x + 2 * y.T + y[:, 0])
    assert found["same"] == "label" and found["one"].tolist() == [1, 1, 1]


def test_empty_batches_and_members():
    assert fs.vmap(lambda x: fs.sort(x @ x.T).sum(0))(fs.ones((0, 2, 3))).shape == (0, 2)
    layer, images = nn.Conv(2, 3, (3, 3)), fs.ones((0, 1, 2, 5, 5), fs.float32)
    assert not fs.grad(lambda layer: fs.vmap(layer)(images).sum())(layer).weight.any()
    assert fs.vmap(lambda x: (x * 2).sum() + 1)(fs.ones((2, 0))).tolist() == [1, 1]


def test_an_ensemble_and_gradients_for_each_example(device):
    thin(device)
    rng = fs.random.default_rng(0)
    models = [
        nn.Chain(
            nn.Conv(2, 3, (3, 3), nn.relu, rng=rng), nn.MaxPool((2, 2)), fs.ravel, nn.Dense(12, 1, rng=rng)
        )
        for _ in range(2)
    ]
    (x,) = arrays((3, 1, 2, 6, 6))
    stacked = fs.tree.map(
        lambda *leaves: fs.stack(leaves) if type(leaves[0]) is fs.Array else leaves[0], *models
    )
    assert_alike(fs.vmap(lambda model: model(x[0]))(stacked), fs.stack([model(x[0]) for model in models]))
    slopes = fs.grad(lambda model, x: (model(x) ** 2).sum())
    found = fs.vmap(slopes, (None, 0))(models[0], x)
    for g, last in zip(fs.tree.leaves(found), fs.tree.leaves(slopes(models[0], x[2])), strict=True):
        assert g is last is None or np.allclose(fs.to_numpy(g[2]), fs.to_numpy(last), atol=1e-5)


def test_each_member_draws_its_own_numbers():
    def noisy(rng):
        return lambda x: x + rng.random(5, fs.float32)

    found = fs.vmap(fs.vmap(noisy(fs.random.default_rng(1))))(fs.zeros((2, 3), fs.float32))
    assert_close(found, fs.to_numpy(fs.random.default_rng(1).random((2, 3, 5), fs.float32)))
    orders = fs.vmap(lambda _: fs.random.default_rng(0).permutation(20))(fs.zeros(2)).tolist()
    assert orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1]) == list(range(20))


def test_it_launches_what_the_program_batched_by_hand_does(device):
    thin(device)
    model = nn.Chain(nn.Dense(40, 50, nn.relu), nn.LayerNorm(50), nn.Dense(50, 30), nn.softmax)
    (x,) = arrays((64, 40))
    fs.synchronize(model, x)

    def names(f):
        with fs.profile() as profile:
            fs.synchronize(f())
        return [launch.name for launch in profile.launches]

    def slopes(run):
        return fs.grad(lambda model: (run(model)(x) ** 2).sum())(model)

    assert len(names(lambda: fs.vmap(model)(x))) == len(names(lambda: model(x)))
    assert len(names(lambda: slopes(fs.vmap))) <= len(names(lambda: slopes(lambda model: model)))
    assert len(launches(fs.vmap(lambda row: (row - row.mean()) / row.std())(x))) == 1


def test_a_result_is_not_changed_by_later_writes():
    (x,) = arrays((3, 4))
    expected, same = fs.to_numpy(x), fs.vmap(lambda row: row)(x)
    x[...] = 0
    assert_close(same, expected)


def test_a_bad_index_names_its_line():
    picked = fs.vmap(lambda row, i: row[i])(fs.ones((2, 3)), fs.asarray([0, 3]))
    with pytest.raises(IndexError, match=r"test_vmap.py:\d+: index 3 is out of bounds"):
        picked.tolist()


@fs.kernel
def clear(x):
    x[fs.simt.global_id()] = 0


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda x, outside: x if x[0] > 0 else -x, TypeError, "Write fs.where in place of `if`"),
        (lambda x, outside: x[x > 0], TypeError, "shape would depend on its data"),
        (lambda x, outside: outside.__setitem__(0, x[0]), ValueError, "one array from outside"),
        (lambda x, outside: fs.add.at(outside, [0], x[0]), ValueError, "one array from outside"),
        (lambda x, outside: x.__setitem__(0, 1), ValueError, "an argument that fs.vmap maps"),
        (lambda x, outside: clear(x.copy(), size=1), TypeError, "Launch it on the whole batch"),
    ],
)
def test_what_has_no_meaning_for_a_batch_is_refused(f, error, message):
    outside = fs.zeros(3)
    with pytest.raises(error, match=message):
        fs.vmap(f, (0, None))(fs.ones((2, 3)), outside)
    assert outside.tolist() == [0, 0, 0]


def test_bad_arguments_are_named():
    x, kept = fs.ones((2, 3)), []
    with pytest.raises(ValueError, match=r"args\[0\].a has 2 and args\[1\] has 3"):
        fs.vmap(lambda a, b: b)({"a": x}, x.T)
    with pytest.raises(ValueError, match=r"args\[1\] has shape \(\), and so no axis 0"):
        fs.vmap(fs.add)(x, 1.0)
    with pytest.raises(ValueError, match="out_axes has None"):
        fs.vmap(fs.sin, out_axes=None)(x)
    with pytest.raises(ValueError, match=r"has changed args\[0\]"):
        fs.vmap(lambda state: state.update(a=state["a"] + 1))({"a": x})
    fs.vmap(kept.append)(x)
    assert "member of a batch" in repr(kept[0])
    with pytest.raises(TypeError, match="has escaped"):
        kept[0].tolist()


def test_a_list_of_numbers_and_a_changed_setting_are_refused():
    x = fs.ones((2, 2))
    with pytest.raises(ValueError, match=r"args\[1\] is a list of numbers"):
        fs.vmap(fs.multiply)(x, [1, 2])
    with pytest.raises(ValueError, match=r"has changed args\[0\]"):
        fs.vmap(lambda state: state.update(count=1))({"a": x, "count": 0})


def test_equal_numbers_in_a_result_become_separate_arrays(device):
    thin(device)
    first, second = fs.vmap(lambda x: (0, 0))(fs.ones(2))
    first += 1
    assert second.tolist() == [0, 0]


def square_with(backward):
    square = fs.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), backward)
    return square


def test_a_rule_runs_within_its_batch_when_the_gradient_is_outside(device):
    thin(device)
    x, by_tangent = fs.asarray([1, 2, 3], fs.float32), fs.custom_jvp(lambda x: x * x)
    by_tangent.defjvp(lambda x, dx: (x[0] * x[0], 2 * x[0] * dx[0]))
    for f in by_tangent, square_with(fs.jit(lambda x, g: (2 * x * g,))):
        assert fs.grad(lambda x, f=f: fs.vmap(f)(x).sum())(x).tolist() == [2, 4, 6]


def test_a_rule_that_differs_among_members_whose_results_are_alike(device):
    thin(device)
    x, w = fs.asarray([1, 2, 3], fs.float32), fs.ones((), fs.float32)
    scaled = fs.custom_vjp(lambda factor, w: w, nondiff_argnums=(0,))
    scaled.defvjp(lambda factor, w: (w, None), lambda factor, _, g: (g * factor,))
    assert float(fs.grad(lambda w: fs.vmap(scaled, (0, None))(x, w).sum())(w)) == 6
    with pytest.raises(TypeError, match=r"uses an array that fs\.vmap maps"):
        fs.grad(lambda w: fs.vmap(lambda factor: square_with(lambda _, g: (g * factor,))(w))(x).sum())(w)


def test_members_may_go_to_another_thread_but_not_escape_to_jit(device):
    thin(device)
    x, w, kept = fs.asarray([1, 2, 3], fs.float32), fs.ones((), fs.float32), []
    double = fs.jit(lambda x: 2 * x)
    with ThreadPoolExecutor(1) as pool:
        assert fs.vmap(lambda x: pool.submit(double, x).result())(x).tolist() == [2, 4, 6]
        assert fs.vmap(lambda x: pool.submit(fs.grad(fs.multiply), w, x).result())(x).tolist() == [1, 2, 3]
    fs.vmap(kept.append)(x)
    with pytest.raises(TypeError, match="has escaped"):
        double(kept[0])
