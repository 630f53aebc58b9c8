"""Finds the small faults that can be planted in a CUDA source file."""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import tree_sitter_cuda
from tree_sitter import Language, Node, Parser

# A rule is shown one node, and yields (a node, the text to put in its place).
Changes = Iterator[tuple[Node, str]]

_INTEGERS = "int", "int64_t", "unsigned", "uint32_t"
_CONSTANT = re.compile(r"k[A-Z]\w*|[A-Z]")


@dataclass(frozen=True)
class Mutant:
    name: str  # says where it is and what it changes, but not on which line, so it outlasts edits
    file: str
    line: int
    rule: str
    start: int
    end: int
    replacement: str  # for an expression; a statement is dropped, and has none

    @property
    def number(self) -> int:
        return zlib.crc32(self.name.encode())


def _flat(code: bytes) -> str:
    return " ".join(re.sub(r"//.*|/\*.*?\*/", "", code.decode()).split()).replace("( ", "(")


def _text(node: Node | None) -> str:
    return _flat(node.text) if node else ""


def _field(node: Node, name: str) -> str:
    return _text(node.child_by_field_name(name))


def _walk(node: Node) -> Iterator[Node]:
    yield node
    for child in node.named_children:
        yield from _walk(child)


def _ancestors(node: Node) -> Iterator[Node]:
    while node := node.parent:
        yield node


def _operator(node: Node) -> str:
    return _field(node, "operator") if node.type == "binary_expression" else ""


def _is_evaluated_by_the_compiler(node: Node) -> bool:
    if node.type in ("template_argument_list", "static_assert_declaration", "sizeof_expression"):
        return True
    if node.type in ("decltype", "array_declarator") or node.type.startswith("preproc_"):
        return True
    owner = node.parent if node.type == "condition_clause" else node
    return node.type != "if_statement" and any(c.text == b"constexpr" for c in owner.children)


def _run_time_nodes(node: Node) -> Iterator[Node]:
    if not _is_evaluated_by_the_compiler(node):
        yield node
        for child in node.named_children:
            yield from _run_time_nodes(child)


def _varies(node: Node) -> bool:
    names = (_text(n) for n in _run_time_nodes(node) if n.type == "identifier")
    return not all(map(_CONSTANT.fullmatch, names))


def shift_bound(node: Node) -> Changes:
    if other := {"<": "<=", "<=": "<", ">": ">=", ">=": ">"}.get(_operator(node)):
        yield node, f"{_field(node, 'left')} {other} {_field(node, 'right')}"


def swap_operands(node: Node) -> Changes:
    if _operator(node) in ("-", "/", "%"):
        left, right = (
            f"({_text(side)})" if _operator(side) else _text(side)
            for side in map(node.child_by_field_name, ("left", "right"))
        )
        yield node, f"{right} {_operator(node)} {left}"


def drop_term(node: Node) -> Changes:
    if _operator(node) in ("+", "-"):
        yield node, _field(node, "left")


def _initial_value(node: Node, types: tuple[str, ...]) -> Node | None:
    if node.type == "init_declarator" and _field(node.parent, "type") in types:
        value = node.child_by_field_name("value")
        return None if value.type.endswith("_list") else value
    return None


def off_by_one(node: Node) -> Changes:
    if value := _initial_value(node, _INTEGERS):
        yield value, f"({_text(value)}) + 1"
    if node.type == "call_expression" and _field(node, "function") == "ceil_div":
        count, unit = map(_text, node.child_by_field_name("arguments").named_children)
        yield node, f"({count}) / ({unit})"


def narrow_index(node: Node) -> Changes:
    value = _initial_value(node, ("int64_t",))
    if node.type == "return_statement" and "int64_t{" in _text(node):
        value = node.named_children[0]
    if value and any(_operator(part) == "*" for part in _walk(value)):
        yield value, f"int32_t({_text(value)})"


def drop_guard(node: Node) -> Changes:
    if _operator(node) in ("&&", "||"):
        for side in map(node.child_by_field_name, ("left", "right")):
            if _operator(side) != _operator(node) and _varies(side):
                yield side, "true" if _operator(node) == "&&" else "false"
    elif node.type == "condition_clause" and node.parent.type == "if_statement":
        condition = node.child_by_field_name("value")
        if condition.type != "declaration" and _operator(condition) not in ("&&", "||"):
            leaves = re.search(r"\b(return|break|continue)\b", _field(node.parent, "consequence"))
            yield condition, "false" if leaves else "true"
    elif node.type == "conditional_expression" and _varies(node.named_children[0]):
        yield node.named_children[0], "true"


def _dropping(pattern: str) -> Callable[[Node], Changes]:
    def drop(node: Node) -> Changes:
        if node.type != "expression_statement" or not re.match(pattern, _text(node)):
            return
        if not any(part.type == "lambda_expression" for part in _walk(node)):
            yield node, ""

    return drop


