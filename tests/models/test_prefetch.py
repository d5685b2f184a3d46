"""Batches that are made and moved ahead of their use."""

import itertools
import threading

import numpy as np
import pytest
from thinning import thin

import fusile as fs
from fusile import nn


def test_batches_arrive_in_order_on_the_device(device):
    thin(device)

    def batches():
        images = np.empty((4, 3))  # one buffer for all
        for number in range(9):
            images[...] = number
            yield {"images": images, "labels": np.arange(4) + number, "name": str(number)}

    with fs.forbid_transfers():
        found = [(x["images"].sum(), x) for x in nn.prefetch(batches(), dtype=fs.float32)]
    assert [(float(total), int(x["labels"][0]), x["name"]) for total, x in found] == [
        (12 * number, number, str(number)) for number in range(9)
    ]
    assert {(total.dtype, x["labels"].device) for total, x in found} == {(fs.float32, device)}


def test_it_works_ahead_by_a_bounded_number_and_stops_when_closed(device):
    numbers, is_ahead, before = itertools.count(), threading.Event(), set(threading.enumerate())

    def batches():
        for number in numbers:
            if number == 3:
                is_ahead.set()
            yield np.full(2, number)

    fetched = nn.prefetch(batches(), ahead=3)
    assert next(fetched).tolist() == [0, 0]
    assert is_ahead.wait(60)
    fetched.close()
    assert next(numbers) == 4
    assert not [thread for thread in set(threading.enumerate()) - before if "prefetch" in thread.name]


def test_an_error_is_raised_in_its_turn(device):
    fetched = nn.prefetch(np.full(1, 6 // n) for n in (1, 2, 0, 3))
    assert [next(fetched).item(), next(fetched).item()] == [6, 3]
    with pytest.raises(ZeroDivisionError):
        next(fetched)
    with pytest.raises(RuntimeError, match=r"outside fs\.jit"):
        fs.jit(lambda x: list(nn.prefetch([x])))(fs.ones(1))


def test_it_takes_a_pytorch_loader(device):
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.arange(4)), 2)
    assert [(x.device, x.tolist()) for (x,) in nn.prefetch(loader)] == [(device, [0, 1]), (device, [2, 3])]
