"""What a report says and shows."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F

from benchmarks.gradcheck.faults import FAULTS, kernel
from precise.testing import gradcheck
from testing.functions import (
    check,
    oracles,
    randn,
    tampered,
    zero_at,
)

PATTERNS = {
    "constant factor 1.5": lambda g: 1.5 * g,
    "flipped sign": torch.neg,
    "all zero": torch.zeros_like,
    "transposed": lambda g: g.T,
    "only the tail": zero_at((-1, -1)),
    "only the tail of each row": zero_at((slice(None), -1)),
    "non-finite": lambda g: g * math.nan,
}


@oracles
@pytest.mark.parametrize("size", [4, 30])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns(pattern, size, with_reference):
    wrong = tampered(torch.sin, PATTERNS[pattern])
    report = check(wrong, randn(size, size), reference=torch.sin if with_reference else None)
    assert [mismatch.pattern for mismatch in report.mismatches] == [pattern]


@oracles
@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("swapped gradients (a * b)", "swapped with the gradient of inputs[1]"),
        ("ignores grad_output (mean of squares)", "ignores grad_output"),
    ],
)
def test_patterns_of_kernels(name, pattern, with_reference):
    fault = FAULTS[name]
    reference = fault.forward if with_reference else None
    inputs = fault.inputs((3, 4), torch.float32)
    report = check(kernel(fault.forward, fault.wrong), inputs, reference=reference)
    assert report.mismatches[0].pattern == pattern


def test_a_failure_says_where_and_what():
    x = randn(3, 4)
    with pytest.raises(AssertionError, match=r"inputs\[0\].*at index \[1, 2\]") as caught:
        gradcheck(tampered(torch.sin, zero_at((1, 2))), x)
    report = pickle.loads(pickle.dumps(caught.value)).report
    (mismatch,) = report.mismatches
    assert not report
    assert (mismatch.index, mismatch.output, mismatch.analytic) == ((1, 2), (0, (1, 2)), 0)
    assert abs(mismatch.expected - math.cos(x[1, 2].item())) <= mismatch.bound < 1e-3
    assert f"{mismatch.expected:.6g}" in str(caught.value)


@oracles
def test_plot(with_reference):
    pytest.importorskip("matplotlib").use("agg")
    from matplotlib import pyplot

    wrong = tampered(torch.sin, zero_at(-1))
    figure = check(wrong, randn(6), reference=torch.sin if with_reference else None).plot()
    assert figure.axes[0].get_title() == "inputs[0]: fail (only the tail)"
    assert set(figure.axes[1].collections[1].get_offsets()[:, 0]) == {5}
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("fn", "x", "message"),
    [
        (F.dropout, randn(30), "non-deterministic"),
        (torch.log, -randn(3).abs(), r"3 non-finite values, first nan in output 0 at index \[0\]"),
        (torch.sin, torch.ones(3), "no input requires grad"),
        (torch.sin, randn(0), "nothing to check"),
        (torch.argmax, randn(3), "nothing to check"),
    ],
)
def test_what_cannot_be_checked_says_why(fn, x, message):
    with pytest.raises(AssertionError, match=message) as caught:
        gradcheck(fn, x)
    assert caught.value.report.verdict == "inconclusive"


def test_a_pass_says_what_it_could_not_have_seen():
    outside = randn(700, seed=1)
    report = gradcheck(
        lambda x, y: x * y * outside, (randn(700), torch.ones(700)), skip="repeatable"
    )
    (found,) = report.checks.values()
    expected = [
        f"{700 - found.resolved} elements, of 700",
        "do not require grad: inputs[1]",
        "not among its inputs, of shapes [700]",
        "the forward is right",
        "double backward",
        "skipped rules: repeatable",
    ]
    for part, line in zip(expected, report.unseen, strict=True):
        assert part in line
        assert f"not seen: {line}" in str(report)


def test_a_pass_that_saw_everything_has_nothing_to_add():
    assert gradcheck(torch.exp, randn(3), reference=torch.exp, order=2).unseen == ()


def test_a_name_with_dollar_signs_stays_text_in_a_plot():
    pytest.importorskip("matplotlib").use("agg")
    from matplotlib import pyplot

    figure = gradcheck(lambda d: d["$_^$"].sin(), [{"$_^$": randn(2)}]).plot()
    figure.canvas.draw()  # Read as mathematics, the name would raise here.
    pyplot.close(figure)
