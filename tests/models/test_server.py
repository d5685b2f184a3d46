"""The embedding server's batching and refusals, over loopback, with a model that counts letters."""

import asyncio

import pytest

import fusile as fs

test_utils = pytest.importorskip("aiohttp.test_utils", reason="the server needs aiohttp")
tokenizers = pytest.importorskip("tokenizers", reason="the server needs tokenizers")
import embedding_server  # noqa: E402


class Counter:
    """A text's vector is its length and how many of its words are "b". The word "bad" breaks the model."""

    def __init__(self):
        self.places, self.batches = fs.zeros(8, fs.float32), []

    def __call__(self, tokens, is_real):
        self.batches.append(len(tokens))
        if (fs.to_numpy(tokens) == 2).any():
            raise RuntimeError("the model broke")
        return fs.stack([is_real.sum(1), tokens.sum(1)], 1)


def serve(model, conversation):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "bad": 2}, unk_token="a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()

    async def main():
        server = test_utils.TestServer(embedding_server.make_app(model, tokenizer))
        async with test_utils.TestClient(server) as client:
            await conversation(client)

    asyncio.run(main())


async def embed(client, *texts):
    return (await (await client.post("/embed", json={"texts": texts})).json())["embeddings"]


def test_requests_that_arrive_during_a_batch_share_the_next(device, monkeypatch):
    model, submit, to_numpy = Counter(), embedding_server.Batcher.submit, fs.aio.to_numpy

    async def conversation(client):
        submitted, all_in = [], asyncio.Event()

        def counted(self, tokens):
            submitted.append(tokens)
            if len(submitted) == 8:
                all_in.set()
            return submit(self, tokens)

        async def slow_device(vectors):
            await all_in.wait()
            return await to_numpy(vectors)

        monkeypatch.setattr(embedding_server.Batcher, "submit", counted)
        monkeypatch.setattr(fs.aio, "to_numpy", slow_device)
        answers = await asyncio.gather(*[embed(client, "a " + "b " * n) for n in range(8)])
        assert answers == [[[n + 1, n]] for n in range(8)]

    serve(model, conversation)
    assert len(model.batches) <= 2


def test_bad_requests_are_refused_and_the_server_goes_on(device):
    bodies = [
        *[(body, 400) for body in (b"", b"{", b"\xff", b"[]", b"3", b"{}", b"[" * 50_000)],
        *[(b'{"texts": %s}' % texts, 400) for texts in (b'"a"', b"[]", b"[1]", b'[["a"]]', rb'["\ud800"]')],
        (b'{"texts": [%s"a"]}' % (b'"a", ' * embedding_server.MOST_TEXTS), 413),
        (b'{"texts": ["%s"]}' % (b"a " * 9), 413),
        (b" " * (embedding_server.MOST_BYTES + 1), 413),
        (b'{"texts": ["bad"]}', 500),
    ]

    async def conversation(client):
        for body, status in bodies:
            assert (await client.post("/embed", data=body)).status == status, body[:40]
        assert await embed(client, "a b", "b") == [[2, 1], [1, 1]]

    serve(Counter(), conversation)
