"""How the function is called, and what is left of that afterwards."""

import dataclasses
import functools
import random
from collections import namedtuple

import pytest
import torch

from precise.testing import gradcheck
from testing.functions import (
    Scale,
    check,
    oracles,
    randn,
    scaled,
)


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
@pytest.mark.parametrize("rows", [2, pytest.param(100, marks=pytest.mark.slow)])
def test_ambient_modes(context, rows):
    inputs = randn(rows, 3), randn(3, 2, seed=1)
    with context():
        assert gradcheck(torch.mm, inputs)
        assert gradcheck(torch.mm, inputs, reference=torch.mm)
        assert check(scaled(torch.mm, 2), inputs).verdict == "fail"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fn": 3}, TypeError, "fn must be callable"),
        ({"reference": 3}, TypeError, "reference must be callable"),
        ({"skip": ["strides"]}, ValueError, "'strides', but the rules are 'keeps_inputs', "),
        ({"skip": None}, TypeError, "skip must be"),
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


@dataclasses.dataclass(frozen=True)
class Box:
    x: torch.Tensor


class Attributes(dict):
    x = property(lambda self: self["x"])


@oracles
@pytest.mark.parametrize(("box", "name"), [(Box, "inputs[1].x"), (Attributes, "inputs[1]['x']")])
def test_tensors_in_any_container_are_checked(box, name, with_reference):
    def fn(a, held, factor=1):
        assert type(held) is box
        return box(x=a * scaled(torch.sin, factor)(held.x))

    inputs, reference = (randn(3), box(x=randn(3, seed=1))), fn if with_reference else None
    assert name in gradcheck(fn, inputs, reference=reference).checks
    report = check(functools.partial(fn, factor=-7), inputs, reference=reference)
    assert [(m.input, m.pattern) for m in report.mismatches] == [(name, "constant factor -7")]


class Untidy(torch.nn.Linear):
    """Leaves every kind of trace that its result does not depend on."""

    def __init__(self, interrupt_at):
        super().__init__(2, 2)
        self.seen, self.total, self.interrupt_at = [], torch.zeros(()), interrupt_at

    def forward(self, x):
        self.seen.append(random.random())
        self.total += torch.rand(())
        self.last = x
        if len(self.seen) == self.interrupt_at:
            raise KeyboardInterrupt
        return super().forward(x)


@pytest.mark.parametrize("interrupt_at", [None, 1, 5, 40])
@pytest.mark.parametrize(
    "reach",
    [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x), lambda m: functools.partial(m)],
    ids=["module", "method", "closure", "partial"],
)
def test_a_module_is_put_back_however_it_is_reached(reach, interrupt_at):
    module = Untidy(interrupt_at)
    weight, python, generator = module.weight, random.getstate(), torch.get_rng_state()
    with torch.no_grad():
        if interrupt_at is None:
            assert gradcheck(reach(module), randn(2))
        else:
            with pytest.raises(KeyboardInterrupt):
                gradcheck(reach(module), randn(2))
        assert not torch.is_grad_enabled()
    assert (module.seen, float(module.total), hasattr(module, "last")) == ([], 0, False)
    assert module.weight is weight
    assert random.getstate() == python
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrapper", ["DataParallel", "trace"])
def test_wrapped_modules(wrapper):
    layer, x = torch.nn.Linear(2, 1), randn(2)
    if wrapper == "trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    if wrapper == "DataParallel" and torch.cuda.is_available():
        pytest.skip("it would move the layer to a GPU")
    wrapped = torch.jit.trace(layer, x) if wrapper == "trace" else torch.nn.DataParallel(layer)
    assert [found.resolved for found in gradcheck(wrapped, x).checks.values()] == [2, 2, 1]


def test_a_compiled_function_that_has_trained_is_checked_as_compiled():
    def fn(x):
        return x.sin().exp().cos() * (1 if torch.compiler.is_compiling() else 2)

    compiled, x = torch.compile(fn, backend="aot_eager"), randn(3)
    compiled(x).sum().backward()
    assert gradcheck(compiled, x, reference=lambda x: x.sin().exp().cos())
