"""The kernels of a graph that keeps running are made anew as a chain, which must give the same bits."""

import time

import numpy as np
import pytest
from core import played_gpu
from numpy.testing import assert_array_equal

import fusile as fs
from fusile._compiler import chaining
from fusile._runtime.streams import current_stream
from fusile._transforms.jit import actions, chain
from fusile._transforms.jit.launch_list import LaunchList
from fusile._transforms.jit.steps import Link

pytestmark = pytest.mark.filterwarnings("error")


def operands(size=96):
    rng = np.random.default_rng(0)
    shapes = [(size, size), (size, 32), (size, 32), (8, 32), (8, 32), (size,)]
    arrays = [fs.asarray(rng.standard_normal(shape).astype(np.float32) / 8) for shape in shapes]
    return [*arrays, fs.asarray([3]), fs.asarray([5])]


def layers(wide, first, second, keys, values, x, key_slot, value_slot):
    """Three products of one vector, and two writes that can fault, none of which needs another."""
    for _ in range(4):
        fs.eval(key := x @ first)
        fs.eval(value := x @ second)
        keys[key_slot] = key
        values[value_slot] = value
        fs.eval(y := x @ wide)
        x = fs.tanh(y + (keys * values).sum())
    return x


def links_of(launches):
    return [step.work for step in launches.steps if type(step.work) is Link]


def can_share_on_pocl(stage, can_share=chain._can_share):
    """Its optimizer gets barriers in branches wrong."""
    return can_share(stage) and not any(step.work.program.kernel.scratch for step in stage)


def run_as_a_chain(launches, memories):
    """Where launches do not overlap, a chain needs no graph."""
    launches, programs = chain.chained(launches)
    engine, works = launches.steps[0].engine, [step.work for step in launches.steps]
    assert {len(link.calls) for link in links_of(launches)} == {1, 2}
    memories[:] = [x or engine.allocate(size) for x, size in zip(memories, launches.sizes, strict=True)]
    report = actions.fault_report(engine, actions.fault_sites(works))
    records = engine.upload(report.copy)
    places, made = [actions.Place(x.address, x.handle, x.nbytes) for x in memories], []
    maker = actions.Actions(records.address, None)
    for step in launches.steps:
        made.append(maker.of(step.work, [places[slot] for slot in step.operands]))

    def run(queue):
        for program in programs:
            program.open()
        for action in made:
            action(queue)
        queue.download(records.handle, 0, report.copy)
        queue.poll(queue.record(), 60)  # the programs end with this call

    writes = [records, *[memories[slot] for slot in launches.written]]
    engine.submit(current_stream(), None, run, [], writes, keep=report, checker=report.attach)


@pytest.fixture
def as_a_chain(device, monkeypatch):
    """Jits a function, and calls it until it runs as a chain."""
    limits = device._engine.limits
    if not limits.simt or (device._engine.backend.graph_maker and not limits.early_starts):
        pytest.skip("this device has no chains")

    def warmed(f, *args):
        f = fs.jit(f)
        fs.synchronize(f(*args))
        ((_, recording, _),), deadline = f._variants.known, time.monotonic() + 120
        if (graphs := recording.graphs) is None:
            monkeypatch.setattr(chain, "OCCUPANCY", 1 << 20)
            monkeypatch.setattr(chain, "_can_share", can_share_on_pocl)
            monkeypatch.setattr(LaunchList, "run", run_as_a_chain)
        while graphs and not (links_of(graphs._launches) and any(x.ready for x in graphs._by_lane.values())):
            assert time.monotonic() < deadline
            fs.synchronize(f(*args))
        return f

    return warmed


def test_a_chain_gives_the_same_bits_and_sees_weights_that_were_just_written(as_a_chain):
    ours, theirs = operands(), operands()
    f = as_a_chain(layers, *ours)
    for turn in range(8):
        for arrays in (theirs, ours):
            arrays[-1][...] = turn
            for x in arrays[3:5]:
                x[...] = turn / 8
            for x in arrays[:3]:
                x *= -1.25
        assert_array_equal(f(*ours), layers(*theirs))
        for got, expected in zip(ours, theirs, strict=True):
            assert_array_equal(got, expected)


@pytest.mark.parametrize("place", [-2, -1])
def test_kernels_that_share_a_launch_keep_their_own_faults(as_a_chain, place):
    arrays = operands()
    f = as_a_chain(layers, *arrays)
    arrays[place][...] = 77
    with pytest.raises(IndexError, match="77") as caught:
        fs.synchronize(f(*arrays))
    assert caught.value.lineno == layers.__code__.co_firstlineno + 7 + place


def test_only_what_no_step_writes_is_touched_ahead_of_the_wait():
    cuda = pytest.importorskip("fusile._backends.cuda.toolchain", reason="NVRTC comes with the cuda extra")
    toolchain = cuda.CudaToolchain(90)
    with played_gpu.playing(90) as launched:
        fs.eval(fs.empty(576, fs.float32) @ fs.empty((576, 576), fs.float32))
    (kernel,) = [launch.kernel for launch in launched]
    counts = []
    for constants in range(3):
        link = chaining.looking_ahead(kernel, set(kernel.buffers[:constants]))
        ahead, behind = toolchain.assembly(toolchain.translate(link)).split("griddepcontrol.wait")
        assert "launch_dependents" in ahead and "st.global" not in ahead
        counts.append([part.count("ld.global") for part in (ahead, behind)])
    each = counts[0][1] // 2
    assert each and counts == [[0, 2 * each], [each, each], [2 * each, 0]]
    ptx = toolchain.assembly(toolchain.translate(chaining.side_by_side([link, link], [36, 12])))
    assert ptx.count("launch_dependents") == 1 and "ld.global.nc" not in ptx
