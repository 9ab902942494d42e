"""Runs this folder's `on_ranks` tests on pools of their own, since a device cannot be uninstalled."""

import inspect

import pytest

from tests import harness

_pools = harness.Pools()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    mark = pyfuncitem.get_closest_marker("on_ranks")
    if mark is None:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    job = harness.job_for(pyfuncitem.function, pyfuncitem.module, arguments)
    _pools.run(pyfuncitem.callspec.params["world_size"], job, mark.kwargs["timeout"])
    return True


@pytest.fixture(scope="package", autouse=True)
def _close_pools():
    yield
    _pools.close()
