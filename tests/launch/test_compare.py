import collections
import pickle
import re
import sys
import types

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from globalmode.check.compare import Comparer


@pytest.mark.parametrize(
    ("one", "many"),
    [
        ("loss 0.500001", "loss 0.500049"),
        ("loss 0.123", "loss 0.124"),
        ("[ 0.0000,  1.0000]", "[-0.0000, 1.0000]"),
        ("1000.01 1e-9", "1000.05 -3e-9"),
        ("[0.5  1.  ]", "[0.50001 1.     ]"),
        ("nan inf", "nan inf"),
    ],
)
def test_text_that_differs_by_rounding(one, many):
    assert Comparer().text(one, many) is None


@pytest.mark.parametrize(
    ("one", "many"),
    [
        ("loss 0.5000", "loss 0.5003"),
        ("accuracy 0.9", "accuracy 0.8"),
        ("accuracy 0.95", "accuracy 0.96"),
        ("token 100000", "token 100001"),
        ("1.0", "-1.0"),
        ("1.0", "nan"),
        ("a b", "ab"),
        ("cat 0.5", "dog 0.5"),
        ("1.5 2.5", "1.5"),
        ("one\n", "one\none\n"),
        ("", "\n"),
    ],
)
def test_text_that_differs(one, many):
    assert Comparer().text(one, many)
    assert Comparer().text(many, one)


def test_options_and_wording():
    one, many = "start\ntook 1.5 s\nloss 0.50\n", "start\ntook 0.8 s\nloss 0.51\n"
    ignore = re.compile("^took")
    expected = "line 3\n    one process: loss 0.50\n    on ranks:    loss 0.51"
    assert Comparer(ignore=ignore).text(one, many) == expected
    assert Comparer(0.01, ignore).text(one, many) is None
    assert Comparer(0).text("0.123", "0.124")


WRITERS = {
    "npy": lambda x, path: np.save(path, x.numpy()),
    "npz": lambda x, path: np.savez(path, x=x.numpy()),
    "pt": lambda x, path: torch.save({"step": 3, "state": [x]}, path),
    "pkl": lambda x, path: path.write_bytes(pickle.dumps({"x": x.tolist()})),
    "safetensors": lambda x, path: save_file({"x": x}, path),
    "csv": lambda x, path: np.savetxt(path, x.numpy(), delimiter=","),
    "png": lambda x, path: Image.fromarray((x * 255).byte().numpy()).save(path),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_files_are_compared_by_their_numbers(suffix, tmp_path):
    x = torch.arange(12.0).reshape(3, 4) / 255
    wrong = x.clone()
    wrong[2, 1] += 0.01
    paths = [tmp_path / f"{i}.{suffix}" for i in range(4)]
    for path, value in zip(paths, [x + 1e-6, (x - 1e-6).abs(), wrong, x[:2]]):
        WRITERS[suffix](value, path)
    assert paths[0].read_bytes() != paths[1].read_bytes()
    assert [bool(Comparer().files(paths[0], path)) for path in paths[1:]] == [False, True, True]


@pytest.mark.parametrize("suffix", ["pt", "pkl"])
def test_objects_of_classes_that_only_the_script_knows(suffix, tmp_path, monkeypatch):
    module = types.ModuleType("the_script")
    module.Net = type("Net", (torch.nn.Linear,), {"__module__": "the_script"})
    module.Row = collections.namedtuple("Row", "loss", module="the_script")
    paths = [tmp_path / f"{i}.{suffix}" for i in range(4)]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "the_script", module)
        for path, weight, loss in zip(paths, [1, 1 + 1e-6, 1.01, 1], [2.0, 2.0, 2.0, 2.1]):
            value = [module.Net(2, 2, bias=False), module.Row(loss)]
            torch.nn.init.constant_(value[0].weight, weight)
            with path.open("wb") as file:
                (torch.save if suffix == "pt" else pickle.dump)(value, file)
    same, other_weight, other_loss = (Comparer().files(paths[0], path) for path in paths[1:])
    assert same is None
    assert "['weight']: 4 of 4 values" in other_weight
    assert "2.0 in one process and 2.1 on ranks" in other_loss


def test_unreadable_files_differ_by_their_bytes(tmp_path):
    (one := tmp_path / "one.dat").write_bytes(b"\xff\x00")
    (many := tmp_path / "many.dat").write_bytes(b"\xff\x01")
    assert "the bytes differ" in Comparer().files(one, many)
    assert Comparer().files(one, one) is None


def test_values():
    differ = Comparer().values
    x = torch.tensor([1.0, float("nan"), float("inf")])
    assert differ(x, x.clone()) is None
    assert differ(x, x.double()) and differ(x, x.nan_to_num()) and differ(x, x.numpy())
    assert differ(torch.tensor([10**6]), torch.tensor([10**6 + 1]))
    assert differ(x.bfloat16(), (x + 0.01).bfloat16()) is None
    assert differ(x.bfloat16(), (x + 0.1).bfloat16())
    assert differ({"a": 1}, {"b": 1}) and differ([1], [1, 2]) and differ({1}, {2})
    assert differ({"w": [torch.zeros(2)]}, {"w": [torch.tensor([0, 0.5])]}) == (
        "['w'][0]: 1 of 2 values; at [1], 0.0 in one process and 0.5 on ranks"
    )
    layer = torch.nn.Linear(2, 2)
    assert differ(layer, pickle.loads(pickle.dumps(layer))) is None
    assert "weight" in differ(layer, torch.nn.Linear(2, 2))
