"""`once` and `maybe_once`: where a call runs, what it is given, and what the other ranks get back."""

import collections
import dataclasses
import functools
import io
import logging
import logging.config
import logging.handlers
import os
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import globalmode as gm
from globalmode.script import maybe_once, once
from tests.harness import on_ranks
from tests.script.support import is_same_on_all_ranks, lag, split


@on_ranks(1, 3)
def test_once_runs_on_the_first_rank_and_shares_the_result():
    calls = []

    def act(x):
        calls.append(type(x))
        return os.getpid(), x.sum().item()

    with gm.global_mode():
        result = once(act)(split()[1])
    assert is_same_on_all_ranks(result) and result[1] == 45
    if gm.world_size() > 1:
        assert calls == [torch.Tensor] * (gm.rank() == 0)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: object


@on_ranks(2)
def test_global_tensors_are_gathered_wherever_they_lie():
    whole, x = split()
    module = torch.nn.Linear(2, 2)
    module.register_buffer("table", x)
    gm.to_global(module, gm.placement("cpu"), gm.sbp.split(0))
    loop = [x]
    loop.append(loop)
    pair = collections.namedtuple("pair", "a b")
    holder = {"module": module, "loop": loop, "deep": Slotted(pair(1, collections.deque([(x,)])))}

    def read(holder):
        found = [holder["module"].table, holder["loop"][1][0], holder["deep"].value.b[0][0], x]
        assert type(holder["module"].weight) is torch.nn.Parameter
        assert {type(each) for each in found} == {torch.Tensor}
        return found

    assert all(torch.equal(each, whole) for each in once(read)(holder))
    assert loop[0] is x and holder["deep"].value.b[0][0] is x and isinstance(module.weight, gm.GlobalTensor)


@on_ranks(2)
def test_a_function_of_the_script_finds_whole_values_in_its_globals_and_partials():
    whole, x = split()
    names = {"x": x}
    assert once(eval("lambda: [x.tolist() for _ in 'a']", names))() == [whole.tolist()] and names["x"] is x
    assert torch.equal(once(functools.partial(torch.add, x, other=x))(), 2 * whole)


@on_ranks(2)
def test_a_result_that_cannot_travel_is_shared_by_a_handle():
    lock = once(threading.Lock)()
    assert lock.acquire(blocking=False) and lock.locked()


@on_ranks(2)
def test_save_pretrained(tmp_path):
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2))
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    gm.to_global(model, gm.placement("cpu"), gm.sbp.split(0))
    maybe_once(model.save_pretrained)(tmp_path / "model")
    torch.testing.assert_close(GPT2Model.from_pretrained(tmp_path / "model").state_dict(), expected)


@on_ranks(2, 3)
def test_writers(tmp_path):
    from PIL import Image
    from safetensors.torch import load_file, save_file

    os.chdir(tmp_path)
    whole, x = split()
    once(torch.save)({"x": x}, "x.pt")
    once(np.save)("x.npy", x)
    once(save_file)({"x": x}, filename="x.safetensors")
    maybe_once(Image.new("L", (3, 2), gm.rank()).save)("x.png")
    for loaded in torch.load("x.pt")["x"], torch.tensor(np.load("x.npy")), load_file("x.safetensors")["x"]:
        assert type(loaded) is torch.Tensor and torch.equal(loaded, whole)
    assert np.array(Image.open("x.png")).tolist() == [[0] * 3] * 2


@on_ranks(2)
def test_pandas_and_matplotlib(tmp_path):
    import matplotlib.pyplot as plt
    import pandas as pd
    from matplotlib.backends.backend_pdf import PdfPages

    os.chdir(tmp_path)
    frame = pd.DataFrame({"a": [1, 2]})
    for _ in range(2):
        maybe_once(frame.to_csv)("t.csv", mode="a", header=not os.path.exists("t.csv"), index=False)
    assert Path("t.csv").read_text() == "a\n1\n2\n1\n2\n"
    assert maybe_once(frame.a.rename)("b").name == "b"
    plt.switch_backend("agg")
    figure, x = plt.figure(figsize=(1, 1)), split()[1]
    plt.plot(x[:, 0])
    plt.text(x[1, 0], x[4, 0], "read when drawn")
    once(plt.savefig)("f.png")
    with once(PdfPages)("f.pdf") as pages:
        maybe_once(pages.savefig)(figure)
        maybe_once(figure.savefig)(pages, format="pdf")
        assert pages.get_pagecount() == 2
    plt.close(figure)
    assert Path("f.png").read_bytes().startswith(b"\x89PNG") and b"%%EOF" in Path("f.pdf").read_bytes()


