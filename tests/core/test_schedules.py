"""Shapes that have a schedule of their own, with ends that do not come out even."""

import numpy as np
import pytest
from checks import assert_close, assert_same, draw, launches, pair
from thinning import thin

import fusile as fs


def enough(device, per_core):
    """A count that fills the device, and leaves the last group short."""
    return per_core * device._engine.limits.cores + 37


def run(device, result, staged):
    with fs.profile() as profile:
        fs.synchronize(result)
    (launch,) = profile.launches
    assert ("staged" in launch.source) == (staged and device._engine.limits.simt)
    return result


def centred(x):
    return x - x.max(-1, keepdims=True)


@pytest.mark.parametrize(
    ("length", "dtype"),
    [
        *[(length, "float32") for length in (3, 10, 17, 30, 63)],
        *[(12, "float16"), (100, "float16"), (7, "int8"), (37, "int8"), (6, "float64"), (19, "float64")],
    ],
)
def test_very_short_rows(device, length, dtype):
    thin(device, keep=length in (7, 10, 17, 100))
    host, x = pair((enough(device, 256), length), dtype)
    scales, y = pair(length, dtype)
    top = x.max(-1, keepdims=True)
    run(device, [top, found := (x - top) * y], staged=True)
    assert_same(found, centred(host) * scales)
    assert_same(top, host.max(-1, keepdims=True))


@pytest.mark.parametrize(("window", "staged"), [(np.s_[2:], True), (np.s_[1:], False), (np.s_[:, 1:], False)])
def test_short_rows_of_a_view(device, window, staged):
    host, x = pair((enough(device, 256), 10))
    top = x[window].max(-1, keepdims=True)
    assert_same(run(device, [top, x[window] - top], staged)[1], centred(host[window]))


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ((7, 5), (5, 7), "float32"),
        ((15, 15), (15, 15), "float32"),
        ((3, 3), (3, 3), "int16"),
        ((5, 3), (3, 3), "complex64"),
    ],
)
def test_small_odd_matrices(device, left, right, dtype):
    thin(device, keep=dtype == "float32")
    count = enough(device, 256)
    (a, x), (b, y) = pair((count, *left), dtype), pair((count, *right), dtype, seed=1)
    assert_close(run(device, x @ y + 1, staged=True), a @ b + 1)
    assert_close(run(device, x[16:] @ x[:-16].mT, staged=True), a[16:] @ a[:-16].mT)
    assert_close(run(device, x[1:] @ y[1:], staged=False), a[1:] @ b[1:])


def test_points_times_a_matrix_for_each_batch(device):
    (a, x), (b, y) = pair((enough(device, 2), 601, 3)), pair((enough(device, 2), 3, 3))
    assert_close(run(device, x @ y, staged=True), a @ b)


def test_a_projection_to_fewer_columns_reads_its_rows_once(device):
    (a, x), (b, y) = pair((enough(device, 256), 16)), pair((16, 3))
    assert_close(run(device, x @ y, staged=True), a @ b)


@pytest.mark.parametrize(("m", "k", "n"), [(16, 16, 16), (12, 8, 20), (5, 8, 4), (8, 16, 8)])
def test_small_matrices_with_whole_packs(device, m, k, n):
    (a, x), (b, y) = pair((101, m, k)), pair((101, k, n), seed=1)
    assert_close(run(device, x @ y, staged=False), a @ b)


@pytest.mark.parametrize("length", [40_000, 40_001])
def test_a_few_long_rows_from_one_source(device, length):
    thin(device, keep=length == 40_000)
    (points, x), (matrix, y) = pair((2, length, 5)), pair((3, 5))
    assert_same(run(device, x.mT + 1, staged=False), points.mT + 1)
    columns = fs.asarray(points[0].T.copy())
    assert_close(run(device, y @ columns, staged=False), matrix @ points[0].T)


@pytest.mark.parametrize("length", [40_000, 40_001])
def test_many_long_rows_with_one_scale(device, length):
    thin(device, keep=length == 40_001)
    (host, x), (scale, y) = pair((2, 21, length)), pair(length)
    assert_same(run(device, x[:, 2:] * y, staged=False), host[:, 2:] * scale)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((5, 17, 200), "float32"),
        ((3, 100, 77), "float16"),
        ((2, 1001, 36), "float32"),
        ((1, 300, 5), "complex64"),
        ((2, 700, 136), "int8"),
        ((1, 4096, 70), "float32"),
        ((2, 5001, 24), "float32"),
        ((1, 16_001, 12), "float64"),
    ],
)
def test_columns_that_are_walked_twice(device, shape, dtype):
    thin(device, keep=shape[1] in (17, 1001))
    (host, x), (scale, y) = pair(shape, dtype), pair((shape[1], 1), dtype)
    host[:, -1, ::2] = x[:, -1, ::2] = 9
    found = (x - x.max(1, keepdims=True)) + y
    limits = device._engine.limits
    assert len(launches(found)) == 1 or not limits.warp or (shape[1] > 4096 and limits.cluster == 1)
    assert_same(found, host - host.max(1, keepdims=True) + scale)


