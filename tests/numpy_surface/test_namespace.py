"""The shape of `fusile` itself, and the places where it departs from NumPy on purpose."""

import functools
import inspect
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import fusile as fs
from fusile._compiler.op import OPS
from fusile._core import mirrors


def test_every_public_name_exists():
    scope = {}
    exec("from fusile import *", scope)
    assert scope.keys() >= {"sin", "float32", "einsum", "linalg", "Array", *fs.__all__}


def test_no_import_leaks_into_the_namespace():
    modules = [getattr(fs, name) for name in fs.__all__ if inspect.ismodule(getattr(fs, name))]
    assert [m for m in modules if m.__name__.rpartition(".")[0] not in ("fusile", "numpy")] == []
    for module in (fs, *[m for m in modules if m.__name__.startswith("fusile")]):
        assert {name for name in dir(module) if not name.startswith("_")} == set(module.__all__)


def test_every_public_op_has_its_name():
    assert [name for name, op in OPS.items() if op.public and name not in fs.__all__] == []
    assert pickle.loads(pickle.dumps(fs.arctan2)) is fs.atan2


def test_a_missing_name_says_what_to_do():
    with pytest.raises(AttributeError, match=r"'ctypeslib', although NumPy has.*fs\.to_numpy"):
        _ = fs.ctypeslib
    with pytest.raises(AttributeError, match="Use 2-d arrays"):
        _ = fs.matrix
    with pytest.raises(AttributeError, match=r"no attribute 'nonsense'$"):
        _ = fs.nonsense
    with pytest.raises(AttributeError, match=r"'fusile\.random' has no attribute 'set_bit.*set_state"):
        _ = fs.random.set_bit_generator


@pytest.mark.parametrize("path", ["", "linalg", "fft", "random", "random.Generator", "ndarray"])
def test_every_name_of_numpy_is_there_or_is_listed_as_absent(path):
    page = (Path(__file__).parents[2] / "docs/numpy.md").read_text()
    rows = page.partition("## Names that are absent")[2].partition("\n## ")[0]
    listed = [
        x.rpartition(".") for row in re.findall(r"^\|(.*?)\|", rows, re.M) for x in row.split("`")[1::2]
    ]
    absent = {name for home, _, name in listed if home == path}
    theirs, ours = (functools.reduce(getattr, path.split(".") if path else [], xp) for xp in (np, fs))
    public = {name for name in getattr(theirs, "__all__", dir(theirs)) if not name.startswith("_")}
    assert {name for name in public if not hasattr(ours, name)} <= absent
    assert [name for name in absent if hasattr(ours, name)] == []


@pytest.mark.parametrize(
    "source",
    [
        *["x.reshape(a=1)", "fs.mgrid(1)", "fs.r_(1)", "fs.random.normal(a=1)", "fs.float32.a"],
        *["fs.sum[0]", "1 + fs.matmul", "x.sum.a", "setattr(x, 'ndim', 2)", "fs.Array()", "fs.floating + 1"],
    ],
)
def test_messages_name_no_private_type(source):
    with pytest.raises((TypeError, AttributeError)) as error:
        eval(source, {"fs": fs, "x": fs.arange(4.0)})
    assert not re.search(r"\b_[a-zA-Z]|Methods|Distributions|DType|Shortcut|Handle", str(error.value))


def test_the_standard_finds_the_namespace(device):
    x, info = fs.zeros(2), fs.__array_namespace_info__()
    assert x.__array_namespace__() is x.__array_namespace__(api_version=fs.__array_api_version__) is fs
    with pytest.raises(ValueError, match=r"2019\.12"):
        x.__array_namespace__(api_version="2019.12")
    assert info.default_device() == device and device in info.devices()
    assert list(info.dtypes(kind=("bool", "real floating"))) == ["bool", "float32", "float64"]
    assert info.default_dtypes()["real floating"] is x.dtype


def test_bfloat16_is_a_floating_dtype():
    assert fs.isdtype(fs.bfloat16, "real floating") and fs.issubdtype(fs.bfloat16, fs.floating)
    assert fs.issubdtype(fs.ones(2, fs.bfloat16), fs.floating) and not fs.issubdtype(fs.ones(2), fs.integer)
    assert fs.finfo(fs.bfloat16).eps == 2**-7
    assert fs.result_type(fs.bfloat16, 1.0) == fs.bfloat16
    assert fs.can_cast(fs.bfloat16, fs.float32) and not fs.can_cast(fs.bfloat16, fs.float16)


def test_a_write_that_numpy_would_pass_on_is_refused(device):
    z = fs.asarray([1 + 2j, 3j])
    with pytest.raises(ValueError, match=r"Assign to z\.real"):
        z.real[0] = 5
    with pytest.raises(ValueError, match=r"Assign to z\.real"):
        fs.imag(z[1:])[...] += 1
    with pytest.raises(ValueError, match="read-only"):
        z.view(fs.float64)[0] = 5
    assert z.tolist() == [1 + 2j, 3j]


def test_a_part_follows_the_writes_of_kernels_and_replays(device):
    @fs.kernel
    def turn(z):
        z[fs.simt.global_id()] *= 1j

    @fs.jit
    def double(z):
        z *= 2

    z = fs.asarray([1 + 2j, 3j])
    part = z.imag
    turn(z, size=2)
    assert part.tolist() == [1, 0]
    for expected in 2, 4, 8:
        double(z)
        assert part.tolist() == [expected, 0]


def test_parts_of_a_lasting_array_leave_nothing_behind(device):
    z, before = fs.ones(3, complex), len(mirrors.live)
    assert {z.real.dtype for _ in range(100)} == {fs.float64}
    assert len(mirrors.live) <= before


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("fs.errstate(divide='call')", ValueError, "'call' is not supported"),
        ("fs.seterr(overflow='ignore')", TypeError, "overflow"),
        ("fs.lib.stride_tricks.as_strided(x, (3,), (16,))", ValueError, "elements 0 to 4 of a storage of 4"),
        ("fs.lib.stride_tricks.as_strided(x, (2,), (-8,))", ValueError, "elements -1 to 0"),
        ("fs.lib.stride_tricks.sliding_window_view(x, 2, writeable=True)", ValueError, "writeable"),
        ("fs.r_['0,2', x]", ValueError, "directives"),
        ("x.ravel('K')", ValueError, "order='K'"),
        ("x.view(fs.int32)", ValueError, "one size"),
        ("fs.quantile(x, 0.5, weights=x)", TypeError, "weights"),
        ("fs.histogram(x, 'stone')", ValueError, "'stone' is not supported"),
        ("fs.cross(x[:2], x[:2])", ValueError, "In the plane"),
    ],
)
def test_what_is_not_supported_is_an_error(source, error, message):
    with pytest.raises(error, match=message):
        eval(source, {"fs": fs, "x": fs.arange(4.0)})
