"""The environment that `qsub -V` hands to a job."""

from __future__ import annotations

import base64
import os
import re
import shlex

CARRIER = "SUBMIT_CARRIED_"
"""Variables with this prefix hold pieces of a shell script, in base64, that the job script runs first."""
LONGEST_VALUE = 4000
"""Grid Engine cuts a variable at 10,000 bytes, and reads the rest as more variables."""

_SET_FOR_A_JOB = re.compile(
    r"JOB_(ID|NAME|SCRIPT)|NSLOTS|NHOSTS|NQUEUES|PE|PE_HOSTFILE|QUEUE|REQUEST|REQNAME|RESTARTED|ENVIRONMENT|ARC"
    r"|TMP|TMPDIR|SGE_(O_|TASK_|HGR_|STD|CKPT_|JOB_)\w*|SGE_(ACCOUNT|CWD_PATH|BINDING|ARCH|BINARY_PATH)"
)
_OF_THIS_HOST = ("HOSTNAME", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_DROPPED_BY_THE_SCHEDULER = re.compile(r"LD_\w+|GCONV_PATH|LOCPATH|NLSPATH|TZDIR")


def inherited() -> dict[str, str]:
    """Without what belongs to this host, or to a surrounding job."""
    env = {name: value for name, value in os.environ.items() if name not in _OF_THIS_HOST}
    if "JOB_ID" not in env or "SGE_O_HOST" not in env:
        return env
    # Each job puts its temporary folder in front, so the PATH would grow with every follow-up.
    if (temporary := env.get("TMPDIR") or env.get("TMP")) and "PATH" in env:
        env["PATH"] = env["PATH"].removeprefix(f"{temporary}:")
    return {name: value for name, value in env.items() if not _SET_FOR_A_JOB.fullmatch(name)}


def for_qsub(*, in_utc: bool) -> dict[str, str]:
    """`-a` is read in qsub's time zone, where an hour can occur twice. With `in_utc` the job still gets ours."""
    env = inherited()
    carried = {name: value for name, value in env.items() if _would_be_damaged(name, value)}
    # qsub itself needs its search paths.
    env = {name: value for name, value in env.items() if name not in carried or name in ("PATH", "LD_LIBRARY_PATH")}
    lines = [f"export {name}={shlex.quote(value)}" for name, value in carried.items()]
    if in_utc:
        lines.append(f"export TZ={shlex.quote(env['TZ'])}" if "TZ" in env else "unset TZ")
        env["TZ"] = "UTC0"
    text = base64.b64encode(os.fsencode("\n".join(lines))).decode()
    starts = range(0, len(text), LONGEST_VALUE)
    return env | {f"{CARRIER}{index:04}": text[start : start + LONGEST_VALUE] for index, start in enumerate(starts)}


def _would_be_damaged(name: str, value: str) -> bool:
    is_awkward = len(os.fsencode(value)) > LONGEST_VALUE or "\n" in value or "\\" in value
    return name.isascii() and name.isidentifier() and (is_awkward or bool(_DROPPED_BY_THE_SCHEDULER.fullmatch(name)))
