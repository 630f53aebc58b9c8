"""What every op does with a bad argument, and with a scalar that lies on the CPU."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_flatten, tree_unflatten

import precise
from oracle import assert_same_bits
from precise._ops import OPS
from samples import CALLS, value_and_grads

each_op = pytest.mark.parametrize("name", CALLS)


def good_call(name, device):
    args, kwargs = CALLS[name](device)
    return dict(zip((a.name for a in OPS[name].arguments), args, strict=False)) | kwargs


def spoilt_calls(name, device, spoil):
    """For each tensor of a good call: its argument's name, and the call with it spoilt."""
    call = good_call(name, device)
    for argument, value in call.items():
        leaves, tree = tree_flatten(value)
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                spoilt = tree_unflatten([*leaves[:i], spoil(leaf), *leaves[i + 1 :]], tree)
                yield argument, call | {argument: spoilt}


def with_gaps(tensor):
    """Kernels copy such an operand before they read it."""
    return torch.stack([tensor, tensor], -1)[..., 1]


@each_op
@pytest.mark.parametrize("layout", [torch.clone, with_gaps])
@pytest.mark.parametrize("freed", [True, False], ids=["freed", "shrunk"])
def test_freed_or_shrunk_storage(device, name, layout, freed):
    def spoil(tensor):
        tensor = layout(tensor.detach())
        storage = tensor.untyped_storage()
        storage.resize_(0 if freed else storage.nbytes() - 1)
        return tensor

    for argument, call in spoilt_calls(name, device, spoil):
        with pytest.raises(RuntimeError, match=f"{name}: the storage of {argument}, .* or shrunk"):
            OPS[name].overload(**call)


def test_storage_that_is_freed_between_forward_and_backward(device):
    x, weight = (torch.ones(4, 4, device=device, requires_grad=True) for _ in range(2))
    loss = precise.linear(x, weight).sum()
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"linear_backward: the storage of weight"):
        loss.backward()


WITH_DTYPES = [name for name, op in OPS.items() if "ScalarType" in op.schema]


@pytest.mark.parametrize("name", WITH_DTYPES)
@pytest.mark.parametrize("dtype", [99, -1, torch.int8], ids=str)
@pytest.mark.not_emulated  # torch crashes when it hands a stray dtype to a kernel in Python
def test_a_dtype_that_is_no_float(device, name, dtype):
    given = good_call(name, device)
    for argument in (a.name for a in OPS[name].arguments if a.name.endswith("dtype")):
        with pytest.raises(
            RuntimeError, match=f"{name}: {argument} must be float16.* got .*{dtype}"
        ):
            OPS[name].overload(**given | {argument: dtype})


@each_op
def test_a_sparse_tensor(name):
    for _, call in spoilt_calls(name, "cpu", lambda t: t.detach().to_sparse()):
        with pytest.raises(RuntimeError, match=f"precise::{name}"):
            OPS[name].overload(**call)


def test_a_cpu_scalar_is_a_parameter_for_any_device():
    alpha = torch.tensor(0.5)
    assert precise.srelu(torch.ones(3, device="meta"), alpha_r=alpha).is_meta
    with pytest.raises(RuntimeError, match="alpha_r must be on meta like x, but is on cpu"):
        precise.srelu(torch.ones(3, device="meta"), alpha_r=alpha[None])
    with FakeTensorMode():
        x, alpha = torch.ones(2, 3, device="cuda"), torch.tensor(0.5)
        assert precise.srelu(x, alpha_r=alpha).is_cuda


def test_a_cpu_scalars_gradient_comes_on_xs_device():
    """That is where fake tensors, and so compiled code, expect it. Autograd then moves it."""
    x, alpha = torch.ones(3, device="meta"), torch.tensor(0.5)
    grads = torch.ops.precise.srelu_backward(x, x, *[alpha] * 4, [True] * 5)
    assert all(grad.is_meta for grad in grads)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [precise.srelu, torch.vmap(precise.srelu, (0, None, None))])
def test_cpu_scalars_with_x_on_a_gpu(function):
    x = torch.randn(4, 50, device="cuda", requires_grad=True)
    scalars = [torch.tensor(value, requires_grad=True) for value in (-0.5, 0.25)]
    actual = value_and_grads(function, [x, *scalars])
    expected = value_and_grads(function, [x, *(scalar.cuda() for scalar in scalars)])
    assert [t.device.type for t in actual] == ["cuda", "cuda", "cpu", "cpu"]
    for a, b in zip(actual, expected, strict=True):
        assert_same_bits(a, b)
