"""The tests of the factorizations and transforms again, lowered as for CUDA and run on the CPU."""

import gc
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
from fusile._core.recipes import Repeated
from fusile._primitives.linalg import generated


@pytest.fixture(autouse=True, scope="module")
def own_recipes():
    """A recipe holds the choice of a library, which the CPU has only here."""
    caches = [each.cases for each in gc.get_objects() if type(each) is Repeated]
    for cases in caches:
        cases.clear()
    yield
    for cases in caches:
        cases.clear()


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    monkeypatch.setattr(generated, "SMALL", 0)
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


def test_an_svd_that_converges_takes_one_routine(device, asked, monkeypatch):
    def gesvdj(self, dtype, count, m, n, vectors, *memories):
        self.gesvd(dtype, count, m, n, 0, False, *memories)

    monkeypatch.setattr(played_libraries.Solver, "gesvdj", gesvdj)
    host = well_conditioned((3, 4, 4))
    with fs.profile() as profile:
        assert_close(fs.linalg.svdvals(host), np.linalg.svdvals(host))
    assert [x.name for x in profile.launches if x.name.startswith("linalg")] == ["linalg.gesvdj"]


def test_a_replay_recovers_where_jacobi_fails(device, asked):
    rebuilt = fs.jit(lambda a: (lambda u, s, vh: (u * s[:, None]) @ vh)(*fs.linalg.svd(a)))
    for scale in range(1, 5):
        host = scale * well_conditioned((3, 4, 4))
        assert_close(rebuilt(fs.asarray(host)), host)


def test_only_small_direct_factorizations_stay_on_the_callers_thread():
    def is_brief(name, batch, *sizes):
        return solver.is_brief(played_libraries.Lapack(name, np.dtype("float32"), batch, sizes))

    assert is_brief("getrf", 1, 8) and is_brief("getrs", 8192, 64, 4) and is_brief("potrf", 100, 16)
    assert not (is_brief("getrf", 1, 65) or is_brief("potrf", 8193, 4) or is_brief("syev", 1, 4, True))


def test_checkpoint_does_not_run_a_routine_again_on_what_it_has_overwritten(device):
    a = fs.asarray(np.random.default_rng(0).standard_normal((20, 20)))

    def f(a):
        return fs.sin(fs.linalg.qr(a).Q @ a) @ a

    found, expected = (fs.grad(lambda a, g=g: fs.sin(g(a)).sum())(a) for g in (fs.checkpoint(f), f))
    np.testing.assert_allclose(fs.to_numpy(found), fs.to_numpy(expected), atol=1e-9)
