"""Under `--leader`, the training loops of libraries take the steps and write the files of plain `python`."""

import csv
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.launch.support import globalmode, write

LORA_EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_lora.py"

# Each loop has dropout, accumulation, clipping that bites, evaluation, checkpoints and an uneven last batch.
LOOPS = """
    import contextlib, json, sys
    from pathlib import Path

    import accelerate, lightning, torch, torchmetrics, transformers
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset


    def classifier():
        return nn.Sequential(
            nn.Conv1d(3, 16, 3, bias=False), nn.BatchNorm1d(16), nn.GELU(), nn.Flatten(),
            nn.Dropout(0.2), nn.Linear(96, 4),
        )


    def loader(size, **options):
        inputs = torch.randn(size, 3, 8)
        return DataLoader(TensorDataset(inputs, inputs[:, 0, :4].argmax(1)), batch_size=8, **options)


    def with_trainer(out):
        config = transformers.LlamaConfig(
            vocab_size=32, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2,
            attention_dropout=0.2,
        )
        rows = [
            {"input_ids": tokens, "labels": tokens.masked_fill(tokens < 8, -100)}
            for tokens in torch.randint(32, (42, 12))
        ]
        settings = transformers.TrainingArguments(
            out, num_train_epochs=2, learning_rate=1e-2, adam_epsilon=1e-5, gradient_accumulation_steps=2,
            max_grad_norm=0.1, logging_steps=1, eval_strategy="epoch", save_strategy="epoch",
            load_best_model_at_end=True, disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            transformers.LlamaForCausalLM(config), settings, train_dataset=rows[:29], eval_dataset=rows[29:],
            compute_metrics=lambda seen: {"rows": len(seen.label_ids), "top": seen.predictions.max().item()},
        )
        trainer.train()
        trainer.save_model()
        return trainer.state.global_step


    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = classifier()
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4)
            self.rows = torchmetrics.SumMetric()

        def training_step(self, batch):
            loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss, on_step=True, on_epoch=True)
            return loss

        def validation_step(self, batch):
            logits = self.net(batch[0])
            self.accuracy(logits, batch[1])
            self.rows(torch.ones_like(logits[:, 0]))
            loss = nn.functional.cross_entropy(logits, batch[1])
            self.log_dict({"val_loss": loss, "accuracy": self.accuracy, "rows": self.rows})

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.9)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


    def with_lightning(out):
        trainer = lightning.Trainer(
            max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=0.1, log_every_n_steps=1,
            logger=lightning.pytorch.loggers.CSVLogger(out), enable_progress_bar=False,
            callbacks=lightning.pytorch.callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2),
        )
        trainer.fit(Module(), loader(29, shuffle=True, num_workers=1), loader(13))
        return trainer.global_step


    def with_accelerate(out):
        accelerator = accelerate.Accelerator(gradient_accumulation_steps=2)
        model = classifier()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-5)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer)
        model, optimizer, schedule, training, testing = accelerator.prepare(
            model, optimizer, schedule, loader(29, shuffle=True), loader(13)
        )
        log = {"losses": [], "norms": [], "logits": []}
        for epoch in range(2):
            model.train()
            for inputs, labels in training:
                with accelerator.accumulate(model):
                    loss = nn.functional.cross_entropy(model(inputs), labels)
                    accelerator.backward(loss)
                    if accelerator.sync_gradients:
                        log["norms"].append(accelerator.clip_grad_norm_(model.parameters(), 0.1).item())
                    optimizer.step()
                    schedule.step()
                    optimizer.zero_grad()
                log["losses"].append(loss.item())
            model.eval()
            with torch.no_grad():
                for inputs, _ in testing:
                    log["logits"] += accelerator.gather_for_metrics(model(inputs)).tolist()
            accelerator.save_state(f"{out}/epoch-{epoch}")
        Path(out, "log.json").write_text(json.dumps(log))
        return len(log["norms"])


    # Only the launcher imports globalmode. A trace of each loop keeps one from hiding behind the others.
    trace = getattr(sys.modules.get("globalmode"), "trace", contextlib.nullcontext)
    summary = {}
    for loop in with_trainer, with_lightning, with_accelerate:
        transformers.set_seed(0)
        with trace() as work:
            steps = loop(loop.__name__)
        summary[loop.__name__] = {"steps": steps, "split": work and work.split_fraction}
    Path("summary.json").write_text(json.dumps(summary))
"""


