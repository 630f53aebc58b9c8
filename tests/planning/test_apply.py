"""What a model can still do once a plan is applied."""

import copy
import dataclasses
import gc
import inspect
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import precise
from planning.toys import (
    BF16,
    F16,
    Attending,
    Function,
    Residual,
    SharedMean,
    applied,
    inputs,
    l2,
)
from precise.planning._steps import Step

(X,) = inputs(1, seed=1)


def by_hand(*steps, dtype=F16):
    return precise.Plan(dtype=dtype, steps=list(steps))


@pytest.fixture(scope="module")
def every_kind():
    """A model, and a plan with each kind of step."""
    torch.manual_seed(0)
    model = nn.Sequential(Residual(1.0, "einsum"), nn.Linear(32, 32), Attending(), nn.Linear(32, 8))
    plan = by_hand(
        Step("input", "input"),
        Step("pin", "0.norm.weight"),
        Step("compute", "0.blocks.0", op="gelu"),
        Step("scale", "0.blocks.0.down", exponents=(-2,)),
        Step("widen", "0.blocks.1.up"),
        Step("operands", "0.blocks.1.down"),
        Step("round", "1"),
        Step("narrow", "2"),
        Step("result", "2.layer.self_attn", product=2),
        Step("offset", "3", tensor="3.weight", values=torch.full((8,), 1e-4)),
    )
    return model.eval(), plan


def test_the_model_stays_what_it_is(every_kind):
    original, plan = every_kind
    model = copy.deepcopy(original)
    parameters = list(model.parameters())
    assert plan.apply(model) is model
    assert [type(m) for m in model.modules()] == [type(m) for m in original.modules()]
    assert list(model.state_dict()) == list(original.state_dict())
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert inspect.signature(model.forward) == inspect.signature(original.forward)
    for dtype in (torch.float32, F16, BF16):
        assert l2(model(X.to(dtype)), original(X.to(dtype).float())) < 0.01


def test_applying_twice_is_harmless(every_kind):
    model, plan = every_kind
    once = applied(plan, model)
    assert torch.equal(applied(plan, once)(X), once(X))


def test_no_steps_give_the_plain_cast():
    model = Residual(1.0)
    assert torch.equal(applied(by_hand(), model)(X), model.half()(X.half()))


def test_gradients(every_kind):
    model, plan = every_kind
    exact, planned = copy.deepcopy(model), applied(plan, model)
    for version in (exact, planned):
        version(X).square().sum().backward()
    assert all(p.grad.dtype == p.dtype for p in planned.parameters())
    flat = [torch.cat([p.grad.float().flatten() for p in m.parameters()]) for m in (planned, exact)]
    assert l2(*flat) < 0.02


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model = Function(lambda x, body: checkpoint(body, x, use_reentrant=reentrant), Residual())
    plain = Function(lambda x, body: body(x), model.part0)
    plan = precise.plan(plain, inputs(), F16)
    gradients = []
    for version in (model, plain):
        x = X.clone().requires_grad_()
        applied(plan, version)(x)[..., 0].sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_has_the_steps_and_its_own_weights(every_kind, duplicate):
    model = applied(*every_kind[::-1])
    other, expected = duplicate(model), model(X)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(other(X), expected)


def test_compile(every_kind):
    model = applied(*every_kind[::-1])
    with torch.no_grad():
        assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(X), model(X))


@torch.no_grad()
def test_compiled_attention_keeps_its_masks():
    padding, future = torch.arange(8) > torch.tensor([[5], [7]]), torch.ones(8, 8).triu(1).bool()

    def forward(x, attend):
        padded = attend(x, x, x, key_padding_mask=padding)[0]
        return padded, *attend(x, x, x, key_padding_mask=padding, attn_mask=future)

    model = Function(forward, nn.MultiheadAttention(32, 4, batch_first=True)).eval()
    by_hand(Step("result", "part0")).apply(model)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(X), model(X), rtol=0, atol=0)


def test_export(every_kind):
    model = applied(*every_kind[::-1])
    assert torch.equal(torch.export.export(model, (X,)).module()(X), model(X))


