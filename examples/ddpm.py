"""Sample CIFAR-10 pictures from a pretrained diffusion model on every device.

    globalmode run -n 2 examples/ddpm.py --images 8 --steps 25

It differs from the one-process program in two places: the `with` line, and one rank saving the file.
"""

import argparse
from pathlib import Path

import torch
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
from PIL import Image

import globalmode as gm

MODEL = "google/ddpm-cifar10-32"


def pretrained() -> DDIMPipeline:
    return DDIMPipeline(UNet2DModel.from_pretrained(MODEL), DDIMScheduler.from_pretrained(MODEL))


def save_grid(images: list[Image.Image], path: Path, columns: int = 8, zoom: int = 3) -> None:
    width, height = (side * zoom for side in images[0].size)
    grid = Image.new("RGB", (width * min(columns, len(images)), height * -(-len(images) // columns)), "white")
    for index, image in enumerate(images):
        corner = (index % columns * width, index // columns * height)
        grid.paste(image.resize((width, height), Image.Resampling.LANCZOS), corner)
    path.parent.mkdir(parents=True, exist_ok=True)
    grid.save(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/ddpm.png"))
    args = parser.parse_args()
    if min(args.images, args.steps) < 1:
        parser.error(f"--images and --steps must be at least 1, not {args.images} and {args.steps}")

    pipe = pretrained()
    with gm.global_mode():
        pipe.to("cuda" if torch.cuda.is_available() else "cpu")
        generator = torch.Generator().manual_seed(args.seed)
        images = pipe(args.images, generator, num_inference_steps=args.steps).images

    if gm.rank() == 0:
        save_grid(images, args.out)
        print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
