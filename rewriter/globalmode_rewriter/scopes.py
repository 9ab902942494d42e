"""libcst's scope analysis, in linear time.

libcst links each use of a name to every earlier assignment of it, which is quadratic in a long script that
reuses its variables. Rules only ask what kinds of thing a name may be, so the first of each kind is enough.
"""

from collections.abc import Hashable

import libcst as cst
from libcst import metadata
from libcst.helpers import get_full_name_for_node
from libcst.metadata.scope_provider import ScopeVisitor

from globalmode_rewriter.syntax import dotted


class ScopeProvider(metadata.ScopeProvider):
    def visit_Module(self, node: cst.Module) -> None:
        visitor = _Visitor(self, top_level_statements(node))
        node.visit(visitor)
        for scope in set(self._computed.values()):
            for assignments in scope._assignments.values() if isinstance(scope, metadata.Scope) else ():
                visitor.thin_out(assignments)
        visitor.infer_accesses()


def top_level_statements(module: cst.Module) -> set[cst.CSTNode]:
    """The simple statements that run whatever happens."""
    return {each for line in module.body if isinstance(line, cst.SimpleStatementLine) for each in line.body}


class _Visitor(ScopeVisitor):
    def __init__(self, provider: ScopeProvider, unconditional: set[cst.CSTNode]) -> None:
        super().__init__(provider)
        self._unconditional = unconditional

    def visit_Call(self, node: cst.Call) -> bool | None:
        self._before_lookup(node)
        return super().visit_Call(node)

    def visit_Subscript(self, node: cst.Subscript) -> bool | None:
        self._before_lookup(node)
        return super().visit_Subscript(node)

    def _before_lookup(self, node: cst.CSTNode) -> None:
        """libcst resolves calls and subscripts as it goes, to recognise those of `typing`."""
        name = get_full_name_for_node(node)
        while name:
            self.thin_out(self.scope[name])
            name = name.rpartition(".")[0]

    def thin_out(self, assignments: set[metadata.BaseAssignment]) -> None:
        if len(assignments) > 1:
            last_first = sorted(assignments, key=lambda each: -each._index)
            assignments.intersection_update({self._kind(each): each for each in last_first}.values())

    def _kind(self, assignment: metadata.BaseAssignment) -> Hashable:
        if isinstance(assignment, metadata.ImportAssignment):
            names = frozenset(assignment.get_qualified_names_for(assignment.name))
            return names, assignment.node in self._unconditional
        if isinstance(assignment, metadata.Assignment) and isinstance(assignment.node, cst.ClassDef):
            return tuple(dotted(base.value) for base in assignment.node.bases)
        return None
