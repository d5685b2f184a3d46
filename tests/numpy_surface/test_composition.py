"""What the composed functions get from the core: fusion, gradients, and staying on their operands' device."""

import numpy as np
import pytest
from differences import numeric_gradient
from parity import SAMPLES
from thinning import thin

import fusile as fs

SMOOTH = [
    "np.roll(m, (1, 2), (0, 1)) * np.tile(m[:2], (2, 1))",
    "np.pad(m, 2, 'reflect') * np.pad(m, 2)",
    "np.convolve(m[0], m[1, :3], 'same') * np.gradient(m[2], edge_order=2) + np.trapezoid(m[3], m[0])",
    "np.einsum('ij,kj,kk->i', m, m, m[:, :4]) + np.diag(np.tril(m)) + np.kron(m[0, :2], m[1, :2])",
    "np.diag(np.cross(m[0, :3], m[1, :3]), 1) * np.corrcoef(m)",
    "np.median(m, 1) * np.quantile(m, 0.3, 1) + np.nanstd(m, 1) + m.mean(1, where=m > -1)",
    "np.interp(m[0], np.arange(-2, 3) + m[1] / 9, m[2]) + np.sinc(m[3]) + np.clip(m[1], -0.3, m[0])",
    "np.polyfit(m[0], m[1], 2) * np.logaddexp.reduce(m)[:3]",
    "np.histogram(np.arange(20), 3, weights=m.ravel())[0] * np.delete(m[0], [1, 2])",
    "np.add.reduceat(m, [0, 3, 1], 1) * np.maximum.reduceat(m, [0, 2, 3], 1)",
    "np.angle(m[:2] + 1j * m[2:]) * (m[:2] * 1j).imag",
]


@pytest.mark.parametrize("source", SMOOTH)
def test_gradient_matches_finite_differences(device, source):
    thin(device, keep=SMOOTH.index(source) < 2)

    def loss(m, xp=fs):
        return xp.sin(eval(source, {"np": xp, "m": m})).sum()

    expected = numeric_gradient(lambda m: loss(m, np), SAMPLES["m"])
    np.testing.assert_allclose(fs.to_numpy(fs.grad(loss)(fs.asarray(SAMPLES["m"]))), expected, 1e-5, 1e-6)


@pytest.mark.parametrize(
    "source",
    [
        "m + sum(np.roll(m, s, a) for s in (1, -1) for a in (0, 1))",
        "np.hypot(*np.meshgrid(np.linspace(0, 1, 5), np.arange(4))) * np.triu(np.clip(m, 0, 1)).round(2)",
        "np.nansum(np.diff(m) ** 2, axis=1)",
        "np.einsum('ij,ij->i', np.exp(m), m)",
        "np.lib.stride_tricks.sliding_window_view(m, 3, axis=1).mean(-1)",
    ],
)
def test_is_one_kernel_and_reads_nothing_back(device, source):
    m = fs.asarray(SAMPLES["m"])
    with fs.profile() as profile, fs.forbid_transfers():
        found = eval(source, {"np": fs, "m": m})
        fs.synchronize(found)
    assert len(profile.launches) == 1
    np.testing.assert_allclose(fs.to_numpy(found), eval(source, {"np": np, "m": SAMPLES["m"]}), 1e-12)


def test_another_shift_reuses_the_kernel(device):
    x = fs.asarray(SAMPLES["long"])
    fs.synchronize(fs.roll(x, 1))
    with fs.profile() as profile:
        fs.synchronize(fs.roll(x, -7))
    assert profile.compiles == []


def test_einsum_contracts_the_cheap_pair_first(device):
    """Left to right, the first product would have 2**40 elements."""
    x = fs.ones(1 << 20)
    assert fs.einsum("i,j,j->i", x, x, x)[5] == 1 << 20


def test_helper_arrays_are_made_beside_the_operand(device):
    if device == fs.device("cpu"):
        pytest.skip("needs a second device")
    sources = [*SMOOTH[:7], "np.insert(m, [0, 2], 1, 0)", "np.histogram(m)[0]", "np.isclose(1, m)"]
    sources = [source for source in sources if "arange" not in source]
    m = fs.asarray(SAMPLES["m"], device="cpu")
    assert {eval(source, {"np": fs, "m": m}).device for source in sources} == {m.device}


def test_vectorize_compiles_the_function(device):
    def ramp(x, knee):
        return 10 * x if x > knee else 0.5

    for otypes in (None, [int]):
        found, expected = (xp.vectorize(ramp, otypes)([0.25, 1.25], [[0], [1]]) for xp in (fs, np))
        np.testing.assert_array_equal(fs.to_numpy(found), expected, strict=True)


def heat(np):
    x, y = np.meshgrid(np.linspace(-1, 1, 24), np.linspace(-1, 1, 20))
    u = np.exp(-10 * (x**2 + y**2))
    wall = (np.abs(x - 0.5) < 0.1) & (y > 0)
    energies = []
    for step in range(12):
        u += 0.2 * (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u)
        u[wall] = 0
        u[:, 0] = u[:, 1]
        if step % 4 == 0:
            energies.append(np.trapezoid(np.trapezoid(np.hypot(*np.gradient(u)) ** 2)))
    return u, np.array(energies), np.array(np.unravel_index(np.argmax(u), u.shape))


def orbits(np):
    points = np.array(SAMPLES["long"][:48]).reshape(16, 3)
    masses, velocities = np.geomspace(1, 4, 16), np.cross(points, [0, 0, 0.5])
    for _ in range(5):
        offsets = points[np.newaxis] - points[:, np.newaxis]
        distances = np.sqrt(np.einsum("ijk,ijk->ij", offsets, offsets))
        np.fill_diagonal(distances, np.inf)
        velocities += 0.01 * np.einsum("j,ijk,ij->ik", masses, offsets, distances**-3)
        points += 0.01 * velocities
    return (
        points,
        np.average(points, axis=0, weights=masses),
        np.sum(np.triu(np.outer(masses, masses) / distances)),
    )


def sensor(np):
    times = np.arange(200) / 10
    readings = 0.3 * times + np.sin(times) + np.asarray(SAMPLES["long"])
    readings[::17] = np.nan
    good = ~np.isnan(readings)
    filled = np.interp(times, times[good], readings[good])
    residual = filled - np.polyval(np.polyfit(times, filled, 1), times)
    low, high = np.percentile(residual, [5, 95])
    with np.errstate(divide="ignore"):
        smooth = np.convolve(residual.clip(low, high), np.hanning(9) / 4, mode="same")
    (crossings,) = np.where(np.diff(np.sign(smooth)) != 0)
    return smooth, crossings, *np.histogram(residual, bins=8), np.corrcoef(smooth, np.sin(times))[0, 1]


@pytest.mark.parametrize("script", [heat, orbits, sensor])
def test_script_gives_the_same_results(device, script):
    thin(device, keep=script is heat)
    for found, expected in zip(fs.to_numpy(script(fs)), script(np), strict=True):
        np.testing.assert_allclose(found, expected, 1e-10, 1e-12, strict=True)
