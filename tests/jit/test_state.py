"""Stateful programs give the same with `fs.jit` as without it.

A program takes the decorator and yields results. Those that are `replayed` must also never run plain.
"""

import abc
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import gc
import io
import itertools
import logging
import math
import operator
import os
import random
import re
import sys
import tempfile
import threading
import time
import types
import typing
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jit_settings
import numpy as np
import pytest
from jit_rig import counted
from numpy.testing import assert_equal

import fusile as fs
from fusile import nn

REPLAYED, PLAIN = [], []
SCALE = TOTAL = None


def replayed(program):
    REPLAYED.append(program)
    return program


def plain(cause):
    """`cause` is part of the line that the warning shows."""
    return lambda program: PLAIN.append(pytest.param(program, cause, id=program.__name__))


def vector(value=1):
    return fs.full(2, value, fs.float32)


def results(program, wrap):
    return [fs.to_numpy(result) for result in program(wrap)]


def calls(f, count=4):
    return (f(vector(n + 1)) for n in range(count))


def between(f, *changes):
    """Calls twice at the start and after each change, so that there is a replay to go stale."""
    for change in (lambda: None, *changes):
        change()
        yield from calls(f, 2)


def setting(holder, name, *values):
    return [functools.partial(setattr, holder, name, value) for value in values]


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


# What a function reads


@replayed
def a_global(wrap):
    module = sys.modules[__name__]
    module.SCALE = 1
    yield from between(wrap(lambda x: 1 / (x * SCALE)), *setting(module, "SCALE", 2, 0.0, -0.0, vector(3)))


@replayed
def another_module(wrap):
    jit_settings.rate = 1.0
    for f in (lambda x: x * jit_settings.rate, lambda x: jit_settings.scaled(x) + 1):
        yield from between(wrap(f), *setting(jit_settings, "rate", 2.0, 3.0))


@replayed
def a_module_that_is_imported_inside_or_asked_by_a_computed_name(wrap):
    def importing(x):
        from jit_settings import rate

        return x * rate

    for f in (importing, lambda x: x * getattr(jit_settings, "etar"[::-1])):
        jit_settings.rate = 1.0
        yield from between(wrap(f), *setting(jit_settings, "rate", 2.0))


@replayed
def a_builtin_that_is_shadowed_later(wrap):
    yield from between(wrap(lambda x: x * round(1.4)), lambda: globals().update(round=math.ceil))
    del globals()["round"]


@replayed
def a_class_that_is_registered_later(wrap):
    thing, other = type("First", (), {})(), type("Second", (), {})()
    base = abc.ABCMeta("Base", (), {})
    yield from between(wrap(lambda x: x + isinstance(thing, base)), lambda: base.register(type(thing)))
    f = wrap(lambda x: x + isinstance(other, typing.Sized))
    yield from between(f, lambda: collections.abc.Sized.register(type(other)))


@replayed
def keys_whose_hash_is_written_in_python(wrap):
    mode, point = enum.Enum("Mode", "A B"), dataclasses.make_dataclass("Point", ["n"], frozen=True)
    table, settings = {mode.A: 2, mode.B: 3, point(1): 4, point(2): 5}, Thing(key=mode.A)
    f = wrap(lambda x: x * table[settings.key])
    yield from between(f, *setting(settings, "key", mode.B, point(1), point(2)))


@replayed
def constants_of_the_interpreter_and_annotations(wrap):
    def f(x):
        def shifted(y: typing.Annotated[fs.Array, "n"], by: typing.Literal[1, 2]) -> typing.Any:
            return y + by * sys.float_info.radix

        return shifted(x, 2 if sys.version_info > (3,) else 1)

    yield from calls(wrap(f))


@replayed
def a_returned_model_with_attributes_that_are_only_carried(wrap):
    @wrap
    def step(model):
        return fs.tree.map(lambda x: x + 1 if isinstance(x, fs.Array) else x, model)

    model, patterns = type("Model", (nn.Module,), {})(), [re.compile("a"), re.compile("b")]
    model.bias = vector()
    for first, second in [(0, 0), (0, 0), (1, 1), (0, 1), (1, 0)]:
        model.first, model.second, model.library = patterns[first], patterns[second], fs
        model = step(model)
        assert (model.first, model.second, model.library) == (patterns[first], patterns[second], fs)
        yield model.bias


@replayed
def a_slice_that_is_returned(wrap):
    yield from (x[window] for x, window in calls(wrap(lambda x: (x + 1, slice(1, len(x))))))


@replayed
def cells_of_nested_functions(wrap):
    def make(k):
        def change(new):
            nonlocal k
            k = new

        return lambda x: sum(x * k for _ in range(2)), change

    (first, change_first), (second, change_second) = make(1), make(2)
    f = wrap(lambda x: first(x) - 10 * second(x))
    yield from between(f, lambda: change_first(3), lambda: change_second(4))


