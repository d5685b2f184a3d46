import numpy as np
import pytest
from numpy.lib import recfunctions
from numpy.testing import assert_allclose

import fusile as fs

HOST = np.arange(1.0, 7.0).reshape(2, 3)

CALLS = [
    "np.sin(x)",
    "np.arctan2(x, 2)",
    "np.float32(2) * x",
    "np.add.reduce(x, axis=1)",
    "np.multiply.accumulate(x, 1)",
    "np.subtract.outer(x[0], x[1])",
    "np.matmul(x, x.T)",
    "np.divmod(x, 4)[1]",
    "np.concatenate([x, x], axis=1)",
    "np.where(x > 2, x, 0)",
    "np.mean(x, axis=0, keepdims=True)",
    "np.linalg.norm(x, axis=1)",
    "np.fft.fftshift(x)",
    "np.lib.stride_tricks.sliding_window_view(x, 2, 1)",
    "np.ones(3, like=x)",
    "np.eye(2, 3, like=x)",
    "np.sum(a=x, axis=0)",
    "np.zeros_like(x, order='K', subok=True)",
]


@pytest.mark.parametrize("call", CALLS)
def test_numpy_functions_stay_on_the_device(device, call):
    x = fs.asarray(HOST)
    with fs.default_device("cpu"), fs.forbid_transfers():
        found = eval(call, {"np": np, "x": x})
    assert type(found) is fs.Array and found.device == device
    assert_allclose(fs.to_numpy(found), eval(call, {"np": np, "x": HOST}), strict=True)


def test_a_numpy_operand_on_the_left(device):
    x, host = fs.asarray(HOST), HOST
    for found, expected in [(host - x, 0 * host), (host.T @ x, host.T @ host), (host == x, host > 0)]:
        assert type(found) is fs.Array
        assert_allclose(fs.to_numpy(found), expected)


def test_writes(device):
    x = fs.asarray(HOST)
    assert np.multiply(x, 2, out=x, where=x > 3) is x
    np.add.at(x, (0, [1, 1]), 10)
    assert x.tolist() == [[1, 22, 3], [8, 10, 12]]


def test_a_numpy_target_is_written(device):
    x, host = fs.asarray(HOST), np.ones((2, 3))
    before = host
    host += x
    assert host is before
    assert_allclose(host, HOST + 1)
    np.add.at(host, (0, [0, 0]), x[1, :2])
    assert host[0, 0] == 11
    np.copyto(host, x)
    assert_allclose(host, HOST)
    with pytest.raises(TypeError):
        np.add(x, 0.5, out=np.zeros((2, 3), int))
    with fs.forbid_transfers(), pytest.raises(RuntimeError, match="forbid_transfers"):
        host += x


def test_a_missing_function_is_named():
    with pytest.raises(TypeError, match=r"numpy\.lib\.recfunctions\.unstructured_to_structured.*to_numpy"):
        recfunctions.unstructured_to_structured(fs.ones(2, device="cpu"))


def test_an_option_that_fusile_lacks_is_not_dropped():
    with pytest.raises(TypeError, match="subok"):
        np.zeros_like(fs.ones((2, 2), device="cpu"), subok=False)


def test_other_array_types_get_their_turn():
    class Other:
        def __array_ufunc__(self, *args, **kwargs):
            return "other"

        __array_function__ = __array_ufunc__

    x = fs.ones(2, device="cpu")
    assert np.add(x, Other()) == np.concatenate([x, Other()]) == "other"


def test_gradients_pass_through_numpy(device):
    gradient = fs.grad(lambda x: np.sum(np.sin(x)))(fs.asarray(HOST))
    assert_allclose(fs.to_numpy(gradient), np.cos(HOST))
