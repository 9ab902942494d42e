"""Each rule: first what only looks like its case, then its case."""

import re

import pytest

from tests.rewriter.tools import IMPORT, check_noop, check_transformed, rewritten

IMPORTS = """\
import argparse, dataclasses, gzip, json, logging, os, random, shutil, subprocess, tarfile, tempfile
import logging.handlers, os.path, time, uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
import matplotlib.pyplot as plt
import numpy as np
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from settings import OUT
"""


@pytest.mark.parametrize(
    "line",
    [
        "open(p)",
        "open(p, 'rb')",
        "open(p, encoding='utf-8')",
        "gzip.open(p, 'rt')",
        "tarfile.open(p, 'r:xz')",
        "np.memmap(p, np.float32, 'r')",
        "Image.open(p)",
        "archive.open('a.txt')",
        "path.open()",
        "path.open('rb')",
        "text.replace('a', 'b')",
        "dataclasses.replace(config)",
        "frame.rename(columns=names)",
        "frame.rename({'a': 'b'})",
        "frame.to_csv()",
        "items.remove(x)",
        "run(args.save, ThreadPoolExecutor())",
        "json.dump(x, f)",
        "yaml.dump(x, f)",
        "ctx.save_for_backward(x)",
        "os.path.exists(p)",
        "logging.basicConfig(level=logging.INFO)",
        "np.random.default_rng(0)",
        "np.random.default_rng(seed + 1)",
        "random.seed(3)",
        "torch.Generator()",
        "torch.Generator('cpu')",
        "torch.load(p, map_location='cpu')",
        "torch.autocast('cpu')",
        "load_file(p)",
        "isinstance(x, torch.Tensor)",
        "x.type(torch.FloatTensor)",
        "model.from_pretrained(name, device_map='cpu')",
        "x: torch.Tensor = y",
        "torch.save = patched",
        "'torch.save(x, p)'  # torch.save(x, p)",
        "getattr(torch, args.dtype)",
        "getattr(nn, activation)()",
        "getattr(model, name)",
        "torch.distributed.is_available()",
        "elapsed = int(time.time() - start)",
        "device = 'cuda' if torch.cuda.is_available() else 'cpu'",
        "if not torch.cuda.is_available(): print('slow')",
        "argparse.FileType('r')",
    ],
)
def test_lookalikes_stay(line):
    assert check_noop(f"{IMPORTS}{line}\n") == []


