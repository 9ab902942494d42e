"""The rule language, and what particular rules must allow or refuse."""

import pytest
import torch
from torch import zeros

from globalmode.errors import LayoutError
from globalmode.rules import Rule, has_rule
from tests.rules.simulate import Call

aten = torch.ops.aten


def indices(*shape):
    return zeros(shape, dtype=torch.long)


@pytest.mark.parametrize(
    ("pattern", "shapes", "bound"),
    [
        ("..., ... -> ...", [(2, 3), (3,)], ".2 .1, .1 -> .2 .1"),
        ("..., ... -> ...", [(2, 3), (1, 3)], ".2 .1, _ .1 -> .2 .1"),
        ("..., ... -> ...", [(1, 3), (1, 3)], ".2 .1, .2 .1 -> .2 .1"),
        ("n ... c -> n c", [(2, 3, 4)], "n .1 c -> n c"),
        ("a b, a b -> a b", [(2, 3), (4, 3)], "_ b, _ b -> _ b"),
        ("a a -> a", [(2, 2)], "_ _ -> _"),
    ],
)
def test_bind(pattern, shapes, bound):
    assert repr(Rule(pattern).bind(shapes)) == f"Rule('{bound}')"


@pytest.mark.parametrize(
    ("pattern", "shapes", "message"),
    [
        ("a b", [(2, 3)], "needs one '->'"),
        ("a b -> a", [(2, 3), (3,)], "names 1 tensor inputs, but the op got 2"),
        ("a b -> a", [(2, 3, 4)], r"'a b' .* does not fit a tensor of shape \[2, 3, 4\]"),
    ],
)
def test_a_bad_rule_is_explained(pattern, shapes, message):
    with pytest.raises(LayoutError, match=message):
        Rule(pattern).bind(shapes)


def test_the_pointwise_tag_is_a_rule_only_for_tensor_results():
    assert has_rule(aten.sin.default)
    assert not has_rule(aten.equal.default)
    assert not has_rule(aten.sin.out)


@pytest.mark.parametrize(
    ("dim", "index", "source", "dims"),
    [
        (1, (4, 2, 6), (4, 3, 6), ("d0", "_", "d2")),
        (-1, (4, 5, 2), (4, 5, 2), ("d0", "d1", "_")),
        (-3, (9, 5, 6), (9, 5, 6), ("_", "d1", "d2")),
        (1, (3, 2, 6), (4, 2, 6), ("_", "_", "d2")),
        (1, (1, 2, 6), (4, 2, 6), ("_", "_", "d2")),
        (1, (4, 2, 6), (4, 2, 7), ("d0", "_", "_")),
    ],
)
def test_scatter_splits_only_where_all_operands_are_cut_alike(dim, index, source, dims):
    rule = Call.of(aten.scatter.src, zeros(4, 5, 6), dim, indices(*index), zeros(source)).rule()
    assert rule.inputs == (dims,) * 3
    assert rule.outputs == (dims,)


@pytest.mark.parametrize(
    ("op", "rest", "is_linear"),
    [
        (aten.scatter.src, (zeros(4, 2),), True),
        (aten.scatter_add_.default, (zeros(4, 2),), True),
        (aten.scatter_reduce.two, (zeros(4, 2), "sum"), True),
        (aten.scatter_reduce.two, (zeros(4, 2), "amax"), False),
        (aten.scatter.value, (1.0,), False),
    ],
    ids=lambda value: str(value) if callable(value) else "",
)
def test_scatter_of_partial_sums(op, rest, is_linear):
    rule = Call.of(op, zeros(4, 5), 1, indices(4, 2), *rest).rule()
    assert rule.linear == ((frozenset({0, 2}),) if is_linear else ())


def test_attention_with_dropout_has_no_rule():
    q = zeros(2, 2, 4, 8)
    assert Call.of(aten._scaled_dot_product_flash_attention.default, q, q, q, 0.1).rule() is None
    assert Call.of(aten._scaled_dot_product_flash_attention.default, q, q, q, 0.0).rule().batch == "b"
