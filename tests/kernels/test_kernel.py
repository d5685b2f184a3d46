"""Users' kernels: launches, memory, barriers, atomics and arguments."""

import collections
import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fusile as fs
from fusile import simt

TILE = 4


@fs.kernel
def saxpy(a, x, y):
    i = simt.global_id()
    y[i] += a * x[i]


@fs.kernel
def visit(counts):
    simt.atomic_add(counts, (simt.global_id(2), simt.global_id(1), simt.global_id(0)), 1)


@pytest.mark.parametrize(
    ("size", "group"),
    [
        (0, None),
        (1, None),
        (1001, None),
        ((5, 70), None),
        ((7, 3, 5), None),
        ((7, 3, 5), (4, 2, 2)),
        ((2, 70000), (2, 1)),
    ],
)
def test_exactly_size_items_run(device, size, group):
    x, y, z = [*np.atleast_1d(size), 1, 1][:3]
    counts = fs.zeros((z + 1, y + 1, x + 1), dtype=fs.int32)
    visit(counts, size=size, group=group)
    assert_array_equal(np.asarray(counts), np.pad(np.ones((z, y, x)), (0, 1)))


def test_positions(device):
    @fs.kernel
    def where_am_i(out):
        row = out[simt.global_id(1), simt.global_id(0)]
        for axis in (0, 1):
            row[axis] = 100 * simt.group_id(axis) + 10 * simt.group_size(axis) + simt.local_id(axis)

    out = fs.zeros((6, 8, 2), dtype=fs.int32)
    where_am_i(out, size=(8, 6), group=(4, 3))
    y, x = np.indices((6, 8))
    assert_array_equal(np.asarray(out), np.dstack([x // 4 * 100 + 40 + x % 4, y // 3 * 100 + 30 + y % 3]))


def test_new_sizes_and_numbers_reuse_the_kernel(device):
    arrays = [(fs.asarray(np.ones(n, "f4")), fs.asarray(np.ones(n, "f4"))) for n in (3, 500, 70000)]
    saxpy(1.0, *arrays[0], size=3)
    fs.synchronize()
    with fs.profile() as p:
        for (x, y), a in zip(arrays, (0.5, -3.0, 1e300), strict=True):
            saxpy(a, x, y=y, size=x.size)
        fs.synchronize()
    assert p.compiles == [] and len(p.launches) == 3
    assert [float(y[-1]) for _, y in arrays] == [2.5, -2, np.inf]


def test_a_launch_is_ordered_with_pending_expressions(device):
    y = fs.arange(4.0)
    before = y * 2
    saxpy(1.0, before + 1, y, size=4)
    saxpy(1.0, y, y, size=4)
    assert_array_equal(fs.to_numpy([before, y]), [[0, 2, 4, 6], [2, 8, 14, 20]])


def test_views_rows_slices_and_negative_indices(device):
    @fs.kernel
    def gather(a, scale, out):
        i = simt.global_id()
        total = 0
        for value in a[i, 1::2]:
            total += value
        out[-1 - i] = scale * (total + a.T[-1][i] + a[i][i - 2] + a[::-1, 0][i] + len(a[i, -9:2]) + a.size)

    host = np.arange(60.0).reshape(6, 10)
    a, out = host[::-1, 1:9:2].T, fs.zeros((4, 2))
    gather(fs.asarray(host)[::-1, 1:9:2].T, fs.asarray(2.0), out[:, 1], size=4)
    expected = [2 * (a[i, 1::2].sum() + a[i, -1] + a[i, i - 2] + a[3 - i, 0] + 2 + 24) for i in range(4)]
    assert_array_equal(np.asarray(out), np.column_stack([np.zeros(4), expected[::-1]]))


def test_every_dtype_travels_as_an_array_and_as_a_number(device):
    @fs.kernel
    def add(arrays, numbers):
        for array, number in zip(arrays, numbers, strict=True):
            array[0] += number

    dtypes = [
        fs.bool,
        fs.int8,
        fs.uint16,
        fs.int64,
        fs.uint64,
        fs.float16,
        fs.bfloat16,
        fs.complex64,
        fs.complex128,
    ]
    arrays = [fs.ones(1, dtype=dtype) for dtype in dtypes]
    numbers = [np.array(3 + 2j if dtype.kind == "c" else 3).astype(dtype)[()] for dtype in dtypes]
    add(arrays, numbers, size=1)
    assert [x.item() for x in arrays] == [True, 4, 4, 4, 4, 4, 4, 4 + 2j, 4 + 2j]


@pytest.mark.parametrize("bounds_check", [True, False])
def test_tiled_matmul(device, bounds_check):
    @fs.kernel(bounds_check=bounds_check)
    def matmul(a, b, out):
        a_tile, b_tile = simt.shared((TILE, TILE), a.dtype), simt.shared((TILE, TILE), b.dtype)
        x, y, total = simt.local_id(0), simt.local_id(1), 0.0
        for start in range(0, a.shape[1], TILE):
            a_tile[y, x], b_tile[y, x] = a[simt.global_id(1), start + x], b[start + y, simt.global_id(0)]
            simt.barrier()
            for k in range(TILE):
                total = simt.fma(a_tile[y, k], b_tile[k, x], total)
            simt.barrier()
        out[simt.global_id(1), simt.global_id(0)] = total

    rng = np.random.default_rng(0)
    a, b, out = rng.random((8, 12), "f4"), rng.random((12, 16), "f4"), fs.empty((8, 16), dtype="f4")
    matmul(fs.asarray(a), fs.asarray(b), out, size=(16, 8), group=(TILE, TILE))
    assert_allclose(np.asarray(out), a @ b, rtol=1e-5)


def test_a_shared_shape_follows_the_number_that_it_came_from(device):
    @fs.kernel
    def group_sums(x, width, out):
        partial, me = simt.shared(2 * width, fs.int64), simt.local_id()
        partial[me] = x[simt.global_id()]
        reach = partial.size // 2
        while reach:
            simt.barrier()
            if me < reach:
                partial[me] += partial[me + reach]
            reach //= 2
        if me == 0:
            out[simt.group_id()] = partial[0]

    for width in (4, 16):
        out = fs.zeros(32 // width, dtype=fs.int64)
        group_sums(fs.arange(64), width, out, size=64, group=2 * width)
        assert_array_equal(np.asarray(out), np.arange(64).reshape(-1, 2 * width).sum(1))


def test_local_arrays_belong_to_one_item(device):
    @fs.kernel
    def sort_rows(a):
        row, mine = a[simt.global_id()], simt.local(a.shape[1], a.dtype)
        for i in range(len(row)):
            j = i
            while j > 0 and mine[j - 1] > row[i]:
                mine[j], j = mine[j - 1], j - 1
            mine[j] = row[i]
        for i in reversed(range(len(row))):
            row[i] = mine[i]

    host = np.random.default_rng(0).random((300, 7))
    sort_rows(a := fs.asarray(host), size=300)
    assert_array_equal(np.asarray(a), np.sort(host))


@pytest.mark.parametrize("dtype", ["i4", "u8", "f4", "f8"])
def test_atomics_give_the_old_value(device, dtype):
    integers = dtype[0] != "f"

    @fs.kernel
    def contend(cells, tickets, winners):
        i = simt.global_id()
        tickets[i] = simt.atomic_add(cells, 0, 1)
        simt.atomic_sub(cells, 1, 2)
        simt.atomic_min(cells, 2, i + 7)
        simt.atomic_max(cells, 3, i * 3)
        simt.atomic_add(winners, 0, simt.atomic_cas(cells, 4, 2000, 1) == 2000)
        simt.atomic_add(winners, 1, simt.atomic_exchange(cells, 5, 2) == 2000)
        if integers:
            simt.atomic_or(cells, 6, i)
            simt.atomic_and(cells, 7, i | 1024)
            simt.atomic_xor(cells, 8, i + 1)

    cells, tickets, winners = (
        fs.full(9, 2000, dtype=dtype),
        fs.zeros(1000, dtype=dtype),
        fs.zeros(2, dtype="i4"),
    )
    contend(cells, tickets, winners, size=1000)
    bitwise = [2047, 1024, 2000 ^ 1000] if integers else [2000] * 3
    assert_array_equal(np.asarray(cells), [3000, 0, 7, 2997, 1, 2, *bitwise])
    assert_array_equal(np.sort(np.asarray(tickets)), np.arange(2000, 3000))
    assert_array_equal(np.asarray(winners), [1, 1])


def test_names_and_strings_stay_text(device, capfd):
    @fs.kernel
    def restrict(float, größe):  # */ a comment that ends in a backslash \
        double, __global, threadIdx = float[0], größe, 2
        print('100% "%s" \\ ??/ é', double, f"<{__global * threadIdx}>", (1, double > 0), sep="|")
        float[0] = double + threadIdx

    with fs.profile() as p:
        restrict(x := fs.asarray([1.5]), 21, size=1)
        fs.synchronize()
    assert capfd.readouterr().out.startswith('100% "%s" \\ ??/ é|1.5|<42>|(1, ')
    assert float(x[0]) == 3.5
    assert "restrict" in p.launches[-1].source and "double" in p.launches[-1].source
    assert "restrict" in p.launches[-1].assembly or str(device).startswith("opencl")


def test_print_shows_all_of_a_float64(device, capfd):
    @fs.kernel
    def show(x):
        print(x[0], x[1])

    show(fs.asarray([16777217.0, 1e300]), size=1)
    fs.synchronize()
    assert capfd.readouterr().out == "16777217 1e+300\n"


# Arguments


@dataclasses.dataclass
class Config:
    name: str
    table: dict
    bias: object = None


Pair = collections.namedtuple("Pair", "scale label")


@fs.kernel
def configured(out, cfg):
    i = simt.global_id()
    scale, _ = cfg.table["pair"]
    out[i] = cfg.table["w"][i] * scale * cfg.table["pair"].scale + (0 if cfg.bias is None else cfg.bias)


def test_only_what_is_read_travels(device):
    unread = fs.arange(3) * 2
    table = {"w": fs.arange(3.0) + 1, "pair": Pair(2, "two"), "host": np.ones(3), "unread": unread}
    out = fs.zeros(3)
    configured(out, Config("first", table), size=3)
    assert_array_equal(np.asarray(out), [4, 8, 12])
    configured(out, Config("second", {**table, "pair": Pair(0.5, None)}, bias=1), size=3)
    assert_array_equal(np.asarray(out), [1.25, 1.5, 1.75])
    with fs.profile() as p:
        fs.synchronize(unread)
    assert len(p.launches) == 1


@pytest.mark.parametrize(
    ("w", "problem"),
    [(np.ones(3), "a numpy array.*fs.asarray"), ("w", "a string"), (object(), "of type object")],
)
def test_what_cannot_travel_is_named_by_its_path(w, problem):
    with pytest.raises(fs.KernelArgumentError, match=r'argument 2 \(cfg\).table\["w"\] is ' + problem):
        configured(fs.zeros(3), Config("", {"w": w, "pair": Pair(1, "")}), size=3)


def test_arrays_that_must_not_be_written_are_refused():
    with pytest.raises(ValueError, match="share memory"):
        saxpy(1.0, fs.ones(3), fs.broadcast_to(fs.ones(1), (3,)), size=3)
    with pytest.raises(fs.KernelArgumentError, match=r"gradient depends on argument 2 \(x\)"):
        fs.grad(lambda x: saxpy(1.0, x, fs.ones(3), size=3))(fs.ones(3))


def test_arrays_of_two_devices_are_refused(device):
    if device == fs.device("cpu"):
        pytest.skip("needs a second device")
    with pytest.raises(ValueError, match=rf"cpu.*{device}|{device}.*cpu"):
        saxpy(1.0, fs.ones(3, device="cpu"), fs.ones(3), size=3)


def test_a_custom_vjp_makes_a_kernel_differentiable(device):
    @fs.custom_vjp
    def tripled(x):
        saxpy(3.0, x, y := fs.zeros_like(x), size=x.size)
        return y

    tripled.defvjp(lambda x: (tripled(x), None), lambda _, g: (tripled(g),))
    assert_array_equal(np.asarray(fs.grad(lambda x: (tripled(x) * x).sum())(fs.arange(3.0))), [0, 6, 12])


def test_kernels_with_no_barrier_are_vectorized_on_the_cpu():
    with fs.default_device("cpu"), fs.profile() as p:
        saxpy(2.0, fs.ones(4096, dtype="f4"), fs.ones(4096, dtype="f4"), size=4096)
        fs.synchronize()
    assert any(instruction in p.launches[-1].assembly for instruction in ("mulps", ".4s"))


def test_rows_unpack_and_take_tuples(device):
    @fs.kernel
    def rotate(points, start):
        i = fs.simt.global_id()
        x, y, z = points[i]
        points[i] = y, z, x
        points[i, start:] = -points[i, 1], 7

    points = fs.arange(6.0, dtype=fs.float32).reshape(2, 3)
    rotate(points, 1, size=2)
    assert points.tolist() == [[1, -2, 7], [4, -5, 7]]
    with pytest.raises(fs.CompileError, match="array of length 3, not 2"):
        rotate(points[:, :2], 1, size=2)
    with pytest.raises(fs.KernelError, match="array of length 2, not 3"):
        rotate(points, 0, size=2)
        fs.synchronize()
