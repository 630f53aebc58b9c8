"""What AdamW and compensated optimizers both promise."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.optim.lr_scheduler import ExponentialLR

import precise
from precise.optim import AdamW, compensate, load_wide_state_dict, wide_state_dict
from training import BF16, F16, F32, assert_same, everything, saved, set_grads, train, weights

MIXED = [BF16, F32, F16]
MAKERS = {
    "AdamW": AdamW,
    "AdamW-float32": lambda params: AdamW(params, amsgrad=True, state_dtype=F32),
    "compensated": lambda params: compensate(torch.optim.AdamW(params)),
}
pytestmark = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def trained(make, dtypes=MIXED, steps=3, shape=(6, 5)):
    model = weights(dtypes, shape)
    optimizer = make(model.named_parameters())
    train(model, optimizer, range(steps))
    return model, optimizer


@pytest.mark.parametrize("model_first", [True, False])
@pytest.mark.parametrize("stop", [0, 2])
@pytest.mark.parametrize("used", [0, 1])
def test_a_resumed_run_has_the_same_bits(make, model_first, stop, used):
    states = saved([part.state_dict() for part in trained(make, steps=stop)])
    model, optimizer = trained(make, steps=used)
    for i in (0, 1) if model_first else (1, 0):
        (model, optimizer)[i].load_state_dict(states[i])
    assert_same(optimizer.state_dict()["state"], states[1]["state"])
    train(model, optimizer, range(stop, 5))
    assert_same(everything(model, optimizer), everything(*trained(make, steps=5)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alone(make, clone):
    original = trained(make)
    model, optimizer = clone(original)
    train(model, optimizer, [3, 4])
    optimizer.add_param_group({"params": weights([BF16]).named_parameters()})
    assert_same(everything(model, optimizer), everything(*trained(make, steps=5)))
    assert_same(everything(*original), everything(*trained(make)))


def test_loading_shares_no_memory(make):
    source, target = trained(make), trained(make, steps=0)
    target[1].load_state_dict(source[1].state_dict())
    train(*target, [3])
    assert_same(everything(*source), everything(*trained(make)))


@pytest.mark.parametrize("weights_first", [True, False])
def test_a_float32_run_moves_to_bfloat16(make, weights_first):
    model, optimizer = trained(make, [BF16], steps=0)
    amsgrad = optimizer.defaults["amsgrad"]
    wide, plain = trained(lambda params: torch.optim.AdamW(params, amsgrad=amsgrad), [F32])
    loads = [
        lambda: load_wide_state_dict(model, optimizer, wide.state_dict()),
        lambda: optimizer.load_state_dict(plain.state_dict()),
    ]
    for load in loads[:: 1 if weights_first else -1]:
        load()
    assert_same(wide_state_dict(model, optimizer), wide.state_dict())
    moment = optimizer.state[model[0]]["exp_avg"]
    assert moment.dtype == (BF16 if make is AdamW else F32)
    assert_same(moment, plain.state[wide[0]]["exp_avg"].to(moment.dtype))

    train(model, optimizer, [3])
    train(wide, plain, [3])
    # An update is about lr, and each moment was rounded by at most 2^-8.
    torch.testing.assert_close(
        wide_state_dict(model, optimizer), wide.state_dict(), rtol=2**-22, atol=1e-3 * 2**-7
    )


def test_a_plain_16_bit_run_goes_on(make):
    amsgrad = make(weights([BF16])).defaults["amsgrad"]
    model, plain = trained(lambda params: torch.optim.AdamW(params, amsgrad=amsgrad))
    optimizer = make(model.parameters())
    optimizer.load_state_dict(plain.state_dict())
    train(model, optimizer, [3])
    assert [state["step"] for state in optimizer.state.values()] == [4] * 3
    assert optimizer.state[model[2]]["exp_avg"].dtype == (BF16 if make is AdamW else F32)


def last(**changes):
    return lambda state: state["state"][2].update(changes)


MISFITS = {
    r"groups have \[2\] parameters, but .* \[3\]": lambda s: s["param_groups"][0]["params"].pop(),
    "version 2, and this release reads version 1": lambda s: s["param_groups"][0].update(
        precise_version=2
    ),
    r"groups lack \['betas'\]": lambda s: s["param_groups"][0].pop("betas"),
    r"lacks \['state'\]": lambda s: s.pop("state"),
    r"parameters \[7\], which are in no group": lambda s: s["state"].update({7: {}}),
    "the state of '2' is not a dict": lambda s: s["state"].update({2: [1]}),
    r"exp_avg of '2' .*\(5, 6\)": last(exp_avg=torch.zeros(5, 6)),
    r"float16_remainder of '2' must be a tensor of shape \(6, 5\), but is a NoneType": last(
        float16_remainder=None
    ),
    "float16_remainder of '2' must be torch.int16, but is torch.float16": last(
        float16_remainder=torch.zeros(6, 5).half()
    ),
    "for a torch.bfloat16 parameter, but '2' is torch.float16": last(
        bfloat16_remainder=torch.zeros(6, 5).short()
    ),
    "differentiable=True": lambda s: s["param_groups"][0].update(differentiable=True),
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_state_that_does_not_fit_changes_nothing(make, message):
    state = trained(make, steps=1)[1].state_dict()
    state["param_groups"][0]["lr"] = 5.0
    MISFITS[message](state)
    model, optimizer = trained(make)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state)
    train(model, optimizer, [3])
    assert_same(everything(model, optimizer), everything(*trained(make, steps=4)))


def test_hooks_see_the_whole_state_once(make):
    model, optimizer = trained(make)
    seen = []
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["inside"])
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(len(o.state)))
    optimizer.register_state_dict_post_hook(lambda _, state: {"inside": state})
    optimizer.register_step_post_hook(lambda *_: seen.append("step"))
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, [3])
    assert seen == [3, "step"]


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_overwritten_weights_are_respected(make, dtype):
    model, optimizer = trained(make, [dtype], shape=[400])
    values = torch.tensor([0.0, -0.0, 3.0, -1e-3, torch.finfo(dtype).max]).to(dtype).repeat(80)
    model[0].data.copy_(values)
    optimizer.param_groups[0]["lr"] = 0
    train(model, optimizer, [3])
    assert_same(model[0], values)


def test_pruning_keeps_the_other_weights_updates(make):
    pruned, whole = (trained(make, [BF16], steps=0, shape=[400]) for _ in range(2))
    mask = torch.arange(400) % 2 == 0
    for step in range(5):
        train(*pruned, [step])
        train(*whole, [step])
        with torch.no_grad():
            pruned[0][0].mul_(mask)
    weight = wide_state_dict(*pruned)["0"]
    assert_same(weight[mask], wide_state_dict(*whole)["0"][mask])
    assert (weight[~mask].bfloat16() == 0).all()


@pytest.mark.parametrize("unscale", [False, True])
def test_a_grad_scaler_with_float16_parameters(make, unscale):
    model, optimizer = trained(make, [F16, F32], steps=0)
    model[0].grad_dtype = F32 if unscale else F16
    scaler = torch.amp.GradScaler("cpu", init_scale=2**10)

    def scaled_step(step, factor=1.0):
        set_grads(model, step)
        loss = sum((param * param.grad.clone()).float().sum() for param in model)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        model[0].grad[0, 0] *= factor
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    scaled_step(9, math.nan)
    scaled_step(0)
    before = everything(model, optimizer)
    scaled_step(9, math.inf)
    assert_same(everything(model, optimizer), before)
    assert scaler.get_scale() == 2**8
    scaled_step(1)
    actual, expected = everything(model, optimizer), everything(*trained(make, [F16, F32], 2))
    assert_same([actual[0]["0"], actual[1][0]], [expected[0]["0"], expected[1][0]])
    torch.testing.assert_close(
        actual, expected
    )  # For float32, torch's fused step rounds otherwise.


def test_a_closure_runs_once_with_gradients_on(make):
    model, optimizer = trained(make, steps=0)
    losses = []

    def closure():
        losses.append(sum(param.float().sum() for param in model))
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        assert [optimizer.step(closure)] == losses
    assert len(optimizer.state) == 3


def test_autograd_notices_a_step(make):
    model, optimizer = trained(make, [BF16])
    loss = model[0].square().sum()
    train(model, optimizer, [3])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_compiled_step_has_the_same_bits_and_does_not_recompile(make):
    torch.compiler.reset()
    runs, counter = [trained(make, steps=0) for _ in range(2)], CompileCounter()
    for is_compiled, (model, optimizer) in enumerate(runs):
        scheduler = ExponentialLR(optimizer, 0.5)

        def step(model=model, optimizer=optimizer):
            model[0].grad.mul_(2)
            optimizer.step()

        step = torch.compile(step, backend=counter) if is_compiled else step
        for number in range(4):
            set_grads(model, number)
            step()
            scheduler.step()
    assert_same(everything(*runs[0]), everything(*runs[1]))
    assert counter.frame_count == 1


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_a_cast_after_training_is_refused(make, dtype):
    model, optimizer = trained(make, [BF16])
    with pytest.raises(RuntimeError, match=f"'0' was torch.bfloat16 .* is now {dtype}"):
        train(model.to(dtype), optimizer, [3])


def test_a_cast_before_the_first_step_is_fine(make):
    model, optimizer = trained(make, [F32], steps=0)
    train(model.bfloat16(), optimizer, range(3))
    assert_same(everything(model, optimizer), everything(*trained(make, [BF16])))


def test_pinned_parameters_stay_wide(make):
    model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3))
    precise.pin(model[1])
    optimizer = make(model.bfloat16().parameters())
    train(model, optimizer, [0])
    assert optimizer.state[model[1].weight]["exp_avg"].dtype == model[1].weight.dtype == F32
    assert (model[1].weight != 1).all()


def test_empty_and_0d_parameters(make):
    for shape in (), (0, 3):
        model, optimizer = trained(make, shape=shape)
        optimizer.load_state_dict(saved(optimizer.state_dict()))
        train(model, optimizer, [3])
        assert_same(everything(model, optimizer), everything(*trained(make, steps=4, shape=shape)))
