"""Where PyTorch computes."""

from __future__ import annotations

import fcntl
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, distributed

from submitter.stage import InputError, Task

from .task_helpers import log, meeting_of

_GET_INTERFACE_ADDRESS = 0x8915


def take_device(task: Task) -> torch.device:
    """Keep to the task's slots, and use its GPU if it has one."""
    torch.set_num_threads(task.slots)
    if task.gpus and torch.cuda.is_available():
        log(f"training on {torch.cuda.get_device_name()}")
        return torch.device("cuda")
    reason = ": a GPU was granted, but PyTorch finds no CUDA device" if task.gpus else ""
    log(f"training on the CPU{reason}")
    return torch.device("cpu")


@contextmanager
def worker_group(task: Task) -> Iterator[None]:
    """Make the ranks of this task's role the default process group."""
    meeting = meeting_of(task)
    # Gloo would listen on whatever the host's name stands for, even when all ranks share the host.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface_with(meeting.address))
    # A file in the private folder, where a TCP store would be open to every user of the cluster.
    store = distributed.FileStore(f"{meeting.folder}/{task.role}.store", task.ranks)  # type: ignore[attr-defined]
    distributed.init_process_group("gloo", store=store, rank=task.rank, world_size=task.ranks)
    yield
    # Not after a failure: the others must not see this rank leave before its own error is on record.
    distributed.barrier()
    distributed.destroy_process_group()


def own_place() -> tuple[int, int]:
    """This worker's rank, and how many there are. Outside a group it is the only one."""
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


def sum_over_workers(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the group, in one exchange. Outside a group they stay as they are."""
    if own_place()[1] == 1:
        return
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    distributed.all_reduce(flat)
    for tensor, total in zip(tensors, torch.split(flat, [tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view_as(tensor))


def _interface_with(address: str) -> str:
    if address.startswith("127."):
        return "lo"
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no address
                answer = fcntl.ioctl(handle, _GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
                if answer[20:24] == socket.inet_aton(address):
                    return name
    raise InputError(f"no interface of this host has the address {address}", "Set GLOO_SOCKET_IFNAME to one.")
