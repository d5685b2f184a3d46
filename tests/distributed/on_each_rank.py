"""Checks that every rank of a job runs, one after another, since starting a job is slow.

    python on_each_rank.py FOLDER [CHECK ...]

Each rank can make every rank's data, and so knows what to expect. The first failure ends the job.
"""

import asyncio
import re
import sys
import time
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path

import data_parallel
import heat
import numpy as np
from checks import assert_close, assert_same, draw

import fusile as fs
from fusile import _dtypes, nn
from fusile._primitives.collectives.parcels import LARGE_ON_A_CPU, LARGE_ON_A_GPU

warnings.simplefilter("error")  # such as that fs.jit runs a function plain
world = fs.distributed.init(timeout=200)
rank, size = world.rank, world.size
after, before = (rank + 1) % size, (rank - 1) % size
folder = Path(sys.argv[1])
CHECKS = {}


def check(f):
    CHECKS[f.__name__] = f


def of_all(shape, dtype=np.float32, seed=0):
    return draw((size, *shape), dtype, seed)


def own(tree):
    return fs.tree.map(lambda x: fs.asarray(x[rank]), tree)


def kinds(profile):
    return [launch.name for launch in profile.launches]


@contextmanager
def raises(kind, pattern):
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error)), error
    else:
        raise AssertionError(f"no {kind.__name__} with {pattern}")


@check
def every_collective():
    """Alone, in a parcel, too large for one, and empty."""
    large = (LARGE_ON_A_CPU if world.device == "cpu" else LARGE_ON_A_GPU) // 4
    hosts = [of_all((size, 5)), of_all((size,)), of_all((size, large)), of_all((size, 0))]
    for chosen in (hosts[:1], hosts):
        mine = own(chosen)
        for found, expect in [
            (world.broadcast(mine, root=size - 1), lambda x: x[-1]),
            (world.all_reduce(mine), lambda x: x.sum(0)),
            (world.all_gather(mine), lambda x: x),
            (world.reduce_scatter(mine), lambda x: x.sum(0)[rank]),
            (world.exchange(mine, to=after, source=before), lambda x: x[before]),
        ]:
            for x, host in zip(found, chosen, strict=True):
                assert_close(x, expect(host))
    world.barrier()


@check
def every_dtype():
    hosts = {dtype.name: of_all((7,), dtype) for dtype in _dtypes.ALL}
    for name, x in hosts.items():
        if x.dtype.kind in "iu":
            x[0, 0], x[-1, 1] = np.iinfo(name).max, np.iinfo(name).min
        elif x.dtype.kind not in "bc":
            x[0, 0] = x[-1, 1] = np.nan
    mine = own(hosts)
    real = {name: x for name, x in mine.items() if x.dtype.kind != "c"}
    gathered, sums, means = world.all_gather(mine), world.all_reduce(mine), world.all_reduce(mine, "mean")
    least, most = world.all_reduce(real, "min"), world.all_reduce(real, "max")
    fs.eval(gathered, sums, means, least, most)
    for name, x in hosts.items():
        wide = x.astype(_dtypes.widened(x.dtype))
        assert_same(gathered[name], x)
        assert_close(sums[name], wide.sum(0).astype(np.int64 if name == "bool" else x.dtype))
        assert_close(means[name], wide.mean(0).astype(_dtypes.inexact(x.dtype)))
        if name in real:
            assert_same(least[name], wide.min(0).astype(x.dtype))
            assert_same(most[name], wide.max(0).astype(x.dtype))
    halves = fs.full(1, 60000, fs.float16)  # whose sum overflows in half precision
    assert world.all_reduce(halves, "mean").tolist() == [60000]


@check
def trees_and_new_arrays():
    x = fs.full((2, 3), rank + 1.0, fs.float32)
    total = size * (size + 1) / 2
    found = world.all_reduce({"x": x, "tied": x, "view": x.T[::2], "n": rank + 1, "name": "a", "no": None})
    x[...] = 0  # the collective has read it
    assert found["x"] is found["tied"] and (found["name"], found["no"]) == ("a", None)
    assert found["x"].tolist() == [[total] * 3] * 2 and found["view"].tolist() == [[total] * 2] * 2
    found["x"][...] = 5
    assert int(found["n"]) == total and found["view"].tolist() == [[total] * 2] * 2 and not x.any()
    layer = world.broadcast(nn.LayerNorm(4))
    assert type(layer.eps) is float and world.all_reduce([]) == []
    last = world.exchange(np.float32([rank + 1]), to=after or None, source=before if rank else None)
    assert last.tolist() == [rank]


