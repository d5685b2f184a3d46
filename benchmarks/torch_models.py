"""The models of examples/ in plain PyTorch, with its fused attention, and random weights for both.

Weights are dicts with Hugging Face's names. These functions have less overhead than `transformers`.
"""

import numpy as np
import torch
from torch.nn import functional as F

DISTILGPT2 = {
    "n_layer": 6,
    "n_head": 12,
    "n_embd": 768,
    "n_positions": 1024,
    "vocab_size": 50257,
    "layer_norm_epsilon": 1e-5,
}
MINILM = {
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "hidden_size": 384,
    "max_position_embeddings": 512,
    "vocab_size": 30522,
    "layer_norm_eps": 1e-12,
}


def gpt2_weights(config):
    n = config["n_embd"]
    block = {"ln_1": (n,), "attn.c_attn": (n, 3 * n), "attn.c_proj": (n, n)}
    block |= {"ln_2": (n,), "mlp.c_fc": (n, 4 * n), "mlp.c_proj": (4 * n, n)}
    layers = {f"h.{i}.{name}": shape for i in range(config["n_layer"]) for name, shape in block.items()}
    tables = {"wte": (config["vocab_size"], n), "wpe": (config["n_positions"], n)}
    return random_weights(tables, layers | {"ln_f": (n,)}, output_axis=-1)


def minilm_weights(config):
    n = config["hidden_size"]
    block = {f"attention.{name}": (n, n) for name in ("self.query", "self.key", "self.value", "output.dense")}
    block |= {"intermediate.dense": (4 * n, n), "output.dense": (n, 4 * n)}
    block |= {"attention.output.LayerNorm": (n,), "output.LayerNorm": (n,)}
    count = config["num_hidden_layers"]
    layers = {f"encoder.layer.{i}.{name}": shape for i in range(count) for name, shape in block.items()}
    rows = {"word": config["vocab_size"], "position": config["max_position_embeddings"], "token_type": 2}
    tables = {f"embeddings.{name}_embeddings": (count, n) for name, count in rows.items()}
    return random_weights(tables, layers | {"embeddings.LayerNorm": (n,)}, output_axis=0)


def random_weights(tables, layers, output_axis):
    rng = np.random.default_rng(0)

    def small(shape):
        return 0.08 * (rng.random(shape, np.float32) - 0.5)

    weights = {
        f"{name}.weight": small(shape) + (len(shape) == 1) for name, shape in (tables | layers).items()
    }
    return weights | {f"{name}.bias": small(shape[output_axis]) for name, shape in layers.items()}


def norm(x, w, name, eps):
    return F.layer_norm(x, x.shape[-1:], w[name + ".weight"], w[name + ".bias"], eps)


def split(x, heads):
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def gpt2(config, w, tokens, past=None):
    """The logits, and the keys and values so far. With those of the `past`, `tokens` is one column."""

    def dense(x, name):
        return F.linear(x, w[name + ".weight"].T, w[name + ".bias"])

    eps, start = config["layer_norm_epsilon"], past[0][0].shape[2] if past else 0
    x = F.embedding(tokens, w["wte.weight"]) + w["wpe.weight"][start : start + tokens.shape[1]]
    present = []
    for i in range(config["n_layer"]):
        qkv = dense(norm(x, w, f"h.{i}.ln_1", eps), f"h.{i}.attn.c_attn")
        q, k, v = (split(part, config["n_head"]) for part in qkv.chunk(3, -1))
        if past:
            k, v = torch.cat([past[i][0], k], 2), torch.cat([past[i][1], v], 2)
        present.append((k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=not past)
        x = x + dense(mixed.transpose(1, 2).flatten(2), f"h.{i}.attn.c_proj")
        hidden = F.gelu(dense(norm(x, w, f"h.{i}.ln_2", eps), f"h.{i}.mlp.c_fc"), approximate="tanh")
        x = x + dense(hidden, f"h.{i}.mlp.c_proj")
    return F.linear(norm(x, w, "ln_f", eps), w["wte.weight"]), present


def minilm(config, w, tokens, is_real):
    def dense(x, name):
        return F.linear(x, w[name + ".weight"], w[name + ".bias"])

    eps, heads = config["layer_norm_eps"], config["num_attention_heads"]
    words, places, segments = (
        w[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
    )
    x = norm(
        F.embedding(tokens, words) + segments[0] + places[: tokens.shape[1]], w, "embeddings.LayerNorm", eps
    )
    for i in range(config["num_hidden_layers"]):
        at = f"encoder.layer.{i}."
        q, k, v = (
            split(dense(x, at + "attention.self." + name), heads) for name in ("query", "key", "value")
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_real[:, None, None, :]).transpose(1, 2).flatten(2)
        x = norm(x + dense(mixed, at + "attention.output.dense"), w, at + "attention.output.LayerNorm", eps)
        hidden = F.gelu(dense(x, at + "intermediate.dense"))
        x = norm(x + dense(hidden, at + "output.dense"), w, at + "output.LayerNorm", eps)
    return F.normalize((x * is_real[..., None]).sum(1, dtype=torch.float32), dim=-1)
