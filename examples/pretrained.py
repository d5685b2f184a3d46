"""Finds a model in Hugging Face's layout, and makes layers of its weights."""

import json
from pathlib import Path

from fusile import nn

FILES = ["config.json", "model.safetensors", "tokenizer.json"]


def locate(name, files=FILES):
    """The model's folder: `name` itself if it is one, else the download of that name."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=files))


def config(folder):
    return json.loads((folder / "config.json").read_bytes())


def read(folder):
    """The configuration, and the weights by name, on the default device."""
    return config(folder), nn.load(folder / "model.safetensors")


def tokenizer(folder):
    from tokenizers import Tokenizer

    found = Tokenizer.from_file(str(folder / "tokenizer.json"))
    found.no_padding()
    found.no_truncation()
    return found


def below(weights, prefix):
    """The weights whose names start with `prefix`, under the rest of their names."""
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def dense(weights, name, activation=None, *, transposed=False):
    """PyTorch's Linear keeps its weight `transposed`, as (n_out, n_in)."""
    weight = weights[f"{name}.weight"].T.copy() if transposed else weights[f"{name}.weight"]
    layer = nn.Dense(*weight.shape, activation)
    layer.weight, layer.bias = weight, weights[f"{name}.bias"]
    return layer


def layer_norm(weights, name, eps):
    layer = nn.LayerNorm(len(weights[f"{name}.weight"]), eps=eps)
    layer.weight, layer.bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
    return layer


def embedding(weights, name):
    layer = nn.Embedding(*weights[f"{name}.weight"].shape)
    layer.weight = weights[f"{name}.weight"]
    return layer
