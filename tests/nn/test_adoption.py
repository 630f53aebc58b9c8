"""`replace_activations` and `calibrate`."""

import contextlib
import copy
import math
import re
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import precise
from precise.nn import SReLU, _sample, calibrate, replace_activations

pytestmark = pytest.mark.filterwarnings("error:replace_activations", "error:calibrate")


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def shapes(model):
    return [module.normalized_shape for module in model.modules() if isinstance(module, SReLU)]


def replaced(model, x, **options):
    """A converted copy, which must give the very same output."""
    new = replace_activations(copy.deepcopy(model), x, **options)
    assert_equal(new(x.clone()), model(x.clone()))
    return new


class Custom(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.function(self, x)


class Residual(nn.Module):
    """Calls one in-place ReLU after every convolution. Names are as in ResNet checkpoints."""

    def __init__(self, widths, kernels, stride=1):
        super().__init__()
        self.depth = len(kernels)
        for i, kernel in enumerate(kernels, 1):
            options = {"stride": stride if i == 1 else 1, "padding": kernel // 2, "bias": False}
            self.add_module(f"conv{i}", nn.Conv2d(widths[i - 1], widths[i], kernel, **options))
            self.add_module(f"bn{i}", nn.BatchNorm2d(widths[i]))
        self.relu = nn.ReLU(inplace=True)
        self.downsample = nn.Identity()
        if widths[0] != widths[-1]:
            projection = nn.Conv2d(widths[0], widths[-1], 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(widths[-1]))

    def forward(self, x):
        shortcut = self.downsample(x)
        for i in range(1, self.depth + 1):
            x = getattr(self, f"bn{i}")(getattr(self, f"conv{i}")(x))
            if i == self.depth:
                x += shortcut
            x = self.relu(x)
        return x


def resnet18():
    stem = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
    layers = OrderedDict(conv1=stem, bn1=nn.BatchNorm2d(64), relu=nn.ReLU(inplace=True))
    layers["maxpool"] = nn.MaxPool2d(3, 2, 1)
    for i, (before, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        first = Residual([before, width, width], [3, 3], stride=width // before)
        layers[f"layer{i}"] = nn.Sequential(first, Residual([width] * 3, [3, 3]))
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, 1000))
    return nn.Sequential(layers)


@pytest.mark.models
def test_pretrained_resnet18_gives_the_same_logits():
    hub = pytest.importorskip("huggingface_hub")
    safetensors = pytest.importorskip("safetensors.torch")
    datasets = pytest.importorskip("sklearn.datasets")
    file = hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model = resnet18().eval()
    model.load_state_dict(safetensors.load_file(file))
    photos = torch.tensor(np.stack(datasets.load_sample_images().images))
    x = (photos[:, ::3, ::3].permute(0, 3, 1, 2) / 255 - 0.45) / 0.225
    with torch.no_grad():
        expected = model(x)
        replace_activations(model, torch.zeros(1, 3, 32, 32))
        assert [shape[0] for shape in shapes(model)] == [64, 64, 64, 128, 128, 256, 256, 512, 512]
        assert_equal(model(x), expected)
        # t + (x - t) rounds twice, by 2^-24 of x each, in each of 17 layers.
        logits = calibrate(model, [x])(x)
        assert (logits - expected).norm() < 34 * 2**-24 * expected.norm()


@settings(max_examples=40)
@given(
    kind=st.sampled_from(["relu", "leaky", "prelu", "channel_prelu"]),
    slope=st.floats(-2, 2, width=32),
    shape=st.lists(st.integers(1, 4), min_size=2, max_size=5),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    scale=st.sampled_from([1e-3, 1, 1e3]),
)
def test_same_values_and_input_gradients(kind, slope, shape, dtype, scale):
    torch.manual_seed(0)
    old = {
        "relu": nn.ReLU(),
        "leaky": nn.LeakyReLU(slope),
        "prelu": nn.PReLU(init=slope, dtype=dtype),
        "channel_prelu": nn.PReLU(shape[1], dtype=dtype),
    }[kind]
    if kind == "channel_prelu":
        nn.init.normal_(old.weight)
    x = (scale * torch.randn(shape, dtype=torch.float64)).to(dtype)
    x.view(-1)[0] = 0
    new = replaced(old, x.requires_grad_())
    assert new.alpha_l.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    assert_equal(*(torch.autograd.grad(module(x).sum(), x) for module in (new, old)))


def test_one_module_at_several_widths(device):
    x = torch.randn(2, 8, 5, 5, device=device)
    assert shapes(replaced(Residual([8, 2, 2, 8], [1, 3, 1]).to(device), x)) == [(1,)]
    assert shapes(replaced(Residual([8, 8, 8], [3, 3]).to(device), x)) == [(8, 1, 1)]


def test_one_module_under_several_names_stays_one():
    relu = nn.ReLU()
    model = replaced(nn.Sequential(relu, nn.Linear(3, 4), relu), torch.randn(2, 3))
    assert model[0] is model[2]
    assert shapes(model) == [(1,)]


@pytest.mark.parametrize(
    ("layers", "x_shape", "expected"),
    [
        ([nn.Linear(4, 4)], (4, 4, 4), (4,)),
        ([nn.Linear(4, 6), nn.LayerNorm(6)], (2, 3, 5, 4), (6,)),
        ([nn.Linear(4, 6)], (4,), (6,)),
        ([nn.Conv1d(4, 4, 1)], (4, 4, 4), (4, 1)),
        ([nn.Conv2d(2, 3, 1), nn.MaxPool2d(2)], (2, 4, 4), (3, 1, 1)),
        ([nn.BatchNorm1d(3)], (2, 3, 4), (3, 1)),
        ([nn.Conv2d(2, 3, 1), nn.Flatten()], (2, 2, 2, 2), (12,)),
        ([nn.Linear(4, 6), Custom(lambda _, x: x.mT)], (2, 3, 4), (1,)),
        ([], (2, 3, 4, 5), (3, 1, 1)),
        ([], (2, 3, 4), (1,)),
        ([], (), (1,)),
    ],
)
def test_channels_follow_the_layer_before(layers, x_shape, expected):
    assert shapes(replaced(nn.Sequential(*layers, nn.ReLU()), torch.randn(x_shape))) == [expected]


def test_dim_overrides_all_but_prelus_own_channels():
    model = nn.Sequential(nn.ReLU(), nn.PReLU(3))
    assert shapes(replaced(model, torch.randn(2, 3, 4), dim=-1)) == [(4,), (3, 1)]


def test_all_four_parameters_learn():
    x = 2 * torch.randn(64, 3)
    module = replace_activations(nn.ReLU(), x)
    before = copy.deepcopy(module)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for _ in range(2):  # The right threshold matters once the right slope has left 1.
        (module(x) - x.tanh()).square().mean().backward()
        optimizer.step()
    assert all(
        (a != b).all() for a, b in zip(module.parameters(), before.parameters(), strict=True)
    )


@pytest.mark.parametrize("training", [False, True])
def test_transformer_encoder_uses_the_new_modules_in_inference(training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0, activation=nn.ReLU(), batch_first=True)
    model = nn.TransformerEncoder(layer, 2).train(training)
    inputs = {"src": torch.randn(2, 3, 8), "src_key_padding_mask": torch.arange(6).view(2, 3) > 4}
    assert shapes(replace_activations(model, inputs)) == [(16,), (16,)]
    assert {module.training for module in model.modules()} == {training}
    nn.init.ones_(model.layers[0].activation.alpha_l)
    expected = model.train()(**inputs)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(**inputs), expected)


class ClippedReLU(nn.ReLU):
    def forward(self, x):
        return x.clamp(0, 0.5)


def hooked(kind="forward"):
    relu = nn.ReLU()
    getattr(relu, f"register_{kind}_hook")(lambda *args: None)
    return relu


@pytest.mark.parametrize(
    ("activation", "function", "reason"),
    [
        (nn.ReLU(True), lambda m, x: (m.act(x), x)[1], "in place"),
        (nn.LeakyReLU(0.5, True), lambda m, x: x + 2 * m.act(x), "in place"),
        (nn.ReLU(), lambda m, x: m.act(x.masked_fill(x < 0, -math.inf)), "-inf"),
        (nn.ReLU(), lambda m, x: x, "did not reach it"),
        (nn.ReLU(), lambda m, x: m.act(x.long()) + x, "not floating-point"),
        (nn.ReLU(), lambda m, x: (m.act(x.to("meta")), m.act(x))[1], "several devices"),
        (nn.PReLU(3), lambda m, x: m.act(x) + m.act(x[..., None])[..., 0], "several ranks"),
        (ClippedReLU(), lambda m, x: m.act(x), "ClippedReLU has a forward of its own"),
        (hooked(), lambda m, x: m.act(x), "hooks"),
        (hooked("full_backward"), lambda m, x: m.act(x), "hooks"),
        (hooked("full_backward_pre"), lambda m, x: m.act(x), "hooks"),
        (precise.widen(nn.ReLU()), lambda m, x: m.act(x), "forward has been replaced"),
        (weight_norm(nn.PReLU(3)), lambda m, x: m.act(x), "(hooks|no place for)"),
    ],
)
def test_what_cannot_be_replaced_stays(activation, function, reason):
    model = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), Custom(function, act=activation))
    with pytest.warns(UserWarning, match=rf"as they are:\n  1\.act: [^\n]*{reason}[^\n]*$"):
        new = replaced(model, torch.randn(8, 3))
    assert [type(new[0]), type(new[1].act)] == [SReLU, type(activation)]


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda m, x: x + m.a(x) + m.b(-x), "a"),
        (lambda m, x: m.b(m.a(x)) + x[:, 1:2], "ab"),
        (lambda m, x: m.a(x) * 2 + m.b(x), "ab"),
        (lambda m, x: (m.a(x[:, :2]), m.b(-x), x[:, 1:])[2], "a"),
        (lambda m, x: m.a(x[:, :2]) + m.b(x[:, 2:]), ""),
        (lambda m, x: m.b(m.a(x)) + torch.ones_like(x) + x.new_ones(x.T.shape).T, ""),
    ],
)
def test_reliance_on_in_place_is_seen_whatever_the_example(function, left):
    old = Custom(function, a=nn.LeakyReLU(0.5, True), b=nn.LeakyReLU(0.25, True))
    with pytest.warns(UserWarning, match="in place") if left else contextlib.nullcontext():
        new = replace_activations(copy.deepcopy(old), torch.zeros(2, 4))
    assert "".join(name for name, m in new.named_children() if not isinstance(m, SReLU)) == left
    x = torch.randn(8, 4)
    with torch.no_grad():
        assert_equal(new(x.clone()), old(x.clone()))


