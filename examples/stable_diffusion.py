"""Stable Diffusion on every device.

    globalmode run examples/stable_diffusion.py --model NAME_OR_FOLDER "a red fox" "a lighthouse at dusk"
    globalmode run -n 2 examples/stable_diffusion.py --tiny --prompts-file prompts.txt

Prompts on the command line are one batch, which the `with` line splits. A file's prompts go one at a time to
whichever device is free. Run it again after Ctrl-C, and it makes only the pictures that are missing.
"""

import argparse
import math
import textwrap
from contextlib import suppress
from pathlib import Path

import charset_normalizer
import torch
from diffusers import StableDiffusionPipeline
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

import globalmode as gm

THUMBNAIL, CAPTION, MARGIN = 192, 40, 8  # pixels


def read_prompts(name: str) -> list[str]:
    """One prompt per line, in UTF-8 or, as Windows tools save it, in UTF-16."""
    try:
        text = charset_normalizer.from_path(name, cp_isolation=["utf_8", "utf_16"], threshold=math.inf).best()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {name}: {error.strerror}") from None
    if text is None or "\0" in str(text):
        raise argparse.ArgumentTypeError(f"{name} is not UTF-8 text; save it as UTF-8")
    prompts = [line.strip() for line in str(text).splitlines() if line.strip()]
    if not prompts:
        raise argparse.ArgumentTypeError(f"{name} has no prompts; put one on each line")
    return prompts


def draw_batch(pipe: StableDiffusionPipeline, prompts: list[str], args: argparse.Namespace) -> None:
    generator = torch.Generator().manual_seed(args.seed)
    output = pipe(prompts, num_inference_steps=args.steps, guidance_scale=args.guidance, generator=generator)
    if gm.rank() == 0:
        for index, image in enumerate(output.images):
            image.save(args.out / f"{index:02d}.png")


def draw_one_by_one(pipe: StableDiffusionPipeline, prompts: list[str], args: argparse.Namespace) -> None:
    def draw(item: tuple[int, str]) -> Image.Image:
        index, prompt = item
        path, seed = args.out / f"{index:02d}.png", args.seed + index
        model = "tiny" if args.tiny else args.model
        recipe = f"{prompt}\n{model}, seed {seed}, {args.steps} steps, guidance {args.guidance}"
        with suppress(OSError), Image.open(path) as image:  # It may be missing, or half written.
            if image.info.get("recipe") == recipe:
                return thumbnail(image)
        generator = torch.Generator().manual_seed(seed)
        options = {"num_inference_steps": args.steps, "guidance_scale": args.guidance, "generator": generator}
        (image,) = pipe(prompt, **options).images
        (notes := PngInfo()).add_text("recipe", recipe)
        image.save(path, pnginfo=notes)
        return thumbnail(image)

    pipe.set_progress_bar_config(disable=True)
    thumbnails = gm.map(draw, list(enumerate(prompts)), progress="prompts")
    if gm.rank() == 0:
        contact_sheet(thumbnails, prompts).save(args.out / "contact_sheet.png")


def thumbnail(image: Image.Image) -> Image.Image:
    return image.resize((THUMBNAIL, THUMBNAIL * image.height // image.width))


def contact_sheet(thumbnails: list[Image.Image], prompts: list[str]) -> Image.Image:
    columns, picture_height = math.ceil(math.sqrt(len(prompts))), thumbnails[0].height
    width, height = THUMBNAIL + MARGIN, picture_height + CAPTION
    size = MARGIN + columns * width, MARGIN + math.ceil(len(prompts) / columns) * height
    sheet = Image.new("RGB", size, "white")
    for index, (picture, prompt) in enumerate(zip(thumbnails, prompts)):
        x, y = MARGIN + index % columns * width, MARGIN + index // columns * height
        sheet.paste(picture, (x, y))
        caption = textwrap.fill(f"{index:02d} {prompt}", 34, max_lines=2, placeholder=" ...")
        ImageDraw.Draw(sheet).text((x, y + picture_height + 3), caption, fill="black")
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompts", nargs="*", metavar="PROMPT")
    parser.add_argument("--prompts-file", type=read_prompts, default=[], metavar="FILE", help="one per line")
    model = parser.add_mutually_exclusive_group()
    model.add_argument(
        "--model", default="stable-diffusion-v1-5/stable-diffusion-v1-5", metavar="NAME_OR_FOLDER"
    )
    model.add_argument(
        "--tiny", action="store_true", help="a small random model: no download, and only noise"
    )
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--guidance", type=float, default=7.5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), metavar="FOLDER")
    args = parser.parse_intermixed_args()
    prompts = args.prompts + args.prompts_file or ["a photograph of an astronaut riding a horse"]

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

    args.out.mkdir(parents=True, exist_ok=True)
    with gm.global_mode():
        pipe.to("cuda" if torch.cuda.is_available() else "cpu")
        (draw_one_by_one if args.prompts_file else draw_batch)(pipe, prompts, args)

    if gm.rank() == 0:
        for index, prompt in enumerate(prompts):
            print(f"{args.out / f'{index:02d}.png'}: {prompt}")


if __name__ == "__main__":
    main()
