"""Use `precise.rotary` in the self-attention of a small diffusers Wan video transformer.

`.to(torch.bfloat16)` rounds Wan's rotary tables unless they are pinned. diffusers stores them in
float32, which selects float32 arithmetic in the stock attention and in the fused op alike; the
fused op does without the wide temporaries. The weights are random, so nothing is downloaded. Needs
the `models` extra.

    python examples/wan_rotary.py
"""

import copy

import torch
from diffusers import WanTransformer3DModel

import precise


class FusedSelfAttention:
    """A diffusers attention processor for the `attn1` of a Wan block."""

    def __call__(self, attn, hidden_states, context=None, attention_mask=None, rotary_emb=None):
        q = attn.norm_q(attn.to_q(hidden_states))
        k = attn.norm_k(attn.to_k(hidden_states))
        q, k, v = (t.unflatten(2, (attn.heads, -1)) for t in (q, k, attn.to_v(hidden_states)))

        # Wan repeats each column of its tables; a strided view gives one per pair.
        cos, sin = (table[..., ::2] for table in rotary_emb)
        q, k = (precise.rotary(t, cos, sin, interleaved=True) for t in (q, k))

        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, attention_mask)
        return attn.to_out[1](attn.to_out[0](out.transpose(1, 2).flatten(2)))


def use_fused_rotary(model):
    for block in model.blocks:
        block.attn1.set_processor(FusedSelfAttention())
    return model


def small_wan():
    """A two-layer model with Wan's head size, and inputs for it that make 256 tokens."""
    torch.manual_seed(0)
    model = WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=128,
        in_channels=4,
        out_channels=4,
        text_dim=32,
        freq_dim=32,
        ffn_dim=256,
        num_layers=2,
        rope_max_seq_len=32,
    )
    return model.eval(), torch.randn(1, 4, 4, 16, 16), torch.randn(1, 8, 32)


@torch.no_grad()
def run(model, video, text):
    dtype = model.proj_out.weight.dtype
    return model(video.to(dtype), torch.tensor([500]), text.to(dtype)).sample


def main():
    model, video, text = small_wan()
    pinned = precise.pin(copy.deepcopy(model), "rope.*").to(torch.bfloat16)
    versions = {
        "bfloat16": copy.deepcopy(model).to(torch.bfloat16),
        "bfloat16, pinned": pinned,
        "bfloat16, precise.rotary": use_fused_rotary(copy.deepcopy(pinned)),
    }
    expected, stock = run(model, video, text), run(pinned, video, text)
    print(f"{'':26}{'RMS error against float32':>27}{'outputs equal to pinned':>26}")
    for name, version in versions.items():
        output = run(version, video, text)
        error = (output - expected).square().mean().sqrt()
        print(f"{name:26}{error:27.3g}{(output == stock).float().mean():26.2%}")


if __name__ == "__main__":
    main()
