"""Runs the tests marked with `harness.on_ranks` on pools of rank processes."""

import inspect
from collections import defaultdict

import pytest
import torch

from tests import harness

_pools = defaultdict(harness.Pools, {harness.LEADER: harness.Pools(is_led=True)})


def pytest_configure(config):
    config.addinivalue_line("markers", "on_ranks(*world_sizes, timeout, pool): run the body on real ranks")
    torch.set_num_threads(1)  # On a busy machine, torch's threads spin while they wait for each other.


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("on_ranks"):
        if "world_size" not in metafunc.fixturenames:
            metafunc.fixturenames.append("world_size")
        metafunc.parametrize("world_size", mark.args, ids=lambda size: f"{size}ranks")


def pytest_collection_modifyitems(items):
    for item in items:
        if mark := item.get_closest_marker("on_ranks"):
            # The pool's own limit comes first, since it can say where each rank is.
            item.add_marker(pytest.mark.timeout(mark.kwargs["timeout"] + harness.START_LIMIT + 30))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    mark = pyfuncitem.get_closest_marker("on_ranks")
    if mark is None:
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in names if name in pyfuncitem.funcargs}
    job = harness.job_for(pyfuncitem.function, pyfuncitem.module, arguments)
    _pools[mark.kwargs["pool"]].run(pyfuncitem.callspec.params["world_size"], job, mark.kwargs["timeout"])
    return True


def pytest_unconfigure():
    for pools in _pools.values():
        pools.close()
