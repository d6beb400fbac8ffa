"""The local engine: finds out what this machine has."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from submitter.engine import Machine, MachineEngine, SchedulerError, run_command


@dataclass(frozen=True)
class LocalOptions:
    """Overrides for what is detected on this machine."""

    slots: int | None = None
    memory_mb: int | None = None
    gpus: Sequence[int | str] | None = None
    """Values for CUDA_VISIBLE_DEVICES."""
    mpi_launcher: Sequence[str] = ()
    """The command that starts MPI ranks, in place of `mpiexec`."""

    def __post_init__(self) -> None:
        for name in ("slots", "memory_mb"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"{name} is {value}. Give 1 or more.")


class LocalEngine(MachineEngine):
    """Runs tasks on this machine, within its CPU affinity and cgroup limits."""

    Options = LocalOptions
    options: LocalOptions

    def machine(self) -> Machine:
        gpus = _gpus() if self.options.gpus is None else [str(gpu) for gpu in self.options.gpus]
        return Machine(self.options.slots or _slots(), self.options.memory_mb or _memory_mb(), gpus)


def _container_limit(*names: str) -> list[int]:
    """Read the numbers in these cgroup files. The list is empty if there is no limit."""
    try:
        words = []
        for name in names:
            with open(f"/sys/fs/cgroup/{name}") as file:
                words += file.read().split()
        return [int(word) for word in words] if int(words[0]) > 0 else []
    except (OSError, ValueError, IndexError):
        return []


def _slots() -> int:
    cores = len(os.sched_getaffinity(0))
    quota = _container_limit("cpu.max") or _container_limit("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(quota[0] / quota[1])) if quota else cores


def _memory_mb() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *_container_limit("memory.max"), *_container_limit("memory/memory.limit_in_bytes")]) >> 20


def _gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        devices = [device.strip() for device in visible.split(",")]
        return [device for device in devices if device.isdecimal() or device.startswith(("GPU-", "MIG-"))]
    if not shutil.which("nvidia-smi"):
        return []
    try:
        reply = run_command(["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"], env=os.environ, timeout_s=20)
    except SchedulerError:
        return []
    return [line for line in reply.stdout.split() if line.isdecimal()] if reply.code == 0 else []
