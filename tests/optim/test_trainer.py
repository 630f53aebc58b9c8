"""The optimizers in the Hugging Face Trainer."""

import pytest
import torch

from precise.optim import AdamW, compensate, wide_state_dict
from training import assert_same

pytestmark = pytest.mark.models


def trainer_of(kind, folder):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).bfloat16()
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (8, 8))]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    if kind == "AdamW":
        choice = {"optimizer_cls_and_kwargs": (AdamW, {"lr": 1e-5})}
    else:
        adafactor = transformers.Adafactor(model.parameters(), lr=1e-3, relative_step=False)
        choice = {"optimizers": (compensate(adafactor), None)}
    return transformers.Trainer(model, arguments, train_dataset=data, **choice)


@pytest.mark.parametrize("kind", ["AdamW", "Adafactor"])
def test_a_resumed_run_has_the_same_bits(kind, tmp_path):
    unbroken, resumed = (trainer_of(kind, tmp_path / name) for name in "ab")
    unbroken.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "a" / "checkpoint-2"))
    expected = wide_state_dict(unbroken.model, unbroken.optimizer)
    assert_same(wide_state_dict(resumed.model, resumed.optimizer), expected)
    gain = expected["transformer.ln_f.weight"]
    assert (gain != 1).all()  # by less than bfloat16 can show
    assert (gain.bfloat16() == 1).any()
