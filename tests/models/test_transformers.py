"""The examples against `transformers`: small random models of their kinds, and the published ones."""

import asyncio
import json
import re

import gpt2
import lora
import numpy as np
import pretrained
import pytest
import resnet
import smollm
from numpy.testing import assert_allclose
from thinning import thin

import fusile as fs
from fusile import nn

REASON = "the reference is missing: pip install 'fusile[reference]'"
transformers = pytest.importorskip("transformers", reason=REASON)
torch = pytest.importorskip("torch", reason=REASON)
safetensors_torch = pytest.importorskip("safetensors.torch")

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


@either("HuggingFaceTB/SmolLM2-135M-Instruct")
def smollm_folder(request, tmp_path_factory):
    if request.param != "random":
        return pretrained.locate(request.param)
    sizes = {"vocab_size": 97, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True, eos_token_id=96)
    return random_model(tmp_path_factory.mktemp("smollm"), transformers.LlamaForCausalLM, config)


@either("timm/resnet18.a1_in1k")
def resnet_folder(request, tmp_path_factory):
    if request.param != "random":
        return pretrained.locate(request.param)
    folder, reference = tmp_path_factory.mktemp("resnet"), resnet_reference(7, 4)
    for name, value in reference.state_dict().items():
        if "normalization" in name and value.ndim:
            value += 0.2 * torch.rand_like(value)
    weights = {in_timm(name): value for name, value in reference.state_dict().items()}
    safetensors_torch.save_file(weights, folder / "model.safetensors")
    settings = {"input_size": [3, 32, 32], "crop_pct": 0.95, "mean": [0.5] * 3, "std": [0.25] * 3}
    config = {"num_classes": 7, "num_features": 32, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def resnet_reference(classes, width):
    """The network of timm, which cannot be imported without torchvision."""
    torch.manual_seed(0)
    sizes = {"embedding_size": width, "hidden_sizes": [width << n for n in range(4)], "depths": [2] * 4}
    config = transformers.ResNetConfig(**sizes, layer_type="basic", num_labels=classes)
    return transformers.ResNetForImageClassification(config).eval()


def in_timm(name):
    for pattern, replacement in {
        r"resnet.embedder.embedder": "layer.0",
        r"resnet.encoder.stages.(\d).layers": lambda found: f"layer{int(found[1]) + 1}",
        r"layer\.(\d).convolution": lambda found: f"conv{int(found[1]) + 1}",
        r"layer\.(\d).normalization": lambda found: f"bn{int(found[1]) + 1}",
        r"shortcut.convolution": "downsample.0",
        r"shortcut.normalization": "downsample.1",
        r"classifier.1": "fc",
    }.items():
        name = re.sub(pattern, replacement, name)
    return name


def test_resnet_has_the_same_logits_for_a_photograph(device, resnet_folder, tmp_path, capsys):
    datasets = pytest.importorskip("sklearn.datasets", reason="the photograph comes from scikit-learn")
    path, config = datasets.load_sample_images().filenames[0], pretrained.config(resnet_folder)
    reference = resnet_reference(config["num_classes"], config["num_features"] // 8)
    weights = safetensors_torch.load_file(resnet_folder / "model.safetensors")
    reference.load_state_dict({name: weights[in_timm(name)] for name in reference.state_dict()})
    images = resnet.prepared(path, config["pretrained_cfg"])[None]
    with torch.no_grad():
        logits = reference(torch.tensor(images)).logits
    assert_allclose(fs.to_numpy(resnet.load(resnet_folder)(images)), logits, rtol=1e-4, atol=1e-3)

    (tmp_path / "config.json").write_text(json.dumps({"id2label": {n: f"class {n}" for n in range(1000)}}))
    resnet.main([str(path), "--model", str(resnet_folder), "--labels", str(tmp_path)])
    assert capsys.readouterr().out.startswith(f"{path}: class {int(logits.argmax())} ")


@pytest.mark.filterwarnings("error:fs.jit")
def test_smollm_has_the_same_logits_and_greedy_tokens_for_a_ragged_batch(device, smollm_folder):
    reference = transformers.LlamaForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32)
    prompts = [pretrained.tokenizer(smollm_folder).encode(text).ids for text in TEXTS[:2]]
    model = smollm.load(smollm_folder)
    with torch.no_grad():
        logits = reference(torch.tensor(prompts[:1])).logits
        assert_allclose(fs.to_numpy(model(fs.asarray(prompts[:1]))), logits, rtol=0, atol=1e-3)
        for prompt, answer in zip(prompts, smollm.generate(model, prompts, 6, temperature=0), strict=True):
            logits = reference(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            assert len(answer) == 6 and answer == logits.argmax(-1).tolist()


@pytest.mark.filterwarnings("error:fs.jit")
def test_smollm_samples_likely_tokens_in_half_precision(device, smollm_folder, capsys):
    reference = transformers.LlamaForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32)
    tokenizer, end = pretrained.tokenizer(smollm_folder), pretrained.config(smollm_folder)["eos_token_id"]
    prompt = tokenizer.encode(smollm.CHAT.format("a dog")).ids
    model = smollm.load(smollm_folder, fs.bfloat16)
    answers = smollm.generate(model, [prompt] * 2, 8, end, temperature=2, top_k=4, top_p=0.9, rng=0)
    assert answers[0] != answers[1]
    for answer in answers:
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        assert (logits[range(len(answer)), answer] > logits.topk(4).values[:, -1] - 0.5).all()

    options = ["--tokens=8", "--temperature=2", "--top-k=4", "--seed=0", f"--model={smollm_folder}"]
    smollm.main(["a dog", "a dog", *options])
    assert capsys.readouterr().out == "".join(f"> a dog\n{tokenizer.decode(each)}\n\n" for each in answers)


@pytest.mark.filterwarnings("error:fs.jit")
@pytest.mark.parametrize("smollm_folder", ["random"], indirect=True)
def test_lora_lowers_the_loss_and_resumes_bit_for_bit(device, smollm_folder, tmp_path, capsys):
    thin(device)
    (tmp_path / "lessons.json").write_text(json.dumps({"the cat": "sat on", "a dog": "looked"}))

    def run(folder, *options):
        paths = [
            f"--model={smollm_folder}",
            f"--lessons={tmp_path}/lessons.json",
            f"--folder={tmp_path / folder}",
        ]
        lora.main([*paths, "--batch=1", "--steps=40", "--lr=0.005", *options])
        return fs.to_numpy(nn.load(tmp_path / folder / "checkpoint.safetensors")), capsys.readouterr()

    unbroken, _ = run("unbroken")
    run("resumed", "--stop-after=13")
    resumed, printed = run("resumed")
    assert printed.out.startswith("resuming after step 13\n> the cat\n")
    assert float(re.findall(r"40/40 .*loss=([\d.]+)", printed.err)[-1]) < 4  # it starts at 4.7
    assert all(name == "state.step" or ".lora_" in name for name in resumed)
    np.testing.assert_equal(resumed, unbroken)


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
