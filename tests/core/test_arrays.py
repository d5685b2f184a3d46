"""Creation, views, writes and printing behave as NumPy's do, and bad input is refused on its line."""

import warnings

import numpy as np
import pytest
from checks import assert_close, assert_same, draw, launches, pair
from thinning import is_pocl

import fusile as fs
from fusile._dtypes import ALL


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_every_dtype_makes_the_round_trip_and_converts_to_every_other(device, dtype):
    host = abs(draw((3, 50), dtype))
    x = fs.asarray(host.astype(dtype))
    assert x.dtype is dtype and x.device == device
    assert_same(x, host.astype(dtype))
    if is_pocl(device) and dtype not in (fs.float16, fs.int8, fs.complex64):
        return
    source = x.real
    results = [source.astype(other) for other in ALL]
    fs.eval(results)
    for result, other in zip(results, ALL, strict=True):
        assert_same(result, host.astype(other))


CREATIONS = {
    "list": lambda xp: xp.asarray([[1, 2.5], [True, 4]]),
    "nested arrays": lambda xp: xp.asarray([[xp.asarray(1), 2], xp.arange(2)]),
    "scalar": lambda xp: xp.asarray(1 + 2j),
    "big endian": lambda xp: xp.asarray(np.arange(3, dtype=">i4")).astype("i4"),
    "ndmin": lambda xp: xp.array([1, 2], "int8", ndmin=3),
    "zeros": lambda xp: xp.zeros([2, 3]),
    "empty axis": lambda xp: xp.ones((2, 0), int),
    "full": lambda xp: xp.full((2, 2), [1, 2], "float32"),
    "full_like": lambda xp: xp.full_like(xp.arange(3), 2.7),
    "negative zero": lambda xp: xp.full(3, -0.0),
    "arange": lambda xp: xp.arange(10, -7, -3),
    "arange unsigned": lambda xp: xp.arange(9, 2, -2, dtype="uint8"),
    "arange float": lambda xp: xp.arange(0.1, 2, 0.3),
    "arange empty": lambda xp: xp.arange(3, 1),
    "linspace": lambda xp: xp.linspace(-1, 2.5, 11),
    "linspace open": lambda xp: xp.linspace([0, 1], 3, 4, endpoint=False, axis=1),
    "linspace one": lambda xp: xp.linspace(2, 3, 1),
    "eye": lambda xp: xp.eye(3, 4, 1, dtype="int16"),
}


@pytest.mark.parametrize("make", CREATIONS.values(), ids=CREATIONS)
def test_creation(device, make):
    assert_same(make(fs), make(np))


VIEWS = {
    "slices": lambda xp, x: x[1:, ::-2, None, 1],
    "ellipsis": lambda xp, x: x[..., -1],
    "empty": lambda xp, x: x[5:, 3:1],
    "transpose": lambda xp, x: x.transpose(1, 2, 0)[1:],
    "mT": lambda xp, x: x.mT,
    "reshape": lambda xp, x: x[:, 1:3].reshape(3, 2, 5),
    "reshape splits": lambda xp, x: x.T.reshape(5, 2, 2, 3),
    "moveaxis": lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)),
    "flip": lambda xp, x: xp.flip(x, (0, 2)),
    "squeeze": lambda xp, x: xp.expand_dims(x[:1], (1, -1)).squeeze(0),
    "ravel": lambda xp, x: x[1].ravel(),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_are_free_and_write_through(device, view):
    host, x = pair((3, 4, 5))
    expected, found = view(np, host), view(fs, x)
    assert launches(found) == []
    expected += 1
    found += 1
    assert_same(found, expected)
    assert_same(x, host)


def test_a_reshape_that_strides_cannot_express_is_a_copy(device):
    host, x = pair((3, 4))
    flat = x.T.reshape(-1)
    flat[0] = 100
    assert_same(x, host)
    assert_same(flat[1:], host.T.reshape(-1)[1:])
    with pytest.raises(ValueError, match="without a copy"):
        x.T.reshape(-1, copy=False)


def test_elements_are_snapshots(device):
    a = fs.asarray([1, 2, 3])
    a[0], a[1] = a[1], a[0]
    first = alias = a[0]
    first += 10
    a[2] += 5
    assert (a.tolist(), int(first), int(alias)) == ([2, 1, 8], 12, 2)


def test_an_upload_snapshots_its_source(device):
    host = np.zeros(1 << 18, np.float32)
    x, y = fs.asarray(host), fs.ones(1 << 18, fs.float32) + host
    host[:] = 7
    assert float((x + y).max()) == 1


