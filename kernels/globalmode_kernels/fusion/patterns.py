"""Which runs of ops a kernel can do. `survey` looks for them; `matches` and `heads` compute them.

A pattern here only decides where to try. One that is too wide costs time, and never changes a result.
"""

ANY = "any"
KERNELS = frozenset(
    "group_norm_silu biased_residual modulated_layer_norm gated_residual geglu cat_gelu prepare_qkv "  # noqa: SIM905
    "guided_step".split()
)
COMMUTATIVE = ("add", "multiply")

# An op, what each operand is, and what the result then is. "output" is the result of some submodule.
_PATTERNS = """
    conv        any                                                  -> biased
    add         biased          any|biased                           -> biased_residual
    divide      biased_residual any                                  -> biased_residual
    group_norm  any|biased|biased_residual                           -> group_normed
    silu        group_normed                                         -> group_norm_silu

    float       any                                                  -> widened
    layer_norm  any|widened                                          -> layer_normed
    add         one             any                                  -> plus_one
    multiply    layer_normed    any|plus_one                         -> scaled
    add         scaled          any                                  -> modulated_layer_norm
    cast        layer_normed|modulated_layer_norm                    -> modulated_layer_norm

    multiply    output|widened  any                                  -> gated
    add         gated           any|widened                          -> gated_residual
    cast        gated_residual                                       -> gated_residual

    linear      any                                                  -> fresh
    gelu        any|fresh|half                                       -> activated
    multiply    half            activated                            -> geglu
    cat         any             activated                            -> cat_gelu

    rms_norm    any                                                  -> heads
    unflatten   heads                                                -> heads
    cat         any|heads       any|heads                            -> heads
    rotary      any|heads                                            -> prepare_qkv
    attention   heads|prepare_qkv                                    -> prepare_qkv
"""
_STEP_PATTERNS = """
    subtract    any             any                                  -> difference
    multiply    any             difference                           -> guidance
    add         any             guidance                             -> guided
    step        any|guided                                           -> guided_step
"""
Patterns = dict[str, list[tuple[list[list[str]], str]]]


def _parsed(text: str) -> Patterns:
    patterns: Patterns = {}
    for op, *operands, _, result in filter(None, map(str.split, text.splitlines())):
        kinds = [operand.split("|") for operand in operands]
        patterns.setdefault(op, []).append((kinds, result))
        if op in COMMUTATIVE:
            patterns[op].append((kinds[::-1], result))
    return patterns


IN_MODULES = _parsed(_PATTERNS)
IN_PIPELINES = _parsed(_STEP_PATTERNS)
