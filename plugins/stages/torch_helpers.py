"""Setting up PyTorch in a task: its device, and the `torch.distributed` group of the workers."""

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
from .torch_store import MeetingStore

_GET_INTERFACE_ADDRESS = 0x8915


def choose_device(task: Task, work: str = "training") -> torch.device:
    """Limit PyTorch's threads to the task's slots, and return the task's GPU if it has one, or else the CPU."""
    torch.set_num_threads(task.slots)
    if task.gpus and torch.cuda.is_available():
        log(f"{work} on {torch.cuda.get_device_name()}")
        return torch.device("cuda")
    reason = ": a GPU was granted, but PyTorch finds no CUDA device" if task.gpus else ""
    log(f"{work} on the CPU{reason}")
    return torch.device("cpu")


@contextmanager
def worker_group(task: Task) -> Iterator[None]:
    """Make the ranks of this task's role the default process group."""
    meeting = meeting_of(task)
    # By default Gloo listens on the address of the host's name, even when all ranks are on one host.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface_with(meeting.address))
    store = MeetingStore(meeting, task.role)
    distributed.init_process_group("gloo", store=store, rank=task.rank, world_size=task.ranks)
    yield
    # This is skipped after a failure, so that this rank's error is recorded before the others see it leave.
    distributed.barrier()
    distributed.destroy_process_group()


def rank_and_size() -> tuple[int, int]:
    """Return this worker's rank and the number of workers. Outside a process group, that is (0, 1)."""
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


def sum_over_workers(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the group, in one exchange. Outside a group they stay as they are."""
    if rank_and_size()[1] == 1:
        return
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    distributed.all_reduce(flat)
    for tensor, total in zip(tensors, torch.split(flat, [tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view_as(tensor))


def _interface_with(address: str) -> str:
    """Return the name of the network interface that has this IPv4 address."""
    if address.startswith("127."):
        return "lo"
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no address
                answer = fcntl.ioctl(handle, _GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
                if answer[20:24] == socket.inet_aton(address):
                    return name
    raise InputError(f"no interface of this host has the address {address}", "Set GLOO_SOCKET_IFNAME to one.")
