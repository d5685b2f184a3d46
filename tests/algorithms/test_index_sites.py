"""A bad index names its line, and lines of code that has gone are forgotten."""

import gc
from collections import deque

import numpy as np
import pytest

import fusile as fs
from fusile._algorithms import index_sites

RECENT = 4
MESSAGE = "index 9 is out of bounds for axis 1 with size 3"


@pytest.fixture(autouse=True)
def few(monkeypatch):
    monkeypatch.setattr(index_sites, "_recent", deque(maxlen=RECENT))
    with fs.profile():  # no index is at hand, so each is checked on the device
        yield


def picker(filename):
    exec(compile("def pick(x, i):\n    return x[:, i]", filename, "exec"), namespace := {})
    return namespace.pop("pick")


def meet(count, x):
    for number in range(count):
        assert picker(f"<request {number}>")(x, fs.asarray([2])).tolist() == [[2], [5]]
    gc.collect()


@pytest.fixture
def x(device):
    return fs.asarray(np.arange(6, dtype=np.float32).reshape(2, 3))


def test_the_tables_level_off(x):
    tables = index_sites._by_number, index_sites._by_line, index_sites._by_code
    meet(RECENT, x)
    before = list(map(len, tables))
    meet(5 * RECENT, x)
    assert list(map(len, tables)) == before


@pytest.mark.parametrize("wrap", [lambda f: f, fs.jit], ids=["plain", "jit"])
def test_code_that_lives_keeps_its_line(x, wrap):
    picker("<kept>")(x, fs.asarray([1]))  # its recipe serves the next code from that line too
    pick = wrap(picker("<kept>"))
    for _ in range(2):
        assert pick(x, fs.asarray([1])).tolist() == [[1], [4]]
        meet(2 * RECENT, x)
    with pytest.raises(IndexError, match=f"^<kept>:2: {MESSAGE}"):
        fs.synchronize(pick(x, fs.asarray([9])))


@pytest.mark.parametrize(("since", "filename"), [(RECENT - 1, "<gone>"), (RECENT, None)])
def test_an_expression_of_code_that_has_gone_names_its_own_line_or_none(x, since, filename):
    y = picker("<gone>")(x, fs.asarray([9]))
    meet(since, x)
    with pytest.raises(IndexError, match=MESSAGE) as caught:
        fs.synchronize(y)
    assert caught.value.filename == filename
