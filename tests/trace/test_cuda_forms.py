"""Ops as CUDA dispatches them. Stand-in kernels give them to the CPU; no GPU has run these."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

import precise
from audit_models import BF16, F16, Fn, codes, relative_error
from precise._trace import Call, run_wide

aten = torch.ops.aten


@pytest.fixture
def kernels():
    library = torch.library.Library("aten", "IMPL")
    yield lambda name, kernel: library.impl(name, kernel, "CPU")
    library._destroy()


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_from_half_to_float(name):
    x = torch.randn(4, 8).to(F16)
    call = Call(getattr(aten, f"_{name}").default, (x, -1, True), {})
    assert torch.equal(run_wide(call, dtype=torch.float64), getattr(x.double(), name)(-1))


@pytest.mark.parametrize("keys", [3, 7])
def test_flash_attention_is_causal_from_the_lower_right(kernels, keys):
    def flash(q, k, v, *args, **kwargs):
        y = scaled_dot_product_attention(
            q.float(), k.float(), v.float(), causal_lower_right(3, keys)
        )
        return (
            y.to(q.dtype),
            torch.zeros(1),
            torch.zeros(0),
            torch.zeros(0),
            0,
            0,
            *torch.zeros(3, 0),
        )

    kernels("_scaled_dot_product_flash_attention", flash)
    model = Fn(lambda m, q, k: aten._scaled_dot_product_flash_attention(q, k, k, 0.0, True)[0])
    report = precise.audit(
        model, (torch.randn(1, 2, 3, 8).to(BF16), torch.randn(1, 2, keys, 8).to(BF16))
    )
    assert (codes(report), report.error) == ([], None)
    assert 0 < report.modules[0].error <= 2**-8  # It rounds once.


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_cudnn_rnn(kernels, dropout):
    def rnn(x, weights, stride, flat, h, *args):
        y, h = torch.rnn_tanh(x, h, weights, False, 1, 0, False, False, False)
        return y, h, x.new_empty(0), torch.empty(0, dtype=torch.uint8), x.new_empty(0)

    def forward(m, x):
        options = 1, 4, 0, 1, False, dropout, True, False, [], None
        return aten._cudnn_rnn(x, [m.w, m.w], 2, None, x.new_zeros(1, 2, 4), None, *options)[0]

    kernels("_cudnn_rnn", rnn)
    model, x = Fn(forward, w=torch.randn(4, 4)).to(BF16), torch.randn(5, 2, 4).to(BF16)
    (row,) = precise.audit(model, x).modules
    if dropout:
        assert (row.error, row.skipped) == (None, ("aten._cudnn_rnn",))
    else:
        expected = relative_error(model(x), model.double()(x.double()))
        assert row.error == pytest.approx(expected, rel=1e-6)