@pytest.mark.parametrize(
    "marked",
    [
        "once<torch.save>(x, p)",
        "once<np.savez>(p, a=a)",
        "once<save_file>(tensors, p)",
        "once<plt.savefig>(p)",
        "once<open>(p, 'w')",
        "once<open>(p, mode='ab')",
        "once<open>(p, 'x')",
        "once<open>(p, 'r+')",
        "once<open>(p, mode)",
        "once<open>(*arguments)",
        "once<gzip.open>(p, 'wt')",
        "once<tarfile.open>(p, 'w:gz')",
        "once<np.memmap>(p, np.float32)",
        "once<os.makedirs>(p, exist_ok=True)",
        "once<os.remove>(p)",
        "once<shutil.move>(a, b)",
        "once<tempfile.TemporaryDirectory>()",
        "once<subprocess.run>(['ls'], stdout=once<open>(p, 'w'))",
        "once<subprocess.Popen>(['ls'])",
        "once<input>('name? ')",
        "once<logging.basicConfig>(filename=p)",
        "once<logging.handlers.RotatingFileHandler>(p)",
        "once<datetime.now>().strftime('%H')",
        "once<uuid.uuid4>().hex",
        "list(map(once<os.remove>, paths))",
        "opener = once<gzip.open> if zipped else once<open>",
        "maybe_once<image.save>(p)",
        "maybe_once<images[0].convert('RGB').save>(p)",
        "maybe_once<adapt<torch.load>(p).save>(p)",
        "maybe_once<model.save_pretrained>(folder)",
        "maybe_once<frame.to_csv>(p, index=False)",
        "maybe_once<(OUT / 'a').write_text>('x')",
        "maybe_once<OUT.mkdir>()",
        "maybe_once<path.replace>(other)",
        "maybe_once<path.open>('a' if resume else 'w')",
        "adapt<torch.from_numpy>(a).float()",
        "adapt<torch.Tensor>(3, 4)",
        "adapt<torch.cuda.LongTensor>([1])",
        "adapt<torch.Generator>('cuda')",
        "adapt<torch.Generator>(device=device)",
        "adapt<torch.cuda.set_device>(0)",
        "adapt<torch.load>(p, map_location='cuda:0')",
        "adapt<torch.load>(p)",
        "adapt<torch.autocast>(device_type='cuda')",
        "adapt<torch.amp.GradScaler>()",
        "adapt<load_file>(p, device='cuda')",
        "adapt<nn.DataParallel>(model, device_ids=[0, 1])",
        "adapt<np.random.default_rng>()",
        "adapt<np.random.default_rng>(None)",
        "adapt<np.random.default_rng>(args.seed)",
        "adapt<random.Random>()",
        "with once<ThreadPoolExecutor>(2) as pool: pool.submit(maybe_once<image.save>, p)",
        "pool.submit(once<np.save>, p, a)",
        "adapt<torch.jit.trace>(model, x)",
        "adapt<Model.from_pretrained>(name, device_map='auto')",
        "text = f'{once<input>()!r:>8}'",
        "seed = int(once<time.time>())",
        "name = f'run_{once<time.time>():.0f}'",
        "assert adapt<torch.cuda.is_available>(), 'needs a GPU'",
        "if not adapt<torch.cuda.is_available>(): raise SystemExit",
        "once<argparse.FileType>('w')",
        "maybe_once<array.dump>(p)",
        "action = lambda: once<torch.save>(x, p)",
    ],
)
def test_conversions(marked):
    """`wrapper<f>` marks where `gms.wrapper(f)` is expected."""
    before = after = marked
    innermost = re.compile(r"(\w+)<([^<>]*)>")
    while innermost.search(after):
        before, after = innermost.sub(r"\2", before), innermost.sub(r"gms.\1(\2)", after)
    assert check_transformed(f"{IMPORTS}{before}\n", f"{IMPORTS}{after}\n") == []

    led = marked
    while innermost.search(led):
        led = innermost.sub(under_a_leader, led)
    result = rewritten(f"{IMPORTS}{before}\n".encode(), is_script=False, effects=False)
    assert (result.source.decode().removeprefix(IMPORT), result.notes) == (f"{IMPORTS}{led}\n", [])


def under_a_leader(found):
    wrapper, function = found.groups()
    return f"gms.adapt({function})" if wrapper == "adapt" and "random" not in function else function


@pytest.mark.parametrize(
    ("imports", "name"),
    [
        ("import torch as th", "th.save"),
        ("from torch import save", "save"),
        ("from torch import save as keep", "keep"),
        ("import torch.nn", "torch.save"),
        ("from matplotlib import pyplot", "pyplot.savefig"),
        ("try:\n    import cv2\nexcept ImportError:\n    cv2 = None", "cv2.imwrite"),
    ],
)
def test_aliases_match(imports, name):
    check_transformed(f"{imports}\n{name}(x, p)  # best\n", f"{imports}\ngms.once({name})(x, p)  # best\n")


@pytest.mark.parametrize(
    "source",
    [
        "from elsewhere import save\nsave(x, p)\n",
        "from torch import save\ndef f(save):\n    save(x, p)\n",
        "from torch import save\nsave = print\nsave(x, p)\n",
        "from torch import save\nresults = [save(x, p) for save in hooks]\n",
        "import torch\ndef f(torch):\n    return torch.from_numpy(a)\n",
        "def open(path, mode): ...\nopen(p, 'w')\n",
        "def f(input):\n    return input(3), g(input)\n",
        "from .torch import from_numpy\nfrom_numpy(a)\n",
        "torch.from_numpy(a)\n",
    ],
)
def test_shadowed_names_stay(source):
    check_noop(source)


