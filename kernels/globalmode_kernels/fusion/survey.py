"""Reading one method of one module, without running it, for the places where kernels could serve."""

import ast
import builtins
import inspect
import itertools
import operator
from collections.abc import Iterable, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from globalmode._torch.fusion import registered
from globalmode_kernels.fusion import layers, rewrite
from globalmode_kernels.fusion.liveness import SCOPES, captured, last_reads
from globalmode_kernels.fusion.patches import Method
from globalmode_kernels.fusion.patterns import ANY, KERNELS, Patterns
from globalmode_kernels.fusion.source import Definition, Site, definition_of, site_of

UNKNOWN: Any = object()
_NORMS = ("group_norm", "layer_norm", "rms_norm")
_COMPARISONS: dict[type, Any] = {
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.In: lambda a, b: a in b,
}


class Term(NamedTuple):
    """One thing that an expression may be: a run of ops that ends at `root`, or (of kind "object") a `part`.

    `part` is otherwise the submodule by which the report names the run. `obstacle` is a layer of the run that
    cannot be fused, and why. `within` has the shorter runs that this one includes.
    """

    kind: str
    part: Any = None
    root: Site | None = None
    sites: frozenset[Site] = frozenset()
    obstacle: tuple[nn.Module, str] | None = None
    within: frozenset[Site | None] = frozenset()
    layers: frozenset[nn.Module] = frozenset()


Terms = list[Term]
Variables = dict[str, Terms]


