"""The output's error, against copies of the model that are simply called, and its sources."""

import copy
import json

import pytest
import torch
from torch import nn

import precise
from audit_models import BF16, F16, Fn, codes, relative_error

# The reference and the copy are both float32 runs (1e-7 an op), and the errors 1e-4 or more.
AGREE = 1e-2


def mlp():
    return nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 8))


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_autocast_a_cast_to_come_and_a_cast_made(dtype):
    model, x = mlp(), torch.randn(32, 16)
    narrow, exact = copy.deepcopy(model).to(dtype), model(x)
    with torch.autocast("cpu", dtype):
        expected = relative_error(model(x), exact)
        assert precise.audit(model, x).output_error == pytest.approx(expected, rel=AGREE)
    y = narrow(x.to(dtype))
    report = precise.audit(model, x, cast_to=dtype)
    assert report.output_error == pytest.approx(relative_error(y, exact), rel=AGREE)
    expected = relative_error(y, copy.deepcopy(narrow).float()(x.to(dtype).float()))
    assert precise.audit(narrow, x.to(dtype)).output_error == pytest.approx(expected, rel=AGREE)


def test_float32_is_its_own_reference():
    calls = []
    report = precise.audit(Fn(lambda m, x: (calls.append(1), x.sin())), torch.randn(4))
    assert (report.output_error, report.sources, calls) == (0, (), [1])


def test_the_source_is_the_module_whose_error_is_amplified():
    shift = Fn(lambda m, x: x + 30)
    model = nn.Sequential(nn.Linear(16, 16), shift, nn.LayerNorm(16), nn.Linear(16, 16))
    model, x = model.requires_grad_(False).to(BF16), torch.randn(64, 16).to(BF16)
    report = precise.audit(model, x)
    assert codes(report) == []
    assert max(row.error for row in report.modules) < 2**-8 < report.output_error / 8
    assert report.sources[0].where == "1"
    # Three random directions over 1,024 elements give the estimate a spread of a few percent.
    assert report.sources[0].error == pytest.approx(report.output_error, rel=0.25)
    assert f"sources:\n    {report.sources[0].error:.1e}  1\n" in str(report)
    assert json.loads(report.to_json())["sources"][0] == report.sources[0]._asdict()


def test_rounded_inputs_and_buffers_are_sources():
    x = torch.randn(64, 16) + 30
    assert precise.audit(nn.LayerNorm(16), x, cast_to=BF16).sources[0].where == "(inputs)"
    model = Fn(lambda m, p: (p[:, None].double() * m.f).cos(), f=torch.rand(8))
    assert precise.audit(model, torch.arange(2048), cast_to=BF16).sources[0].where == "f"


@pytest.mark.parametrize(
    "noise",
    [
        lambda m, x: nn.functional.dropout(x),
        lambda m, x: torch.native_dropout(x, 0.5, True)[0],
        lambda m, x: x + torch.randn_like(x),
    ],
)
def test_every_run_draws_the_same_numbers(noise):
    report = precise.audit(Fn(noise), torch.randn(16, 64), cast_to=BF16)
    assert 0 < report.output_error < 3 * 2**-8  # The input, the noise and the result round.


def test_a_cache_among_the_arguments_is_the_same_for_every_run():
    class Cache:
        past = torch.zeros(0, 4)

    def forward(m, x, cache):
        cache.past = torch.cat([cache.past.to(x.dtype), x * 1.1])
        return cache.past.sum(0)

    cache = Cache()
    report = precise.audit(Fn(forward), (torch.rand(1, 4), cache), cast_to=BF16)
    assert (0 < report.output_error < 3 * 2**-8, vars(cache)) == (True, {})


def test_a_model_that_cannot_run_in_float32():
    model = Fn(lambda m, x: x + (m.w.data_ptr() and 1), w=torch.ones(1)).to(BF16)
    report = precise.audit(model, torch.ones(2, dtype=BF16))
    assert (report.error, report.output_error) == (None, None)


def test_a_model_that_cannot_be_cast_says_so():
    report = precise.audit(Fn(lambda m, x: torch.linalg.inv(x)), torch.eye(2), cast_to=BF16)
    assert (report.error, report.output_error) == (None, None)
    assert "linalg" in report.raised_after_cast.op
    assert "The cast model raised an exception" in str(report)


def test_a_model_that_was_made_in_inference_mode():
    with torch.inference_mode():
        model = mlp()
    assert precise.audit(model, torch.randn(4, 16), cast_to=BF16).output_error > 0
    assert model[0].weight.dtype == torch.float32


def test_inputs_keep_their_layout():
    assert precise.audit(Fn(lambda m, x: x.view(-1)), torch.randn(4, 8)[:, :4]).error is not None
    strides = set()
    model = Fn(lambda m, mask: (strides.add(mask.stride()), mask[0] * 1.1))
    precise.audit(model, torch.randn(1, 8).expand(1000, 8), cast_to=BF16)
    assert strides == {(0, 1)}
