"""Pins and the fused rotation in transformers' Llama and diffusers' Wan."""

import copy
import importlib

import pytest
import torch

import precise

pytestmark = pytest.mark.models

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64


@pytest.fixture
def llama_example():
    pytest.importorskip("transformers")
    return importlib.import_module("examples.llama_rotary")


@pytest.fixture
def wan_example():
    pytest.importorskip("diffusers")
    return importlib.import_module("examples.wan_rotary")


def tiny_llama(**rope):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=64,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=16,
        initializer_range=0.2,  # Large enough for positions to matter.
        rope_parameters={"rope_type": "default", "rope_theta": 10000.0, **rope},
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval()


def test_dynamic_rope_keeps_both_of_its_tables():
    stock = tiny_llama(rope_type="dynamic", factor=2.0)
    model = precise.pin(copy.deepcopy(stock), "*inv_freq").to(BF16)
    assert precise.pinned(model) == {
        "model.rotary_emb.inv_freq": F32,
        "model.rotary_emb.original_inv_freq": F32,
    }
    for length in (40, 4):  # Grow past the trained context, then reset.
        for version in (stock, model):
            version(torch.zeros(1, length, dtype=torch.long))
        model.to(BF16)
        assert torch.equal(model.model.rotary_emb.inv_freq, stock.model.rotary_emb.inv_freq)
    precise.check_pins(model)


def test_llama_on_the_fused_rotation(llama_example):
    model, ids = tiny_llama(), torch.randint(32, (2, 16))
    expected = model(ids).logits
    fused = llama_example.use_fused_rotary(copy.deepcopy(model))
    fused.load_state_dict(model.state_dict())
    model.load_state_dict(fused.state_dict())
    assert torch.equal(model(ids).logits, expected), "other models must not be affected"
    cached = fused(ids[:, :-1])
    last = fused(ids[:, -1:], past_key_values=cached.past_key_values)
    # The stock float32 angles, below 16, are off by up to 16 eps; allow the layers a gain of 10.
    atol = 10 * 16 * torch.finfo(F32).eps * expected.abs().max().item()
    torch.testing.assert_close(
        torch.cat([cached.logits, last.logits], 1), expected, rtol=0, atol=atol
    )


def test_llama_example_refuses_frequencies_that_change(llama_example):
    with pytest.raises(ValueError, match="dynamic RoPE"):
        llama_example.Tables(tiny_llama(rope_type="dynamic", factor=2.0).model.rotary_emb)


def test_llama_example_refuses_rounded_frequencies(llama_example):
    with pytest.raises(ValueError, match="already rounded"):
        llama_example.use_fused_rotary(tiny_llama().to(BF16))


def test_pretrained_llama(llama_example):
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(llama_example.MODEL)
    results = llama_example.main(["--tokens", "32"])
    exact, cast, pinned, fused = results.values()
    # Half a bfloat16 step below 1, on top of float32 angles below 32.
    assert pinned["table error"] <= 2**-9 + 32 * torch.finfo(F32).eps < cast["table error"]
    assert fused["table error"] <= 32 * torch.finfo(F64).eps
    # At this length every version's error is that of the bfloat16 weights; a wrong rotation's is
    # several times as large.
    for version in (pinned, fused):
        assert version["logit RMS error"] < 2 * cast["logit RMS error"]
    assert exact["perplexity"] < config.vocab_size / 100  # It is the trained model.


@pytest.mark.filterwarnings("ignore::FutureWarning")
class TestWan:
    def test_the_pin_keeps_the_tables(self, wan_example):
        model, _, _ = wan_example.small_wan()
        tables = copy.deepcopy(dict(model.rope.named_buffers()))
        precise.pin(model, "rope.*").to(BF16)
        assert len(tables) == 2
        torch.testing.assert_close(dict(model.rope.named_buffers()), tables, rtol=0, atol=0)

    def test_the_fused_processor_computes_what_the_stock_one_does(self, wan_example):
        model, video, text = wan_example.small_wan()
        precise.pin(model, "rope.*")
        expected = wan_example.run(model, video, text)
        result = wan_example.run(wan_example.use_fused_rotary(model), video, text)
        # Both rotate in float32 with the same tables, so only a fused multiply-add can differ, by
        # an ulp of q or k: torch's float32 defaults are ample.
        torch.testing.assert_close(result, expected)

    def test_script(self, wan_example, capsys):
        wan_example.main()
        rows = capsys.readouterr().out.splitlines()[1:]
        _, pinned, fused = (float(row.split()[-2]) for row in rows)
        # Outputs are about 1, and their error is that of a few bfloat16 roundings.
        assert max(pinned, fused) < torch.finfo(BF16).eps
