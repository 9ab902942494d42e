"""What is a script and what a module, and what each gets."""

import subprocess
import sys
import traceback

import pytest
from globalmode_rewriter import rewrite_source

from globalmode.script.importing import compiled
from tests.rewriter.tools import ENTRY, IMPORT, rewritten

MODEL = """\
import torch
class Net(torch.nn.Module):
    def forward(self, x):
        torch.save(x, "x.pt")
        return torch.from_numpy(x)
"""
MAIN = 'if __name__ == "__main__":\n    '
PACKAGE, IMPORTED = {"__init__.py": ""}, {"train.py": "from f import Net\n"}


@pytest.mark.parametrize(
    ("code", "beside", "role"),
    [
        ("", {}, "module"),
        ("logging.set_verbosity(1)", {}, "module"),
        ('register("net", Net)', {}, "module"),
        ('os.makedirs("cache")', {}, "module"),
        ("prepare()", PACKAGE, "module"),
        ("prepare()", IMPORTED, "module"),
        ("from . import prepare\nprepare()", {}, "module"),
        ("prepare()", {}, "both"),
        ('print("loaded")', {}, "both"),
        ("for kind in [Net]: prepare(kind)", {}, "both"),
        (MAIN + "print(Net()(x).shape)", {}, "both"),
        (f"def test(): Net()\n{MAIN}test()", {}, "both"),
        (f"def main(): Net()\n{MAIN}main()", PACKAGE, "both"),
        (f"def main(): Net()\n{MAIN}main()", IMPORTED, "both"),
        ("print(Net()(x))", PACKAGE, "both"),
        (f"def main(): Net()\n{MAIN}main()", {"other.py": "from g import f\n"}, "script"),
        (f"def train(): Net()\n{MAIN}train()", {}, "script"),
        (MAIN + "Net()(parser.parse_args())", {}, "script"),
        ("print(Net()(x))", {}, "script"),
        ('torch.save(Net()(x), "y.pt")', {}, "script"),
    ],
)
def test_roles(code, beside, role, tmp_path):
    source = f"{MODEL}{code}\n".encode()
    for name, text in {"f.py": source.decode(), **beside}.items():
        (tmp_path / name).write_text(text)
    text = rewritten(source, str(tmp_path / "f.py")).source.decode()
    assert text.startswith(ENTRY) == (role != "module")
    assert ("@gms.forward" in text) == ("gms.once(torch.save)" in text) == (role != "script")
    assert "gms.adapt(torch.from_numpy)" in text

    alone = rewritten(source, str(tmp_path / "f.py"), scripts_only=True).source.decode()
    assert alone == {"module": source.decode(), "both": ENTRY + source.decode(), "script": text}[role]


def test_a_script_gets_no_notes_about_effects():
    source = b"""\
import os, torch
getattr(os, name)(p)
if os.environ["RANK"] == "0":
    torch.save(x, p)
print(f"{input()=}", getattr(torch, name))
"""
    assert [note.line for note in rewritten(source, effects=True).notes] == [2, 4, 5, 5]
    (note,) = rewritten(source).notes
    assert note.line == 5 and "if that names a device" in note.message


def test_a_script_with_the_older_entry_call_stays_one_for_every_rank():
    source = f"{IMPORT}gms.enter_global_mode(__name__)\nimport torch\nprint(1)\n".encode()
    result = rewritten(source + b"torch.save(x, p)\n")
    assert result.source == source + b"gms.once(torch.save)(x, p)\n"
    assert (result.entry, result.imports_globalmode, result.by_hand) == ("enter_global_mode", True, False)


@pytest.mark.parametrize("last", ["", "torch.load(p)\n"])
def test_a_rewritten_script_can_be_converted_for_every_rank(last):
    script = rewritten(f"{MODEL}print(Net())\n{last}".encode()).source
    result = rewritten(script, is_script=False, effects=True)
    assert b"@gms.forward" in result.source and b"gms.once(torch.save)" in result.source
    assert (result.entry, result.by_hand, result.left_alone, result.notes) == ("lead", False, False, [])


@pytest.mark.parametrize(
    ("line", "manages_ranks", "by_hand"),
    [
        ("torch.distributed.barrier(); torch.distributed.barrier()", True, False),
        ("import globalmode", False, True),
        ("import setuptools", False, False),
    ],
)
def test_under_a_leader_no_file_is_refused(line, manages_ranks, by_hand):
    source = f"import torch\n{line}\ntorch.load(p)\n".encode()
    assert rewritten(source).left_alone
    result = rewritten(source, is_script=False, effects=False)
    assert b"gms.adapt(torch.load)" in result.source and not result.left_alone
    assert (result.manages_ranks, len(result.notes), result.by_hand) == (
        manages_ranks,
        manages_ranks,
        by_hand,
    )
    assert rewritten(source + b"# globalmode: skip-file\n", is_script=False, effects=False).left_alone


def test_a_trainer_script_with_the_entry_call_is_converted():
    result = rewritten(f"{ENTRY}import torch, transformers\ntransformers.Trainer(torch.load(p))\n".encode())
    assert b"gms.adapt(torch.load)" in result.source and result.notes == []


@pytest.mark.parametrize("effects", [None, True, False])
@pytest.mark.parametrize("is_script", [True, False])
@pytest.mark.parametrize("start", ["", ENTRY, ENTRY + IMPORT])
def test_converted_code_keeps_its_lines_and_columns(start, is_script, effects):
    source = f'"""Text."""\n{start}import os\n{MODEL}y = 1 + torch.from_numpy(None)\n'.encode()
    result = rewrite_source(source, is_script=is_script, effects=effects)
    with pytest.raises(TypeError) as raised:
        exec(compiled(source, result, "f.py"), {"__name__": "f"})
    frame = traceback.extract_tb(raised.tb)[1]
    assert (frame.filename, frame.lineno, frame.colno) == ("f.py", source.count(b"\n"), 8)


def test_a_script_with_no_device_to_convert_does_not_load_libcst(tmp_path):
    script = """
import json, torch
class Net(torch.nn.Module):
    def forward(self, x: torch.Tensor): ...
torch.save(Net().eval().to(torch.device("cpu")), json.load(open(p)))
"""
    program = f"""
import sys
from globalmode_rewriter import rewrite_source
print(rewrite_source({script!r}).changed, rewrite_source({script!r}, is_script=False, effects=False).changed)
print("libcst" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"True False\nFalse\n"
