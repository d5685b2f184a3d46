"""The examples of the transforms run, and learn."""

import re

import numpy as np
import pytest
from thinning import cpu_only, thin

import fusile as fs


@pytest.mark.filterwarnings("error:fs.jit")
def test_clipped_gradients_learn_the_digits(device, capsys):
    thin(device)
    pytest.importorskip("sklearn", reason="it has the digits")
    import clipped_gradients

    clipped_gradients.main(["--steps", "80"])
    assert float(re.search(r"accuracy: (.*)%", capsys.readouterr().out)[1]) > 75


def test_the_neural_ode_is_solved_and_learns(device, capsys):
    cpu_only(device)
    import neural_ode

    neural_ode.main(["--steps", "6"])
    first, last = map(float, re.findall(r": (.*)", capsys.readouterr().out))
    assert last < first / 2
    durations = np.float32([0.1, 1, 3])
    ends = neural_ode.flow(fs.negative, fs.ones((3, 1), fs.float32), durations)
    np.testing.assert_allclose(fs.to_numpy(ends)[:, 0], np.exp(-durations), atol=1e-2)
