import pytest

from differential.paths import Devices


def pytest_collection_modifyitems(config, items):
    """Without the emulator, the device `cpu` would compare the CPU kernels with themselves."""
    if config.getoption("device") != "emulated":
        idle = [
            item
            for item in items
            if "devices" in item.fixturenames and item.callspec.params["device"] == "cpu"
        ]
        config.hook.pytest_deselected(items=idle)
        items[:] = [item for item in items if item not in idle]


@pytest.fixture
def devices(device, emulator):
    return Devices(device, emulator)
