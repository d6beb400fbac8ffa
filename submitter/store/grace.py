"""How late a file that another host has written may appear on this one, and the waits that follow from that."""

import os
import time
from collections.abc import Hashable

from ..processes import TERMINATION_GRACE_S

NETWORK_GRACE_S, LOCAL_GRACE_S = 60.0, 3.0
_LOCAL_FILE_SYSTEMS = ("ext4", "ext3", "xfs", "btrfs", "zfs", "tmpfs", "overlay", "f2fs")
MIN_CLAIM_CHECK_S = 1.0


def default_grace_s(path: str) -> float:
    """Judge by how this host mounts the path. An NFS client remembers a missing file for a minute; its server not."""
    try:
        with open("/proc/self/mounts", errors="replace") as mounts:
            kinds = {fields[1]: fields[2] for fields in map(str.split, mounts)}
    except OSError:
        return NETWORK_GRACE_S
    path = os.path.realpath(path)
    while not os.path.ismount(path):
        path = os.path.dirname(path)
    return LOCAL_GRACE_S if kinds.get(path) in _LOCAL_FILE_SYSTEMS else NETWORK_GRACE_S


def claim_check_s(grace_s: float) -> float:
    """How often a runner looks whether its claim is revoked."""
    return max(MIN_CLAIM_CHECK_S, grace_s / 4)


def stops_within_s(grace_s: float) -> float:
    """How long after its claim is revoked a runner may take to see that, and to end its task."""
    return grace_s + claim_check_s(grace_s) + MIN_CLAIM_CHECK_S + TERMINATION_GRACE_S


class Deadlines:
    """Timeouts on this process's own clock. Each starts when it is first asked about."""

    def __init__(self) -> None:
        self._started: dict[Hashable, float] = {}

    def has_passed(self, name: Hashable, seconds: float) -> bool:
        return time.monotonic() - self._started.setdefault(name, time.monotonic()) >= seconds

    def reset(self, name: Hashable) -> None:
        self._started.pop(name, None)
