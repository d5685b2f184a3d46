"""A second table of workloads, in the shapes that real data has and benchmarks tend to avoid.

A case is (function, input shapes, fewest floats moved, differentiated arguments, dtype).
"""

from workloads import axpy, bmm, gelu, layernorm, mse, softmax, transpose_add


def shifted(xp, a, b):
    return a[1:-2] * b[3:] + a[2:-1]


def add_bias(xp, x, b):
    return xp.tanh(x + b)


def sum_rows(xp, x):
    return xp.sum(x, axis=-1)


def max_first(xp, x):
    return xp.max(x, axis=0)


def sum_middle(xp, x):
    return xp.sum(x * x, axis=1)


def standardize(xp, x):
    d = x - xp.mean(x, axis=0, keepdims=True)
    return d / xp.sqrt(xp.mean(d * d, axis=0, keepdims=True) + 1e-5)


def stencil3(xp, u):
    sides = u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1] + u[1:-1, :-2, 1:-1] + u[1:-1, 2:, 1:-1]
    return sides + u[1:-1, 1:-1, :-2] + u[1:-1, 1:-1, 2:] - 6 * u[1:-1, 1:-1, 1:-1]


def softmax_loss(xp, x, w):
    return xp.sum(softmax(xp, x) * w)


def layernorm_loss(xp, x, g, b, w):
    return xp.sum(layernorm(xp, x, g, b) * w)


def cases(shrink=1):
    n = (1 << 26) // shrink
    prime = {1: 67_108_859, 8: 8_388_593}.get(shrink, n - 1)
    odd, rows, side = (n // 4099, 4099), (n // 1024, 1024), round(n ** (1 / 3))
    table = {
        "axpy_prime": (axpy, [(prime,)] * 3, 4 * n),
        "mse_prime": (mse, [(prime,)] * 2, 2 * n),
        "misaligned": (shifted, [(n,)] * 2, 3 * n),
        "bias_odd": (add_bias, [odd, odd[1:]], 2 * n),
        "transpose_odd": (transpose_add, [odd, odd[::-1]], 3 * n),
        "softmax_10": (softmax, [(n // 10, 10)], 2 * n),
        "softmax_odd": (softmax, [odd], 2 * n),
        "softmax_50257": (softmax, [(n // 50257, 50257)], 2 * n),
        "softmax_long": (softmax, [(4, n // 4)], 2 * n),
        "layernorm_768": (layernorm, [(n // 768, 768), (768,), (768,)], 2 * n),
        "sum_rows_3": (sum_rows, [(n // 3, 3)], 4 * n // 3),
        "sum_rows_100": (sum_rows, [(n // 100, 100)], n),
        "max_first": (max_first, [(n // 37, 37)], n),
        "sum_middle": (sum_middle, [(n // 131072, 512, 256)], n),
        "standardize": (standardize, [rows], 2 * n),
        "stencil_3d": (stencil3, [(side,) * 3], 2 * n),
        "bmm_7x5": (bmm, [(n // 64, 7, 5), (n // 64, 5, 7)], 119 * n // 64),
        "matvec": (bmm, [(n // 8192, 8192), (8192,)], n),
    }
    return {name: (*case, 0, "float32") for name, case in table.items()} | {
        "gelu_half": (gelu, [(n,)], n, 0, "float16"),
        "softmax_half": (softmax, [rows], n, 0, "float16"),
        "softmax_grad": (softmax_loss, [rows, rows], 3 * n, 1, "float32"),
        "layernorm_grad": (layernorm_loss, [rows, (1024,), (1024,), rows], 3 * n, 3, "float32"),
    }