class Survey:
    """`found` has each run that ends in a kernel, and `callees` the owner's other methods that this calls."""

    def __init__(self, method: Method, definition: Definition, objects: Sequence[Any], patterns: Patterns):
        self.found: list[Term] = []
        self.callees: dict[Method, tuple[Any, ...]] = {}
        self.norms: dict[nn.Module, nn.Module | None] = {}
        """The norms that the method calls, each with the layer that takes its result, if one is known to."""
        self._method, self._owner, self._patterns = method, objects[method.owner], patterns
        self._enter(method.function, definition, [[Term("object", value)] for value in objects])
        self._call_site: Site | None = None
        self._block(definition.body)

    def _enter(self, function: FunctionType, definition: Definition, given: list[Terms]) -> None:
        self._function, self._definition = function, definition
        self._variables: Variables = dict(zip(definition.parameters, given))

    def _block(self, body: Iterable[ast.stmt]) -> bool:
        """Whether the code after these statements can be reached."""
        return all(self._statement(statement) for statement in body)

    def _statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Assign(targets=[target], value=value):
                terms, halves = self._terms(value), rewrite.halved(node)
                self._forget(target)
                if halves and (half := Term("half", sites=frozenset([site_of(value)]))):
                    self._variables |= {name: [half] for name in halves[0]}
                elif isinstance(target, ast.Name) and target.id not in captured(self._definition.node):
                    self._variables[target.id] = terms
                elif isinstance(target, ast.Tuple):
                    names = [part.id for part in target.elts if isinstance(part, ast.Name)]
                    self._variables |= {name: [t for t in terms if t.kind == "output"] for name in names}
            case ast.If(test=test):
                self._terms(test)
                truth = self._truth(test)
                return self._branches(
                    [node.body] * (truth is not False) + [node.orelse] * (truth is not True)
                )
            case ast.For(target=ast.Name(id=name)) if type(self._resolve(node.iter)) is nn.Sequential:
                for layer in self._resolve(node.iter):
                    self._variables[name] = [Term("object", layer)]
                    self._block(node.body)
            case ast.For() | ast.While():
                self._forget(node)
                self._branches([node.body, []])
            case ast.With():
                self._settle()
                is_left = self._block(node.body)
                self._settle()
                return is_left
            case ast.FunctionDef(name=name):
                codes = [c for c in self._definition.code.co_consts if getattr(c, "co_name", None) == name]
                if len(codes) == 1 and not codes[0].co_freevars:
                    self._variables[name] = [
                        Term("object", FunctionType(codes[0], self._function.__globals__))
                    ]
            case ast.Expr(value=value) | ast.Return(value=ast.expr() as value):
                self._terms(value)
            case ast.AugAssign() | ast.AnnAssign() | ast.Assign() | ast.Try() | ast.Match():
                self._settle()
                self._forget(node)
                if (inner := getattr(node, "value", None)) is not None:
                    self._terms(inner)
        return not isinstance(node, ast.Return | ast.Raise | ast.Continue | ast.Break)

    def _branches(self, bodies: list[list[ast.stmt]]) -> bool:
        start, ends = self._variables, []
        for body in bodies:
            self._variables = dict(start)
            if self._block(body):
                ends.append(self._variables)
        self._variables = {}
        for name in {name for end in ends for name in end}:
            terms = _distinct(term for end in ends for term in end.get(name, ()))
            is_one_object = all(end.get(name) == ends[0].get(name) for end in ends if name in end)
            self._variables[name] = [term for term in terms if term.kind != "object" or is_one_object]
        return bool(ends)

    def _forget(self, node: ast.AST) -> None:
        for inner in ast.walk(node):
            if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store):
                self._variables[inner.id] = []

    def _settle(self, *spared: str) -> None:
        """As at run time, unknown code ends every run. A call spares that of a GELU."""
        kept = ("object", "output", "half", "fresh", *spared)
        for name, terms in self._variables.items():
            self._variables[name] = [term for term in terms if term.kind in kept]

    def _terms(self, node: ast.expr) -> Terms:
        if isinstance(node, ast.Constant):
            return [Term("one")] * (node.value == 1)
        if isinstance(node, ast.Name):
            terms = self._variables.get(node.id, [])
            if site_of(node) not in last_reads(self._definition.node):
                terms = self._variables[node.id] = [t for t in terms if t.kind in ("object", "output")]
            return terms
        name, operands = rewrite.operation(node) or (None, [])
        if isinstance(node, ast.Call) and name != "method":
            return self._call(node, name, operands)
        if name is None:
            for child in () if isinstance(node, SCOPES) else ast.iter_child_nodes(node):
                if isinstance(child, ast.expr):
                    self._terms(child)
            return [] if (value := self._resolve(node)) is UNKNOWN else [Term("object", value)]
        given, part = [self._terms(operand) for operand in operands], None
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            name = "cast" if node.func.attr in ("to", "type_as") else node.func.attr
        elif name == "step":
            part = self._resolve(node.value.func.value)  # type: ignore[attr-defined]
        return self._follow(name, node, given, part)

    def _call(self, node: ast.Call, name: str | None, operands: list[ast.expr]) -> Terms:
        callee = self._resolve(node.func)
        kind, reason = layers.kind_of(callee), None
        if kind is None and isinstance(callee, nn.Module):
            kind, reason = layers.resemblance(callee) or (None, None)
        if callee is layers.ATTENTION or getattr(callee, "__name__", "") == "dispatch_attention_fn":
            for terms in self._variables.values():
                self._follow("attention", node, [terms])
        words = [arg for arg in node.args if arg not in operands and name != "cat"]
        given = [self._terms(operand) for operand in operands]
        for expression in (node.func, *words, *(word.value for word in node.keywords)):
            self._terms(expression)
        if isinstance(callee, nn.Module):
            taken = (term.part for terms in given for term in terms if term.kind == "group_normed")
            self.norms |= dict.fromkeys(taken, callee) | ({callee: None} if kind in _NORMS else {})
        if kind is not None and name is not None and (name == "cat") == (kind == "cat"):
            part = callee if isinstance(callee, nn.Module) else None
            op, obstacle = kind.removesuffix("_per_pair"), (callee, reason) if reason else None
            terms = self._follow(op, node, given if kind == "cat" else given[:1], part, obstacle)
            return terms + [Term("output", callee)] * (kind in ("linear", "dropout"))
        elif (
            name == "call"
            and not node.keywords
            and (inlined := self._inline(callee, node, given)) is not None
        ):
            return inlined
        self._note_callee(node, callee)
        is_view = callee is UNKNOWN and getattr(node.func, "attr", None) in layers.QUIET_METHODS
        if not is_view and not layers.is_quiet(callee):
            self._settle("activated")
        return [Term("output", callee)] if isinstance(callee, nn.Module) else []

    def _inline(self, callee: Any, node: ast.Call, given: list[Terms]) -> Terms | None:
        function = callee.__func__ if type(callee) is MethodType else callee
        if type(function) is not FunctionType or layers.is_torchs(function) or self._call_site:
            return None
        definition = definition_of(function.__code__)
        expression = definition and rewrite.returned(definition)
        if not definition or not expression:
            return None
        outer = self._function, self._definition, self._variables
        self._enter(
            function,
            definition,
            [[Term("object", callee.__self__)], *given] if function is not callee else given,
        )
        self._call_site = site_of(node)
        terms = self._terms(expression)
        self._call_site = None
        self._function, self._definition, self._variables = outer
        return terms

    def _note_callee(self, node: ast.Call, callee: Any) -> None:
        """The owner's own methods are surveyed too, and so is a processor that is given the owner."""
        owner, classes = self._owner, type(self._owner).__mro__
        match node:
            case ast.Call(func=ast.Attribute(ast.Call(ast.Name("super")), name)) if (
                self._method.cls in classes
            ):
                self._note(classes[classes.index(self._method.cls) + 1 :], name, (owner,))
            case ast.Call(func=ast.Attribute(attr=name)) if getattr(callee, "__self__", None) is owner:
                self._note(classes, name, (owner,))
            case ast.Call(args=[first, *_]) if callee is not UNKNOWN and self._resolve(first) is owner:
                self._note(type(callee).__mro__, "__call__", (callee, owner))

    def _note(self, classes: Sequence[type], name: str, objects: tuple[Any, ...]) -> None:
        if (cls := next((cls for cls in classes if name in vars(cls)), None)) is not None:
            self.callees[Method(cls, name, len(objects) - 1)] = objects

    def _follow(
        self, op: str, node: ast.expr, given: list[Terms], part: Any = None, obstacle: Any = None
    ) -> Terms:
        site, results = self._call_site or site_of(node), []
        own = frozenset([part] if isinstance(part, nn.Module) else [])
        for kinds, result in self._patterns.get(op, ()):
            choices = [
                [term for term in terms if term.kind in wanted] + [Term(ANY)] * (ANY in wanted)
                for terms, wanted in zip(given, kinds)
            ]
            for chosen in itertools.product(*choices):
                inherited = [term.part for term in chosen if term.part is not None]
                parts = [part, *inherited] if op in (*_NORMS, "gelu") else [*inherited, part]
                results.append(
                    Term(
                        result,
                        next((each for each in parts if each is not None), None),
                        site,
                        frozenset([site] * (op != "attention")).union(*(term.sites for term in chosen)),
                        next(filter(None, [obstacle, *(term.obstacle for term in chosen)]), None),
                        frozenset().union(*({t.root, *t.within} for t in chosen)) - {site},
                        own.union(*(term.layers for term in chosen)),
                    )
                )
        results = _distinct(results)
        self.found += [term for term in results if term.kind in KERNELS]
        return results

    def _truth(self, node: ast.expr) -> bool | None:
        """The outcome of a test on the module's settings, or None if it depends on anything else."""
        match node:
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return None if (truth := self._truth(operand)) is None else not truth
            case ast.BoolOp(op=op, values=values):
                truths, decisive = [self._truth(value) for value in values], isinstance(op, ast.Or)
                return decisive if decisive in truths else None if None in truths else not decisive
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _COMPARISONS:
                a, b = self._resolve(left), self._resolve(right)
                is_identity = isinstance(op, ast.Is | ast.IsNot) and a is not UNKNOWN and b is not UNKNOWN
                is_plain = type(a) is str and type(b) in (str, list, tuple)
                return bool(_COMPARISONS[type(op)](a, b)) if is_identity or is_plain else None
        value = self._resolve(node)
        return value if type(value) is bool and getattr(node, "attr", None) != "training" else None

    def _resolve(self, node: ast.expr) -> Any:
        """The object that an expression names, found without running any property."""
        match node:
            case ast.Constant(value=value):
                return value
            case ast.List(elts=items) | ast.Tuple(elts=items) if all(type(i) is ast.Constant for i in items):
                return ast.literal_eval(node)
            case ast.Name(id=name):
                if terms := self._variables.get(name):
                    return terms[0].part if [term.kind for term in terms] == ["object"] else UNKNOWN
                code = self._definition.code
                if name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                    return UNKNOWN
                return self._function.__globals__.get(name, getattr(builtins, name, UNKNOWN))
            case ast.Attribute(value=holder, attr=name):
                return _attribute(self._resolve(holder), name)
            case ast.Subscript(value=holder, slice=ast.Constant(value=int(index))):
                items = self._resolve(holder)
                return (
                    items[index]
                    if type(items) in (nn.ModuleList, nn.Sequential) and index < len(items)
                    else UNKNOWN
                )
        return UNKNOWN


def _attribute(holder: Any, name: str) -> Any:
    if holder is UNKNOWN:
        return UNKNOWN
    value = inspect.getattr_static(holder, name, UNKNOWN)
    if value is UNKNOWN and isinstance(holder, nn.Module):
        return registered(holder).get(name, UNKNOWN)
    if name in getattr(holder, "__dict__", ()) or not hasattr(value, "__get__"):
        return value
    if isinstance(value, staticmethod):
        return value.__func__
    return MethodType(value, holder) if isinstance(value, FunctionType) else UNKNOWN


def _distinct(terms: Iterable[Term]) -> Terms:
    """Runs that the report could not tell apart are joined into one, so that their number stays small."""
    joined: dict[Any, Term] = {}
    for term in terms:
        key = term.kind, id(term.part), term.root, term.obstacle
        other = joined.get(key, term)
        sets = {name: getattr(term, name) | getattr(other, name) for name in ("sites", "within", "layers")}
        joined[key] = term._replace(**sets)
    return list(joined.values())
