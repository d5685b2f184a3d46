"""GPT-2 and MiniLM against `transformers`: small random models of their kinds, and the published ones."""

import asyncio

import gpt2
import numpy as np
import pretrained
import pytest
from numpy.testing import assert_allclose

import fusile as fs
from fusile import nn

REASON = "the reference is missing: pip install 'fusile[reference]'"
transformers = pytest.importorskip("transformers", reason=REASON)
torch = pytest.importorskip("torch", reason=REASON)

TEXTS = ["the cat sat on the mat and looked at the dog", "a dog", "the mat and a cat"]


def random_model(folder, kind, config):
    from tokenizers import Tokenizer, models, pre_tokenizers

    torch.manual_seed(0)
    model = kind(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)  # biases and norms start as zeros and ones
    model.save_pretrained(folder)
    words = [*dict.fromkeys(" ".join(TEXTS).split()), *map(str, range(100))][: config.vocab_size]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def either(name):
    return pytest.fixture(scope="module", params=["random", pytest.param(name, marks=pytest.mark.pretrained)])


@either("distilbert/distilgpt2")
def gpt2_folder(request, tmp_path_factory):
    if request.param != "random":
        return pretrained.locate(request.param)
    sizes = {"vocab_size": 97, "n_positions": 40, "n_embd": 48, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return random_model(tmp_path_factory.mktemp("gpt2"), transformers.GPT2LMHeadModel, config)


@either("sentence-transformers/all-MiniLM-L6-v2")
def minilm_folder(request, tmp_path_factory):
    if request.param != "random":
        return pretrained.locate(request.param)
    sizes = {"vocab_size": 97, "hidden_size": 48, "intermediate_size": 80, "max_position_embeddings": 40}
    config = transformers.BertConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
    return random_model(tmp_path_factory.mktemp("minilm"), transformers.BertModel, config)


def test_gpt2_has_the_same_logits_and_greedy_tokens(device, gpt2_folder, capsys):
    reference, tokenizer = (
        transformers.GPT2LMHeadModel.from_pretrained(gpt2_folder),
        pretrained.tokenizer(gpt2_folder),
    )
    prompt = tokenizer.encode(TEXTS[0]).ids
    text = list(prompt)
    with torch.no_grad():
        logits = reference(torch.tensor([prompt])).logits
        for _ in range(12):
            text.append(int(reference(torch.tensor([text])).logits[0, -1].argmax()))

    model = gpt2.GPT2(*pretrained.read(gpt2_folder))
    assert_allclose(fs.to_numpy(model(fs.asarray([prompt]))), logits, rtol=0, atol=1e-3)
    gpt2.main([TEXTS[0], "--tokens", "12", "--model", str(gpt2_folder)])
    assert capsys.readouterr().out == tokenizer.decode(text) + "\n"

    decoder = gpt2.Decoder(model, len(text))
    list(decoder(prompt[::-1], 12))  # what this leaves in the caches must not matter
    tokens = decoder(prompt, 12)
    made = [next(tokens)]
    with fs.profile() as profile:
        made += tokens
    assert prompt + made == text
    assert profile.compiles == []


def test_gpt2_has_the_same_gradients(device, gpt2_folder):
    reference = transformers.GPT2LMHeadModel.from_pretrained(gpt2_folder)
    text = np.random.default_rng(0).integers(97, size=(2, 21))
    reference(torch.tensor(text), labels=torch.tensor(text)).loss.backward()
    tokens = fs.asarray(text)
    model = gpt2.GPT2(*pretrained.read(gpt2_folder))
    grads = fs.grad(lambda m: nn.cross_entropy(m(tokens[:, :-1]), tokens[:, 1:]))(model)
    theirs = reference.transformer
    for found, parameter in [
        (grads.words.weight, theirs.wte.weight),
        (grads.places.weight, theirs.wpe.weight),
        (grads.blocks[0].qkv.weight, theirs.h[0].attn.c_attn.weight),
        (grads.blocks[1].mlp[0].weight, theirs.h[1].ln_2.weight),
    ]:
        assert_allclose(fs.to_numpy(found), parameter.grad, atol=1e-3 * float(parameter.grad.abs().max()))


def test_the_server_gives_the_same_embeddings(device, minilm_folder, monkeypatch):
    test_utils = pytest.importorskip("aiohttp.test_utils", reason="the server needs aiohttp")
    import embedding_server

    reference, tokenizer = (
        transformers.BertModel.from_pretrained(minilm_folder),
        pretrained.tokenizer(minilm_folder),
    )
    with torch.no_grad():
        states = [reference(torch.tensor([tokenizer.encode(text).ids])).last_hidden_state for text in TEXTS]
    expected = torch.nn.functional.normalize(torch.cat([state.mean(1) for state in states]))

    served = []
    monkeypatch.setattr(embedding_server.web, "run_app", lambda app, host, port: served.extend([app, host]))
    embedding_server.main(["--model", str(minilm_folder)])
    app, host = served
    assert host == "127.0.0.1"

    async def ask():
        async with test_utils.TestClient(test_utils.TestServer(app)) as client:
            return await (await client.post("/embed", json={"texts": TEXTS})).json()

    assert_allclose(asyncio.run(ask())["embeddings"], expected, rtol=0, atol=1e-4)
