"""Trains on the handwritten digits with a clipped gradient for each example, and noise, as DP-SGD does.

It shows the mechanics. A promise of privacy also needs an accountant, and a secure source of noise.
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fusile as fs
from fusile import nn

BATCH = 128


def loss(model, image, label):
    """Of one example."""
    return nn.cross_entropy(model(image), label)


def private_gradient(model, images, labels, limit, noise):
    """The batch's mean gradient, in which no example's has a norm above `limit`."""

    def clipped(image, label):
        return fs.optim.clip_by_global_norm(fs.grad(loss)(model, image, label), limit)

    def noisy_mean(each):
        if not isinstance(each, fs.Array):  # such as an activation function, which has no gradient
            return each
        blur = noise * limit * fs.random.standard_normal(each.shape[1:], each.dtype)
        return (each.sum(0) + blur) / len(each)

    return fs.tree.map(noisy_mean, fs.vmap(clipped)(images, labels))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--limit", type=float, default=1.0, help="on the norm of an example's gradient")
    parser.add_argument("--noise", type=float, default=1.0, help="its deviation, as a multiple of the limit")
    args = parser.parse_args(argv)

    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(np.float32(images / 16), labels, stratify=labels, random_state=0)
    images, test_images, labels, test_labels = fs.to_device(parts, fs.device(None))

    fs.random.seed(0)
    model = nn.Chain(nn.Dense(64, 32, nn.relu), nn.Dense(32, 10))
    optimizer = fs.optim.Adam(1e-2)
    state = optimizer.init(model)

    @fs.jit
    def step(model, state):
        batch = fs.random.randint(len(images), size=BATCH)
        grads = private_gradient(model, images[batch], labels[batch], args.limit, args.noise)
        return optimizer.update(model, grads, state)

    for _ in range(args.steps):
        model, state = step(model, state)

    correct = int((model(test_images).argmax(-1) == test_labels).sum())
    print(f"held-out accuracy: {correct / len(test_labels):.1%}")


if __name__ == "__main__":
    main()
