"""Helpers for stating what a rewrite does."""

from textwrap import dedent

from globalmode_rewriter import rewrite_source

IMPORT = "import globalmode.script as gms\n"
ENTER = "gms.enter_global_mode(__name__)\n"


def rewritten(source, **options):
    """The result for `source`, which must compile, and which a second rewrite must leave as it is."""
    result = rewrite_source(source, "f.py", **options)
    compile(result.source, "f.py", "exec")
    again = rewrite_source(result.source, "f.py", **options)
    assert again.source == result.source and not again.changed
    assert result.changed == (result.source != source)
    return result


def check_noop(source):
    source = dedent(source).encode()
    result = rewritten(source, is_script=False)
    assert result.source == source
    return result.notes


def check_transformed(before, after):
    """`after` leaves out the runtime's import."""
    result = rewritten(dedent(before).lstrip("\n").encode(), is_script=False)
    assert result.source.decode() == IMPORT + dedent(after).lstrip("\n")
    return result.notes
