import copy
import pickle

import pytest
import torch

import precise
from oracle import assert_same_bits

BF16 = torch.bfloat16


def randomised(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("size", [6, (6,), [3, 6]], ids=str)
def test_stands_in_for_torchs(size, affine):
    theirs = randomised(torch.nn.RMSNorm(size, 1e-3, affine, dtype=torch.float64))
    ours = precise.nn.RMSNorm(size, 1e-3, affine, dtype=torch.float64)
    ours.load_state_dict(theirs.state_dict())
    x, grad = torch.randn(2, 4, 3, 6, dtype=torch.float64, requires_grad=True)

    def run(module):
        y = module(x)
        return y, *torch.autograd.grad(y, [x, *module.parameters()], grad)

    torch.testing.assert_close(run(ours), run(theirs))
    assert repr(ours) == repr(theirs)


@pytest.mark.models
@pytest.mark.parametrize(("family", "name"), [("llama", "LlamaRMSNorm"), ("t5", "T5LayerNorm")])
def test_loads_the_norms_of_transformers(family, name):
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    theirs, ours = randomised(getattr(module, name)(8, eps=1e-6)), precise.nn.RMSNorm(8, 1e-6)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(3, 8)
    torch.testing.assert_close(ours(x), theirs(x))


def test_a_float32_stream_in_a_bfloat16_model():
    norm = randomised(precise.nn.RMSNorm(8, out_dtype=BF16)).bfloat16()
    x = torch.randn(3, 8)
    expected = precise.rms_norm(x, norm.weight, out_dtype=BF16)
    with torch.autocast("cpu", torch.float16):
        assert_same_bits(norm(x), expected)
    assert repr(norm).endswith("out_dtype=torch.bfloat16)")


@pytest.mark.parametrize("size", [6, (3, 6)], ids=str)
@pytest.mark.parametrize(
    "convert",
    [
        copy.deepcopy,
        lambda module: pickle.loads(pickle.dumps(module)),
        torch.fx.symbolic_trace,
        lambda module: torch.compile(module, backend="eager", fullgraph=True, dynamic=True),
        lambda module: torch.export.export(module, (torch.ones(2, 3, 6),)).module(),
    ],
    ids=["deepcopy", "pickle", "fx", "compile", "export"],
)
def test_survives(convert, size):
    norm, x = randomised(precise.nn.RMSNorm(size, 0.1, out_dtype=BF16)), torch.randn(2, 3, 6)
    assert_same_bits(convert(norm)(x), norm(x))


def test_comes_off_the_meta_device():
    norm = precise.nn.RMSNorm(4, device="meta").to_empty(device="cpu")
    norm.reset_parameters()
    assert norm.weight.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"size": -1}, ValueError, "size must be"),
        ({"size": ()}, ValueError, "size must be"),
        ({"size": 2.5}, ValueError, "size must be"),
        ({"size": 2, "eps": -1.0}, ValueError, "eps must be None, zero or positive"),
        ({"size": 2, "out_dtype": torch.int8}, TypeError, "out_dtype must be float16"),
        ({"size": 2, "dtype": torch.complex64}, TypeError, "dtype must be float16"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"RMSNorm: {message}"):
        precise.nn.RMSNorm(**arguments)


@pytest.mark.parametrize(("size", "affine"), [(4, True), (4, False), ((3, 2), True)], ids=str)
def test_an_input_of_another_size_is_refused(size, affine):
    with pytest.raises(RuntimeError, match="must have shape"):
        precise.nn.RMSNorm(size, elementwise_affine=affine)(torch.ones(2, 3))
