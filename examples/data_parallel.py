"""Trains one classifier on all ranks. Each takes a share of every batch, and of the optimizer's state.

    mpiexec -n 2 python examples/data_parallel.py --checkpoint spirals.safetensors

A run that is stopped goes on from its checkpoint, on any number of ranks that divides the batch.
"""

import argparse
from pathlib import Path

import numpy as np

import fusile as fs
from fusile import nn

BATCH, ARMS = 192, 3


def spirals(step):
    """The whole batch of a step, which is the same on every rank."""
    rng = np.random.default_rng(step)
    arms, radii = rng.integers(ARMS, size=BATCH), rng.uniform(0.1, 1, BATCH)
    angles = 2 * np.pi * arms / ARMS + 5 * radii + rng.normal(0, 0.15, BATCH)
    return np.float32(radii * [np.cos(angles), np.sin(angles)]).T, arms


def network():
    return nn.Chain(nn.Dense(2, 64, fs.tanh), nn.Dense(64, 64, fs.tanh), nn.Dense(64, ARMS))


def loss(model, points, arms):
    return nn.cross_entropy(model(points), arms)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--checkpoint", type=Path)
    args = parser.parse_args(argv)

    world = fs.distributed.init()
    if BATCH % world.size:
        parser.error(f"{world.size} ranks cannot have equal shares of a batch of {BATCH}")
    fs.random.seed(world.rank)
    model = world.broadcast(network())
    optimizer = fs.distributed.SplitOptimizer(fs.optim.Adam(0.01), world)
    state = optimizer.init(model)
    if args.checkpoint and args.checkpoint.exists():
        model, state = world.load(args.checkpoint, (model, state))

    @fs.jit
    def train(model, state, points, arms):
        value, grads = fs.value_and_grad(world.data_parallel(loss))(model, points, arms)
        return value, *optimizer.update(model, grads, state)

    for step in range(int(state.step), args.steps):
        share = [fs.asarray(x[world.rank :: world.size]) for x in spirals(step)]
        value, model, state = train(model, state, *share)
        if (step + 1) % 100 == 0 or step + 1 == args.steps:
            mean = world.all_reduce(value, "mean")  # all ranks call it, though only one prints
            if world.rank == 0:
                print(f"step {step + 1}: loss {float(mean):.4f}")
            if args.checkpoint:
                world.save(args.checkpoint, (model, state))
    return model


if __name__ == "__main__":
    main()
