"""Backwards that give the right numbers when asked plainly, and go wrong in training."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import precise
from precise.testing import _graph, _rules, _subject, gradcheck
from testing.functions import check, dtypes, oracles, randn


class Product(torch.autograd.Function):
    """`a * b` and `a + b`, with every rule kept. Each subclass breaks one."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        ctx.copy_of_b = b.clone()
        return a * b, a + b

    @staticmethod
    def backward(ctx, g, h):
        a, b = ctx.saved_tensors
        return g * b + h, g * a + h


class WritesToInput(Product):
    @staticmethod
    def forward(ctx, a, b):
        outputs = Product.forward(ctx, a.clone(), b.clone())
        b.detach().view(torch.uint8).numpy()[:] = 0
        return outputs


class ForgetsMarkDirty(Product):
    @staticmethod
    def forward(ctx, a, b):
        outputs = Product.forward(ctx, a.clone(), b.clone())
        b.zero_()
        return outputs


class WritesToGradOutput(Product):
    @staticmethod
    def backward(ctx, g, h):
        a, b = ctx.saved_tensors
        for_b = g * a + h
        return g.mul_(b).add_(h), for_b


class WritesToSaved(Product):
    @staticmethod
    def backward(ctx, g, h):
        a, b = ctx.saved_tensors
        return b.data.mul_(g) + h, g * a + h


class WritesToCtx(Product):
    @staticmethod
    def backward(ctx, g, h):
        return ctx.copy_of_b.mul_(g) + h, Product.backward(ctx, g, h)[1]


class ClearsCtx(Product):
    @staticmethod
    def backward(ctx, g, h):
        del ctx.copy_of_b
        return Product.backward(ctx, g, h)


class IgnoresStrides(Product):
    @staticmethod
    def backward(ctx, g, h):
        return Product.backward(ctx, g.as_strided(g.shape, (g.shape[1], 1)), h)


class IgnoresTheStrideOfRows(Product):
    @staticmethod
    def backward(ctx, g, h):
        return IgnoresStrides.backward(ctx, g if g.stride(1) == 1 else g.contiguous(), h)


class TakesNoStrideOfZero(Product):
    @staticmethod
    def backward(ctx, g, h):
        assert 0 not in g.stride()
        return Product.backward(ctx, g, h)


class TakesNoNone(Product):
    @staticmethod
    def forward(ctx, a, b):
        ctx.set_materialize_grads(False)
        return Product.forward(ctx, a, b)


class GivesUpAtNone(TakesNoNone):
    @staticmethod
    def backward(ctx, g, h):
        return (None, None) if g is None or h is None else Product.backward(ctx, g, h)


class TakesNone(TakesNoNone):
    @staticmethod
    def backward(ctx, g, h):
        zeros = torch.zeros_like(ctx.copy_of_b)
        return Product.backward(ctx, *(zeros if grad is None else grad for grad in (g, h)))


class ReadsTheWrongFlag(Product):
    @staticmethod
    def backward(ctx, g, h):
        return Product.backward(ctx, g, h) if ctx.needs_input_grad[0] else (None, None)


BREAKERS = [
    (WritesToInput, "keeps_inputs", "inputs[1]"),
    (ForgetsMarkDirty, "keeps_inputs", "mark_dirty"),
    (WritesToGradOutput, "keeps_grad_output", "WritesToGradOutputBackward"),
    (WritesToSaved, "keeps_saved_tensors", "inputs[1]"),
    (WritesToCtx, "repeatable", "cannot run twice"),
    (ClearsCtx, "repeatable", "AttributeError"),
    (IgnoresStrides, "strided_grad_output", "transposed"),
    (IgnoresTheStrideOfRows, "strided_grad_output", "wider rows"),
    (TakesNoStrideOfZero, "strided_grad_output", "expanded"),
    (TakesNoNone, "none_grad_output", "TakesNoNoneBackward raised TypeError"),
    (GivesUpAtNone, "none_grad_output", "returns other gradients"),
    (ReadsTheWrongFlag, "needs_input_grad", "only inputs[1] requires grad, inputs[1] gets no"),
]


def pair(dtype=torch.float32):
    return randn(2, 2, dtype=dtype), randn(2, 2, dtype=dtype, seed=1)


def product(a, b):
    return a * b, a + b


