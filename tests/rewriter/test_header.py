"""The added lines go where ruff wants them."""

import subprocess
import sys

from tests.rewriter.tools import rewritten

FUTURE = "from __future__ import annotations\n"
OPENINGS = [
    "",
    "#!/usr/bin/env python\n# Licence\n\n",
    '"""Text."""\n\n',
    f"{FUTURE}\n",
    f'"""Text."""\n\n{FUTURE}\n',
    '"""Text."""\n\n__all__ = ["work"]\n\n',
]
# Each block of imports, with the names that it binds.
BLOCKS = {
    "import torch\n": "torch",
    "import os\n": "os",
    "import os\n\nimport einops\nimport torch\nfrom PIL import Image\n": "os, einops, torch, Image",
    "import os\n\n# Arrays\nimport numpy\n": "os, numpy",
    "import cv2\n\n# Arrays\nimport einops\n\n# Tensors\nimport torch\n": "cv2, einops, torch",
    "import Bio\nimport einops\n\nimport mine\n": "Bio, einops, mine",
    "from fire import (\n    Fire,\n    core,\n)\n": "Fire, core",
    "import os\n\nfrom mine import a\n": "os, a",
    "import mine\n\nfrom . import a\n": "mine, a",
    "import sys\n\nsys.path.append(sys.prefix)\n\nimport torch\n": "torch",
    "try:\n    import cv2\nexcept ImportError:\n    cv2 = None\n\nimport torch\n": "torch",
}
WORK = """\
def work():
    from torch import load

    return load("x.pt"), [{}]
"""


def ruff(folder, *words):
    command = [sys.executable, "-m", "ruff", *words, "--no-cache", "--output-format=concise"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)
    return done.stdout + done.stderr if done.returncode else ""


def findings(folder):
    return ruff(folder, "check", "--select=E,F,I,W") + ruff(folder, "format", "--check")


def test_a_rewrite_adds_no_findings(tmp_path):
    modules = [
        f"{opening}{block}\n\n{WORK.format(names)}" for opening in OPENINGS for block, names in BLOCKS.items()
    ]
    modules += [opening + "\n" * bool(opening) + WORK.format("") for opening in OPENINGS]
    scripts = [f'{module}\n\nif __name__ == "__main__":\n    work()\n' for module in modules]
    files = {tmp_path / f"f{n}.py": text for n, text in enumerate(modules + scripts)}
    for path, text in {
        tmp_path / "pyproject.toml": "[tool.ruff]\n",
        tmp_path / "mine.py": "",
        **files,
    }.items():
        path.write_text(text)
    assert findings(tmp_path) == ""

    for path, text in files.items():
        result = rewritten(text.encode(), str(path)).source
        assert b"gms.adapt(load)" in result and (b".lead()" in result) == (text in scripts)
        path.write_bytes(result)
    assert findings(tmp_path) == ""


def test_the_entry_call_takes_the_files_indent_and_quotes():
    source = b"import torch\nfor name in 'a', 'b':\n\tprint(name)\n"
    entry = b"if __name__ == '__main__':\n\timport globalmode.script\n\n\tglobalmode.script.lead()\n\n"
    assert rewritten(source).source == entry + source