@replayed
def class_attributes_that_are_inherited_and_shadowed(wrap):
    class Base(abc.ABC):  # noqa: B024
        dt = 1.0

        def step(self, u):
            return u * self.dt

    class Solver(Base):
        @wrap
        def step(self, u):
            return super().step(u) + isinstance(self, Base)

    solver = Solver()
    changes = [*setting(Base, "dt", 2.0), *setting(Solver, "dt", 3.0), *setting(solver, "dt", 4.0)]
    changes += [lambda: delattr(solver, "dt"), *setting(Base, "step", lambda self, u: -u)]
    yield from between(solver.step, *changes)


@replayed
def the_bases_and_the_name_of_a_class(wrap):
    first, second = (type("Base", (), {"k": k}) for k in (1, 2))
    thing = type("A", (first,), {})()
    changes = [*setting(type(thing), "__bases__", (second,)), *setting(type(thing), "__name__", "Longer")]
    yield from between(wrap(lambda x: x * thing.k + len(type(thing).__name__)), *changes)


@plain("__class__ = ")
def an_object_that_changes_its_class(wrap):
    @wrap
    def finish():
        job.__class__ = done

    running, done = type("Running", (), {}), type("Done", (), {})
    for _ in range(3):
        job = running()
        finish()
        yield type(job) is done


@replayed
def the_layout_of_a_numpy_argument(wrap):
    f = wrap(lambda x: x.__iadd__(1))
    for is_writable in (True, True, False):
        host = np.zeros(2, np.float32)
        host.flags.writeable = is_writable
        with contextlib.nullcontext() if is_writable else pytest.raises(ValueError, match="read-only"):
            f(host)
        yield host


@plain("x.strides")
def the_strides_of_a_numpy_argument(wrap):
    f = wrap(lambda x: x + x.strides[0])
    yield from (f(np.zeros(4, np.float32)[::step]) for step in (1, 2, 2))


@plain("reshape(-1)")
def a_write_to_a_reshaped_numpy_argument(wrap):
    f = wrap(lambda x: x.reshape(-1).fill(7))
    for host in [*np.zeros((2, 3, 2), np.float32), *np.zeros((2, 3, 4), np.float32)[..., :2]]:
        f(host)
        yield host


@replayed
def slots_and_properties(wrap):
    class Spring:
        __slots__ = ("_k", "rest")

        @property
        def k(self):
            return 2 * self._k

    spring = Spring()
    spring._k = 1
    f = wrap(lambda x: spring.k * (x - getattr(spring, "rest", 0)))
    yield from between(f, *setting(spring, "_k", 2), *setting(spring, "rest", 5, 6))


@replayed
def computed_names(wrap):
    get, template = operator.attrgetter("w0"), "{0.w0}"
    for read in [
        lambda t: sum(getattr(t, f"w{i}") for i in range(2)),
        lambda t: sum(vars(t).values()),
        lambda t: t.__dict__["w0"],
        lambda t: copy.copy(t).w0,
        lambda t: int(template.format(t)),
        get,
    ]:
        thing = Thing(w0=1, w1=2)
        yield from between(
            wrap(functools.partial(lambda r, t, x: x * r(t), read, thing)), *setting(thing, "w0", 5)
        )


@replayed
def a_class_pattern(wrap):
    def f(x):
        match thing:
            case Thing(size=size):
                return x * size

    thing = Thing(size=1)
    yield from between(wrap(f), *setting(thing, "size", 2))


@replayed
def special_methods(wrap):
    class Table(dict):
        __getattr__ = dict.__getitem__

        def __rmul__(self, k):
            return k * self.factor

    table = Table(factor=2)
    yield from between(wrap(lambda x: x + 3 * table), lambda: table.update(factor=5))


@replayed
def default_arguments(wrap):
    def f(x, scale=1, table=[1], *, shift=0):  # noqa: B006
        return x * scale * table[-1] + shift

    changes = [lambda: f.__defaults__[1].append(4), lambda: f.__kwdefaults__.update(shift=2)]
    yield from between(wrap(f), *changes, *setting(f, "__defaults__", (7, [1])))


@replayed
def containers(wrap):
    items, table, members, window = [1, 2], collections.OrderedDict(a=1, b=2), {1}, collections.deque([1], 2)
    for f, changes in [
        (lambda x: x * items[-1] + len(items), [lambda: items.append(3), items.reverse]),
        (
            lambda x: x * next(iter(table.values())),
            [lambda: table.move_to_end("a"), lambda: table.update(b=7)],
        ),
        (lambda x: x * table.get("c", 1), [lambda: table.update(c=3)]),
        (lambda x: x * (2 in members), [lambda: members.add(2)]),
        (lambda x: x * sum(window), [lambda: window.append(5), lambda: window.append(6)]),
    ]:
        yield from between(wrap(f), *changes)


