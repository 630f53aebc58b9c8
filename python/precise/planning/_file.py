"""The JSON file of a plan. docs/plan.md describes the format."""

from __future__ import annotations

import base64
import json
import math
import os
import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .._core.tensors import dtype_name
from ._steps import KINDS, Step

FORMAT, VERSION = "precise.plan", 1
MOST_BYTES = 64 * 2**20
MOST_ITEMS = 2**20  # Of lists and objects together, counted before the text is parsed.

_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_INFINITE = ("error", "cast_error", "headroom")  # JSON has no infinity, so these have null for it.

_Field = tuple[Callable[[Any], bool], str]  # A test, and what passes it.


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_amount(value: Any) -> bool:
    return _is_count(value) or (type(value) is float and 0 <= value < math.inf)


def _are_exponents(value: Any) -> bool:
    is_list = isinstance(value, list) and 0 < len(value) <= 8
    return is_list and all(type(e) is int for e in value) and sum(map(abs, value)) <= 126


def _is_shape(value: Any) -> bool:
    is_list = isinstance(value, list) and 0 < len(value) <= 8 and all(map(_is_count, value))
    return is_list and value[0] > 0 and set(value[1:]) <= {1}


_TEXT: _Field = (lambda value: isinstance(value, str), "a string")
_FLAG: _Field = (lambda value: isinstance(value, bool), "true or false")
_COUNT: _Field = (_is_count, "a whole number, 0 or more")
_AMOUNT: _Field = (_is_amount, "a number, 0 or more")
_OPTIONAL_AMOUNT: _Field = (lambda v: v is None or _is_amount(v), "null or a number, 0 or more")
_OBJECT: _Field = (lambda value: isinstance(value, dict), "an object")
_LIST: _Field = (lambda value: isinstance(value, list), "a list")
_COUNTS: _Field = (
    lambda value: isinstance(value, dict) and all(map(_is_count, value.values())),
    "an object of whole numbers",
)

_SUMMARY = {
    "metric": _TEXT,
    "error": _OPTIONAL_AMOUNT,
    "cast_error": _OPTIONAL_AMOUNT,
    "met": _FLAG,
    "tolerance": _OPTIONAL_AMOUNT,
    "cast_bytes": _COUNT,
    "headroom": _OPTIONAL_AMOUNT,
    "tightest": _TEXT,
    "from_float32": _FLAG,
}
_PLAN = {
    "format": _TEXT,
    "version": _COUNT,
    "dtype": (lambda value: value in tuple(_DTYPES), '"float16" or "bfloat16"'),
    **_SUMMARY,
    "steps": _LIST,
    "sizes": _COUNTS,
    "trusted": _OBJECT,
    "offsets": _OBJECT,
}
_STEP = {
    "kind": _TEXT,
    "where": _TEXT,
    "op": (lambda value: isinstance(value, str) and value.isidentifier(), "a function's name"),
    "product": _COUNT,
    "exponents": (_are_exponents, "a list of whole numbers whose sizes add up to at most 126"),
    "tensor": _TEXT,
    "checksum": _COUNT,
    "values": _TEXT,
    "why": _TEXT,
    "extra_bytes": _COUNT,
    "multiply_adds": _AMOUNT,
}
_OFFSET = {"shape": (_is_shape, "a list such as [64] or [64, 1, 1]"), "float32": _TEXT}


def digest(steps: Sequence[Step]) -> int:
    """Changes when a step is added, dropped or made to do something else."""
    return zlib.crc32(json.dumps([[s.kind, s.where, s.op, s.product] for s in steps]).encode())


