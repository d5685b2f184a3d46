"""The models of examples/ in plain PyTorch, with its fused attention, and random weights for both.

Weights are dicts with Hugging Face's names. These functions have less overhead than `transformers`.
"""

import itertools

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
BATCH_NORM = "running_mean", "running_var", "weight", "bias"
SMOLLM_PRODUCTS = "q", "k", "v", "o", "gate", "up", "down"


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


def resnet(w, images):
    """In training. The weights are named and laid out as in Fusile's model."""

    def normed(x, conv, norm, stride=1):
        x = F.conv2d(x, w[conv + ".weight"], None, stride, w[conv + ".weight"].shape[-1] // 2)
        return F.batch_norm(x, *[w[f"{norm}.{name}"] for name in BATCH_NORM], training=True)

    x = F.max_pool2d(F.relu(normed(images, "conv1", "bn1", 2), inplace=True), 3, 2, 1)
    for stage, block in itertools.product(range(1, 5), range(2)):
        at, stride = f"layer{stage}.layers.{block}.", 2 if stage > 1 and not block else 1
        y = F.relu(normed(x, at + "conv1", at + "bn1", stride), inplace=True)
        x = x if stride == 1 else normed(x, at + "downsample.layers.0", at + "downsample.layers.1", stride)
        x = F.relu(x + normed(y, at + "conv2", at + "bn2"), inplace=True)
    return torch.addmm(w["fc.bias"], x.mean((2, 3)), w["fc.weight"])


def smollm(config, w, tokens, slots, caches=None):
    """The logits. The weights are named and laid out as in Fusile's model."""
    size, heads, groups = config["hidden_size"], config["num_attention_heads"], config["num_key_value_heads"]
    steps = torch.arange(0, size // heads, 2, device=slots.device) / (size // heads)
    angles = slots[:, None] / config["rope_theta"] ** steps
    dtype = torch.bfloat16
    cos, sin = angles.cos().repeat(1, 2).to(dtype), torch.cat([-angles.sin(), angles.sin()], 1).to(dtype)
    visible = caches and torch.arange(caches[0][0].shape[2], device=slots.device) <= slots[:, None]

    def normed(x, name):
        return F.rms_norm(x, (size,), w[name + ".weight"], config["rms_norm_eps"])

    def turned(x):
        return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)

    x = F.embedding(tokens, w["embed_tokens.weight"])
    for i in range(config["num_hidden_layers"]):
        q, k, v, o, gate, up, down = (w[f"layers.{i}.{name}.weight"] for name in SMOLLM_PRODUCTS)
        h = normed(x, f"layers.{i}.input_layernorm")
        q, k, v = turned(split(h @ q, heads)), turned(split(h @ k, groups)), split(h @ v, groups)
        if caches:
            k, v = (cache.index_copy_(2, slots, new) for cache, new in zip(caches[i], (k, v), strict=True))
        mixed = F.scaled_dot_product_attention(q, k, v, visible, is_causal=not caches, enable_gqa=True)
        x = x + mixed.transpose(1, 2).flatten(2) @ o
        h = normed(x, f"layers.{i}.post_attention_layernorm")
        x = x + (F.silu(h @ gate) * (h @ up)) @ down
    return F.linear(normed(x, "norm"), w["embed_tokens.weight"])
