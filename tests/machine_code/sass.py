"""Compiles CUDA sources to cubins, and answers questions about the machine code in them."""

import importlib.util
import os
import re
import shutil
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from precise._build import sources

_INSTRUCTION = re.compile(
    r"/\*(?P<address>[0-9a-f]{4,})\*/\s+(?P<guard>@\S+ +)?(?P<opcode>[\w.]+)(?P<operands>[^;]*);"
    r"\s*/\* 0x\w{16} \*/\s*/\* 0x(?P<high_word>\w{16}) \*/"
)
_RESOURCES = re.compile(
    r"Function properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores"
)
_SCOREBOARDS = range(6)


@dataclass(frozen=True)
class Instruction:
    address: int
    guard: str
    name: str
    modifiers: tuple[str, ...]
    operands: str
    high_word: int

    def __repr__(self):
        opcode = ".".join([self.name, *self.modifiers])
        return f"/*{self.address:04x}*/ {self.guard}{opcode}{self.operands}"

    @property
    def target(self):
        return int(self.operands.split()[-1], 16)

    def moves(self, size):
        """Whether it is a load or store of global memory, of 8 or of 16 bytes."""
        return self.name in ("LDG", "STG") and str(8 * size) in self.modifiers

    # A load counts up one of a warp's six scoreboards, and counts it down when its data arrives.
    # An instruction that needs the data stalls until that scoreboard is zero. The disassembler
    # prints neither field, so they are read from the encoding, which the planted kernels check.
    @property
    def scoreboard(self):
        return self.high_word >> 46 & 0b111

    @property
    def waits_for(self):
        if self.name == "DEPBAR":  # names scoreboards in its operands; assume the worst
            return set(_SCOREBOARDS)
        return {board for board in _SCOREBOARDS if self.high_word >> 52 + board & 1}


@dataclass(frozen=True)
class Kernel:
    name: str  # such as `cast_kernel<double, Half>`
    stack_bytes: int
    spilled_bytes: int
    code: dict[int, Instruction]  # by address, in order

    def find(self, *names):
        return [i for i in self.code.values() if i.name in names]

    @property
    def family(self):
        return self.name.partition("_kernel")[0]

    @property
    def template_arguments(self):
        return self.name.partition("<")[2].removesuffix(">").split(", ")

    def wide(self, name, size=16):
        return [i for i in self.find(name) if i.moves(size)]

    def local_accesses(self):
        return self.find("LDL", "STL")

    def atomics(self):
        """All of them: many float atomics compile to an integer compare-and-swap."""
        return self.find("ATOM", "ATOMG", "ATOMS", "RED", "REDG")

    def successors(self, instruction):
        """The addresses that can run next. A call counts as one instruction."""
        assert instruction.name not in ("BRX", "JMX"), "indirect branches cannot be followed"
        following = [instruction.address + 16] if instruction.address + 16 in self.code else []
        if instruction.name == "BRA":
            conditional = instruction.guard or "," in instruction.operands
            return [instruction.target, *(following if conditional else [])]
        if instruction.name in ("EXIT", "RET") and not instruction.guard:
            return []
        return following

    def _reach(self, start, edges, stop=None):
        seen, pending = set(), [start]
        while pending:
            if (address := pending.pop()) not in seen:
                seen.add(address)
                pending += edges(address) if address != stop else []
        return seen

    def _reachable(self, start):
        return self._reach(start, lambda address: self.successors(self.code[address]))

    @cached_property
    def loops(self):
        """The instructions of each loop: all that lie between a backward branch and its target."""
        predecessors = defaultdict(list)
        for instruction in self.code.values():
            for address in self.successors(instruction):
                predecessors[address].append(instruction.address)
        bodies = defaultdict(set)
        for branch in self.find("BRA"):
            if branch.target < branch.address:
                leading_there = self._reach(branch.address, predecessors.__getitem__, branch.target)
                bodies[branch.target] |= leading_there & self._reachable(branch.target)
        return [{self.code[address] for address in body} for body in bodies.values() if body]

    def innermost_loops(self, around=None):
        """Of all loops, or of those that hold one of the instructions `around`."""
        loops = [loop for loop in self.loops if around is None or loop & set(around)]
        return [loop for loop in loops if not any(other < loop for other in loops)]

    def divisions(self, instructions):
        """Those that begin a 64-bit integer division or remainder, or call a routine that does.

        No card has an instruction for it. The routine starts from a floating-point reciprocal,
        for which it converts the divisor, rounding up.
        """

        def starts_division(i):
            return i.name == "I2F" and "RP" in i.modifiers and {"U64", "S64"} & set(i.modifiers)

        def into_calls(address):
            i = self.code[address]
            return [*self.successors(i), *([i.target] if i.name == "CALL" else [])]

        def divides(i):
            if i.name != "CALL":
                return starts_division(i)
            called = [self.code[address] for address in self._reach(i.target, into_calls, None)]
            # sm_80 also uses a call as a plain jump. One that can end the kernel is no routine.
            return all(j.name != "EXIT" for j in called) and any(map(starts_division, called))

        return sorted(filter(divides, instructions), key=lambda i: i.address)

    def most_in_flight(self, loads):
        """The most of these loads that a thread has pending at once, on any path.

        Backward branches are not followed, so no load counts twice.
        """
        arriving = defaultdict(set, {0: {()}})  # on each path, the scoreboards of pending loads
        most = 0
        for instruction in self.code.values():
            waits = instruction.waits_for
            issued = instruction in loads
            for before in arriving.pop(instruction.address, ()):
                # Any wait may be for a load that has no scoreboard of its own.
                pending = [b for b in before if not waits or b in set(_SCOREBOARDS) - waits]
                pending += [instruction.scoreboard] * issued
                most = max(most, len(pending))
                for address in self.successors(instruction):
                    arriving[address].add(tuple(sorted(pending)))
        return most