@check
def small_leaves_travel_together():
    hosts = [of_all((1 + n % 5,), seed=n) for n in range(70)]
    mine = own(hosts)
    with fs.profile() as profile:
        found = world.all_reduce(mine)
    assert kinds(profile) == (["pack"] * 3 + ["all_reduce"]) * (size > 1), kinds(profile)
    for x, host in zip(fs.to_numpy(found), hosts, strict=True):
        assert_close(x, host.sum(0))


@check
def program_order_across_streams():
    first, second = fs.Stream(), fs.Stream()
    with first if rank else second:
        slow = world.all_reduce(fs.ones((300, 300), fs.float32) @ fs.ones((300, 300), fs.float32))
    with second:
        quick = world.all_reduce(fs.ones((300, 300), fs.float32))
    for x, value in [(slow, 300), (quick, 1)][:: 1 if rank else -1]:
        assert (fs.to_numpy(x) == value * size).all()


@check
def gradients():
    """The loss of the job is the sum of the ranks'. One process differentiates that too."""
    hosts, weights = of_all((size, 4)), of_all((size, size, 4), seed=1)
    hosts[:, :, 0] = 1  # a tie
    pairs = [
        (lambda x: world.broadcast(x), lambda xs: xs[0]),
        (lambda x: world.all_reduce(x, "mean"), lambda xs: xs.mean(0)),
        (lambda x: world.all_reduce(x, "max"), lambda xs: xs.max(0)),
        (lambda x: world.all_gather(x), lambda xs: xs[None]),
        (lambda x: world.reduce_scatter(x), lambda xs: xs.sum(0)[:, None, None]),
        (lambda x: world.reduce_scatter(x, "min"), lambda xs: xs.min(0)[:, None, None]),
        (lambda x: world.exchange(x, to=after, source=before), lambda xs: fs.roll(xs, 1, 0)[:, None]),
    ]
    x, w = own((hosts, weights))
    for together, alone in pairs:
        found = fs.grad(lambda x, f=together: (w * f(x) ** 2).sum())(x)
        expected = fs.grad(lambda xs, f=alone: (weights * f(xs) ** 2).sum())(fs.asarray(hosts))
        assert_close(found, fs.to_numpy(expected)[rank])

    def only_rank_0_looks(x):
        total = world.all_reduce(x)
        return x.sum() if rank else total.sum()

    assert_close(fs.grad(only_rank_0_looks)(x), np.full((size, 4), 2 if rank else 1, np.float32))
    slope = fs.grad(lambda x: (world.all_reduce(x) ** 2).sum())
    assert_close(fs.grad(lambda x: slope(x).sum())(x), np.full((size, 4), 2 * size**2, np.float32))
    assert_close(fs.jvp(world.all_gather, (x,), (x,))[1], hosts)


@check
def batches():
    hosts = of_all((5, size, 2))
    assert_close(fs.vmap(world.all_gather)(own(hosts)), hosts.swapaxes(0, 1))
    assert_close(fs.vmap(world.reduce_scatter)(own(hosts)), hosts.sum(0)[:, rank])


@check
def replay():
    def step(x):
        world.all_reduce(x * 2)  # unused, but the others count on it
        world.barrier()
        return world.all_reduce([x + 1, x], "mean")

    run = fs.jit(step)
    for seed in range(8):
        hosts = of_all((6,), seed=seed)
        assert_close((step if rank == 1 else run)(own(hosts))[0], hosts.mean(0) + 1)
    assert run._variants.replays == (0 if rank == 1 else 7)


@check
def a_recorded_loop():
    def grow(x):
        x = fs.while_loop(lambda x: x[0] < 50, lambda x: world.all_reduce(x + 1), x)
        return world.all_gather(x)

    expected, run = 0, fs.jit(grow)
    while expected < 50:
        expected = (expected + 1) * size
    for _ in range(4):
        assert (grow if rank == 1 else run)(fs.zeros(6, fs.float32)).tolist() == [[expected] * 6] * size


