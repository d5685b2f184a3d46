"""Runs the examples as a user would, on each device."""

import re

import pytest

import fusile as fs
from fusile import nn

pytest.importorskip("sklearn", reason="the digits come from scikit-learn")


def accuracy(printed):
    return float(re.search(r"held-out accuracy: ([\d.]+)%", printed)[1])


def test_demo_learns_the_digits_and_checks_its_workloads(device, capsys):
    import demo

    demo.main(["--epochs", "20", "--shrink", "1024"])
    printed = capsys.readouterr().out
    assert str(device) in printed
    assert accuracy(printed) >= 96
    assert int(re.search(r"kernels a step: (\d+)", printed)[1]) <= 24
    assert all(re.search(rf"^{name} .*\dx$", printed, re.MULTILINE) for name in demo.WORKLOADS)


@pytest.mark.filterwarnings("error:fs.jit")
def test_convnet_resumes_where_it_stopped_and_learns_the_digits(device, capsys, tmp_path):
    pytest.importorskip("matplotlib", reason="it draws the plot")
    import convnet

    def run(folder, *options):
        convnet.main(["--folder", str(tmp_path / folder), *options])
        losses = nn.load(tmp_path / folder / "checkpoint.safetensors")["losses"]
        return fs.to_numpy(losses), capsys.readouterr().out

    unbroken, _ = run("unbroken", "--stop-after", "2")
    run("resumed", "--stop-after", "1")
    resumed, printed = run("resumed")
    assert printed.startswith("resuming after epoch 1\nepoch 2:")
    assert resumed[:2].tolist() == unbroken[:2].tolist()
    assert accuracy(printed) >= 98
    assert (tmp_path / "resumed" / "loss.png").read_bytes().startswith(b"\x89PNG")
