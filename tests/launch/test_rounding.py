"""Telling amplified rounding from a real difference."""

import torch
from torch import nn

from globalmode.check.compare import Comparer
from globalmode.check.rounding import OtherRounding
from globalmode.check.spread import Spread
from tests.launch.support import globalmode, write


def test_other_rounding_changes_last_bits_and_keeps_exact_results():
    x, whole_numbers, norms = torch.randn(64, 64), torch.randint(9, (64, 64)).float(), [nn.BatchNorm1d(64)]
    norms.append(nn.BatchNorm1d(64))
    usual, state = (x @ x, norms[0](x)), torch.get_rng_state()
    with OtherRounding(3):
        other, exact = (x @ x, norms[1](x)), whole_numbers @ whole_numbers
        with torch.inference_mode():
            inferred = nn.functional.linear(x, x.T)
    assert not any(map(torch.equal, (*usual, usual[0]), (*other, inferred)))
    torch.testing.assert_close(other, usual, rtol=0, atol=1e-4)
    assert torch.equal(exact, whole_numbers @ whole_numbers)
    assert torch.equal(norms[0].running_mean, norms[1].running_mean)
    assert torch.equal(torch.get_rng_state(), state)


def measured(kind, one, rounded):
    """Compares `one` with a run on ranks, given that rounding alone gave `rounded`."""
    comparer = Comparer(spread=Spread())
    with comparer.spread.measuring():
        getattr(comparer, kind)(one, rounded)
    return lambda many: getattr(comparer, kind)(one, many)


def test_each_tensor_gets_its_own_allowance():
    def state(bias=0.0, weight=0.0, wild=0.0, step=3):
        return {"step": step} | {name: torch.full((2,), x) for name, x in zip("bwx", (bias, weight, wild))}

    differ = measured("values", state(), state(bias=1e-3, weight=1e-7, wild=5.0, step=3))
    assert differ(state(bias=-4e-3)) is None
    assert "['b']" in differ(state(bias=2e-2)) and "['b']" in differ(state(bias=float("nan")))
    assert "['w']" in differ(state(bias=1e-3, weight=1e-3))
    assert "['x']" in differ(state(wild=1.0))
    assert "['step']" in differ(state(step=4))


def test_a_printed_number_gets_the_allowance_of_earlier_ones_but_not_of_later_ones():
    def log(*losses, rate=0.1):
        return "".join(f"step {i}: loss {loss:.5f} rate {rate:.5f}\n" for i, loss in enumerate(losses))

    differ = measured("text", log(0.5, 0.4, 0.3), log(0.5, 0.401, 0.3))
    assert differ(log(0.5, 0.398, 0.303)) is None
    assert differ(log(0.501, 0.4, 0.3)).startswith("line 1")
    assert differ(log(0.5, 0.4, 0.3, rate=0.101))


def test_rounding_that_adam_amplifies_is_no_difference(tmp_path):
    write(
        tmp_path / "script.py",
        """
        import torch
        from torch import nn

        net = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Linear(12, 1))
        optimizer = torch.optim.Adam(net.parameters(), 1e-3)
        for _ in range(12):
            optimizer.zero_grad()
            (net(torch.randn(24, 6)) - 1).square().mean().backward()
            optimizer.step()
        torch.save(net.state_dict(), "net.pt")
        """,
    )
    result = globalmode("check", "-n", 2, "script.py", cwd=tmp_path, TMPDIR=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.startswith("SAME in one process and on 2 ranks, up to amplified rounding")
    assert "net.pt: ['0.bias']" in result.stdout
