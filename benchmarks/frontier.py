"""Attention, convolution and fused products, beside the fastest of PyTorch's ways.

    python benchmarks/frontier.py [WORD ...]
    FUSILE_DEVICE=cpu python benchmarks/frontier.py [WORD ...]

It runs the rows whose names hold one of the words, and fails if a result is not PyTorch's. An NVIDIA GPU's
rows are in bfloat16 unless they say otherwise, and the CPU's in float32. Peak memory is what a call adds.
Fusile's leaves out cuDNN's workspace, which it borrows from the driver. PyTorch counts none on the CPU.
"""

import math
import sys
from functools import partial

import harness
import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusile as fs
from fusile import nn

ON_GPU = str(fs.device(None)).startswith("cuda")
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
REPEATS = {} if ON_GPU else {"calls": 2, "rounds": 5}


def normal(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def with_fusile(function, tensors, cotangent):
    *arrays, g = [None if x is None else fs.from_dlpack(x).copy() for x in (*tensors, cotangent)]
    fs.synchronize(arrays, g)

    def call():
        if g is None:
            results = [function(*arrays)]
        else:
            y, pullback = fs.vjp(function, *arrays)
            fs.eval(y)  # as PyTorch does, although a convolution's gradients do not read it
            results = pullback(g)
        fs.eval(results)
        return results

    return call


def with_torch(function, tensors, cotangent):
    if cotangent is None:
        return lambda: [function(*tensors)]
    tensors = [x.detach().requires_grad_() for x in tensors]
    return lambda: torch.autograd.grad(function(*tensors), tensors, cotangent)


def attention(*shape, backward, causal=True, dtype=DTYPE, dropout=0.0):
    def by(backend, *qkv):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*qkv, is_causal=causal, dropout_p=dropout)

    if not ON_GPU:
        ways = {"flash": SDPBackend.FLASH_ATTENTION}
    elif dtype == torch.float32:
        ways = {"efficient": SDPBackend.EFFICIENT_ATTENTION, "math": SDPBackend.MATH}
    else:
        ways = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
    *qkv, g = [normal(*shape, dtype=dtype) for _ in range(4)]
    given = qkv, g if backward else None
    theirs = {way: with_torch(partial(by, backend), *given) for way, backend in ways.items()}
    return with_fusile(partial(nn.attention, causal=causal, dropout=dropout), *given), theirs


def attention_rows(name, *shapes, **options):
    """For each shape, one without gradients and one with."""
    return {
        f"attention{name}{grad} {'x'.join(map(str, shape))}": partial(
            attention, *shape, backward=bool(grad), **options
        )
        for shape in shapes
        for grad in ("", " grad")
    }


def convolution(batch, n_in, n_out, side, size, *, backward, rank=2, **options):
    options["padding"] = size // 2
    layer = nn.Conv(n_in, n_out, (size,) * rank, bias=False, **options)
    theirs = partial(getattr(F, f"conv{rank}d"), **options)

    def ours(x, weight):
        layer.weight = weight
        return layer(x)

    tensors = [normal(batch, n_in, *[side] * rank), normal(*layer.weight.shape) / 16]
    g = torch.randn_like(theirs(*tensors))
    ways = {"channels first": with_torch(theirs, tensors, g if backward else None)}
    if rank == 2:
        *last, g_last = [x.contiguous(memory_format=torch.channels_last) for x in (*tensors, g)]
        ways["channels last"] = with_torch(theirs, last, g_last if backward else None)
    return with_fusile(ours, tensors, g if backward else None), ways


#: Channels in and out, the side of the images and that of a window, and options.
LAYERS = {
    "3x3 64x56": ((64, 64, 56, 3), {}),
    "3x3 512x7": ((512, 512, 7, 3), {}),
    "3x3/2 64x56": ((64, 128, 56, 3), {"stride": 2}),
    "7x7/2 3x224": ((3, 64, 224, 7), {"stride": 2}),
    "depthwise 96x56": ((96, 96, 56, 3), {"groups": 96}),
    "depthwise 960x7": ((960, 960, 7, 3), {"groups": 960}),
    "1-d 64x2000": ((64, 128, 2000, 5), {"rank": 1}),
    "3-d 16x24": ((16, 32, 24, 3), {"rank": 3}),
    "5x5 6x14": ((6, 16, 14, 5), {}),
}


def convolution_rows(batch):
    return {
        f"conv{grad} {layer}": partial(convolution, batch, *sizes, backward=bool(grad), **options)
        for layer, (sizes, options) in LAYERS.items()
        for grad in ("", " grad")
    }


def mlp(m, k, n):
    def ours(x, w, b, u, c):
        return x + (nn.gelu(x @ w + b, approximate=True) @ u + c)

    def theirs(x, w, b, u, c):
        return x + torch.addmm(c, F.gelu(torch.addmm(b, x, w), approximate="tanh"), u)

    given = [normal(m, k), normal(k, n) / k**0.5, normal(n), normal(n, k) / n**0.5, normal(k)], None
    return with_fusile(ours, *given), {"eager": with_torch(theirs, *given)}


