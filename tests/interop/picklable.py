"""One of each kind of thing that can be pickled, and what each should do once it is loaded.

`python -m picklable FILE` stores their pickles, beside what they did, for all later releases to read.
Old pickles name the functions and classes of this module, so those keep their names.
"""

import dataclasses
import functools
import gzip
import importlib
import inspect
import pickle
import sys

import numpy as np

import fusile as fs
from fusile import nn, optim

PUBLIC = [
    "",
    ".aio",
    ".fft",
    ".lib.stride_tricks",
    ".linalg",
    ".nn",
    ".optim",
    ".random",
    ".scipy.special",
    ".simt",
    ".tree",
]
DTYPES = "bool int8 uint8 int16 int32 uint64 int64 float16 bfloat16 float32 float64 complex64 complex128"
ACTIVATIONS = "relu leaky_relu elu gelu silu sigmoid softplus softmax log_softmax"


def numbers(*shape):
    return fs.asarray(np.sin(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape))


def doubled(x):
    return 2 * x


def fill(x):
    x[fs.simt.global_id()] = 7


def forward(x):
    return 2 * x, None


def backward(_, g):
    return (-g,)


class EveryLayer(nn.Module):
    def __init__(self):
        self.images = nn.Chain(
            nn.Conv(1, 2, (2, 2), nn.relu, padding="same", rng=0),
            nn.BatchNorm(2),
            nn.MaxPool((2, 2)),
            nn.AvgPool((2, 2)),
            nn.Flatten(),
            nn.Dropout(0.5, rng=1),
            nn.Dense(2, 2, fs.tanh, rng=2),
        )
        self.table, self.lstm = nn.Embedding(3, 2, rng=3), nn.LSTM(2, 2, rng=4)
        self.words = nn.Chain(nn.MultiHeadAttention(2, 1, rng=5), nn.RMSNorm(2), nn.LayerNorm(2))
        self.activations = [getattr(nn, name) for name in ACTIVATIONS.split()]
        self.activations.append(functools.partial(nn.gelu, approximate=True))
        self.idle = nn.Dropout(0)

    def __call__(self, x):
        words = self.words(self.lstm(self.table(np.array([0, 2, 1])))[0])
        y = self.idle(self.images(numbers(3, 1, 4, 4)) + words + x)
        return fs.stack([f(y) for f in self.activations])


def tied():
    model = nn.Chain(nn.Dense(2, 2, rng=0), nn.BatchNorm(2), nn.Dense(2, 2, bias=False, rng=1))
    model[2].weight = model[0].weight
    return model


def run_of(optimizer, dtype=fs.float32):
    model = nn.Dense(2, 2, dtype=dtype, rng=0)
    return optimizer, *optimizer.update(model, model, optimizer.init(model))


def used(rng):
    rng.random(2), rng.spawn(2)
    return rng


def caught(error, f):
    try:
        fs.synchronize(f())
    except error as found:
        return found


def public_names():
    modules = [importlib.import_module(f"fusile{path}") for path in PUBLIC]
    found = {(module.__name__, name): getattr(module, name) for module in modules for name in module.__all__}
    named = {key: x for key, x in found.items() if callable(x) and not inspect.ismethod(x)}
    return named | {("fusile", "__array_namespace_info__"): fs.__array_namespace_info__}