@check
def a_replay_that_fails_is_not_run_again():
    """On one rank alone, a second run would meet the others' next collective."""

    @fs.jit
    def factor(a):
        return world.all_reduce(a), fs.linalg.cholesky(a)

    factor(fs.eye(2))
    with raises(np.linalg.LinAlgError, "") if rank == 0 else nullcontext():
        factor(fs.eye(2) * (1 if rank else -1))
    assert world.all_reduce(fs.eye(2)).tolist() == [[size, 0], [0, size]]


@check
def the_event_loop_stays_free():
    """Rank 1 comes only once a timer of rank 0 has run, while rank 0 waits for it."""
    sign = folder / f"timer-{size}"

    async def main():
        if rank == 0:
            asyncio.get_running_loop().call_later(0.05, sign.touch)
        while rank == 1 and not sign.exists():
            time.sleep(0.01)
        total = world.all_reduce(fs.ones(6, fs.float32))
        world.barrier(wait=False)
        assert (await fs.aio.to_numpy(total)).tolist() == [size] * 6
        await fs.aio.synchronize()

    asyncio.run(main())


class Network(nn.Module):
    buffers = ("calls",)

    def __init__(self):
        self.layers = [nn.Dense(48, 48, fs.tanh, rng=fs.random.default_rng(n)) for n in range(3)]
        self.tied, self.spare, self.calls = (
            self.layers[1].bias,
            fs.ones(5, fs.float32),
            fs.zeros((), fs.int32),
        )

    def __call__(self, x):
        self.calls = self.calls + 1
        for layer in self.layers:
            x = layer(x)
        return ((x + self.tied) ** 2).mean()


def assert_trees_close(found, expected, tolerance=None):
    for x, y in zip(*[fs.tree.leaves(fs.to_numpy(tree)) for tree in (found, expected)], strict=True):
        if isinstance(y, np.ndarray):
            assert_close(x, y, tolerance)


@check
def gradients_travel_during_the_backward_pass():
    hosts, model = of_all((64, 48)), Network()

    def loss(model, x):
        return model(x) + (model.spare.sum() * size if rank == 0 else 0)

    expected = fs.grad(lambda m: m(fs.asarray(hosts.reshape(-1, 48))) + m.spare.sum())(Network())
    gradient = fs.grad(world.data_parallel(loss, bucket_bytes=8000))
    replayed, x = fs.jit(gradient), own(hosts)
    for run in (gradient, replayed, replayed, replayed):
        with fs.profile() as profile:
            found = fs.to_numpy(run(model, x))
        assert_trees_close(found, expected)
        order = [kind for kind in kinds(profile) if kind in ("gemm", "all_reduce")]
        assert size == 1 or (
            order.count("all_reduce") == 3 and "gemm" in order[order.index("all_reduce") :]
        ), order
    assert int(model.calls) == 4