def nearest(count, width, centres):
    """The elements are small integers, so that no rounding decides between two centres."""

    def both(p, c):
        return ((c * c).sum(-1) - 2 * (p @ c.T)).argmin(-1)

    given = [(8 * normal(n, width, dtype=torch.float32)).round() for n in (count, centres)], None
    by_addmm = with_torch(lambda p, c: torch.addmm((c * c).sum(-1), p, c.T, alpha=-2).argmin(-1), *given)
    return with_fusile(both, *given), {"addmm": by_addmm, "compiled": with_torch(torch.compile(both), *given)}


def quantized(m, k, n):
    """PyTorch's weights are made wide beforehand."""
    x, w, scale = normal(m, k), (30 * normal(n, k)).clamp(-127, 127).to(torch.int8), normal(n, 1)
    ours = with_fusile(lambda x, w, scale: x @ (w.astype(x.dtype) * scale).T, [x, w, scale], None)
    return ours, {"wide weights": with_torch(F.linear, [x, w.to(x.dtype) * scale], None)}


INT8_ROWS = {f"int8 weights {m}x4096x14336": partial(quantized, m, 4096, 14336) for m in (1, 4, 16)}

GPU_ROWS = {
    "attention 4x16x4096x128": partial(attention, 4, 16, 4096, 128, backward=False),
    "attention grad 4x16x4096x128": partial(attention, 4, 16, 4096, 128, backward=True),
    "attention grad 16x12x1024x64": partial(attention, 16, 12, 1024, 64, backward=True),
    **attention_rows(" dropout", (16, 12, 1024, 64), dropout=0.1),
    **attention_rows(" float32", (2, 16, 4096, 128), dtype=torch.float32),
    "conv 3x3 128x64x56": partial(convolution, 128, 64, 64, 56, 3, backward=False),
    "conv grad 3x3 128x64x56": partial(convolution, 128, 64, 64, 56, 3, backward=True),
    "conv grad 7x7/2 128x3x224": partial(convolution, 128, 3, 64, 224, 7, stride=2, backward=True),
    "conv grad depthwise 64x96x56": partial(convolution, 64, 96, 96, 56, 7, groups=96, backward=True),
    "mlp 16384x768x3072": partial(mlp, 16384, 768, 3072),
    "mlp 262144x128x512": partial(mlp, 262144, 128, 512),
    "nearest by product 1Mx64x1024 float32": partial(nearest, 1 << 20, 64, 1024),
    **INT8_ROWS,
}

CPU_ROWS = {
    **attention_rows("", (1, 12, 1024, 64), (1, 2, 4096, 128), (16, 8, 128, 32)),
    **attention_rows(" full", (8, 12, 197, 64), (1, 4, 2048, 80), (64, 4, 49, 32), causal=False),
    **convolution_rows(8),
    **INT8_ROWS,
}


def measure_fusile(call):
    seconds = harness.seconds_per_call(call, fs.synchronize, **REPEATS)
    before = fs.memory_stats(reset_peak=True).used
    results = call()
    return seconds, fs.memory_stats().peak - before, [torch.from_dlpack(x).float() for x in results]


def measure_torch(call):
    if not ON_GPU:
        seconds = harness.seconds_per_call(call, lambda _: None, **REPEATS)
        return seconds, math.nan, list(call())
    seconds = harness.seconds_per_call(call, lambda _: torch.cuda.synchronize())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = call()
    return seconds, torch.cuda.max_memory_allocated() - before, [x.float() for x in results]


def distances(found, expected):
    return [((a - b).norm() / b.norm()).item() for a, b in zip(found, expected, strict=True)]


def main(words):
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    print(f"{fs.device(None)!r}; PyTorch {torch.__version__}")
    print(f"{'':<46}{'µs':>8}{'MB':>6}{'PyTorch, µs':>13}{'MB':>6}{'ratio':>7}")
    wrong = False
    for name, make in (GPU_ROWS if ON_GPU else CPU_ROWS).items():
        if words and not any(word in name for word in words):
            continue
        ours, theirs = make()
        seconds, peak, found = measure_fusile(ours)
        peers = {way: measure_torch(call) for way, call in theirs.items()}
        way = min(peers, key=lambda way: peers[way][0])
        best, their_peak, expected = peers[way]
        errors = distances(found, expected)
        if "dropout" in name:  # our draw must lie as far from PyTorch's as another of its own does
            agrees = np.allclose(errors, distances(measure_torch(theirs[way])[2], expected), rtol=0.1)
        else:
            agrees = all(error < 0.01 for error in errors)
        wrong |= not agrees
        row = f"{name:<46}{1e6 * seconds:>8.0f}{peak / 1e6:>6.0f}{1e6 * best:>13.0f}{their_peak / 1e6:>6.0f}"
        ways = ", ".join(f"{way}: {1e6 * seconds:.0f}" for way, (seconds, *_) in peers.items())
        print(f"{row}{seconds / best:>7.2f}  {ways}{'' if agrees else '  WRONG'}", flush=True)
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
