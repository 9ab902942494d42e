"""`make demo`: sample pictures in one process and then on all ranks, and compare time and pixels."""

import time
from pathlib import Path

import numpy as np
import tiny_models
import torch
from ddpm import MODEL, pretrained, save_grid
from diffusers import DDIMPipeline

import globalmode as gm
from globalmode.script import once

IMAGES, STEPS, PICTURE = 16, 20, Path("out/demo.png")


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


def sample(pipe: DDIMPipeline, label: str, steps: int = STEPS) -> tuple[np.ndarray, float]:
    pipe.set_progress_bar_config(desc=label, disable=not label)
    start = time.perf_counter()
    images = pipe(
        IMAGES, torch.Generator().manual_seed(0), num_inference_steps=steps, output_type="np"
    ).images
    return images, time.perf_counter() - start


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pipe = load().to(device)
    with gm.global_mode():
        sample(pipe, "", steps=1)  # warms up the kernels for both sides
        images, together = sample(pipe, f"{gm.world_size()} ranks")

    if gm.rank() == 0:
        save_grid(pipe.numpy_to_pil(images), PICTURE)
        expected, alone = sample(pipe, "one process")
        each = f"{torch.get_num_threads()} thread(s)" if device == "cpu" else torch.cuda.get_device_name()
        print(f"one process {alone:.1f} s, {gm.world_size()} ranks {together:.1f} s, each with {each}")
        print(f"speed-up: {alone / together:.2f}x")
        print(
            f"largest difference from one process: {np.abs(images - expected).max():.1e} (pixels are 0 to 1)"
        )
        print(f"picture: {PICTURE}")


if __name__ == "__main__":
    main()
