"""A training run with every kind of state. `python -m resumable FILE...` finishes the saved ones."""

import sys
from pathlib import Path

import numpy as np

import fusile as fs
from fusile import nn, optim

STEPS = 6


def train(path, *, until, jit, seed):
    """Goes on from the checkpoint, if there is one, and leaves one. `seed` matters only to a new run."""
    fs.random.seed(seed)
    own = fs.random.default_rng(seed)
    model = nn.Chain(
        nn.Dense(4, 4), nn.BatchNorm(4), nn.Dropout(0.3), nn.Dropout(0.3, rng=own), nn.Dropout(0.3, rng=own)
    )
    optimizer = optim.Adam(optim.cosine_decay(0.1, STEPS, warmup=2))
    run = {"model": model, "state": optimizer.init(model), "data": np.random.default_rng(seed)}
    run["random"] = fs.random.get_state()
    if path.exists():
        run = nn.load(path, run)
    model, state, data, generator = run.values()
    fs.random.set_state(generator)

    def step(model, state, x):
        return optimizer.update(model, fs.grad(lambda m: nn.mse_loss(m(x), x))(model), state)

    step = fs.jit(step) if jit else step
    for _ in range(int(state.step), until):
        model, state = step(model, state, fs.asarray(data.random((8, 4), np.float32)))
    nn.save(path, {"model": model, "state": state, "data": data, "random": fs.random.get_state()})


if __name__ == "__main__":
    for name in sys.argv[1:]:
        train(Path(name), until=STEPS, jit=name.endswith("jit"), seed=99)
