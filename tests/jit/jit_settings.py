"""A module of a user's program, with state of its own."""

rate = 1.0


def scaled(x):
    return x * rate
