"""Each check of machine code finds the fault that planted.cu holds for it, and no other."""

from pathlib import Path

import pytest

from machine_code.sass import compile_kernels

pytestmark = pytest.mark.machine_code


@pytest.fixture(scope="module")
def planted(architecture, tmp_path_factory):
    source = Path(__file__).with_name("planted.cu")
    kernels = compile_kernels(source, architecture, tmp_path_factory.mktemp(architecture))
    return {kernel.name: kernel for kernel in kernels}


def those(planted, condition):
    return {name for name, kernel in planted.items() if condition(kernel)}


def test_spills_and_local_memory(planted):
    assert those(planted, lambda k: k.spilled_bytes) == {"spills"}
    assert those(planted, lambda k: k.stack_bytes) == {"spills", "local_array"}
    assert those(planted, lambda k: k.local_accesses()) == {"spills", "local_array"}


def test_atomics(planted):
    expected = {f"global_atomic<{dtype}>" for dtype in ("__half", "float", "double")}
    assert those(planted, lambda k: k.atomics()) == {*expected, "shared_atomic"}


@pytest.mark.parametrize("access", ["LDG", "STG"])
def test_width(planted, access):
    assert len(planted["wide_copy"].wide(access)) == 1
    assert len(planted["narrow_copy"].wide(access, 8)) == 1
    assert not planted["wide_copy"].wide(access, 8)
    assert not planted["narrow_copy"].wide(access)


def test_loops(planted):
    names = "wide_copy", "remainder_in_loop", "quotient_per_run"
    assert [len(planted[name].loops) for name in names] == [0, 1, 2]
    assert [len(planted[name].innermost_loops()) for name in names] == [0, 1, 1]


def test_64_bit_division(planted):
    per_element = {"quotient_in_loop<long>", "quotient_in_loop<unsigned long>", "remainder_in_loop"}
    assert those(planted, lambda k: any(map(k.divisions, k.innermost_loops()))) == per_element
    in_any_loop = those(planted, lambda k: any(map(k.divisions, k.loops)))
    assert in_any_loop == {*per_element, "quotient_per_run"}


@pytest.mark.parametrize(("name", "expected"), [("loads_together", 4), ("loads_in_turn", 1)])
def test_loads_in_flight(planted, name, expected):
    loads = planted[name].wide("LDG")
    assert len(loads) == 4
    assert planted[name].most_in_flight(loads) == expected
