"""The rules and the planting behind `make cuda-mutants`, on a small program."""

import os
import subprocess

import pytest

from tools.mutants import planting, rules
from tools.mutants.__main__ import SURVIVORS, read_reasons, report

SOURCE = b"""#include <cstdio>
int64_t sum(const int* x, int count, int x_stride, int out_stride) {
  constexpr int kFirst = 2 - 2;
  int64_t total = kFirst;
  for (int i = kFirst; i < count; ++i) {
    total += x[i * x_stride];  // every other one
  }
  const int* last = x + (count - 1) * out_stride;
  const int64_t scaled = total * (int64_t{1} << 32);
  return scaled - *last;
}
int main() {
  const int x[] = {1, 10, 100, 1000, 10000};
  std::printf("%ld", sum(x, 2, 2, 1));
}
"""


def find(source=SOURCE):
    return {m.name.partition(": ")[2]: m for m in rules.find_mutants("sum.cu", source)}


def test_names_outlast_an_edit_elsewhere():
    assert find().keys() == find(b"// A new line.\nint other;\n" + SOURCE).keys()


def test_constants_are_left_alone():
    assert not [name for name in find() if "2 - 2" in name]


def test_one_build_holds_each_mutant_alone(tmp_path):
    mutants = find()
    kept = planting.plant({"sum.cu": SOURCE}, list(mutants.values()), tmp_path, [])
    subprocess.run(["c++", "-xc++", "-std=c++17", "sum.cu", "-o", "sum"], cwd=tmp_path, check=True)

    def result(change=None):
        (mutant,) = [m for m in kept if change in m.name] if change else [None]
        variables = {**os.environ, "PLANTED_MUTANT": str(mutant.number if mutant else 0)}
        return int(subprocess.check_output([tmp_path / "sum"], env=variables))

    assert result() == (101 << 32) - 10
    assert result("i <= count") == (10101 << 32) - 10
    assert result("=>  total += x[i * out_stride]") == (11 << 32) - 10
    assert result("without total +=") == -10
    assert result("int32_t(") == -10


def test_a_mutant_that_does_not_compile_is_left_out(tmp_path):
    source = b"const int* before(const int* p, int n) { return n < 0 ? p : p - n; }"
    mutants = find(source)
    kept = planting.plant({"sum.cu": source}, list(mutants.values()), tmp_path, [])
    assert [name for name, mutant in mutants.items() if mutant not in kept] == [
        "n < 0 ? p : p - n  =>  n < 0 ? p : n - p"
    ]


@pytest.mark.parametrize(
    ("killer", "reason", "passes"), [("a hang", "", 1), (None, "Why.", 1), (None, "", 0)]
)
def test_only_an_unexplained_survivor_fails(killer, reason, passes, capsys):
    mutant = next(iter(find().values()))
    reasons = read_reasons(f"# A comment\n{mutant.name}\n    {reason}\n")
    assert report({mutant: killer}, reasons) == passes
    assert ("UNEXPLAINED" not in capsys.readouterr().out) == passes


def test_every_recorded_survivor_has_its_reason():
    text = SURVIVORS.read_text(encoding="utf-8")
    assert list(read_reasons(text)) == [line for line in text.splitlines() if line[:1].isalpha()]