@on_ranks(2)
def test_buffers_and_open_files_are_written_on_every_rank(tmp_path):
    whole, x = split()
    buffer = io.BytesIO()
    once(torch.save)(x, buffer)
    with once(open)(tmp_path / "x.pt", "wb") as file:
        once(torch.save)(x, file)
    with once(open)(tmp_path / "x.npy", "w+b") as file:
        once(np.save)(file, x)
        file.seek(0)
        assert np.array_equal(np.load(file), whole)
    buffer.seek(0)
    assert torch.equal(torch.load(buffer), whole) and torch.equal(torch.load(tmp_path / "x.pt"), whole)


@on_ranks(2)
def test_the_users_own_method_runs_on_every_rank(tmp_path):
    class Keeper:
        @torch.no_grad()
        def save(self, path):
            self.saved = path
            with once(open)(path, "a") as file:
                file.write("once")

    keeper = Keeper()
    maybe_once(keeper.save)(tmp_path / "a")
    assert keeper.saved.read_text() == "once"


class Picky(Exception):
    def __init__(self, code, text):
        super().__init__(text)


@on_ranks(2)
def test_errors_are_raised_on_every_rank(tmp_path):
    with pytest.raises(FileExistsError) as caught:
        once(os.mkdir)(tmp_path)
    assert caught.value.filename == str(tmp_path)
    with pytest.raises(FileNotFoundError):
        once(open)(tmp_path / "no" / "file", "w")
    with pytest.raises(subprocess.CalledProcessError) as caught:
        once(subprocess.check_call)(["sh", "-c", "exit 3"])
    assert caught.value.returncode == 3
    with pytest.raises(FileNotFoundError):
        once(logging.FileHandler)(tmp_path / "no" / "log")

    def fail():
        raise Picky(1, "does not unpickle")

    with pytest.raises(Exception, match="does not unpickle"):
        once(fail)()


@on_ranks(2)
def test_one_ranks_error_is_not_buried(tmp_path):
    """Leaving these blocks would be a meeting, which the other rank does not come to."""
    file, folder = once(open)(tmp_path / "a", "w"), once(tempfile.TemporaryDirectory)()
    with pytest.raises(KeyError), folder:
        if gm.rank() == 1:
            with file:
                raise KeyError
        raise KeyError


@on_ranks(2)
def test_programs_run_once(tmp_path):
    done = once(subprocess.run)("echo a >> log; echo $$", shell=True, cwd=tmp_path, capture_output=True)
    assert is_same_on_all_ranks(done.stdout) and (tmp_path / "log").read_text() == "a\n"
    first = once(subprocess.Popen)(["printf", "b\\na\\n"], stdout=subprocess.PIPE)
    with once(subprocess.Popen)(["sort"], stdin=first.stdout, stdout=subprocess.PIPE, text=True) as second:
        assert list(second.stdout) == ["a\n", "b\n"]
    assert (first.wait(), second.returncode) == (0, 0) and is_same_on_all_ranks(second.pid)


@on_ranks(2)
def test_effects_in_a_second_thread_are_left_to_the_first_rank(tmp_path):
    def work():
        lag(0)
        once(np.save)(tmp_path / "a.npy", gm.rank())
        with once(open)(tmp_path / "log", "a") as file:
            file.write("once")
        with tempfile.NamedTemporaryFile(suffix=".npy") as own:
            once(np.save)(own.name, 7)
            results.append(np.load(own.name))

    results = []
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert (np.load(tmp_path / "a.npy"), (tmp_path / "log").read_text(), results) == (0, "once", [7])


@on_ranks(2)
def test_what_a_pool_wrote_is_there_when_its_block_ends(tmp_path):
    with once(ThreadPoolExecutor)(1) as pool:
        pool.submit(lag, 0)
        pool.submit(maybe_once((tmp_path / "a").touch), exist_ok=False).result()
    assert os.listdir(tmp_path) == ["a"]


@on_ranks(2)
def test_an_effect_on_one_rank_is_a_mismatch(tmp_path):
    x = split()[1]
    with pytest.raises(gm.RankMismatchError):
        once(os.mkdir)(tmp_path / "a") if gm.rank() == 0 else x.tolist()
    assert not (tmp_path / "a").exists()