def run_both_ways(folder, script, *args):
    """The working folders of `python` and of a leader with one follower."""
    one, two = folder / "one", folder / "two"
    one.mkdir()
    two.mkdir()
    same = {"PYTHONHASHSEED": 0, "OMP_NUM_THREADS": 1}  # PEFT writes a set into its configuration.
    plain = globalmode(script, *args, command=[sys.executable], cwd=one, **same)
    assert plain.returncode == 0, plain.stderr
    led = globalmode("run", "-n", 2, "--leader", script, *args, cwd=two, **same)
    assert led.returncode == 0, led.stderr
    assert int(re.search(r"(\d+)% of the arithmetic split", led.stderr)[1]) >= 90, led.stderr
    return one, two


def content(path):
    match path.suffix:
        case ".json":
            return json.loads(path.read_text())
        case ".csv":
            rows = csv.DictReader(path.read_text().splitlines())
            return [{name: float(text) for name, text in row.items() if text} for row in rows]
        case ".safetensors":
            return load_file(path)
        case ".bin" | ".ckpt" | ".pkl" | ".pt" | ".pth" if path.name != "training_args.bin":
            return torch.load(path, weights_only=False)
    return path.read_bytes()


def assert_same(actual, expected, where):
    assert type(actual) is type(expected), where
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            if not str(key).endswith(("_runtime", "_per_second")):
                assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-5, abs=1e-5), where
    elif hasattr(expected, "shape"):
        actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
        # Relative to the largest value, since Adam's second moments are tiny. Integers must be equal.
        allowed = 1e-3 * expected.abs().max().item() if expected.is_floating_point() else 0
        torch.testing.assert_close(actual, expected, rtol=0, atol=allowed, msg=lambda why: f"{where}: {why}")
    else:
        assert actual == expected, where


def assert_same_files(one, two):
    names, others = (
        sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        for folder in (one, two)
    )
    assert others == names
    for name in names:
        assert_same(content(two / name), content(one / name), name)


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loops")
    return run_both_ways(folder, write(folder / "loops.py", LOOPS))


@pytest.mark.parametrize(
    "loop, last_checkpoint",
    [
        ("with_trainer", "checkpoint-4/optimizer.pt"),
        ("with_lightning", "lightning_logs/version_0/checkpoints/epoch=1-step=4.ckpt"),
        ("with_accelerate", "epoch-1/optimizer.bin"),
    ],
    ids=["trainer", "lightning", "accelerate"],
)
def test_a_loop_gives_the_steps_losses_and_files_of_one_process(loops, loop, last_checkpoint):
    one, two = loops
    plain, led = (content(folder / "summary.json")[loop] for folder in loops)
    assert led["steps"] == plain["steps"] == 4
    assert led["split"] >= 0.9
    assert (two / loop / last_checkpoint).is_file()
    assert_same_files(one / loop, two / loop)


def test_the_lora_example_trains_the_adapter_of_one_process(tmp_path):
    one, two = run_both_ways(tmp_path, LORA_EXAMPLE, "--steps", 4, "--out", "lora")
    log = content(two / "lora" / "checkpoint-4" / "trainer_state.json")["log_history"]
    assert [entry["step"] for entry in log if "loss" in entry] == [1, 2, 3, 4]
    halfway, at_end = (entry["eval_loss"] for entry in log if "eval_loss" in entry)
    assert at_end < halfway
    assert_same_files(one, two)