def _is_operand(node: Node) -> bool:
    """Whether it is a whole name that is read: a variable, a member, or one such as `Args::kX`."""
    parent = node.parent
    if node.type not in ("identifier", "field_expression", "qualified_identifier"):
        return False
    if parent.type in ("field_expression", "qualified_identifier", "template_function"):
        return False
    roles = ["function", "declarator", *["left"] * (parent.type == "assignment_expression")]
    return node not in map(parent.child_by_field_name, roles) and "binding" not in parent.type


def _are_alike(a: str, b: str) -> bool:
    """Such as `x_stride` and `out_stride`, `Args::kX` and `Args::kOut`, or `p.cos` and `p.sin`."""
    (owner_a, a), (owner_b, b) = (re.fullmatch(r"(.*?)(\w+)", name).groups() for name in (a, b))
    if owner_a != owner_b or a == b:
        return False
    if owner_a.endswith("::") or (owner_a and len(a) == len(b) <= 3):
        return True
    a, b = a.split("_"), b.split("_")
    return len(a) == len(b) > 1 and (a[-1] == b[-1] or (a[0] == b[0] and "stride" not in a + b))


def _swapping(*, strides: bool) -> Callable[[Node], Changes]:
    def swap(node: Node) -> Changes:
        if not (_is_operand(node) and re.search(r"\w$", name := _text(node))):
            return
        selects = "::k" in name and node.parent.type == "subscript_argument_list"
        if strides != (selects or "stride" in name) or ("::" in name and not selects):
            return
        function = next(n for n in _ancestors(node) if n.type == "function_definition")
        others = [
            other
            for other in _run_time_nodes(function)
            if _is_operand(other)
            and other.parent.type == (node.parent.type if selects else other.parent.type)
            and re.search(r"\w$", _text(other))
            and _are_alike(name, _text(other))
        ]
        if others:
            yield node, _text(min(others, key=lambda n: abs(n.start_byte - node.start_byte)))

    return swap


_BARRIER, _STORE = r"__sync", r".*(\.store\w*\(|__st\w+\()|[^=(]*(\[|\*)[^=]* = "
# Each rule, and the most mutants that it makes of one function.
RULES: dict[str, tuple[Callable[[Node], Changes], int | None]] = {
    "swapped stride": (_swapping(strides=True), None),
    "dropped barrier": (_dropping(_BARRIER), None),
    "dropped store": (_dropping(_STORE), None),
    "narrower index": (narrow_index, None),
    "dropped guard": (drop_guard, 3),
    "shifted bound": (shift_bound, 1),
    "off by one": (off_by_one, 2),
    "dropped term": (drop_term, 2),
    "swapped name": (_swapping(strides=False), 2),
    "swapped operands": (swap_operands, 1),
    "dropped update": (_dropping(rf"(?!{_BARRIER}|{_STORE})"), 1),
}


def _describe(node: Node, replacement: str) -> str:
    """The change, with enough around it to tell it from its neighbours."""
    if not replacement:
        return f"without {_text(node)}"
    shown = node
    while re.search("_expression|_list|init_decl", shown.parent.type):
        if len(_text(shown)) > 24 or len(_text(shown.parent)) > 60:
            break
        shown = shown.parent
    before = shown.text[: node.start_byte - shown.start_byte]
    after = shown.text[node.end_byte - shown.start_byte :]
    return f"{_text(shown)}  =>  {_flat(before + replacement.encode() + after)}"


def find_mutants(file: str, source: bytes) -> list[Mutant]:
    """Where a rule has more to offer than its limit, the choice is by a hash of the names."""
    # The parser does not expand macros. Ours only qualify declarations.
    plain = re.sub(rb"\bPRECISE_[A-Z_]+\b(?!\()", lambda macro: b" " * len(macro[0]), source)
    root = Parser(Language(tree_sitter_cuda.language())).parse(plain).root_node
    found, seen = defaultdict(list), Counter()
    for function in (n for n in _run_time_nodes(root) if n.type == "function_definition"):
        place = f"{file}, {re.match(r'[^(]*', _field(function, 'declarator'))[0].strip('*& ')}"
        for node in _run_time_nodes(function.child_by_field_name("body")):
            for rule, (changes, _) in RULES.items():
                for target, replacement in changes(node):
                    if _operator(target) and not _varies(target):
                        continue
                    name = f"{place}: {_describe(target, replacement)}"
                    seen[name] += 1
                    name += f"  ({seen[name]})" if seen[name] > 1 else ""
                    span = target.start_byte, target.end_byte
                    line = target.start_point.row + 1
                    found[place, rule].append(Mutant(name, file, line, rule, *span, replacement))
    chosen = [
        mutant
        for (_, rule), mutants in found.items()
        for mutant in sorted(mutants, key=lambda m: m.number)[: RULES[rule][1]]
    ]
    return sorted(chosen, key=lambda m: (m.start, -m.end, m.name))
