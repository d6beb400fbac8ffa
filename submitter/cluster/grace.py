"""How late a file written on another host may appear."""

from __future__ import annotations

import os

NETWORK_GRACE_S, LOCAL_GRACE_S = 60.0, 3.0
_LOCAL_FILE_SYSTEMS = ("ext4", "ext3", "xfs", "btrfs", "zfs", "tmpfs", "overlay", "f2fs")


def grace_for(path: str) -> float:
    """NFS remembers a missing file for up to a minute."""
    try:
        with open("/proc/self/mounts") as mounts:
            kinds = {fields[1]: fields[2] for fields in map(str.split, mounts)}
    except OSError:
        return NETWORK_GRACE_S
    path = os.path.realpath(path)
    while not os.path.ismount(path):
        path = os.path.dirname(path)
    return LOCAL_GRACE_S if kinds.get(path) in _LOCAL_FILE_SYSTEMS else NETWORK_GRACE_S
