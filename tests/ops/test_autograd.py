"""Every op under every mode of differentiation."""

import itertools

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import precise
from oracle import assert_same_bits
from samples import OTHER_DEVICE, SAMPLES, each_sample, recorded_calls, value_and_grads


@each_sample
def test_gradcheck(device, sample):
    tensors = sample.tensors(device)
    assert torch.autograd.gradcheck(sample, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(sample, tensors, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.not_emulated
@each_sample
def test_third_derivatives_for_each_subset_of_inputs(device, sample):
    def third(function, tensors):
        leaves = [t for t in tensors if t.requires_grad]
        results = [function(*tensors)]
        for _ in range(3):
            loss = sum(result.sin().sum() for result in results)
            results = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
        return results

    tensors = sample.tensors(device)
    for mask in itertools.product([False, True], repeat=len(tensors)):
        if any(mask):
            chosen = [t.detach().requires_grad_(w) for t, w in zip(tensors, mask, strict=True)]
            assert_close(third(sample, chosen), third(sample.reference, chosen))


@each_sample
@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize(
    "transform",
    [
        torch.func.grad,
        torch.func.jacfwd,
        torch.func.hessian,
        lambda f, argnums: torch.func.jacrev(torch.func.jacrev(f, argnums), argnums),
        lambda f, argnums: torch.func.jacrev(torch.func.jacfwd(f, argnums), argnums),
    ],
    ids=["grad", "jacfwd", "hessian", "reverse_reverse", "reverse_forward"],
)
def test_func_transforms(device, sample, transform):
    tensors = [t.detach() for t in sample.tensors(device)]

    def derivative(function):
        return transform(lambda *a: function(*a).sin().sum(), tuple(range(len(tensors))))(*tensors)

    assert_close(derivative(sample), derivative(sample.reference))


@pytest.mark.not_emulated
@each_sample
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_vmap_over_each_subset_of_inputs(device, sample):
    batches = [sample.tensors(device) for _ in range(3)]
    count = len(batches[0])
    for dims in itertools.product([None, -1], repeat=count):
        if -1 not in dims:
            continue
        tensors = [
            (torch.stack(each, dim) if dim else each[0]).detach()
            for each, dim in zip(zip(*batches, strict=True), dims, strict=True)
        ]
        results = [
            torch.vmap(torch.func.grad_and_value(lambda *a, f=f: f(*a).sin().sum(), argnums), dims)(
                *tensors
            )
            for argnums in [0, tuple(range(count))]
            for f in (sample, sample.reference)
        ]
        assert_close(results[0::2], results[1::2])


@each_sample
def test_a_hessian_product_of_a_float32_mean(device, sample):
    """torch gives the gradient of this loss a float64 tangent."""
    tensors = [t.detach() for t in sample.tensors(device, torch.float32, torch.float32)]

    def product(function, x, *others):
        loss = torch.func.grad(lambda x: (function(x, *others).mean() - 1.0) ** 2)
        return torch.func.jvp(loss, (x,), (x,))[1].float()

    assert_close(
        product(sample, *tensors), product(sample.reference, *(t.double() for t in tensors))
    )


@each_sample
def test_writing_to_a_result_leaves_the_inputs_tangents_alone(device, sample):
    tensors = [t.detach() for t in sample.tensors(device)]
    if sample.name == "linear":
        tensors[0] = tensors[0].flatten(0, -2)[0]  # the result is then shaped like the bias
    for i, tensor in enumerate(tensors):
        tangent = torch.ones_like(tensor)
        with forward_ad.dual_level():
            sample(*tensors[:i], forward_ad.make_dual(tensor, tangent), *tensors[i + 1 :]).mul_(5)
        assert (tangent == 1).all()


def test_an_infinite_tangent_stays_in_its_piece():
    x, alpha = torch.tensor([-2.0, 0, 2]), torch.ones(1)
    _, tangent = torch.func.jvp(lambda a: precise.srelu(x, alpha_r=a), (alpha,), (alpha / 0,))
    assert tangent.tolist() == [0, 0, torch.inf]


def test_vmap_of_an_empty_batch():
    weights = torch.ones(0, 2, 3)
    assert torch.vmap(precise.linear, (None, 0))(torch.ones(3), weights).shape == (0, 2)


@pytest.mark.parametrize(
    ("function", "dims", "shapes", "message"),
    [
        (precise.rotary, (0, None, None), [(4,), (1,), (1,)], r"x must have shape"),
        (precise.rotary, (0, None, None), [(3, 4), (), ()], r"cos must have shape .* got \(\)"),
        (precise.rotary, (None, 0, 0), [(4,), (2,), (2,)], r"cos must have shape .* got \(\)"),
        (precise.rotary, (0, None, None), [(3, 4), (1, 1), (1, 1)], r"cos has shape \(1, 1\)"),
        (precise.srelu, (0, None), [(2, 3), (2, 3)], r"does not broadcast to x's shape \(3,\)"),
        (precise.linear, (0, None), [(3,), (2, 3)], r"x must have shape .* got \(\)"),
    ],
)
def test_vmap_refuses_what_one_sample_would(function, dims, shapes, message):
    with pytest.raises(RuntimeError, match=f"precise::{function.__name__}: .*{message}"):
        torch.vmap(function, dims)(*map(torch.ones, shapes))


@each_sample
def test_derivatives_of_mixed_dtypes_have_their_inputs_dtypes(device, sample):
    tensors = sample.tensors(device, torch.bfloat16)
    first = torch.autograd.grad(sample(*tensors).square().sum(), tensors, create_graph=True)
    second = torch.autograd.grad(sum(g.square().sum() for g in first), tensors)
    assert [g.dtype for g in first] == [g.dtype for g in second] == [t.dtype for t in tensors]
    for i in range(len(tensors)):
        with forward_ad.dual_level():
            duals = list(tensors)
            duals[i] = forward_ad.make_dual(tensors[i], torch.ones_like(tensors[i]))
            y, tangent = forward_ad.unpack_dual(sample(*duals))
        assert (tangent.dtype, tangent.shape) == (y.dtype, y.shape)


@each_sample
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, sample, reentrant):
    tensors = sample.tensors(device, torch.bfloat16)
    expected = torch.autograd.grad(sample(*tensors).sum(), tensors)
    checkpoint(sample, *tensors, use_reentrant=reentrant).sum().backward()
    for tensor, grad in zip(tensors, expected, strict=True):
        assert_same_bits(tensor.grad, grad)


@each_sample
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_without_grad(device, sample, mode):
    tensors = sample.tensors(device)
    with mode():
        y = sample(*tensors)
    assert not y.requires_grad
    assert_same_bits(y, sample(*tensors))


@pytest.mark.parametrize(
    ("name", "requires_grad", "saved"),
    [
        ("srelu_channels", [0, 1, 2, 3, 4], [0, 1, 2, 3, 4]),
        ("rotary_halves", [0], [1, 2]),
        ("rotary_halves", [2], [0, 1, 2]),
        ("linear", [0, 2], [1]),
        ("linear", [1], [0, 1]),
        ("rms_norm", [0], [0, 1]),
        ("cast", [0], []),
    ],
)
def test_what_is_saved(device, name, requires_grad, saved):
    tensors = SAMPLES[name].tensors(device, torch.bfloat16)
    tensors = [t.requires_grad_(i in requires_grad) for i, t in enumerate(tensors)]
    seen = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: seen.append(t.data_ptr()), lambda _: None
    ):
        SAMPLES[name](*tensors)
    assert seen == [tensors[i].data_ptr() for i in saved]


def test_saved_tensors_are_checked_and_freed():
    x = torch.randn(3, requires_grad=True).clone()
    y = precise.srelu(x).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()
    y = precise.srelu(x).sum()
    y.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward()


def test_a_long_chain_of_nodes_is_freed_without_recursion():
    y = torch.ones(1, requires_grad=True)
    for _ in range(100_000):
        y = torch.ops.precise.srelu(y)
    assert y.grad_fn.name() == "PreciseSreluBackward"
    del y


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "node_creation_hook"), reason="torch has no such hook"
)
def test_node_creation_hooks_see_our_nodes():
    names = []
    with torch.autograd.graph.node_creation_hook(lambda node: names.append(node.name())):
        precise.srelu(torch.ones(1, requires_grad=True))
    assert names.count("PreciseSreluBackward") == 1


@each_sample
def test_the_formula_for_other_devices(sample):
    tensors = sample.tensors("cpu")
    calls = recorded_calls(lambda: value_and_grads(sample, tensors))
    assert len(calls) == (1 if sample.name == "cast" else 2)
    for op, args, kwargs, result in calls:
        with torch.no_grad():
            assert_close(op.redispatch(OTHER_DEVICE, *args, **kwargs), result)
