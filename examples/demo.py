"""Trains a classifier on scikit-learn's handwritten digits, then times some array code beside NumPy."""

import argparse
import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import fusile as fs
from fusile import nn

sys.path.append(str(Path(__file__).parent.parent))
from benchmarks import harness, workloads

BATCH = 64
WORKLOADS = ["axpy", "gelu", "haversine", "softmax", "layernorm", "stencil"]


def loss(model, images, labels):
    return nn.cross_entropy(model(images), labels)


def train(epochs):
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(np.float32(images / 16), labels, test_size=0.25, stratify=labels, random_state=0)
    images, test_images, labels, test_labels = fs.to_device(parts, fs.device(None))

    fs.random.seed(0)
    model = nn.Chain(nn.Dense(64, 128, nn.relu), nn.Dense(128, 10))
    optimizer = fs.optim.Adam(3e-3)
    state = optimizer.init(model)

    def step(model, state, start):
        batch = slice(start, start + BATCH)
        value, grads = fs.value_and_grad(loss)(model, images[batch], labels[batch])
        return value, *optimizer.update(model, grads, state)

    for _ in (bar := trange(epochs, desc="training", unit="epoch")):
        for start in range(0, len(images) - BATCH + 1, BATCH):
            value, model, state = step(model, state, start)
        bar.set_postfix(loss=f"{value:.4f}")

    correct = int((model(test_images).argmax(-1) == test_labels).sum())
    with fs.profile() as profile:
        fs.synchronize(step(model, state, 0))
    print(model)
    print(f"held-out accuracy: {correct / len(test_labels):.1%} ({correct} of {len(test_labels)} digits)")
    print(f"kernels a step: {len(profile.launches)} (forward, backward and Adam)")


def race(name, function, shapes):
    """Runs one function on NumPy and on Fusile, checks that they agree, and prints both times."""
    rng = np.random.default_rng(0)
    on_host = [rng.random(shape, np.float32) for shape in shapes]
    on_device = [fs.asarray(x) for x in on_host]

    def launch():
        result = function(fs, *on_device)
        fs.eval(result)
        return result

    np.testing.assert_allclose(fs.to_numpy(launch()), function(np, *on_host), rtol=1e-3, atol=1e-2)
    theirs = harness.seconds_per_call(lambda: function(np, *on_host), lambda _: None, calls=1, rounds=3)
    ours = harness.seconds_per_call(launch, fs.synchronize, calls=5, rounds=3)
    print(f"{name:<12}{on_host[0].size:>12,}{1e3 * theirs:>12.3f}{1e3 * ours:>12.3f}{theirs / ours:>10.1f}x")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--shrink", type=int, default=8, help="divides the sizes of the workloads")
    args = parser.parse_args(argv)

    print(f"device: {fs.device(None)!r}")
    train(args.epochs)
    print(f"\n{'workload':<12}{'elements':>12}{'NumPy ms':>12}{'Fusile ms':>12}{'speed-up':>11}")
    cases = workloads.cases(args.shrink)
    for name in WORKLOADS:
        function, shapes, _ = cases[name]
        race(name, function, shapes)


if __name__ == "__main__":
    main()
