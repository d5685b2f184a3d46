"""Trains a convolutional network on the handwritten digits. Stop it at any time: the next run resumes."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fusile as fs
from fusile import nn

BATCH = 64


def network():
    return nn.Chain(
        nn.Conv(1, 16, (3, 3), padding="same", bias=False),
        nn.BatchNorm(16),
        nn.relu,
        nn.Conv(16, 32, (3, 3), nn.relu, padding="same"),
        nn.MaxPool((2, 2)),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Dense(32 * 4 * 4, 10),
    )


def loss(model, images, labels):
    return nn.cross_entropy(model(images), labels)


def plot(losses, path):
    figure = Figure()
    axes = figure.add_subplot(xlabel="epoch", ylabel="training loss", yscale="log")
    axes.plot(range(1, len(losses) + 1), losses, marker="o")
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--stop-after", type=int, metavar="EPOCH")
    parser.add_argument(
        "--folder", type=Path, default=Path("convnet-run"), help="for the checkpoint and the plot"
    )
    args = parser.parse_args(argv)

    images, labels = load_digits(return_X_y=True)
    images = np.float32(images / 16).reshape(-1, 1, 8, 8)
    parts = train_test_split(images, labels, test_size=0.25, stratify=labels, random_state=0)
    images, test_images, labels, test_labels = fs.to_device(parts, fs.device(None))
    steps = len(images) // BATCH

    fs.random.seed(0)
    model = network()
    optimizer = fs.optim.AdamW(fs.optim.cosine_decay(1e-2, args.epochs * steps, warmup=steps // 2))
    state, losses = optimizer.init(model), np.full(args.epochs, np.nan, np.float32)

    args.folder.mkdir(parents=True, exist_ok=True)
    checkpoint = args.folder / "checkpoint.safetensors"

    def run():
        """All that changes from one epoch to the next. Dropout and shuffling use the default generator."""
        return {"model": model, "state": state, "losses": losses, "random": fs.random.get_state()}

    if checkpoint.exists():
        model, state, losses, generator = nn.load(checkpoint, like=run()).values()
        fs.random.set_state(generator)
        print(f"resuming after epoch {int(state.step) // steps}")

    @fs.jit
    def step(model, state, batch):
        value, grads = fs.value_and_grad(loss)(model, images[batch], labels[batch])
        return value, *optimizer.update(model, grads, state)

    for epoch in range(int(state.step) // steps, args.epochs):
        order = fs.random.permutation(len(images))
        total = 0
        for batch in order[: steps * BATCH].reshape(steps, BATCH):
            value, model, state = step(model, state, batch)
            total += value
        losses[epoch] = float(total) / steps
        nn.save(checkpoint, run())
        print(f"epoch {epoch + 1}: loss {losses[epoch]:.4f}")
        if epoch + 1 == args.stop_after:
            break

    plot(losses, args.folder / "loss.png")
    correct = int((nn.inference_mode(model)(test_images).argmax(-1) == test_labels).sum())
    print(f"held-out accuracy: {correct / len(test_labels):.1%}")


if __name__ == "__main__":
    main()
