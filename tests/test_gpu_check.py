"""The runner behind `make gpu-check`, on stand-in stages."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tools import every_kernel, gpu_check
from tools.gpu_check import Stage

PATIENT = 600  # a limit that no stand-in reaches


def python(code):
    return [sys.executable, "-S", "-c", code]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))

    def run(*stages, **options):
        passed = gpu_check.run(stages, "On a stand-in.", tmp_path, **options)
        return passed, (tmp_path / "report.md").read_text()

    return run


def test_one_report_holds_every_stage(run, tmp_path):
    writes = python(f"open({str(tmp_path / 'times.md')!r}, 'w').write('| 3 TB/s |')")
    passed, report = run(
        Stage("build", PATIENT, python("import os; print(os.environ['PYTHONPATH'])")),
        Stage("benchmark", PATIENT, writes, tables="times.md"),
    )
    assert passed
    assert "| build | passed |" in report
    assert f"\n{gpu_check.ROOT / 'python'}" in report
    assert "\n| 3 TB/s |" in report


@pytest.mark.parametrize(
    ("command", "outcome"),
    [
        (python("raise SystemExit(3)"), "FAILED with status 3"),
        (python("import os; os.kill(os.getpid(), 9)"), "FAILED with status -9"),
        (["no-such-sanitizer"], "FAILED to start"),
    ],
)
def test_a_failure_loses_no_other_result(run, command, outcome):
    passed, report = run(
        Stage("before", PATIENT, python("print(6 * 7)")),
        Stage("bad", PATIENT, command),
        Stage("after", PATIENT, python("print(7 * 8)")),
    )
    assert not passed
    assert f"| bad | {outcome}" in report
    assert "\n42\n" in report
    assert "\n56\n" in report


def test_a_hang_loses_no_other_result(run):
    passed, report = run(Stage("hangs", 0.1, ["sleep", "600"]), Stage("after", PATIENT, ["true"]))
    assert not passed
    assert "| hangs | TIMED OUT |" in report
    assert "| after | passed |" in report


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_stage_that_ignores_the_interrupt_is_killed_with_its_children(monkeypatch):
    monkeypatch.setattr(gpu_check, "GRACE_SECONDS", 0.1)
    code = """
import signal, subprocess
signal.signal(signal.SIGINT, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(child.pid, flush=True)
child.wait()
"""
    with subprocess.Popen(python(code), stdout=subprocess.PIPE) as process:
        child = int(process.stdout.readline())
        gpu_check._stop(process)
    assert process.returncode == -9
    for _ in range(600):
        if is_running(child):
            time.sleep(0.05)
    assert not is_running(child)


def test_time_left_over_goes_to_later_stages(run):
    quick, slow = Stage("quick", PATIENT, ["true"]), Stage("slow", 0, ["sleep", "0.2"])
    assert run(quick, slow)[0]
    passed, report = run(quick, slow, only=["slow"])
    assert passed
    assert "quick" not in report


def test_the_report_is_written_before_the_run_ends(run, tmp_path):
    peek = ["cp", str(tmp_path / "report.md"), str(tmp_path / "seen")]
    run(Stage("first", PATIENT, ["true"]), Stage("second", PATIENT, peek))
    assert "| first | passed |" in (tmp_path / "seen").read_text()
    assert "| second | not reached |" in (tmp_path / "seen").read_text()


def test_after_a_failed_build_the_cpu_tests_still_run(run, tmp_path):
    log = tmp_path / "cache/precise/key/cuda.log"
    build = ["sh", "-c", f"mkdir -p {log.parent}; echo 'nvcc fatal' > {log}; exit 1"]
    passed, report = run(
        Stage("build", PATIENT, build),
        Stage("cuda", PATIENT, ["true"]),
        Stage("cpu", PATIENT, ["printenv", "PRECISE_NO_CUDA"], needs_build=False),
    )
    assert not passed
    assert "| cuda | SKIPPED" in report
    assert "| cpu | passed |" in report
    assert (tmp_path / "compiler.log").read_text() == "nvcc fatal\n"


def test_an_earlier_runs_tables_are_not_reported(run, tmp_path):
    (tmp_path / "times.md").write_text("stale")
    assert "stale" not in run(Stage("benchmark", PATIENT, ["false"], tables="times.md"))[1]


def test_the_limits_add_up_to_under_eight_minutes(tmp_path):
    limits = [stage.seconds for stage in gpu_check.plan(tmp_path, rehearse=False)]
    # A stage's overrun comes out of the next one's time, so only the last one's is extra.
    assert gpu_check.PROBE_SECONDS + sum(limits) + gpu_check.GRACE_SECONDS + 1 < 8 * 60


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    result = subprocess.run(
        [sys.executable, gpu_check.__file__, "--out", tmp_path / "new", "--slowdown", "30"],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "No GPU is usable" in result.stderr
    assert "No GPU is usable" in (tmp_path / "new/report.md").read_text()


def test_the_sanitizers_script_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["every_kernel.py", "--device", "cpu"])
    every_kernel.main()
    assert capsys.readouterr().out.count("done") == 3


@pytest.mark.emulator
def test_the_sanitizers_script_reaches_every_kernel():
    """In a process of its own, since the emulator counts every launch that a process has made."""
    code = """
import sys
sys.path.append("tests")
from emulator.backend import Emulator
from tools import every_kernel
with Emulator() as emulator:
    every_kernel.main()
    kernels = emulator.kernels()
assert kernels
assert not (missed := [name for name, launches in kernels.items() if not launches]), missed
"""
    subprocess.run([sys.executable, "-c", code, "--device", "cpu"], cwd=gpu_check.ROOT, check=True)