@check
def split_state():
    plain = fs.optim.Grouped(
        fs.optim.AdamW(0.01, weight_decay=0.1), {"*.bias": fs.optim.SGD(0.1, momentum=0.9)}
    )
    split = fs.distributed.SplitOptimizer(plain, world)
    hosts = {"w": draw((5, 7)), "a": {"bias": draw((1,))}, "half": draw((4,), np.float16), "idle": draw((2,))}
    model = expected = fs.to_device(hosts, world.device)
    state, whole = split.init(model), plain.init(model)
    assert {x.shape for x in state.slots["w"].values()} == {(-(-35 // size),)}
    for _ in range(2):
        model, state = split.update(model, model | {"idle": None}, state)
        expected, whole = plain.update(expected, expected | {"idle": None}, whole)
    fs.tree.map(assert_same, model, fs.to_numpy(expected))

    path = folder / f"split-{size}"
    world.save(path, {"state": state, "epoch": 3})
    fs.tree.map(assert_same, nn.load(path, {"state": whole, "epoch": 0})["state"], fs.to_numpy(whole))
    loaded = world.load(path, {"state": split.init(model), "epoch": 0})
    assert loaded["epoch"] == 3 and type(loaded["state"]) is type(state)
    fs.tree.map(assert_same, loaded["state"].slots, fs.to_numpy(state.slots))
    with raises(TypeError, "'state' is one rank's part.* Use world.save"):
        nn.save(path, {"state": state})
    with raises(ValueError, "each rank has another part"):
        world.broadcast((model, state))
    with raises(OSError, "rank 0 could not save" if rank else "No such file"):
        world.save(folder / "absent" / "file", state)


@check
def bad_arguments():
    x = fs.ones(7)
    with raises(ValueError, "op is one of 'sum'"):
        world.all_reduce(x, "prod")
    with raises(ValueError, f"root={size} is no rank of a world of {size}"):
        world.broadcast(x, root=size)
    with raises(ValueError, rf"the leaf 'a' has shape \(7,\), but needs a first axis of {size}"):
        world.reduce_scatter({"a": x})
    with raises(TypeError, "the argument is complex"):
        world.all_reduce(x * 1j, "max")
    with raises(ValueError, "timeout is a positive number"):
        world.timeout = 0
    if world.device != "cpu":
        with raises(ValueError, "the leaf '0' is on cpu"):
            world.all_gather([fs.cpu(x)])
    assert fs.distributed.init() is world and fs.device(None) is world.device


@check
def disagreements():
    if size == 1:
        return
    odd, x = rank == 1, fs.ones((2, 3), fs.float32)
    others = "rank 0" if size == 2 else "ranks 0, 2"
    for pattern, call in {
        rf"the leaf 'a.1'. It is float32 of shape \(2, 3\) on {others}; float32 of shape \(3, 2\) on rank 1":
            lambda: world.all_reduce({"a": [x, x.T if odd else x + 1]}),
        f"float16 .* on {others}; bfloat16 .* on rank 1":
            lambda: world.all_reduce(x.astype(fs.bfloat16 if odd else fs.float16)),
        r"\(0, 3\) on rank 1": lambda: world.all_gather(x[:0] if odd else x),
        "the leaf 'b'. It is missing on": lambda: world.broadcast({"a": x} | ({"b": x + 1} if odd else {})),
        "different orders: 'a' on":
            lambda: world.all_reduce({"b": x, "a": -x} if odd else {"a": x, "b": -x}),
        "different calls: all_reduce with op='sum' on .*; all_gather on rank 1":
            lambda: world.all_gather(x) if odd else world.all_reduce(x),
        "rank 0 has to=1, but rank 1 has source=None":
            lambda: world.exchange(x, to=after, source=None if odd else before),
        "which is differentiated on rank 1":
            lambda: fs.vjp(lambda y: world.all_reduce(y if odd else x), x)[0],
    }.items():  # fmt: skip
        with raises(ValueError, pattern):
            fs.synchronize(call())
    assert world.all_reduce(x).tolist() == [[size] * 3] * 2


@check
def the_heat_example():
    plate = heat.main(["--size", "24", "--steps", "30"])
    u = fs.to_numpy(heat.hot_spot(fs.arange(24, dtype=fs.float32), 24))
    for _ in range(30):
        p = np.pad(u, 1)
        u = u + heat.RATE * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u)
    assert_same(plate, u)


@check
def the_training_example():
    """It goes on from the checkpoint of the job before, which had another size."""
    path = folder / "spirals.safetensors"
    steps = 4 + (int(nn.load(path)["1.step"]) if path.exists() else 0)
    found = data_parallel.main(["--steps", str(steps), "--checkpoint", str(path)])
    fs.random.seed(0)
    model, optimizer = data_parallel.network(), fs.optim.Adam(0.01)
    state = optimizer.init(model)
    for step in range(steps):
        grads = fs.grad(data_parallel.loss)(model, *fs.to_device(data_parallel.spirals(step), world.device))
        model, state = optimizer.update(model, grads, state)
    assert_trees_close(found, model, 1e-3)
    assert_trees_close(nn.load(path, (model, state)), (model, state), 1e-3)


for name in sys.argv[2:] or CHECKS:
    start = time.monotonic()
    CHECKS[name]()
    if rank == 0:
        print(f"passed {name} in {time.monotonic() - start:.1f} s", flush=True)
print(f"rank {rank} of {size} is done", flush=True)
