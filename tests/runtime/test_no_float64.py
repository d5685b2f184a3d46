"""A device without float64, played by an OpenCL device that is told so."""

from types import SimpleNamespace

import pytest
from runtime_rig import run_script

import fusile as fs


def test_float32_programs_run_and_float64_is_refused(device):
    if not device.name.startswith("opencl"):
        pytest.skip("every other back end has float64")
    code = """
        import dataclasses, re
        import fusile as fs

        engine = fs.device()._engine
        engine.limits = dataclasses.replace(engine.limits, float64=False)
        host = np.linspace(0.5, 2, 32 * 32, dtype=np.float32).reshape(32, 32)

        def program(xp, x):
            y = xp.tanh(0.3 * x) ** 1.5 / 3 + xp.where(x > 1.1, 0.25, x) + xp.arange(32, dtype=np.float32)
            return (y @ x).mean() + y.astype(np.float16).max() + xp.linspace(0, 1, 5, dtype=np.float32).var()

        with fs.profile() as p:
            x = fs.asarray(host)
            np.testing.assert_allclose(float(program(fs, x)), program(np, host), rtol=1e-4)
            fs.synchronize(fs.grad(lambda x: (fs.exp(x * 0.1) / 7).mean())(x))
            fs.fill_diagonal(y := x.copy(), 0.5)
            fs.synchronize(y, fs.isin(x, 2.0), fs.spacing(x), fs.grad(lambda k: (k * x).sum())(2.0))
            fs.synchronize(fs.nn.LayerNorm(2)(np.ones(2)))
            found = fs.to_numpy(fs.percentile(x[0], [10, 100]))
            np.testing.assert_allclose(found, np.percentile(host[0], [10, 100]), rtol=1e-6)
        print([launch.name for launch in p.launches if re.search(r"\\bdouble", launch.source)])
        for make in (lambda: fs.zeros(3), lambda: fs.asarray(np.ones(3)), lambda: x.astype(np.float64)):
            try:
                make()
            except (TypeError, fs.DeviceError) as error:
                print("dtype=" in str(error))
    """
    assert run_script(code, FUSILE_DEVICE=device).split() == ["[]", "True", "True", "True"]


def test_a_kernel_that_promotes_to_float64_says_so(device):
    if not device.name.startswith("opencl"):
        pytest.skip("every other back end has float64")
    from fusile._backends.opencl.backend import OpenClToolchain

    with fs.profile() as profile:
        fs.synchronize(fs.arange(4) > 2.5)
    lacking = SimpleNamespace(name="A small GPU", extensions="cl_khr_icd", single_fp_config=0)
    with pytest.raises(fs.CompileError, match=r"A small GPU has no float64.*dtype=fs\.float32"):
        OpenClToolchain(None, lacking).compile(profile.launches[0].source)
