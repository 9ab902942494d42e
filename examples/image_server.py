"""A Stable Diffusion server whose requests are computed on every device.

    python examples/image_server.py --tiny --ranks 2
    curl -o fox.png 'http://127.0.0.1:8000/image?prompt=a+red+fox&count=2&steps=10&seed=1'
    curl http://127.0.0.1:8000/status

It differs from the one-process server in the calls of `gm.start()`. Only this process listens, and its
threads share the followers. `gm.trace()` is here just for /status.
"""

import argparse
import io
import json
import threading
import traceback
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import torch
from diffusers import StableDiffusionPipeline
from diffusers.utils import make_image_grid

import globalmode as gm

NUMBERS = {"count": (1, range(1, 9)), "steps": (25, range(1, 101)), "seed": (0, range(2**32))}
"""The numbers that a request may give, each with its default and its range."""


def parse_request(query: str) -> dict:
    """The arguments of `Server.draw`. A ValueError says what is wrong with the query."""
    fields = dict(parse_qsl(query, keep_blank_values=True))
    request = {"prompt": fields.pop("prompt", "").strip()}
    if not request["prompt"]:
        raise ValueError("give a prompt, as in /image?prompt=a+red+fox")
    for name, (default, allowed) in NUMBERS.items():
        text = fields.pop(name, str(default))
        if not text.isdecimal() or int(text) not in allowed:
            raise ValueError(
                f"{name} must be a whole number from {allowed[0]} to {allowed[-1]}, not {text!r}"
            )
        request[name] = int(text)
    if fields:
        raise ValueError(f"unknown field {next(iter(fields))!r}; there are prompt, {', '.join(NUMBERS)}")
    return request


class Server(ThreadingHTTPServer):
    def __init__(self, port: int, pipe: StableDiffusionPipeline, ranks: int | None) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.pipe, self.ranks = pipe, ranks
        self.lock = threading.Lock()  # A pipeline keeps the state of a call in itself and its scheduler.
        self.flops = self.split_flops = 0

    def draw(self, prompt: str, count: int, steps: int, seed: int) -> bytes:
        """A PNG of `count` pictures side by side."""
        generator = torch.Generator().manual_seed(seed)
        with self.lock, gm.trace() as trace:
            try:
                images = self.pipe([prompt] * count, num_inference_steps=steps, generator=generator).images
            except (gm.RankLostError, gm.RankTimeoutError):
                gm.start(self.ranks)  # This request fails, and the next has new followers.
                raise
            self.flops += trace.flops
            self.split_flops += trace.split_flops
        png = io.BytesIO()
        make_image_grid(images, rows=1, cols=count).save(png, "PNG")
        return png.getvalue()


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if url.path == "/image":
            self.send_image(url.query)
        elif url.path == "/status":
            share = self.server.split_flops / max(self.server.flops, 1)
            self.send_json(HTTPStatus.OK, ranks=gm.world_size(), share_split=share)
        else:
            self.send_json(HTTPStatus.NOT_FOUND, error=f"no page {url.path}; there are /image and /status")

    def send_image(self, query: str) -> None:
        try:
            request = parse_request(query)
        except ValueError as error:
            return self.send_json(HTTPStatus.BAD_REQUEST, error=str(error))
        try:
            png = self.server.draw(**request)
        except Exception as error:
            traceback.print_exc()
            return self.send_json(HTTPStatus.INTERNAL_SERVER_ERROR, error=f"{type(error).__name__}: {error}")
        self.send(HTTPStatus.OK, "image/png", png)

    def send_json(self, status: HTTPStatus, **fields: object) -> None:
        self.send(status, "application/json", f"{json.dumps(fields)}\n".encode())

    def send(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        with suppress(ConnectionError):  # The client has stopped waiting.
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    model = parser.add_mutually_exclusive_group()
    model.add_argument(
        "--model", default="stable-diffusion-v1-5/stable-diffusion-v1-5", metavar="NAME_OR_FOLDER"
    )
    model.add_argument(
        "--tiny", action="store_true", help="a small random model: no download, and only noise"
    )
    parser.add_argument("--ranks", type=int, help="default: one for each GPU")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    args = parser.parse_args()
    if args.ranks is not None and args.ranks < 1:
        parser.error(f"--ranks must be at least 1, not {args.ranks}")

    if args.tiny:
        import tiny_models

        pipe = tiny_models.stable_diffusion()
    else:
        try:
            pipe = StableDiffusionPipeline.from_pretrained(args.model)
        except (OSError, ValueError) as error:
            reason = str(error).splitlines()[0]
            parser.exit(
                1, f"cannot load {args.model!r}: {reason}\nGive --model a name or folder, or use --tiny.\n"
            )
    pipe.set_progress_bar_config(disable=True)
    try:
        server = Server(args.port, pipe, args.ranks)
    except (OSError, OverflowError) as error:
        parser.exit(1, f"cannot listen on port {args.port}: {error}\nChoose another with --port.\n")

    with gm.start(args.ranks), server, suppress(KeyboardInterrupt):
        pipe.to("cuda" if torch.cuda.is_available() else "cpu")
        print(f"serving on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
