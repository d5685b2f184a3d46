"""The example and the benchmark that need `fs.jit` most are recorded once, and run as graphs."""

import sys
from functools import partial
from pathlib import Path

import gpt2
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fusile as fs

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import workloads

del sys.path[0]  # its other modules have the names of packages that tests import

pytestmark = pytest.mark.filterwarnings("error")


def random_arrays(shapes):
    rng = np.random.default_rng(0)
    return [fs.asarray(rng.random(shape, np.float32) - 0.5) for shape in shapes]


def test_decoding_with_gpt2(graph_counter):
    layers = {"attn.c_attn": (8, 24), "attn.c_proj": (8, 8), "mlp.c_fc": (8, 32), "mlp.c_proj": (32, 8)}
    layers = {f"h.0.{name}": shape for name, shape in (layers | {"ln_1": (8,), "ln_2": (8,)}).items()}
    layers |= {"ln_f": (8,), "wte": (20, 8), "wpe": (12, 8)}
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[-1] for name, shape in layers.items()}
    weights = dict(zip(shapes, random_arrays(shapes.values()), strict=True))
    model = gpt2.GPT2({"n_head": 2, "n_layer": 1, "layer_norm_epsilon": 1e-5}, weights)

    decoder, plain, texts = gpt2.Decoder(model, 12), gpt2.Decoder(model, 12), []
    plain.replay = plain.advance
    graph_counter.warm(lambda: texts.append(list(decoder([3], 11))))
    assert texts == [list(plain([3], 11))] * len(texts)
    assert len(decoder.replay._variants.known) == 1


def test_the_gradient_of_an_mlp(graph_counter):
    loss, shapes, _, count = workloads.gradient_cases()["mlp_grad"]
    gradient, arrays = fs.grad(partial(loss, fs), tuple(range(count))), random_arrays(shapes)
    jitted = fs.jit(gradient)
    graph_counter.warm(lambda: jitted(*arrays))
    for found, expected in zip(jitted(*arrays), gradient(*arrays), strict=True):
        assert_allclose(fs.to_numpy(found), fs.to_numpy(expected), rtol=1e-4, atol=1e-6)
    assert len(jitted._variants.known) == 1
