import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import precise
from oracle import assert_same_bits
from precise._ops import OPS
from samples import SAMPLES, each_sample, value_and_grads

each_low_dtype = pytest.mark.parametrize("low", [torch.float16, torch.bfloat16], ids=str)


@each_low_dtype
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)
def test_srelu_casts_x_and_never_its_parameters(device, low, dtype):
    tensors = SAMPLES["srelu_channels"].tensors(device, dtype, torch.float32)
    with torch.autocast(device, low):
        actual = value_and_grads(precise.srelu, tensors)
    target = torch.float64 if dtype == torch.float64 else low
    expected = value_and_grads(lambda x, *p: precise.srelu(x.to(target), *p), tensors)
    assert [t.dtype for t in actual] == [target, dtype, *[torch.float32] * 4]
    for a, b in zip(actual, expected, strict=True):
        assert_same_bits(a, b)


@each_low_dtype
@pytest.mark.parametrize("name", ["rotary_partial", "linear", "rms_norm", "cast"])
def test_high_precision_ops_are_untouched_to_second_order(device, low, name):
    tensors = SAMPLES[name].tensors(device, torch.float32, torch.float32)

    def run():
        y = SAMPLES[name](*tensors)
        first = torch.autograd.grad((y * y).sum(), tensors, create_graph=True)
        return y, *first, *torch.autograd.grad(sum((g * g).sum() for g in first), tensors)

    with torch.autocast(device, low):
        inside = run()
    for a, b in zip(inside, run(), strict=True):
        assert_same_bits(a, b)


@each_sample
def test_backward_has_the_same_bits_inside_a_region(device, sample):
    tensors = sample.tensors(device, torch.float32, torch.float32)
    loss = sample(*tensors).sum()
    outside = torch.autograd.grad(loss, tensors, retain_graph=True)
    with torch.autocast(device):
        inside = torch.autograd.grad(loss, tensors)
    for a, b in zip(inside, outside, strict=True):
        assert_same_bits(a, b)


def test_nothing_comes_from_the_weight_cache(device):
    layer = precise.nn.SReLU(device=device)
    x = torch.nn.Parameter(torch.tensor([2.0], device=device))  # a leaf, which autocast would cache
    optimizer = torch.optim.SGD([x, *layer.parameters()], lr=1)
    with torch.autocast(device, torch.bfloat16):
        with torch.no_grad():
            before = layer(x)
        layer(x).backward()
        assert x.grad.item() != 0
        assert layer.alpha_r.grad.item() != 0
        optimizer.step()
        after = layer(x)
    assert after != before
    assert_same_bits(after, layer(x.bfloat16()))


@each_sample
@each_low_dtype
def test_the_cuda_key_on_fake_tensors(sample, low):
    with FakeTensorMode():
        tensors = [torch.empty(shape, device="cuda") for shape in sample.shapes]
        plain = sample(*tensors)
        previous = torch.get_autocast_dtype("cuda")
        # torch.autocast would switch itself off where there is no GPU.
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", low)
        try:
            y = sample(*tensors)
            on_cpu = sample(*(torch.empty(shape) for shape in sample.shapes))
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_dtype("cuda", previous)
    assert y.device.type == "cuda"
    assert y.dtype == (low if OPS[sample.name].narrowed else plain.dtype)
    assert on_cpu.dtype == plain.dtype


@pytest.mark.parametrize("key", ["CPU", "CUDA", "XPU", "MPS", "PrivateUse1"])
@pytest.mark.parametrize("name", OPS)
def test_every_op_has_every_autocast_key(name, key):
    op = getattr(torch.ops.precise, name).default
    assert op.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, f"Autocast{key}"))


def test_grad_scaler_skips_an_overflow_and_then_steps(device):
    layer = precise.nn.SReLU(4, device=device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**16)  # just past float16's range
    slopes = []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = layer(torch.full((1, 4), 2.0, device=device)).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        slopes.append(layer.alpha_r[0].item())
    assert slopes == pytest.approx([0.1, 0.1 - 0.5 * (2 - 0.8)])
