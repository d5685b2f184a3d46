"""Runs the examples as a user would, on each device."""

import re

import demo


def test_demo_learns_the_digits_and_checks_its_workloads(device, capsys):
    demo.main(["--epochs", "20", "--shrink", "1024"])
    printed = capsys.readouterr().out
    assert str(device) in printed
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", printed)[1]) >= 96
    assert int(re.search(r"kernels a step: (\d+)", printed)[1]) <= 24
    assert all(re.search(rf"^{name} .*\dx$", printed, re.MULTILINE) for name in demo.WORKLOADS)