@replayed
def objects_as_keys_and_weak_references(wrap):
    first, second = Thing(k=1), Thing(k=2)
    table, chosen = {first: 10, second: 20}, [weakref.ref(first)]
    f = wrap(lambda x: x * table[chosen[0]()] + chosen[0]().k)
    yield from between(f, lambda: chosen.insert(0, weakref.ref(second)), *setting(second, "k", 3))


@replayed
def partials_methods_and_callable_objects(wrap):
    class Scaler(Thing):
        def __call__(self, x):
            return x * self.k

    scaler, table = Scaler(k=1), {"k": 1}
    bound = functools.partial(lambda x, get, shift: x * get("k") + shift, get=table.get, shift=0)
    yield from between(wrap(bound), lambda: table.update(k=2), lambda: bound.keywords.update(shift=3))
    yield from between(wrap(scaler), *setting(scaler, "k", 2))
    yield from between(wrap(scaler.__call__), *setting(scaler, "k", 3))


@replayed
def rebound_functions(wrap):
    thing = Thing(activation=fs.abs)
    others = [fs.negative, lambda x: x * 2, lambda x: x * 3]
    yield from between(wrap(lambda x: thing.activation(x)), *setting(thing, "activation", *others))
    yield from between(wrap(others[1]), *setting(others[1], "__code__", others[2].__code__))


@replayed
def plain_objects_as_arguments(wrap):
    mode = enum.Enum("Mode", "UP DOWN")
    f = wrap(lambda x, options, way: x * options.k * (1 if way is mode.UP else -way.value))
    options = types.SimpleNamespace(k=1)
    for options.k, way in [(1, mode.UP), (1, mode.UP), (2, mode.UP), (2, mode.DOWN), (2, mode.UP)]:
        yield f(vector(), options, way)


@replayed
def identity(wrap):
    known = vector()
    f = wrap(lambda x, a, b: x * (x is known) + (a is b))
    one, two = Thing(), Thing()
    for args in [(vector(), one, two), (known, one, two), (vector(), one, one)] * 2:
        yield f(*args)


@replayed
def numpy_operands(wrap):
    thing = Thing(weights=np.ones(4, np.float32), k=np.float32(1))
    f = wrap(lambda x: x * np.sqrt(thing.weights[::2]) * thing.k + fs.random.default_rng(0).random(2))
    yield from between(f, lambda: thing.weights.fill(4), *setting(thing, "k", np.float32(2)))


@replayed
def the_environment_and_local_settings(wrap):
    variable, local = contextvars.ContextVar("scale", default=1), threading.local()
    local.k = 1
    f = wrap(lambda x: x * variable.get() * local.k + int(os.environ.get("JIT_TEST_SHIFT", "0")))
    changes = [
        lambda: variable.set(2),
        lambda: os.environ.update(JIT_TEST_SHIFT="3"),
        *setting(local, "k", 5),
    ]
    yield from between(f, *changes, lambda: os.environ.pop("JIT_TEST_SHIFT"))


@replayed
def what_a_kernel_reads(wrap):
    options = Thing(slope=1.0)
    jit_settings.rate = 1.0

    @fs.elementwise
    def bend(v):
        return jit_settings.scaled(v) if v > 1 else v * options.slope

    for f in (lambda x: bend(x), lambda x: fs.elementwise(lambda v: v * options.slope)(x)):
        changes = [*setting(options, "slope", 2.0, 3.0), *setting(jit_settings, "rate", 4.0)]
        yield from between(wrap(f), *changes)


@replayed
def a_model_and_its_optimizer(wrap):
    model, optimizer = nn.Chain(nn.Dense(2, 2, rng=0), nn.Dropout(0.5)), fs.optim.SGD(0.25)
    state = optimizer.init(model)
    fs.random.seed(0)

    @wrap
    def step(x):
        nonlocal model, state
        model, state = optimizer.update(model, fs.grad(lambda m: m(x).sum())(model), state)
        return model(x)

    yield from calls(step)
    optimizer = fs.optim.SGD(0.5)
    yield from calls(step)
    model = nn.inference_mode(model)
    yield from calls(step)


@replayed
def a_layer_that_fusile_calls_back(wrap):
    class Scaled(nn.Dense):
        bias = property(lambda self: vector(jit_settings.rate), lambda self, value: None)

    jit_settings.rate = 1.0
    yield from between(wrap(Scaled(2, 2, rng=0)), *setting(jit_settings, "rate", 2.0))


@replayed
def functions_that_fusile_calls_back(wrap):
    class Scaled(Thing):
        pass

    @fs.custom_vjp
    def clipped(x):
        return x

    thing = Thing(k=1.0)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (g * thing.k,))
    optimizer = fs.optim.SGD(lambda step: thing.k / 4)
    fs.tree.register(Scaled, lambda node: ([node.u * thing.k], None), lambda _, parts: Scaled(u=parts[0]))
    for f in [
        fs.grad(lambda x: clipped(x).sum()),
        lambda x: optimizer.update(x, x, optimizer.init(x))[0],
        lambda x: fs.tree.leaves(Scaled(u=x)),
    ]:
        yield from between(wrap(f), *setting(thing, "k", 2.0, 1.0))


