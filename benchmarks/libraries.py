"""Fusile and its peers behind one interface. A peer is imported only when it is asked for."""

import os
from functools import partial
from types import SimpleNamespace

import numpy as np

import fusile as fs


class Library:
    """`function(f, n)` is `f` as this library runs it, or its gradient in `n` arguments, or else None."""

    def function(self, f, differentiated):
        return None if differentiated else partial(f, self.xp)

    def wait(self, result):
        pass

    def to_host(self, x):
        return np.asarray(x)

    def peak_bytes(self, call):
        """The most memory that one call takes beyond its inputs, or None if the library cannot tell."""

    def release(self):
        pass


class Fusile(Library):
    xp = fs

    def __init__(self, device, replay=False):
        self.device, self.replay = device, replay

    def from_host(self, x):
        return fs.asarray(x, device=self.device)

    def function(self, f, differentiated):
        run = partial(f, fs)
        if differentiated:
            run = fs.grad(run, tuple(range(differentiated)))
        if self.replay:
            return fs.jit(run)

        def forced(*args):
            result = run(*args)
            fs.eval(result)
            return result

        return forced

    def wait(self, result):
        fs.synchronize(result)

    def peak_bytes(self, call):
        fs.reclaim()
        before = fs.memory_stats(self.device).used
        self.wait(call())
        return fs.memory_stats(self.device).peak - before

    def release(self):
        fs.reclaim()


class NumPy(Library):
    xp = np
    from_host = staticmethod(np.asarray)


class CuPy(Library):
    def __init__(self):
        import cupy

        self.xp, self.from_host, self.to_host = cupy, cupy.asarray, cupy.asnumpy

    def wait(self, result):
        self.xp.cuda.get_current_stream().synchronize()

    def release(self):
        self.xp.get_default_memory_pool().free_all_blocks()


class PyTorch(Library):
    def __init__(self, compiled=False):
        import torch

        self.torch, self.compiled = torch, compiled
        same = ("tanh", "sin", "cos", "atan2", "sqrt", "abs", "exp", "sum", "mean", "argmin", "where")
        same += ("stack", "concatenate", "cumsum")
        self.xp = SimpleNamespace(max=torch.amax, **{name: getattr(torch, name) for name in same})

    def from_host(self, x):
        return self.torch.from_numpy(x).cuda()

    def to_host(self, x):
        return x.cpu().numpy()

    def function(self, f, differentiated):
        if self.compiled:
            self.torch.compiler.reset()  # or a second shape of one function would compile for dynamic sizes
        run = partial(self.torch.compile(f) if self.compiled else f, self.xp)
        if not differentiated:
            return run

        def gradient(*args):
            leading = [x.requires_grad_() for x in args[:differentiated]]
            return self.torch.autograd.grad(run(*args), leading)

        return gradient

    def wait(self, result):
        self.torch.cuda.synchronize()

    def peak_bytes(self, call):
        self.torch.cuda.reset_peak_memory_stats()
        before = self.torch.cuda.memory_allocated()
        self.wait(call())
        return self.torch.cuda.max_memory_allocated() - before

    def release(self):
        self.torch.cuda.empty_cache()


class Jax(Library):
    def __init__(self, platform):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax
        import jax.numpy

        jax.config.update("jax_default_matmul_precision", "highest")
        self.jax, self.xp, self.device = jax, jax.numpy, jax.devices(platform)[0]
        self.wait = jax.block_until_ready

    def from_host(self, x):
        return self.jax.device_put(x, self.device)

    def function(self, f, differentiated):
        run = partial(f, self.xp)
        return self.jax.jit(self.jax.grad(run, tuple(range(differentiated))) if differentiated else run)


class PyOpenCL(Library):
    """pyopencl.array cannot broadcast or reduce along an axis, so most cases raise. Its `sum` needs Mako."""

    def __init__(self):
        import pyopencl as cl
        from pyopencl import array, clmath, tools

        gpu = next(d for p in cl.get_platforms() for d in p.get_devices() if d.type & cl.device_type.GPU)
        self.queue = cl.CommandQueue(cl.Context([gpu]))
        self.pool = tools.MemoryPool(tools.ImmediateAllocator(self.queue))
        self.from_host = partial(array.to_device, self.queue, allocator=self.pool)
        math = {name: getattr(clmath, name) for name in ("tanh", "sin", "cos", "atan2", "sqrt", "exp")}
        self.xp = SimpleNamespace(abs=abs, mean=lambda x: array.sum(x) / np.float32(x.size), **math)

    def to_host(self, x):
        return x.get()

    def wait(self, result):
        self.queue.finish()

    def release(self):
        self.pool.free_held()


def make(name, on_gpu):
    """A peer by its name. A device's name gives Fusile on that device."""
    peers = {
        "numpy": NumPy,
        "cupy": CuPy,
        "torch": PyTorch,
        "compile": partial(PyTorch, compiled=True),
        "jax": partial(Jax, "gpu" if on_gpu else "cpu"),
        "pyopencl": PyOpenCL,
    }
    return peers[name]() if name in peers else Fusile(name)
