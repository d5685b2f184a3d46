import copy
import pickle

import numpy as np
import pytest

import fusile as fs
from fusile._interop import pickling

#: Format 1, of an array on "cuda:77". Every later release has to load it.
STORED = (
    b"\x80\x04cfusile._interop.pickling\nrestore\n(K\x01\x8c\x05int16K\x02K\x02\x86\x8c\x07cuda:77\x89"
    b"C\x08\x01\x00\x02\x00\x03\x00\xfc\xfftR."
)


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("dtype", [fs.bool, fs.bfloat16, fs.complex64])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_round_trip(device, protocol, dtype, shape):
    host = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    data = pickle.dumps(fs.asarray(host), protocol)
    with fs.default_device("cpu"):
        x = pickle.loads(data)
    assert (x.device, x.dtype, x.shape, x.tolist()) == (device, dtype, shape, host.tolist())


def test_a_view_carries_only_its_elements_and_they_can_travel_out_of_band(device):
    buffers = []
    data = pickle.dumps((fs.arange(1000.0) * 2)[::-100], 5, buffer_callback=buffers.append)
    assert [buffer.raw().nbytes for buffer in buffers] == [80]
    assert pickle.loads(data, buffers=buffers)[:2].tolist() == [1998, 1798]


def test_a_stored_pickle_loads_on_a_machine_without_its_device(device):
    with pytest.warns(RuntimeWarning, match="cuda:77"):
        x = pickle.loads(STORED)
    assert (x.device, x.dtype, x.tolist()) == (device, fs.int16, [[1, 2], [3, -4]])


def test_a_later_format_is_refused():
    with pytest.raises(pickle.UnpicklingError, match="Upgrade"):
        pickling.restore(pickling.VERSION + 1)


def test_a_tracked_array_is_refused():
    with pytest.raises(TypeError, match=r"pickle.*gradient"):
        fs.grad(pickle.dumps)(fs.ones(2, device="cpu"))


def test_copies_are_independent_and_stay_on_the_device(device):
    x = fs.zeros(2)
    with fs.profile() as profile:
        shallow, (deep, again) = copy.copy(x), copy.deepcopy([x, x])
        x += 1
    assert deep is again and not profile.transfers
    assert shallow.tolist() == deep.tolist() == [0, 0]


def forward(x):
    return x, None


def backward(_, g):
    return (-g,)


@fs.custom_vjp
def reversal(x):
    return x


@pytest.mark.parametrize(
    "function", [reversal, fs.custom_vjp(fs.stop_gradient)], ids=["decorated", "wrapped"]
)
def test_a_model_keeps_its_gradient_rules(function):
    function.defvjp(forward, backward)
    model = pickle.loads(pickle.dumps(fs.nn.Chain(function)))
    assert float(fs.grad(model)(2.0)) == -1