@replayed
def a_function_that_numpy_calls_back(wrap):
    thing = Thing(k=1.0)
    each = np.vectorize(lambda v: v * thing.k)
    yield from between(wrap(lambda x: x * float(each(1))), *setting(thing, "k", 2.0))


@replayed
def the_name_of_a_function(wrap):
    def named(name):
        return functools.wraps(getattr(fs, name))(lambda: None)

    f = wrap(lambda x, g: x * len(g.__name__))
    yield from (f(vector(), named(name)) for name in ("sum", "sum", "mean"))


@replayed
def seeding_inside_and_spawning_outside(wrap):
    rng = fs.random.RandomState(0)
    yield from (rng.spawn(1)[0].random(2, fs.float32) for _ in calls(wrap(lambda x: rng.seed(1))))


@replayed
def generators_that_are_rebound(wrap):
    thing = Thing(rng=fs.random.default_rng(0))
    f = wrap(lambda x: x + thing.rng.random(2, fs.float32))
    yield from between(f, *setting(thing, "rng", fs.random.default_rng(1), fs.random.default_rng(0)))


@replayed
def a_jitted_function_within_another(wrap):
    thing = Thing(k=1)
    inner = wrap(lambda x: x * thing.k)
    yield from between(wrap(lambda x: inner(x) + 1), lambda: inner(vector()), *setting(thing, "k", 2))


@replayed
def state_that_no_line_reads(wrap):
    class Model(nn.Module):
        def __call__(self, x):
            assert x.shape == (2,)
            with scope():
                if self.verbose:
                    print(time.time(), self.rng.normal())
                log.debug("called")
                return x * getattr(thing, "k", 1)

    @contextlib.contextmanager
    def scope():
        yield

    model, thing, log = Model(), Thing(k=2, steps=0, file=io.StringIO()), logging.getLogger("jit.quiet")
    model.verbose, model.rng = False, np.random.default_rng()
    log.setLevel(logging.INFO)
    yield from between(wrap(model), *setting(thing, "steps", *range(20)))


# What a function does


@replayed
def arrays_that_are_stored(wrap):
    class Slotted:
        __slots__ = ("u",)

    global TOTAL
    TOTAL, cell, thing, slotted = vector(), vector(), Thing(u=vector(), v=vector(2)), Slotted()
    slotted.u, items, table = vector(), [vector()], {"pair": (vector(), vector(2))}

    @wrap
    def f(x):
        global TOTAL
        nonlocal cell
        TOTAL, cell, slotted.u = TOTAL + x, cell * 2, slotted.u - x
        thing.u, thing.v = thing.v, thing.u + x
        items[0] = x
        table["pair"] = table["pair"][1], items[0][::-1] * 3

    for _ in calls(f, 8):
        yield TOTAL, cell, thing.u, thing.v, slotted.u, items[0], table["pair"]


@replayed
def trees_among_the_arguments_are_the_callers_own(wrap):
    @dataclasses.dataclass
    class State:
        u: fs.Array
        parts: dict

    @wrap
    def advance(state):
        state.u = state.u + state.parts["step"]
        state.parts["last"] = state.u * 2
        return state

    for step in (vector(), np.ones(2, np.float32)):
        state = State(vector(), {"step": step, "last": None})
        for _ in range(4):
            advanced = advance(state)
            yield state.u, state.parts["last"], state.parts["step"] is step, advanced is state


@replayed
def state_that_the_first_call_makes(wrap):
    class Average:
        @functools.cached_property
        def decay(self):
            return vector(0.5)

        @wrap
        def __call__(self, x):
            if not hasattr(self, "mean"):
                self.mean = fs.zeros_like(x)
            self.mean = self.decay * self.mean + x
            return self.mean

    for average in [Average(), Average(), Average()] * 3:
        yield average(vector())


@replayed
def results_that_are_plain_objects(wrap):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Pair:
        first: object
        second: object

    def f(x):
        shared = [x * 2]
        return Pair(types.SimpleNamespace(items=shared, host=np.zeros(2)), shared)

    for pair in list(calls(wrap(f))):
        pair.first.host += 1
        yield pair.second[0], pair.first.host, pair.first.items is pair.second


@replayed
def results_that_are_closures(wrap):
    def f(x):
        y = x * 2
        return lambda: y * k

    k = 1
    getters = list(calls(wrap(f)))
    k = 3
    yield from (get() for get in getters)