@pytest.mark.parametrize("axis", [None, 0, 1, 2, (0, 1), (0, 2), (1, 2)])
@pytest.mark.parametrize(("shape", "dtype"), [((3, 301, 449), "float32"), ((37, 70, 130), "int64")])
def test_reductions_with_a_transposed_operand(device, axis, shape, dtype):
    thin(device, keep=(axis, dtype) in [(None, "float32"), (1, "float32"), ((0, 2), "int64")])
    (a, x), (b, y) = pair(shape, dtype), pair((shape[0], shape[2], shape[1]), dtype)
    product, expected = x * y.mT, a * b.mT
    found = [product.sum(axis) + 1, product.max(axis)]
    with fs.profile() as profile:
        fs.synchronize(found)
    assert ("tile" in profile.launches[0].source) or axis == 0 or not device._engine.limits.simt
    assert_close(found[0], expected.sum(axis) + 1)
    assert_same(found[1], expected.max(axis))
    if not isinstance(axis, tuple):
        assert_same((x + y.mT[:, ::-1]).argmax(axis), (a + b.mT[:, ::-1]).argmax(axis))


@pytest.mark.parametrize("axis", [None, 1, 2, (0, 1), (0, 2)])
@pytest.mark.parametrize("dtype", ["int32", "int16"])
def test_a_map_with_a_transposed_operand_keeps_its_tiles_when_it_is_reduced_too(device, axis, dtype):
    thin(device, keep=(axis, dtype) in [((0, 2), "int32"), (1, "int16")])
    (a, x), (b, y) = pair((5, 203, 301), dtype), pair((5, 301, 203), dtype)
    found, expected = x - y.mT, a - b.mT
    total = found.sum(axis)
    with fs.profile() as profile:
        fs.synchronize(found, total)
    (subtraction,) = [launch for launch in profile.launches if "subtract" in launch.name]
    assert "tile" in subtraction.source or not device._engine.limits.simt
    assert_same(found, expected)
    assert_same(total, expected.sum(axis))


@pytest.mark.parametrize("shape", [(83, 50_777), (3, 701, 2049)])
def test_long_odd_rows_with_several_numbers_of_their_own(device, shape):
    thin(device, keep=len(shape) == 3)
    (a, x), (b, y), (c, z) = (
        pair(shape, "float16"),
        pair((3, *shape[:-1], 1), "float16"),
        pair(shape[-1:], "float16"),
    )
    assert_same((x - y[0]) * y[1] + y[2] * z, (a - b[0]) * b[1] + b[2] * c)


@pytest.mark.parametrize("shape", [(21, 45, 37), (2, 19, 35, 41)])
def test_a_stencil_in_three_dimensions(device, shape):
    def sides(u):
        planes = u[..., :-2, 1:-1, 1:-1] - u[..., 2:, 1:-1, 1:-1]
        return planes + u[..., 1:-1, :-2, 1:-1] * u[..., 1:-1, 1:-1, 2:]

    host, x = pair(shape)
    assert_same(run(device, sides(x), staged=False), sides(host))


@pytest.mark.parametrize("length", [33, 100, 513, 1025, 4099, 5120, 32_769, 50_257, 65_536, 65_537])
def test_the_last_element_of_a_row_counts(device, length):
    thin(device, keep=length in (100, 4099))
    host, _ = pair((enough(device, 4), length))
    host[::2, -1] = 9
    x = fs.asarray(host)
    assert_same(run(device, centred(x), staged=False), centred(host))
    assert_close(x.sum(-1), host.sum(-1))


@pytest.mark.parametrize(
    ("length", "dtype"),
    [
        (16_385, "float32"),
        (40_000, "complex64"),
        (100_003, "float16"),
        (131_072, "int8"),
        (120_000, "float64"),
        (262_144, "float32"),
        (500_000, "float32"),
    ],
)
def test_a_few_rows_that_only_a_cluster_holds(device, length, dtype):
    thin(device, keep=length == 16_385)
    host, _ = pair((3, length), dtype)
    host[0, -1] = host[1, 0] = host[2, length // 2 :] = 20
    x = fs.asarray(host)
    lowered = centred(x)
    found = [lowered, x.argmax(-1), lowered.argmin(-1), (lowered + 1).max(-1)]
    names = launches(found)
    assert len(names) == 1 or device._engine.limits.cluster == 1 or length > 1 << 18
    lowered = centred(host)
    expected = [lowered, host.argmax(-1), lowered.argmin(-1), (lowered + 1).max(-1)]
    for each, wanted in zip(found, expected, strict=True):
        assert_same(each, wanted)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(1, 37_625), (5, 40_002), (16, 65_536)], ids=str)
