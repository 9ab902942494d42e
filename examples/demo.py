"""`make demo`: sample pictures and then enlarge one on all ranks, and compare with one process."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import tiny_models
import torch
import torch.nn.functional as F
from ddpm import MODEL, pretrained, save_grid
from diffusers import DDIMPipeline

import globalmode as gm
from globalmode.script import once

IMAGES, STEPS = 16, 20


def download() -> None:
    pretrained()


def load() -> DDIMPipeline:
    try:
        once(download)()  # so that all ranks get the model, or none does
    except OSError as error:
        print(f"Cannot download {MODEL} ({str(error).splitlines()[0]})")
        print("This uses a tiny random model instead, whose pictures are noise.")
        pipe = tiny_models.ddim()
        # Undamped, a random denoiser is chaotic: over 20 steps it blows any rounding up to whole pixels.
        pipe.unet.conv_out.weight.data *= 0.02
        return pipe
    return pretrained()


def sample(pipe: DDIMPipeline, steps: int = STEPS) -> np.ndarray:
    generator = torch.Generator().manual_seed(0)
    return pipe(IMAGES, generator, num_inference_steps=steps, output_type="np").images


@torch.no_grad()
def enlarge(pipe: DDIMPipeline, picture: np.ndarray, steps: int = STEPS // 2) -> np.ndarray:
    """Stretch one picture to four times its size, add some noise, and let the model fill in the detail."""
    x = torch.from_numpy(picture).permute(2, 0, 1)[None].to(pipe.device) * 2 - 1
    x = F.interpolate(x.contiguous(), scale_factor=4, mode="bicubic")
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x.device)
    pipe.scheduler.set_timesteps(100)
    times = pipe.scheduler.timesteps[-steps:]
    x = pipe.scheduler.add_noise(x, noise, times[0])
    for t in pipe.progress_bar(times):
        x = pipe.scheduler.step(pipe.unet(x, t).sample, t, x).prev_sample
    return (x / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).cpu().numpy()


def compare(pipe: DDIMPipeline, draw: Callable[..., np.ndarray], picture: Path) -> np.ndarray:
    def timed(label: str, **options: int) -> tuple[np.ndarray, float]:
        pipe.set_progress_bar_config(desc=label, disable=not label)
        start = time.perf_counter()
        return draw(**options), time.perf_counter() - start

    with gm.global_mode():
        timed("", steps=1)  # warms up the kernels for both sides
        images, together = timed(f"{gm.world_size()} ranks")

    if gm.rank() == 0:
        save_grid(pipe.numpy_to_pil(images), picture)
        expected, alone = timed("one process")
        is_gpu = pipe.device.type == "cuda"
        each = torch.cuda.get_device_name() if is_gpu else f"{torch.get_num_threads()} thread(s)"
        print(f"one process {alone:.1f} s, {gm.world_size()} ranks {together:.1f} s, each with {each}")
        print(f"speed-up: {alone / together:.2f}x")
        difference = np.abs(images - expected).max()
        print(f"largest difference from one process: {difference:.1e} (pixels are 0 to 1)")
        print(f"picture: {picture}")
    return images


def main() -> None:
    pipe = load().to("cuda" if torch.cuda.is_available() else "cpu")
    print(f"{IMAGES} pictures, shared out among the ranks")
    images = compare(pipe, partial(sample, pipe), Path("out/demo.png"))
    print("\nOne large picture, cut by rows")
    compare(pipe, partial(enlarge, pipe, images[0]), Path("out/demo_one.png"))


if __name__ == "__main__":
    main()