def test_reliance_on_in_place_that_no_op_shows():
    model = Custom(lambda m, x: torch.tensor((m.act(x), x.tolist())[1]), act=nn.ReLU(True))
    with pytest.warns(UserWarning, match="in place"):
        replaced(model, -torch.ones(2))


def test_the_number_of_runs_does_not_grow_with_the_activations():
    runs = []
    blocks = [Custom(lambda m, x: x + m.act(x), act=nn.ReLU(True)) for _ in range(20)]
    model = nn.Sequential(Custom(lambda m, x: runs.append(1) or x), *blocks)
    with pytest.warns(UserWarning, match="in place"):
        replace_activations(model, torch.randn(2, 3))
    assert len(runs) == 3


def test_a_prelu_stays_frozen_pinned_or_tied():
    model = nn.Sequential(nn.PReLU().requires_grad_(False), precise.pin(nn.PReLU()))
    model.extend([nn.PReLU(), nn.PReLU()])
    model[3].weight = model[2].weight
    with pytest.warns(UserWarning, match="2: it shares its slope"):
        new = replaced(model, torch.randn(2, 3))
    assert [p.requires_grad for p in new[:2].parameters()] == [False] * 4 + [True] * 4
    assert {name[0] for name in precise.pinned(new)} == {"1"}


