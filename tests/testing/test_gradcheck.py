"""The gradient checker, on functions whose backward is right or wrong by construction."""

import math
import pickle
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

import precise
from benchmarks.gradcheck.faults import FAULTS, kernel, srelu

gradcheck = precise.testing.gradcheck

ERRORS = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.2}
dtypes = pytest.mark.parametrize("dtype", ERRORS, ids=str)
oracles = pytest.mark.parametrize("with_reference", [False, True], ids=["differences", "reference"])


def randn(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(dtype).requires_grad_()


def check(fn, inputs, **options):
    return gradcheck(fn, inputs, raise_exception=False, **options)


class Tamper(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        ctx.fault = fault
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.fault(grad), None


def tampered(fn, fault):
    return lambda x, *rest: fn(Tamper.apply(x, fault), *rest)


def scaled(fn, factor):
    return tampered(fn, lambda grad: grad * factor)


def zero_at(index):
    def fault(grad):
        grad = grad.clone()
        grad[index] = 0
        return grad

    return fault


SMOOTH = {
    "sin": torch.sin,
    "srelu": srelu,
    "softmax": lambda x: x.softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "var": torch.var,
    "gram": lambda x: x @ x.T,
    "log": lambda x: x.abs().log(),
    "cancellation": lambda x: ((x + 8) - 8) * 0.3,
}


@dtypes
@pytest.mark.parametrize("shape", [(3, 5), (20, 31)], ids=["jacobian", "probes"])
@pytest.mark.parametrize("name", SMOOTH)
def test_right_passes_and_scaled_fails(name, shape, dtype):
    x = randn(*shape, dtype=dtype)
    assert gradcheck(SMOOTH[name], x).resolution <= ERRORS[dtype]
    assert check(scaled(SMOOTH[name], 1 + ERRORS[dtype]), x).verdict == "fail"


def test_float64():
    x = randn(7, dtype=torch.float64)
    assert gradcheck(torch.tanh, x)
    assert check(scaled(torch.tanh, 1.0001), x).verdict == "fail"


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    fn=st.sampled_from([torch.sin, torch.tanh, F.gelu, F.relu, torch.frac, torch.erfc, srelu]),
    dtype=st.sampled_from(list(ERRORS)),
    exponent=st.integers(-12, 10),
    offset=st.sampled_from([0.0, 1.0, 100.0]),
    seed=st.integers(0, 1000),
)
def test_verdicts_are_never_wrong_at_any_scale(fn, dtype, exponent, offset, seed):
    x = (randn(5, seed=seed) * 2.0**exponent).detach().to(dtype).requires_grad_()

    def shifted(x):
        return fn(x) + offset

    report = check(shifted, x)
    assert report.verdict != "fail", report
    if report and report.resolution > 0:
        assert not check(scaled(shifted, 1 + 1.5 * ERRORS[dtype]), x)


@dtypes
def test_bounds_cover_the_true_jacobian(dtype):
    x = randn(12, dtype=dtype)
    found = gradcheck(lambda x: x.softmax(0), x).checks["inputs[0]"]
    exact = torch.func.jacrev(lambda x: x.softmax(0))(x.detach().double())
    assert found.method == "jacobian"
    assert found.bound.isfinite().all()
    assert ((found.expected - exact).abs() <= found.bound).all()


def test_the_stated_resolution_is_real():
    x = randn(9, dtype=torch.float16)
    resolution = gradcheck(torch.exp, x).resolution
    assert not check(scaled(torch.exp, 1 + 1.1 * resolution), x)


def test_points_on_and_near_a_threshold():
    near = [0.75, 0.75 + 1e-7, 0.75 - 1e-6, -0.75 - 1e-4, -0.75 + 1e-3]
    x = torch.tensor([*near, -2.0, -0.3, 0.1, 1.5], requires_grad=True)
    report = gradcheck(srelu, x)
    assert report.set_aside == 3
    assert report.checks["inputs[0]"].bound[0, 0] == math.inf


def test_bfloat16_mm():
    a = torch.tensor([[1.0, 2.0], [3.0, 4.0]], dtype=torch.bfloat16, requires_grad=True)
    assert gradcheck(torch.mm, (a, a))
    assert gradcheck(lambda a: a @ a, a)
    assert check(scaled(lambda a: a @ a, 2), a).verdict == "fail"


def test_catches_what_loosened_stock_tolerances_pass():
    wrong, x = scaled(torch.sin, 1.01), randn(8)
    with pytest.warns(UserWarning, match="double precision"):
        assert torch.autograd.gradcheck(wrong, x, eps=1e-2, atol=1e-2, rtol=1e-2)
    assert check(wrong, x).verdict == "fail"


@dtypes
@oracles
@pytest.mark.parametrize("name", FAULTS)
def test_planted_faults(name, with_reference, dtype):
    fault = FAULTS[name]
    inputs = fault.inputs((3, 4), dtype)
    reference = fault.forward if with_reference else None
    assert gradcheck(kernel(fault.forward, fault.right), inputs, reference=reference)
    assert check(kernel(fault.forward, fault.wrong), inputs, reference=reference).verdict == "fail"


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


@dtypes
@pytest.mark.parametrize("index", [0, 1234, -1])
def test_one_wrong_element_of_a_large_input_is_located(index, dtype):
    x = randn(5000, dtype=dtype).detach().index_fill(0, torch.tensor(index), 0.9).requires_grad_()
    (mismatch,) = check(tampered(torch.sin, zero_at(index)), x).mismatches
    assert mismatch.index == (index % 5000,)


def test_one_wrong_row_of_a_large_product_is_located():
    weight = randn(16, 8, seed=1).detach()
    wrong = tampered(lambda x: x @ weight, lambda g: g * (1 + (torch.arange(300) == 77))[:, None])
    (mismatch,) = check(wrong, randn(300, 16)).mismatches
    assert mismatch.index[0] == 77


def test_a_million_elements_take_at_most_500_calls():
    dtype = torch.float16  # The gradient, 1e-6, is subnormal as well.
    x, calls = randn(10**6, dtype=dtype), []

    def mean(x):
        calls.append(x.dtype)
        return x.mean()

    report = check(scaled(mean, 1 + ERRORS[dtype]), x)
    assert report.verdict == "fail"
    assert report.calls == len(calls) <= 500
    assert set(calls) == {dtype}


def test_five_large_inputs_share_the_500_calls():
    inputs = [randn(2**14, seed=seed) for seed in range(5)]
    assert gradcheck(lambda *xs: sum(x.sin().sum() for x in xs), inputs).calls <= 500


@dtypes
@pytest.mark.parametrize("fn", [torch.sin, lambda x: x.cos().sum()], ids=["sin", "sum"])
def test_an_all_zero_backward_on_1000_elements(fn, dtype):
    assert check(scaled(fn, 0), randn(1000, dtype=dtype)).verdict == "fail"


@dtypes
@pytest.mark.parametrize("fn", [F.relu, F.softshrink], ids=["relu", "softshrink"])
def test_a_gradient_that_leaks_through_a_flat_region(fn, dtype):
    x = torch.tensor([-0.25, -0.125, 1.5, 2.25], dtype=dtype, requires_grad=True)
    assert gradcheck(fn, x)
    assert check(kernel(fn, lambda g, x: [g]), x).verdict == "fail"


@dtypes
@pytest.mark.parametrize("size", [9, 400])
@pytest.mark.parametrize("fn", [torch.floor, torch.sign, torch.frac])
def test_jumps(fn, size, dtype):
    assert gradcheck(fn, randn(size, dtype=dtype))


def test_a_sawtooth_much_finer_than_its_input():
    assert gradcheck(torch.frac, 512 * randn(5))


def test_domain_edges_are_set_aside():
    x = torch.tensor([0.0, 0.3, 0.5, 0.9], requires_grad=True)
    assert gradcheck(torch.sqrt, x).set_aside == 1
    # This one raises outside [0, 1].
    assert gradcheck(F.binary_cross_entropy, (x, torch.zeros(4), None, None, None, "none"))


def test_an_output_whose_shape_depends_on_the_values():
    assert gradcheck(lambda x: x[x > 0].sin(), randn(9))


@pytest.mark.parametrize("size", [6, 400])
def test_only_kinks_is_inconclusive(size):
    report = check(F.relu, torch.zeros(size, requires_grad=True))
    assert report.verdict == "inconclusive"
    assert "kink" in str(report)


@pytest.mark.parametrize("factor", [0, 1, 1.2])
def test_a_slope_below_the_rounding_is_inconclusive(factor):
    fn = scaled(lambda x: 200 + x.sin(), factor)
    with pytest.raises(AssertionError, match="inconclusive"):
        gradcheck(fn, randn(8, dtype=torch.bfloat16))


@pytest.mark.parametrize("size", [20, 2000])
def test_16_bit_arithmetic_inside_a_float32_function_is_not_a_failure(size):
    assert check(lambda x: x + x.bfloat16().sin(), randn(size)).verdict != "fail"


def test_a_feature_narrower_than_the_rounding_is_not_a_failure():
    x = torch.tensor([0.0, 1.0, -2.0], dtype=torch.bfloat16, requires_grad=True)
    assert check(lambda x: 4 + x + torch.tanh(200 * x) / 200, x).verdict != "fail"


@oracles
def test_a_gradient_that_cancels_to_rounding_noise(with_reference):
    def fn(x, shift):
        return (x + shift).softmax(0)

    assert gradcheck(fn, (randn(7), randn(seed=1)), reference=fn if with_reference else None)


def test_ignoring_grad_output_is_not_mistaken_for_rounding_noise():
    saturated = torch.tensor(-4.5, requires_grad=True)
    assert not check(lambda x: Tamper.apply(x.erfc(), torch.ones_like), saturated)


class Scale(torch.nn.Module):
    def __init__(self, detach):
        super().__init__()
        self.detach = detach
        self.gain = torch.nn.Parameter(torch.tensor([0.5, -2.0, 1.25]))
        self.unused = torch.nn.Parameter(torch.ones(2))

    def forward(self, x):
        return x * (self.gain.detach() if self.detach else self.gain)


@pytest.mark.parametrize(
    "reference",
    [None, Scale(False), lambda x, gain, unused: x * gain],
    ids=["none", "module", "fn"],
)
def test_a_parameter_without_a_gradient_is_named(reference):
    assert gradcheck(Scale(False), randn(2, 3), reference=reference)
    with pytest.raises(AssertionError, match="gain: fail: it moves the result but gets no grad"):
        gradcheck(Scale(True), randn(2, 3), reference=reference)


@oracles
def test_nothing_of_the_users_changes(with_reference):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.ELU(inplace=True), torch.nn.BatchNorm1d(2))
    net.register_forward_hook(lambda module, args, y: y + 0 * torch.rand(()))
    x = randn(5, 2)
    x.grad = torch.ones_like(x)
    watched = [x, x.grad, *net.state_dict().values()]
    before, rng = [t.detach().clone() for t in watched], torch.get_rng_state()
    report = gradcheck(net, x, reference=net if with_reference else None)
    assert {"inputs[0]", "1.weight", "1.bias"} <= set(report.checks)
    assert all(map(torch.equal, watched, before))
    assert all(p.grad is None and p.dtype == torch.float32 for p in net.parameters())
    assert torch.equal(torch.get_rng_state(), rng)


