"""The examples that call `gm.start()`: a server under real requests, and a notebook in a real kernel."""

import io
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

import nbformat
import numpy as np
import psutil
import pytest
import torch
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager
from PIL import Image

from tests.launch.support import LIMIT, clean_environment, finish, started, state, wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"

REQUESTS = [
    {"prompt": "a fox", "count": 2, "steps": 3, "seed": 1},
    {"prompt": "a fox", "count": 2, "steps": 3, "seed": 2},
    {"prompt": "two owls", "count": 2, "steps": 3, "seed": 1},
    {"prompt": "café", "count": 3, "steps": 2, "seed": 3},
    {"prompt": "a lighthouse", "count": 1, "steps": 2, "seed": 4},
]
BAD_REQUESTS = {
    "/image": (400, "give a prompt"),
    "/image?prompt=+": (400, "give a prompt"),
    "/image?prompt=a&count=9": (400, "count must be a whole number from 1 to 8, not '9'"),
    "/image?prompt=a&steps=2.5": (400, "steps must be a whole number from 1 to 100, not '2.5'"),
    "/image?prompt=a&step=2": (400, "unknown field 'step'"),
    "/images": (404, "there are /image and /status"),
}


def children(pid):
    return {child.pid for child in psutil.Process(pid).children() if state(child.pid)}


def get(port, path):
    connection = HTTPConnection("127.0.0.1", port, timeout=LIMIT)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def one_process_pictures():
    from examples import tiny_models

    pipe = tiny_models.stable_diffusion()
    for request in REQUESTS:
        prompt, count, steps, seed = request.values()
        generator = torch.Generator().manual_seed(seed)
        yield np.hstack(pipe([prompt] * count, num_inference_steps=steps, generator=generator).images)


def assert_shows(answer, picture):
    status, body = answer
    assert status == 200, body
    np.testing.assert_allclose(np.asarray(Image.open(io.BytesIO(body)), dtype=int), picture, rtol=0, atol=1)


def test_the_server_gives_concurrent_requests_the_pictures_of_one_process(tmp_path):
    command = [sys.executable, EXAMPLES / "image_server.py"]
    with started("--tiny", "--ranks", 2, "--port", 0, command=command, cwd=tmp_path) as server:
        expected = list(one_process_pictures())
        greeting = server.stdout.readline()
        assert greeting.startswith("serving on http://127.0.0.1:"), finish(server).stderr
        port, (follower,) = int(greeting.rpartition(":")[2]), children(server.pid)

        paths = [*BAD_REQUESTS, *(f"/image?{urlencode(request)}" for request in REQUESTS)]
        with ThreadPoolExecutor(len(paths)) as pool:
            answers = list(pool.map(lambda path: get(port, path), paths))
        for (status, body), (wanted, complaint) in zip(answers, BAD_REQUESTS.values()):
            assert status == wanted and complaint in json.loads(body)["error"]
        for answer, picture in zip(answers[len(BAD_REQUESTS) :], expected):
            assert_shows(answer, picture)
        report = json.loads(get(port, "/status")[1])
        assert report["ranks"] == 2 and report["share_split"] >= 0.9

        # A follower's death costs one request.
        os.kill(follower, signal.SIGKILL)
        status, body = get(port, paths[-1])
        assert status == 500 and json.loads(body)["error"].startswith("RankLostError")
        assert_shows(get(port, paths[-1]), expected[-1])
        (follower,) = children(server.pid)

        server.send_signal(signal.SIGINT)
        done = finish(server)
        assert done.returncode == 0, done.stderr
        assert state(follower) is None


class Kernel:
    def __init__(self, manager):
        self.manager, self.client = manager, manager.client()

    def run(self, source, interrupt=False):
        """What a cell shows. With `interrupt`, it is interrupted as soon as it has shown something."""
        shown = []

        def collect(message):
            content = message["content"]
            if text := content.get("text") or content.get("data", {}).get("text/plain"):
                if interrupt and not shown:
                    self.manager.interrupt_kernel()
                shown.append(text)

        options = {"timeout": LIMIT, "output_hook": collect, "stop_on_error": False}
        reply = self.client.execute_interactive(source, **options)["content"]
        wanted = "KeyboardInterrupt" if interrupt else None
        assert reply.get("ename") == wanted, "\n".join(reply.get("traceback", shown))
        return "".join(shown)

    def followers(self):
        return children(self.manager.provisioner.pid)


@pytest.fixture
def kernel(tmp_path):
    # With no folders to search, the only kernel is that of this interpreter.
    manager = KernelManager(
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), connection_file=str(tmp_path / "kernel.json")
    )
    manager.start_kernel(cwd=tmp_path, env=clean_environment(IPYTHONDIR=tmp_path))
    kernel = Kernel(manager)
    try:
        kernel.client.start_channels()
        kernel.client.wait_for_ready(timeout=LIMIT)
        yield kernel
    finally:
        kernel.client.stop_channels()
        if manager.has_kernel:
            manager.shutdown_kernel(now=True)


def test_the_notebook_survives_interrupts_and_restarts(kernel, tmp_path):
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    cells = {cell.id: cell.source for cell in notebook.cells if cell.cell_type == "code"}
    assert list(cells) == ["model", "start", "train", "long", "evaluate", "stop"]
    assert not any(cell.get("outputs") for cell in notebook.cells)
    plain = {}
    exec(cells["model"], plain)

    def train_and_compare():
        """From the kernel's present weights and generator, the next steps must be those of one process."""
        kernel.run("torch.save((model.state_dict(), torch.get_rng_state()), 'state.pt')")
        weights, generator = torch.load(tmp_path / "state.pt")
        plain["model"].cpu().load_state_dict(weights)
        torch.set_rng_state(generator)
        assert "100% of the arithmetic split" in kernel.run(cells["train"])
        losses = json.loads(kernel.run("print(losses)"))
        assert losses == pytest.approx([plain["train_step"]() for _ in range(20)], rel=1e-5)

    plain["device"] = "cpu"  # The kernel sees no GPU.
    kernel.run(cells["model"])
    assert kernel.run(cells["start"]) == "<globalmode: 2 ranks>"
    (follower,) = kernel.followers()
    train_and_compare()
    assert kernel.run(cells["start"]) == "<globalmode: 2 ranks>"

    for _ in range(3):  # Each interrupt lands somewhere else in a step.
        kernel.run(cells["long"], interrupt=True)
        train_and_compare()
    assert kernel.followers() == {follower}

    test_loss, share = kernel.run(cells["evaluate"]).split(", ")
    assert share == "100% of the arithmetic split\n"
    assert kernel.run(cells["stop"]) == f"{test_loss}, on 1 rank\n"
    assert not kernel.followers()

    assert kernel.run(cells["start"]) == "<globalmode: 2 ranks>"
    (follower,) = kernel.followers()
    train_and_compare()
    kernel.manager.shutdown_kernel()
    wait_until(lambda: state(follower) is None)
