"""Fork, exit and Ctrl-C, each in an interpreter of its own."""

import signal
import time

import pytest
from runtime_rig import finish_script, run_script, start_script

IN_CHILD = """
        import multiprocessing, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads

        def in_child(name):
            def use():
                try:
                    rig = rig_for(name)
                    cold = rig.engine.program(add_kernel("second_add"))
                    print(rig.read(rig.add(rig.full(1), 1, program=cold)))
                except RuntimeError as error:
                    print(error)

            child = multiprocessing.get_context("fork").Process(target=use)
            child.start()
            child.join()
            assert child.exitcode == 0
"""


def test_listing_devices_does_not_spoil_a_fork(device):
    code = f"""{IN_CHILD}
        assert {device.name!r} in fs.devices()
        in_child({device.name!r})
    """
    assert run_script(code) == "2"


def test_a_child_forked_after_use_works_or_names_spawn(device):
    code = f"""{IN_CHILD}
        rig = rig_for({device.name!r})
        threading.Timer(0.05, rig.hold()).start()
        x = rig.add(rig.full(1), 1)
        in_child({device.name!r})
        in_child("cpu")
        assert rig.read(x) == 2
    """
    on_device, on_cpu = run_script(code).splitlines()
    assert on_device == "2" if device == "cpu" else '"spawn"' in on_device
    assert on_cpu == "2"


def test_exit_with_work_in_flight_finishes_it_and_reports_faults(device):
    code = f"""
        rig = rig_for({device.name!r})
        x = rig.full(0)
        for _ in range(2000):
            x = rig.add(x, 1)
        rig.fail(x, -9)
        rig.engine.launch(rig.engine.program(printing_kernel()), ONE, ONE, [x], b"", 0)
        rt.current_stream().record().add_done_callback(lambda event: print("called back"))
    """
    result = finish_script(start_script(code))
    assert result.returncode == 0
    assert sorted(result.stdout.splitlines()) == ["called back", "the device says 2000"]
    assert result.stderr.count("bad amount -9") == 1


def test_exit_does_not_wait_for_an_endless_kernel(device):
    code = f"""
        from fusile._runtime import lifecycle
        lifecycle.GRACE_SECONDS = 0.1
        rig = rig_for({device.name!r})
        program, x = rig.engine.program(endless_kernel()), rig.full(0)
        rig.engine.launch(program, ONE, ONE, [x], b"", 0)
        until(lambda: program.is_open)
        for _ in range(5000):
            rig.add(x, 1)
    """
    assert run_script(code) == ""


def test_exit_in_the_middle_of_compiles_is_clean(device):
    code = f"""
        from fusile._runtime import lifecycle
        lifecycle.GRACE_SECONDS = 0.01
        rig = rig_for({device.name!r})
        for _ in range(30):
            rig.add(rig.full(0), 1, program=rig.engine.program(novel_kernel()))
    """
    assert run_script(code) == ""


@pytest.mark.parametrize(
    "wait", ["rt.wait([x])", "asyncio.run(rt.wait_later([x]))"], ids=["blocking", "await"]
)
def test_ctrl_c_ends_a_wait(device, wait):
    code = f"""
        import asyncio, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        rig = rig_for({device.name!r})
        program, x = rig.engine.program(endless_kernel()), rig.full(0)
        rig.engine.launch(program, ONE, ONE, [x], b"", 0)
        until(lambda: program.is_open)
        print("waiting", flush=True)
        {wait}
    """
    process = start_script(code)
    assert process.stdout.readline() == "waiting\n"
    time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    result = finish_script(process)
    assert result.returncode == -signal.SIGINT
    assert result.stderr.endswith("KeyboardInterrupt\n")
