"""Pin `inv_freq` in a pretrained Llama-style model, then use `precise.rotary` in its attention.

Three bfloat16 versions of the model are compared with the float32 one: cast as usual, cast with
the pin, and with float64 tables and the fused rotation. Needs the `models` extra, and downloads
the model (270 MB) on the first run.

    python examples/llama_rotary.py --tokens 2048
"""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaAttention, eager_attention_forward

import precise

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Tables(torch.nn.Module):
    """Stands in for LlamaRotaryEmbedding: float64 tables with one column per pair."""

    def __init__(self, stock):
        super().__init__()
        if stock.rope_type not in ("default", "linear", "llama3"):
            raise ValueError(f"{stock.rope_type} RoPE needs more than fixed frequencies")
        if stock.inv_freq.itemsize < 4:
            raise ValueError(
                "inv_freq is already rounded; convert or pin the model before its cast"
            )
        # The model was trained with its own float32 frequencies, so keep those.
        self.rotary = precise.nn.Rotary(2 * len(stock.inv_freq), inv_freq=stock.inv_freq)
        # Checkpoints do not hold the frequencies, so they stay out of the state_dict here too.
        self.rotary.register_buffer("inv_freq", self.rotary.inv_freq, persistent=False)

    def forward(self, x, position_ids):
        return self.rotary.tables(position_ids)


class FusedAttention(LlamaAttention):
    """LlamaAttention that rotates its queries and keys with `precise.rotary`."""

    def forward(self, hidden_states, position_embeddings, attention_mask=None, **kwargs):
        query, key, value = (
            layer(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        cos, sin = (table.unsqueeze(1) for table in position_embeddings)
        query, key = precise.rotary(query, cos, sin), precise.rotary(key, cos, sin)
        cache = kwargs.pop("cache", kwargs.pop("past_key_values", None))  # It has had both names.
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx)

        attend = ALL_ATTENTION_FUNCTIONS.get(self.config._attn_implementation)
        dropout = self.attention_dropout if self.training else 0.0
        output, weights = (attend or eager_attention_forward)(
            self, query, key, value, attention_mask, dropout=dropout, scaling=self.scaling, **kwargs
        )
        return self.o_proj(output.flatten(2)), weights


def use_fused_rotary(model):
    """Change this one model, in place. It keeps its weights and its `state_dict` keys."""
    model.model.rotary_emb = Tables(model.model.rotary_emb)
    for layer in model.model.layers:
        layer.self_attn.__class__ = FusedAttention
    return model


def table_error(model, inv_freq, tokens):
    """The largest error in the model's cos and sin, against float64 ones from `inv_freq`."""
    positions = torch.arange(tokens)[None]
    angles = positions[..., None] * inv_freq.double()
    tables = model.model.rotary_emb(torch.empty(0, dtype=model.dtype), positions)
    found = torch.stack(tables)[..., : len(inv_freq)]
    return (found - torch.stack([angles.cos(), angles.sin()])).abs().max().item()


@torch.no_grad()
def compare(model, ids):
    """Measure each version of a float32 `model` on the token ids `[1, S]`."""
    inv_freq = model.model.rotary_emb.inv_freq
    expected = model(ids, use_cache=False).logits[0]

    def measure(version):
        logits = expected if version is model else version(ids, use_cache=False).logits[0].float()
        return {
            "table error": table_error(version, inv_freq, ids.shape[1]),
            "logit RMS error": (logits - expected).square_().mean().sqrt().item(),
            "same top token": (logits.argmax(-1) == expected.argmax(-1)).float().mean().item(),
            "perplexity": torch.nn.functional.cross_entropy(logits[:-1], ids[0, 1:]).exp().item(),
        }

    results = {"float32": measure(model)}
    results["bfloat16"] = measure(copy.deepcopy(model).to(torch.bfloat16))
    pinned = precise.pin(copy.deepcopy(model), "*inv_freq").to(torch.bfloat16)
    results["bfloat16, pinned"] = measure(pinned)
    results["bfloat16, precise.rotary"] = measure(use_fused_rotary(pinned))
    return results


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a Llama on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--text", type=Path, help="default: part of Python's language reference")
    args = parser.parse_args(argv)
    if args.tokens < 2:
        parser.error("--tokens must be at least 2")

    text = args.text.read_text(encoding="utf-8") if args.text else topics["specialnames"]
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=args.tokens).input_ids
    # In float32: a pin cannot restore what loading has already rounded.
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    results = compare(model, ids)

    print(f"{f'{ids.shape[1]} tokens':26}" + "".join(f"{key:>17}" for key in results["float32"]))
    for name, row in results.items():
        print(f"{name:26}" + "".join(f"{value:17.4g}" for value in row.values()))
    return results


if __name__ == "__main__":
    main()
