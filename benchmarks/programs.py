"""Whole programs of many small operations, with no decorator, beside PyTorch eager.

Their arrays are so small that the host's work is what counts. Both libraries take the same steps from the
same numbers, each step is launched, and the last results are compared. A time is the best of several rounds.
"""

import argparse
import itertools
import math
import statistics
import time
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F

import fusile as fs
from fusile import nn


def with_fusile(device):
    return SimpleNamespace(
        xp=fs,
        array=lambda host: fs.asarray(host, device=device),
        norm=lambda size: fs.to_device(nn.LayerNorm(size), device),
        gelu=nn.gelu,
        sigmoid=nn.sigmoid,
        attention=nn.attention,
        launch=fs.eval,
        trainer=fusile_trainer,
    )


def with_torch(device):
    return SimpleNamespace(
        xp=torch,
        array=lambda host: torch.tensor(host, device=device),
        norm=lambda size: torch.nn.LayerNorm(size, device=device).requires_grad_(False),
        gelu=F.gelu,
        sigmoid=torch.sigmoid,
        attention=F.scaled_dot_product_attention,
        launch=lambda result: None,
        trainer=torch_trainer,
    )


def weights(rng, *shape):
    return rng.standard_normal(shape, np.float32) / math.sqrt(shape[0])


def fusile_trainer(matrices):
    model = fs.to_device(nn.Chain(*[nn.Dense(*w.shape, nn.relu) for w in matrices]), matrices[0].device)
    for layer, w in zip(model, matrices, strict=True):
        layer.weight = w
    optimizer = fs.optim.Adam(1e-3)
    state, gradient = optimizer.init(model), fs.value_and_grad(lambda m, x, y: nn.cross_entropy(m(x), y))

    def step(x, y):
        nonlocal model, state
        loss, grads = gradient(model, x, y)
        model, state = optimizer.update(model, grads, state)
        return loss

    return step


