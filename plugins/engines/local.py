"""The local engine: finds out what this machine has, and how much of it is ours."""

from __future__ import annotations

import math
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from submitter.engine import Machine, MachineEngine, SchedulerError, run_command

CGROUP_ROOT, CGROUP_MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"
_GRID_MEMORY = ("mem_free", "m_mem_free", "virtual_free", "h_vmem", "h_rss")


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


class Share(NamedTuple):
    """What a scheduler has granted on this host. None stands for what it does not say."""

    slots: int | None = None
    memory_mb: int | None = None
    gpus: int | None = None
    gpu_names: str = ""
    """In the scheduler's spelling, such as `CUDA0,CUDA1`."""


class LocalEngine(MachineEngine):
    """Runs tasks on this machine, within its CPU affinity, its cgroups' limits and any allocation that it is in."""

    Options = LocalOptions
    options: LocalOptions

    def machine(self) -> Machine:
        slots = self.options.slots or _slots(self._shares)
        gpus = _gpus(self._shares) if self.options.gpus is None else [str(gpu) for gpu in self.options.gpus]
        return Machine(slots, self.options.memory_mb or _memory_mb(self._shares), gpus)

    @cached_property
    def _shares(self) -> list[Share]:
        """There can be several, as when an HTCondor worker runs inside a Slurm job."""
        return [share for find in (_condor_share, _grid_share, _slurm_share) if (share := find(os.environ))]


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _ask(*argv: str) -> str:
    """Return a command's output, or nothing if it is missing or fails."""
    try:
        reply = run_command(argv, env=os.environ, timeout_s=20) if shutil.which(argv[0]) else None
    except SchedulerError:
        return ""
    return reply.stdout if reply and reply.code == 0 else ""


def _number(text: str | None) -> int:
    return int(text) if text and text.isdecimal() else 0


def _cgroup_limits(controller: str, *names: str) -> Iterator[list[int]]:
    """Yield the numbers in these files, for each of our cgroup and its ancestors that sets a limit in them.

    In cgroup v2, the controller is the empty string.
    """
    memberships = re.findall(r"^\d+:([^:]*):(.*)", _read(CGROUP_MEMBERSHIP), re.M)
    parts = next((path for kinds, path in memberships if controller in kinds.split(",")), "").split("/")
    # A container may have its own group mounted as the root, so that the folders below do not exist.
    for depth in range(len(parts)):
        folder = os.path.join(CGROUP_ROOT, controller, *parts[: depth + 1])
        numbers = [_number(word) for name in names for word in _read(f"{folder}/{name}").split() or [""]]
        if all(numbers):
            yield numbers


