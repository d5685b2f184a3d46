"""PyTorch's names give errors that name ours."""

import dataclasses
import re

import numpy as np
import pytest

import fusile as fs
from fusile import _missing, nn, optim


@pytest.mark.parametrize(
    ("holder", "name", "advice"),
    [
        (fs, "no_grad", "fs.stop_gradient"),
        (fs, "softmax", "fs.nn.softmax"),
        (nn, "Linear", "nn.Dense"),
        (nn, "ReLU", "nn.relu"),
        (nn.init, "kaiming_normal_", "he_normal"),
        (optim, "lr_scheduler", "cosine_decay"),
        (nn.Flatten(), "eval", "nn.inference_mode"),
        (nn.Flatten(), "parameters", "fs.grad"),
        (nn.Flatten(), "forward", "__call__"),
        (optim.Adam(), "step", "optimizer.update"),
        (optim.LBFGS(), "step", "optimizer.minimize"),
    ],
)
def test_a_name_is_missing_and_says_what_to_use(holder, name, advice):
    with pytest.raises(AttributeError, match=f"'{name}', which is PyTorch's name.*{advice}"):
        getattr(holder, name)
    assert name not in dir(holder)


def test_the_advice_is_for_missing_names_and_leads_to_present_ones():
    modules = {"": fs, "fs": fs, "nn": nn, "nn.init": nn.init, "optim": optim}
    texts = [*_missing.MODULE_METHODS.values(), *_missing.OPTIMIZER_METHODS.values()]
    for names, text in _missing.ARRAY_METHODS.items():
        assert not any(hasattr(fs.Array, name) or hasattr(np.ndarray, name) for name in names.split())
        texts += [text.format(name=name) for name in names.split()]
    for module, table in _missing._PYTORCH.items():
        for name in " ".join(table).split():
            assert not hasattr(modules[module], name)
            texts.append(_missing.explain(name, module))
    for first, rest in re.findall(r"(?<![\w.])(fs|nn|optim)((?:\.\w+)+)", " ".join(texts)):
        found = modules[first]
        for part in rest.split(".")[1:]:
            found = getattr(found, part)


@pytest.mark.parametrize(
    ("name", "advice"),
    [("backward", "fs.grad"), ("cuda", "fs.gpu"), ("detach", "fs.stop_gradient"), ("relu", "nn.relu")],
)
def test_an_array_says_what_to_use(name, advice):
    x = fs.ones(2, device="cpu")
    with pytest.raises(AttributeError, match=f"'{name}', which is PyTorch's name.*{advice}"):
        getattr(x, name)()
    with pytest.raises(AttributeError, match=r"'requires_grad', which is PyTorch's name.*fs\.grad"):
        x.requires_grad = True
    assert name not in dir(x)
    assert "sum" in dir(x)


def test_forward_in_place_of_call_is_explained():
    class Ported(nn.Module):
        def forward(self, x):
            return 2 * x

    class Calling:
        def __call__(self, x):
            return self.forward(x)

    with pytest.raises(TypeError, match=r"Ported defines forward.*Rename it to __call__"):
        Ported()(1)
    assert Ported().forward(1) == type("Mixed", (Ported, Calling), {})()(1) == 2


def test_a_module_may_have_those_names_itself():
    class Trainable:
        def eval(self):
            return "mine"

    @dataclasses.dataclass
    class Own(nn.Module, Trainable):
        train: bool
        half: int = 3

    model = fs.tree.map(lambda leaf: leaf, Own(True))
    assert (model.eval(), model.train, model.half) == ("mine", True, 3)
    assert {"eval", "train", "half"} <= set(dir(model))
