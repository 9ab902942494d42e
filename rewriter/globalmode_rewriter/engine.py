"""Rewriting one file: bytes in, bytes out."""

from dataclasses import replace

from globalmode_rewriter import registry, roles
from globalmode_rewriter import rules as rules  # Importing the rules registers them.
from globalmode_rewriter.header import Header
from globalmode_rewriter.result import Note, Result
from globalmode_rewriter.survey import ENTER, LEAD, Survey, parse, survey


def rewrite_source(
    source: bytes | str,
    file: str = "<source>",
    *,
    is_script: bool | None = None,
    effects: bool | None = None,
    scripts_only: bool = False,
) -> Result:
    """Convert one file. Only text is added: every byte of `source` is still in the result.

    `file` is the name that notes give. If it exists, its folder helps to tell a script from a module.
    `is_script` says whether to add the entry call; by default that is read off the code.
    `effects` chooses the rules: True for code that every rank runs, and False for code that runs under a
    leader, where a file may also use `torch.distributed` or globalmode. By default, a module gets the
    first and a script the second.
    With `scripts_only`, a file that may be imported gets the entry call at most.
    Raises `RewriteError` for a file that is not valid Python or is past a limit.

    >>> print(rewrite_source(b"import torch\\ndef keep(x): torch.save(x, 'x.pt')").source.decode())
    import globalmode.script as gms
    import torch
    def keep(x): gms.once(torch.save)(x, 'x.pt')
    """
    source = source.encode() if isinstance(source, str) else bytes(source)
    found = survey(source, file)
    role = roles.role_of(found, file) if is_script is None else roles.SCRIPT if is_script else roles.MODULE
    by_hand = "globalmode" in found.imports
    return replace(
        _convert(source, found, file, role, effects, scripts_only),
        imports_globalmode=by_hand or found.imports_runtime or found.entry is not None,
        by_hand=by_hand,
        entry=found.entry,
    )


def _convert(
    source: bytes, found: Survey, file: str, role: roles.Role, effects: bool | None, scripts_only: bool
) -> Result:
    if found.skips_file or (effects is not False and "setuptools" in found.imports):
        return Result(source, left_alone=True)
    if scripts_only and not role.is_script:
        return Result(source)
    if effects is not False and (line := found.imports.get("globalmode")):
        why = (
            "the file uses globalmode itself, so it is left as it is; save files with globalmode.script.once"
        )
        return Result(source, [Note(file, line, why)], left_alone=True)

    entry_only = scripts_only and role.may_be_imported
    wraps_effects = (role.is_module or found.entry == ENTER) if effects is None else effects
    table = registry.ALL if wraps_effects else registry.UNDER_LEADER
    text, notes, refusal = found.text, [], None
    if table.may_apply(found):
        from globalmode_rewriter import transform  # This loads libcst.

        converted, context = transform.apply(table, found, file)
        refusal = min(context.refusals, default=None)
        if not entry_only:
            text, notes = converted, sorted(set(context.notes))
    if refusal and effects is False:
        notes = sorted([*notes, refusal])
    elif refusal and (effects or found.entry != LEAD):  # With the entry call, its author chose the leader.
        return Result(source, [refusal], left_alone=True, manages_ranks=True)

    if text != found.text and not found.imports_runtime:
        header = Header(text, found.tree)
        is_kept = effects is None
        text = (
            header.with_sorted_import(found.alias, file) if is_kept else header.with_first_import(found.alias)
        )
    if role.is_script and not found.entry and roles.may_reach_torch(found):
        text = Header(text, parse(text, file)).with_entry()
    result = Result(source, notes, manages_ranks=refusal is not None)
    if text == found.text:
        return result
    return replace(result, source=text.encode(found.encoding), changed=True, alias=found.alias)
