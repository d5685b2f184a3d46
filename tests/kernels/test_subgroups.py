"""Sums, votes and shuffles among 32 work-items give the same bits on every device."""

import ml_dtypes
import numpy as np
import pytest
from thinning import thin

import fusile as fs
from fusile import simt

LANES = np.arange(32)


def sample(dtype):
    normal = np.random.default_rng(0).normal(size=(2, 4, 32)) * 40
    values = normal[0] + 1j * normal[1] if np.dtype(dtype).kind == "c" else normal[0]
    return values.astype(np.int64).astype(dtype) if np.dtype(dtype).kind in "iu" else values.astype(dtype)


def in_halves(combine, rows):
    while rows.shape[1] > 1:
        rows = combine(*np.split(rows, 2, 1))
    return rows.repeat(32, 1)


@fs.kernel
def add_and_pass(x, sums, passed):
    i = simt.global_id()
    sums[i] = simt.subgroup_sum(x[i])
    passed[i] = simt.subgroup_shuffle(x[i], 3 * simt.lane_id() - 40)


@pytest.mark.parametrize("dtype", [*map(np.dtype, "?BiQefdF"), np.dtype(ml_dtypes.bfloat16)], ids=str)
def test_sums_and_shuffles_of_any_dtype(device, dtype):
    thin(device, keep=dtype.char == "f")
    host = sample(np.float32) > 0 if dtype.kind == "b" else sample(dtype)
    if dtype.kind in "biu":
        expected = in_halves(np.add, host.astype(host.sum().dtype))
    else:
        expected = in_halves(np.add, host.astype(np.float32) if dtype.itemsize == 2 else host).astype(dtype)
    sums, passed = fs.empty(128, expected.dtype), fs.empty(128, dtype)
    add_and_pass(fs.asarray(host.ravel()), sums, passed, size=128, group=64)
    assert fs.to_numpy(sums).tobytes() == expected.tobytes()
    assert fs.to_numpy(passed).tobytes() == host[:, (3 * LANES - 40) % 32].tobytes()


def test_extremes_agree_on_nan_and_on_the_sign_of_zero(device):
    @fs.kernel
    def extremes(x, out):
        i = simt.global_id()
        out[0, i], out[1, i] = simt.subgroup_min(x[i]), simt.subgroup_max(x[i])

    host, out = sample(np.float32), fs.empty((2, 128), fs.float32)
    host[1, 9], host[2] = np.nan, host[2] * 0
    extremes(fs.asarray(host.ravel()), out, size=128, group=128)
    for found, wins in zip(fs.to_numpy(out), (np.less, np.greater), strict=True):
        expected = in_halves(lambda x, y, wins=wins: np.where(wins(x, y) | np.isnan(x), x, y), host)
        assert found.tobytes() == expected.tobytes()


def test_votes_and_neighbours_in_a_group_of_two_axes(device):
    @fs.kernel
    def look_around(x, out):
        i = 32 * simt.subgroup_id() + simt.lane_id()
        out[i, :4] = (
            simt.local_id(0) + 8 * simt.local_id(1),
            simt.subgroup_any(x[i]),
            simt.subgroup_all(x[i]),
            simt.subgroup_ballot(x[i]),
        )
        out[i, 4], out[i, 5] = simt.subgroup_shuffle_up(i, 3), simt.subgroup_shuffle_down(i, 3)
        out[i, 6], out[i, 7] = simt.subgroup_shuffle_xor(i, 5), simt.subgroup_sum(1)

    flags, out = np.stack([LANES < 0, LANES >= 0, LANES % 3 == 1]), fs.empty((96, 8), fs.int64)
    look_around(fs.asarray(flags.ravel()), out, size=(8, 12), group=(8, 12))
    items = np.arange(96).reshape(3, 32)
    votes = [vote[:, None] for vote in (flags.any(1), flags.all(1), flags @ 2**LANES)]
    moved = items - 3 * (LANES >= 3), items + 3 * (LANES < 29), items ^ 5
    assert out.T.tolist() == [x.ravel().tolist() for x in np.broadcast_arrays(items, *votes, *moved, 32)]


@fs.kernel
def halve(x):
    i = simt.global_id()
    while simt.subgroup_any(x[i] > 3):
        x[i] //= 2


def test_a_group_of_one_subgroup_may_loop_on_a_vote(device):
    thin(device)
    x = fs.arange(64)
    halve(x, size=64, group=32)
    assert x.tolist() == [*LANES // 8, *(LANES + 32) // 16]


def test_a_fault_in_one_lane_leaves_no_other_waiting(device):
    x = fs.ones(127, fs.float32)
    add_and_pass(x, fs.empty(128, fs.float32), fs.empty(128, fs.float32), size=128, group=64)
    with pytest.raises(fs.KernelError, match="index 127 is out of bounds"):
        fs.synchronize()


def test_a_call_that_some_items_could_miss_is_refused(device):
    @fs.kernel
    def first_only(x):
        if simt.subgroup_id() == 0:
            x[0] = simt.subgroup_sum(x[simt.lane_id()])

    for kernel in first_only, halve:
        with pytest.raises(fs.CompileError, match="this subgroup call may be reached by only some"):
            kernel(fs.arange(64), size=64, group=64)


@pytest.mark.parametrize(
    ("size", "group", "message"),
    [
        (64, None, "Launch with group="),
        (48, 48, "a multiple of 32 work-items, not 48"),
        (40, 32, "Launch \\(64,\\)"),
    ],
)
def test_groups_must_be_whole_subgroups(device, size, group, message):
    with pytest.raises(ValueError, match=message):
        halve(fs.arange(64), size=size, group=group)
