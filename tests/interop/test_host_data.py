"""Masks, gaps and integer columns: what a conversion cannot keep, it refuses."""

import asyncio

import numpy as np
import pytest

import fusile as fs

BIG = 2**53 + 1


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.mark.parametrize(
    "source",
    [
        "fs.asarray(m)",
        "fs.array([m, m])",
        "fs.array([[1.0, np.ma.masked]])",
        "fs.stack([x, m])",
        "fs.asarray([x, m])",
        "x + [m]",
        "fs.mean([m, m])",
        "fs.full((2, 3), m)",
        "x[m.astype(int)]",
        "x[m > 0]",
        "x.__setitem__(..., m)",
        "fs.to_device({'w': [m]}, x.device)",
        "fs.from_dlpack(m)",
        "fs.jit(lambda a: a + 1)(m)",
        "fs.grad(lambda a: a.sum())(m)",
        "fs.random.default_rng(0).normal(m)",
        "fs.random.default_rng(0).integers(m + 1)",
        "asyncio.run(upload(m))",
        "asyncio.run(upload(np.ma.resize(m, 1 << 20)))",
        "fs.nn.save(tmp_path / 'm.safetensors', [m])",
    ],
)
def test_a_mask_is_refused(source, tmp_path):
    async def upload(host):
        return await fs.aio.asarray(host)

    scope = {"m": np.ma.masked_equal([0.0, 1.0, 2.0], 1), "x": fs.arange(3.0), "tmp_path": tmp_path}
    with pytest.raises(TypeError, match="masked array"):
        eval(source, globals() | scope | {"upload": upload, "asyncio": asyncio})


def test_a_masked_array_that_masks_nothing_is_its_data(device):
    assert (fs.asarray(np.ma.array([1, 2])) + np.ma.masked_less([3, 4], 0)).tolist() == [4, 6]


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "std", "min", "max", "argmax", "cumsum"])
def test_reductions_refuse_the_gaps_that_pandas_would_skip(pd, name):
    column = pd.Series([2.0, None, 4.0])
    for data in column, column.to_frame(), column.astype("Float64"), pd.DataFrame({"a": column, "b": 1}):
        with pytest.raises(TypeError, match="missing values"):
            getattr(fs, name)(data)
    np.testing.assert_allclose(
        getattr(fs, name)(column.dropna()).tolist(), getattr(np, name)(column.dropna())
    )


def test_gaps_in_floats_are_nan(pd):
    for dtype in "float64", "Float64":
        column = pd.Series([2.0, None, 4.0], dtype=dtype)
        assert fs.isnan(column).tolist() == [False, True, False] and float(fs.nanmean(column)) == 3
        with pytest.raises(TypeError, match="int64 has no mask"):
            fs.asarray(column, fs.int64)


@pytest.mark.parametrize("dtype", ["Int64", "UInt8", "boolean", "category"])
def test_gaps_in_integers_need_a_floating_dtype(pd, dtype):
    column = pd.Series([None, 1, 0], dtype=dtype)
    for data in column, column.array, column.to_frame(), [column]:
        with pytest.raises(TypeError, match="missing values"):
            fs.asarray(data)
        np.testing.assert_array_equal(fs.to_numpy(fs.asarray(data, float)).ravel(), [np.nan, 1, 0])


def test_a_table_keeps_its_integers_or_is_refused(pd):
    table = pd.DataFrame({"id": [BIG, 7], "price": [1.5, 2.5]})
    with pytest.raises(TypeError, match="round the integers of 'id'"):
        fs.asarray(table)
    assert fs.asarray(table, fs.int64).tolist() == [[BIG, 1], [7, 2]]
    assert fs.asarray(table[1:]).tolist() == [[7, 2.5]]
    assert fs.asarray(table["id"].astype("Int64")).tolist() == [BIG, 7]


def test_arrow_nulls():
    pa = pytest.importorskip("pyarrow")
    np.testing.assert_array_equal(fs.to_numpy(fs.asarray(pa.array([1.0, None]))), [1, np.nan])
    for data in (
        pa.array([BIG, None]),
        pa.chunked_array([[None], [True]], pa.bool_()),
        pa.table({"a": [1, None]}),
    ):
        with pytest.raises(TypeError, match="missing values"):
            fs.asarray(data)
    with pytest.raises(TypeError, match="round the integers of 'id'"):
        fs.asarray(pa.table({"id": [BIG], "price": [0.5]}))


@pytest.mark.parametrize("items", [[BIG, 0.5], [2**63, -1], [2**63, 1], [np.uint64(BIG), np.int64(1)]])
def test_lists_promote_as_in_numpy(items):
    found, expected = fs.asarray(items), np.asarray(items)
    assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())
