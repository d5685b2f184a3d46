"""Runs statements, and inlines calls."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from fusile._compiler import ir
from fusile._compiler.frontend import arrays, flow, library, spans, termination
from fusile._compiler.frontend.arithmetic import holding
from fusile._compiler.frontend.expressions import Expressions, Unreachable, usable
from fusile._compiler.frontend.flow import RESULT, Edge, Variables
from fusile._compiler.frontend.source import Location, Source, source_of
from fusile._compiler.frontend.translator import Translator
from fusile._compiler.frontend.values import (
    Computed,
    Range,
    Reference,
    Unusable,
    Value,
    View,
    describe,
    hull,
    input_of,
    is_number,
    read,
    span_of,
    term_of,
    type_of,
)
from fusile._compiler.typed_function import Cell, Scope, Storage
from fusile._errors import CompileError, KernelArgumentError, KernelError, KernelIndexError


@dataclass
class _JumpTarget:
    """Where the jumps of one kind arrive: the end of a block."""

    scope: Scope = field(default_factory=Scope)
    edges: list[Edge] = field(default_factory=list)


class Frame(Expressions):
    def __init__(self, cx: Translator, function: Reference, source: Source, caller: Location | None) -> None:
        super().__init__(cx, function, source, caller)
        self._landings: dict[str, _JumpTarget] = {}
        #: Loops start from the types that they settled on before, or nested ones would take exponential time.
        self._heads: dict[ast.AST, Variables] = {}

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self.visit(statement, self._statement)

    def _statement(self, node: ast.stmt) -> None:
        if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            line = ir.Comment(self.cx.location.text)
            self.cx.effect("comment", lambda b: b.add_statement(line))
            self.visit(node)

    @contextmanager
    def _landing(self, jump: str) -> Iterator[None]:
        """A block whose end is where `jump` goes, and where the path through it goes too."""
        outer, landing = self._landings, _JumpTarget()
        self._landings = {**outer, jump: landing}
        self.cx.steps.append(landing.scope)
        with self.cx.into(landing.scope.body), suppress(Unreachable):
            yield
            self._jump(jump)
        self._landings = outer
        self.go_on(flow.meet(self.cx, landing.edges, landing.scope))

    def _jump(self, jump: str) -> None:
        self._landings[jump].edges.append(Edge(self.cx.steps, self.variables))
        raise Unreachable

    # Simple statements

    def visit_Pass(self, node: ast.Pass) -> None:
        pass

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        for target in node.targets:
            self._assign(target, value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self._assign(node.target, self.visit(node.value))

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Subscript):
            element = self.visit(node.target, self._element)
            old = element if element.shape else arrays.load(self.cx, element)
            arrays.store(self.cx, element, self.combine(node.op, old, node.value))
        else:
            self._assign(node.target, self.combine(node.op, self.visit(node.target), node.value))

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
            named: Cell | Storage | None = getattr(value, "cell", None) or getattr(value, "storage", None)
            if named and not named.name:
                named.name = target.id
        elif isinstance(target, ast.Subscript):
            self._store(self.visit(target, self._element), value)
        elif isinstance(target, ast.Tuple | ast.List):
            for part, item in zip(target.elts, self._unpacked(value, len(target.elts)), strict=True):
                self._assign(part, item)
        else:
            raise CompileError("only variables and elements of arrays can be assigned in a kernel.")

    def _unpacked(self, value: Value, count: int) -> Sequence[Value]:
        value = read(value)
        if isinstance(value, View) and value.shape:
            self._require_length(value, count)
            return [arrays.subscript(self.cx, value, i) for i in range(count)]
        items = library.items(self.cx, value)
        if len(items) != count:
            raise CompileError(f"cannot unpack {describe(items)} into {count} names.")
        return items

    def _store(self, target: View, value: Value) -> None:
        """A tuple goes into a row, item by item."""
        items = read(value)
        if not (target.shape and isinstance(items, tuple)):
            return arrays.store(self.cx, target, value)
        self._require_length(target, len(items))
        numbers = [item if isinstance(read(item), tuple) else self.cx.number(item) for item in items]
        for i, number in enumerate(numbers):
            self._store(arrays.select(self.cx, target, i), number)

    def _require_length(self, view: View, count: int) -> None:
        """A length that the call decides is checked now, and any other on the device."""
        cx, length = self.cx, view.shape[0]
        if type(length) is not Computed or input_of(length):
            if (length := cx.constant(length, "the length")) != count:
                raise CompileError(f"expected an array of length {count}, not {length}.")
        else:
            with cx.into(cx.branch(cx.apply("not_equal", length, count)).body):
                cx.fault("stop", [f"ValueError: expected an array of length {count}, not ", length])

    def _element(self, node: ast.Subscript) -> View:
        array = read(self.visit(node.value))
        if not isinstance(array, View):
            raise self.cx.unexpected(array, "an array to assign to")
        return arrays.select(self.cx, array, self.visit(node.slice))

    def visit_Assert(self, node: ast.Assert) -> None:
        condition = self.test(node.test)
        if condition is not True:
            with self.cx.into(self.cx.steps if condition is False else self.cx.branch(condition).otherwise):
                self._stop(AssertionError, [node.msg] if node.msg else [])

    def visit_Raise(self, node: ast.Raise) -> None:
        error, args = (node.exc.func, node.exc.args) if isinstance(node.exc, ast.Call) else (node.exc, [])
        raised = self.visit(error) if error else None
        kind = raised.identity() if isinstance(raised, Reference) else None
        if node.cause or not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise CompileError('raise needs an exception here, as in: raise ValueError("message").')
        self._stop(kind, args)
        raise Unreachable

    def _stop(self, kind: type[BaseException], args: Sequence[ast.expr]) -> None:
        pieces: list[Value] = [kind.__name__]
        for i, arg in enumerate(args):
            pieces += [", " if i else ": ", *library.text(self.cx, self.visit(arg))]
        self.cx.fault("stop", pieces, KernelIndexError if issubclass(kind, IndexError) else KernelError)

    # Control flow

    def visit_If(self, node: ast.If) -> None:
        self.fork(self.test(node.test), node.test, lambda: self.run(node.body), lambda: self.run(node.orelse))

    def visit_Break(self, node: ast.Break) -> None:
        self._jump("break")

    def visit_Continue(self, node: ast.Continue) -> None:
        self._jump("continue")

    def visit_Return(self, node: ast.Return) -> None:
        self.variables = {RESULT: node.value and self.visit(node.value)}
        self._jump("return")

    def visit_While(self, node: ast.While) -> None:
        def begin() -> None:
            self.fork(self.test(node.test), node.test, lambda: None, lambda: self._jump("done"))

        counters = [read(self.variables.get(name)) for name in termination.counters(node)]
        ends = any(is_number(counter) and type_of(counter) is int for counter in counters)
        with self._loop_ends(node):
            self._repeat(node, Scope(repeats=True, may_not_end=not ends), begin)
            raise Unreachable

    def visit_For(self, node: ast.For) -> None:
        sequence = read(self.visit(node.iter))
        with self._loop_ends(node):
            if isinstance(sequence, Range):
                self._count(node, sequence, lambda i: i)
            elif isinstance(sequence, View) and sequence.shape:
                self._count(
                    node, Range(0, sequence.shape[0], 1), partial(arrays.subscript, self.cx, sequence)
                )
            else:
                for item in library.items(self.cx, sequence):
                    self._heads = {}  # each item may have types of its own
                    self._assign(node.target, item)
                    with self._landing("continue"):
                        self.run(node.body)

    @contextmanager
    def _loop_ends(self, node: ast.For | ast.While) -> Iterator[None]:
        outer = self._landings
        with self._landing("break"):
            with self._landing("done"):
                yield
            inner, self._landings = self._landings, outer  # a jump in `else` belongs to the enclosing loop
            self.run(node.orelse)
            self._landings = inner

    def _count(self, node: ast.For, values: Range, item: Callable[[Value], Value]) -> None:
        cx, start, stop, step = self.cx, values.start, values.stop, values.step
        forwards = span_of(step)[0] > 0
        bounds = (start, stop, step) if forwards else (0, arrays.count(cx, start, stop, step), 1)
        first, last, stride = map(span_of, bounds)
        dtype = holding(first, last, stride, (0, min(last[1] + stride[1] - 1, 2**63 - 1)))
        counter = spans.below(Computed(Cell(dtype), int, (first[0], max(first[0], last[1]))), bounds[1], True)

        def begin() -> None:
            value = counter
            if not forwards:
                value = cx.apply("add", start, cx.apply("multiply", counter, step))
                low, high = hull(span_of(start), span_of(stop))
                if span_of(step)[1] < 0:
                    value = spans.below(
                        replace(value, span=(min(span_of(stop)[0] + 1, high), high)), start, False
                    )
                else:
                    value = replace(value, span=(low, high))
            self._assign(node.target, item(value))

        scope = Scope(True, counter.cell, tuple(map(term_of, bounds)))
        surely_runs = first[1] < last[0] or (
            cx.counts_on_loops and first[0] >= 0 and arrays.is_within(cx, bounds[0], bounds[1])
        )
        self._repeat(node, scope, begin, surely_runs)

    def _repeat(
        self, node: ast.For | ast.While, scope: Scope, begin: Callable[[], None], surely_runs: bool = False
    ) -> None:
        """Translates a loop again and again, until what comes back to its head is no wider than the head."""
        cx, before, landings = self.cx, self.variables, self._landings
        names = [n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
        head = {name: flow.join([before[name]], name, fresh=True) for name in names if name in before}
        for name, earlier in self._heads.get(node, {}).items():
            if type(head.get(name)) is type(earlier) is Computed:
                head[name] = flow.widen(head[name], earlier, name)
        arrived = [(landing.edges, len(landing.edges)) for landing in landings.values()]
        while True:
            self.variables, scope.body, again = {**before, **head}, [], None
            with cx.into(scope.body), suppress(Unreachable):
                begin()
                with self._landing("continue"):
                    self.run(node.body)
                again = self.variables
            self._landings = landings
            wider = (
                {name: flow.widen(value, again[name], name) for name, value in head.items()}
                if again
                else head
            )
            if all(wider[name] is head[name] for name in head):
                break
            head = wider
            for edges, count in arrived:
                del edges[count:]
        self._heads[node] = head
        flow.transfer(cx, [(value, before[name]) for name, value in head.items()])
        scope.origin = cx.location
        cx.steps.append(scope)
        if again is not None:
            if surely_runs:
                head |= {
                    name: flow.join([again[name]], name, fresh=True)
                    for name in names
                    if name not in head and name in again
                }
            with cx.into(scope.body):
                flow.transfer(cx, [(value, again[name]) for name, value in head.items()])
        self.variables = {**before, **head}

    # Calls

    def call(self, callee: Value, args: list[Value], keywords: dict[str, Value]) -> Value:
        callee = read(callee)
        if isinstance(callee, Reference) and isinstance(callee.target, MethodType):
            return self.call(callee.attribute("__func__"), [callee.attribute("__self__"), *args], keywords)
        if isinstance(callee, Reference) and isinstance(callee.target, partial):
            given = callee.attribute("keywords")
            keywords = {**{name: given.item(name) for name in given.target}, **keywords}
            return self.call(callee.attribute("func"), [*read(callee.attribute("args")), *args], keywords)
        found = library.lookup(self.cx, callee)
        if not isinstance(found, Reference):
            return library.invoke(self.cx, callee, found, args, keywords)
        if not isinstance(found.target, FunctionType):
            return self.call(found, args, keywords)
        try:
            variables = parameters(found, args, keywords)
        except TypeError as error:
            raise CompileError(str(error)) from None
        try:
            return inline(self.cx, found, variables, self.cx.location)
        except (CompileError, KernelArgumentError) as error:
            reason = library.explained(found.target, error)
            if reason is None:
                raise
            raise CompileError(
                f"{describe(callee)} cannot be called like this in a kernel: {reason}"
            ) from None

    def body(self, variables: Variables) -> Value:
        definition = self.source.definition
        if isinstance(definition, ast.AsyncFunctionDef):
            raise CompileError("a coroutine cannot run on a device. Use a plain def.")
        self.variables = variables
        with self._landing("return"):
            if isinstance(definition, ast.Lambda):
                self.variables = {RESULT: self.visit(definition.body)}
            else:
                self.run(definition.body)
                self.variables = {RESULT: None}
        return usable(self.variables[RESULT], f"what {self.source.code.co_name} returns")


def inline(cx: Translator, function: Reference, variables: Variables, caller: Location | None) -> Value:
    """Translates a call of a Python function. Raises `Unreachable` if it never returns."""
    source = source_of(function.identity())
    if function.target in cx.active:
        raise CompileError(
            f"{source.code.co_name} calls itself, and recursion is not supported. Write a loop."
        )
    frame = Frame(cx, function, source, caller)
    cx.active.append(function.target)
    try:
        return frame.visit(source.definition, lambda node: frame.body(variables))
    finally:
        cx.active.pop()


def parameters(function: Reference, args: list[Value], keywords: dict[str, Value]) -> Variables:
    target: Any = function.target
    # Of a bare copy, since a wrapper claims the signature of what it wraps.
    bare = FunctionType(target.__code__, {}, None, target.__defaults__, target.__closure__)
    bare.__kwdefaults__ = target.__kwdefaults__
    signature = inspect.signature(bare)
    try:
        variables = dict(signature.bind(*args, **keywords).arguments)
    except TypeError as error:
        raise TypeError(f"{target.__name__}({', '.join(signature.parameters)}): {error}.") from None
    for position, (name, parameter) in enumerate(signature.parameters.items()):
        if parameter.kind is parameter.VAR_KEYWORD:
            variables[name] = Unusable("cannot be read in a kernel. Name the parameters")
        elif name in variables:
            continue
        elif parameter.kind is parameter.VAR_POSITIONAL:
            variables[name] = ()
        elif parameter.kind is parameter.KEYWORD_ONLY:
            variables[name] = function.attribute("__kwdefaults__").item(name)
        else:
            variables[name] = function.attribute("__defaults__").item(position - target.__code__.co_argcount)
    return variables
