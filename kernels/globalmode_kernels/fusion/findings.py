"""What can be fused in one module or pipeline, from the surveys of all the methods that a call of it runs."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from globalmode._torch.fusion import registered
from globalmode_kernels.fusion import layers, patterns, rewrite, stepping
from globalmode_kernels.fusion.patches import Method
from globalmode_kernels.fusion.source import Site
from globalmode_kernels.fusion.survey import UNKNOWN, Survey

_UNMATCHED = {
    "group_norm": "no SiLU follows it directly",
    "layer_norm": "no scale and shift follow it directly",
    "rms_norm": "its result does not go straight to attention or to a known rotary embedding",
}


@dataclass
class Findings:
    """`fused` pairs a submodule, or None for the owner, with a kernel, and `skipped` one with a reason."""

    sites: dict[Method, frozenset[Site]] = field(default_factory=dict)
    fused: list[tuple[Any, str]] = field(default_factory=list)
    skipped: list[tuple[Any, str]] = field(default_factory=list)


def examine(owner: Any) -> Findings:
    findings, is_module = Findings(), isinstance(owner, nn.Module)
    name = "forward" if is_module else "__call__"
    cls = next((cls for cls in type(owner).__mro__ if name in vars(cls)), None)
    if cls is None or layers.kind_of(owner) is not None:
        return findings
    if isinstance(owner, torch.jit.ScriptModule):
        return Findings(skipped=[(None, "it is TorchScript")])
    first = Method(cls, name)
    children = {key for key, part in registered(owner).items() if isinstance(part, nn.Module)}
    pending: dict[Method, tuple[Any, ...]] = {first: (owner,)}
    seen = set(pending)
    while pending:
        method, objects = pending.popitem()
        if method.function is None or (layers.is_torchs(method.function) and method.cls is not nn.Sequential):
            continue
        label, definition = f"{method.cls.__name__}.{method.name}", method.definition
        if definition is None or len(definition.parameters) < len(objects):
            if method is first or method.owner:
                findings.skipped.append(
                    (None, f"the source of {label} is missing, or is not what Python runs")
                )
            continue
        survey = Survey(
            method, definition, objects, patterns.IN_MODULES if is_module else patterns.IN_PIPELINES
        )
        if is_module:
            pending |= {callee: given for callee, given in survey.callees.items() if callee not in seen}
            seen.update(pending)
        if word := rewrite.unsupported(definition, may_list_locals=not is_module):
            findings.skipped += [(None, f"{label} uses `{word}`")] * bool(survey.found)
            continue
        sites = _add(findings, survey) | rewrite.shortcut_sites(definition, method.owner, children)
        if sites:
            findings.sites[method] = frozenset(sites)
    replacement = vars(owner).get(name) if is_module else None
    if replacement is not None and findings.fused and not _wraps(replacement, first):
        return Findings(skipped=[(None, "its forward has been replaced")])
    return findings


def _wraps(replacement: Any, method: Method) -> bool:
    """Whether this says that it calls the class's method, as the wrappers of offloading do."""
    inner = inspect.unwrap(replacement)
    return getattr(inner, "__func__", inner) is method.function


def _add(findings: Findings, survey: Survey) -> set[Site]:
    """Note the survey's kernels and obstacles, and give the sites of the ops that are worth deferring."""
    usable = [term for term in survey.found if term.obstacle is None]
    inner = {root for term in usable for root in term.within}
    outermost = {(term.root, term.kind, id(term.part)): term for term in usable if term.root not in inner}
    places = {
        (term.root, term.kind) if term.kind != "group_norm_silu" else key: term
        for key, term in outermost.items()
    }
    for term in places.values():
        # The scheduler is looked at again at each step, so it may be swapped after `fuse`.
        is_step = term.kind == "guided_step" and term.part is not UNKNOWN
        if is_step and (reason := stepping.obstacle(term.part)):
            findings.skipped.append((term.part, reason))
        else:
            findings.fused.append((term.part, term.kind))
    findings.skipped += [term.obstacle for term in survey.found if term.obstacle is not None]
    mentioned = {layer for term in survey.found for layer in term.layers}
    for norm, following in survey.norms.items():
        kind = layers.kind_of(norm)
        if norm not in mentioned and kind is not None:
            is_activation = type(following).__module__ == nn.SiLU.__module__
            reason = (
                f"the activation is {type(following).__name__}, not SiLU"
                if is_activation
                else _UNMATCHED[kind]
            )
            findings.skipped.append((norm, reason))
    return {site for term in usable for site in term.sites}
