import pytest
import torch
from torch import nn

from precise._core import autocast
from precise._core.batches import arguments, call, copy_inputs
from precise._core.progress import progress
from precise._core.trial import Transaction, Trial


class Cache:
    def __init__(self):
        self.keys = [torch.zeros(2)]


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(4, 3, max_norm=0.1), nn.BatchNorm1d(3)
        self.lazy = nn.LazyLinear(2)
        self.register_buffer("sparse", torch.eye(2).to_sparse())
        self.register_buffer("empty", None)
        self.register_buffer("doomed", torch.ones(1))
        self.log, self.cache = {"calls": []}, Cache()

    def forward(self, ids):
        self.sparse.mul_(2)
        self.empty = torch.rand(1)
        self.register_buffer("made", torch.ones(1))
        del self.doomed
        self.log["calls"].append(1)
        self.cache.keys[0].add_(1)
        return self.lazy(self.norm(self.embed(ids)))


@pytest.mark.parametrize("copy_bytes", [0, 2**20])
@pytest.mark.parametrize("inference", [False, True])
def test_a_trial_puts_everything_back(copy_bytes, inference):
    model = Restless()
    weight, state = model.embed.weight.detach().clone(), torch.get_rng_state()
    with torch.inference_mode(inference), Trial(model, copy_bytes=copy_bytes) as trial:
        first = model(torch.arange(4))
        trial.reset()
        assert torch.equal(model(torch.arange(4)), first)
        model.eval().half()
    assert torch.equal(model.embed.weight, weight)
    assert torch.equal(model.sparse.to_dense(), torch.eye(2))
    assert torch.equal(torch.get_rng_state(), state)
    assert list(model._buffers) == ["sparse", "empty", "doomed"]
    assert (model.empty, model.log, model.training) == (None, {"calls": []}, True)
    assert not model.norm.running_mean.any()
    assert not model.cache.keys[0].any()
    assert type(model.lazy) is nn.LazyLinear
    assert model.lazy.has_uninitialized_params()
    assert model(torch.arange(4)).shape == (4, 2)


def test_a_trial_puts_back_slots():
    class Slotted:
        __slots__ = ("count", "unset")

    value = Slotted()
    value.count = 0
    with Trial([value]):
        value.count = value.unset = 1
    assert (value.count, hasattr(value, "unset")) == (0, False)


def test_a_trial_copies_no_large_parameter_that_is_only_read(monkeypatch):
    model = nn.Linear(64, 64)
    monkeypatch.setattr(torch.UntypedStorage, "clone", lambda _: pytest.fail("copied"))
    with Trial(model, copy_bytes=0):
        model(torch.ones(64))


def test_a_pending_backward_and_old_gradients_survive_a_trial():
    model = nn.Linear(2, 1)
    model.bias.grad = torch.ones(1)
    x = torch.ones(1, 2, requires_grad=True)
    loss = model(x).sum()
    with Trial(model, grad=True):
        model(x.detach()).sum().backward()
        model.weight.detach().zero_()
    loss.backward()
    assert torch.equal(x.grad, model.weight)
    assert model.bias.grad.item() == 2


def test_a_trial_leaves_no_detached_weight_in_autocasts_cache():
    model = nn.Linear(2, 1)
    with torch.autocast("cpu"):
        with Trial(model):
            model(torch.ones(2))
        assert model(torch.ones(2)).requires_grad
        with autocast.off():
            assert autocast.enabled() == {}
        assert autocast.enabled() == {"cpu": torch.bfloat16}


@pytest.mark.parametrize("fails", [False, True])
def test_a_transaction_writes_all_or_nothing(fails):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    model(torch.ones(2)).sum().backward()
    bias = model[0].bias.detach().clone()
    try:
        with Transaction(model) as transaction, torch.no_grad():
            transaction.before_write(model[0].bias)
            model[0].bias.zero_()
            model.half()[1] = nn.Tanh()
            if fails:
                raise KeyboardInterrupt
    except KeyboardInterrupt:
        pass
    assert torch.equal(model[0].bias, bias if fails else torch.zeros(2))
    assert model[0].bias.grad.dtype == (torch.float32 if fails else torch.float16)
    assert isinstance(model[1], nn.ReLU if fails else nn.Tanh)


@pytest.mark.parametrize(
    "wrap", [lambda m: m, nn.DataParallel, lambda m: torch.compile(m, backend="eager")]
)
def test_labels_are_left_out_of_a_batch(wrap):
    x = torch.ones(2)
    assert arguments(wrap(nn.Linear(2, 2)), [x, "labels"]) == ((x,), {})


def test_copies_keep_layout_overlap_and_identity():
    base = torch.randn(4, 8)
    inputs = [base[:, 1:4], base, base, torch.ones(1).expand(10**6), base.requires_grad_() * 2]
    copies = copy_inputs(inputs)
    for copy, original in zip(copies, inputs, strict=True):
        assert torch.equal(copy, original)
        assert copy.stride() == original.stride()
        assert (copy.requires_grad, copy.is_leaf) == (original.requires_grad, original.is_leaf)
    assert copies[1] is copies[2]
    assert copies[3].untyped_storage().nbytes() == 4
    copies[4].mul_(2).sum().backward()
    copies[0].detach().zero_()
    assert not copies[1][:, 1:4].any()
    assert base.all()
    assert base.grad is None


def test_a_call_changes_nothing_in_its_batch():
    class Greedy(nn.Module):
        def forward(self, x, notes, cache):
            notes.append(x.zero_())
            cache.keys.append(x)

    batch = {"x": torch.ones(1), "notes": [], "cache": Cache()}
    call(Greedy(), batch)
    assert (batch["x"].item(), batch["notes"], len(batch["cache"].keys)) == (1, [], 1)


def test_progress_writes_nothing_to_a_log(capsys, monkeypatch):
    monkeypatch.setattr("precise._core.progress._DELAY", 0)
    with progress("work", range(3)) as bar:
        assert list(bar) == [0, 1, 2]
    assert capsys.readouterr().err == ""
