"""`--shard-weights` on unedited scripts."""

import re
import sys

import torch

from tests import simulated_cuda
from tests.launch.support import globalmode, write

PIPELINE = """
    import torch
    from diffusers import DDIMPipeline

    print(getattr(torch.nn.Linear(256, 256, device="cuda").weight, "sbp", None))
    pipe = DDIMPipeline.from_pretrained("model")
    pipe.set_progress_bar_config(disable=True)
    pipe.to("cuda")
    images = pipe(4, torch.Generator().manual_seed(0), num_inference_steps=5, output_type="np").images
    torch.save(torch.from_numpy(images), "images.pt")
    pipe.save_pretrained("saved")
"""


def test_a_pipeline_three_times_the_size_of_a_gpu(tmp_path):
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    unet = UNet2DModel(4, block_out_channels=(64, 64), layers_per_block=4, **blocks)
    pipe = DDIMPipeline(unet, DDIMScheduler(clip_sample=False))
    pipe.save_pretrained(tmp_path / "model")
    expected = pipe(4, torch.Generator().manual_seed(0), num_inference_steps=5, output_type="np").images
    cap = sum(p.nbytes for p in unet.parameters()) // 3
    write(tmp_path / "script.py", PIPELINE)
    machine = simulated_cuda.environment(gpus=4, memory_limit=cap)

    result = globalmode("run", "-n", 1, "--shard-weights", "script.py", cwd=tmp_path, **machine)
    assert result.returncode and "out of memory" in result.stderr
    result = globalmode(
        "run", "-n", 4, "--shard-weights", "--report", "r.html", "script.py", cwd=tmp_path, **machine
    )
    assert result.returncode == 0 and "100% of the arithmetic split" in result.stderr, result.stderr
    torch.testing.assert_close(
        torch.load(tmp_path / "images.pt"), torch.from_numpy(expected), atol=1e-3, rtol=0
    )
    assert "split" in result.stdout
    weights = "unet/diffusion_pytorch_model.safetensors"
    assert (tmp_path / "saved" / weights).read_bytes() == (tmp_path / "model" / weights).read_bytes()
    report = (tmp_path / "r.html").read_text()
    peaks = re.findall(r">([\d.]+) MB</td></tr>", report.partition("Peak memory on the GPU")[2])[:4]
    assert len(peaks) == 4 and all(0.75 * cap < float(peak) * 1e6 <= cap * 1.01 for peak in peaks)


TRAINING = """
    import os, sys
    import torch
    from torch import nn


    def mlp():
        return nn.Sequential(nn.Linear(9, 33), nn.GELU(), nn.Linear(33, 2))


    torch.manual_seed(0)
    model, watched, lazy = mlp(), mlp(), nn.LazyLinear(2)
    with torch.device("meta"):
        late = nn.Linear(9, 2)
    late.to_empty(device="cpu").reset_parameters()
    live = watched.state_dict()
    lazy(torch.ones(4, 9))
    changing, flat = nn.Sequential(mlp(), nn.Linear(2, 5, bias=False)), torch.zeros(11)
    changing[1].weight.grad = flat[1:].view(5, 2)
    for step in range(4):
        changing(torch.ones(4, 9)).sum().backward()
        changing[0][0] = nn.Linear(9, 33)  # It is sharded while its parent is being recorded.
    assert flat.norm() > 0
    models = nn.ModuleList([model, watched, lazy, late])
    optimizer = torch.optim.AdamW(models.parameters(), 0.01, eps=1e-4)
    if os.path.exists(sys.argv[1]):
        weights, state = torch.load(sys.argv[1])
        models.load_state_dict(weights)
        optimizer.load_state_dict(state)
    for step in range(5):
        if step == 2:
            late.weight.data = torch.ones(2, 9)  # It is whole until its next call.
            array = lazy.weight.detach().numpy()
        x = torch.randn(8, 9)
        optimizer.zero_grad()
        sum(each(x).square().mean() for each in models).backward()
        optimizer.step()
    assert torch.equal(live["0.weight"], watched[0].weight)
    assert array.tolist() == lazy.weight.tolist()
    torch.save([models.state_dict(), optimizer.state_dict()], sys.argv[2])
    firsts = [next(each.parameters()) for each in models] + [optimizer.state[model[0].weight]["exp_avg"]]
    print(["split" in str(getattr(tensor, "sbp", "")) for tensor in firsts])
"""


def test_a_checkpoint_of_four_ranks_resumes_on_one_and_on_three(tmp_path):
    write(tmp_path / "script.py", TRAINING)

    def run(*words, **options):
        result = globalmode(*words, cwd=tmp_path, **options)
        assert result.returncode == 0, result.stderr
        return result

    python = {"command": [sys.executable]}
    run("script.py", "none", "first.pt", **python)
    four = run("run", "-n", 4, "--shard-weights", "script.py", "none", "four.pt")
    run("script.py", "four.pt", "one.pt", **python)
    three = run("run", "-n", 3, "--every-rank", "--shard-weights", "script.py", "four.pt", "three.pt")
    for result in four, three:
        assert result.stdout == "[True, False, False, True, True]\n"
        assert "leaves 0.bias and 2 more whole" in result.stderr and "script.py:" in result.stderr
    for pair in ("four.pt", "first.pt"), ("three.pt", "one.pt"):
        actual, expected = ((w, s["state"]) for w, s in (torch.load(tmp_path / name) for name in pair))
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_a_script_with_ranks_of_its_own_needs_a_leader(tmp_path):
    write(tmp_path / "script.py", "from accelerate import Accelerator\nAccelerator()\n")
    result = globalmode("run", "-n", 2, "--shard-weights", "script.py", cwd=tmp_path)
    assert result.returncode == 2 and "Add --leader" in result.stderr
