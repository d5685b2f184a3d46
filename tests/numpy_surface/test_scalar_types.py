"""`fs.float32` and its kin: makers of numbers, dtypes, and the second argument of `isinstance`."""

import copy
import pickle
import warnings

import numpy as np
import pytest

import fusile as fs

CONCRETE = ["bool_", "int8", "uint16", "int64", "float16", "float32", "float64", "complex64"]
ABSTRACT = ["generic", "number", "integer", "signedinteger", "unsignedinteger", "inexact", "floating"]


def test_a_call_converts(device):
    assert type(fs.float32(1.5)) is np.float32
    assert (fs.int8(), fs.complex128(1, 2), fs.float64("2.5")) == (0, 1 + 2j, 2.5)
    for given in [1.5, 2], np.array([1.5, 2]), fs.asarray([1.5, 2]), [fs.asarray(1.5), 2]:
        x = fs.int16(given)
        assert (type(x), x.dtype, x.tolist()) == (fs.Array, np.int16, [1, 2])
    cell = fs.zeros((), fs.float32)
    number = fs.float32(cell)
    cell += 1
    assert fs.isscalar(number) and number == 0
    assert fs.grad(lambda x: fs.float32(x * x))(fs.asarray(3.0)) == 6
    with pytest.raises(OverflowError):
        fs.uint8(256)


@pytest.mark.parametrize("name", CONCRETE)
def test_membership_is_numpys(name):
    ours, theirs = getattr(fs, name), getattr(np, name)
    x = fs.ones(2, ours)
    for kind in CONCRETE + ABSTRACT:
        family, expected = getattr(fs, kind), issubclass(theirs, getattr(np, kind))
        found = [isinstance(s, each) for s in (ours(1), x[0]) for each in (family, family | None)]
        found += [issubclass(cls, family) for cls in (ours, theirs)]
        found += [xp.issubdtype(d, family) for xp in (fs, np) for d in (ours, theirs, x.dtype)]
        assert set(found) == {expected}, kind
        assert not isinstance(x, family) and not isinstance(1.0, family)


def test_bfloat16_is_floating():
    assert isinstance(fs.bfloat16(1), fs.floating) and isinstance(fs.ones(2, fs.bfloat16)[0], fs.bfloat16)
    assert fs.issubdtype(fs.bfloat16, np.floating) and not fs.issubdtype(fs.bfloat16, fs.integer)


def test_it_serves_as_the_dtype():
    dtype = np.dtype("float32")
    assert dtype == fs.float32 == dtype == fs.single == np.float32 and fs.float32 == "float32"
    assert fs.float32 not in (fs.float64, fs.int32, None, "text") and fs.float32 < fs.float64
    assert {fs.float32: 1}[dtype] == {dtype: 1}[fs.float32] == 1
    assert (fs.float32.itemsize, fs.float32.type, f"{fs.float32}") == (4, np.float32, "float32")
    assert np.zeros(1, fs.float32).dtype is fs.dtype(fs.float32) is fs.result_type(fs.float32) is dtype
    for each in fs.bool, fs.bfloat16, fs.floating:
        assert pickle.loads(pickle.dumps(each)) is copy.deepcopy(each) is each


def test_replays_and_kernels_notice_another_type(device):
    def cut(x):
        return kind(x) * kind(2)

    def cut_numbers(x):
        return cut(x) if isinstance(x.sum(), fs.floating) and isinstance(x[0], fs.float32) else x

    x, functions = fs.asarray([1.5, 2.5], fs.float32), [fs.jit(cut_numbers), fs.elementwise(cut)]
    with warnings.catch_warnings(action="error"):
        for kind in fs.int32, fs.int32, fs.float32:
            for f in functions:
                assert (f(x).dtype, f(x).tolist()) == (kind, [2, 4] if kind is fs.int32 else [3, 5])