@replayed
def a_model_whose_functions_refer_to_itself(wrap):
    class Model(nn.Module):
        def __init__(self):
            self.layer = nn.Dense(2, 2, rng=0)
            self.stages = [self.first, lambda x: self.layer(x) / 4]

        def first(self, x):
            return self.layer(x) / 2

    @wrap
    def step(model, x):
        grads = fs.grad(lambda m: m.stages[1](m.stages[0](x)).sum())(model)
        return optimizer.update(model, grads, optimizer.init(model))[0]

    model, optimizer = Model(), fs.optim.SGD(0.25)
    for _ in range(4):
        model = step(model, vector())
        yield [stage(vector()) for stage in model.stages], model.stages[0].__self__ is model


@replayed
def buffers_that_are_rebound_under_grad(wrap):
    class Counting(nn.Module):
        buffers = ("total",)

        def __call__(self, x):
            self.total = self.total + x
            return (self.weight * self.total).sum()

    model = Counting()
    model.weight, model.total = vector(), vector()
    for grads in calls(wrap(lambda x: fs.grad(lambda m: m(x))(model))):
        yield grads.weight, model.total


@replayed
def exceptions(wrap):
    thing = Thing(u=vector(), fails=False)

    @wrap
    def f(x):
        thing.u = thing.u + x
        if thing.fails:
            raise KeyboardInterrupt
        thing.u = thing.u * 2

    for thing.fails in (False, False, True, True, False):
        with contextlib.suppress(KeyboardInterrupt):
            f(vector())
        yield thing.u


@plain("count += 1")
def a_counter(wrap):
    count = 0

    def f(x):
        nonlocal count
        count += 1
        return x * count

    yield from calls(wrap(f))


@plain("f.calls += 1")
def a_counter_on_the_function(wrap):
    @wrap
    def f(x):
        f.calls += 1

    f.calls = 0
    yield from (f.calls for _ in calls(f))


@plain("type(self).last = ")
def an_array_stored_in_a_class(wrap):
    class Tally:
        last = vector()

        @wrap
        def add(self, x):
            type(self).last = self.last + x

    yield from (Tally.last for _ in calls(Tally().add))


@plain("history.append")
def a_list_that_grows(wrap):
    history = []
    yield from calls(wrap(lambda x: history.append(x * 2)))
    yield history


@plain("queue.pop")
def a_queue_that_is_consumed(wrap):
    queue = collections.deque(range(9))
    yield from calls(wrap(lambda x: x * queue.popleft()))


@plain("host[0] += 1")
def a_numpy_array_that_is_written(wrap):
    def f(x):
        host[0] += 1
        return x * host

    host = np.zeros(2, np.float32)
    yield from calls(wrap(f))


@plain("print(")
def printing(wrap):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        list(calls(wrap(lambda x: print(x.shape))))
    yield output.getvalue()


@plain("log.info")
def logging_that_is_turned_on(wrap):
    log, output = logging.Logger("jit.loud", logging.WARNING), io.StringIO()
    log.addHandler(logging.StreamHandler(output))
    f = wrap(lambda x: log.info("called"))
    list(between(f, lambda: (log.setLevel(logging.INFO), log._cache.clear())))
    yield output.getvalue()


@plain("fs.vjp")
def a_result_that_is_a_pullback(wrap):
    yield from (pullback(vector()) for _, pullback in list(calls(wrap(lambda x: fs.vjp(fs.square, x)))))


@plain("next(source)")
def a_generator_object(wrap):
    source = (n * n for n in itertools.count())
    yield from calls(wrap(lambda x: x * next(source)))


@plain("in source")
def an_iterator_in_a_loop(wrap):
    def f(x):
        for n in source:
            return x * n

    source = itertools.count()
    yield from calls(wrap(f))


@plain("thing.rng.normal")
def a_numpy_generator(wrap):
    thing = nn.Module()
    thing.rng = np.random.default_rng(0)
    yield from calls(wrap(lambda x: x + thing.rng.normal(size=2).astype(np.float32)))


@plain("np.random.rand")
def numpys_default_generator(wrap):
    np.random.seed(0)
    yield from calls(wrap(lambda x: x * np.random.rand()))


@plain("random.uniform")
def pythons_generator(wrap):
    random.seed(0)
    yield from calls(wrap(lambda x: x * random.uniform(0, 1)))


@plain("rng.spawn")
def spawned_generators(wrap):
    rng = fs.random.default_rng(0)
    yield from calls(wrap(lambda x: rng.spawn(1)[0].random(2, fs.float32)))


@plain("rng.spawn")
def generators_that_are_spawned_after_seeding(wrap):
    rng = fs.random.RandomState(0)
    yield from calls(wrap(lambda x: rng.seed(1) or rng.spawn(1)[0].random(2, fs.float32)))


@plain("clock()")
def a_clock_behind_a_partial(wrap):
    clock = functools.partial(time.perf_counter_ns)
    yield len(set(calls(wrap(lambda x: clock()))))


