"""A call that ends between meeting the other ranks and moving its data. The others are played."""

from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest

import fusile as fs
from fusile._backends.cpu.backend import CpuBackend
from fusile._primitives.collectives import channel
from fusile._primitives.collectives.agreement import Call
from fusile._runtime.protocol import Collective


@pytest.fixture
def rank(monkeypatch):
    """Its `call` makes a collective. It lists the meetings that it begins, and the data that it moves."""
    met, moved = [], []
    monkeypatch.setattr(channel, "Meeting", lambda ranks, call, own: met.append(call.title) or Mock())
    monkeypatch.setattr(CpuBackend, "calls_later", False)  # as on a GPU, where the caller meets the others
    ranks = Mock(rank=0, size=2, run=lambda queue, spec, handles: moved.append(spec.kind) or (lambda: True))
    own = channel.Channel(ranks, fs.device("cpu")._engine, 10)

    def call(kind):
        with fs.Stream():
            routine = own.routine(Collective(kind), Call(kind), False)
            own.engine.call(routine._replace(enqueues=True), [], [], [])
            fs.synchronize()

    call("all_reduce"), call("broadcast")
    met.clear(), moved.clear()
    with patch.object(own.engine, "submit", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        call("all_reduce")
    yield SimpleNamespace(call=call, met=met, moved=moved)
    own._is_closed.set()


def test_the_same_call_takes_up_the_meeting(rank):
    rank.call("all_reduce"), rank.call("broadcast")
    assert rank.met == rank.moved == ["all_reduce", "broadcast"]


@pytest.mark.parametrize("kind", ["broadcast", "all_gather"], ids=["at its line", "in the backlog"])
def test_another_call_moves_no_data_and_fails_for_good(rank, kind):
    for each in kind, "all_reduce":
        with pytest.raises(fs.DeviceError, match="it left out all_reduce, which an exception had ended"):
            rank.call(each)
    assert rank.met == ["all_reduce"] and not rank.moved
