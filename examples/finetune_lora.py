"""Fine-tune a language model with LoRA and transformers' Trainer.

    globalmode run --leader examples/finetune_lora.py
    globalmode run --leader examples/finetune_lora.py --model distilbert/distilgpt2 --text book.txt

This is an ordinary script, which `python` runs too: the steps, losses and files are the same. Without
`--leader`, a script that uses Trainer runs on every rank, under Trainer's own parallelism.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ByT5Tokenizer,
    LlamaConfig,
    Trainer,
    TrainingArguments,
    set_seed,
)

LENGTH = 64  # tokens in a sample
BATCH = 8


def tiny_model():
    """A small Llama with random weights, which reads bytes."""
    tokenizer = ByT5Tokenizer(extra_ids=0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    return AutoModelForCausalLM.from_config(config), tokenizer


def samples_of(text: str, tokenizer) -> list[dict[str, list[int]]]:
    tokens = tokenizer(text, verbose=False).input_ids
    pieces = [tokens[start : start + LENGTH] for start in range(0, len(tokens) - LENGTH + 1, LENGTH)]
    return [{"input_ids": piece, "labels": piece} for piece in pieces]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", metavar="NAME_OR_FOLDER", help="default: a small random one")
    parser.add_argument("--text", type=Path, metavar="FILE", help="in UTF-8; default: some of Python's help")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--out", type=Path, default=Path("out/lora"), metavar="FOLDER")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, not {args.steps}")
    try:
        text = args.text.read_text("utf-8-sig") if args.text else topics["specialnames"]
    except OSError as error:
        parser.error(f"cannot read {args.text}: {error.strerror}")
    except UnicodeDecodeError:
        parser.error(f"{args.text} is not UTF-8 text; save it as UTF-8")

    set_seed(0)
    if args.model is None:
        model, tokenizer = tiny_model()
    else:
        try:
            model = AutoModelForCausalLM.from_pretrained(args.model)
            tokenizer = AutoTokenizer.from_pretrained(args.model)
        except (OSError, ValueError) as error:
            parser.error(f"cannot load {args.model!r}: {str(error).splitlines()[0]}")
    samples = samples_of(text, tokenizer)
    if len(samples) < 2 * BATCH:
        parser.error(f"{args.text} is too short: it needs at least {2 * BATCH * LENGTH} tokens")

    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.1, target_modules="all-linear")
    settings = TrainingArguments(
        output_dir=args.out,
        max_steps=args.steps,
        learning_rate=args.learning_rate,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=2,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=0.5,  # of all steps
        save_steps=0.5,
        disable_tqdm=True,
    )
    trainer = Trainer(
        get_peft_model(model, lora), settings, train_dataset=samples[BATCH:], eval_dataset=samples[:BATCH]
    )
    trainer.train()
    trainer.save_model()
    print(f"wrote the adapter to {args.out}")


if __name__ == "__main__":
    main()
