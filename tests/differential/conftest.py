import pytest

from differential.paths import Devices


def pytest_addoption(parser):
    parser.addoption(
        "--calls", type=int, help="make only this many calls on each path, and do not count them"
    )


def pytest_collection_modifyitems(config, items):
    """The device `cpu` compares the CPU kernels with themselves, which only a rehearsal wants."""
    if config.getoption("device") != "emulated" and not config.getoption("calls"):
        idle = [
            item
            for item in items
            if "devices" in item.fixturenames and item.callspec.params["device"] == "cpu"
        ]
        config.hook.pytest_deselected(items=idle)
        items[:] = [item for item in items if item not in idle]


@pytest.fixture
def devices(device, emulator, request):
    return Devices(device, emulator, request.config.getoption("calls"))
