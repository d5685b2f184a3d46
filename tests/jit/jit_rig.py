"""Inputs for jitted functions, and a count of their recordings."""

import sys

import numpy as np

import fusile as fs


def ramp(*shape, start=0):
    return np.arange(start, start + np.prod(shape), dtype=np.float32).reshape(shape)


class counted:
    """`f` jitted, with the number of times that its Python has run as `.runs`.

    A counter within the function would be an effect, so a profile hook does the counting.
    """

    def __init__(self, f):
        self.jitted, self.code, self.runs = fs.jit(f), getattr(f, "__func__", f).__code__, 0

    def __call__(self, *args, **kwargs):
        before = sys.getprofile()
        sys.setprofile(self.count)
        try:
            return self.jitted(*args, **kwargs)
        finally:
            sys.setprofile(before)

    def count(self, frame, event, arg):
        self.runs += event == "call" and frame.f_code is self.code


@fs.jit
def double(x):
    """Twice x."""
    return x * 2
