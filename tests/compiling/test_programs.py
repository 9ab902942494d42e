"""Whole scripts, in which the compiler is first imported inside the launcher's block."""

import os
import subprocess
import sys

SCRIPT = """
import sys
import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 2))
assert "torch._dynamo" not in sys.modules
result = torch.compile(model, backend="aot_eager", fullgraph=True)(torch.randn(5, 4))
result.square().mean().backward()
print("layout", result.sbp)

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 2))
torch.testing.assert_close(result, model(torch.randn(5, 4)))
"""


def test_a_script_that_compiles_runs_split(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "-m", "globalmode", "run", "-n", "2", "--device", "cpu", "train.py"],
        cwd=tmp_path,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stderr
    assert "layout (split(0),)" in done.stdout
    assert "op by op" not in done.stderr
