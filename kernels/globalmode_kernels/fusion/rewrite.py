"""Rewriting a function so that the ops at some of its sites go through `calls`, which may defer them.

    h = self.norm(x)                  h = RUNTIME.call(FRAME, self.norm, x)
    h = self.act(h)          ->       h = RUNTIME.call(FRAME, self.act, h)
    return other(h)                   return RUNTIME.before(FRAME, other)(RUNTIME.value(FRAME, h))

All other Python runs as it was written. A deferred op lives only in the function's own variables: every read
but a last one at a site computes it, and so does any code that could write to its inputs.
"""

import ast
import copy
import functools
import itertools
import re
from collections.abc import Collection
from types import CodeType
from typing import Any

from globalmode_kernels.fusion.liveness import SCOPES, captured, last_reads
from globalmode_kernels.fusion.source import Definition, Site, site_of

RUNTIME = "_globalmode_fusion"
"""The global variable through which rewritten code finds the module `calls`."""
FRAME, _CALLEE = "_globalmode_deferred", "_globalmode_callee"
OPERATORS: dict[type, str] = {ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide"}
METHODS = ("float", "type_as", "to", "unflatten")
_UNSUPPORTED = {ast.Yield: "yield", ast.YieldFrom: "yield", ast.Global: "global", ast.Nonlocal: "nonlocal"}


def operation(node: ast.expr) -> tuple[str, list[ast.expr]] | None:
    """The function of `calls` that could serve the expression, and its operands that could be deferred."""
    match node:
        case ast.BinOp(op=op) if type(op) in OPERATORS:
            return OPERATORS[type(op)], [node.left, node.right]
        case ast.Call(func=ast.Attribute(value=receiver, attr=name)) if name in METHODS:
            return "method", [receiver]
        case ast.Call(args=[ast.List(elts=[a, b]) | ast.Tuple(elts=[a, b]), *_]):
            return None if ast.Starred in (type(a), type(b)) else ("cat", [a, b])
        case ast.Call(args=[first, *_]) if not isinstance(first, ast.Starred):
            return "call", list(itertools.takewhile(lambda arg: not isinstance(arg, ast.Starred), node.args))
        case ast.Subscript(value=ast.Call() as call, slice=ast.Constant(value=0)) if _is_step(call):
            return "step", call.args[:1]
        case ast.Attribute(value=ast.Call() as call, attr="prev_sample") if _is_step(call):
            return "step", call.args[:1]
    return None


def _is_step(call: ast.Call) -> bool:
    is_named = isinstance(call.func, ast.Attribute) and call.func.attr == "step"
    return is_named and len(call.args) >= 3 and not any(isinstance(arg, ast.Starred) for arg in call.args)


def halved(statement: ast.Assign) -> tuple[list[str], ast.expr, ast.expr] | None:
    """For `a, b = x.chunk(2, dim)`, where `dim` is written as a number: the two names, `x` and `dim`."""
    match statement.targets, statement.value:
        case [ast.Tuple([ast.Name(a), ast.Name(b)])], ast.Call(ast.Attribute(x, "chunk"), args, words):
            given = [*args, *(word.value for word in words)]
            is_in_order = [word.arg for word in words] in ([], ["dim"], ["chunks", "dim"])
            if is_in_order and re.fullmatch(r"2,-?\d+", ",".join(map(ast.unparse, given))):
                return [a, b], x, given[1]
    return None


def shortcut_sites(definition: Definition, owner: int, children: Collection[str]) -> set[Site]:
    """Where the function reads a submodule of the parameter at `owner`, or `inspect.signature`."""
    wanted = {("inspect", "signature"), *((definition.parameters[owner], name) for name in children)}
    return {site for read, site in _attribute_reads(definition.node) if read in wanted}


@functools.lru_cache(maxsize=1024)
def _attribute_reads(function: ast.FunctionDef) -> list[tuple[tuple[str, str], Site]]:
    reads = [n for n in ast.walk(function) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Load)]
    return [((n.value.id, n.attr), site_of(n)) for n in reads if isinstance(n.value, ast.Name)]


def returned(definition: Definition) -> ast.expr | None:
    """The expression of a function that is nothing but one `return`, as `modulate` often is."""
    arguments, body = definition.node.args, definition.body
    if arguments.vararg or arguments.kwarg or arguments.kwonlyargs or definition.code.co_freevars:
        return None
    if len(body) != 1 or not isinstance(body[0], ast.Return) or unsupported(definition):
        return None
    return None if captured(definition.node) else body[0].value


