import weakref
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from precise.optim import AdamW, _compensate, compensate, wide_state_dict
from training import BF16, F32, assert_same, saved, set_grads, train, weights


class Counting(optim.Optimizer):
    """Counts its steps in each of the places where third-party optimizers do."""

    def __init__(self, params):
        super().__init__(params, {"lr": 1e-3, "count": 0, "tensor": torch.zeros(())})
        self.count = torch.zeros(())

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        self.state.setdefault("count", torch.zeros(())).add_(1)
        for group in self.param_groups:
            group["count"] += 1
            group["tensor"] += 1
            rate = group["lr"] * self.count * self.state["count"] * group["count"] * group["tensor"]
            for param in group["params"]:
                param.sub_(rate * param.grad * getattr(param, "boost", 1))


PLAIN = "ASGD Adadelta Adafactor Adam Adamax Muon NAdam RAdam RMSprop Rprop SGD"
OPTIMIZERS = {name: getattr(optim, name) for name in PLAIN.split()} | {
    "Adagrad": partial(optim.Adagrad, initial_accumulator_value=0.1),
    "SGD-momentum": partial(optim.SGD, momentum=0.9, weight_decay=0.1, foreach=True),
    "AdamW-fused": partial(optim.AdamW, fused=True),
}
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


@pytest.fixture(autouse=True)
def _buckets_of_two(monkeypatch):
    monkeypatch.setattr(_compensate, "_BUCKET", 2 * 6 * 5)


def groups(model):
    return [{"params": model[:3]}, {"params": model[3:], "lr": 3e-3}]


@each_optimizer
def test_the_bits_of_float32_also_after_resuming(make):
    model, wide = weights([BF16, F32, BF16, BF16, BF16]), weights([F32] * 5)
    first, plain = compensate(make(groups(model))), make(groups(wide))
    train(model, first, range(3))
    optimizer = compensate(make(groups(model)))
    optimizer.load_state_dict(saved(first.state_dict()))
    train(model, optimizer, range(3, 6))
    train(wide, plain, range(6))
    assert_same(wide_state_dict(model, optimizer), wide.state_dict())
    for param, twin in zip(model, wide, strict=True):
        state = {k: v for k, v in optimizer.state[param].items() if k != "bfloat16_remainder"}
        assert_same(state, plain.state[twin])
        assert list(state) == list(plain.state[twin])  # Ranks gather their state key by key.


@pytest.mark.filterwarnings("error")
def test_counts_advance_once_a_step():
    model, wide = weights([BF16] * 5), weights([F32] * 5)
    model[1].boost = wide[1].boost = 2
    inner = Counting(model)
    optimizer = compensate(inner)
    train(model, optimizer, range(2))
    optimizer.load_state_dict(saved(optimizer.state_dict()))
    train(model, optimizer, [2])
    train(wide, Counting(wide), range(3))
    assert_same(wide_state_dict(model, optimizer), wide.state_dict())
    assert inner.count == 3


def test_one_bucket_is_wide_at_a_time():
    stand_ins, alive = [], []

    class Spy(optim.SGD):
        def step(self):
            stand_ins.extend(map(weakref.ref, self.param_groups[0]["params"]))
            alive.append(sum(stand_in() is not None for stand_in in stand_ins))

    model = weights([BF16] * 5)
    train(model, compensate(Spy(model)), [0])
    assert alive[-3:] == [2, 2, 1]


@pytest.mark.parametrize("scheduled", ["inner", "outer"])
@pytest.mark.filterwarnings("error")
def test_schedulers(scheduled):
    model, wide = weights([BF16] * 3), weights([F32] * 3)
    inner, plain = optim.SGD(model, momentum=0.9), optim.SGD(wide, momentum=0.9)
    schedule = partial(optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=6)
    scheduler = schedule(inner) if scheduled == "inner" else None
    optimizer = compensate(inner)
    scheduler = scheduler or schedule(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())  # replaces the groups
    train(model, optimizer, range(5), scheduler)
    train(wide, plain, range(5), schedule(plain))
    assert_same(wide_state_dict(model, optimizer), wide.state_dict())


def test_hooks_run_once_a_step():
    model, calls = weights([BF16] * 5), []
    inner = optim.SGD(model)
    inner.register_step_pre_hook(lambda *_: calls.append("own"))
    with register_optimizer_step_pre_hook(lambda *_: calls.append("global")):
        train(model, compensate(inner), [0])
    assert calls == ["global", "own"]


