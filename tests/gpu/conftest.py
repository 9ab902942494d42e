import warnings

import globalmode_kernels as gk
import pytest
import torch
from globalmode_kernels.runtime.drivers import driver_for


@pytest.fixture(autouse=True)
def _gpu():
    """A kernel that gives way to its reference would pass every comparison, so that is an error here."""
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    with warnings.catch_warnings(action="error", category=gk.KernelWarning):
        assert driver_for(torch.device("cuda", 0)) is not None, "install CuPy: see docs/gpu.md"
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield


@pytest.fixture
def launches(monkeypatch):
    """The entries that are launched on the first GPU."""
    driver, entries = driver_for(torch.device("cuda", 0)), []
    launch = driver.launch
    monkeypatch.setattr(driver, "launch", lambda entry, *rest: (entries.append(entry), launch(entry, *rest)))
    return entries
