"""Checking that steps fit a model, and changing the model to follow them."""

from __future__ import annotations

import glob
import inspect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn

from .. import pinning
from .._core.tensors import is_plain
from .._core.wrapping import get_wrapper, set_wrapper
from ._fused import call_children
from ._rules import ANY, Rule, Treatment
from ._steps import Step, fold

_KEY = "plan"
_PRIME = 2**31 - 1


def convert(
    model: nn.Module, dtype: torch.dtype, steps: Sequence[Step], trusted: Mapping[str, int]
) -> dict[str, Rule]:
    """Cast `model` and give it the steps, which must fit. Returns each module's rule, by name."""
    _keep_wide(model, steps)
    cast(model, dtype)
    call_children(model)
    rules = set_rules(model, dtype)
    by_module = {model.get_submodule(name): rule for name, rule in rules.items()}
    for name, most in trusted.items():
        if name in rules:
            rules[name].trusted = most
            # Such a rule would only take off its parent's guard, and its parent has none.
            if most == ANY and _caller(name, rules) in trusted:
                set_wrapper(model.get_submodule(name), _KEY, None)
    rules[""].wide_inputs = ()
    # Those for all of a module's products come first, so that a single product inherits them.
    for step in sorted(steps, key=lambda step: step.product is not None):
        if step.kind == "input":
            rules[""].wide_inputs += _input_keys(model, step.where)
        elif step.kind not in ("pin", "widen"):
            _add(by_module[model.get_submodule(step.where)], step, model)
    return rules


def cast(model: nn.Module, dtype: torch.dtype) -> None:
    """The plain cast. `Module.to` would also make complex tensors real."""
    (nn.Module.half if dtype == torch.float16 else nn.Module.bfloat16)(model)


def set_rules(model: nn.Module, dtype: torch.dtype) -> dict[str, Rule]:
    """Give each module that can be called a rule without steps."""
    rules = {}
    for name, module in model.named_modules():
        if _can_be_called(module):
            rules[name] = Rule(dtype)
            set_wrapper(module, _KEY, rules[name])
    return rules


def remove_rules(model: nn.Module) -> None:
    for module in model.modules():
        if get_wrapper(module, _KEY) is not None:
            set_wrapper(module, _KEY, None)


def load_into_own_dtypes(model: nn.Module) -> None:
    """Have `load_state_dict(assign=True)` convert what it assigns, as it does what it copies."""
    if not vars(model).get("_precise_converts"):
        model.register_load_state_dict_pre_hook(_convert_assigned)
        vars(model)["_precise_converts"] = True