def test_pending_readers_see_the_old_contents(device):
    host, x = pair(40)
    doubled, total, copy = x * 2, x[::2].max(), x.copy()
    deeper = (doubled + 1) * doubled
    x[...] = doubled
    x[::2] = 0
    for found, expected in [(doubled, host * 2), (total, host[::2].max()), (copy, host)]:
        assert_same(found, expected)
    assert_same(deeper, (host * 2 + 1) * (host * 2))


@pytest.mark.parametrize(
    "program",
    [
        "x[1:] = x[:-1]",
        "x[:-1] += x[1:]",
        "x[16:] = x[:-16] * 2",
        "x[:, 16:] -= x[:, :-16]",
        "x += x.T",
        "x -= x.max(1, keepdims=True)",
        "x -= x.max(0)",
        "x[...] = x[::-1, ::-1]",
        "x *= x[3]",
        "x[:, 0] = x.min(1)",
        "x[1:-1, 1:-1] = x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:]",
    ],
)
def test_overlapping_writes(device, program):
    host, x = pair((300, 300))
    exec(program, {"x": host})
    exec(program, {"x": x})
    assert_same(x, host)


def test_concat_and_stack(device):
    (a, x), (b, y) = pair((2, 3), "int8"), pair((2, 4))
    assert_same(fs.concat([x, y * 2, y[:, :0]], axis=-1), np.concat([a, b * 2], axis=-1))
    assert_same(fs.concat([x.T, y], axis=None), np.concat([a.T, b], axis=None))
    assert_same(fs.stack([x, y[:, 1:], a], 1), np.stack([a, b[:, 1:], a], 1))


def test_numpy_operands_on_either_side(device):
    host, x = pair(4)
    assert_same(host + x * np.float64(2) - [1, 2, 3, 4], host + host * np.float64(2) - [1, 2, 3, 4])
    assert_close(np.float32(2) ** x, np.float32(2) ** host)


def test_printing(device):
    host = np.arange(6.0).reshape(2, 3)
    assert str(fs.asarray(host)) == str(host)
    assert repr(fs.asarray([1, 2])) == f"Array([1, 2], dtype=int64, device='{device}')"
    assert f"{fs.asarray(host).sum():.2f}" == "15.00"
    large = np.arange(2_000_000).reshape(2000, 1000)
    x = fs.asarray(large)
    with fs.profile() as profile:
        assert str(x) == str(large)
    assert sum(transfer.nbytes for transfer in profile.transfers) < 1000


def test_implicit_transfers_can_be_forbidden(device):
    x = fs.asarray([1.0, 2.0])
    with fs.forbid_transfers():
        assert fs.to_numpy(fs.asarray([1.0, 1.0]) + x * np.float32(2)).tolist() == [3, 5]
        for implicit in (
            np.asarray,
            str,
            lambda x: float(x[0]),
            lambda x: x + np.ones(2),
            lambda x: x.tolist(),
        ):
            with pytest.raises(Exception, match="forbid_transfers"):
                implicit(x)


@pytest.mark.parametrize(
    ("program", "error", "message"),
    [
        ("x + x.T", ValueError, r"add: cannot broadcast shapes \(2, 3\) and \(3, 2\)"),
        ("x @ x", ValueError, r"(?s)cannot multiply \(2, 3\) by \(2, 3\): 3 != 2.*transpose the second"),
        ("x.sum(2)", np.exceptions.AxisError, "sum: axis 2 is out of bounds"),
        ("x.sum((0, -2))", ValueError, "repeated"),
        ("x[:0].max()", ValueError, "no elements"),
        ("x[2]", IndexError, "index 2 is out of bounds for axis 0 with size 2"),
        ("x[0, 0, 0]", IndexError, "too many indices"),
        ("x[1.5]", IndexError, "index"),
        ("x.reshape(4)", ValueError, r"6 elements of shape \(2, 3\) do not fit shape \(4,\)"),
        ("x += 0.5", TypeError, "cannot store a float64 result in an array of int32"),
        ("x += 2**40", OverflowError, "out of bounds"),
        ("x[0] += x", ValueError, r"shape \(2, 3\) does not fit an array of shape \(3,\)"),
        ("x[...] = x.T", ValueError, "cannot broadcast"),
        ("x[0] = 'a'", ValueError, "a"),
        ("x * 0.5 & x", TypeError, "bitwise_and"),
        ("x + None", TypeError, "unsupported operand"),
        ("x += np.ma.masked_less([1, 2, 3], 2)", TypeError, r"add: .* masked array.*\.filled"),
        ("x * np.ma.masked", TypeError, "masked array"),
        ("fs.concat([x[0], np.ma.masked_less([1, 2], 2)])", TypeError, "masked array"),
        ("fs.divmod(x, 2, out=x)", TypeError, "out must be a pair"),
        ("fs.broadcast_to(x, (4, 2, 3))[0] = 1", ValueError, "Write to a copy"),
        ("fs.concat([x, x.T])", ValueError, r"array 1 has shape \(3, 2\)"),
        ("bool(x)", ValueError, r"\.any\(\)"),
        ("fs.asarray([None])", TypeError, "cannot live on a device"),
        ("fs.zeros(-1)", ValueError, "negative"),
        ("fs.zeros(10**15)", MemoryError, "8,000,000,000,000,000 bytes"),
        ("fs.ones((2**40, 2**40))", ValueError, "too big"),
    ],
)
def test_bad_input_raises_at_once_and_changes_nothing(device, program, error, message):
    host, x = pair((2, 3), "int32")
    with pytest.raises(error, match=message):
        exec(program, {"x": x, "fs": fs, "np": np})
    assert_same(x, host)