def save(plan: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    steps, offsets = [], {}
    for step in plan["steps"]:
        entry = {key: getattr(step, key) for key in _STEP}
        if step.values is not None:
            entry["values"] = step.where if step.product is None else f"{step.where}#{step.product}"
            packed = struct.pack(f"<{len(step.values)}f", *step.values.flatten().tolist())
            encoded = base64.b64encode(packed).decode()
            offsets[entry["values"]] = {"shape": list(step.values.shape), "float32": encoded}
        notes = ("why", "extra_bytes", "multiply_adds")
        steps.append({k: v for k, v in entry.items() if (v if k in notes else v is not None)})
    document = {
        "format": FORMAT,
        "version": VERSION,
        "dtype": dtype_name(plan["dtype"]),
        **{key: None if plan[key] == math.inf else plan[key] for key in _SUMMARY},
        "steps": steps,
        "sizes": plan["sizes"],
        "trusted": {"steps": plan["_digest"], "modules": plan["trusted"]},
        "offsets": offsets,
    }
    data = _lay_out(document).encode()
    if len(data) > MOST_BYTES:
        raise ValueError(f"Plan.save: the file would be too large: over {MOST_BYTES:,} bytes")
    Path(path).write_bytes(data)


def _lay_out(document: dict[str, Any]) -> str:
    """JSON with a line for each step, size and offset."""

    def block(value: Any) -> str:
        if not value or not isinstance(value, (list, dict)):
            return json.dumps(value)
        if isinstance(value, list):
            return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
        lines = (f"    {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
        return "{\n" + ",\n".join(lines) + "\n  }"

    return "{\n" + ",\n".join(f'  "{k}": {block(v)}' for k, v in document.items()) + "\n}\n"


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The arguments of `Plan`."""
    with Path(path).open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    try:
        return _read_plan(_parse(data))
    except ValueError as error:
        raise ValueError(f"Plan.load: {os.fspath(path)}: {error}") from None


def _parse(data: bytes) -> Any:
    if len(data) > MOST_BYTES:
        raise ValueError(f"too large: a plan has at most {MOST_BYTES:,} bytes")
    if sum(map(data.count, (b",", b"[", b"{"))) > MOST_ITEMS:
        raise ValueError(f"too large: a plan has at most {MOST_ITEMS:,} items")
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"not valid JSON, so it is cut short or edited wrongly: {error}") from None
    except RecursionError:
        raise ValueError("not a plan: it is nested too deeply") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"{_show(key)} is given twice")
        entries[key] = value
    return entries


def _show(value: Any) -> str:
    if isinstance(value, (list, dict)):
        return "a list" if isinstance(value, list) else "an object"
    text = json.dumps(value)
    return text if len(text) < 80 else f"{text[:76]}..."


def _check(
    entry: Any, place: str, fields: Mapping[str, _Field], required: Sequence[str]
) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise ValueError(f"{place} must be an object, got {_show(entry)}")
    for key, value in entry.items():
        if key not in fields:
            raise ValueError(
                f"{place} has the unknown key {_show(key)}; it takes {', '.join(fields)}"
            )
        if not fields[key][0](value):
            raise ValueError(f'"{key}" of {place} must be {fields[key][1]}, got {_show(value)}')
    if missing := [key for key in required if key not in entry]:
        raise ValueError(f'{place} has no "{missing[0]}"')
    return entry


def _read_plan(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'not a plan: it lacks "format": "{FORMAT}"')
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"it has version {_show(version)}, which is newer than the version {VERSION} that this "
            "release reads; upgrade torch-precise"
        )
    if version != VERSION:
        raise ValueError(f'"version" must be {VERSION}, got {_show(version)}')
    _check(document, "the plan", _PLAN, ("dtype", "steps"))
    trusted = document.get("trusted", {})
    _check(trusted, '"trusted"', {"steps": _COUNT, "modules": _COUNTS}, ())
    offsets = document.get("offsets", {})
    summary = {key: document[key] for key in _SUMMARY if key in document}
    return {
        **{k: math.inf if v is None and k in _INFINITE else v for k, v in summary.items()},
        "dtype": _DTYPES[document["dtype"]],
        "steps": [_read_step(s, f"step {i}", offsets) for i, s in enumerate(document["steps"], 1)],
        "sizes": document.get("sizes", {}),
        "trusted": trusted.get("modules", {}),
        "_digest": trusted.get("steps", 0),
    }


def _read_step(entry: Any, place: str, offsets: dict[str, Any]) -> Step:
    kind = _check(entry, place, _STEP, ("kind",))["kind"]
    if kind not in KINDS:
        raise ValueError(
            f"{place} has the unknown kind {_show(kind)}; kinds are {', '.join(KINDS)}"
        )
    required, optional, _ = KINDS[kind]
    keys = ("kind", "where", *required, *optional, "why", "extra_bytes", "multiply_adds")
    _check(entry, f"{place} ({kind})", {key: _STEP[key] for key in keys}, ("where", *required))
    if "exponents" in entry:
        entry["exponents"] = tuple(entry["exponents"])
    if "values" in entry:
        name = entry["values"]
        if name not in offsets:
            raise ValueError(
                f'{place} needs the entry {_show(name)} of "offsets", which is missing'
            )
        if not isinstance(offsets[name], torch.Tensor):
            offsets[name] = _read_offset(offsets[name], f"the offset {_show(name)}")
        entry["values"] = offsets[name]
    return Step(**entry)


def _read_offset(entry: Any, place: str) -> torch.Tensor:
    count = _check(entry, place, _OFFSET, tuple(_OFFSET))["shape"][0]
    try:
        values = struct.unpack(f"<{count}f", base64.b64decode(entry["float32"], validate=True))
    except (ValueError, struct.error):
        raise ValueError(f"{place} is not {count} float32 values in base64") from None
    offset = torch.tensor(values, dtype=torch.float32, device="cpu").view(entry["shape"])
    if not offset.isfinite().all():
        raise ValueError(f"{place} has values that are not finite")
    return offset
