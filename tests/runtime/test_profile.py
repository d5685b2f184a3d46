"""What `profile()` records, prints and saves."""

import json
import threading
import time

from runtime_rig import in_thread, novel_kernel

from fusile import _runtime as rt


def test_a_profile_lists_what_happened_inside_its_block(rig):
    kernel = novel_kernel()
    with rt.profile() as outer:
        x = rig.add(rig.full(1), 1, program=rig.engine.program(kernel))
        with rt.profile() as inner:
            rig.read(rig.add(x, 1))
    rig.add(x, 1)

    assert [launch.name for launch in outer.launches] == [kernel.name, "add"]
    assert [(transfer.name, transfer.nbytes) for transfer in outer.transfers] == [
        ("upload", 16),
        ("download", 16),
    ]
    assert [entry.name for entry in outer.compiles] == [kernel.name]
    assert (len(inner.launches), len(inner.transfers), inner.compiles) == (1, 1, [])
    assert "amount" in inner.launches[0].source and inner.launches[0].assembly

    header, *rows, summary = str(outer).splitlines()
    assert header.split()[:3] == ["name", "device", "calls"] and header.endswith("GB/s")
    assert sorted(row.split()[0] for row in rows) == ["add", kernel.name, "download", "upload"]
    assert summary == "launches: 2, transfers: 2, compiles: 1"


def test_a_launchs_time_leaves_out_the_wait_before_it(rig):
    x = rig.full(1)
    start = time.perf_counter()
    threading.Timer(0.2, rig.hold()).start()
    with rt.profile() as p:
        rig.add(x, 1)
    assert 0 <= p.launches[0].seconds <= time.perf_counter() - start - 0.19


def test_a_trace_has_a_row_for_each_stream(rig, tmp_path):
    x = rig.full(1)
    with rt.profile() as p:
        rig.add(rig.add(x, 1), 1)
        in_thread(lambda: rig.add(x, 1))
    p.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    rows = {event["tid"] for event in events if event["name"] == "thread_name"}
    first, second, other = (event for event in events if event["ph"] == "X")
    assert first["tid"] == second["tid"] and {first["tid"], other["tid"]} == rows and len(rows) == 2
    assert 0 <= first["ts"] <= second["ts"]