def test_every_rule_has_a_breaker():
    assert {rule for _, rule, _ in BREAKERS} == set(_rules.RULES)


@dtypes
@pytest.mark.parametrize("function", [Product, TakesNone])
def test_rules_that_are_kept(function, dtype):
    assert gradcheck(function.apply, pair(dtype)).broken_rules == ()


@pytest.mark.parametrize(
    ("dtype", "reference"),
    [(torch.float32, None), (torch.bfloat16, product)],
    ids=["alone", "reference"],
)
@pytest.mark.parametrize(("function", "rule", "words"), BREAKERS)
def test_a_broken_rule_is_named_and_can_be_skipped(function, rule, words, dtype, reference):
    report = check(function.apply, pair(dtype), reference=reference)
    assert report.verdict == "fail"
    assert [name for name, _ in report.broken_rules] == [rule]
    assert f"rule {rule!r} is broken" in str(report)
    assert words in str(report)
    assert {found.verdict for found in report.checks.values()} == {"pass"}
    assert gradcheck(function.apply, pair(dtype), reference=reference, skip=[rule])


@pytest.mark.parametrize(("function", "rule", "words"), BREAKERS[2:])
def test_a_function_in_the_middle_of_a_graph_is_held_to_the_rules(function, rule, words):
    def around(inner):
        return lambda a, b: Product.apply(*(y.tanh() for y in inner(a / 2, b / 2)))[0].sum()

    report = check(around(function.apply), pair(), reference=around(product))
    assert [name for name, _ in report.broken_rules] == [rule]


def test_a_backward_that_differs_from_call_to_call():
    class Uninitialised(Product):
        @staticmethod
        def backward(ctx, g, h):
            return Product.backward(ctx, g, h + torch.rand_like(h))

    assert (
        "same result twice" in dict(check(Uninitialised.apply, pair()).broken_rules)["repeatable"]
    )


def test_the_double_backward_is_held_to_the_rules():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x / 2

        @staticmethod
        def backward(ctx, g):
            return WritesToGradOutput.apply(g, *ctx.saved_tensors)[0]

    assert gradcheck(Square.apply, randn(2))
    ((rule, how),) = check(Square.apply, randn(2), order=2).broken_rules
    assert (rule, how[:22]) == ("keeps_grad_output", "in the double backward")


@oracles
def test_a_write_that_autograd_is_told_of_breaks_no_rule(with_reference):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            ctx.mark_dirty(x)
            count += 1
            return x.mul_(2)

        @staticmethod
        def backward(ctx, g):
            return 2 * g, None

    reference = (lambda x, count: 2 * x) if with_reference else None
    assert gradcheck(Double.apply, (randn(3, 2).T, torch.zeros(())), reference=reference)


def test_a_write_to_an_input_that_takes_no_gradient_is_named():
    def fn(x, labels):
        labels.numpy()[0] = 7
        return x.sin()

    assert "writes to inputs[1]" in str(check(fn, (randn(2), torch.arange(2))))


def test_torchs_batch_norm_may_update_its_statistics():
    inputs = randn(4, 2), torch.zeros(2), torch.ones(2)
    assert gradcheck(lambda *args: F.batch_norm(*args, training=True), inputs)


def test_the_nodes_of_python_and_cpp_extensions_are_told_from_torchs_own():
    x = randn(2)
    y = Product.apply(precise.srelu(x.sin()), x)[0].sum()
    (_, python), (_, cpp) = _graph.handwritten(_subject.Evaluation([x], [y]))
    assert python == "ProductBackward"
    assert "srelu" in cpp.lower()


@given(st.integers(1, 200))
def test_few_subsets_separate_every_pair_of_inputs(count):
    subsets = list(map(set, _rules._subsets(range(count))))
    memberships = [{k for k, subset in enumerate(subsets) if a in subset} for a in range(count)]
    assert all(a - b for a in memberships for b in memberships if a is not b)
    assert len(subsets) <= 16


@pytest.mark.parametrize("function", [Product, WritesToGradOutput])
def test_a_function_under_activation_checkpointing(function):
    def fn(a, b):
        return checkpoint(lambda a, b: function.apply(a.sin(), b), a, b, use_reentrant=False)

    broken = [name for name, _ in check(fn, pair()).broken_rules]
    assert broken == ([] if function is Product else ["keeps_grad_output"])
