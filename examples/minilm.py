"""MiniLM, a small BERT that turns a sentence into a vector of length 1."""

from pretrained import below, dense, embedding, layer_norm

import fusile as fs
from fusile import nn


class Layer(nn.Module):
    def __init__(self, config, weights):
        self.attention = nn.MultiHeadAttention(config["hidden_size"], config["num_attention_heads"])
        for part in ("query", "key", "value"):
            setattr(self.attention, part, dense(weights, f"attention.self.{part}", transposed=True))
        self.attention.output = dense(weights, "attention.output.dense", transposed=True)
        self.attention_norm = layer_norm(weights, "attention.output.LayerNorm", config["layer_norm_eps"])
        self.mlp = nn.Chain(
            dense(weights, "intermediate.dense", nn.gelu, transposed=True),
            dense(weights, "output.dense", transposed=True),
        )
        self.mlp_norm = layer_norm(weights, "output.LayerNorm", config["layer_norm_eps"])

    def __call__(self, x, is_real):
        x = self.attention_norm(x + self.attention(x, mask=is_real[:, None, None, :]))
        return self.mlp_norm(x + self.mlp(x))


class MiniLM(nn.Module):
    def __init__(self, config, weights):
        self.words = embedding(weights, "embeddings.word_embeddings")
        self.places = weights["embeddings.position_embeddings.weight"]
        self.segments = weights["embeddings.token_type_embeddings.weight"]
        self.norm = layer_norm(weights, "embeddings.LayerNorm", config["layer_norm_eps"])
        count = config["num_hidden_layers"]
        self.layers = [Layer(config, below(weights, f"encoder.layer.{n}.")) for n in range(count)]

    def __call__(self, tokens, is_real):
        """Vectors (batch, features) for `tokens` (batch, length). `is_real` is False at the padding."""
        x = self.norm(self.words(tokens) + self.segments[0] + self.places[: tokens.shape[1]])
        for layer in self.layers:
            x = layer(x, is_real)
        pooled = fs.where(is_real[..., None], x, 0).sum(1, dtype=fs.float32)
        return pooled / fs.sqrt((pooled * pooled).sum(-1, keepdims=True))
