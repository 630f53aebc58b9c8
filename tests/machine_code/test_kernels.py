"""What the compiler made of the CUDA kernels. Needs nvcc and torch's headers, but no GPU."""

import re

import pytest

from machine_code.sass import compile_kernels
from precise._build import sources

pytestmark = pytest.mark.machine_code

BYTES = {"double": 8, "float": 4, "BFloat16": 2, "Half": 2}
# Each kernel, and its instantiations: by dtype and pass; by dtypes and pairing; by dtypes.
FAST = {"srelu_planes": 4 * 3, "srelu_columns": 4 * 3, "rotary_packs": 7 * 2, "cast": 4 * 4}
OTHER = {"srelu_finish": 1, "rotary_general": 2, "rotary_table_grads": 1}
# kSreluPacksInFlight, kRotaryRowsPerThread and kCastPacksPerThread.
UNROLL = 4


@pytest.fixture(scope="module")
def kernels(architecture, tmp_path_factory):
    folder = tmp_path_factory.mktemp(architecture)
    files = [sources.CSRC / name for name in sources.find("ops/*/*.cu")]
    return [kernel for file in files for kernel in compile_kernels(file, architecture, folder)]


def family(kernel):
    return kernel.name.partition("_kernel")[0]


def select(kernels, *families):
    return [kernel for kernel in kernels if family(kernel) in families]


def wide_accesses(kernel):
    """How many 128-bit loads of its inputs, and stores, a thread should make in one go."""
    arguments = kernel.name.partition("<")[2].removesuffix(">").split(", ")
    if family(kernel) == "cast":  # only the wider side moves 16 bytes at a time
        source, result = (BYTES[dtype] for dtype in arguments)
        return UNROLL * (source >= result), UNROLL * (result >= source)
    if family(kernel) == "rotary_packs":  # both halves of each row
        return 2 * UNROLL, 2 * UNROLL
    is_backward = arguments[1] != "(SreluPass)0"
    packs = UNROLL // 2 if arguments[1] == "(SreluPass)2" else UNROLL
    return packs * (1 + is_backward), packs


def main_path(kernel, name):
    """Leaves out rotary's loops, which only copy the features that pass through."""
    accesses = set(kernel.wide(name))
    return accesses.difference(*kernel.loops) if family(kernel) == "rotary_packs" else accesses


def assert_none(faults, known):
    """Faults in the kernels whose names match `known` are reported as expected failures."""
    assert not {name: fault for name, fault in faults.items() if not re.match(known, name)}
    if faults:
        pytest.xfail(f"known: {faults}")


def test_every_kernel_is_accounted_for(kernels):
    found = {family(kernel): len(select(kernels, family(kernel))) for kernel in kernels}
    assert found == FAST | OTHER


def test_no_spills_or_local_memory(kernels):
    faults = {
        k.name: f"{k.stack_bytes} bytes of stack, {k.spilled_bytes} spilled"
        for k in kernels
        if k.stack_bytes or k.spilled_bytes or k.local_accesses()
    }
    assert not faults


def test_no_atomics(kernels):
    assert not {kernel.name: kernel.atomics() for kernel in kernels if kernel.atomics()}


def test_fast_paths_move_128_bits_at_a_time(kernels):
    for kernel in select(kernels, *FAST):
        loads, stores = wide_accesses(kernel)
        assert len(main_path(kernel, "LDG")) >= loads, kernel.name
        assert len(main_path(kernel, "STG")) >= stores, kernel.name


def test_fast_paths_issue_their_loads_before_waiting(kernels):
    faults = {}
    for kernel in select(kernels, *FAST):
        loads, _ = wide_accesses(kernel)
        if (pending := kernel.most_in_flight(main_path(kernel, "LDG"))) < loads:
            faults[kernel.name] = f"{pending} of {loads}"
    assert_none(faults, known=r"srelu_\w+<double")


def test_no_division_in_the_loops_of_fast_paths(kernels):
    """Threads divide to find their first element, and to fetch a tile's parameters."""
    for kernel in select(kernels, "srelu_planes", "srelu_columns", "rotary_packs"):
        loops = [loop for loop in kernel.loops if any(i.is_wide for i in loop)]
        assert loops or family(kernel) == "rotary_packs", kernel.name
        assert not kernel.divisions(set().union(*loops)), kernel.name


def test_cast_never_divides(kernels):
    for kernel in select(kernels, "cast"):
        assert not kernel.divisions(kernel.code.values()), kernel.name


def test_no_division_per_term_of_a_sum(kernels):
    """The table gradients do divide once per run of rows, in the loop around this one."""
    for kernel in select(kernels, "srelu_finish", "rotary_table_grads"):
        loops = [loop for loop in kernel.innermost_loops() if loop & set(kernel.find("LDG"))]
        assert loops, kernel.name
        assert not kernel.divisions(set().union(*loops)), kernel.name


def test_the_general_rotary_kernel_divides_once_per_thread(kernels):
    """A thread takes one pair, so this slow path does pay for a division per pair and dimension."""
    for kernel in select(kernels, "rotary_general"):
        assert not set(kernel.find("LDG", "STG")) & set().union(*kernel.loops), kernel.name
