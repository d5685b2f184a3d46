"""Continues a text with GPT-2. The key-value cache has a fixed size, so each token replays one recording."""

import argparse

import pretrained
from pretrained import below, dense, embedding, layer_norm

import fusile as fs
from fusile import nn


def gelu(x):
    return nn.gelu(x, approximate=True)


class Block(nn.Module):
    def __init__(self, config, weights):
        self.heads = config["n_head"]
        self.attention_norm = layer_norm(weights, "ln_1", config["layer_norm_epsilon"])
        self.qkv, self.output = dense(weights, "attn.c_attn"), dense(weights, "attn.c_proj")
        self.mlp = nn.Chain(
            layer_norm(weights, "ln_2", config["layer_norm_epsilon"]),
            dense(weights, "mlp.c_fc", gelu),
            dense(weights, "mlp.c_proj"),
        )

    def __call__(self, x, positions, cache):
        batch, length, _ = x.shape
        qkv = self.qkv(self.attention_norm(x)).reshape(batch, length, 3, self.heads, -1)
        qkv = qkv.transpose(2, 0, 3, 1, 4)  # (3, batch, heads, length, features)
        if cache is None:
            mixed = nn.attention(*qkv, causal=True)
        else:
            cache[..., positions, :] = qkv[1:]
            visible = fs.arange(cache.shape[-2], device=x.device) <= positions[None, None, :, None]
            mixed = nn.attention(qkv[0], *cache, visible)
        x = x + self.output(mixed.swapaxes(1, 2).reshape(x.shape))
        return x + self.mlp(x)


class GPT2(nn.Module):
    def __init__(self, config, weights):
        weights = below(weights, "transformer.") or weights
        self.words, self.places = embedding(weights, "wte"), embedding(weights, "wpe")
        self.blocks = [Block(config, below(weights, f"h.{n}.")) for n in range(config["n_layer"])]
        self.norm = layer_norm(weights, "ln_f", config["layer_norm_epsilon"])

    def __call__(self, tokens, start=0, caches=None):
        """Logits for what follows each of `tokens` (batch, length), the first of which stands at `start`."""
        positions = start + fs.arange(tokens.shape[1], device=tokens.device)
        x = self.words(tokens) + self.places(positions)
        for block, cache in zip(self.blocks, caches or [None] * len(self.blocks), strict=True):
            x = block(x, positions, cache)
        return self.norm(x) @ self.words.weight.T


class Decoder:
    """Greedy decoding of texts of up to `length` tokens, one text at a time."""

    def __init__(self, model, length):
        table, heads = model.places.weight, model.blocks[0].heads
        self.model, self.length, self.device = model, min(length, len(table)), table.device
        shape = (2, 1, heads, self.length, table.shape[1] // heads)
        self.caches = [fs.zeros(shape, table.dtype, device=self.device) for _ in model.blocks]
        self.replay = fs.jit(self.advance)

    def advance(self, tokens, start):
        """Reads tokens into the caches, and gives the likeliest next one with its position."""
        logits = self.model(tokens, start, self.caches)
        return logits[:, -1:].argmax(-1), start + tokens.shape[1]

    def __call__(self, prompt, count):
        """Yields the `count` tokens that follow the list `prompt`."""
        if not 0 < len(prompt) <= self.length - count:
            raise ValueError(f"the prompt must have 1 to {self.length - count} tokens, not {len(prompt)}")
        tokens, start = fs.asarray([prompt], device=self.device), fs.asarray(0, device=self.device)
        for number in range(count):
            tokens, start = self.replay(tokens, start) if number else self.advance(tokens, start)
            yield tokens.item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder"
    )
    args = parser.parse_args(argv)

    folder = pretrained.locate(args.model)
    tokenizer = pretrained.tokenizer(folder)
    prompt = tokenizer.encode(args.prompt).ids
    decoder = Decoder(GPT2(*pretrained.read(folder)), len(prompt) + args.tokens)
    print(tokenizer.decode([*prompt, *decoder(prompt, args.tokens)]))


if __name__ == "__main__":
    main()