def test_a_call_that_touches_a_keyword_stays_apart():
    check_transformed("with(a / b).open('w'): pass\n", "with(gms.maybe_once((a / b).open))('w'): pass\n")


def test_a_local_import_counts_in_its_function_only():
    check_transformed(
        "def f():\n    from os import remove\n    remove(p)\ndef g():\n    remove(p)\n",
        "def f():\n    from os import remove\n    gms.once(remove)(p)\ndef g():\n    remove(p)\n",
    )


def test_forward_lookalikes_stay():
    check_noop("""
        import torch
        from abc import ABC

        def forward(x): ...

        class Robot:
            def forward(self, steps): ...

        class Vehicle(ABC):
            def forward(self, steps): ...

        class Double(torch.autograd.Function):
            def forward(ctx, x): ...

        class Net(torch.nn.Module):
            def run(self):
                def forward(x): ...

            @staticmethod
            def forward(x): ...
    """)


def test_forward_is_decorated_through_bases():
    source = """
        import torch
        from torch.nn import Module as Base
        from .layers import Block

        class A(Base):
            # The comment stays above.
            {0}@torch.no_grad()
            def forward(self, x): ...

        class B(A):
            {0}def forward(self, x): ...

        class C(Block):
            {0}def forward(self, x): ...
    """
    check_transformed(source.format(""), source.format("@gms.forward\n            "))


@pytest.mark.parametrize(
    "line",
    ["dist.all_reduce(x)", "torch.nn.parallel.DistributedDataParallel(m)", "accelerator = Accelerator()"],
)
def test_a_file_that_distributes_by_hand_is_left_whole(line):
    (note,) = check_noop(f"""\
        import torch, torch.distributed as dist
        from accelerate import Accelerator
        {line}
        torch.save(x, p)
    """)
    assert str(note).startswith("f.py:3: ") and "globalmode run --leader" in note.message


def test_a_file_that_uses_globalmode_is_left_whole():
    (note,) = check_noop("import torch\nimport globalmode as gm\nif gm.rank() == 0:\n    torch.save(x, p)\n")
    assert note.line == 2


def test_an_effect_for_one_rank_is_left():
    (note,) = check_noop("""\
        import os, torch
        is_first = int(os.environ.get("RANK", 0)) == 0
        if is_first:
            torch.save(x, p)
    """)
    assert note.line == 4 and "some ranks" in note.message


@pytest.mark.parametrize(
    "line",
    ["getattr(torch, 'save')(x, p)", "getattr(torch, name)(x)", "eval(text)", "__import__('torch')"],
)
def test_dynamic_lookups_get_a_note(line):
    (note,) = check_noop(f"import torch\n\n{line}\n")
    assert note.line == 3 and "dynamic" in note.message


def test_text_that_an_f_string_prints_is_kept():
    (note,) = check_noop("print(f'{input()=}')\n")
    assert "f-string" in note.message


def test_opting_out():
    source = """
        import torch
        torch.save(x, p)  # globalmode: skip
        torch.save(
            x, p
        )  # Each rank's own.  # globalmode: skip
        torch.distributed.barrier()  # globalmode: skip
        {}(x, "# globalmode: skip")
        class A(torch.nn.Module):
            def forward(self, x):  # globalmode: skip
                return {}(x)
    """
    notes = check_transformed(
        source.format("torch.save", "torch.from_numpy"),
        source.format("gms.once(torch.save)", "gms.adapt(torch.from_numpy)"),
    )
    assert notes == []
    assert check_noop("# globalmode: skip-file\nimport torch\ntorch.save(x, p)\n") == []
