"""`make demo`: sample a batch and then a single picture on all ranks, and compare with one process."""

import time
from pathlib import Path

import numpy as np
import tiny_models
import torch
from ddpm import MODEL, pretrained, save_grid
from diffusers import DDIMPipeline

import globalmode as gm
from globalmode.script import once

STEPS = 20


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


def sample(pipe: DDIMPipeline, count: int, label: str, steps: int = STEPS) -> tuple[np.ndarray, float]:
    pipe.set_progress_bar_config(desc=label, disable=not label)
    start, generator = time.perf_counter(), torch.Generator().manual_seed(0)
    images = pipe(count, generator, num_inference_steps=steps, output_type="np").images
    return images, time.perf_counter() - start


def compare(pipe: DDIMPipeline, count: int, side: int, picture: Path) -> None:
    print(f"\n{count} picture{'s' * (count > 1)} of {side} x {side} pixels")
    pipe.unet.register_to_config(sample_size=side)
    with gm.global_mode():
        sample(pipe, count, "", steps=1)  # warms up the kernels for both sides
        images, together = sample(pipe, count, f"{gm.world_size()} ranks")

    if gm.rank() == 0:
        save_grid(pipe.numpy_to_pil(images), picture)
        expected, alone = sample(pipe, count, "one process")
        each = (
            torch.cuda.get_device_name()
            if pipe.unet.device.type == "cuda"
            else f"{torch.get_num_threads()} thread(s)"
        )
        print(f"one process {alone:.1f} s, {gm.world_size()} ranks {together:.1f} s, each with {each}")
        print(f"speed-up: {alone / together:.2f}x")
        difference = np.abs(images - expected).max()
        print(f"largest difference from one process: {difference:.1e} (pixels are 0 to 1)")
        print(f"picture: {picture}")


def main() -> None:
    pipe = load().to("cuda" if torch.cuda.is_available() else "cpu")
    compare(pipe, 16, 32, Path("out/demo.png"))
    # One picture is cut by rows. The model has only seen small ones, so a large one is a collage.
    compare(pipe, 1, 96, Path("out/demo_one.png"))


if __name__ == "__main__":
    main()
