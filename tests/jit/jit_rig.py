"""Inputs for jitted functions, and a count of their recordings."""

import numpy as np

import fusile as fs


def ramp(*shape, start=0):
    return np.arange(start, start + np.prod(shape), dtype=np.float32).reshape(shape)


def counted(f):
    """`f` jitted, with the number of times that its Python has run as `.runs`."""

    def wrapper(*args, **kwargs):
        jitted.runs += 1
        return f(*args, **kwargs)

    jitted = fs.jit(wrapper)
    jitted.runs = 0
    return jitted


@fs.jit
def double(x):
    """Twice x."""
    return x * 2
