"""`errstate` reports what NumPy reports, and leaves nothing behind."""

import contextvars
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from thinning import thin

import fusile as fs

LINES = [
    "x / x", "1 / x", "x / 0", "np.log(x)", "np.sqrt(x - 1)", "x**-1", "x % 0", "np.exp(1000 * x)",
    "np.exp(-1000 * x)", "x * 1e308 * 9", "x.__itruediv__(x)", "np.divide(1, x, out=x)", "x.astype(int) // 0",
    "np.divide(1, x, out=x + np.nan, where=x > 0)", "(x + np.nan) / x", "(x + np.inf) * 2",
    "(x + np.inf) * x", "np.minimum.reduce(x[:0], initial=np.inf)",
    "(x + 1.7e308).sum()", "np.add.reduce(np.array([np.inf, -np.inf]))", "np.sinc(x)", "[1, 0, 0] / (x + 1)",
]  # fmt: skip


def reported(xp, line):
    with warnings.catch_warnings(record=True, action="always") as caught, xp.errstate(all="warn"):
        eval(line, {"np": xp, "x": xp.arange(3.0)})
    caught = [each for each in caught if each.category is RuntimeWarning]  # finalizers may add others
    assert xp is np or all(each.filename == "<string>" for each in caught)
    return [str(each.message).partition(" encountered")[0] for each in caught]


@pytest.mark.parametrize("line", LINES)
def test_the_kinds_are_numpys(device, line):
    thin(device, keep=False)
    assert reported(fs, line) == reported(np, line)


def test_it_raises_under_transforms_and_through_numpy(device):
    thin(device, keep=False)
    x, replayed = fs.arange(3.0) - 1, fs.jit(lambda x: fs.sqrt(x))
    replayed(x), replayed(x)
    for f in replayed, fs.vmap(lambda x: fs.sqrt(x)), fs.grad(lambda x: fs.sqrt(x).sum()), np.sqrt:
        with fs.errstate(invalid="raise"):
            assert f(x + 2).shape == (3,)
            with pytest.raises(FloatingPointError, match="invalid value encountered in sqrt"):
                f(x)


def test_it_holds_for_one_context_and_then_costs_nothing():
    x, plain = fs.zeros(2), dict(vars(fs.Array))
    with fs.errstate(all="raise"), ThreadPoolExecutor(1) as pool:
        assert fs.isnan(pool.submit(contextvars.Context().run, lambda: x / x).result()).all()
        assert fs.isnan(fs.errstate(invalid="ignore")(lambda: x / x)()).all()
        inherited = contextvars.copy_context()
    with pytest.raises(FloatingPointError):
        inherited.run(lambda: x / x)
    fs.seterr(**fs.seterr(divide="warn"))
    del inherited
    assert set(fs.geterr().values()) == {"ignore"} and dict(vars(fs.Array)) == plain


def test_ignoring_does_not_stop_a_replay():
    @fs.jit
    def ratio(x):
        with fs.errstate(all="ignore"):
            return x / x

    with warnings.catch_warnings(action="error"):
        assert [ratio(fs.ones(2)).tolist() for _ in range(2)] == [[1, 1]] * 2
