"""Run PyTorch's own op samples on split inputs, and compare with one process.

`globalmode run -n 2 -m tests.ops.survey --backward` prints one row of the table in docs/ops.md.
"""

import argparse
import random
import warnings
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

import globalmode as gm
from globalmode.programs import budget

# These return uninitialised memory, or read storage beyond the tensor's own elements.
EXCLUDED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_", "as_strided.partial_views"),
}

# Their kernels trust shapes or indices that a taller sample would break.
FIXED_SHAPES = {"_segment_reduce.lengths", "_segment_reduce.offsets", "nn.functional.ctc_loss"}


@dataclass
class Outcome:
    """What became of one op's samples."""

    cases: int = 0
    wrong: list = field(default_factory=list)
    raised: list = field(default_factory=list)
    fallbacks: set = field(default_factory=set)
    replays: int = 0

    @property
    def is_right(self):
        return not self.wrong and not self.raised


def infos(dtype=torch.float32):
    from torch.testing._internal.common_methods_invocations import op_db

    return [
        info
        for info in op_db
        if dtype in info.supported_dtypes("cpu")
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
        grads = [torch.randn(x.shape, generator=generator).bfloat16().to(x.dtype) for x in outputs]
        values += torch.autograd.grad(outputs, leaves, grads, allow_unused=True)
    return values


def assert_same(actual, expected, precise=None):
    """`precise` is the same in float32. A value also passes if it is as near to that as one process gets."""
    assert len(actual) == len(expected)
    for at, (value, reference) in enumerate(zip(actual, expected)):
        if not isinstance(reference, torch.Tensor):
            assert value == reference or (value != value and reference != reference), f"value {at}"
            continue
        value, reference = (x if is_dense(x) else x.to_dense() for x in (value, reference))
        if is_identical(value, reference):
            continue
        tolerance = {}
        if reference.is_floating_point() or reference.is_complex():
            # Summing in another order errs in proportion to the terms, not to their sum.
            finite = reference.detach().abs().double().nan_to_num(0, 0)
            scale = max(float(finite.median()), 1.0) if finite.numel() else 1.0
            error = max(1e-4, 2 * torch.finfo(reference.dtype).eps)
            tolerance = {"rtol": error, "atol": error * scale}
            if precise and is_as_accurate(value, reference, precise[at], error * scale):
                continue
        torch.testing.assert_close(
            value, reference, equal_nan=True, msg=lambda text, at=at: f"value {at}: {text}", **tolerance
        )


def is_identical(value, reference):
    return value.dtype == reference.dtype != torch.complex32 and torch.equal(value, reference)


def is_as_accurate(value, reference, precise, slack):
    if not is_dense(precise) or not (value.shape == reference.shape == precise.shape) or not value.numel():
        return False
    ours, theirs = ((x.detach().double() - precise.detach()).abs().max() for x in (value, reference))
    return value.dtype == reference.dtype == torch.bfloat16 and ours <= theirs + slack


def in_float32(op, arguments, backward):
    """The values of `run` on widened inputs, or None if the op is random or refuses them."""
    try:
        values = run(op, arguments, lambda x: x.float() if x.dtype == torch.bfloat16 else x, backward)
    except (RuntimeError, TypeError):
        return None
    torch.manual_seed(0)
    first_draw = torch.rand(())
    return values if any(x.equal(first_draw) for x in values if is_dense(x) and not x.ndim) else None


def taller(arguments):
    """The arguments with one more row in each tensor that has as many rows as the first."""
    first = next((x for x in tree_leaves(arguments) if is_dense(x) and x.ndim), None)

    def grown(x):
        fits = is_dense(x) and x.ndim and len(x) == len(first)
        return torch.cat([x, x[:1]]).detach().requires_grad_(x.requires_grad) if fits else x

    return None if first is None or not len(first) else tree_map(grown, arguments)


@dataclass
class Settings:
    samples_per_op: int
    backward: bool = False
    dtype: torch.dtype = torch.float32
    twice: bool = False
    """Follow each sample with a taller one, and then make both calls again, which the fast path serves."""
    ranks: list | None = None
    replayed: bool = False
    """Make each call in a module, until that is replayed as a program."""
    own_pieces: bool = False
    """Spare the gather of an input that the op must not change: each rank checks and reports its piece."""


class Calling(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, /, *args, **kwargs):
        return self.op(*args, **kwargs)


def is_huge(value):
    return is_dense(value) and value.numel() > 100_000


def calls(info, settings, backward):
    """Each call's name and arguments, with what one process makes of them."""
    torch.manual_seed(0)
    # op_db looks for a unittest case in `inspect.stack()`, which would take a fifth of the survey's time.
    with mock.patch("inspect.stack", list):
        samples = list(info.sample_inputs("cpu", settings.dtype, requires_grad=backward))
    if len(samples) > settings.samples_per_op:
        samples = [sample for sample in samples if not is_huge(sample.input)] or samples
    for sample in random.Random(0).sample(samples, min(len(samples), settings.samples_per_op)):
        arguments = [sample.input, *sample.args], sample.kwargs
        shapes, valid = {"": arguments}, []
        if settings.twice and info.full_name not in FIXED_SHAPES and (more := taller(arguments)):
            shapes[" taller"] = more
        for name, arguments in shapes.items():
            try:
                expected = run(info.op, arguments, lambda x: x, backward)
            except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
                continue  # One process cannot do it either.
            precise = in_float32(info.op, arguments, backward) if settings.dtype != torch.float32 else None
            valid.append((sample.summary() + name, arguments, expected, precise))
        yield from valid * (1 + settings.twice)


class Splitter:
    """Makes the global inputs of one case."""

    def __init__(self, placement, dim):
        self.placement, self.dim, self.made = placement, dim, {}

    def __call__(self, x):
        # Every rank has `x`, so each cuts its own piece. `to_global` would take two rounds of messages.
        with gm.global_mode(self.placement, gm.sbp.split(self.dim) if x.ndim else gm.sbp.broadcast):
            result = torch.tensor(x)
        self.made[id(result)] = result, x
        return result

    def own_pieces(self, actual, expected):
        """Both lists, with this rank's piece in place of each input that one process left as it was."""
        actual, expected = list(actual), list(expected)
        for at, (value, reference) in enumerate(zip(actual, expected)):
            _, original = self.made.get(id(value), (None, None))
            if original is not None and is_dense(reference) and is_identical(original, reference):
                actual[at], expected[at] = value.to_local(), self(original).to_local()
        return actual, expected


# torch's own also records a stack trace for each absent accelerator, and op_db seeds for every sample.
@mock.patch.object(torch, "manual_seed", torch.default_generator.manual_seed)
def survey_op(info, settings):
    placement, outcome = gm.placement("cpu", settings.ranks), Outcome()
    backward = settings.backward and info.supports_autograd
    backward = backward and settings.dtype in info.supported_backward_dtypes("cpu")
    for name, arguments, expected, precise in calls(info, settings, backward):
        has_last_dim = any(is_dense(x) and x.ndim > 1 for x in tree_leaves(arguments))
        for dim in (0, -1) if has_last_dim else (0,):
            split = Splitter(placement, dim)
            outcome.cases += 1
            case = f"{info.full_name} split({dim}) {name}"
            try:
                with gm.trace() as log, torch.set_grad_enabled(settings.backward):
                    op = gm.data_parallel(Calling(info.op)) if settings.replayed else info.op
                    for _ in range(3 if settings.replayed else 1):
                        actual = run(op, arguments, split, backward)
                wanted = expected
                if settings.own_pieces:
                    actual, wanted = split.own_pieces(actual, expected)
                actual = gm.gather(actual)
            except Exception as error:
                outcome.raised.append(f"{case}: {error!r}")
                continue
            outcome.fallbacks |= {fallback.op for fallback in log.fallbacks}
            outcome.replays += len(log.replays)
            try:
                assert_same(actual, wanted, precise)
            except AssertionError as error:
                outcome.wrong.append(f"{case}: {error}")
    return outcome


def survey(settings, names=()):
    """Each op's name and outcome."""
    for info in infos(settings.dtype):
        if not names or info.full_name in names:
            with warnings.catch_warnings(action="ignore"):
                outcome = survey_op(info, settings)
            if outcome.cases:
                yield info.full_name, outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="ops, as op_db names them (default: all)")
    parser.add_argument("--samples", type=int, default=10**6, help="at most this many for each op")
    parser.add_argument("--backward", action="store_true", help="compare gradients too")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--twice", action="store_true", help="repeat each call, with another shape between")
    parser.add_argument("--ranks", type=int, nargs="+", help="the placement (default: all ranks)")
    parser.add_argument("--replayed", action="store_true", help="make each call as a program")
    args = parser.parse_args()
    dtype = getattr(torch, args.dtype)
    settings = Settings(args.samples, args.backward, dtype, args.twice, args.ranks, args.replayed)
    budget.FREE_SECONDS = float("inf")
    outcomes = {}
    for name, outcome in survey(settings, args.names):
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
        f"{sum(bool(outcome.wrong) for outcome in outcomes.values())} wrong, "
        f"{sum(bool(outcome.replays) for outcome in outcomes.values())} replayed"
    )


if __name__ == "__main__":
    main()