@oracles
@pytest.mark.parametrize("order", [1, 2])
def test_fn_always_sees_the_users_dtype_and_layout(order, with_reference):
    x, seen = randn(13, dtype=torch.float16)[1:].view(3, 4).T, set()

    def fn(x):
        seen.add((x.dtype, x.device, x.stride(), x.storage_offset()))
        return x.sin()

    assert gradcheck(fn, x, order=order, reference=torch.sin if with_reference else None)
    assert seen == {(torch.float16, x.device, (1, 4), 1)}


def test_arguments_and_outputs_of_every_kind():
    Pair = namedtuple("Pair", "a b")

    def fn(pair, options, index, power, name):
        assert (type(pair), name, index.dtype) == (Pair, "text", torch.int64)
        y = pair.a[index] ** power * options["gain"]
        return {"y": y, "where": y.argmax(), "z": [torch.fft.rfft(pair.b), None, y.detach()]}

    pair = Pair(randn(4), randn(1, seed=1).expand(3))
    report = gradcheck(fn, (pair, {"gain": randn(seed=2)}, torch.tensor([3, 0]), 2, "text"))
    assert list(report.checks) == ["inputs[0].a", "inputs[0].b", "inputs[1]['gain']"]
    assert "not checked" in str(report)


def test_the_private_pytree_functions_still_do_what_is_needed():
    paths, structure = pytree.tree_flatten_with_path(([1], {"k": 2}))
    assert [pytree.keystr(path) for path, _ in paths] == ["[0][0]", "[1]['k']"]
    assert pytree.tree_leaves(pytree.tree_unflatten([3, 4], structure)) == [3, 4]