def test_state_from_before_is_widened():
    model = weights([BF16])
    inner = optim.Adam(model)
    train(model, inner, [0])
    expected = inner.state[model[0]]["exp_avg"].float()
    optimizer = compensate(inner)
    assert_same(optimizer.state[model[0]]["exp_avg"], expected)
    train(model, optimizer, [1])
    assert optimizer.state[model[0]]["step"] == 2


def test_a_group_added_later():
    model, wide = weights([BF16] * 2), weights([F32] * 2)
    optimizer = compensate(optim.Adam(model[:1]))
    optimizer.add_param_group({"params": model[1]})
    train(model, optimizer, range(3))
    train(wide, optim.Adam(wide), range(3))
    assert_same(wide_state_dict(model, optimizer), wide.state_dict())


def test_sparse_gradients():
    model = nn.Embedding.from_pretrained(weights([BF16])[0].detach(), freeze=False, sparse=True)
    wide = nn.Embedding.from_pretrained(model.weight.detach().float(), freeze=False, sparse=True)
    optimizer = compensate(optim.SparseAdam(model.parameters()))
    for table, stepper in (model, optimizer), (wide, optim.SparseAdam(wide.parameters())):
        table(torch.tensor([1, 4, 1])).sum().backward()
        stepper.step()
    assert_same(wide_state_dict(model, optimizer), wide.state_dict())


def test_a_step_that_raises_leaves_a_usable_optimizer():
    model = weights([BF16])
    optimizer = compensate(optim.Adam(model))
    set_grads(model, 0)
    model[0].grad = model[0].grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert optimizer.param_groups[0]["params"][0] is model[0]
    assert not optimizer.state


class Clipping(optim.Adam):
    """Adam's weights hardly show the clipping, but its state does."""

    def step(self):
        nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 5)
        super().step()


class Adaptive(optim.SGD):
    """Like Prodigy, it takes a while to act on a sum that it keeps in the group."""

    def step(self):
        group = self.param_groups[0]
        group.setdefault("sum", 0.0)
        group["sum"] += sum(param.grad.sign().abs().sum().item() for param in group["params"])
        group["lr"] = 1e-2 if group["sum"] > 400 else 1e-3
        super().step()


@pytest.mark.parametrize("make", [Clipping, Adaptive])
def test_an_optimizer_that_couples_parameters_gets_them_all(make):
    model, wide = weights([BF16] * 5), weights([F32] * 5)
    optimizer = compensate(make(model))
    with pytest.warns(UserWarning, match="widens all of them at once") as caught:
        train(model, optimizer, range(5))
    train(wide, make(wide), range(5))
    assert_same(wide_state_dict(model, optimizer), wide.state_dict())
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_a_noisy_optimizer_draws_the_numbers_of_its_float32_run():
    class Langevin(optim.SGD):
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.data.add_(torch.randn_like(param) - param.grad, alpha=1e-3)

    model, wide = weights([BF16] * 5), weights([F32] * 5)
    optimizer = compensate(Langevin(model))
    for pair in (model, optimizer), (wide, Langevin(wide)):
        torch.manual_seed(0)
        train(*pair, range(2))
    assert_same(wide_state_dict(model, optimizer), wide.state_dict())


def test_a_large_parameter_in_another_layout():
    model, wide = (weights([dtype], (3, 2**17 + 1)) for dtype in (BF16, F32))
    model[0].data = model[0].data.t().contiguous().t()
    optimizer = compensate(optim.SGD(model, lr=2**-10))
    train(model, optimizer, range(2))
    train(wide, optim.SGD(wide, lr=2**-10), range(2))
    assert_same(wide_state_dict(model, optimizer), wide.state_dict())


def test_what_it_refuses():
    model = weights([BF16])
    with pytest.raises(TypeError, match="cannot serve LBFGS: its step needs a closure"):
        compensate(optim.LBFGS(model))
    with pytest.raises(TypeError, match="takes an instance of"):
        compensate(optim.SGD)
    with pytest.raises(ValueError, match="differentiable=True is not supported"):
        compensate(optim.SGD(model, differentiable=True))
    wrapper = optim.SGD(model)
    wrapper.base = optim.SGD(model)
    with pytest.raises(TypeError, match="wraps another optimizer"):
        compensate(wrapper)


def test_our_own_optimizers_come_back_as_they_are():
    for optimizer in AdamW(weights([BF16])), compensate(optim.SGD(weights([BF16]))):
        assert compensate(optimizer) is optimizer