def test_fx_sees_the_same_nodes_after_the_swap():
    """torchvision's feature extractor picks nodes by these names."""

    def nodes(model):
        return [(node.op, node.name) for node in torch.fx.symbolic_trace(model).graph.nodes]

    old, x = nn.Sequential(Residual([3, 3, 3], [3, 3])).eval(), torch.randn(2, 3, 4, 4)
    new = replaced(old, x)
    assert nodes(new) == nodes(old)
    assert_equal(torch.fx.symbolic_trace(new)(x), old(x))


@pytest.mark.models
@pytest.mark.parametrize("tool", ["replace_activations", "calibrate"])
def test_dynamic_rope_is_as_it_was_after_a_long_example(tool):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        **{"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32, "hidden_act": "relu"},
        **{"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5},
        max_position_embeddings=16,
        rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0},
    )
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(32, (1, 128))
    expected = copy.deepcopy(model)(ids).logits
    if tool == "calibrate":
        calibrate(replace_activations(model, ids[:, :4]), [ids])
    else:
        replace_activations(model, ids)
    torch.testing.assert_close(model(ids).logits, expected)


def test_minus_infinity_is_no_obstacle_to_a_leaky_slope():
    assert shapes(replaced(nn.LeakyReLU(), torch.tensor([-math.inf, math.inf, math.nan]))) == [(1,)]


