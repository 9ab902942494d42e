"""The manual's examples run, its links lead somewhere, and so do the docstrings' examples."""

import contextlib
import doctest
import importlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import globalmode as gm
from tests.harness import on_ranks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """A page's ```python blocks as one program, with the page's own line numbers."""
    lines, is_code = [], False
    for line in page.read_text().splitlines():
        lines.append(line if is_code and not line.startswith("```") else "")
        if line.startswith("```"):
            is_code = line == "```python"
    return "\n".join(lines)


LEADING = [page for page in PAGES if "gm.start(" in examples(page)]
ON_EVERY_RANK = [page for page in PAGES if examples(page).strip() and page not in LEADING]


@pytest.mark.parametrize("page", LEADING, ids=lambda page: page.name)
def test_examples_that_start_followers_run(page, tmp_path):
    subprocess.run([sys.executable, "-c", examples(page)], cwd=tmp_path, check=True, timeout=120)


@on_ranks(2)
@pytest.mark.parametrize("page", ON_EVERY_RANK, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    program = tmp_path / f"rank{gm.rank()}" / f"{page.stem}.py"
    program.parent.mkdir()
    program.write_text(examples(page))
    with contextlib.chdir(tmp_path):
        runpy.run_path(str(program), run_name=f"docs_{page.stem}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), flags=re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]


def test_the_api_page_has_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in gm.__all__ if not re.search(rf"`(gm\.|@gm\.)?{name}\b", text)] == []


def test_docstring_examples():
    attempted = 0
    for folder in ROOT, ROOT / "kernels", ROOT / "rewriter":
        for path in folder.glob("globalmode*/**/*.py"):
            if ">>> " in path.read_text():
                name = ".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
                result = doctest.testmod(importlib.import_module(name))
                assert not result.failed, name
                attempted += result.attempted
    assert attempted
