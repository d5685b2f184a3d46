"""The graph policy is tested everywhere: a stand-in gives the CPU graphs, and CUDA has its own."""

import time
from types import SimpleNamespace

import pytest

import fusile as fs
from fusile._transforms.jit.actions import RECORD_BYTES


class ListGraph:
    """Runs the side branch as late as its dependencies allow, so that a missing one changes the result."""

    def __init__(self, first, turns, actions):
        self.order, side = [first], []
        for number, (branch, after) in enumerate(turns):
            if branch:
                side.append(number)
                continue
            while side and after is not None and side[0] <= after:
                self.order.append(actions[side.pop(0)])
            self.order.append(actions[number])
        self.order += [actions[number] for number in side]

    def instantiate(self):
        pass

    def launch(self, queue):
        for action in self.order:
            action(queue)


def give_graphs(backend, monkeypatch):
    def copy(queue, target, source, nbytes):
        queue.copy(backend.adopt(target, nbytes), backend.adopt(source, nbytes))

    def clear(queue, address, nbytes):
        queue.call(lambda: backend.adopt(address, nbytes).fill(0), True)

    def repeat(body, flag, records, count, queue):
        claims = backend.adopt(records, RECORD_BYTES * count)[::RECORD_BYTES]
        while queue.poll(queue.record(), 60) and flag[0] and not claims.any():
            for action in body:
                action(queue)

    maker = SimpleNamespace(
        capture=lambda queue, *work: ListGraph(*work), repeater=lambda: repeat, copy=copy, clear=clear
    )
    monkeypatch.setattr(backend, "graph_maker", maker)


class GraphCounter:
    def __init__(self):
        self.launches = 0

    def warm(self, call, launches=3):
        """Calls until graphs are being launched. Fails if they never are."""
        goal = self.launches + launches
        for _ in range(300):
            fs.synchronize(call())
            if self.launches >= goal:
                return
            time.sleep(0.001)
        pytest.fail("no graph was launched")


@pytest.fixture
def graph_counter(device, monkeypatch):
    backend = device._engine.backend
    if device == "cpu":
        give_graphs(backend, monkeypatch)
        kind = ListGraph
    elif backend.graph_maker:
        from fusile._backends.cuda.graphs import CudaGraph as kind
    else:
        assert not device.name.startswith("cuda")
        pytest.skip("this back end has no graphs")
    counter, launch = GraphCounter(), kind.launch

    def counted(graph, queue):
        launch(graph, queue)
        counter.launches += 1

    monkeypatch.setattr(kind, "launch", counted)
    return counter