@plain("read_text")
def a_file(wrap):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "k")
        path.write_text("1")
        yield from between(wrap(lambda x: x * int(path.read_text())), lambda: path.write_text("2"))


@plain("fs.load")
def a_file_that_fusile_reads(wrap):
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/k.npy"
        fs.save(path, vector())
        yield from between(wrap(lambda x: x * fs.load(path)), lambda: fs.save(path, vector(2)))


@plain("cached()")
def a_cache_that_is_cleared(wrap):
    thing = Thing(k=1)
    cached = functools.lru_cache(lambda: vector(thing.k))
    yield from between(wrap(lambda x: x * cached()), *setting(thing, "k", 2), cached.cache_clear)


@plain("x * thing.rate")
def a_number_that_changes_at_every_call(wrap):
    thing = Thing()
    f = wrap(lambda x: x * thing.rate)
    for thing.rate in range(30):
        yield f(vector())


@plain("x + table[0]")
def a_large_numpy_array(wrap):
    table = np.zeros((1 << 20, 2), np.float32)
    yield from between(wrap(lambda x: x + table[0]), lambda: table.fill(1))


@plain("part + 0")
def a_part_of_an_array_that_is_written(wrap):
    @wrap
    def f(z):
        z *= 2
        return part + 0

    for _ in range(3):
        z = fs.asarray([1 + 2j, 3j])
        part = z.imag
        yield f(z), part, f(z)


@plain("z.real")
def a_part_that_is_returned(wrap):
    f = wrap(lambda z: z.real[1:])
    for z in fs.asarray([[1, 2j], [3, 4], [5j, 6]]):
        part = f(z)
        z += 1
        yield part


@plain("argmax")
def a_picked_row_that_is_returned(wrap):
    f = wrap(lambda x: x[x[:, 0].argmax()])
    for x in fs.arange(12).reshape(3, 2, 2):
        row = f(x)
        x += 1
        row *= 2
        yield row, x


@replayed
def an_argument_that_comes_to_mirror_another(wrap):
    @wrap
    def f(x, bits):
        x *= 2
        return bits + 0

    x, y = vector(), vector(3)
    for source in (y, y, x, x, y):
        yield f(x, source.view(fs.int32))


@replayed
def a_mirror_that_the_function_never_sees(wrap):
    f, z = wrap(lambda z: z.__imul__(2)), fs.asarray([1 + 2j, 3j])
    bits, other = z.real.view(fs.int64), fs.ones_like(z)
    yield from ((f(each), bits) for each in (z, other, z))


@pytest.mark.parametrize("program", REPLAYED)
def test_a_program_that_is_replayed(device, program):
    made = []

    def wrap(f):
        made.append(fs.jit(f))
        return made[-1]

    expected = results(program, lambda f: f)
    with warnings.catch_warnings(action="error"):
        assert_equal(results(program, wrap), expected)
    assert made[-1]._variants.replays


@pytest.mark.parametrize(("program", "cause"), PLAIN)
def test_a_program_that_runs_plain_says_why_once(device, program, cause):
    expected = results(program, lambda f: f)
    with pytest.warns(RuntimeWarning, match=rf"test_state\.py.*\n.*{re.escape(cause)}") as caught:
        assert_equal(results(program, fs.jit), expected)
    assert [warning.filename for warning in caught] == [__file__]


# Recording


def test_a_captured_model_is_an_input_and_is_not_kept_alive(device):
    fs.synchronize(x := vector())
    without_a_model = fs.memory_stats().used
    model = nn.Dense(2, 2, rng=0)
    evaluate = counted(lambda x: model(x))
    for seed in range(1, 4):
        assert_equal(fs.to_numpy(evaluate(x)), fs.to_numpy(model(x)))
        model = None
        assert fs.memory_stats().used <= without_a_model
        model = nn.Dense(2, 2, rng=seed)
    assert evaluate.runs == 1


@pytest.mark.filterwarnings("ignore:fs.jit runs")
@pytest.mark.parametrize("last", ["x", "print(end='')", "1 / 0", "lambda: model", "queue.append(1)"])
def test_no_recording_leaves_a_cycle_that_holds_an_array(device, last):
    f = fs.jit(eval(f"lambda model, x: (model(x), {last})", {"queue": []}))
    gc.disable()
    try:
        for _ in range(3):
            model = nn.Dense(2, 2)
            weight = weakref.ref(model.weight)
            with contextlib.suppress(ZeroDivisionError):
                f(model, vector())
            del model
            assert weight() is None
    finally:
        gc.enable()


def test_new_closures_and_instances_share_a_recording(device):
    def adding(y):
        return lambda x: x + y

    f = counted(lambda add, thing: add(thing.u))
    assert [float(f(adding(vector(n)), Thing(u=vector(n)))[0]) for n in range(3)] == [0, 2, 4]
    assert f.runs == 1


