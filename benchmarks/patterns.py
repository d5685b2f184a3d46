"""A third table: ways of combining arrays that the other two lack. A case is laid out as in `awkward`."""

from awkward import softmax_loss, standardize, stencil3
from workloads import bmm, layernorm, softmax, transpose_add


def trace_of_product(xp, a, b):
    return xp.sum(a * b.T)


def diagonal_of_product(xp, a, b):
    return xp.sum(a * b.T, axis=1)


def butterfly(xp, a, b):
    return xp.stack([a + b, a - b], axis=-1)


def rotary(xp, x, cos, sin):
    a, b = x[..., :32], x[..., 32:]
    return xp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def joined(xp, a, b):
    return xp.concatenate([a + 1, b * 2], axis=1)


def softmax_middle(xp, x):
    e = xp.exp(x - xp.max(x, axis=1, keepdims=True))
    return e / xp.sum(e, axis=1, keepdims=True)


def batchnorm(xp, x, g):
    d = x - xp.mean(x, axis=(0, 2, 3), keepdims=True)
    return d / xp.sqrt(xp.mean(d * d, axis=(0, 2, 3), keepdims=True) + 1e-5) * g


def pair_potential(xp, p):
    return xp.sum(1 / xp.sqrt(xp.sum((p[:, None] - p[None]) ** 2, axis=-1) + 1e-3), axis=1)


def running_totals(xp, x):
    return xp.cumsum(x, axis=1)


def cases(shrink=1):
    n = (1 << 26) // shrink
    wide, side, points = (n // 8192, 8192), round(n ** (1 / 3)), 16384 // shrink
    table = {
        "trace_product": (trace_of_product, [wide, wide[::-1]], 2 * n),
        "diag_product": (diagonal_of_product, [wide, wide[::-1]], 2 * n),
        "stack": (butterfly, [(n // 2,)] * 2, 2 * n),
        "rotary": (rotary, [(n // 65536, 1024, 64), (1024, 32), (1024, 32)], 2 * n),
        "concat_unequal": (joined, [(n // 256, 100), (n // 256, 156)], 2 * n),
        "softmax_33": (softmax, [(n // 33, 33)], 2 * n),
        "softmax_middle": (softmax_middle, [(n // 20000, 100, 200)], 2 * n),
        "layernorm_long": (layernorm, [(n // 1000003, 1000003), (1000003,), (1000003,)], 2 * n),
        "standardize_odd": (standardize, [(n // 4099, 4099)], 2 * n),
        "batchnorm": (batchnorm, [(n // 200704, 64, 56, 56), (64, 1, 1)], 2 * n),
        "skinny_matmul": (bmm, [(n // 64, 64), (64, 8)], 9 * n // 8),
        "pair_potential": (pair_potential, [(points, 3)], 4 * points),
        "cumsum_10": (running_totals, [(n // 10, 10)], 2 * n),
    }
    return {name: (*case, 0, "float32") for name, case in table.items()} | {
        "stencil_3d_half": (stencil3, [(side,) * 3], n, 0, "float16"),
        "transpose_half": (transpose_add, [wide, wide[::-1]], 3 * n // 2, 0, "float16"),
        "softmax_grad_odd": (softmax_loss, [(n // 1001, 1001)] * 2, 3 * n, 1, "float32"),
    }
