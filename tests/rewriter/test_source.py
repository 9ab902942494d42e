"""What holds for every file: its bytes, its first lines, its names, and the limits."""

import random
from importlib.util import find_spec
from pathlib import Path

import pytest
from globalmode_rewriter import RewriteError, rewrite_source
from globalmode_rewriter.survey import MAX_BYTES, MAX_DEPTH

from tests.rewriter.tools import ENTRY, IMPORT, rewritten

SCRIPT = b"import torch\nprint(torch.rand(1))\n"


@pytest.mark.parametrize(
    "marked",
    [
        b"^import torch\r\nif x:\r\n\t<torch.save>(x,  p)   # why \r\n",
        b"^import torch\r<torch.save>(x, p)\r",
        b"^import torch\n<torch.save>(x, p)\r\ny = 1\n",
        b"^import torch\n<torch.save>(x, p)",
        b"^import torch\n<torch.save>(x, p)\n\n  \n# last \\\n",
        b"\xef\xbb\xbf^import torch\n<torch.save>(x, '\xc3\xa9')\n",
        b"# -*- coding: latin-1 -*-\n^import torch\n<torch.save>(x, '\xe9')  # caf\xe9\n",
        b"^import torch\n\x0c\ntry:\n  <torch.save> (x, p)\nexcept  OSError :\n  pass\n",
        b"^import torch\n<torch . \\\n  save>(x, p) ;\n",
        b'#!/usr/bin/env python\n# Licence\n"""Text."""\n\nfrom __future__ import annotations\n'
        b"^\nimport torch\n<torch.save>(x, p)\n",
        b"#!/usr/bin/env python\n^# About f.\ndef f(): ...\n<open>(p, 'w')\n",
    ],
)
def test_only_text_is_added(marked):
    """`^` marks where the header goes, and `<f>` a function to wrap."""
    newline = b"\r\n" if b"torch\r\n" in marked else b"\r" if b"torch\r" in marked else b"\n"
    before = marked.translate(None, b"^<>")
    header = IMPORT.encode().replace(b"\n", newline)
    after = marked.replace(b"<", b"gms.once(").replace(b">", b")").replace(b"^", header)
    assert rewritten(before, is_script=False, effects=True).source == after

    remaining = iter(whole := rewritten(before, is_script=True, effects=True).source)
    assert all(byte in remaining for byte in after)
    assert (b"globalmode.script.lead()" + newline in whole) == (b"torch" in marked)


def test_code_on_the_docstrings_line_comes_after_the_header():
    result = rewritten('"""Café."""; import torch; print(torch.load(p))\n'.encode())
    code = f"{IMPORT.strip()}; import torch; print(gms.adapt(torch.load)(p))"
    assert result.source.decode() == f'"""Café."""; \n{ENTRY.strip()}\n{code}\n'


@pytest.mark.parametrize(
    "use", ["gms = 1", "def f(gms): ...", "import gms", "class gms: ...", "global gms", "print(gms)"]
)
def test_the_added_name_is_free(use):
    result = rewritten(f"{use}\ngms2 = 2\nopen(p, 'w')\n".encode(), is_script=False)
    assert b"import globalmode.script as gms3\n" in result.source and b"gms3.once(open)" in result.source


def test_a_star_import_cannot_replace_the_added_name():
    assert b"_gms.adapt(load)(p)" in rewritten(b"from torch import *\nload(p)\n").source


def test_code_added_after_a_rewrite_is_converted_by_the_next():
    result = rewritten(rewritten(SCRIPT).source + b"torch.load(p)\n")
    assert result.source == (ENTRY + IMPORT).encode() + SCRIPT + b"gms.adapt(torch.load)(p)\n"


@pytest.mark.parametrize(
    "source",
    [
        SCRIPT,
        b"import torch\ndef main(): ...\nif __name__ == '__main__':\n    main()\n",
        b"from mine import run\nfor seed in range(3):\n    loss = run(seed)\n",
        b"from mine import run\nraise SystemExit(run())\n",
    ],
)
def test_scripts_get_the_entry_call(source):
    assert rewritten(source).source.replace(b"'", b'"') == ENTRY.encode() + source.replace(b"'", b'"')


@pytest.mark.parametrize(
    "source",
    [
        b"",
        b"# Only a comment",
        b"import json\nprint(json.dumps(1))\n",
        b"import torch, logging\nlog = logging.getLogger()\ndef noise(n):\n    return torch.randn(n)\n",
        b"from setuptools import setup\nopen('version.txt', 'w').write('1')\nsetup()\n",
    ],
)
def test_nothing_to_convert(source):
    result = rewritten(source)
    assert (result.source, result.changed, result.notes) == (source, False, [])


@pytest.mark.parametrize(
    ("source", "line", "reason"),
    [
        (b"import torch\n\ndef f(:\n", 3, "syntax error"),
        (b"import torch\nif x:\n\ty\n        z\n", 4, "syntax error"),
        (SCRIPT + b"nonlocal x\n", 3, "syntax error"),
        (b"x = 1\ny = 2\nz = '\xe9'\n", 3, "coding line"),
        (b"# coding: nonsense\n", 1, "unknown encoding"),
        (b"x = 1\n\0", 2, "null byte"),
        (SCRIPT.decode().encode("utf-16"), 1, "UTF-8"),
        (SCRIPT + b"(x): int = torch.load(p)\n", 3, "libcst"),
        (b"#" * (MAX_BYTES + 1), 1, "limit"),
        (SCRIPT + b"x = " + b"1 + " * MAX_DEPTH + b"1\n", 3, "limit"),
        (SCRIPT + b"x = " + b"a and " * 10_000 + b"b\n", 3, "limit"),
        (SCRIPT + b"x = " + b"-" * 100_000 + b"1\n", 1, "limit"),
        (SCRIPT + b"x = " + b"[" * 1000 + b"]" * 1000 + b"\n", 3, "nested"),
        (SCRIPT + b"torch.load(" + b"'a' " * 2900 + b")\n", 1, "limit"),
    ],
    ids=lambda value: None if not isinstance(value, bytes) else f"{len(value)}B",
)
def test_bad_files_name_their_line(source, line, reason):
    with pytest.raises(RewriteError, match=rf"^f\.py:{line}: .*{reason}"):
        rewrite_source(source, "f.py")


def test_nesting_just_within_the_limit():
    branches = "".join(f"elif x == {n}: pass\n" for n in range(MAX_DEPTH - 10))
    source = f"if x: pass\n{branches}else: open(p, 'w')\n".encode()
    assert b"gms.once(open)" in rewritten(source, effects=True).source


@pytest.mark.parametrize("package", ["diffusers", "transformers"])
def test_a_sample_of_real_models(package):
    """`benchmarks/rewriter.py --all` does this for every file."""
    files = sorted((Path(find_spec(package).origin).parent / "models").rglob("*.py"))
    changed = 0
    for file in random.Random(0).sample(files, 20):
        source = file.read_bytes()
        result = rewritten(source)
        remaining = iter(result.source)
        assert all(byte in remaining for byte in source), file
        changed += result.changed
    assert changed >= 4
