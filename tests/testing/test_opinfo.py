"""A seeded subset of the study in benchmarks/gradcheck/opinfo.py."""

import random

import pytest
import torch

from testing.functions import outer_dtypes

pytest.importorskip("expecttest")  # torch's operator database imports it.

OPERATORS = 8
PASS_RATES = {torch.float32: 0.97, torch.float16: 0.9, torch.bfloat16: 0.8}


@pytest.mark.filterwarnings("ignore")
@outer_dtypes
def test_a_seeded_subset_of_torchs_operators(dtype):
    from benchmarks.gradcheck import opinfo as study

    # Keyed by name, so that an operator added to torch replaces at most one of those chosen.
    ops = sorted(
        study.operators(dtype), key=lambda op: random.Random(f"{op.full_name}{dtype}").random()
    )
    assert len(ops) >= 150
    cases = [case for op in ops[:OPERATORS] if (case := study.draw(op, dtype))]
    right = {case.name: study.verdict(case.fn, case) for case in cases}
    wrong = {c.name: study.verdict(study.scaled(c, c.moving), c) for c in cases if c.moving}
    assert len(wrong) >= OPERATORS // 2
    assert "fail" not in right.values(), right
    assert "pass" not in wrong.values(), wrong
    # The rate aimed at, less two standard deviations of a sample of this size.
    rate = PASS_RATES[dtype]
    for verdicts, wanted in ((right, "pass"), (wrong, "fail")):
        count = len(verdicts)
        least = count * rate - 2 * (count * rate * (1 - rate)) ** 0.5
        assert [*verdicts.values()].count(wanted) >= least, verdicts