def test_nothing_to_replace():
    with pytest.warns(UserWarning, match=r"F\.relu cannot be replaced"):
        replace_activations(nn.Linear(2, 2), torch.randn(2))


def test_replaces_on_the_meta_device():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 3), nn.LeakyReLU(0.5), nn.PReLU(3))
        replace_activations(model, torch.empty(4, 2))
    assert shapes(model) == [(3,), (3,)]
    assert all(parameter.is_meta for parameter in model.parameters())
    for module, slope in zip(model.to_empty(device="cpu")[1:], [0.5, 0.25], strict=True):
        module.reset_parameters()
        assert module(torch.tensor([-1.0, 0.5, 3])).tolist() == [-slope, 0.5, 3]


def test_replaces_in_a_lazy_model():
    model = nn.Sequential(nn.LazyConv1d(3, 1), nn.LazyBatchNorm1d(), nn.ReLU(inplace=True))
    assert shapes(replace_activations(model, torch.randn(4, 2, 5))) == [(3, 1)]


def stateful_model():
    layers = (
        nn.ReLU(inplace=True),
        nn.BatchNorm1d(3),
        nn.Dropout(),
        SReLU(3),
        nn.Linear(3, 2).eval(),
    )
    return nn.Sequential(*layers)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("tool", [replace_activations, calibrate])
def test_nothing_else_changes(tool, fails):
    model, x = stateful_model(), torch.randn(8, 3)
    batches = [x, torch.randn(8, 4)] if fails else [x]
    inputs = batches if tool is calibrate else batches[-1]

    def state():
        tensors = copy.deepcopy(model.state_dict())
        changing = (
            [] if fails else [name for name in tensors if re.match(r"0\.|3\.threshold_r", name)]
        )
        return (
            {name: tensor for name, tensor in tensors.items() if name not in changing},
            [
                (m.training, len(m._forward_hooks), len(m._forward_pre_hooks))
                for m in model.modules()
            ],
            [x.clone(), torch.get_rng_state(), torch.backends.mha.get_fastpath_enabled()],
        )

    before = state()
    if fails:
        with pytest.raises(RuntimeError, match="running_mean"):
            tool(model, inputs)
    else:
        assert tool(model, inputs) is model
    assert_equal(state(), before)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, x: replace_activations(torch.relu, x), TypeError, "must be a Module"),
        (lambda m, x: replace_activations(m, x, dim=1.0), TypeError, "dim must be an int"),
        (lambda m, x: replace_activations(m, x, dim=2), ValueError, r"of 0 has shape \(8, 3\)"),
        (lambda m, x: calibrate(torch.relu, [x]), TypeError, "must be a Module"),
        (lambda m, x: calibrate(m, x), TypeError, r"pass \[batch\]"),
        (lambda m, x: calibrate(m, []), ValueError, "empty or used up"),
        (lambda m, x: calibrate(m, [x], 90), ValueError, "from 0 to 1, got 90"),
        (lambda m, x: calibrate(m, [x], math.nan), ValueError, "from 0 to 1, got nan"),
        (lambda m, x: calibrate(m[0], [x]), ValueError, "no SReLU module"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(stateful_model(), torch.randn(8, 3))


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1, 1), (4,), (3, 1), (3, 4), (5, 1, 4)])
@pytest.mark.parametrize("quantile", [0, 0.9, 1])
def test_calibrate_is_exact_on_little_data(device, shape, quantile):
    module = SReLU(shape, (-100, 0), device=device, dtype=torch.float64)
    batches = torch.randn(6, 5, 3, 4, dtype=torch.float64)
    calibrate(module, iter(batches.to(device)), quantile)
    axes = tuple(axis for axis, size in enumerate(((1,) * 4 + shape)[-4:]) if size == 1)
    expected = torch.tensor(np.quantile(batches.numpy(), quantile, axes)).view(shape)
    torch.testing.assert_close(module.threshold_r.cpu(), expected, rtol=0, atol=1e-14)


