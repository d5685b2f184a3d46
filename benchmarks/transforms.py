"""vmap, Hessians, loops and checkpointing, beside `torch.func`, `jax.jit` and the plain function.

    python benchmarks/transforms.py [--small] [--no-jax] [row ...]

Times are in ms. It fails if a result differs from the first of its row.
"""

import argparse
import sys
from functools import partial

import harness
import numpy as np
import torch

import fusile as fs
from fusile import nn

ON_GPU = not fs.device(None).name.startswith("cpu")
TORCH_DEVICE = "cuda" if ON_GPU else "cpu"


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def with_fusile(f, *hosts):
    arrays = fs.to_device(hosts, fs.device(None))

    def call():
        fs.eval(result := f(*arrays))
        return result

    return call, fs.synchronize, fs.to_numpy


def with_torch(f, *hosts):
    tensors = fs.tree.map(partial(torch.tensor, device=TORCH_DEVICE), hosts)
    return (
        partial(f, *tensors),
        lambda _: ON_GPU and torch.cuda.synchronize(),
        partial(fs.tree.map, lambda x: x.cpu().numpy()),
    )


def with_jax(jax, f, *hosts):
    return partial(jax.jit(f), *jax.device_put(hosts)), jax.block_until_ready, jax.device_get


def batched_by_hand(jax, shrink):
    model = nn.Chain(nn.Dense(1024, 1024, nn.gelu), nn.LayerNorm(1024), nn.Dense(1024, 1024), nn.softmax)
    x = normal(4096 // shrink, 1024)
    return {"by hand": with_fusile(model, x), "vmap": with_fusile(fs.vmap(model), x)}


def example_gradients(jax, shrink):
    """Two convolutions of stride 2 and a dense layer, on images of 28 by 28."""
    weights = [normal(16, 1, 3, 3) / 3, normal(32, 16, 3, 3) / 12, normal(32 * 6 * 6, 10) / 34]
    given = weights, normal(256 // shrink, 1, 1, 28, 28), normal(256 // shrink, 10)
    layers = {n_in: nn.Conv(n_in, n_out, (3, 3), stride=2, bias=False) for n_in, n_out in [(1, 16), (16, 32)]}

    def convolve(x, weight):
        layer = fs.tree.map(lambda leaf: weight if type(leaf) is fs.Array else leaf, layers[weight.shape[1]])
        return layer(x)

    def slopes(transforms, tanh, convolve):
        def loss(weights, x, y):
            for weight in weights[:2]:
                x = tanh(convolve(x, weight))
            return ((x.reshape(-1) @ weights[2] - y) ** 2).sum()

        return transforms.vmap(transforms.grad(loss), (None, 0, 0))

    ours = slopes(fs, fs.tanh, convolve)
    theirs = slopes(torch.func, torch.tanh, partial(torch.nn.functional.conv2d, stride=2))
    ways = {"torch.func": with_torch(theirs, *given), "Fusile": with_fusile(ours, *given)}
    ways["fs.jit"] = with_fusile(fs.jit(ours), *given)
    if jax:
        strided = partial(jax.lax.conv, window_strides=(2, 2), padding="VALID")
        ways["jax.jit"] = with_jax(jax, slopes(jax, jax.numpy.tanh, strided), *given)
    return ways


def pair_hessian(jax, shrink):
    def energy(points):
        squares = ((points[:, None] - points) ** 2).sum(-1) + 1
        return (1 / squares**2 - 1 / squares).sum()

    points = 3 * normal(300 // shrink, 3)
    ways = {"torch.func": with_torch(torch.func.hessian(energy), points)}
    ways |= {"Fusile": with_fusile(fs.hessian(energy), points)}
    ways |= {"fs.jit": with_fusile(fs.jit(fs.hessian(energy)), points)}
    return ways | ({"jax.jit": with_jax(jax, jax.hessian(energy), points)} if jax else {})


def adaptive_solver(jax, shrink):
    """1,024 damped pendulums, each in about 150 steps of its own, by the method of Bogacki and Shampine."""

    def flow(xp, vmap, while_loop, tolerance=1e-5):
        def f(y):
            return xp.stack([y[1], -xp.sin(y[0]) - 0.2 * y[1]])

        def attempt(state):
            y, slope, left, h = state
            h = xp.minimum(h, left)
            second = f(y + h / 2 * slope)
            third = f(y + 3 * h / 4 * second)
            ahead = y + h * (2 * slope + 3 * second + 4 * third) / 9
            last = f(ahead)
            error = h * abs(-5 * slope + 6 * second + 8 * third - 9 * last).max() / 72
            pairs = zip((y, slope, left), (ahead, last, left - h), strict=True)
            kept = [xp.where(error > tolerance, old, new) for old, new in pairs]
            return *kept, h * xp.clip(0.9 * xp.cbrt(tolerance / error), 0.2, 5)

        return vmap(lambda y, time: while_loop(lambda s: s[2] > 0, attempt, (y, f(y), time, time / 4))[0])

    starts = np.tanh(normal(1024 // shrink, 2))
    given, ours = (starts, np.full(len(starts), 10, np.float32)), flow(fs, fs.vmap, fs.while_loop)
    ways = {"Fusile": with_fusile(ours, *given), "fs.jit": with_fusile(fs.jit(ours), *given)}
    if jax:
        ways["jax.jit"] = with_jax(jax, flow(jax.numpy, jax.vmap, jax.lax.while_loop), *given)
    return ways


def checkpointing(jax, shrink):
    """The gradient of 12 transformer blocks of width 512, on 16 texts of 512 tokens."""
    width = 512 // shrink
    blocks = [
        [
            nn.Chain(nn.LayerNorm(width), nn.MultiHeadAttention(width, 8)),
            nn.Chain(nn.LayerNorm(width), nn.Dense(width, 4 * width, nn.gelu), nn.Dense(4 * width, width)),
        ]
        for _ in range(12)
    ]

    def block(parts, x):
        for part in parts:
            x = x + part(x)
        return x

    def first_slope(block, x):
        def loss(blocks, x):
            for parts in blocks:
                x = block(parts, x)
            return (x**2).mean()

        fs.eval(grads := fs.grad(loss)(blocks, x))
        return grads[0][0].layers[0].weight

    x = normal(16 // shrink, 512 // shrink, width)
    return {
        "plain": with_fusile(partial(first_slope, block), x),
        "checkpoint": with_fusile(partial(first_slope, fs.checkpoint(block)), x),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--small", action="store_true", help="a quarter of each size, for a CPU")
    parser.add_argument("--no-jax", action="store_true")
    parser.add_argument("rows", nargs="*", help="the names of those to run, if not all")
    options, jax, wrong = parser.parse_args(), None, False
    torch.backends.cudnn.allow_tf32 = False
    if not options.no_jax:
        import jax

        jax.config.update("jax_default_matmul_precision", "highest")
    for row in batched_by_hand, example_gradients, pair_hessian, adaptive_solver, checkpointing:
        if options.rows and row.__name__ not in options.rows:
            continue
        expected = None
        for name, (call, wait, to_host) in row(jax, 4 if options.small else 1).items():
            found = fs.tree.leaves(to_host(call()))
            seconds = harness.seconds_per_call(call, wait, calls=3, rounds=5)
            before = fs.memory_stats(reset_peak=True).used
            wait(call())
            peak, expected = fs.memory_stats().peak - before, expected or found
            agrees = all(
                np.linalg.norm(a - b) < 1e-3 * np.linalg.norm(b) for a, b in zip(found, expected, strict=True)
            )
            wrong |= not agrees
            notes = f"{peak / 1e6:8.0f} MB" * bool(peak) + "  WRONG" * (not agrees)
            print(f"{row.__name__:<20}{name:<12}{1e3 * seconds:9.2f}{notes}", flush=True)
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
