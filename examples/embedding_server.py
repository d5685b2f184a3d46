"""Serves sentence embeddings. Requests that arrive while the device is busy share its next batch.

curl localhost:8080/embed -d '{"texts": ["a cat", "a kitten"]}'
"""

import argparse
import asyncio
import json
import math

import numpy as np
import pretrained
from aiohttp import web
from minilm import MiniLM

import fusile as fs

MOST_TEXTS = 64  # in a request, and in a batch
MOST_BYTES = 256 * 1024
MOST_WAITING = 4096


class Batcher:
    def __init__(self, model):
        self.model = model
        self.waiting = asyncio.Queue()

    def submit(self, tokens):
        """A future of the vector for one text."""
        future = asyncio.get_running_loop().create_future()
        self.waiting.put_nowait((tokens, future))
        return future

    async def run(self):
        while True:
            batch = [await self.waiting.get()]
            while len(batch) < MOST_TEXTS and not self.waiting.empty():
                batch.append(self.waiting.get_nowait())
            texts, futures = zip(*batch, strict=True)
            try:
                vectors = await self.embed(texts)
            except Exception as error:  # these requests fail, and the server goes on
                for future in futures:
                    if not future.cancelled():
                        future.set_exception(error)
            else:
                for future, vector in zip(futures, vectors, strict=True):
                    if not future.cancelled():
                        future.set_result(vector.tolist())

    async def embed(self, texts):
        lengths = np.array([len(text) for text in texts])
        width = min(16 * math.ceil(lengths.max() / 16), len(self.model.places))  # fewer shapes to plan for
        is_real = np.arange(width) < lengths[:, None]
        tokens = np.zeros(is_real.shape, np.int32)
        tokens[is_real] = np.concatenate(texts)
        tokens, is_real = fs.to_device((tokens, is_real), self.model.places.device)
        return await fs.aio.to_numpy(self.model(tokens, is_real))  # the loop is free until the device is done


def refusal(status, message):
    return web.json_response({"error": message}, status=status)


def make_app(model, tokenizer):
    batcher, most_tokens = Batcher(model), len(model.places)

    async def embed(request):
        try:
            texts = json.loads(await request.read())["texts"]
            if not isinstance(texts, list) or not texts:
                raise TypeError
            "".join(texts).encode()  # only strings pass, and only valid Unicode
        except (KeyError, RecursionError, TypeError, ValueError):
            return refusal(400, 'the body must be JSON like {"texts": ["one or more strings"]}')
        if len(texts) > MOST_TEXTS:
            return refusal(413, f"a request holds at most {MOST_TEXTS} texts, not {len(texts)}")
        encoded = await asyncio.to_thread(tokenizer.encode_batch, texts)
        if (longest := max(map(len, encoded))) > most_tokens:
            return refusal(413, f"a text holds at most {most_tokens} tokens, not {longest}")
        if batcher.waiting.qsize() > MOST_WAITING:
            return refusal(429, "too many texts are waiting; try again later")
        vectors = await asyncio.gather(*[batcher.submit(text.ids) for text in encoded])
        return web.json_response({"embeddings": vectors})

    async def batching(app):
        task = asyncio.create_task(batcher.run())
        yield
        task.cancel()
        await asyncio.wait([task])

    app = web.Application(client_max_size=MOST_BYTES)
    app.router.add_post("/embed", embed)
    app.cleanup_ctx.append(batching)
    return app


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument(
        "--model",
        default="sentence-transformers/all-MiniLM-L6-v2",
        help="a name on Hugging Face, or a folder",
    )
    args = parser.parse_args(argv)

    folder = pretrained.locate(args.model)
    model = MiniLM(*pretrained.read(folder))
    web.run_app(make_app(model, pretrained.tokenizer(folder)), host=args.host, port=args.port)


if __name__ == "__main__":
    main()
