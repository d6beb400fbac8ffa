"""Divides the GPUs that a job has on one host among the ranks or the tasks there."""

from __future__ import annotations

import os
from collections.abc import Mapping

_ROCR = "ROCR_VISIBLE_DEVICES"
_WITHIN_ROCR = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
"""On AMD's GPUs, the numbers in these are positions among the devices that ROCR_VISIBLE_DEVICES leaves."""
DEVICE_VARIABLES = (_ROCR, *_WITHIN_ROCR, "ZE_AFFINITY_MASK")


def _has_only_amd_gpus() -> bool:
    return os.path.exists("/dev/kfd") and not os.path.exists("/dev/nvidiactl")


def cuda_devices(env: Mapping[str, str], granted: int) -> list[str]:
    """The names of a job's GPUs, if CUDA_VISIBLE_DEVICES alone can divide them among its tasks."""
    devices = [device for device in env.get("CUDA_VISIBLE_DEVICES", "").split(",") if device]
    return devices if 0 < granted <= len(devices) and not _has_only_amd_gpus() else []


class HostGpus:
    def __init__(self, env: Mapping[str, str], granted: int) -> None:
        lists = {name: [device for device in env.get(name, "").split(",") if device] for name in DEVICE_VARIABLES}
        self._lists = {name: devices for name, devices in lists.items() if devices and granted}
        self._total = min(map(len, self._lists.values()), default=granted)
        self._given = 0
        self.are_unnamed = granted > 0 and not self._lists
        # Slurm by default gives all its variables the same list, whoever made the GPUs. Dividing both layers of
        # AMD's would leave a rank with none, so only one of them is divided.
        inner = [name for name in _WITHIN_ROCR if name in self._lists]
        self._repeats_rocr = _has_only_amd_gpus() and all(lists[name] == lists[_ROCR] for name in inner)
        self._keeps_rocr = bool(inner) and not self._repeats_rocr

    def take(self, wanted: int) -> tuple[int, dict[str, str]]:
        """Return how many GPUs the next rank gets, and the variables that name them. Too few GPUs are shared."""
        count = min(wanted, self._total)
        positions = [(self._given + i) % self._total for i in range(count)]
        self._given += wanted
        variables = {}
        for name, devices in self._lists.items():
            if name in _WITHIN_ROCR and self._repeats_rocr:
                variables[name] = ",".join(map(str, range(count)))
            elif not (name == _ROCR and self._keeps_rocr and count):
                variables[name] = ",".join(devices[position] for position in positions)
        return count, variables