def test_a_custom_op():
    @torch.library.custom_op("gradcheck_test::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    with pytest.raises(AssertionError, match="the backward raised RuntimeError"):
        gradcheck(cube, randn(4))
    cube.register_autograd(
        lambda ctx, g: 3 * g * ctx.saved_tensors[0] ** 2,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    assert gradcheck(torch.ops.gradcheck_test.cube, randn(4), order=2)


def test_sparse_gradients():
    torch.manual_seed(0)
    assert gradcheck(torch.nn.Embedding(4, 2, sparse=True), torch.tensor([1, 1, 3]))


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
    ids=["no_grad", "inference_mode", "autocast", "default_device"],
)
@pytest.mark.parametrize("rows", [2, 100])
def test_ambient_modes(context, rows):
    inputs = randn(rows, 3), randn(3, 2, seed=1)
    with context():
        assert gradcheck(torch.mm, inputs)
        assert gradcheck(torch.mm, inputs, reference=torch.mm)
        assert check(scaled(torch.mm, 2), inputs).verdict == "fail"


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


@pytest.mark.parametrize("size", [8, 400])
def test_a_nan_from_the_unused_branch_of_where(size):
    with pytest.raises(AssertionError, match="non-finite where the function is smooth"):
        gradcheck(lambda x: torch.where(x > 0, x.sqrt(), x), randn(size))


def test_a_masked_input_is_set_aside():
    x = torch.tensor([0.5, -math.inf, 1.0, -0.3], requires_grad=True)
    assert gradcheck(lambda x: x.softmax(0), x).set_aside == 1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fn": 3}, TypeError, "fn must be callable"),
        ({"reference": 3}, TypeError, "reference must be callable"),
        ({"order": 3}, ValueError, "order must be 1 or 2"),
        ({"inputs": {"x": randn(3)}}, TypeError, "inputs must be"),
        ({"inputs": randn(3, dtype=torch.complex64)}, TypeError, "view_as_real"),
        ({"inputs": randn(3).to_sparse()}, TypeError, "dense"),
        ({"fn": torch.nn.LazyLinear(2)}, ValueError, "not initialised"),
        ({"reference": torch.sum}, ValueError, "shapes"),
        ({"fn": Scale(False), "reference": lambda x: x}, TypeError, "followed by the 2 parameters"),
        ({"fn": Scale(False), "reference": torch.nn.ReLU()}, ValueError, "parameter 'gain'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        gradcheck(**{"fn": torch.sin, "inputs": randn(3), **arguments})


@dtypes
@pytest.mark.parametrize("name", SMOOTH)
def test_reference_allows_another_order_of_rounding(name, dtype):
    def fused(x):
        return SMOOTH[name](x.double()).to(x.dtype)

    x = randn(20, 31, dtype=dtype)
    assert gradcheck(fused, x, reference=SMOOTH[name])
    assert check(scaled(fused, 1 + ERRORS[dtype]), x, reference=SMOOTH[name]).verdict == "fail"


def test_reference_exposes_both_gradients():
    x = randn(2, 3, dtype=torch.bfloat16)
    report = gradcheck(torch.sin, x, reference=torch.sin)
    (grad_output,), found = report.grad_outputs, report.checks["inputs[0]"]
    assert torch.equal(found.analytic, torch.autograd.grad(x.sin(), x, grad_output)[0].double())
    assert torch.equal(found.expected, grad_output.double() * x.double().cos())


def test_reference_checks_values():
    report = check(lambda x: x.sin() + 1e-3, randn(5), reference=torch.sin)
    assert [mismatch.input for mismatch in report.mismatches] == ["outputs[0]"]


def test_reference_accepts_matching_infinities():
    def mask(x):
        return x.masked_fill(torch.arange(5) > 0, -math.inf)

    assert gradcheck(mask, randn(5), reference=mask)


def test_a_reference_that_has_no_16_bit_kernels():
    def inverse(x):
        return torch.linalg.inv(x.float()).to(x.dtype)

    x = (randn(3, 3) + 3 * torch.eye(3)).bfloat16()
    assert "measured in float32" in str(gradcheck(inverse, x, reference=torch.linalg.inv))


@dtypes
@oracles
def test_order_2(with_reference, dtype):
    x, options = randn(6, dtype=dtype), {"reference": torch.sin if with_reference else None}
    right = gradcheck(kernel(torch.sin, lambda g, x: [g * x.cos()]), x, order=2, **options)
    assert {"inputs[0]", "inputs[0] (order 2)", "grad_outputs[0] (order 2)"} <= set(right.checks)
    for backward in (
        lambda g, x: [g * x.detach().cos()],
        lambda g, x: [g * scaled(torch.cos, 1.3)(x)],
    ):
        wrong = kernel(torch.sin, backward)
        assert gradcheck(wrong, x, **options)
        report = check(wrong, x, order=2, **options)
        assert [mismatch.input for mismatch in report.mismatches] == ["inputs[0] (order 2)"]


def test_order_2_of_a_linear_function():
    assert gradcheck(lambda x: 3 * x, randn(4), order=2)
