"""The machine's NVIDIA cards. They are read from NVML: asking CUDA makes a later fork unsafe."""

import ctypes
import functools
import os
from dataclasses import dataclass

Version = tuple[int, int]

_NVML = "libnvidia-ml.so.1"
_DEVICE_FILE = "/dev/nvidiactl"


@dataclass(frozen=True, order=True)
class Card:
    capability: Version
    driver: Version  # the newest CUDA that its driver knows


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


@functools.cache
def installed() -> tuple[Card, ...]:
    """Each kind of card, whether or not this process may use it. Empty if NVML does not say."""
    try:
        nvml = ctypes.CDLL(_NVML)
    except OSError:
        return ()
    if nvml.nvmlInit_v2() != 0:
        return ()
    driver, count, major, minor = (ctypes.c_int() for _ in range(4))
    nvml.nvmlSystemGetCudaDriverVersion_v2(ctypes.byref(driver))
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    found = set()
    for index in range(count.value):
        card = ctypes.c_void_p()
        # A card that belongs to another job of a cluster is counted, but cannot be opened.
        failed = nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(card))
        if failed or nvml.nvmlDeviceGetCudaComputeCapability(
            card, ctypes.byref(major), ctypes.byref(minor)
        ):
            continue
        found.add(Card((major.value, minor.value), divmod(driver.value // 10, 100)))
    nvml.nvmlShutdown()
    return tuple(sorted(found))


def any_visible() -> bool:
    # CUDA reads this list up to its first entry that names no card.
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if not (first.isdecimal() or first.startswith(("GPU-", "MIG-"))):
        return False
    return bool(installed()) or os.path.exists(_DEVICE_FILE)
