"""Translates `#SBATCH` lines, which slurmrestd ignores, into the fields of a job."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .directives import SWITCHES, minutes
from .rest_versions import Api

Fields = dict[str, Any]

TRACKED_FIELDS = frozenset(
    {"name", "job_name", "comment", "array", "dependency", "hold", "priority", "begin_time", "test_only"}
    | {"script", "argv", "environment", "current_working_directory", "cwd"}
    | {"standard_output", "standard_out", "standard_error"}
)
_MAIL_EVENTS = {
    "ALL": ["BEGIN", "END", "FAIL", "INVALID_DEPENDENCY", "REQUEUE", "STAGE_OUT"],
    "NONE": [],
    "INVALID_DEPEND": ["INVALID_DEPENDENCY"],
    "TIME_LIMIT": ["TIME=100%"],
    **{f"TIME_LIMIT_{share}": [f"TIME={share}%"] for share in (50, 80, 90)},
    **{event: [event] for event in ("BEGIN", "END", "FAIL", "REQUEUE", "STAGE_OUT", "ARRAY_TASKS")},
}


def _megabytes(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]+)(?:([KMGT])B?)?", text.upper())):
        raise ValueError(text)
    kilobytes = int(match[1]) << 10 * "KMGT".index(match[2] or "M")
    return math.ceil(kilobytes / 1024)


def _split(text: str) -> list[str]:
    """Split at commas, except those in brackets, as in `node[1,3]`."""
    return re.split(r",(?![^\[]*\])", text)


def _kill_warning(text: str) -> Fields:
    if not (match := re.fullmatch(r"(B:)?(\w+)(?:@([0-9]+))?", text)):
        raise ValueError(text)
    flags = ["BATCH_JOB"] if match[1] else []
    return {"kill_warning_flags": flags, "kill_warning_signal": match[2], "kill_warning_delay": int(match[3] or 60)}


class _Field(NamedTuple):
    """The job field that an sbatch flag becomes, and how its value is converted. With no name, it gives several."""

    name: str
    convert: Callable[[str], Any] = str


_SAME_NAME = ("account", "array", "comment", "dependency", "licenses", "nodes", "partition", "prefer", "qos", "wckey")
_COMMON_FIELDS = {
    **{flag: _Field(flag) for flag in _SAME_NAME},
    "constraint": _Field("constraints"),
    "cpus-per-task": _Field("cpus_per_task", int),
    "hold": _Field("hold", lambda _: True),
    "job-name": _Field("name"),
    "mail-user": _Field("mail_user"),
    "mem": _Field("memory_per_node", _megabytes),
    "mem-per-cpu": _Field("memory_per_cpu", _megabytes),
    "nice": _Field("nice", int),
    "ntasks": _Field("tasks", int),
    "requeue": _Field("requeue", lambda _: True),
    "reservation": _Field("reservation"),
    "time": _Field("time_limit", minutes),
    "time-min": _Field("time_minimum", minutes),
    "tmp": _Field("temporary_disk_per_node", _megabytes),
}
_SBATCH_STYLE_FIELDS = {
    **_COMMON_FIELDS,
    "begin": _Field("begin_time"),
    "exclude": _Field("exclude_nodes"),
    "exclusive": _Field("exclusive", lambda scope: scope or "exclusive"),
    "gpus": _Field("gpus"),
    "gpus-per-node": _Field("gpus_per_node"),
    "gres": _Field("gres"),
    "kill-on-invalid-dep": _Field("kill_on_invalid_dependency", lambda choice: choice == "yes"),
    "mail-type": _Field("mail_type"),
    "no-requeue": _Field("no_requeue", lambda _: True),
    "nodelist": _Field("nodelist"),
    "open-mode": _Field("open_mode"),
    "signal": _Field("signal"),
}


def _rpc_style_fields(api: Api) -> dict[str, _Field]:
    """Return the fields for v0.0.39 and later, which are named as in Slurm's RPC."""

    def tres(text: str, kind: str = "") -> str:
        return ",".join(f"{api.gres_prefix}{kind}{part}" for part in text.split(","))

    def begin(text: str) -> int | str:
        # v0.0.39 takes only a timestamp. Later versions take `now+N`, which uses the server's clock.
        return int(time.time()) + int(text.removeprefix("now+")) if api.version == 39 else text

    return {
        **_COMMON_FIELDS,
        "begin": _Field("begin_time", begin),
        "exclude": _Field("excluded_nodes", _split),
        "exclusive": _Field("shared", lambda scope: [scope or "none"]),
        "gpus": _Field("tres_per_job", lambda text: tres(text, "gpu:")),
        "gpus-per-node": _Field("tres_per_node", lambda text: tres(text, "gpu:")),
        "gres": _Field("tres_per_node", tres),
        "kill-on-invalid-dep": _Field("flags", lambda choice: [f"{'NO_' * (choice != 'yes')}KILL_INVALID_DEPENDENCY"]),
        "mail-type": _Field("mail_type", lambda text: [e for word in _split(text.upper()) for e in _MAIL_EVENTS[word]]),
        "no-requeue": _Field("requeue", lambda _: False),
        "nodelist": _Field("required_nodes", _split),
        "open-mode": _Field("open_mode", lambda mode: [mode.upper()]),
        "signal": _Field("", _kill_warning),
    }


def to_fields(flags: Mapping[str, str | None], api: Api) -> Fields:
    """Translate sbatch flags into job fields. Raise ValueError, naming the directive, if one cannot be translated."""
    table = _SBATCH_STYLE_FIELDS if api.uses_sbatch_names else _rpc_style_fields(api)
    fields: Fields = {}
    for flag, text in flags.items():
        written = f"-{flag}" if len(flag) == 1 else f"--{flag}"
        if flag not in table:
            raise ValueError(
                f"the directive {written} has no translation for slurmrestd. Set its field in `job_fields`."
            )
        if text is None and flag not in SWITCHES:
            raise ValueError(f"the directive {written} needs a value.")
        name, convert = table[flag]
        try:
            value = convert(text or "")
        except (ValueError, KeyError):
            raise ValueError(f"the directive {written} cannot be {text!r} through slurmrestd.") from None
        if name:
            fields[name] = f"{fields[name]},{value}" if name == "tres_per_node" and name in fields else value
        else:
            fields.update(value)
    return fields


def resize_fields(slots: int, memory_per_cpu_mb: int | None, api: Api) -> Fields:
    total = {"tasks": 1} if api.uses_sbatch_names else {"minimum_cpus": slots}
    memory = {"memory_per_cpu": memory_per_cpu_mb} if memory_per_cpu_mb else {}
    return {"cpus_per_task": slots, "minimum_cpus_per_node": slots, **total, **memory}