@functools.lru_cache(maxsize=1024)
def unsupported(definition: Definition, may_list_locals: bool = False) -> str | None:
    """The word in the function that the rewriter cannot follow, if there is one."""
    barred = {"eval", "exec", "vars"}
    if not may_list_locals or "locals" in captured(definition.node):
        barred.add("locals")
    for node in ast.walk(definition.node):
        if type(node) in _UNSUPPORTED:
            return _UNSUPPORTED[type(node)]
        if isinstance(node, ast.Name) and node.id in barred:
            return node.id
    return None


@functools.lru_cache(maxsize=256)
def rewritten(definition: Definition, owner: int, sites: frozenset[Site], keeps_strides: bool) -> CodeType:
    """Code with both bodies. The new one runs if the parameter at `owner` has been fused."""
    is_on = f"{RUNTIME}.is_on({definition.parameters[owner]})"
    frame = f"{RUNTIME}.StrideKeepingFrame()" if keeps_strides else "{}"
    check, start = (ast.parse(text).body[0] for text in (f"if not {is_on}: return", f"{FRAME} = {frame}"))
    for node in (*ast.walk(check), *ast.walk(start)):
        ast.copy_location(
            node, definition.node.args.args[0] if definition.node.args.args else definition.node
        )
    assert isinstance(check, ast.If)
    check.body = [*definition.body, *check.body]
    body = _Rewriter(definition, sites).statements(copy.deepcopy(definition.body))
    return definition.compiled_with([check, start, *body])


def deferring(definition: Definition, expression: ast.expr) -> CodeType:
    """Code for a one-expression function that takes the caller's frame, and takes and gives deferred ops."""
    sites = {site_of(node) for node in ast.walk(expression) if isinstance(node, ast.expr) and operation(node)}
    rewriter = _Rewriter(definition, sites)
    rewriter.holders |= set(definition.parameters)
    result = ast.copy_location(ast.Return(rewriter.deferred(copy.deepcopy(expression))), expression)
    return definition.compiled_with([result], [FRAME, *definition.parameters])


def _runtime(name: str, like: Any, *args: ast.expr, keywords: Collection[ast.keyword] = ()) -> ast.Call:
    return _without_frame(name, like, ast.Name(FRAME, ast.Load()), *args, keywords=keywords)