def test_code_that_the_compiler_shares_with_the_function_does_not_keep_it_plain(device):
    @fs.elementwise
    def bounded(x):
        limit = 2
        if x < 2:
            limit = x
        return limit

    settings = dataclasses.make_dataclass("Settings", ["scale"])(3)  # all have one `__repr__`
    f = counted(lambda x: bounded(x) * settings.scale)
    with warnings.catch_warnings(action="error"):
        assert [float(y[0]) for y in calls(f)] == [3, 6, 6, 6]
    assert f.runs <= 2


def test_a_number_that_settles_is_replayed_again(device):
    f, x = counted(lambda x, rate: x * rate), vector()
    with pytest.warns(RuntimeWarning, match="has recorded"):
        for rate in [*range(50), *[50] * 100]:
            f(x, rate)
    assert f.runs < 100


@pytest.mark.filterwarnings("ignore:fs.jit runs")
def test_a_host_read_raises_even_if_it_is_caught_or_the_function_runs_plain(device):
    def hiding(x):
        with contextlib.suppress(RuntimeError):
            return float(x[0])

    seen = []
    late = fs.jit(lambda x: seen.append(x) or (len(seen) > 3 and float(x[0])))
    assert list(calls(late, 3)) == [False] * 3
    for f in (fs.jit(hiding), late) * 2:
        with pytest.raises(RuntimeError, match="not allowed inside"):
            f(vector())
    assert float(vector()[0]) == 1


def test_a_write_to_a_numpy_argument_reaches_it_when_the_function_runs_plain(device):
    def add(total):
        total += next(steps)

    steps, total, f = itertools.count(), np.zeros(2, np.float32), fs.jit(add)
    with pytest.warns(RuntimeWarning, match="steps"):
        for _ in range(4):
            f(total)
    assert total.tolist() == [6, 6]


def rewrites(x, held):
    y = fs.asarray(x)
    y += 1
    return y + x


def scales_numpy(x, held):
    if not isinstance(x, fs.Array):
        x = x / 255
    return x + 0


def prints_and_writes(x, held):
    print(end="")
    x += 1
    return fs.asarray(held.batch) * 1


def writes_through_a_copy(x, held):
    fs.flip(x)[0] = 7


#: What a function may do with a NumPy argument, and whether that is replayed. None is either.
WITH_NUMPY = {
    "stores it": (lambda x, held: setattr(held, "last", x), None),
    "stores an upload": (lambda x, held: setattr(held, "last", fs.asarray(x)), True),
    "stores two uploads": (lambda x, held: (fs.asarray(x).__iadd__(1), fs.asarray(x)), True),
    "returns it": (lambda x, held: {"x": x}, True),
    "returns a view of a result": (lambda x, held: (x * 2).reshape(2, 1), True),
    "writes to an upload": (rewrites, True),
    "returns a view": (lambda x, held: x[:1], False),
    "returns a view of an upload": (lambda x, held: fs.flip(x), False),
    "writes to a view of an upload": (writes_through_a_copy, False),
    "appends it": (lambda x, held: held.seen.append(x), False),
    "stores it in a new attribute": (lambda x, held: setattr(held, "new", x), None),
    "prints and writes": (prints_and_writes, False),
    "writes and reads by another name": (lambda x, held: x.__iadd__(1) + held.batch, False),
    "writes by another name": (lambda x, held: (held.batch.fill(2), x + 0), False),
    "changes its shape": (lambda x, held: setattr(x, "shape", (*x.shape, 1)), False),
    "branches on it": (lambda x, held: x / 2 if x.max() > 2 else x + 0, False),
    "asks for its type": (lambda x, held: x / 2 if isinstance(x, np.ndarray) else x + 0, False),
    "asks for its type on a line before": (scales_numpy, False),
    "asks if it is ours": (lambda x, held: x + 0 if isinstance(x, fs.Array) else x / 2, False),
    "adds the answer": (lambda x, held: x + isinstance(x, (int, fs.Array)), False),
    "asks with a union": (lambda x, held: x + isinstance(x, int | fs.Array), False),
    "asks about its sum": (lambda x, held: x + isinstance(x.sum(), np.floating), False),
    "asks with type": (lambda x, held: x * (type(x) is type(held.last) or 2), False),
    "maps type": (lambda x, held: x * len(set(map(type, (x, held.last)))), False),
    "asks for its class": (lambda x, held: x * len(x.__class__.__name__), False),
    "asks for an attribute": (lambda x, held: x * (hasattr(x, "__array_interface__") and 2), False),
    "asks for a computed one": (lambda x, held: x + hasattr(x, "__array_" + "struct__"[:8].lower()), False),
    "gets an attribute": (lambda x, held: x + (getattr(x, "__array_struct__", None) is None), False),
    "asks about others": (lambda x, held: x + isinstance(held, Thing) + hasattr(held, "last"), True),
}