def test_many_reductions_of_a_long_row_share_their_exchange_buffers(device, shape, dtype):
    """Each group of a cluster writes its buffers again while the others may still be reading them."""
    thin(device, keep=(shape[0], dtype) == (5, "float32"))

    def statistics(x):
        return [x.sum(-1), (x * x).sum(-1), abs(x).sum(-1), (x + 7).sum(-1), centred(x).sum(-1)]

    host = draw(shape, "int32").astype(dtype)
    x = fs.asarray(host)
    for _ in range(10):
        for found, expected in zip(fs.to_numpy(statistics(x)), statistics(host), strict=True):
            assert_same(found, expected)


@pytest.mark.parametrize("side", [16, 256, 2048])
def test_a_kernel_sees_all_that_the_one_before_it_wrote(device, side):
    """Each reads where another group has just written, into memory that the one before it read."""
    thin(device, keep=side == 256)
    host, x = pair((side, side), "int32")
    steps = [lambda x: x[::-1] + 1, lambda x: x.T - x, lambda x: x - x.max(-1, keepdims=True)[::-1], centred]
    steps *= 4096 // side
    for step in steps:
        fs.eval(x := step(x))
    for step in steps:
        host = step(host)
    assert_same(x, host)


@pytest.mark.parametrize("window", [np.s_[::-1], np.s_[:, ::-1], np.s_[::-1, :0:-1]])
def test_large_arrays_read_and_written_backwards(device, window):
    thin(device, keep=window == np.s_[:, ::-1])
    (a, x), (b, y) = pair((521, 517)), pair((521, 517), seed=1)
    y[window] = x[window] * 2
    b[window] = a[window] * 2
    assert_same(y, b)
    assert_same(x[window] + 1, a[window] + 1)
    for axis in (0, 1, None):
        assert_same(x[window].argmax(axis), a[window].argmax(axis))


@pytest.mark.parametrize(("axis", "count"), [(0, 3), (1, 3), (0, 2), (1, 4)])
def test_a_few_results_from_each_large_row_or_column(device, axis, count):
    thin(device, keep=count == 3)
    host, x = pair((41, 331, 311), "int32")
    weights, y = pair((331, 1, count) if axis == 0 else (311, count), "int32")
    found = (x[..., None] * y).sum(1 + axis)
    assert_same(found, (host[..., None] * weights).sum(1 + axis))


def test_a_batch_whose_members_share_large_operands(device):
    (host, x), (scales, y), (shifts, z) = pair((67, 1, 1)), pair((251, 252)), pair((251, 252), seed=1)
    assert_same(x * y + z, host * scales + shifts)


@pytest.mark.parametrize(("rows", "centres", "width"), [(1031, 67, 8), (300, 5001, 3)])
def test_each_of_many_rows_with_the_same_few(device, rows, centres, width):
    """Small integers tie often, and the first wins."""
    thin(device)
    p, c = (draw((n, width), np.int8, seed=n).astype(np.float32) for n in (rows, centres))
    p[5, 1] = c[40, 2] = np.inf

    def nearest(p, c):
        distances = ((p[:, None] - c) ** 2).sum(-1)
        return distances.argmin(1), (distances - distances).argmax(1), distances.max(1) + p[:, 0]

    with np.errstate(invalid="ignore"):
        for found, expected in zip(nearest(fs.asarray(p), fs.asarray(c)), nearest(p, c), strict=True):
            assert_same(found, expected)


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "int64", "complex64"])
def test_transposed_tiles_with_ragged_edges(device, dtype):
    thin(device, keep=dtype == "float32")
    (a, x), (b, y) = pair((2, 83, 277), dtype), pair((2, 279, 84), dtype)
    for window in (np.s_[:, 2:, 1:], np.s_[:, :-2, :0:-1]):
        assert_same(x + y[window].mT, a + b[window].mT)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((268, 324), "float16"), ((3, 70, 258), "bfloat16"), ((136, 264), "int8"), ((36, 44), "int16")],
)
def test_narrow_elements_are_transposed_several_at_a_time(device, shape, dtype):
    thin(device, keep=dtype == "bfloat16")
    (a, x), (b, y) = pair(shape, dtype), pair((*shape[:-2], shape[-1], shape[-2]), dtype)
    (c, z), (d, w) = pair(shape[-1], dtype), pair((shape[-2], 1), dtype)
    assert_same(run(device, (x + y.mT) * z - w, staged=False), (a + b.mT) * c - d)
    assert_same(y.mT.astype("float32"), b.mT.astype("float32"))