def test_calibrate_samples_evenly_in_bounded_memory(monkeypatch):
    share, kept = 4096, []
    monkeypatch.setattr(_sample, "_BUDGET", 4 * share)
    add = _sample.Sample.add

    def spy(sample, x):
        add(sample, x)
        kept.append(sum(part.untyped_storage().nbytes() for part in sample._parts))

    monkeypatch.setattr(_sample.Sample, "add", spy)
    # Sorted, and in batches of unequal sizes: a bias to early, late or small ones would show.
    scales = torch.arange(1, 5)
    data = torch.linspace(0, 1, 200_000)[:, None] * scales
    batches = data.tensor_split([10, 100, 5000, 150_000, *range(190_000, 200_000, 500)])
    module = calibrate(SReLU(4), batches)
    assert max(kept) <= 4 * share * 4
    # That of a quantile of the uniform distribution, from as many rows as were kept.
    assert kept[-1] > 0.45 * 4 * share * 4
    deviation = math.sqrt(0.9 * 0.1 / (kept[-1] / 16))
    assert (module.threshold_r / scales - 0.9).abs().max() < 4 * deviation
    assert_equal(calibrate(SReLU(4), batches).threshold_r, module.threshold_r)


def test_calibrate_keeps_a_rectifier_a_rectifier():
    x = torch.randn(100, 2) + torch.tensor([-5.0, 5])
    module = calibrate(replace_activations(nn.ReLU(), x), [x])
    assert module.threshold_r[0] == 0
    torch.testing.assert_close(module(x), x.relu())


def test_calibrate_skips_what_is_not_finite():
    inf, nan = math.inf, math.nan
    x = torch.tensor([[1, 2, 3, inf, nan], [nan, inf, -inf, nan, nan]]).T
    assert calibrate(SReLU(2, 7), [x.half(), x[:0]], 0.5).threshold_r.tolist() == [2, 7]


def test_calibrate_takes_data_loaders_and_keywords():
    x, labels = torch.randn(50, 3), torch.zeros(50)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, labels), batch_size=16)
    for batches in loader, [(x,)], [{"x": x}]:
        module = calibrate(precise.nn.LazySReLU(), batches)
        torch.testing.assert_close(module.threshold_r, x.quantile(0.9, dim=0))


def test_calibrate_pools_the_calls_of_a_shared_module_and_names_those_it_missed():
    model = Custom(lambda m, x: (m.used(x), m.used(x[:, :1] + 3)), used=SReLU(), spare=SReLU())
    x = torch.randn(20, 3)
    with pytest.warns(UserWarning, match="no input reached spare$"):
        calibrate(model, [x])
    pooled = torch.cat([x, x[:, :1] + 3], dim=1)
    torch.testing.assert_close(model.used.threshold_r[0], pooled.quantile(0.9))
    assert model.spare.threshold_r == 0.8


def test_calibrate_refuses_a_parametrized_threshold():
    module = nn.utils.parametrize.register_parametrization(SReLU(), "threshold_r", nn.Softplus())
    with pytest.raises(TypeError, match="threshold_r, which is not a Parameter"):
        calibrate(module, [torch.randn(3)])