@pytest.mark.filterwarnings("ignore:fs.jit")
@pytest.mark.parametrize(("function", "is_replayed"), WITH_NUMPY.values(), ids=WITH_NUMPY)
def test_a_numpy_argument_stays_the_callers_own(device, function, is_replayed):
    def run(f):
        held = Thing(batch=np.ones(2, np.float32), last=vector(), seen=[])
        for _ in range(4):
            result = f(held.batch, held)
            held.batch += 1
            yield copy.deepcopy(fs.to_numpy((result, vars(held))))

    jitted = fs.jit(function)
    assert_equal(list(run(jitted)), list(run(function)))
    assert is_replayed in (None, jitted._variants.replays > 1)


@pytest.mark.filterwarnings("ignore:fs.jit runs")
@pytest.mark.parametrize(
    "change",
    [
        lambda given, state: given["u"].__iadd__(1),
        lambda given, state: given.update(u=given["u"] + 1),
        lambda given, state: state.update(u=given["u"] + 1),
        lambda given, state: state["u"].__iadd__(1),
    ],
    ids=["write", "store", "store in the original", "write to the original"],
)
def test_a_container_of_numpy_arguments_may_have_a_second_name(device, change):
    state = {}
    f = fs.jit(lambda given: (change(given, state), given["u"] + state["u"])[1])
    for _ in range(3):
        state["u"] = np.ones(2, np.float32)
        assert (f(state).tolist(), state["u"].tolist()) == ([4, 4], [2, 2])


def test_a_write_to_one_of_two_overlapping_numpy_arguments_reaches_both(device):
    host, f = np.ones(4, np.float32), fs.jit(lambda x, y: x.__iadd__(1) + y)
    assert f(host[::2], host[1::2]).tolist() == [3, 3]
    assert f(host[:2], host[1:3]).tolist() == [5, 4]


@pytest.mark.filterwarnings("ignore:fs.jit runs")
def test_a_copy_of_another_librarys_array_is_never_kept_in_its_place(device):
    class Tensor:
        def __dlpack__(self, **options):
            return host.__dlpack__(**options)

        def __dlpack_device__(self):
            return host.__dlpack_device__()

        def __array__(self, dtype=None, copy=None):
            return host

    host, tensor, seen = np.ones(2, np.float32), Tensor(), []
    assert fs.jit(lambda x: (fs.asarray(x) * 2, x))(tensor)[1] is tensor
    assert fs.jit(lambda x: print(end="") or fs.asarray(x[0]) * 2)([tensor]).tolist() == [2, 2]
    for f in (
        lambda x: seen.append(x[0][1:]),
        lambda x: x.append(1),
        lambda x: x[0].fill(2) or print(end=""),
    ):
        with pytest.raises(RuntimeError, match="has kept or changed the copy"):
            fs.jit(f)([tensor])


def test_a_debugger_keeps_its_hook_and_its_events(device):
    thing, lines = Thing(k=1), []

    def f(x):
        return x * thing.k

    def hook(frame, event, arg):
        frame.f_trace_lines = frame.f_code is f.__code__ and thing.k == 1  # as coverage does
        lines.extend([frame.f_lineno] * (event == "line" and frame.f_code is f.__code__))
        return hook

    jitted, before = counted(f), sys.gettrace()
    sys.settrace(hook)
    try:
        found = [float(y[0]) for y in between(jitted, *setting(thing, "k", 2, 3))]
        assert sys.gettrace() is hook
    finally:
        sys.settrace(before)
    assert found == [1, 2, 2, 4, 3, 6] and jitted.runs == 3
    assert lines[0] == f.__code__.co_firstlineno + 1


def test_the_collectors_callbacks_are_no_part_of_the_function(device):
    f, phases = counted(lambda x: [[x] for _ in range(3000)][-1][0] * 2), []
    gc.callbacks.append(lambda phase, _: phases.append(phase))  # as JAX does
    try:
        assert [float(y[0]) for y in calls(f)] == [2, 4, 6, 8]
    finally:
        gc.callbacks.pop()
    assert f.runs == 1 and gc.isenabled()


def test_a_call_from_a_debuggers_prompt_is_not_kept(device):
    thing = Thing(k=1)
    f, before = fs.jit(lambda x: x * thing.k), sys.getprofile()

    def prompt(frame, event, arg):
        sys.setprofile(before)
        f(vector())

    sys.setprofile(prompt)
    thing.k = abs(-2)
    thing.k = 3
    assert f(vector()).tolist() == [3, 3]


def test_threads_never_see_what_a_recording_has_stored_before_it_has_run(device):
    thing, local = Thing(last=vector()), threading.local()

    @fs.jit
    def f(x):
        thing.last = thing.last * 0 + 1
        for _ in range(20_000):  # long enough for other threads to run
            pass
        return x * local.k * thing.last

    def work(k):
        local.k = k
        with fs.default_device(device):
            return [f(vector()).tolist() for _ in range(5)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[[k, k]] * 5 for k in range(4)]
