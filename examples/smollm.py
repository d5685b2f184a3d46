"""Answers questions with SmolLM2, a small model of Llama's kind. It samples all the answers side by side."""

import argparse
import re
from functools import partial

import pretrained

import fusile as fs
from fusile import nn

CHAT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)


class Block(nn.Module):
    def __init__(self, config, dtype):
        size, hidden = config["hidden_size"], config["intermediate_size"]
        self.width = size // config["num_attention_heads"]
        shared = self.width * config["num_key_value_heads"]
        dense = partial(nn.Dense, bias=False, dtype=dtype)
        norm = partial(nn.RMSNorm, size, eps=config["rms_norm_eps"], dtype=dtype)
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        self.q, self.k, self.v, self.o = (dense(size, n) for n in (size, shared, shared, size))
        self.gate, self.up, self.down = dense(size, hidden), dense(size, hidden), dense(hidden, size)

    def __call__(self, x, turn, visible, slots, cache):
        h = self.input_layernorm(x)
        q, k, v = turn(self.heads(self.q(h))), turn(self.heads(self.k(h))), self.heads(self.v(h))
        if cache is not None:
            cache[0][:, :, slots], cache[1][:, :, slots] = k, v
            k, v = cache
        mixed = nn.attention(q, k, v, visible, causal=visible is None)
        x = x + self.o(mixed.swapaxes(1, 2).reshape(x.shape))
        h = self.post_attention_layernorm(x)
        return x + self.down(nn.silu(self.gate(h)) * self.up(h))

    def heads(self, x):
        """(batch, length, size) as (batch, heads, length, width)."""
        return x.reshape(*x.shape[:2], -1, self.width).swapaxes(1, 2)


class SmolLM(nn.Module):
    def __init__(self, config, dtype=fs.float32):
        size, rope = config["hidden_size"], config.get("rope_parameters") or config
        if config.get("rope_scaling") or rope.get("rope_type", "default") != "default":
            raise ValueError("this model stretches its rotary positions, which SmolLM does not")
        self.base = rope["rope_theta"]
        self.embed_tokens = nn.Embedding(config["vocab_size"], size, dtype=dtype)
        self.layers = [Block(config, dtype) for _ in range(config["num_hidden_layers"])]
        self.norm = nn.RMSNorm(size, eps=config["rms_norm_eps"], dtype=dtype)

    def __call__(self, tokens):
        """Logits for what follows each of `tokens` (batch, length)."""
        return self.logits(self.features(tokens))

    def features(self, tokens, start=0, padding=None, caches=None, around_block=lambda block: block):
        """The first of `tokens` stands in slot `start`. Each text begins after `padding` (batch,) slots."""
        slots = start + fs.arange(tokens.shape[1], device=tokens.device)
        keys = slots if caches is None else fs.arange(caches[0][0].shape[2], device=tokens.device)
        visible = None if caches is None and padding is None else keys <= slots[None, None, :, None]
        if padding is not None:  # only distances count, so the positions need no shifting
            visible = visible & (keys >= padding[:, None, None, None])
        angles = nn.rotary_angles(slots, self.layers[0].width, self.base)
        cos, sin = fs.cos(angles), fs.sin(angles)

        x = self.embed_tokens(tokens)
        for block, cache in zip(self.layers, caches or [None] * len(self.layers), strict=True):
            x = around_block(block)(x, lambda x: nn.rotary(x, cos, sin), visible, slots, cache)
        return x

    def logits(self, features):
        return self.norm(features) @ self.embed_tokens.weight.T


def load(folder, dtype=fs.float32):
    def rename(name):  # such as model.layers.0.mlp.up_proj.weight
        return re.sub(r"^model\.|self_attn\.|mlp\.|_proj", "", name)

    model = partial(SmolLM, pretrained.config(folder), dtype)
    return nn.load(folder / "model.safetensors", model, layout="pytorch", rename=rename)


def generate(model, prompts, count, end=None, **sampling):
    """Up to `count` tokens after each of the lists `prompts`, until `end`. `nn.sample` gets the keywords."""
    table, block, longest = model.embed_tokens.weight, model.layers[0], max(map(len, prompts))
    on_device = partial(fs.asarray, device=table.device)
    padding = on_device([longest - len(prompt) for prompt in prompts])
    tokens = on_device([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    shape = (len(prompts), block.k.weight.shape[1] // block.width, longest + count, block.width)
    caches = [[fs.zeros(shape, table.dtype, device=table.device) for _ in "kv"] for _ in model.layers]
    rng = fs.random.default_rng(sampling.pop("rng", None))

    def advance(tokens, start):
        logits = model.logits(model.features(tokens, start, padding, caches)[:, -1:])
        return nn.sample(logits, rng=rng, **sampling), start + tokens.shape[1]

    replay, start, answers = fs.jit(advance), on_device(0), [[] for _ in prompts]
    for number in range(count):
        tokens, start = replay(tokens, start) if number else advance(tokens, start)
        for answer, (token,) in zip(answers, tokens.tolist(), strict=True):
            if end not in answer[-1:]:
                answer.append(token)
        if all(answer[-1] == end for answer in answers):
            break
    return answers


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", default=["What is a GPU?", "Write a line about the sea."])
    parser.add_argument("--tokens", type=int, default=60)
    parser.add_argument("--temperature", type=float, default=0.6)
    parser.add_argument("--top-k", type=int, default=50)
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--dtype", default="bfloat16", choices=["float32", "float16", "bfloat16"])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on Hugging Face, or a folder"
    )
    args = parser.parse_args(argv)

    folder = pretrained.locate(args.model)
    tokenizer, end = pretrained.tokenizer(folder), pretrained.config(folder)["eos_token_id"]
    prompts = [tokenizer.encode(CHAT.format(question)).ids for question in args.questions]
    sampling = {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p, "rng": args.seed}
    answers = generate(load(folder, getattr(fs, args.dtype)), prompts, args.tokens, end, **sampling)
    for question, answer in zip(args.questions, answers, strict=True):
        print(f"> {question}\n{tokenizer.decode(answer)}\n")


if __name__ == "__main__":
    main()
