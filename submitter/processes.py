"""Finds, measures and ends the processes below this one."""

import os
import signal
import time
from collections.abc import Collection, Iterable
from typing import TypedDict

PR_SET_CHILD_SUBREAPER = 36
TERMINATION_GRACE_S = 2.0
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGXCPU)
WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
"""Schedulers send these ahead of a suspension or kill. By default they would end the runner."""


class ProcessId(TypedDict):
    """Identifies a process, even across hosts, reboots and the reuse of its pid."""

    machine: str
    boot: str
    pid: int
    birth: int | None


def become_subreaper() -> None:
    """Adopt the orphans below this process, so that none escapes by forking or by `setsid`."""
    import ctypes

    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _stat_fields(pid: int) -> list[bytes]:
    return _read(f"/proc/{pid}/stat").rpartition(b") ")[2].split()


def _all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def identify(pid: int) -> ProcessId:
    boot = _read("/proc/sys/kernel/random/boot_id").decode().strip()
    fields = _stat_fields(pid)
    start_time = int(fields[19]) if fields and fields[0] != b"Z" else None
    return ProcessId(machine=os.uname().nodename, boot=boot, pid=pid, birth=start_time)


def is_alive(process: ProcessId) -> bool | None:
    """Whether the process still runs, or None if it is on another machine or hidden from this user."""
    here = identify(process["pid"])
    if here["machine"] != process["machine"] or (here["boot"] == process["boot"] and _is_hidden(process["pid"])):
        return None
    return here["boot"] == process["boot"] and here["birth"] is not None and here["birth"] == process["birth"]


def _is_hidden(pid: int) -> bool:
    """Whether another user's process has this id, on a host that mounts /proc with `hidepid`."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError) and not _stat_fields(pid)
    return False


def descendants(keep: Collection[int] = ()) -> list[int]:
    """Live processes below this one, except the trees of `keep`."""
    children: dict[int, list[int]] = {}
    zombies = set()
    for pid in _all_pids():
        if (fields := _stat_fields(pid)) and pid not in keep:
            children.setdefault(int(fields[1]), []).append(pid)
            # A zombie's other threads may live on.
            if fields[0] == b"Z" and fields[17] == b"1":
                zombies.add(pid)
    found = list(children.get(os.getpid(), ()))
    for pid in found:
        found.extend(children.get(pid, ()))
    return [pid for pid in found if pid not in zombies]


def with_variable(variable: str) -> list[int]:
    """Other processes whose environment holds `NAME=value`."""
    entry = os.fsencode(variable)
    others = (pid for pid in _all_pids() if pid != os.getpid())
    return [pid for pid in others if entry in _read(f"/proc/{pid}/environ").split(b"\0")]


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except (ProcessLookupError, PermissionError):
            continue


def end_descendants(grace_s: float = TERMINATION_GRACE_S, keep: Collection[int] = ()) -> None:
    """Send the descendants SIGTERM, then SIGKILL until none is left. The caller reaps them."""
    left = descendants(keep)
    send(left, signal.SIGTERM)
    send(left, signal.SIGCONT)
    kill_at = time.monotonic() + grace_s
    # A process stuck in the kernel, or one of another user, must not hold the runner for ever.
    while left and time.monotonic() < kill_at + 30:
        if time.monotonic() >= kill_at:
            send(left, signal.SIGKILL)
        time.sleep(0.01)
        left = descendants(keep)


def _kilobytes(path: str, names: tuple[bytes, ...]) -> int:
    return sum(int(line.split()[1]) for line in _read(path).splitlines() if line.startswith(names))


def memory_in_use_mb(exact_above_mb: float) -> float:
    """Measure the descendants' memory. Mapped files are left out, because the kernel can reclaim them."""
    pids = descendants()
    rough = sum(_kilobytes(f"/proc/{pid}/status", (b"RssAnon:", b"RssShmem:")) for pid in pids) / 1024
    if rough <= exact_above_mb or len(pids) == 1:
        return rough
    # Forked processes share pages. Counting those once is slow, so it is done only when it matters.
    shares = sum(_kilobytes(f"/proc/{pid}/smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:")) for pid in pids)
    return shares / 1024 or rough


class OomKillCounter:
    """The kernel's count of out-of-memory kills in this process's control group."""

    def __init__(self, root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> None:
        self.path = ""
        for line in _read(membership).decode(errors="replace").splitlines():
            _, controllers, group = line.split(":", 2)
            if "memory" in controllers.split(","):
                self.path = f"{root}/memory{group}/memory.oom_control"
            elif not controllers and not self.path:
                self.path = f"{root}{group}/memory.events"
        group = self.path.removeprefix(root)
        if self.path and not os.path.exists(self.path):
            # In a container, the groups that this process is told of may be mounted elsewhere.
            mounts = (line.split() for line in _read("/proc/self/mountinfo").decode(errors="replace").splitlines())
            paths = (
                f"{row[4]}{group.removeprefix('/memory')}" for row in mounts if row[3] == "/" and "cgroup" in row[-3]
            )
            self.path = next(filter(os.path.exists, paths), self.path)
        # Slurm's groups are job_ID/step_batch/..., and from 26.05 on SLUID/step_batch/... with cgroup v2.
        self.is_of_a_job = "/job" in group or "/step_" in group
        """Whether a scheduler made the group for one job, so that no other work's kills are counted."""
        self._seen = self._count()

    def _count(self) -> int:
        return sum(int(line.split()[1]) for line in _read(self.path).splitlines() if line.startswith(b"oom_kill "))

    def has_risen(self) -> bool:
        before, self._seen = self._seen, self._count()
        return self._seen > before
