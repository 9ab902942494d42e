"""Helpers for stating what a rewrite does."""

from textwrap import dedent

from globalmode_rewriter import rewrite_source

IMPORT = "import globalmode.script as gms\n"
ENTRY = 'if __name__ == "__main__":\n    import globalmode.script\n\n    globalmode.script.lead()\n\n'


def rewritten(source, file="f.py", **options):
    """The result for `source`, which must compile, and which a second rewrite must leave as it is."""
    result = rewrite_source(source, file, **options)
    compile(result.source, "f.py", "exec")
    again = rewrite_source(result.source, file, **options)
    assert again.source == result.source and not again.changed
    assert result.changed == (result.source != source)
    return result


def check_noop(source):
    source = dedent(source).encode()
    result = rewritten(source, is_script=False, effects=True)
    assert result.source == source
    return result.notes


def check_transformed(before, after):
    """`after` leaves out the runtime's import."""
    result = rewritten(dedent(before).lstrip("\n").encode(), is_script=False, effects=True)
    assert result.source.decode() == IMPORT + dedent(after).lstrip("\n")
    return result.notes