def objects():
    grid, square = np.arange(6).reshape(2, 3), numbers(2, 2) + 2 * fs.eye(2, dtype=fs.float32)
    reversal = fs.custom_vjp(doubled)
    reversal.defvjp(forward, backward)
    flat = numbers(2, 2).flat
    next(flat)
    return {
        "array dtypes": [fs.asarray(grid.astype(getattr(fs, name))) for name in DTYPES.split()],
        "array views": [square.T, square[::-1, 1], square[0, 1], square[0, 1, ...], square[:0], square * 2],
        "array results": [
            *[getattr(fs.linalg, name)(square) for name in ("eig", "eigh", "qr", "svd", "slogdet")],
            *[f(fs.asarray([2, 1, 2])) for f in (fs.unique_all, fs.unique_counts, fs.unique_inverse)],
        ],
        "generator": used(fs.random.default_rng([1, 2**70])),
        "generator spawned": fs.random.default_rng(2).spawn(3)[2],
        "generator older": used(fs.random.RandomState(3)),
        "method": used(fs.random.default_rng(4)).random,
        "method of an array": square.sum,
        "model of every layer": EveryLayer(),
        "model tied": tied(),
        "model frozen": nn.freeze(tied()),
        "model for inference": nn.inference_mode(tied()),
        "run SGD": run_of(optim.SGD(optim.linear_decay(0.1, 9, warmup=1), 0.9, nesterov=True)),
        "run Adam": run_of(optim.Adam(optim.exponential_decay(0.1, 2, 0.5, staircase=True)), fs.bfloat16),
        "run AdamW": run_of(optim.AdamW(optim.cosine_decay(0.1, 9, final=0.01), weight_decay=0.1)),
        "function ufunc": fs.tanh,
        "function of a ufunc": fs.add.reduce,
        "function jitted": fs.jit(doubled),
        "function elementwise": fs.elementwise(doubled, bounds_check=False),
        "function with a rule": reversal,
        "function polynomial": fs.poly1d([1.0, 2.0, 3.0], variable="t"),
        "kernel": fs.kernel(fill),
        "grids": [fs.mgrid, fs.ogrid, fs.r_, fs.c_],
        "flat": flat,
        "device": fs.device("cpu"),
        "stream": fs.Stream(),
        "statistics": dataclasses.replace(fs.memory_stats(), used=1, cached=2, peak=3),
        "namespace": fs.__array_namespace_info__(),
        "errors": [
            fs.KernelError("failed", "file.py", 3),
            caught(IndexError, lambda: square[fs.asarray([5])]),
            caught(ValueError, lambda: fs.kernel(fill)(fs.zeros(3), size=3, group=2)),
            *[error("text") for error in (fs.CompileError, fs.DeviceError, fs.OutOfMemoryError)],
        ],
    }


def behavior(name, x):
    """What the object of that name holds and does, as lists of Python's own values."""
    data = numbers(3, 2)
    match name.split()[0]:
        case "array":
            seen = [x, [getattr(part, "_fields", None) for part in x]]
        case "generator":
            seen = [type(x).__name__, x.random(2), x.spawn(1)[0].random(2)]
        case "method":
            seen = x()
        case "model":
            grads = fs.grad(lambda m: (m(data) * data).sum())(x) if len(vars(x)) < 5 else None
            arrays = [leaf for leaf in fs.tree.leaves(x) if isinstance(leaf, fs.Array)]
            seen = [x(data), grads, arrays, len(set(map(id, arrays)))]
        case "run":
            optimizer, model, state = x
            seen = optimizer.update(model, model, state)
        case "function":
            seen = [x(data), fs.grad(lambda a: x(a).sum())(data)]
        case "kernel":
            x(data[0], size=1)
            seen = data
        case "grids":
            seen = [grid[0:2, 1:3] for grid in x]
        case "flat":
            seen = list(x)
        case "device":
            seen = x is fs.device("cpu")
        case "stream":
            with x:
                seen = [fs.current_stream() is x, fs.to_numpy(data + 1)]
        case "statistics":
            seen = [x.used, x.cached, x.peak]
        case "namespace":
            seen = x.capabilities()["boolean indexing"]
        case "errors":
            seen = [(type(error).__name__, getattr(error, "lineno", None) is None) for error in x]
    return [_plain(leaf) for leaf in fs.tree.leaves(fs.to_numpy(seen)) if not callable(leaf)]


def _plain(leaf):
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.name, leaf.shape, leaf.astype(complex).ravel().tolist()
    return leaf if isinstance(leaf, int | float | str | None) else type(leaf).__name__


if __name__ == "__main__":
    import picklable  # or the pickles would name `__main__`

    with fs.default_device("cpu"):
        stored = {"names": {key: pickle.dumps(x) for key, x in picklable.public_names().items()}}
        for name, x in picklable.objects().items():
            stored[name] = [pickle.dumps(x, protocol) for protocol in (2, 4, 5)], behavior(name, x)
    with gzip.open(sys.argv[1], "wb") as file:
        pickle.dump(stored, file)
