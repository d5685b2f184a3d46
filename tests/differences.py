"""The reference for derivatives."""

import numpy as np

STEP = 1e-6


def central_difference(f, points, directions):
    """The derivative of `f(*points)` as each point moves along its direction."""
    ahead, behind = [[x + t * v for x, v in zip(points, directions, strict=True)] for t in (STEP, -STEP)]
    return (f(*ahead) - f(*behind)) / (2 * STEP)


def numeric_gradient(f, x):
    """The derivative of the scalar `f(x)` in each element of `x`."""
    units = np.eye(x.size).reshape(x.size, *x.shape)
    return np.reshape([central_difference(f, [x], [unit]) for unit in units], x.shape)
