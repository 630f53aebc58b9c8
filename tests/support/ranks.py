"""Runs a test file's `SCENARIOS` on two gloo ranks that talk over loopback.

Starting the ranks costs more than the scenarios, so one launch runs all of a file's, with this
file as the worker script, and each test reads one outcome.
"""

import functools
import inspect
import json
import os
import runpy
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

RANKS = 2


def loopback_environment():
    if not (dist.is_available() and dist.is_gloo_available()):
        pytest.skip("needs the gloo backend")
    return {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def assert_passes(scenario):
    exit_codes, outcomes = launch(inspect.getfile(scenario))
    assert exit_codes == [0] * RANKS
    for outcome in outcomes:
        assert outcome[scenario.__name__] == "passed", outcome[scenario.__name__]


@functools.cache
def launch(file):
    env = loopback_environment()
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            subprocess.Popen([sys.executable, __file__, file, str(rank), folder], env=env)
            for rank in range(RANKS)
        ]
        try:
            exit_codes = [rank.wait(timeout=1200) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
        return exit_codes, [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]


def work(file, rank, folder):
    sys.path.append(str(Path(__file__).parents[1]))  # as pytest does, for helpers in packages
    scenarios = runpy.run_path(file)["SCENARIOS"]
    store = dist.FileStore(str(folder / "store"), RANKS)
    timeout = timedelta(minutes=10)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timeout)
    outcomes = {}
    for scenario in scenarios:
        try:
            scenario()
            outcomes[scenario.__name__] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[scenario.__name__] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
