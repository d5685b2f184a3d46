"""The arithmetic of sizes, on the host: dividing them into blocks, and rounding them to powers of two."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


def power_above(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def power_below(n: int) -> int:
    """The greatest power of two that is at most `n`, or 1."""
    return 1 << max(n.bit_length() - 1, 0)


def log2(power: int) -> int:
    return power.bit_length() - 1
