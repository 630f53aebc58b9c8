"""Saved plans, and printed ones."""

import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import precise
from planning.toys import F16, Residual, applied, inputs
from precise.planning import _file


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    model = Residual(spelling="conv", depth=4)
    for block in model.blocks:
        block.norm.bias.data.fill_(2)
    plan = precise.plan(model, inputs(), F16)
    assert {"scale", "offset"} <= {step.kind for step in plan.steps}
    path = tmp_path_factory.mktemp("plans") / "plan.json"
    plan.save(path)
    return model, plan, path


def load(text, folder):
    path = folder / "edited.json"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return precise.Plan.load(path)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True),
    ],
    ids=["as saved", "Notepad", "PowerShell", "formatter"],
)
def test_round_trip(saved, rewrite, tmp_path):
    model, plan, path = saved
    loaded = load(rewrite(path.read_text()), tmp_path)
    assert loaded == plan
    assert str(loaded) == str(plan)
    (x,) = inputs(1)
    assert torch.equal(applied(loaded, model)(x), applied(plan, model)(x))


def test_the_file_is_strict_json_with_the_offsets_last(saved):
    document = json.loads(saved[2].read_text(), parse_constant=pytest.fail)
    assert (document["version"], document["cast_error"]) == (1, None)
    assert list(document)[-1] == "offsets"


def test_a_plan_written_by_hand(tmp_path):
    text = """{"format": "precise.plan", "version": 1, "dtype": "float16", "steps": [
        {"kind": "result", "where": "blocks.0.down"}]}"""
    plan = load(text, tmp_path)
    assert applied(plan, Residual(depth=1))(*inputs(1)).isfinite().all()


def test_an_edit_takes_effect(saved, tmp_path):
    model, _, path = saved
    document = json.loads(path.read_text())
    document["steps"] = [{"kind": "widen", "where": "blocks.0.up"}]
    planned = applied(load(json.dumps(document), tmp_path), model)
    assert planned.blocks[0].up.weight.dtype == torch.float32
    assert not planned(*inputs(1)).isfinite().all()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2, which is newer"),
        ('"version": 1', '"version": true', '"version" .*must be'),
        ('"precise.plan"', '"other"', "not a plan"),
        ('"float16"', '"float8"', '"dtype" of the plan must be "float16" or "bfloat16"'),
        ('"steps": \\[', '"stages": [', 'unknown key "stages"'),
        ('"kind": "scale"', '"kind": "eval"', r'step \d+ has the unknown kind "eval"'),
        ('"kind": "scale"', '"kind": "pin"', r'step \d+ \(pin\) has the unknown key "exponents"'),
        ('"kind": "scale"', '"kind": "pin", "kind": "scale"', '"kind" is given twice'),
        ('"where": "[^"]*", ', "", 'has no "where"'),
        (r'"exponents": \[[^]]*', '"exponents": [0.5', '"exponents" of step'),
        (r'"exponents": \[[^]]*', '"exponents": [-5000', '"exponents" of step'),
        ('"error": [^,]*', '"error": NaN', '"error" of the plan must be'),
        ('"float32": "....', '"float32": "', "float32 values in base64"),
        ('"float32": "........', '"float32": "AADAfwAA', "not finite"),
        ('"values": "', '"values": "other', "which is missing"),
        (r'"shape": \[32', '"shape": [1000000000000', "float32 values in base64"),
    ],
)
def test_a_wrong_edit_is_named(saved, tmp_path, old, new, message):
    text, count = re.subn(old, new, saved[2].read_text(), count=1)
    assert count
    with pytest.raises(ValueError, match=f"edited.json: .*{message}"):
        load(text, tmp_path)


def test_a_file_cut_short(saved, tmp_path):
    text = saved[2].read_text()
    for length in range(0, len(text) - 2, 211):
        with pytest.raises(ValueError, match="cut short"):
            load(text[:length], tmp_path)


def test_absurd_files(tmp_path):
    with pytest.raises(ValueError, match="nested too deeply"):
        load("[" * 100_000, tmp_path)
    with pytest.raises(ValueError, match="too large"):
        load("[" + "{}," * _file.MOST_ITEMS, tmp_path)
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(2**32)
    with pytest.raises(ValueError, match="too large"):
        precise.Plan.load(tmp_path / "huge.json")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(data=st.data(), value=JSON)
def test_any_edit_loads_or_is_refused(saved, data, value):
    document = json.loads(saved[2].read_text())
    entries = [document, document["trusted"], *document["steps"], *document["offsets"].values()]
    entry = data.draw(st.sampled_from(entries))
    entry[data.draw(st.sampled_from(sorted(entry)))] = value
    try:
        text = str(load(json.dumps(document), saved[2].parent))
    except ValueError as error:
        text = str(error)
    assert text.startswith(("Plan for", "Plan.load: "))


def test_the_printed_plan_folds_layers(saved):
    _, plan, _ = saved
    text = str(plan)
    assert re.search(r"blocks\.\{[-,\d]+\}\.down \(x\d\): scale the product's operands", text)
    assert re.search(r"reaches [\d,.e+]+, and float16 ends at 65,504; free", text)
    assert f"not finite for the plain cast, {plan.error:.3g} with the plan" in text
    assert "Least headroom below float16's limit" in text
    assert all(step.what and step.why and step.cost for step in plan.steps)
