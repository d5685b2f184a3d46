"""Making arrays, line by line against NumPy."""

import numpy as np
import pytest
from parity import agrees, refuses

import fusile as fs

test_items_go_straight_to_the_dtype = agrees("""
    np.array([k[0], 2**63 + 5], np.uint64).tolist(), np.array([[w[0]], [2**53 + 1]], np.int64).tolist()
    np.array([v[0], None], float), np.full(3, None, float)
    k[:2] = [w[0], 2**53 + 1]; k.tolist()
""")

test_orders = agrees("""
    [(x, x.strides) for o in "CF" for x in (np.zeros((2, 3), int, o), np.ones((2, 3), order=o))]
    [(x, x.strides) for o in "CF" for x in (np.full((2, 3), u, order=o), np.full((2, 3), 7, order=o))]
    [(x, x.strides) for o in "CF" for x in (np.array(c, order=o), np.asarray(m.T, float, o))]
    np.empty((2, 3), order="F").strides, np.asfortranarray(m).strides, np.asfortranarray(2)
    np.asarray(m, order="C") is m, np.asarray(v, order="F") is v, np.array([[1, 2]], order="K")
    x = np.array(m, order="F"); x[1] += 1; x.T.reshape(-1)[0] = 5; x, m
""")

test_ranges = agrees("""
    np.arange(stop=4), np.arange(stop=2, step=0.5), np.arange(start=1, stop=k[0])
""")

test_bad_input = refuses("""
    np.array([k[0], 300], np.uint8)
    np.zeros(3, order="K")
    np.array(m, order="Z")
    np.asarray(m, order="F", copy=False)
    np.arange()
    np.arange(0, np.inf)
    np.arange(np.nan)
""")


def test_dropping_an_imaginary_part_warns(device):
    z, x = fs.asarray([1 + 2j, 3j]), fs.zeros(2)
    for source in (z, list(z)):
        with pytest.warns(np.exceptions.ComplexWarning):
            assert fs.array(source, float).tolist() == [1, 0]
        with pytest.warns(np.exceptions.ComplexWarning):
            x[:] = source
