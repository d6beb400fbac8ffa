"""Where PyTorch computes."""

from __future__ import annotations

import torch

from submitter.stage import Task

from .log import log


def take_device(task: Task) -> torch.device:
    """Keep to the task's slots, and use its GPU if it has one."""
    torch.set_num_threads(task.slots)
    if task.gpus and torch.cuda.is_available():
        log(f"training on {torch.cuda.get_device_name()}")
        return torch.device("cuda")
    reason = ": a GPU was granted, but PyTorch finds no CUDA device" if task.gpus else ""
    log(f"training on the CPU{reason}")
    return torch.device("cpu")
