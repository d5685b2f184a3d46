"""What to tell somebody who asks for a name that NumPy or PyTorch has, and Fusile lacks.

In each table, a key holds the names that get the same advice.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

_Class = TypeVar("_Class", bound=type)

_NUMPY = {
    "frompyfunc": "Use @fs.elementwise, which compiles a scalar function for the device.",
    "matrix asmatrix bmat": "Use 2-d arrays and @.",
    "nditer nested_iters": "Loop over fs.ndindex(x.shape), or write the loop as a @fs.kernel.",
    "get_bit_generator set_bit_generator": "Use fs.random.get_state and fs.random.set_state.",
}

#: By submodule.
_PYTORCH = {
    "": {
        "tensor Tensor as_tensor from_numpy": "Use fs.asarray, which gives an fs.Array.",
        "no_grad autograd": "Gradients are only taken within fs.grad. There, use fs.stop_gradient.",
        "cat": "Use fs.concat.",
        "clamp": "Use fs.clip.",
        "compile": "Use fs.jit.",
        "cuda": "Use fs.gpu, fs.devices and fs.synchronize.",
        "gather": "Use fs.take_along_axis.",
        "manual_seed": "Use fs.random.seed.",
        "rand randn randint randperm": "Use fs.random, which has NumPy's names.",
        "unsqueeze": "Use fs.expand_dims.",
        "log_softmax logsumexp relu sigmoid softmax": "Use fs.nn.{name}.",
    },
    "nn": {
        "Linear linear": "Use nn.Dense(n_in, n_out), whose weight is the transpose.",
        "Sequential": "Use nn.Chain.",
        "ModuleList ModuleDict ParameterList ParameterDict": "Use a plain list or dict.",
        "Parameter": "Use a plain array: a Module's floating arrays are its parameters.",
        "Identity": "Use a function: lambda x: x.",
        "Conv1d Conv2d Conv3d": "Use nn.Conv, with a size for each axis: nn.Conv(n_in, n_out, (3, 3)).",
        "ConvTranspose1d ConvTranspose2d ConvTranspose3d": "Use nn.ConvTranspose, with a size for each axis.",
        "MaxPool1d MaxPool2d MaxPool3d": "Use nn.MaxPool, with a size for each axis: nn.MaxPool((2, 2)).",
        "AvgPool1d AvgPool2d AvgPool3d": "Use nn.AvgPool, with a size for each axis: nn.AvgPool((2, 2)).",
        "AdaptiveAvgPool1d AdaptiveAvgPool2d": "Use nn.AvgPool, or x.mean((-2, -1)) for a whole image.",
        "BatchNorm1d BatchNorm2d BatchNorm3d": "Use nn.BatchNorm.",
        "InstanceNorm1d InstanceNorm2d InstanceNorm3d": "Use nn.GroupNorm(channels, channels).",
        "MultiheadAttention": "Use nn.MultiHeadAttention.",
        "scaled_dot_product_attention": "Use nn.attention.",
        "interpolate UpsamplingNearest2d UpsamplingBilinear2d": "Use nn.Upsample.",
        "ELU GELU ReLU SiLU Sigmoid Softmax Softplus": "Use the function nn.{lower}, also in a Chain.",
        "LeakyReLU": "Use the function nn.leaky_relu, also in a Chain.",
        "LogSoftmax": "Use the function nn.log_softmax, also in a Chain.",
        "Tanh tanh": "Use the function fs.tanh, also in a Chain.",
        "CrossEntropyLoss NLLLoss nll_loss": "Use the function nn.cross_entropy, which takes logits.",
        "BCELoss BCEWithLogitsLoss binary_cross_entropy_with_logits": (
            "Use the function nn.binary_cross_entropy, which takes logits."
        ),
        "MSELoss": "Use the function nn.mse_loss.",
        "L1Loss": "Use the function nn.l1_loss.",
        "HuberLoss SmoothL1Loss": "Use the function nn.huber_loss.",
        "functional": "The functions are in nn itself, as nn.relu is.",
        "utils": "Use fs.optim.clip_by_global_norm to clip, and fs.tree.ravel for a vector of parameters.",
    },
    "nn.init": {
        "xavier_uniform_ xavier_normal_": "Assign nn.init.glorot_uniform(shape) or glorot_normal(shape).",
        "kaiming_uniform_ kaiming_normal_": "Assign nn.init.he_uniform(shape) or he_normal(shape).",
        "trunc_normal_": "Assign nn.init.truncated_normal(shape, std).",
        "orthogonal_": "Assign nn.init.orthogonal(shape).",
        "normal_ uniform_": "Write weight[...] = fs.random.normal(0, std, weight.shape), or uniform.",
        "constant_ ones_ zeros_": "Write weight[...] = value.",
    },
    "optim": {
        "lr_scheduler": "Pass a schedule as lr, such as optim.cosine_decay(peak, steps).",
        "swa_utils": "Use optim.Average.",
    },
}

MODULE_METHODS = {
    "forward": "Define __call__, and call the model itself: model(x).",
    "eval": "Use model = nn.inference_mode(model).",
    "train": "Use model = nn.inference_mode(model, False).",
    "parameters named_parameters": (
        "Pass the model itself to fs.grad and to optimizer.init. fs.tree.named(model) lists what it holds."
    ),
    "state_dict": "Use nn.save(path, model), or fs.tree.named(model).",
    "load_state_dict": "Use model = nn.load(path, like=model), or fs.tree.join(model, arrays).",
    "to cpu cuda": "Use model = fs.to_device(model, device), fs.gpu(model) or fs.cpu(model).",
    "bfloat16 double float half": "Use model = fs.to_device(model, device, dtype).",
    "requires_grad_": "Use model = nn.freeze(model), or nn.freeze(model, False).",
    "register_buffer": "Set the attribute, and name it in the class's `buffers`.",
    "add_module register_parameter": "Set the attribute.",
    "backward": "Use grads = fs.grad(loss)(model), where loss is a function of the model.",
    "apply children modules named_buffers named_children named_modules": (
        "A model is a tree. Use fs.tree.named(model) to list it, and fs.tree.map_with_path to change it."
    ),
    "zero_grad": "Each call of fs.grad gives new gradients, so there are none to clear.",
}

ARRAY_METHODS = {
    "backward grad grad_fn requires_grad requires_grad_ retain_grad": (
        "Use grads = fs.grad(f)(x), which differentiates a function in its arguments."
    ),
    "detach detach_": "Use fs.stop_gradient(x).",
    "cuda": "Use fs.gpu(x).",
    "cpu": "Use fs.cpu(x), or fs.to_numpy(x) for a NumPy array.",
    "numpy": "Use fs.to_numpy(x).",
    "to": "Use x.to_device(device) or x.astype(dtype).",
    "is_cuda": "Use x.device.",
    "bfloat16 bool double float half int long type type_as": "Use x.astype(dtype).",
    "clone": "Use x.copy().",
    "contiguous": "Use fs.ascontiguousarray(x). No operation requires it.",
    "dim": "Use x.ndim.",
    "numel": "Use x.size.",
    "t": "Use x.T.",
    "permute": "Use x.transpose(axes).",
    "unsqueeze": "Use x[None] or fs.expand_dims(x, axis).",
    "expand expand_as": "Use fs.broadcast_to(x, shape).",
    "reshape_as view_as": "Use x.reshape(shape).",
    "chunk split": "Use fs.split(x, count, axis).",
    "gather": "Use fs.take_along_axis(x, indices, axis).",
    "scatter_": "Use fs.put_along_axis(x, indices, values, axis).",
    "masked_fill masked_fill_": "Use fs.where(mask, value, x).",
    "clamp clamp_": "Use x.clip(low, high).",
    "copy_ fill_ zero_": "Write x[...] = value.",
    "add_ div_ mul_ sub_": "Write x += y, x /= y, x *= y or x -= y.",
    "bmm matmul mm": "Write x @ y.",
    "norm": "Use fs.linalg.norm(x).",
    "topk": "Use fs.top_k(x, k).",
    "abs cos exp log pow sin sqrt square tanh": "Use the function fs.{name}.",
    "log_softmax logsumexp relu sigmoid softmax": "Use the function nn.{name}.",
}

OPTIMIZER_METHODS = {
    "step": "Use model, state = optimizer.update(model, grads, state).",
    "zero_grad": MODULE_METHODS["zero_grad"],
    "param_groups add_param_group": "Use optim.Grouped, and pass a schedule as lr.",
    "state_dict load_state_dict": "The state is a tree from optimizer.init, for nn.save and nn.load.",
}


def explain(name: str, submodule: str = "") -> str:
    path = f".{submodule}" if submodule else ""
    message = f"module 'fusile{path}' has no attribute {name!r}"
    if advice := _advice(_PYTORCH.get(submodule, {}), name):
        return f"{message}, which is PyTorch's name. {advice.format(name=name, lower=name.lower())}"
    if name.startswith("_") or name not in dir(getattr(np, submodule, None) if submodule else np):
        return message
    return f"{message}, although NumPy has. {_advice(_NUMPY, name) or on_the_host(f'numpy{path}.{name}')}"


def on_the_host(name: str) -> str:
    return f"To use {name} on the host, move arrays with fs.to_numpy and fs.asarray."


def _advice(table: dict[str, str], name: str) -> str | None:
    return next((text for names, text in table.items() if name in names.split()), None)


# Methods


def advising(methods: dict[str, str]) -> Callable[[_Class], _Class]:
    """A class decorator. A `__getattr__` would do too, but it slows the reading of every attribute."""

    def decorate(cls: Any) -> Any:
        for names, advice in methods.items():
            for name in names.split():
                absent = _Absent if cls.__dictoffset__ else _Unsettable
                setattr(cls, name, absent(cls, name, advice.format(name=name)))
        cls.__dir__ = _present
        return cls

    return decorate


class _Absent:
    """Gives way to an attribute of the instance, of a subclass, or of any other base."""

    def __init__(self, home: type, name: str, advice: str) -> None:
        self._home, self._name, self._advice = home, name, advice

    def __get__(self, instance: Any, cls: type) -> Any:
        others = super(self._home, cls if instance is None else instance)
        if (found := getattr(others, self._name, self)) is not self:
            return found
        raise self._error(cls)

    def _error(self, cls: type) -> AttributeError:
        return AttributeError(
            f"{cls.__name__!r} has no attribute {self._name!r}, which is PyTorch's name. {self._advice}"
        )


class _Unsettable(_Absent):
    """For a class whose instances take no new attributes, as in `x.requires_grad = True`."""

    def __set__(self, instance: Any, value: Any) -> None:
        raise self._error(type(instance))


def _present(instance: Any) -> list[str]:
    bases = type(instance).__mro__
    members = {name for base in bases for name, x in vars(base).items() if not isinstance(x, _Absent)}
    return [*members.union(getattr(instance, "__dict__", ()))]


def refuse_forward(cls: Any) -> None:
    """Explains the failure of a call, if the class has a `forward` and no `__call__`."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if inherited := getattr(super(cls, self), "__call__", None):  # noqa: B004  (from a subclass's base)
            return inherited(*args, **kwargs)
        raise TypeError(f"{cls.__name__} defines forward, which is PyTorch's name. Rename it to __call__.")

    if callable(vars(cls).get("forward")) and not any("__call__" in vars(base) for base in cls.__mro__):
        cls.__call__ = call