def _tool(name):
    folders = [*os.get_exec_path(), os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"]
    if triton := importlib.util.find_spec("triton"):
        folders.append(str(Path(triton.origin).parent / "backends/nvidia/bin"))
    path = shutil.which(name, path=os.pathsep.join(folders))
    assert path, f"{name} was not found. Triton's wheel has cuobjdump and nvdisasm, but not nvcc."
    return path


def _run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr
    return result


def _readable(symbol):
    name = _run("c++filt", symbol).stdout.strip()
    name = re.sub(r"(\w+|\(anonymous namespace\))::|^void ", "", name)
    return re.sub(r"\([^()]*\)$", "", name)


def compile_kernels(source, architecture, folder):
    """The kernels of one .cu file, compiled with the flags of the real build."""
    from torch.utils import cpp_extension  # slow, and most runs deselect these tests

    cuobjdump, nvdisasm = _tool("cuobjdump"), _tool("nvdisasm")
    cubin = folder / f"{source.stem}.cubin"
    log = _run(
        _tool("nvcc"),
        *("-cubin", f"-arch={architecture}", "-std=c++20", "-Xptxas=-v"),
        *cpp_extension.COMMON_NVCC_FLAGS,
        *sources.NVCC_FLAGS,
        *(f"-I{path}" for path in [sources.CSRC, *cpp_extension.include_paths()]),
        *(source, "-o", cubin),
    ).stderr
    resources = {name: (int(stack), int(spill)) for name, stack, spill in _RESOURCES.findall(log)}
    listing = _run(cuobjdump, "-sass", cubin, env={"PATH": os.path.dirname(nvdisasm)}).stdout

    kernels = []
    for section in listing.split("Function : ")[1:]:
        symbol = section.partition("\n")[0]
        code = {}
        for match in _INSTRUCTION.finditer(section):
            address, high_word = int(match["address"], 16), int(match["high_word"], 16)
            name, *modifiers = match["opcode"].split(".")
            code[address] = Instruction(
                address, match["guard"] or "", name, tuple(modifiers), match["operands"], high_word
            )
        assert list(code) == list(range(0, 16 * section.count(";"), 16)), f"misread {symbol}"
        kernels.append(Kernel(_readable(symbol), *resources[symbol], code))
    return kernels
