"""The environment of Slurm's commands, which sbatch also passes on to the job.

The user's own Slurm variables act as they do for plain sbatch, on a first attempt and on a retry alike. Those that
Slurm has set for a surrounding job do not.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable

from .directives import is_for_tasks
from .tokens import TOKEN_VARIABLE, Token

CARRIER_VARIABLE = "SUBMIT_SLURM_VARIABLES"
"""Holds the user's own variables as JSON, because inside a job they cannot be told from Slurm's."""
_SET_IN_JOBS = re.compile(
    r"(SLURM|SLURMD|SRUN|PMI|PMIX)_.*|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
    r"|SBATCH_(CPU|MEM)_BIND.*|CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
)
_CONNECTION = re.compile(r"SLURM_(CONF|CONF_SERVER|CLUSTERS|JWT|SACK_.*)")
"""These say how to reach the controller."""
_NEVER_PASSED = re.compile(
    r"(SQUEUE|SINFO|SCANCEL|SCONTROL)_.*|SBATCH_(JOB_NAME|ARRAY_INX|OUTPUT|ERROR|WAIT|EXPORT)"
    r"|SLURM_(ARRAY_.*|MEM_PER_.*|CPUS_PER_TASK|NTASKS|RESTART_COUNT)"
)
"""These would change what we read from a command's output, or what the job script reads as its grant."""
_FLAG_NAMES = {"SBATCH_TIMELIMIT": "time", "SBATCH_MEM_PER_NODE": "mem"}
_SAME_REQUEST = [re.compile(p) for p in (r"mem(-per-.*)?", r"gres|gpus(-per-.*)?", r"cpus-per-.*|tres-per-task")]
"""Flags that ask for one thing in different ways."""


def command_environment() -> dict[str, str]:
    """Return the environment for any of Slurm's commands."""
    env = {name: value for name, value in os.environ.items() if not _NEVER_PASSED.fullmatch(name)}
    if "SLURM_JOB_ID" not in env:
        return env
    env = {
        name: value for name, value in env.items() if _CONNECTION.fullmatch(name) or not _SET_IN_JOBS.fullmatch(name)
    }
    # A worker has its own way to authenticate, which these would override.
    if TOKEN_VARIABLE in env and Token(env[TOKEN_VARIABLE], TOKEN_VARIABLE).expired_at:
        del env[TOKEN_VARIABLE]
    if not os.path.exists(env.get("SLURM_SACK_SOCKET", "/")):
        del env["SLURM_SACK_SOCKET"]
    return {**json.loads(env.get(CARRIER_VARIABLE, "{}")), **env}


def job_environment(flags: Iterable[str], *, is_follow_up: bool) -> dict[str, str]:
    """Return the environment for sbatch, without the variables that would override these flags of the script."""
    env, requests = command_environment(), set(map(_request, flags))
    own = {
        name: value
        for name, value in env.items()
        if name.startswith("SBATCH_") or (_SET_IN_JOBS.fullmatch(name) and not _CONNECTION.fullmatch(name))
    }
    for name in own:
        flag = _FLAG_NAMES.get(name, name.removeprefix("SBATCH_").lower().replace("_", "-"))
        if name.startswith("SBATCH_") and (_request(flag) in requests or (is_follow_up and is_for_tasks(flag))):
            del env[name]
    return env | {CARRIER_VARIABLE: json.dumps(own)}


def _request(flag: str) -> object:
    return next((pattern for pattern in _SAME_REQUEST if pattern.fullmatch(flag)), flag)
