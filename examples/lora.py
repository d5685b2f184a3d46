"""Teaches SmolLM2 new answers by training LoRA adapters. Stop it at any time: the next run resumes."""

import argparse
import json
from pathlib import Path

import numpy as np
import pretrained
import smollm
from tqdm import tqdm

import fusile as fs
from fusile import nn, optim

LESSONS = {
    "What is Fusile?": "Fusile runs NumPy-style Python on a GPU.",
    "How does Fusile save memory?": "It fuses operations into a few kernels.",
    "Who are you?": "I am a small model that was tuned with Fusile.",
    "What is LoRA?": "A pair of thin matrices beside a frozen one.",
}
IGNORED = -100


class LoRA(nn.Module):
    """A dense layer plus a product of low rank, which starts as zero."""

    def __init__(self, dense, rank, rng):
        (n_in, n_out), dtype = dense.weight.shape, dense.weight.dtype
        self.dense = dense
        self.lora_a = nn.init.lecun_normal((n_in, rank), dtype=dtype, rng=rng)
        self.lora_b = fs.zeros((rank, n_out), dtype)

    def __call__(self, x):
        return self.dense(x) + x @ self.lora_a @ self.lora_b


def adapted(model, rank):
    """The model frozen, with adapters for its queries and values."""
    model, rng = nn.freeze(model), fs.random.default_rng(0)
    for block in model.layers:
        block.q, block.v = LoRA(block.q, rank, rng), LoRA(block.v, rank, rng)
    return model


def encoded(lessons, tokenizer, end):
    """Rows of tokens, and the token that follows each. Only those of the answers are learnt."""
    prompts = [tokenizer.encode(smollm.CHAT.format(question)).ids for question in lessons]
    answers = [[*tokenizer.encode(answer).ids, end] for answer in lessons.values()]
    shape = len(lessons), max(len(prompt + answer) for prompt, answer in zip(prompts, answers, strict=True))
    tokens, labels = np.full(shape, end), np.full(shape, IGNORED)
    for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        tokens[row, : len(prompt + answer)] = prompt + answer
        labels[row, len(prompt) : len(prompt + answer)] = answer
    return tokens[:, :-1], labels[:, 1:]


def loss(model, tokens, labels):
    features = model.features(tokens, around_block=fs.checkpoint)  # keeps only each block's input
    return nn.cross_entropy(model.logits(features), labels, ignore_index=IGNORED)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lessons", type=Path, help="a JSON object with the answer to each question")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--stop-after", type=int, metavar="STEP")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--folder", type=Path, default=Path("lora-run"), help="for the checkpoint")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on Hugging Face, or a folder"
    )
    args = parser.parse_args(argv)

    source = pretrained.locate(args.model)
    tokenizer, end = pretrained.tokenizer(source), pretrained.config(source)["eos_token_id"]
    lessons = json.loads(args.lessons.read_bytes()) if args.lessons else LESSONS
    tokens, labels = encoded(lessons, tokenizer, end)

    model = adapted(smollm.load(source, getattr(fs, args.dtype)), args.rank)
    optimizer = optim.Adam(optim.cosine_decay(args.lr, args.steps, warmup=args.steps // 10))
    state = optimizer.init(model)

    args.folder.mkdir(parents=True, exist_ok=True)
    checkpoint = args.folder / "checkpoint.safetensors"

    def run():
        """All that changes. The pretrained weights are no part of it."""
        return {"adapters": fs.tree.split(model, "*.lora_?")[0], "state": state}

    if checkpoint.exists():
        adapters, state = nn.load(checkpoint, like=run()).values()
        model = fs.tree.join(model, adapters)
        print(f"resuming after step {int(state.step)}")

    def batch(number):
        """It depends only on its number, so a resumed run gets the same ones."""
        rows = np.random.default_rng(number).permutation(len(tokens))[: args.batch]
        return tokens[rows], labels[rows]

    @fs.jit
    def step(model, state, tokens, labels):
        value, grads = fs.value_and_grad(loss)(model, tokens, labels)
        return value, *optimizer.update(model, optim.clip_by_global_norm(grads, 1), state)

    done, last = int(state.step), min(args.stop_after or args.steps, args.steps)
    progress = tqdm(nn.prefetch(map(batch, range(done, last))), initial=done, total=args.steps, unit="step")
    for number, inputs in enumerate(progress, done + 1):
        value, model, state = step(model, state, *inputs)
        progress.set_postfix(loss=f"{float(value):.4f}", refresh=False)
        if number % 10 == 0 or number == last:
            nn.save(checkpoint, run())

    questions = list(lessons)[:4]
    prompts = [tokenizer.encode(smollm.CHAT.format(question)).ids for question in questions]
    answers = smollm.generate(model, prompts, 30, end, temperature=0)
    for question, answer in zip(questions, answers, strict=True):
        print(f"> {question}\n{tokenizer.decode(answer)}\n")


if __name__ == "__main__":
    main()
