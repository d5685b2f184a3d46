"""Learns the equation of a damped pendulum from where its swings begin and end.

The solver is written for one trajectory. Under `fs.vmap` each chooses steps of its own. `fs.jit` records one
step for all, and leaves the loop to the device. `fs.grad` runs it step by step, to go back through them.
"""

import argparse

import fusile as fs
from fusile import nn


def pendulum(y):
    angle, speed = y
    return fs.stack([speed, -fs.sin(angle) - 0.2 * speed])


def solve(f, y, duration, tolerance=1e-3):
    """Where y' = f(y) leads in that time, by the method of Bogacki and Shampine."""

    def attempt(state):
        y, slope, left, h = state
        h = fs.minimum(h, left)
        second = f(y + h / 2 * slope)
        third = f(y + 3 * h / 4 * second)
        ahead = y + h * (2 * slope + 3 * second + 4 * third) / 9
        last = f(ahead)

        # The choice of steps is no part of the equation, so it gets no gradient.
        error = fs.stop_gradient(h * abs(-5 * slope + 6 * second + 8 * third - 9 * last).max() / 72)
        y, slope, left = fs.tree.map(
            lambda new, old: fs.where(error > tolerance, old, new), (ahead, last, left - h), (y, slope, left)
        )
        return y, slope, left, h * fs.clip(0.9 * fs.cbrt(tolerance / error), 0.2, 5)

    return fs.while_loop(lambda state: state[2] > 0, attempt, (y, f(y), duration, duration / 4))[0]


@fs.jit
def flow(f, starts, durations):
    return fs.vmap(solve, in_axes=(None, 0, 0))(f, starts, durations)


def swings(count):
    starts = 4 * fs.random.random((count, 2), fs.float32) - 2
    durations = 0.5 + fs.random.random(count, fs.float32)
    return starts, durations, flow(pendulum, starts, durations)


def loss(model, starts, durations, ends):
    return nn.mse_loss(flow(model, starts, durations), ends)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args(argv)

    fs.random.seed(0)
    seen, unseen = swings(128), swings(128)
    model = nn.Chain(nn.Dense(2, 32, fs.tanh), nn.Dense(32, 2))
    optimizer = fs.optim.Adam(fs.optim.cosine_decay(5e-2, args.steps))
    state = optimizer.init(model)

    print(f"held-out error at first: {float(loss(model, *unseen)):.5f}")
    for _ in range(args.steps):
        model, state = optimizer.update(model, fs.grad(loss)(model, *seen), state)
    print(f"held-out error at last: {float(loss(model, *unseen)):.5f}")


if __name__ == "__main__":
    main()
