"""Times the models of examples/, with random weights, beside PyTorch in the same dtype.

generate  distilgpt2 at batch 1: a prompt of 16 tokens and 112 greedy ones, each read by the host
embed     MiniLM at batch 64 of 128 tokens
train     one AdamW step of distilgpt2 at batch 8 of 256 tokens
conv      a 3 by 3 convolution of (32, 64, 56, 56) to 64 channels

TF32 is off in both libraries, and in half precision both train with float32 master weights and moments.
Peak memory counts the weights and the optimizer's state too.
"""

import argparse
import gc
import sys
import time
from functools import cache, partial
from pathlib import Path

import harness
import numpy as np
import torch
import torch_models

import fusile as fs
from fusile import nn

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from gpt2 import GPT2, Decoder
from minilm import MiniLM

PROMPT, GENERATED = 16, 112


class Bench:
    """The settings of a run. Each case has a method for either library, which gives a function to time."""

    def __init__(self, dtype, small):
        self.dtype, self.torch_dtype = getattr(fs, dtype), getattr(torch, dtype)
        self.tolerance = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}[dtype]
        self.on_gpu = not str(fs.device(None)).startswith("cpu") and torch.cuda.is_available()
        self.torch_device = "cuda" if self.on_gpu else "cpu"
        self.gpt2 = torch_models.DISTILGPT2 | ({"n_layer": 2, "vocab_size": 1001} if small else {})
        self.minilm = torch_models.MINILM | ({"num_hidden_layers": 2, "vocab_size": 1001} if small else {})
        self.gpt2_weights = cache(partial(torch_models.gpt2_weights, self.gpt2))
        self.minilm_weights = cache(partial(torch_models.minilm_weights, self.minilm))

        rng, shrink = np.random.default_rng(1), 4 if small else 1
        self.prompt = rng.integers(self.gpt2["vocab_size"], size=PROMPT).tolist()
        self.texts = rng.integers(self.gpt2["vocab_size"], size=(8 // shrink, 256 // shrink + 1))
        self.sentences = rng.integers(self.minilm["vocab_size"], size=(64 // shrink**2, 128))
        self.is_real = np.arange(128) < rng.integers(64, 129, (len(self.sentences), 1))
        self.images = rng.random((32 // shrink**2, 64, 56, 56), np.float32)
        self.filters = (rng.random((64, 64, 3, 3), np.float32) - 0.5) / 8

    def ours(self, tree):
        return fs.to_device(tree, fs.device(None), self.dtype)

    def theirs(self, tree):
        def move(x):
            return torch.tensor(
                x, dtype=self.torch_dtype if x.dtype.kind == "f" else None, device=self.torch_device
            )

        return fs.tree.map(move, tree)

    def generate_fusile(self, wrap):
        decoder = Decoder(GPT2(self.gpt2, self.ours(self.gpt2_weights())), PROMPT + GENERATED)
        decoder.replay = wrap(decoder.advance)
        return lambda: list(decoder(self.prompt, GENERATED))

    def generate_torch(self, wrap):
        forward = partial(wrap(torch_models.gpt2), self.gpt2, self.theirs(self.gpt2_weights()))

        @torch.inference_mode()
        def generate():
            tokens, past, made = self.theirs(np.array([self.prompt])), None, []
            for _ in range(GENERATED):
                logits, past = forward(tokens, past)
                tokens = logits[:, -1:].argmax(-1)
                made.append(tokens.item())
            return made

        return generate

    def shortfalls(self, made):
        """How far each token's logit is below the best. Rounding may break a tie either way."""
        tokens = self.theirs(np.array([self.prompt + made]))
        logits = torch_models.gpt2(self.gpt2, self.theirs(self.gpt2_weights()), tokens)[0][0, PROMPT - 1 : -1]
        return logits.amax(-1) - logits.gather(-1, tokens[0, PROMPT:, None])[:, 0]

    def embed_fusile(self, wrap):
        model = MiniLM(self.minilm, self.ours(self.minilm_weights()))
        return partial(wrap(model.__call__), *self.ours((self.sentences, self.is_real)))

    def embed_torch(self, wrap):
        arguments = self.theirs((self.minilm_weights(), self.sentences, self.is_real))
        return torch.inference_mode()(partial(wrap(torch_models.minilm), self.minilm, *arguments))

    def train_fusile(self, wrap):
        model, texts = GPT2(self.gpt2, self.ours(self.gpt2_weights())), self.ours(self.texts)
        optimizer = fs.optim.AdamW(1e-4)
        state = optimizer.init(model)

        @wrap
        def step(model, state, texts):
            loss, grads = fs.value_and_grad(lambda m: nn.cross_entropy(m(texts[:, :-1]), texts[:, 1:]))(model)
            return loss, *optimizer.update(model, grads, state)

        def train():
            nonlocal model, state
            loss, model, state = step(model, state, texts)
            return loss

        return train

    def train_torch(self, wrap):
        weights, texts = self.theirs((self.gpt2_weights(), self.texts))
        parameters = [w.requires_grad_() for w in weights.values()]
        masters = [p.detach().float() for p in parameters]  # in float32 these are the parameters' own memory
        optimizer = torch.optim.AdamW(masters, 1e-4)

        @wrap
        def forward(weights, texts):
            logits = torch_models.gpt2(self.gpt2, weights, texts[:, :-1])[0]
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), texts[:, 1:].flatten())

        def train():
            loss = forward(weights, texts)
            for master, gradient in zip(masters, torch.autograd.grad(loss, parameters), strict=True):
                master.grad = gradient.float()
            optimizer.step()
            optimizer.zero_grad()
            if self.torch_dtype != torch.float32:
                with torch.no_grad():
                    torch._foreach_copy_(parameters, masters)
            return loss.detach()

        return train

    def conv_fusile(self, wrap):
        layer = nn.Conv(64, 64, (3, 3), padding=1, bias=False)
        layer.weight = self.ours(self.filters)
        return partial(wrap(layer.__call__), self.ours(self.images))

    def conv_torch(self, wrap):
        return partial(wrap(torch.nn.functional.conv2d), *self.theirs((self.images, self.filters)), padding=1)


def plain(f):
    return f


def on_host(x):
    return x.float().cpu().numpy() if torch.is_tensor(x) else np.float32(fs.to_numpy(x))


def measure(bench, case, library, wrap, profile):
    """The second call's result (so a loss has seen an update), the seconds a call, and the peak bytes."""
    gc.collect()
    fs.reclaim()
    torch.cuda.empty_cache()
    run = getattr(bench, f"{case}_{library}")(wrap)

    def call():
        result = run()
        if library == "fusile":
            fs.eval(result)
        return result

    def wait(result):
        if library == "fusile":
            fs.synchronize(result)
        elif bench.on_gpu:
            torch.cuda.synchronize()

    wait(call())
    fs.memory_stats(reset_peak=True)
    if bench.on_gpu:
        torch.cuda.reset_peak_memory_stats()
    result = call()
    wait(result)
    peak = (
        fs.memory_stats().peak if library == "fusile" else bench.on_gpu and torch.cuda.max_memory_allocated()
    )
    calls = 5 if bench.on_gpu and case != "generate" else 1
    seconds = harness.seconds_per_call(call, wait, calls=calls, rounds=7 if bench.on_gpu else 1)
    if profile:
        with fs.profile() as launches:
            wait(call())
        print(launches)
    return on_host(bench.shortfalls(result) if case == "generate" else result), seconds, peak


def main():
    cases = ["generate", "embed", "train", "conv"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="by default all of them")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which takes minutes")
    parser.add_argument("--profile", action="store_true", help="print Fusile's kernels")
    parser.add_argument("--small", action="store_true", help="fewer layers, words and rows, for a CPU")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(cases):
        parser.error(f"there is no case {', '.join(unknown)}; the cases are {', '.join(cases)}")

    torch.backends.cudnn.allow_tf32 = False
    bench, start = Bench(args.dtype, args.small), time.perf_counter()
    contenders = {"PyTorch": ("torch", plain), "Fusile": ("fusile", plain), "fs.jit": ("fusile", fs.jit)}
    if args.compile:
        contenders["torch.compile"] = "torch", torch.compile
    print(f"{fs.device(None)!r}, {args.dtype}; PyTorch {torch.__version__} on {bench.torch_device}")
    print(f"{'case':<10}{'library':<15}{'ms':>10}{'time / PyTorch':>16}{'peak MB':>10}{'tokens/s':>10}")
    wrong = False
    for case in args.cases or cases:
        baseline = None
        for name, (library, wrap) in contenders.items():
            result, seconds, peak = measure(bench, case, library, wrap, args.profile and name == "Fusile")
            expected, unit = baseline = baseline or (result, seconds)
            error = np.abs(result - expected).max()
            agrees = error <= bench.tolerance * (np.abs(expected).max() if case in ("embed", "conv") else 1)
            wrong |= not agrees
            row = f"{case:<10}{name:<15}{1e3 * seconds:>10.2f}{seconds / unit:>16.2f}"
            row += f"{peak / 1e6:>10.0f}" if peak else f"{'-':>10}"
            row += f"{GENERATED / seconds:>10.0f}" if case == "generate" else ""
            print(row if agrees else f"{row}  WRONG by {error:.2g}", flush=True)
    print(f"{time.perf_counter() - start:.0f} s in all")
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
