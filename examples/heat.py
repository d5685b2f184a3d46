"""Heat spreads over a square plate whose edges are held at zero. Each rank has a band of its rows.

mpiexec -n 2 python examples/heat.py
"""

import argparse

import fusile as fs

RATE = 0.2  # diffusivity times the time step, over the square of the spacing. Above 0.25 it is unstable


def hot_spot(rows, size):
    """Those rows of the plate at the start."""
    y, x = rows[:, None] / size, fs.arange(size, dtype=fs.float32) / size
    return fs.exp(-40 * ((x - 0.4) ** 2 + (y - 0.45) ** 2))


@fs.jit
def step(world, band):
    above = world.rank - 1 if world.rank > 0 else None
    below = world.rank + 1 if world.rank + 1 < world.size else None
    # A rank with no neighbour on one side gets zeros, which are the edge's temperature.
    top = world.exchange(band[-1:], to=below, source=above)
    bottom = world.exchange(band[:1], to=above, source=below)
    u = fs.pad(fs.concat([top, band, bottom]), ((0, 0), (1, 1)))
    return band + RATE * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * band)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=int, default=384)
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args(argv)

    world = fs.distributed.init()
    height, spare = divmod(args.size, world.size)
    if spare:
        parser.error(f"{world.size} ranks cannot have equal shares of {args.size} rows")
    band = hot_spot(world.rank * height + fs.arange(height, dtype=fs.float32), args.size)
    for _ in range(args.steps):
        band = step(world, band)

    plate = world.all_gather(band).reshape(args.size, args.size)
    if world.rank == 0:
        print(f"after {args.steps} steps: mean {float(plate.mean()):.6f}, peak {float(plate.max()):.6f}")
    return plate


if __name__ == "__main__":
    main()
