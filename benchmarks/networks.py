"""Times ResNet-18 and SmolLM2-135M of examples/, with random weights in bfloat16, beside PyTorch.

resnet  one step of SGD with momentum on 128 images of 224 by 224
train   one step of AdamW, with clipping, on 8 texts of 1,024 tokens
decode  one greedy token at batch 1, which the host reads, over a cache of 128
large   the same for a model of that kind with 1.2 billion parameters

To train, Fusile keeps float32 master weights. PyTorch uses autocast, fused AdamW, and images with the
channels last.
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path

import harness
import numpy as np
import torch
import torch_models
from torch.nn import functional as F

import fusile as fs
from fusile import nn

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from resnet import ResNet18
from smollm import SmolLM

ON_GPU = str(fs.device(None)).startswith("cuda")
DEVICE = "cuda" if ON_GPU else "cpu"
CACHED = 128
WARM_SECONDS = 3  # fs.jit compiles a graph that keeps running a second time, in the background

SMOLLM = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30 if ON_GPU else 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152 if ON_GPU else 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e5,
}
LARGE = SMOLLM | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16 if ON_GPU else 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256 if ON_GPU else 512,
}


def theirs(x, dtype=None):
    x = torch.from_dlpack(x.copy()).to(dtype=dtype, copy=True)
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def weights_of(model, dtype):
    return {path: theirs(x, dtype) for path, x in fs.tree.named(model).items() if isinstance(x, fs.Array)}


def our_training(wrap, model, optimizer, loss, batch, clips):
    state = optimizer.init(model)

    @wrap
    def step(model, state, *batch):
        value, grads = fs.value_and_grad(loss)(model, *batch)
        return value, *optimizer.update(
            model, fs.optim.clip_by_global_norm(grads, 1) if clips else grads, state
        )

    def train():
        nonlocal model, state
        value, model, state = step(model, state, *batch)
        return float(value)

    return train


def their_training(wrap, model, optimizer, loss, batch, clips):
    weights, batch, loss = weights_of(model, torch.float32), list(map(theirs, batch)), wrap(loss)
    parameters = [x.requires_grad_() for path, x in weights.items() if "running" not in path]
    optimizer = optimizer(parameters)

    def train():
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            value = loss(weights, *batch)
        value.backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        return value.item()

    return train


def resnet(wrap, is_ours):
    model, (count, side) = (
        fs.to_device(ResNet18(), fs.device(None), fs.bfloat16),
        (128, 224) if ON_GPU else (4, 64),
    )
    batch = fs.random.standard_normal((count, 3, side, side)).astype(fs.bfloat16), fs.arange(count)
    if is_ours:
        return our_training(
            wrap, model, fs.optim.SGD(0.01, 0.9), lambda m, x, y: nn.cross_entropy(m(x), y), batch, False
        )

    def loss(weights, images, labels):
        return F.cross_entropy(torch_models.resnet(weights, images), labels)

    return their_training(wrap, model, partial(torch.optim.SGD, lr=0.01, momentum=0.9), loss, batch, False)


def language_model(config):
    model = SmolLM(config, fs.bfloat16)
    model.embed_tokens.weight = model.embed_tokens.weight / 32
    return model


def train(wrap, is_ours):
    model = language_model(SMOLLM)
    batch = [fs.random.randint(SMOLLM["vocab_size"], size=(8, 1025) if ON_GPU else (2, 33))]

    def our_loss(model, texts):
        return nn.cross_entropy(model(texts[:, :-1]), texts[:, 1:])

    def their_loss(weights, texts):
        logits = torch_models.smollm(
            SMOLLM, weights, texts[:, :-1], torch.arange(texts.shape[1] - 1, device=DEVICE)
        )
        return F.cross_entropy(logits.flatten(0, 1), texts[:, 1:].flatten())

    if is_ours:
        return our_training(wrap, model, fs.optim.AdamW(3e-4), our_loss, batch, True)
    return their_training(
        wrap, model, partial(torch.optim.AdamW, lr=3e-4, fused=True), their_loss, batch, True
    )


def decode(config, wrap, is_ours):
    """Each call gives the best logit for the last slot of a cache."""
    model, token, slot = language_model(config), fs.asarray([[7]]), fs.asarray([CACHED - 1])
    shape = (1, config["num_key_value_heads"], CACHED, model.layers[0].width)
    caches = [[fs.random.standard_normal(shape).astype(fs.bfloat16) for _ in "kv"] for _ in model.layers]
    if is_ours:
        advance = wrap(lambda token, slot: model.logits(model.features(token, slot, None, caches)).max())
    else:
        token, slot, caches = fs.tree.map(theirs, (token, slot, caches))
        forward = partial(torch_models.smollm, config, weights_of(model, torch.bfloat16), caches=caches)
        advance = torch.no_grad()(wrap(lambda token, slot: forward(token, slot).max()))
    return lambda: advance(token, slot).item()


CASES = {"resnet": resnet, "train": train, "decode": partial(decode, SMOLLM), "large": partial(decode, LARGE)}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="by default all of them")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which takes minutes")
    args = parser.parse_args(argv)
    torch.backends.cudnn.benchmark = True
    contenders = {"PyTorch": (lambda f: f, False), "Fusile": (lambda f: f, True), "fs.jit": (fs.jit, True)}
    if args.compile:
        contenders["torch.compile"] = torch.compile, False
    print(f"{fs.device(None)!r}; PyTorch {torch.__version__}\n{'':<25}{'ms':>8}{'time / PyTorch':>16}")
    wrong = False
    for case in args.cases or CASES:
        baseline = None
        for name, contender in contenders.items():
            fs.random.seed(0)
            run = CASES[case](*contender)
            values = [run(), run()]  # a second loss has seen an update
            start = time.perf_counter()
            while ON_GPU and time.perf_counter() < start + WARM_SECONDS:
                run()
            seconds = harness.seconds_per_call(run, lambda _: None, *((3, 7) if ON_GPU else (1, 1)))
            expected, unit = baseline = baseline or (values, seconds)
            agrees = np.allclose(values, expected, rtol=0.05)
            wrong |= not agrees
            row = f"{case:<10}{name:<15}{1e3 * seconds:>8.2f}{seconds / unit:>16.2f}"
            print(row if agrees else f"{row}  WRONG: {values} for {expected}", flush=True)
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