def _without_frame(name: str, like: Any, *args: ast.expr, keywords: Collection[ast.keyword] = ()) -> ast.Call:
    function = ast.Attribute(ast.Name(RUNTIME, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(function, list(args), list(keywords)), like)


def _settle(like: ast.stmt) -> ast.stmt:
    return ast.copy_location(ast.Expr(_runtime("settle", like)), like)


class _Rewriter(ast.NodeTransformer):
    """`visit` gives an expression whose value is never deferred, and `deferred` one whose value may be."""

    def __init__(self, definition: Definition, sites: Collection[Site]) -> None:
        self.sites, self.variables = sites, definition.code.co_varnames
        self.last_reads, self.captured = last_reads(definition.node), captured(definition.node)
        assignments = (node for node in ast.walk(definition.node) if isinstance(node, ast.Assign))
        self.holders = {name for node in assignments for name in self._holders(node)}
        """The variables that may hold a deferred op."""

    def _holders(self, node: ast.Assign) -> list[str]:
        if site_of(node.value) not in self.sites:
            return []
        target, halves = node.targets[0], halved(node)
        names = halves[0] if halves else [target.id] if isinstance(target, ast.Name) else []
        return names if len(node.targets) == 1 and self.captured.isdisjoint(names) else []

    def statements(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return [new for statement in body for new in self._statement(statement)]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.Assign(value=ast.Call() as call) if (halves := halved(node)) and self._holders(node):
                node.value = _runtime("halves", call, self.visit(halves[1]), halves[2])
            case ast.Assign() if self._holders(node):
                node.value = self.deferred(node.value)
            case ast.Assign(targets=targets) if all(map(_only_binds, targets)):
                node.value = self.visit(node.value)
            case ast.If() | ast.While():
                node.test = self.visit(node.test)
                node.body, node.orelse = self.statements(node.body), self.statements(node.orelse)
            case ast.For(target=target) if _only_binds(target):
                node.iter = _runtime("iterated", node.iter, self.visit(node.iter))
                node.body, node.orelse = self.statements(node.body), self.statements(node.orelse)
            case ast.With():  # it may switch autocast or gradients, so no op is deferred across its edges
                node.items = [self.visit(item) for item in node.items]
                node.body = [
                    ast.copy_location(ast.Try(self.statements(node.body), [], [], [_settle(node)]), node)
                ]
                return [_settle(node), node]
            case ast.FunctionDef(decorator_list=[]) | ast.Pass() | ast.Break() | ast.Continue():
                pass
            case ast.Expr() | ast.Return() | ast.Assert() | ast.Raise():
                self.generic_visit(node)
            case _:  # It may write to a tensor. Nothing is deferred within it.
                return [_settle(node), *_listed(self.visit(node))]
        return [node]

    def deferred(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Name) and site_of(node) in self.last_reads:
            return node
        found = operation(node) if site_of(node) in self.sites else None
        if found is None:
            return self.visit(node)  # type: ignore[no-any-return]
        name, operands = found[0], [self.deferred(operand) for operand in found[1]]
        if isinstance(node, ast.BinOp):
            return _runtime(name, node, *operands)
        call: Any = node.value if isinstance(node, ast.Subscript | ast.Attribute) else node
        args, keywords = self._arguments(call, skip={"method": 0, "call": len(operands)}.get(name, 1))
        if name == "method":
            first = [*operands, ast.Constant(call.func.attr)]
        elif name == "step":
            first = [self.visit(call.func.value), ast.Constant(isinstance(node, ast.Attribute)), *operands]
        elif name == "cat":
            first = [self.visit(call.func), ast.Constant(isinstance(call.args[0], ast.List)), *operands]
        else:
            first = [self.visit(call.func), *operands]
            name = "call_on" if len(call.args) == 1 and not keywords else name
        return _runtime(name, node, *first, *args, keywords=keywords)

    def _arguments(self, call: ast.Call, skip: int) -> tuple[list[ast.expr], list[ast.keyword]]:
        return [self.visit(arg) for arg in call.args[skip:]], [self.visit(word) for word in call.keywords]

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, SCOPES):
            is_run_here = isinstance(node, ast.expr) and not isinstance(node, ast.Lambda)
            return ast.BoolOp(ast.Or(), [_runtime("settle", node), node]) if is_run_here else node  # type: ignore[list-item]
        if isinstance(node, ast.expr) and site_of(node) in self.sites and operation(node):
            return _runtime("value", node, self.deferred(node))
        return super().visit(node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_read = isinstance(node.ctx, ast.Load)
        return _runtime("value", node, node) if is_read and node.id in self.holders else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if site_of(node) not in self.sites or node.attr == "signature":
            return self.generic_visit(node)
        return _without_frame("child", node, self.visit(node.value), ast.Constant(node.attr))

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if isinstance(node.func, ast.Name) and node.func.id == "locals":
            return _runtime("variables", node, node)
        has_shortcut = self._may_have_shortcut(node.func)
        self.generic_visit(node)
        may_write = any(word.arg in (None, "out", "inplace") for word in node.keywords)
        # `before(FRAME, f) if (f := ...) is None or FRAME else f`: most calls come while nothing is deferred.
        callee, found = (
            ast.Name(_CALLEE, ast.Load()),
            ast.NamedExpr(ast.Name(_CALLEE, ast.Store()), node.func),
        )
        test = [ast.Compare(found, [ast.Is()], [ast.Constant(None)]), ast.Name(FRAME, ast.Load())]
        settled = _runtime("before", node, callee, *[ast.Constant(True)] * may_write)
        direct = _without_frame("shortened", node, callee) if has_shortcut else callee
        node.func = ast.IfExp(ast.BoolOp(ast.Or(), test), settled, direct)
        return node

    def _may_have_shortcut(self, callee: ast.expr) -> bool:
        if isinstance(callee, ast.Attribute):
            return site_of(callee) in self.sites
        return not isinstance(callee, ast.Name) or callee.id in self.variables

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name) or node.target.id not in self.holders:
            return [node]
        computed = _runtime("value", node, ast.Name(node.target.id, ast.Load()))
        return [ast.copy_location(ast.Assign([ast.Name(node.target.id, ast.Store())], computed), node), node]


def _only_binds(target: ast.expr) -> bool:
    return not any(isinstance(node, ast.Subscript | ast.Attribute) for node in ast.walk(target))


def _listed(statements: ast.stmt | list[ast.stmt]) -> list[ast.stmt]:
    return statements if isinstance(statements, list) else [statements]
