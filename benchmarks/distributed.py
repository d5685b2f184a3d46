"""Collectives and data-parallel steps, beside torch.distributed on the same ranks.

    mpiexec -n 2 python benchmarks/distributed.py [--small]

On CUDA both use NCCL, and on the CPU PyTorch uses Gloo. Times are in ms, of the slowest rank. It fails if the
results differ. The last lines estimate larger jobs from the time of a step alone and the bytes that it sends.
All ranks must be on one machine. docs/distributed.md says how two can share a GPU.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch_models

import fusile as fs
from fusile import nn

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from gpt2 import GPT2

#: Assumed rates of a ring all-reduce, in bytes a second for each GPU: NVLink, and 400 Gbit/s InfiniBand.
RATES = {8: 370e9, 64: 45e9}

world = fs.distributed.init()
ON_GPU = world.device.name.startswith("cuda")
TORCH_DEVICE = world.device.name if ON_GPU else "cpu"


def say(text):
    if world.rank == 0:
        print(text, flush=True)


def wait(result):
    fs.synchronize(result)
    if ON_GPU:
        torch.cuda.synchronize()


def race(title, contestants, calls, rounds=5):
    """The median time of each. They take turns, after a round to warm up."""
    times = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, call in contestants.items():
            world.barrier()
            start = time.perf_counter()
            for _ in range(calls):
                fs.eval(result := call())
            wait(result)
            times[name].append(float(world.all_reduce((time.perf_counter() - start) / calls, "max")))
    medians = {name: statistics.median(each[1:]) for name, each in times.items()}
    say(f"{title}\n" + "\n".join(f"  {name:<34}{1e3 * t:9.3f}" for name, t in medians.items()))
    return medians


def all_reduce(title, lengths):
    rng = np.random.default_rng(world.rank)
    hosts = [rng.standard_normal(length, np.float32) for length in lengths]
    ours, theirs = fs.to_device(hosts, world.device), [torch.tensor(x, device=TORCH_DEVICE) for x in hosts]

    def flattened():
        dist.all_reduce(flat := torch.cat(theirs))
        return flat.split(lengths)

    def one_by_one():
        for work in [dist.all_reduce(x, async_op=True) for x in theirs]:
            work.wait()

    for x, y in zip(fs.to_numpy(world.all_reduce(ours)), flattened(), strict=True):
        np.testing.assert_allclose(x, y.cpu().numpy(), rtol=1e-5, atol=1e-5)
    peer = {"PyTorch, in place": one_by_one} if len(lengths) == 1 else {"PyTorch, in one buffer": flattened}
    race(title, {"Fusile": lambda: world.all_reduce(ours), **peer}, calls=20)
    if len(lengths) > 1:
        race("  the same, a call for each leaf", {"PyTorch, in place": one_by_one}, calls=1, rounds=1)


class TorchGPT2(torch.nn.Module):
    def __init__(self, config, weights):
        super().__init__()
        # DistributedDataParallel fills its buckets in the reverse of this order, until it has seen a step.
        self.config, self.names = config, list(weights)
        self.weights = torch.nn.ParameterList(torch.tensor(x, device=TORCH_DEVICE) for x in weights.values())

    def forward(self, texts):
        logits = torch_models.gpt2(
            self.config, dict(zip(self.names, self.weights, strict=True)), texts[:, :-1]
        )[0]
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), texts[:, 1:].flatten())


def loss(model, texts):
    return nn.cross_entropy(model(texts[:, :-1]), texts[:, 1:])


def with_fusile(config, weights, texts, wrap, objective, finish=lambda grads: grads):
    model, optimizer = (
        GPT2(config, fs.to_device(weights, world.device)),
        fs.optim.AdamW(1e-3, weight_decay=0.01),
    )
    state, texts = optimizer.init(model), fs.asarray(texts)

    @wrap
    def step(model, state, texts):
        value, grads = fs.value_and_grad(objective)(model, texts)
        return value, *optimizer.update(model, finish(grads), state)

    def train():
        nonlocal model, state
        value, model, state = step(model, state, texts)
        return value

    return train


def with_torch(config, weights, texts, wrap):
    model, texts = wrap(TorchGPT2(config, weights)), torch.tensor(texts, device=TORCH_DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)

    def train():
        optimizer.zero_grad()
        (value := model(texts)).backward()
        optimizer.step()
        return value.detach()

    return train


def training(layers, width, batch, length, calls):
    config = torch_models.DISTILGPT2 | {"n_layer": layers, "n_embd": width, "n_head": width // 64}
    config |= {"n_positions": length, "vocab_size": 1024}
    weights = torch_models.gpt2_weights(config)
    given = config, weights, np.random.default_rng(world.rank).integers(1024, size=(batch, length + 1))

    def plain(f):
        return f

    def ddp(model):
        return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    together = {
        "Fusile": with_fusile(*given, plain, world.data_parallel(loss)),
        "Fusile, jit": with_fusile(*given, fs.jit, world.data_parallel(loss)),
        "Fusile, jit, with no overlap": with_fusile(
            *given, fs.jit, loss, lambda g: world.all_reduce(g, "mean")
        ),
        "DistributedDataParallel": with_torch(*given, ddp),
    }
    *ours, theirs = ([float(train()) for _ in range(3)] for train in together.values())
    np.testing.assert_allclose(ours, [theirs] * len(ours), rtol=2e-3)
    nbytes = sum(x.nbytes for x in weights.values())
    title = (
        f"AdamW step of a GPT-2: {layers} layers of {width}, {batch}x{length} tokens, {nbytes / 1e6:.1f} MB"
    )
    race(title, together, calls)

    alone = {"Fusile, jit": with_fusile(*given, fs.jit, loss), "PyTorch": with_torch(*given, plain)}
    alone = {name: train if world.rank == 0 else lambda: None for name, train in alone.items()}
    step = race("  the same on one rank, while the others idle", alone, calls, rounds=3)["Fusile, jit"]
    for gpus, rate in RATES.items():
        travel = 2 * (gpus - 1) / gpus * nbytes / rate
        say(f"  estimate for {gpus} GPUs: {1e3 * max(step, travel):.2f} to {1e3 * (step + travel):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()

    if ON_GPU:
        torch.cuda.set_device(TORCH_DEVICE)
    place = Path(tempfile.gettempdir(), f"fusile-ranks-{int(world.broadcast(os.getpid()))}")
    backend = "nccl" if ON_GPU else "gloo"
    dist.init_process_group(backend, place.as_uri(), rank=world.rank, world_size=world.size)
    say(f"{world.size} ranks on {world.device} ({torch.cuda.get_device_name() if ON_GPU else 'with Gloo'})")
    all_reduce("all-reduce of 4 MB", [1 << 20])
    all_reduce("all-reduce of 200 small leaves", np.random.default_rng(0).integers(16, 1024, 200).tolist())
    sizes = [(2, 64, 2, 32, 3)] if args.small else [(4, 128, 16, 128, 10), (6, 384, 32, 256, 3)]
    for size in sizes:
        training(*size)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
