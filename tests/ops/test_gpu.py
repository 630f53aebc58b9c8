"""What only a card can show: streams, graphs, several devices and loss scaling."""

import pytest
import torch

import precise
from oracle import assert_same_bits
from precise import _native
from samples import each_sample, value_and_grads

pytestmark = pytest.mark.gpu


def assert_same_runs(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_same_bits(a, b)


def test_the_kernels_were_built():
    assert _native.why_no_cuda() is None


@each_sample
def test_a_side_stream(sample):
    values = sample.tensors("cuda", torch.float16)
    expected = value_and_grads(sample, values)
    tensors = [torch.zeros_like(t) for t in values]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would see the zeros
        for tensor, value in zip(tensors, values, strict=True):
            tensor.copy_(value.detach()).requires_grad_()
        actual = value_and_grads(sample, tensors)
    torch.cuda.synchronize()
    assert_same_runs(actual, expected)


@each_sample
def test_graph_capture_and_replay(sample):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        tensors = sample.tensors("cuda", torch.bfloat16)
        value_and_grads(sample, tensors)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        captured = value_and_grads(sample, tensors)
    for _ in range(2):
        fresh = sample.tensors("cuda", torch.bfloat16)
        for tensor, value in zip(tensors, fresh, strict=True):
            tensor.detach().copy_(value.detach())
        graph.replay()
        assert_same_runs(captured, value_and_grads(sample, fresh))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_sample
def test_a_device_that_is_not_current(sample):
    tensors = sample.tensors("cuda:1", torch.float32)
    with torch.cuda.device(0):
        actual = value_and_grads(sample, tensors)
    with torch.cuda.device(1):
        assert_same_runs(actual, value_and_grads(sample, tensors))


def test_numbers_as_parameters_do_not_synchronise():
    x = torch.full((8,), 3.0, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = precise.srelu(x, -1, 1, 0.5, 0.5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert y.tolist() == [2] * 8


def test_linear_never_uses_tf32():
    x = torch.full((256, 256), 1 + 2**-15, device="cuda")  # TF32 would round this to 1
    weight, bias = torch.eye(256, device="cuda"), torch.zeros(256, device="cuda")
    torch.set_float32_matmul_precision("high")
    try:
        results = precise.linear(x, weight), precise.linear(x, weight, bias)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert all(torch.equal(y, x) for y in results)
