"""Evaluates expressions, in the frame of one inlined call."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

from fusile._compiler.frontend import arrays, flow, library, spans
from fusile._compiler.frontend.flow import RESULT, Edge, Variables
from fusile._compiler.frontend.source import Location, Source
from fusile._compiler.frontend.translator import Restart, Translator, is_dtype
from fusile._compiler.frontend.values import (
    WEAK,
    Computed,
    Reference,
    Text,
    Unusable,
    Value,
    View,
    describe,
    is_number,
    is_weak,
    kind_of,
    read,
)
from fusile._errors import CompileError, KernelArgumentError

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "pow",
    ast.LShift: "bitwise_left_shift",
    ast.RShift: "bitwise_right_shift",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
    ast.USub: "negative",
    ast.UAdd: "positive",
    ast.Invert: "bitwise_invert",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}

_UNSUPPORTED = {
    "List": ("a list", "Use a tuple, or fs.simt.local in a kernel"),
    "Dict": ("a dict", "Build it outside and pass it in"),
    "Set": ("a set", "Use a tuple"),
    "ListComp SetComp DictComp GeneratorExp": ("a comprehension", "Write a for loop"),
    "Lambda FunctionDef AsyncFunctionDef ClassDef": (
        "a nested definition",
        "Define it outside and call it here",
    ),
    "Try TryStar": ("try", "Test for the case with if"),
    "With AsyncWith": ("with", "Put it around the call"),
    "Import ImportFrom": ("import", "Import outside the function"),
    "Global Nonlocal": ("assigning to an outer variable", "Return the value, or write it to an array"),
    "Yield YieldFrom Await AsyncFor": ("a generator or a coroutine", "Return the value"),
    "NamedExpr": (":=", "Assign on a line of its own"),
    "Match": ("match", "Use if and elif"),
    "Delete": ("del", "Leave it out"),
}


class Unreachable(Exception):
    """The path has ended, in a jump or in `raise`."""


class Expressions(ABC):
    def __init__(self, cx: Translator, function: Reference, source: Source, caller: Location | None) -> None:
        self.cx = cx
        self.function = function
        self.source = source
        self.caller = caller
        self.variables: Variables = {}
        self._compared: dict[ast.expr, Value] = {}

    @abstractmethod
    def call(self, callee: Value, args: list[Value], keywords: dict[str, Value]) -> Value: ...

    def visit(self, node: ast.AST, method: Callable[[Any], Value] | None = None) -> Value:
        """Runs a node, and points the errors that it raises at it."""
        cx = self.cx
        outer, cx.location = cx.location, Location(self.source, node, self.caller)
        try:
            return (method or getattr(self, f"visit_{type(node).__name__}", _unsupported))(node)
        except (CompileError, KernelArgumentError) as error:
            raise cx.location.mark(error) from None
        finally:
            cx.location = outer

    def test(self, node: ast.expr) -> Value:
        if isinstance(node, ast.BoolOp):
            return self._short_circuit(node, node.values, self.test)
        return self.visit(node, lambda node: self.cx.truth(self.visit(node)))

    # Choices

    def fork(self, condition: Value, test: ast.expr | None, *paths: Callable[[], Value]) -> Value:
        """Takes the first path if the condition holds, else the second. `test` is where it came from."""
        if type(condition) is bool:
            return paths[not condition]()
        cx, before, edges = self.cx, self.variables, []
        branch = cx.branch(condition)
        for holds, steps, path in zip((True, False), (branch.body, branch.otherwise), paths, strict=True):
            self.variables = dict(before)
            self.assume(test, holds)
            with cx.into(steps):
                try:
                    result = path()
                except Unreachable:
                    continue
            edges.append(Edge(steps, {**self.variables, RESULT: result}))
        self.go_on(flow.meet(cx, edges))
        return usable(self.variables.pop(RESULT), "the result")

    def go_on(self, variables: Variables | None) -> None:
        if variables is None:
            raise Unreachable
        self.variables = variables

    def assume(self, test: ast.expr | None, holds: bool) -> None:
        """Narrows the spans of the integer variables that a test has compared."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            self.assume(test.operand, not holds)
        elif isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == holds:
            for operand in test.values:
                self.assume(operand, holds)
        elif isinstance(test, ast.Compare) and (holds or len(test.ops) == 1):
            sides = [test.left, *test.comparators]
            for left, op, right in zip(sides[:-1], test.ops, sides[1:], strict=True):
                if isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE):
                    low, high = (left, right) if isinstance(op, ast.Lt | ast.LtE) == holds else (right, left)
                    strictly = isinstance(op, ast.Lt | ast.Gt) == holds
                    self._narrow(low, spans.below, high, strictly)
                    self._narrow(high, spans.above, low, strictly)

    def _narrow(
        self, node: ast.expr, narrow: Callable[..., Computed], other: ast.expr, strictly: bool
    ) -> None:
        if isinstance(node, ast.Name) and node.id in self.variables:
            value, bound = read(self.variables[node.id]), self._compared.get(other)
            if (
                type(value) is Computed
                and is_number(bound)
                and {kind_of(value), kind_of(bound)} <= {"i", "u"}
            ):
                self.variables[node.id] = narrow(value, bound, strictly)

    def visit_IfExp(self, node: ast.IfExp) -> Value:
        return self.fork(
            self.test(node.test), node.test, lambda: self.visit(node.body), lambda: self.visit(node.orelse)
        )

    def visit_BoolOp(self, node: ast.BoolOp) -> Value:
        return self._short_circuit(node, node.values, self.visit)

    def _short_circuit(
        self, node: ast.BoolOp, operands: list[ast.expr], evaluate: Callable[[Any], Value]
    ) -> Value:
        first = evaluate(operands[0])
        if len(operands) == 1:
            return first
        paths = [lambda: self._short_circuit(node, operands[1:], evaluate), lambda: first]
        return self.fork(
            self.cx.truth(first), operands[0], *(paths if isinstance(node.op, ast.And) else paths[::-1])
        )

    def visit_Compare(self, node: ast.Compare) -> Value:
        def chain(left: Value, position: int) -> Value:
            operand = node.comparators[position]
            right = self._compared[operand] = read(self.visit(operand))
            result = self._compare(node.ops[position], left, right)
            if position + 1 == len(node.ops):
                return result
            return self.fork(self.cx.truth(result), None, lambda: chain(right, position + 1), lambda: False)

        left = self._compared[node.left] = read(self.visit(node.left))
        return chain(left, 0)

    def _compare(self, op: ast.cmpop, left: Value, right: Value) -> Value:
        cx = self.cx
        if isinstance(op, ast.Is | ast.IsNot):
            if left is not None and right is not None and not type(left) is type(right) is bool:
                raise CompileError("`is` can only test for None here. Compare numbers with ==.")
            return (left is right) == isinstance(op, ast.Is)
        if isinstance(op, ast.In | ast.NotIn):
            matches = [self._compare(ast.Eq(), left, read(item)) for item in library.items(cx, right)]
        elif isinstance(op, ast.Eq | ast.NotEq) and isinstance(left, tuple) and isinstance(right, tuple):
            pairs = zip(left, right, strict=False)
            matches = [self._compare(ast.NotEq(), read(x), read(y)) for x, y in pairs] + [
                len(left) != len(right)
            ]
        elif isinstance(op, ast.Eq | ast.NotEq) and is_dtype(left) and is_dtype(right):
            matches = [cx.dtype(left) is not cx.dtype(right)]
        else:
            return self.operate(op, left, right)
        found = cx.truth(reduce(partial(cx.apply, "logical_or"), matches, False))
        return found if isinstance(op, ast.In | ast.NotEq) else cx.apply("logical_not", found)

    # Arithmetic

    def operate(self, op: ast.AST, *operands: Value) -> Value:
        if isinstance(op, ast.MatMult):
            raise CompileError(
                "@ works on whole arrays, not in a kernel. Write the loop, or multiply outside."
            )
        values = [read(operand) for operand in operands]
        if isinstance(op, ast.Add) and all(isinstance(value, tuple) for value in values):
            return values[0] + values[1]
        return self.cx.apply(_OPERATORS[type(op)], *map(self.cx.number, operands))

    def combine(self, op: ast.operator, left: Value, operand: ast.expr) -> Value:
        right = self.visit(operand)
        if isinstance(op, ast.Pow) and isinstance(getattr(operand, "op", None), ast.USub):
            return self.cx.power(self.cx.number(left), self.cx.number(right), written_with_minus=True)
        if isinstance(op, ast.Add | ast.Sub) and isinstance(operand, ast.Compare):
            left, right = numbers = self.cx.number(left), self.cx.number(right)
            if kind_of(left) == "b" and not all(map(is_weak, numbers)):
                raise CompileError(
                    "+ and - count bools in Python, but not in NumPy. "
                    "Write int(a) + int(b) to count, or use | or ^."
                )
        return self.operate(op, left, right)

    def visit_BinOp(self, node: ast.BinOp) -> Value:
        return self.combine(node.op, self.visit(node.left), node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Not):
            return self.cx.apply("logical_not", self.test(node.operand))
        return self.operate(node.op, self.visit(node.operand))

    # Atoms and their parts

    def visit_Constant(self, node: ast.Constant) -> Value:
        if node.value is None or isinstance(node.value, (*WEAK, str)):
            return node.value
        raise CompileError(f"{node.value!r} is not supported in a kernel. Use numbers, tuples and arrays.")

    def visit_JoinedStr(self, node: ast.JoinedStr) -> Value:
        pieces = Text()
        for part in node.values:
            if isinstance(part, ast.FormattedValue) and part.format_spec:
                raise CompileError("a format specification is not supported in a kernel. Leave it out.")
            pieces += library.text(
                self.cx, self.visit(part.value if isinstance(part, ast.FormattedValue) else part)
            )
        return pieces

    def visit_Name(self, node: ast.Name) -> Value:
        code = self.source.code
        if node.id in self.variables or node.id in code.co_varnames or node.id in code.co_cellvars:
            value = self.variables.get(node.id, flow.UNSET)
            if value is flow.UNSET and not self.cx.counts_on_loops:
                self.cx.counts_on_loops = True
                raise Restart
            return usable(value, f"`{node.id}`")
        return self.function.variable(node.id)

    def visit_Tuple(self, node: ast.Tuple) -> Value:
        return tuple(self._spread(node.elts))

    def _spread(self, nodes: Sequence[ast.expr]) -> list[Value]:
        values: list[Value] = []
        for node in nodes:
            values += (
                library.items(self.cx, self.visit(node.value))
                if isinstance(node, ast.Starred)
                else [self.visit(node)]
            )
        return values

    def visit_Slice(self, node: ast.Slice) -> Value:
        return slice(*[part and self.visit(part) for part in (node.lower, node.upper, node.step)])

    def visit_Attribute(self, node: ast.Attribute) -> Value:
        return library.attribute(self.cx, self.visit(node.value), node.attr)

    def visit_Subscript(self, node: ast.Subscript) -> Value:
        cx, container, key = self.cx, read(self.visit(node.value)), self.visit(node.slice)
        if isinstance(container, View):
            return arrays.subscript(cx, container, key)
        if isinstance(container, tuple):
            return arrays.pick(cx, container, key)
        if isinstance(container, Reference):
            if isinstance(key, str | int):
                return container.item(key)
            if not isinstance(container.target, Mapping):
                raise container.refusal()
            return container.item(cx.constant(key, "the key of a dict"))
        advice = (
            "" if cx.grid else " Array arguments arrive one element at a time: capture an array to index it."
        )
        raise CompileError(f"{describe(container)} cannot be indexed.{advice}")

    def visit_Call(self, node: ast.Call) -> Value:
        callee, args = self.visit(node.func), self._spread(node.args)
        if any(keyword.arg is None for keyword in node.keywords):
            raise CompileError("** in a call is not supported in a kernel. Name the arguments.")
        return self.call(
            callee, args, {str(keyword.arg): self.visit(keyword.value) for keyword in node.keywords}
        )


def usable(value: Value, subject: str) -> Value:
    if isinstance(value, Unusable):
        raise CompileError(f"{subject} {value.reason}.")
    return value


def _unsupported(node: ast.AST) -> None:
    for names, (subject, advice) in _UNSUPPORTED.items():
        if type(node).__name__ in names.split():
            raise CompileError(f"{subject} is not supported in a kernel. {advice}.")
    raise CompileError(
        "this syntax is not supported in a kernel. Keep to numbers, tuples, arrays, if, for and while."
    )