def torch_trainer(matrices):
    layers = [(w.T.clone().requires_grad_(), torch.zeros_like(w[0], requires_grad=True)) for w in matrices]
    optimizer = torch.optim.Adam(itertools.chain(*layers), 1e-3)

    def step(x, y):
        optimizer.zero_grad()
        for w, b in layers:
            x = F.relu(F.linear(x, w, b))
        loss = F.cross_entropy(x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def decoding(lib, rng, grows, width=64, heads=4, room=512):
    """A token through six blocks. The cache is read up to the position, or whole under a mask."""
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    blocks = [[lib.array(weights(rng, *shape)) for shape in shapes] for _ in range(6)]
    caches = [lib.array(np.zeros((2, heads, room, width // heads), np.float32)) for _ in blocks]
    table, places, norm = lib.array(weights(rng, 100, width)), lib.array(np.arange(room)), lib.norm(width)
    token = 1
    for at in itertools.cycle(range(room)):
        x, seen, mask = table[token][None], at + 1 if grows else room, None if grows else places[None] <= at
        for (into, out, up, down), cache in zip(blocks, caches, strict=True):
            parts = (norm(x) @ into).reshape(3, heads, 1, -1)
            cache[:, :, at : at + 1] = parts[1:]
            x = x + lib.attention(parts[0], cache[0, :, :seen], cache[1, :, :seen], mask).reshape(1, -1) @ out
            x = x + lib.gelu(norm(x) @ up) @ down
        token = int((norm(x) @ table.T).argmax())
        yield x


def training(lib, rng, batches):
    """A step of Adam on four dense layers."""
    step = lib.trainer([lib.array(weights(rng, 32, 32)) for _ in range(4)])
    x, y = lib.array(weights(rng, 1000, 32)), lib.array(rng.integers(0, 32, 1000))
    for batch in itertools.cycle(batches):
        yield step(x[:batch], y[:batch])


def relaxation(lib, rng):
    """A Jacobi sweep, and a condition on each edge."""
    u, source = (lib.array(weights(rng, 32, 32)) for _ in range(2))
    while True:
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) - source[1:-1, 1:-1]
        u[0], u[-1] = u[1], 0
        u[:, 0], u[:, -1] = u[:, 1], u[:, -2]
        yield u


def substitution(lib, rng, n=48):
    """A triangular system, row by row."""
    a = lib.array(np.tril(weights(rng, n, n)) + 3 * np.eye(n, dtype=np.float32))
    b, x = (lib.array(weights(rng, n)) for _ in range(2))
    while True:
        for row in range(1, n):
            x[row] = (b[row] - a[row, :row] @ x[:row]) / a[row, row]
        yield x


def ragged(lib, rng):
    """A weighted mean over a batch whose size never repeats."""
    data, w = lib.array(weights(rng, 4000, 4)), lib.array(weights(rng, 4, 32))
    for count in itertools.count(20):
        x = 0.5 * data[:count]
        shares = lib.xp.exp(x - x.mean(0))
        yield (x * (shares / shares.sum(0))).sum(0) @ w


def recurrence(lib, rng, size=32):
    """A gated recurrent cell over ten inputs."""
    inputs, w, u = (lib.array(weights(rng, *shape)) for shape in [(10, 8, size), *[(size, 2 * size)] * 2])
    h = inputs[0]
    while True:
        for x in inputs:
            both = x @ w + h @ u
            keep = lib.sigmoid(both[:, :size])
            h = keep * h + (1 - keep) * lib.xp.tanh(both[:, size:])
        yield h


def conjugate_gradients(lib, rng, n=100):
    """Five iterations, each with a test on the host."""
    root = weights(rng, n, n)
    a, b = lib.array(root @ root.T + np.eye(n, dtype=np.float32)), lib.array(weights(rng, n))
    while True:
        x, residual, direction, error = 0 * b, b, b, b @ b
        for _ in range(5):
            image = a @ direction
            length = error / (direction @ image)
            x, residual = x + length * direction, residual - length * image
            error, before = residual @ residual, error
            if error < 1e-12:
                break
            direction = residual + error / before * direction
        yield x


#: A program, what else it takes, and the steps in a round.
PROGRAMS = {
    "decode": (decoding, [False], 40),
    "decode, growing cache": (decoding, [True], 40),
    "train": (training, [[16]], 60),
    "train, ragged batches": (training, [range(20, 1000, 3)], 30),
    "relax": (relaxation, [], 300),
    "substitute": (substitution, [], 10),
    "ragged": (ragged, [], 100),
    "recurrent cell": (recurrence, [], 40),
    "conjugate gradients": (conjugate_gradients, [], 40),
}


def measure(name, libraries, rounds):
    """Each library's best time for a step."""
    program, arguments, steps = PROGRAMS[name]
    runs = [program(lib, np.random.default_rng(0), *arguments) for lib in libraries]
    best, sizes = [math.inf] * len(runs), [0.0] * len(runs)
    for _, (number, run) in itertools.product(range(rounds), enumerate(runs)):
        start = time.perf_counter()
        for result in itertools.islice(run, steps):
            libraries[number].launch(result)
        sizes[number] = float(abs(result).sum())
        best[number] = min(best[number], (time.perf_counter() - start) / steps)
    np.testing.assert_allclose(*sizes, rtol=0.05, err_msg=name)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", help="by default all of them")
    parser.add_argument("--device", default=fs.device(None).name)
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    torch.set_num_threads(1)  # its threads only cost time at these sizes
    libraries, ratios = [with_fusile(options.device), with_torch(options.device)], []
    print("| program | Fusile | PyTorch | ratio |\n|---|--:|--:|--:|")
    for name in options.programs or PROGRAMS:
        ours, theirs = measure(name, libraries, options.rounds)
        ratios.append(ours / theirs)
        print(f"| {name} | {ours * 1e6:,.0f} | {theirs * 1e6:,.0f} | {ratios[-1]:.2f} |", flush=True)
    print(
        f"\nThe geometric mean is {statistics.geometric_mean(ratios):.2f}, in µs a step on {options.device}."
    )


if __name__ == "__main__":
    main()
