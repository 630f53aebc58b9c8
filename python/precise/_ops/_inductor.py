"""Gives Inductor an op's formula where it can fuse that with the work next to it.

This happens after autograd has been traced, so backward still runs the kernels, and `torch.export`
still records the ops. Inductor's private API is used here, and only here.

Note [Fusion and rounding]
Within a fused loop, Inductor keeps 16-bit values in float32 and does not round them. An op stays a
kernel wherever that would lose a rounding that its user can count on: that of its own result, that
of an explicit cast (as autocast makes), or that of an operand which something else reads too. To
force the rounding in the loop costs as much time as fusion saves.
"""

import operator
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ._import_hook import when_imported
from ._op import Op

aten = torch.ops.aten
_CONVERT = torch.ops.prims.convert_element_type.default

# Inductor calls a library for these, so their operands and results lie in memory.
_LIBRARY_CALLS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")


def register(ops: Collection[Op]) -> None:
    """Registers the formulas once something compiles, since importing Inductor takes seconds."""
    failure = "precise's ops will not be fused by torch.compile"
    when_imported("torch._inductor.fx_passes.post_grad", partial(_register, ops), failure)


def _register(ops: Collection[Op]) -> None:
    from torch._inductor.codegen.common import custom_backend_passes
    from torch._inductor.custom_graph_pass import CustomGraphModulePass, get_hash_for_files
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    class CacheKey(CustomGraphModulePass):
        def __call__(self, module: torch.fx.GraphModule) -> None:
            pass

        def uuid(self) -> bytes:
            return get_hash_for_files(tuple(sorted(map(str, Path(__file__).parent.glob("*.py")))))

    # Inductor's caches see only the ops' names, and would serve code made from older formulas. They
    # do hash this table, which unlike the config is shared by threads. No device has our name.
    custom_backend_passes["precise"] = CacheKey()
    for op in ops:
        if op.fused is not None:
            register_graph_pattern(
                CallFunctionVarArgs(op.overload),
                extra_check=partial(_should_fuse, op),
                pass_dict=pass_patterns[-1],
            )(_replacer(op))


def _replacer(op: Op) -> Any:
    def replace(match: Any, *args: Any, **kwargs: Any) -> None:
        operands = match.output_node().all_input_nodes

        def formula(*tensors: Tensor) -> Tensor:
            assert op.fused is not None
            given = dict(zip(operands, tensors, strict=True))
            return op.fused(*torch.fx.map_arg(args, given.__getitem__), **kwargs)

        match.replace_by_example(formula, operands, run_functional_passes=False)

    return replace


def _should_fuse(op: Op, match: Any) -> bool:
    from torch._inductor.virtualized import V
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    node = match.output_node()
    x, operands = node.args[0], node.all_input_nodes
    values = [operand.meta["val"] for operand in operands]
    has_neighbour = _is_pointwise(_source(x)) or any(map(_is_pointwise, _readers(node)))
    if not has_neighbour or len({v.device for v in values}) > 1 or free_unbacked_symbols(values):
        return False
    # See Note [Fusion and rounding].
    if _is_narrow(node) and not all(map(_uses_memory, _readers(node))):
        return False
    if not all(_may_skip_rounding(_source(n), node) for n in operands if _is_narrow(n)):
        return False
    assert op.fused is not None
    with V.fake_mode:
        arguments = torch.fx.map_arg(node.args, lambda operand: operand.meta["val"])
        return op.fused(*arguments, **node.kwargs) is not NotImplemented


def _may_skip_rounding(source: Node, reader: Node) -> bool:
    return _uses_memory(source) or (not _is_cast(source) and set(_readers(source)) == {reader})


def _is_cast(node: Node) -> bool:
    """Whether `node` converts because it was asked to, and not as the last step of a 16-bit op."""
    if node.target is not _CONVERT:
        return False
    before = node.all_input_nodes[0]
    # By name, because two nodes may hold different objects for one op.
    origins = {str(n.meta.get("original_aten")) for n in (before, node)}
    return before.target is _CONVERT or len(origins) > 1 or "None" in origins


def _is_narrow(node: Node) -> bool:
    return node.meta["val"].dtype.itemsize < 4


def _is_view(node: Node) -> bool:
    is_alias = node.target in (operator.getitem, aten._unsafe_view.default)
    return is_alias or getattr(node.target, "is_view", False)


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _uses_memory(node: Node) -> bool:
    """Whether `node` is sure to stay out of Inductor's loops."""
    if node.op != "call_function":
        return True
    namespace, _, name = getattr(node.target, "_name", "").partition("::")
    return namespace == "precise" or name.partition(".")[0] in _LIBRARY_CALLS


def _source(node: Node) -> Node:
    """What computes the values of `node`, which may be a view."""
    return _source(node.all_input_nodes[0]) if _is_view(node) else node


def _readers(node: Node) -> Iterator[Node]:
    """What reads the values of `node`, through views too."""
    for user in node.users:
        if _is_view(user):
            yield from _readers(user)
        elif user.target is not aten.sym_size.int:
            yield user
