"""Every distribution of torch gives one process's samples, densities and generator state."""

import contextlib

import pytest
import torch
from torch import distributions as D

import globalmode as gm
from globalmode import global_mode, sbp
from tests.core.support import own_rows, same, spread
from tests.harness import on_ranks

ROWS = 5


def lower(x):
    return torch.diag_embed(x.exp()) + (x[:, :, None] * x[:, None]).tril(-1) / 4


def covariance(x):
    return lower(x) @ lower(x).mT


def counts(x):
    return (x.detach().abs() * 5).round() + 1


# Each is made from real numbers of shape [ROWS, 3].
MAKERS = {
    "Bernoulli": lambda x: D.Bernoulli(logits=x),
    "Beta": lambda x: D.Beta(x.exp(), x.cos() + 2),
    "Binomial": lambda x: D.Binomial(counts(x), logits=x),
    "Categorical": lambda x: D.Categorical(logits=x),
    "Cauchy": lambda x: D.Cauchy(x, x.exp()),
    "Chi2": lambda x: D.Chi2(x.exp()),
    "ContinuousBernoulli": lambda x: D.ContinuousBernoulli(logits=x),
    "Dirichlet": lambda x: D.Dirichlet(x.exp()),
    "Exponential": lambda x: D.Exponential(x.exp()),
    "FisherSnedecor": lambda x: D.FisherSnedecor(x.exp() + 2, x.cos() + 4),
    "Gamma": lambda x: D.Gamma(x.exp(), 2.0),
    "GeneralizedPareto": lambda x: D.GeneralizedPareto(x, x.exp(), x.sigmoid() / 2),
    "Geometric": lambda x: D.Geometric(x.sigmoid()),
    "Gumbel": lambda x: D.Gumbel(x, x.exp()),
    "HalfCauchy": lambda x: D.HalfCauchy(x.exp()),
    "HalfNormal": lambda x: D.HalfNormal(x.exp()),
    "Independent": lambda x: D.Independent(D.Normal(x, 1), 1),
    "InverseGamma": lambda x: D.InverseGamma(x.exp() + 2, x.exp()),
    "Kumaraswamy": lambda x: D.Kumaraswamy(x.exp() + 1, x.cos() + 2),
    "LKJCholesky": lambda x: D.LKJCholesky(3, x[:, 0].exp()),
    "Laplace": lambda x: D.Laplace(x, x.exp()),
    "LogNormal": lambda x: D.LogNormal(x, x.sigmoid()),
    "LogisticNormal": lambda x: D.LogisticNormal(x, x.sigmoid()),
    "LowRankMultivariateNormal": lambda x: D.LowRankMultivariateNormal(x, lower(x)[..., :2], x.exp()),
    "MixtureSameFamily": lambda x: D.MixtureSameFamily(D.Categorical(logits=x), D.Normal(x, x.exp())),
    "Multinomial": lambda x: D.Multinomial(4, logits=x),
    "MultivariateNormal": lambda x: D.MultivariateNormal(x, covariance(x)),
    "NegativeBinomial": lambda x: D.NegativeBinomial(counts(x), logits=x),
    "Normal": lambda x: D.Normal(x, x.exp()),
    "OneHotCategorical": lambda x: D.OneHotCategorical(x.softmax(-1)),
    "OneHotCategoricalStraightThrough": lambda x: D.OneHotCategoricalStraightThrough(logits=x),
    "Pareto": lambda x: D.Pareto(x.exp(), x.cos() + 3),
    "Poisson": lambda x: D.Poisson(x.exp() * 8),
    "RelaxedBernoulli": lambda x: D.RelaxedBernoulli(torch.tensor(2.0), logits=x),
    "RelaxedOneHotCategorical": lambda x: D.RelaxedOneHotCategorical(torch.tensor(2.0), logits=x),
    "StudentT": lambda x: D.StudentT(x.exp() + 2, x, x.exp()),
    "TransformedDistribution": lambda x: D.TransformedDistribution(D.Normal(x, 0.5), [D.TanhTransform()]),
    "Uniform": lambda x: D.Uniform(x, x + x.exp()),
    "VonMises": lambda x: D.VonMises(x, x.exp()),
    "Weibull": lambda x: D.Weibull(x.exp(), x.cos() + 2),
    "Wishart": lambda x: D.Wishart(x[:, 0].exp() + 6, covariance(x)),
}


def test_no_distribution_is_left_out():
    classes = {name for name in D.__all__ if isinstance(getattr(D, name), type)}
    found = {name for name in classes if issubclass(getattr(D, name), D.Distribution)}
    assert found - {"Distribution", "ExponentialFamily"} == MAKERS.keys()


def observe(make, x):
    torch.manual_seed(1)
    p, q = make(x), make(x * 0.5 + 0.1)
    seen = {"sample": p.sample(), "samples": p.sample((2,))}
    seen["log_prob"] = p.log_prob(seen["samples"])
    optional = {
        "rsample": lambda: p.rsample((2,)),
        "entropy": p.entropy,
        "kl": lambda: D.kl_divergence(p, q),
        "mean": lambda: p.mean,
        "variance": lambda: p.variance,
        "cdf": lambda: p.cdf(seen["sample"]).detach(),
    }
    for name, compute in optional.items():
        with contextlib.suppress(NotImplementedError):
            seen[name] = compute()
    has_path = p.has_rsample and not isinstance(p, D.Wishart)  # torch cannot differentiate its retries
    loss = seen["log_prob"].sum() + (seen["rsample"].sin().sum() if has_path else 0)
    seen["grad"] = torch.autograd.grad(loss, x)[0]
    return seen, torch.get_rng_state()


@on_ranks(2)
@pytest.mark.filterwarnings("ignore:Singular sample detected")
@pytest.mark.parametrize("name", MAKERS)
def test_a_distribution_gives_what_it_gives_in_one_process(name):
    whole = torch.randn(ROWS, 3).mul(0.7).requires_grad_()
    expected = observe(MAKERS[name], whole)
    for block, is_split in (
        (global_mode(), False),
        (global_mode(), True),
        (contextlib.nullcontext(), True),
        (global_mode(sbp=sbp.split(0)), True),
    ):
        with block:
            actual = observe(MAKERS[name], spread(whole) if is_split else whole)
            # A plain sample has to be equal on all ranks, or this raises.
            (actual[0]["sample"] + spread(torch.zeros(1))).tolist()
        same(actual, expected, equal_nan=True, atol=1e-4, rtol=1e-4)
    if name in ("Normal", "Categorical", "Gamma"):
        assert (
            actual[0]["log_prob"].to_local().numel() == actual[0]["log_prob"].numel() * own_rows(ROWS) // ROWS
        )


@on_ranks(2)
def test_memory_that_is_never_filled_is_equal_on_all_ranks():
    x = spread(torch.ones(4, 64))
    with global_mode():
        for make in lambda: torch.empty(64), lambda: torch.ones(1).new(64):
            torch.full((64,), gm.rank() + 1.0)  # freed at once, and so likely to be handed out next
            assert (x * make()).sum().item() == 0
        assert torch.ones(1).new([64]).tolist() == [64]


@on_ranks(2)
def test_the_memory_of_new_layers_is_not_touched():
    class Ops(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **(kwargs or {}))

    seen = []
    with global_mode(), Ops():
        torch.nn.Linear(8, 8, device="meta").to_empty(device="cpu")
        torch.nn.Conv1d(2, 2, 1)
    assert "aten.empty_like.default" in seen and "aten.zero_.default" not in seen
