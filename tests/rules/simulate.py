"""Check a rule against plain PyTorch in one process: cut the operands, run the pieces, reassemble."""

from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from globalmode.rules import UNSPLIT, find_rule


@dataclass
class Call:
    """An aten call with every argument filled in, as rule functions take them."""

    op: object
    args: list
    kwargs: dict

    @staticmethod
    def of(op, *args, **kwargs):
        positional, keywords = [], {}
        for at, argument in enumerate(op._schema.arguments):
            value = args[at] if at < len(args) else kwargs.get(argument.name, argument.default_value)
            if argument.kwarg_only:
                keywords[argument.name] = value
            else:
                positional.append(value)
        return Call(op, positional, keywords)

    @property
    def operands(self):
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, torch.Tensor)]

    def on(self, operands, replaced=None):
        remaining = iter(operands)
        args, kwargs = tree_map_only(torch.Tensor, lambda _: next(remaining), (self.args, self.kwargs))
        names = [argument.name for argument in self.op._schema.arguments]
        for name, value in (replaced or {}).items():
            args[names.index(name)] = value
        return Call(self.op, args, kwargs)

    def on_meta(self):
        return self.on([torch.empty(x.shape, dtype=x.dtype, device="meta") for x in self.operands])

    def rule(self):
        meta = self.on_meta()
        rule = find_rule(self.op, meta.args, meta.kwargs)
        return rule and rule.bind([x.shape for x in self.operands])

    def run(self):
        """The tensor results, from copies of the operands."""
        results = self._results()
        if any(argument.name == "output_mask" for argument in self.op._schema.arguments):
            # Some kernels compute more than was asked for; the meta kernel says what counts.
            results = [real for real, meta in zip(results, self.on_meta()._results()) if meta is not None]
        return [result for result in results if isinstance(result, torch.Tensor)]

    def _results(self):
        copy = self.on([x.clone() for x in self.operands])
        return tree_leaves(self.op(*copy.args, **copy.kwargs))

    def __str__(self):
        shown = tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", (self.args, self.kwargs))
        return f"{self.op}{shown}"


def assert_same(actual, expected):
    if expected.is_meta:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    elif expected.is_floating_point() or expected.is_complex():
        tolerance = torch.finfo(expected.dtype).eps ** 0.6
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    else:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def cuts(size, generator):
    """A permuted factor in uneven pieces, and the last position alone. An empty piece skips the op."""
    order = torch.randperm(size, generator=generator)
    yield order.tensor_split([size // 3, size // 3])
    if size > 2:
        yield torch.arange(size).tensor_split([size - 1])


def take(x, dims, factor, positions):
    return x.index_select(dims.index(factor), positions.to(x.device)) if factor in dims else x


def check_split(call, rule, factor, pieces, expected):
    pieces = [positions for positions in pieces if len(positions)]
    runs = []
    for positions in pieces:
        operands = [take(x, dims, factor, positions) for x, dims in zip(call.operands, rule.inputs)]
        runs.append(call.on(operands, rule.resize and rule.resize({factor: len(positions)})).run())
    for dims, parts, value in zip(rule.outputs, zip(*runs, strict=True), expected, strict=True):
        if factor in dims:
            for part, positions in zip(parts, pieces):
                assert_same(part, take(value, dims, factor, positions))
        elif factor in rule.sums:
            assert value.dtype != torch.bool, "a bool has no partial sums"
            assert_same(sum(parts[1:], parts[0]), value)
        else:
            for part in parts:
                assert_same(part, value)


def terms(x, generator):
    """Three terms of mixed signs, one of them zero, that sum to x; small integers wrap around."""
    noise = (torch.randn(x.shape, generator=generator) * 3).round().long().to(x.dtype)
    return [noise, torch.zeros_like(x), x - noise]


def check_partial(call, group, generator):
    operands = call.operands
    if any(operands[at].dtype == torch.bool for at in group):
        return
    columns = [terms(x, generator) if at in group else [x] * 3 for at, x in enumerate(operands)]
    # Rounding in the terms must not count against the rule.
    expected = call.on([sum(c[1:], c[0]) if at in group else c[0] for at, c in enumerate(columns)]).run()
    for parts, value in zip(zip(*(call.on(row).run() for row in zip(*columns))), expected, strict=True):
        assert_same(sum(parts[1:], parts[0]), value)


def check(call, rule):
    """Check every layout that the rule allows, and return how many splits into several pieces there were."""
    generator = torch.Generator().manual_seed(0)
    expected = call.run()
    assert [len(dims) for dims in rule.outputs] == [value.ndim for value in expected], "wrong results"
    sizes = {name: size for x, dims in zip(call.operands, rule.inputs) for name, size in zip(dims, x.shape)}
    sizes.pop(UNSPLIT, None)
    for dims, value in zip(rule.outputs, expected):
        assert all(sizes.get(name, size) == size for name, size in zip(dims, value.shape)), "wrong sizes"
    for factor, size in sizes.items():
        for pieces in cuts(size, generator) if size else ():
            check_split(call, rule, factor, pieces, expected)
    if not expected[0].is_meta:
        for group in rule.linear:
            check_partial(call, group, generator)
    return sum(size > 1 for size in sizes.values())