def _convert_assigned(
    model: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    # Stored pickles name this function. `state` is a copy of the caller's dictionary.
    if metadata.get("assign_to_params_buffers"):
        converted: dict[tuple[Any, ...], Tensor] = {}
        for name, own in tensors_of(model).items():
            value = state.get(prefix + name)
            if isinstance(value, Tensor) and own.is_meta and own.is_floating_point():
                # Tied weights come under two names, and should not be converted into two copies.
                place = (value.data_ptr(), value.stride()) if is_plain(value) else name
                key = (place, value.shape, own.dtype)
                if key not in converted:
                    converted[key] = value.to(own.dtype)
                state[prefix + name] = converted[key]


def misfits(model: nn.Module, steps: Sequence[Step], sizes: Mapping[str, int]) -> Iterator[str]:
    """Each way in which `model` is not what the steps were made for."""
    tensors = tensors_of(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    for step in steps:
        if step.kind == "input":
            if not _input_keys(model, step.where):
                yield f"forward has no argument {step.where!r}"
        elif step.kind != "pin" and not _can_be_called(modules.get(step.where)):
            yield f"it has no module {step.where!r} with a forward"
        name = step.where if step.kind == "pin" else step.tensor
        if name is None:
            continue
        if name not in tensors or not tensors[name].is_floating_point():
            yield f"it has no floating parameter or buffer {name!r}"
        elif step.values is not None and tensors[name].numel() % len(step.values):
            shape = tuple(tensors[name].shape)
            yield f"{name} has shape {shape}, but its offset has {len(step.values)} values"
    found = sizes_of(model) if sizes else {}
    for name in {**sizes, **found}:
        if sizes.get(name) != found.get(name):
            yield f"{name} has {found.get(name, 0)} elements, not {sizes.get(name, 0)}"


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, under each of their names."""
    named = (model.named_parameters, model.named_buffers)
    return {name: tensor for each in named for name, tensor in each(remove_duplicate=False)}


def sizes_of(model: nn.Module) -> dict[str, int]:
    """The number of elements in the parameters, summed over repeated layers."""
    sizes: Counter[str] = Counter()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        sizes[fold(name)] += parameter.numel()
    return dict(sizes)


def checksum(weight: Tensor, dtype: torch.dtype) -> int:
    """Of the values that `weight` has in `dtype`. It is the same on every device."""
    total = 0
    for part in weight.detach().reshape(-1).split(2**18):
        bits = part.to(dtype).view(torch.int16).long()
        places = torch.arange(1, len(part) + 1, device=part.device)
        total = (total * 65599 + int(bits.mul_(places).sum())) % _PRIME
    return total


def scripted_module(model: nn.Module) -> str | None:
    """The name of a module whose ops no guard can see, if there is one."""
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            return name or "the model"
    return None


def parameter_names(model: nn.Module) -> list[str]:
    """Of the arguments that `forward` takes by position."""
    parameters = inspect.signature(model.forward).parameters.values()
    return [p.name for p in parameters if p.kind < Parameter.VAR_POSITIONAL]


def _input_keys(model: nn.Module, name: str) -> tuple[str | int, ...]:
    """The keyword and the position by which an input may come."""
    if name in (positional := parameter_names(model)):
        return name, positional.index(name)
    parameters = inspect.signature(model.forward).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    if name.isdecimal():
        return (int(name),) if Parameter.VAR_POSITIONAL in kinds else ()
    return (name,) if name in parameters or Parameter.VAR_KEYWORD in kinds else ()


def _caller(name: str, rules: Mapping[str, Rule]) -> str:
    """The nearest module above that has a rule."""
    while (name := name.rpartition(".")[0]) and name not in rules:
        pass
    return name


def _can_be_called(module: nn.Module | None) -> bool:
    if module is None:
        return False
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _keep_wide(model: nn.Module, steps: Sequence[Step]) -> None:
    tensors = tensors_of(model)
    if widened := [glob.escape(step.where) for step in steps if step.kind == "widen"]:
        pinning.widen(model, *widened, out_dtype=torch.float32)
    kept = {id(tensors[step.where]) for step in steps if step.kind == "pin"}
    # A tied tensor is pinned through each of its owners.
    for name, tensor in tensors.items():
        if id(tensor) in kept and tensor.is_floating_point():
            owner, _, attribute = name.rpartition(".")
            module = model.get_submodule(owner)
            if pinning.pinned(module).get(attribute) not in (torch.float32, torch.float64):
                pinning.pin(module, attribute, dtype=torch.float32)


def _add(rule: Rule, step: Step, model: nn.Module) -> None:
    if step.kind == "narrow":
        rule.wide_inputs = rule.wide_inputs or ()
        return
    if step.op is not None:
        rule.wide_ops += (step.op,)
        return
    if step.product not in rule.products:
        rule.products[step.product] = Treatment()
        vars(rule.products[step.product]).update(vars(rule.products.get(None, Treatment())))
    treatment = rule.products[step.product]
    treatment.wide_operands |= step.kind == "operands"
    treatment.wide_result |= step.kind != "round"
    treatment.exponents = step.exponents or treatment.exponents
    if step.values is not None and step.tensor is not None:
        owner, _, attribute = step.tensor.rpartition(".")
        weight = getattr(model.get_submodule(owner), attribute)
        treatment.offset = step.values if weight.is_meta else step.values.to(weight.device)