def _slots(shares: Sequence[Share]) -> int:
    quotas = [*_cgroup_limits("", "cpu.max"), *_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    cores, limits = len(os.sched_getaffinity(0)), [share.slots for share in shares if share.slots]
    # A site may hand out more slots than a host has cores. Only a binding to some of them narrows the grant.
    if not limits or cores < (os.cpu_count() or 0):
        limits.append(cores)
    return min(limits + [math.ceil(quota[0] / quota[-1]) for quota in quotas])


def _memory_mb(shares: Sequence[Share]) -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [[installed], *_cgroup_limits("", "memory.max"), *_cgroup_limits("memory", "memory.limit_in_bytes")]
    return min([limit[0] >> 20 for limit in limits] + [share.memory_mb for share in shares if share.memory_mb])


def _gpus(shares: Sequence[Share]) -> list[str]:
    share = min((share for share in shares if share.gpus is not None), key=lambda s: s.gpus or 0, default=Share())
    if share.gpus == 0:
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        devices = [device.strip() for device in visible.split(",")]
        return [device for device in devices if device.isdecimal() or device.startswith(("GPU-", "MIG-"))][: share.gpus]
    present = list(filter(str.isdecimal, _ask("nvidia-smi", "--query-gpu=index", "--format=csv,noheader").split()))
    named = list(dict.fromkeys(re.findall(r"(?:GPU|MIG)-[0-9a-f]{8}[\w-]*|\d+", share.gpu_names)))
    # A site that hides the other GPUs from the job also numbers the rest anew.
    return named if named and len(named) != len(present) else present[: share.gpus]


def _slurm_share(env: Mapping[str, str]) -> Share | None:
    # An salloc shell on the login host has the job's variables, but not these two, which the worker sets.
    host, slots = env.get("SLURMD_NODENAME"), _number(env.get("SLURM_CPUS_ON_NODE"))
    if not (host and slots and (job := env.get("SLURM_JOB_ID"))):
        return None
    names = env.get("SLURM_STEP_GPUS" if "SLURM_STEP_ID" in env else "SLURM_JOB_GPUS", "")
    gpus = _number(env.get("SLURM_GPUS_ON_NODE")) or len(names.replace(",", " ").split())
    counts = {"NODE": 1, "CPU": slots, "GPU": gpus}
    amounts = [_number(env.get(f"SLURM_MEM_PER_{unit}")) * count for unit, count in counts.items()]
    memory_mb = min(filter(None, amounts), default=0) or _slurm_memory_mb(job, host)
    has_part_of_a_gpu = not gpus and ("SLURM_SHARDS_ON_NODE" in env or "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" in env)
    return Share(slots, memory_mb, None if has_part_of_a_gpu else gpus, names)


def _slurm_memory_mb(job: str, host: str) -> int | None:
    """Ask the controller, since no variable has to show the memory that a job got by default."""
    grants = re.findall(r"^\s+Nodes=(\S+) CPU_IDs=\S+ Mem=(\d+)", _ask("scontrol", "-d", "show", "job", job), re.M)
    for hosts, memory_mb in grants:
        if len(grants) == 1 or host in _ask("scontrol", "show", "hostnames", hosts).split():
            return int(memory_mb)
    return None


def _grid_share(env: Mapping[str, str]) -> Share | None:
    if not ((slots := _number(env.get("NSLOTS"))) and (job := env.get("JOB_ID")) and "SGE_ROOT" in env):
        return None
    here = {name.partition(".")[0] for name in (os.uname().nodename, env.get("HOSTNAME", ""))}
    rows = re.findall(r"^([^.\s]+)\S* (\d+)", _read(env.get("PE_HOSTFILE", "")), re.M)
    slots = sum(int(count) for host, count in rows if host in here) or slots

    # Only the master knows the request, and it does not answer a worker that is no submit host.
    described = _ask("qstat", "-j", job)
    asked = dict(re.findall(r"(\w+)=([^,\s]+)", ",".join(re.findall(r"^hard.resource_list.*", described, re.M))))
    complexes = [row for line in _ask("qconf", "-sc").splitlines() if len(row := line.split()) > 5] if described else []
    times = {row[0]: slots if row[5] == "YES" else 1 for row in complexes if row[5] != "NO"}
    if not described:
        asked = dict(re.findall(r"^(\w+)=(.*)", _read(f"{env.get('SGE_JOB_SPOOL_DIR', '')}/config"), re.M))
    sizes = (_grid_amount(asked.get(name, "")) * times.get(name, 1) / 2**20 for name in _GRID_MEMORY)
    memory_mb = min(filter(None, map(int, sizes)), default=None)

    kinds = {row[0]: row[2] for row in complexes if row[0] in times and row[2] != "MEMORY"}
    counted = [name for name in kinds if re.search("gpu|cuda", name, re.IGNORECASE) and "mem" not in name.lower()]
    gpus = max((math.ceil(_grid_amount(asked.get(name, "")) * times[name]) for name in counted), default=None)
    names = " ".join(env.get(f"SGE_HGR_{name}", "") for name in counted if kinds[name] == "RSMAP")
    return Share(slots, memory_mb, gpus, names)


def _grid_amount(text: str) -> float:
    """Read a number such as `2`, `1.5G` or `500m`. Anything else, such as `INFINITY`, is 0."""
    if not (match := re.match(r"(\d+\.?\d*)([kmgtKMGT]?)", text)):
        return 0
    base = 1000 if match[2].islower() else 1024
    return float(match[1]) * math.pow(base, " KMGT".index(match[2].upper()))


def _condor_share(env: Mapping[str, str]) -> Share | None:
    lines = re.findall(r'^(\w+) = "?(.*?)"?$', _read(env.get("_CONDOR_MACHINE_AD", "")), re.M)
    ad = {name.lower(): value for name, value in lines}
    if not (slots := _number(ad.get("cpus"))):
        return None
    return Share(slots, _number(ad.get("memory")), _number(ad.get("gpus")), ad.get("assignedgpus", ""))
