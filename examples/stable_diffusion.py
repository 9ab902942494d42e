"""Stable Diffusion on every device.

    globalmode run examples/stable_diffusion.py --model NAME_OR_FOLDER "a red fox" "a lighthouse at dusk"
    globalmode run -n 2 examples/stable_diffusion.py --tiny --prompts-file prompts.txt

It differs from the one-process program in two places: the `with` line, and one rank saving the files.
"""

import argparse
import math
from pathlib import Path

import charset_normalizer
import torch
from diffusers import StableDiffusionPipeline

import globalmode as gm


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

    with gm.global_mode():
        pipe.to("cuda" if torch.cuda.is_available() else "cpu")
        generator = torch.Generator().manual_seed(args.seed)
        images = pipe(
            prompts, num_inference_steps=args.steps, guidance_scale=args.guidance, generator=generator
        ).images

    if gm.rank() == 0:
        args.out.mkdir(parents=True, exist_ok=True)
        for index, image in enumerate(images):
            image.save(args.out / f"{index:02d}.png")
        for index, prompt in enumerate(prompts):
            print(f"{args.out / f'{index:02d}.png'}: {prompt}")


if __name__ == "__main__":
    main()
