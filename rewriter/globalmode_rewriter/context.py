"""What a rule may ask of, and do to, the file that is being rewritten."""

from __future__ import annotations

import ast
import io
import keyword
import re
from collections.abc import Mapping
from functools import cached_property

from globalmode_rewriter import cst
from globalmode_rewriter.registry import Rules
from globalmode_rewriter.result import Note
from globalmode_rewriter.survey import Survey
from globalmode_rewriter.syntax import dotted

_KEYWORD_WITHOUT_SPACE = re.compile(rf"""\b({"|".join(keyword.kwlist)})[(\[{{'"]""")


class Context:
    """One file. `path` leads from its module to the node at hand, as they were before any change."""

    def __init__(
        self,
        rules: Rules,
        survey: Survey,
        file: str,
        wrapper: cst.MetadataWrapper,
        scopes: Mapping[cst.CSTNode, cst.metadata.Scope | None],
        unconditional: set[cst.CSTNode],
    ) -> None:
        self.rules = rules
        self.survey = survey
        self.file = file
        self.path: list[cst.CSTNode] = []
        self.notes: list[Note] = []
        self.refusals: list[Note] = []
        self.is_converted = False
        self.module_classes: dict[cst.ClassDef, bool] = {}
        """For each class that was looked at, whether it may be an `nn.Module`."""
        self.alias = survey.alias
        self._wrapper = wrapper
        self._scopes = scopes
        self._unconditional = unconditional

    def resolve(self, node: cst.CSTNode) -> set[str]:
        """The imported or built-in names that an expression may stand for: `th.save` gives `torch.save`."""
        name, scope = dotted(node), self._scopes.get(node)
        if name is None or scope is None:
            return set()
        bindings = self.bindings(node)
        if not bindings:
            return {f"{module}.{name}" for module in self.survey.star_imports}
        imports = [binding for binding in bindings if isinstance(binding, cst.metadata.ImportAssignment)]
        # A name with other bindings is shadowed, unless they stand in for an import that may fail.
        if len(imports) < len(bindings) and any(b.node in self._unconditional for b in imports):
            return set()
        found = scope.get_qualified_names_for(node)
        return {each.name for each in found if each.source != cst.metadata.QualifiedNameSource.LOCAL}

    def called(self) -> set[str]:
        """The names that the function of the call at hand may stand for."""
        return self.resolve(cst.ensure_type(self.path[-1], cst.Call).func)

    def bindings(self, node: cst.CSTNode) -> list[cst.metadata.BaseAssignment]:
        """The assignments that the first name of a dotted expression may come from."""
        scope = self._scopes.get(node)
        while isinstance(node, cst.Attribute):
            node = node.value
        if scope is None or not isinstance(node, cst.Name):
            return []
        access = self._accesses.get(node)
        return list(access.referents if access else scope[node.value])

    @cached_property
    def _accesses(self) -> dict[cst.CSTNode, cst.metadata.Access]:
        scopes = filter(None, set(self._scopes.values()))
        return {access.node: access for scope in scopes for access in scope.accesses}

    def runtime(self, name: str) -> cst.Attribute:
        """A name of `globalmode.script`, which the file will then import."""
        self.is_converted = True
        return cst.Attribute(cst.Name(self.alias), cst.Name(name))

    def wrap(self, call: cst.Call, wrapper: str) -> cst.Call:
        """Turn `f(x)` into `gms.wrapper(f)(x)`."""
        function = self.wrap_value(call.func, wrapper)
        return call if function is call.func else call.with_changes(func=function)

    def wrap_value(self, function: cst.BaseExpression, wrapper: str) -> cst.BaseExpression:
        if any(isinstance(node, cst.FormattedStringExpression) and node.equal for node in self.path):
            self.note("an f-string prints this call's text, so it is not converted; call it beforehand")
        elif wrapper != "adapt" and self._is_for_some_ranks():
            self.note("this runs on some ranks only, so it is not converted; remove the test of the rank")
        else:
            call = cst.Call(self.runtime(wrapper), [cst.Arg(function)])
            if self._follows_keyword():  # with(folder / name).open("w")
                return call.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
            return call
        return function

    def note(self, message: str) -> None:
        """Tell the user why the node at hand was left alone, and what to do."""
        self.notes.append(Note(self.file, self._span(self.path[-1]).start.line, message))

    def refuse(self, message: str) -> None:
        """Leave the whole file alone because of the node at hand."""
        self.refusals.append(Note(self.file, self._span(self.path[-1]).start.line, message))

    def is_opted_out(self) -> bool:
        """Whether the node at hand has `# globalmode: skip` on one of its lines; a `def`, on its header."""
        if not self.survey.skipped_lines:
            return False
        node = self.path[-1]
        first, last = self._span(node).start.line, self._span(node).end.line
        if isinstance(node, cst.FunctionDef):
            last = max(first, self._span(node.body).start.line - 1)
        return not self.survey.skipped_lines.isdisjoint(range(first, last + 1))

    def _follows_keyword(self) -> bool:
        if not self._keyword_ends:
            return False
        start = self._span(self.path[-1]).start
        return (start.line, start.column) in self._keyword_ends

    @cached_property
    def _keyword_ends(self) -> set[tuple[int, int]]:
        """The line and column after each keyword that no space follows."""
        lines = enumerate(io.StringIO(self.survey.text, newline=""), 1)
        return {(n, found.end(1)) for n, line in lines for found in _KEYWORD_WITHOUT_SPACE.finditer(line)}

    def _span(self, node: cst.CSTNode) -> cst.metadata.CodeRange:
        return self._positions[node]

    @cached_property
    def _positions(self) -> Mapping[cst.CSTNode, cst.metadata.CodeRange]:
        return self._wrapper.resolve(cst.metadata.PositionProvider)

    def _is_for_some_ranks(self) -> bool:
        return bool(self._rank_lines) and self._span(self.path[-1]).start.line in self._rank_lines

    @cached_property
    def _rank_lines(self) -> set[int]:
        """The lines of each `if` that tests torchrun's RANK or LOCAL_RANK, or a variable set from one."""
        if "RANK" not in self.survey.text:
            return set()
        nodes = list(ast.walk(self.survey.tree))
        variables: set[str] = set()

        def reads_rank(expression: ast.AST) -> bool:
            return any(
                (isinstance(node, ast.Constant) and node.value in ("RANK", "LOCAL_RANK"))
                or (isinstance(node, ast.Name) and node.id in variables)
                for node in ast.walk(expression)
            )

        for node in nodes:
            if isinstance(node, ast.Assign) and reads_rank(node.value):
                variables.update(target.id for target in node.targets if isinstance(target, ast.Name))
        branches = (node for node in nodes if isinstance(node, ast.If) and reads_rank(node.test))
        return {line for node in branches for line in range(node.lineno, (node.end_lineno or 0) + 1)}
