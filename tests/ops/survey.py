"""Run PyTorch's own op samples on split inputs, and compare with one process.

`globalmode run -n 2 -m tests.ops.survey --backward` prints the counts in docs/ops.md.
"""

import argparse
import random
import warnings
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map

import globalmode as gm

# These return uninitialised memory, or read storage beyond the tensor's own elements.
EXCLUDED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_", "as_strided.partial_views"),
}


@dataclass
class Outcome:
    """What became of one op's samples."""

    cases: int = 0
    wrong: list = field(default_factory=list)
    raised: list = field(default_factory=list)
    fallbacks: set = field(default_factory=set)

    @property
    def is_right(self):
        return not self.wrong and not self.raised


def infos():
    from torch.testing._internal.common_methods_invocations import op_db

    return [
        info
        for info in op_db
        if torch.float32 in info.supported_dtypes("cpu")
        and info.full_name not in EXCLUDED
        and "jiterator" not in info.name
    ]


def is_dense(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def run(op, arguments, convert, backward):
    """The results, then the inputs as the op left them, the next random number, and the gradients."""

    def fresh(value):
        if not is_dense(value):
            return value
        return convert(value.detach().clone()).requires_grad_(value.requires_grad and backward)

    args, kwargs = tree_map(fresh, arguments)
    inputs = [value for value in tree_leaves((args, kwargs)) if is_dense(value)]
    torch.manual_seed(0)
    results = tree_leaves(op(*args, **kwargs))
    values = [*results, *inputs, torch.rand(())]
    outputs = [result for result in results if is_dense(result) and result.requires_grad]
    leaves = [value for value in inputs if value.requires_grad]
    if outputs and leaves:
        generator = torch.Generator().manual_seed(1)
        grads = [torch.randn(x.shape, dtype=x.dtype, generator=generator) for x in outputs]
        values += torch.autograd.grad(outputs, leaves, grads, allow_unused=True)
    return values


def assert_same(actual, expected):
    assert len(actual) == len(expected)
    for at, (value, reference) in enumerate(zip(actual, expected)):
        if not isinstance(reference, torch.Tensor):
            assert value == reference or (value != value and reference != reference), f"value {at}"
            continue
        value, reference = (x if is_dense(x) else x.to_dense() for x in (value, reference))
        tolerance = {}
        if reference.is_floating_point() or reference.is_complex():
            # Summing in another order errs in proportion to the terms, not to their sum.
            finite = reference.detach().abs().double().nan_to_num(0, 0)
            scale = max(float(finite.median()), 1.0) if finite.numel() else 1.0
            error = max(1e-4, 2 * torch.finfo(reference.dtype).eps)
            tolerance = {"rtol": error, "atol": error * scale}
        torch.testing.assert_close(
            value, reference, equal_nan=True, msg=lambda text, at=at: f"value {at}: {text}", **tolerance
        )


def survey_op(info, samples_per_op, backward):
    placement, outcome = gm.placement("cpu"), Outcome()
    backward = backward and info.supports_autograd and torch.float32 in info.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    samples = list(info.sample_inputs("cpu", torch.float32, requires_grad=backward))
    for sample in random.Random(0).sample(samples, min(len(samples), samples_per_op)):
        arguments = [sample.input, *sample.args], sample.kwargs
        try:
            expected = run(info.op, arguments, lambda x: x, backward)
        except (RuntimeError, TypeError):
            continue  # One process cannot do it either.
        for dim in (0, -1):

            def split(x, dim=dim):
                return gm.to_global(x, placement, gm.sbp.split(dim) if x.ndim else gm.sbp.broadcast)

            outcome.cases += 1
            case = f"{info.full_name} split({dim}) {sample.summary()}"
            try:
                with gm.trace() as log:
                    actual = run(info.op, arguments, split, backward)
                actual = gm.gather(actual)
            except Exception as error:
                outcome.raised.append(f"{case}: {error!r}")
                continue
            outcome.fallbacks |= {fallback.op for fallback in log.fallbacks}
            try:
                assert_same(actual, expected)
            except AssertionError as error:
                outcome.wrong.append(f"{case}: {error}")
    return outcome


def survey(samples_per_op, *, backward=False, names=()):
    """Each op's name and outcome."""
    for info in infos():
        if not names or info.full_name in names:
            with warnings.catch_warnings(action="ignore"):
                outcome = survey_op(info, samples_per_op, backward)
            if outcome.cases:
                yield info.full_name, outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="ops, as op_db names them (default: all)")
    parser.add_argument("--samples", type=int, default=10**6, help="at most this many for each op")
    parser.add_argument("--backward", action="store_true", help="compare gradients too")
    args = parser.parse_args()
    outcomes = {}
    for name, outcome in survey(args.samples, backward=args.backward, names=args.names):
        outcomes[name] = outcome
        for kind, failures in [("wrong", outcome.wrong), ("raised", outcome.raised)]:
            if failures:
                print(f"{kind} in {len(failures)} of {outcome.cases}: {failures[0]}")
        if outcome.fallbacks:
            print(f"fallback in {name}: {' '.join(sorted(outcome.fallbacks))}")
    right = [outcome for outcome in outcomes.values() if outcome.is_right]
    cases = sum(outcome.cases for outcome in outcomes.values())
    print(
        f"{len(outcomes)} ops, {cases} cases: {len(right)} right, "
        f"{sum(not outcome.fallbacks for outcome in right)} of them with no fallback, "
        f"{sum(bool(outcome.wrong) for outcome in outcomes.values())} wrong"
    )


if __name__ == "__main__":
    main()
