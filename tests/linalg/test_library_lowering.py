"""The tests of the factorizations and transforms again, lowered as for CUDA and run on the CPU."""

import inspect

import numpy as np
import pytest
from linalg_rig import assert_close, well_conditioned

pytest.importorskip("scipy")
pytest.importorskip("cuda.bindings")

import played_libraries
from test_factorizations import *  # noqa: F403
from test_fft import *  # noqa: F403
from test_linalg_derivatives import test_forward_mode_and_second_order  # noqa: F401

import fusile as fs
from fusile._backends.cuda import fourier, solver


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    return played_libraries.play(monkeypatch)


@pytest.fixture
def device():
    with fs.default_device("cpu") as cpu:
        yield cpu


def test_the_players_take_the_arguments_of_the_real_methods():
    for real, played in (
        (solver.Solver, played_libraries.Solver),
        (fourier.Fourier, played_libraries.Fourier),
    ):
        for name in (name for name in vars(real) if not name.startswith("_")):
            expected, found = (list(inspect.signature(getattr(x, name)).parameters) for x in (real, played))
            assert found == expected


def test_a_routine_is_pending_and_sees_its_operand_as_it_was(device, asked):
    host = well_conditioned((4, 4))
    x = fs.asarray(host)
    with fs.profile() as profile:
        value, signal = fs.linalg.det(x.T), fs.fft.irfft(x + 0j)
    assert not profile.launches
    x[...] = 0
    assert_close(value, np.linalg.det(host))
    assert_close(signal, np.fft.irfft(host))
    assert {type(spec).__name__ for spec in asked} == {"Lapack", "Transform"}