def test_the_model_is_freed_at_once(every_kind):
    model = applied(*every_kind[::-1])
    model(X)
    gc.disable()
    try:
        weight = weakref.ref(model[1].weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_an_exception_leaves_no_mode_behind(every_kind):
    with pytest.raises(RuntimeError):
        applied(*every_kind[::-1])(X[..., :5])
    assert not torch.overrides.has_torch_function((X,))


@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_loads_into_a_meta_model(every_kind, assign):
    model, plan = every_kind
    empty = plan.apply(copy.deepcopy(model).to("meta"))
    if not assign:
        empty.to_empty(device="cpu")
    empty.load_state_dict(model.state_dict(), assign=assign)
    expected = applied(plan, model)
    assert [p.dtype for p in empty.parameters()] == [p.dtype for p in expected.parameters()]
    assert torch.equal(empty(X), expected(X))


def test_a_tied_weight_is_kept_for_all_its_owners():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight = model[0].weight
    exact = model[0].weight.clone()
    by_hand(Step("pin", "1.weight")).apply(model)
    assert model[0].weight is model[1].weight
    assert torch.equal(model[0].weight, exact)
    assert model(X).dtype == F16


def test_running_statistics_are_still_updated():
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(8))
    planned = applied(by_hand(Step("result", "0")), model)
    model(X), planned(X)
    torch.testing.assert_close(planned[1].running_var, model[1].running_var.half())


def test_a_float32_mask_meets_16_bit_attention():
    mask = torch.zeros(8, 8)
    mask[0] = torch.finfo(torch.float32).min
    model = Function(lambda x: F.scaled_dot_product_attention(x, x, x, attn_mask=mask))
    assert l2(applied(by_hand(), model)(X)[:, 1:], model(X)[:, 1:]) < 2e-3
    assert applied(by_hand(), model)(X).isfinite().all()


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (Step("result", "blocks.7.up"), "blocks.7.up"),
        (Step("pin", "norm.gain"), "norm.gain"),
        (Step("input", "pixels"), "pixels"),
        (Step("offset", "blocks.0.up", tensor="blocks.0.up.weight", values=torch.ones(5)), "up.w"),
    ],
)
def test_a_step_that_does_not_fit_is_refused_by_name(step, name):
    model = Residual()
    before = model(X)
    with pytest.raises(ValueError, match=f"does not fit Residual.*{name}"):
        by_hand(Step("widen", "norm"), step).apply(model)
    assert torch.equal(model(X), before)
    assert precise.pinned(model) == {}


@pytest.mark.parametrize("other", [{"depth": 3}, {"width": 16}])
def test_a_model_of_another_size_is_refused(other):
    plan = precise.plan(Residual(), inputs(1), F16, budget=0)
    with pytest.raises(ValueError, match=r"blocks\.\*\.norm\.weight has \d+ elements, not 64"):
        plan.apply(Residual(**other))


def test_offsets_for_other_weights_give_a_warning():
    model = SharedMean()
    plan = precise.plan(model, inputs(2, (64, 256)), BF16, metric="kl")
    model.head.weight.data[7, 3] += 0.1
    with pytest.warns(UserWarning, match=r"other weights than those in head\.weight"):
        plan.apply(model)


def test_a_pin_that_comes_too_late_gives_a_warning():
    plan = dataclasses.replace(by_hand(Step("pin", "norm.weight")), from_float32=True)
    with pytest.warns(UserWarning, match=r"norm\.weight .* rounded to 16 bits already"):
        plan.apply(Residual().half())


@pytest.mark.parametrize("equation", ["bri,oi", "b r i, i o -> o b r", "...i,...i->...", "bri,ri"])
def test_einsums_keep_their_meaning(equation):
    shape = (8, 32) if "o" not in equation else (32, 32)
    model = Function(lambda x, w: torch.einsum(equation, [x, w]), torch.randn(shape).half().float())
    found, exact = applied(by_hand(Step("result", "")), model)(X), model(X.half().float())
    assert (found.dtype, found.shape) == (torch.float32, exact.shape)
    assert l2(found, exact) < torch.finfo(F16).eps / 2