def test_mixed_devices_are_named(device):
    if device == fs.device("cpu"):
        pytest.skip("needs a second device")
    x, y = fs.ones((2, 2)), fs.ones((2, 2), device="cpu")
    for mix in (fs.add, fs.matmul, lambda x, y: fs.concat([x, y]), lambda x, y: x.__setitem__(..., y)):
        with pytest.raises(ValueError, match=f"{device} and {y.device}.*to_device"):
            mix(x, y)
    assert_same(x + (y * 2).T.to_device(device), np.full((2, 2), 3.0))


@pytest.mark.parametrize("name", ["zeros", "ones", "empty"])
def test_a_bad_shape_names_the_function_that_was_called(name):
    with pytest.raises(ValueError, match=f"^{name}: .*negative"):
        getattr(fs, name)(-1)


def test_a_numpy_scalar_neither_warns_nor_makes_other_warnings_repeat():
    x = fs.zeros(2, fs.float16)
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(3):
            warnings.warn("once", stacklevel=1)
            x[0], x[1] = np.float64(1e9), np.complex64(2 + 1j)
    assert [str(warning.message) for warning in caught] == ["once"]
    assert x.tolist() == [np.inf, 2]


def test_an_integer_scalar_repeats_a_list():
    labels = fs.arange(3)
    assert [7] * (labels.max() + 1) == [7, 7, 7] and labels[2] * (7,) == (7, 7)
    assert ([7] * fs.asarray(2)).tolist() == [14] and ([7] * labels).tolist() == [0, 7, 14]


def test_assigning_a_shape_keeps_views_and_earlier_results(device):
    x = fs.arange(6)
    tail, doubled = x[2:], x * 2
    x.shape, tail.shape = (2, -1), (2, 2)
    tail[0, 0] = 9
    assert (x.tolist(), tail.tolist()) == ([[0, 1, 9], [3, 4, 5]], [[9, 3], [4, 5]])
    assert (doubled.tolist(), x.base, tail.base is x) == ([0, 2, 4, 6, 8, 10], None, True)
    with pytest.raises(AttributeError, match="strides"):
        x.T.shape = 6
    with pytest.raises(ValueError, match="reshape"):
        x.shape = 5
    for transform in (fs.grad, fs.jit):
        with pytest.raises(AttributeError, match="cannot follow"):
            transform(lambda y: setattr(y, "shape", (1, 2)))(fs.ones(2))


def test_the_array_type_makes_an_empty_array(device):
    x = fs.ndarray((2, 3), dtype=fs.int8)
    assert (type(x), x.shape, x.dtype, x.device) == (fs.Array, (2, 3), fs.int8, device)
    for data in ([2, 3], np.array([2, 3])):
        assert fs.ndarray(data, dtype=fs.int32).shape == (2, 3)
        with pytest.raises(TypeError, match=r"use fs\.asarray"):
            fs.Array(data)


def test_objects_are_broadcast_on_the_host(device):
    x, labels, nothing = fs.broadcast_arrays(fs.ones((2, 1)), ["a", "b"], None)
    assert (type(x), x.shape) == (fs.Array, (2, 2))
    assert (labels.tolist(), nothing.tolist()) == ([["a", "b"]] * 2, [[None, None]] * 2)
