"""A CPU whose attention and convolution routines are played by PyTorch, under the contract of their specs."""

from contextlib import contextmanager
from functools import cache, partial

import numpy as np
import torch

from fusile._backends.cpu.backend import CpuQueue
from fusile._backends.device_table import Device
from fusile._runtime.protocol import ROLES, ROW_ALIGNMENT, Attention, Convolution, Refusal, Routine


@cache
def device(refuses=lambda spec: False):
    """It has an engine of its own, since recipes remember which routines an engine has."""
    played = Device("cpu", 0)
    backend = played._engine.backend
    backend.routine = partial(routine, backend.routine, refuses)
    backend.new_queue, backend.loads_when_idle = partial(LendingQueue, 1), True
    return played


class LendingQueue(CpuQueue):
    """As on CUDA, a handle serves as an address."""

    @contextmanager
    def borrow(self, nbytes):
        scratch = np.full(nbytes + 256, 0xFF, np.uint8)
        yield scratch.ctypes.data + -scratch.ctypes.data % 256
        self.call(scratch.view, False)  # which keeps it until then

    def launch(self, entry, grid, group, addresses, *rest):
        addresses = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in addresses]
        super().launch(entry, grid, group, addresses, *rest)


def routine(others, refuses, spec):
    if not isinstance(spec, Attention | Convolution):
        return others(spec)
    if isinstance(spec, Convolution) and (spec.dtype, spec.unknown) == (np.float32, "filters"):
        return None
    name = type(spec).__name__.lower()
    return Routine(name, refuse, enqueues=True) if refuses(spec) else Routine(name, partial(run, spec))


def refuse(*_):
    raise Refusal


def run(spec, queue, *memories):
    arrays = []
    for (dtype, shape, strides, offset), memory in zip(spec.operands, memories, strict=True):
        assert offset * dtype.itemsize % ROW_ALIGNMENT == 0 and 1 in (strides[1], strides[-1])
        steps = [step * dtype.itemsize for step in strides]
        arrays.append(np.ndarray(shape, dtype, memory, offset * dtype.itemsize, steps))
    with np.errstate(invalid="ignore"):  # the results hold anything yet
        given = [torch.tensor(np.float64(x)) for x in arrays]
    results = attend(spec, *given) if isinstance(spec, Attention) else convolve(spec, *given)
    for out, result in zip(arrays[-len(results) :], results, strict=True):
        out[...] = result.numpy()


def attend(spec, q, k, v, *others):
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = spec.scale * q @ k.mT + (others[0] if spec.has_bias else 0)
    if spec.causal:
        assert q.shape == k.shape
        scores = scores + torch.full(scores.shape[-2:], -np.inf).triu(1)
    if not spec.backward:
        return scores.softmax(-1).nan_to_num() @ v, scores.logsumexp(-1, keepdim=True)
    assert not spec.has_bias or others[0].shape[2] == q.shape[2]
    y, logarithms, dy = others[spec.has_bias : -3]
    weights = (scores - logarithms).exp()
    slopes = spec.scale * weights * (dy @ v.mT - (dy * y).sum(-1, keepdim=True))
    return slopes @ k, *[x.unflatten(1, (-1, group)).sum(2) for x in (slopes.mT @ q, weights.mT @ dy)]


def convolve(spec, *arrays):
    named = dict(zip([*[role for role in ROLES if role != spec.unknown], spec.unknown], arrays, strict=True))
    images, filters, output = (named[role].nan_to_num().requires_grad_() for role in ROLES)
    function = getattr(torch.nn.functional, f"conv{images.ndim - 2}d")
    groups = images.shape[1] // filters.shape[1]
    y = function(images, filters, None, spec.stride, spec.padding, spec.dilation, groups)
    return torch.autograd.grad((y * output).sum(), [images, filters, output][ROLES.index(spec.unknown)])
