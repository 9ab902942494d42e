"""Which reads of a local variable are the last that its value gets."""

import ast
import functools
from collections import Counter
from collections.abc import Sequence

from globalmode_kernels.fusion.source import Site, site_of

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)
SCOPES += (ast.ListComp, ast.SetComp, ast.DictComp)  # type: ignore[assignment]
Names = frozenset[str]


@functools.lru_cache(maxsize=1024)
def captured(function: ast.FunctionDef) -> Names:
    """The names that appear in nested functions and comprehensions, which may read them at any time."""
    scopes = [node for node in ast.walk(function) if isinstance(node, SCOPES) and node is not function]
    return frozenset(node.id for scope in scopes for node in ast.walk(scope) if isinstance(node, ast.Name))


@functools.lru_cache(maxsize=1024)
def last_reads(function: ast.FunctionDef) -> frozenset[Site]:
    """Only in assignments, returns and bare expressions, and only of names that these read once."""
    needed_after: dict[ast.stmt, Names] = {}
    _live_before(function.body, frozenset(), frozenset(), needed_after)
    found = []
    for statement, needed in needed_after.items():
        reads = _reads(statement)
        counts = Counter(read.id for read in reads)
        kept = needed | captured(function)
        found += [site_of(read) for read in reads if counts[read.id] == 1 and read.id not in kept]
    return frozenset(found)


def _reads(*nodes: ast.AST) -> list[ast.Name]:
    """The target of `x += 1` is read too."""
    everything = [inner for node in nodes for inner in ast.walk(node)]
    updated = [node.target for node in everything if isinstance(node, ast.AugAssign)]
    names = [node for node in everything if isinstance(node, ast.Name)]
    return [name for name in names if not isinstance(name.ctx, ast.Store) or name in updated]


def _names(*nodes: ast.AST) -> Names:
    return frozenset(read.id for read in _reads(*nodes))


def _live_before(body: Sequence[ast.stmt], live: Names, in_loop: Names, out: dict[ast.stmt, Names]) -> Names:
    """`in_loop` is what is live where `break` and `continue` lead."""
    for statement in reversed(body):
        match statement:
            case ast.Assign(targets=targets):
                parts = [part for t in targets for part in (t.elts if isinstance(t, ast.Tuple) else [t])]
                out[statement] = live = live - {part.id for part in parts if isinstance(part, ast.Name)}
                live |= _names(statement)
            case ast.Return() | ast.Raise():
                out[statement], live = frozenset(), _names(statement)
            case ast.Expr():
                out[statement], live = live, live | _names(statement)
            case ast.If(test=test):
                branches = (
                    _live_before(part, live, in_loop, out) for part in (statement.body, statement.orelse)
                )
                live = _names(test).union(*branches)
            case ast.For(iter=head) | ast.While(test=head):
                live |= _live_before(statement.orelse, live, in_loop, out) | _names(head)
                for _ in range(2):  # the second pass knows what the next round of the loop reads
                    live |= _live_before(statement.body, live, live, out)
            case ast.With(items=items):
                live = _live_before(statement.body, live, in_loop, out) | _names(*items)
            case _:
                jumps = any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(statement))
                live |= _names(statement) | (in_loop if jumps else frozenset())
    return live
