"""The user's accounts and QOS with their limits, as sacctmgr or slurmrestd lists them, and the partitions."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from submitter.engine import Choice

from .replies import Partition, seconds
from .rest_replies import cluster_name, number

ASSOCIATION_FORMAT = "account,qos,defaultqos,maxwall,maxtres,maxsubmit"
QOS_FORMAT = "name,maxwall,maxtres,maxsubmitpu"
SPELLINGS = (
    Choice("memory_flag", "mem-per-cpu"),
    Choice("gpu_flag", "gpus"),
    Choice("gpu_flag", "gpus-per-node"),
    *(Choice("drop_directives", [flag]) for flag in ("mem", "nodes", "ntasks", "comment")),
)
"""Ways to write a request that some sites insist on."""


class Association(NamedTuple):
    account: Choice
    qos: Sequence[str]
    default_qos: str


def to_choices(
    associations: Sequence[Association], qos: Mapping[str, Choice], partitions: Sequence[Partition], account: str | None
) -> list[Choice]:
    """List the accounts, the QOS that go with the profile's account or else the default one, and the partitions."""
    accounts = {entry.account.value: entry for entry in reversed(associations)}
    default = next((entry for entry in associations if entry.account.is_default), None)
    used = accounts.get(account, default) or next(iter(associations), None)
    choices = [accounts[name].account for name in sorted(accounts)]
    for name in used.qos if used else ():
        is_default = used is not None and name == (used.default_qos or ("normal" if len(used.qos) > 1 else name))
        choices.append(qos.get(name, Choice("qos", name))._replace(is_default=is_default))
    for partition in sorted(partitions, key=lambda p: (not p.is_default, p.is_exclusive, p.time_s or math.inf)):
        limits = qos.get(partition.qos or "", Choice("qos", None))
        time_s = min(filter(None, (partition.time_s, limits.time_s)), default=None)
        choices.append(Choice("queue", partition.name, partition.is_default, time_s, limits.slots))
    return [*choices, *SPELLINGS]


def _rows(output: str, columns: str) -> Iterator[list[str]]:
    return (row for line in output.splitlines() if len(row := line.split("|")) == len(columns.split(",")))


def _limited(option: str, name: str, wall: str, tres: str, submitted: str) -> Choice:
    cpus = re.search(r"\bcpu=([0-9]{1,9})\b", tres)
    max_queued = int(submitted) if submitted.isdecimal() else None
    return Choice(option, name, False, seconds(wall), int(cpus[1]) if cpus else None, max_queued)


def parse_associations(output: str, default_account: str) -> list[Association]:
    return [
        Association(
            _limited("account", account, *limits)._replace(is_default=account == default_account),
            list(filter(None, qos.split(","))),
            default_qos,
        )
        for account, qos, default_qos, *limits in _rows(output, ASSOCIATION_FORMAT)
    ]


def parse_qos(output: str) -> dict[str, Choice]:
    return {row[0]: _limited("qos", *row) for row in _rows(output, QOS_FORMAT)}


def _at(entry: Any, path: str) -> Any:
    for key in path.split("."):
        entry = entry.get(key) if isinstance(entry, Mapping) else None
    return entry


def _limited_in_json(option: str, name: str, limits: Any, wall: str, submitted: str) -> Choice:
    cpus = (number(tres["count"]) for tres in _at(limits, "tres.per.job") or () if tres["type"] == "cpu")
    minutes = number(_at(limits, wall))
    return Choice(option, name, False, minutes and 60 * minutes, next(cpus, None), number(_at(limits, submitted)))


def parse_rest_associations(body: Mapping[str, Any]) -> list[Association]:
    cluster = cluster_name(body)
    return [
        Association(
            _limited_in_json("account", entry["account"], entry["max"], "jobs.per.wall_clock", "jobs.total")._replace(
                is_default=bool(entry.get("is_default"))
            ),
            entry.get("qos") or [],
            _at(entry, "default.qos") or "",
        )
        for entry in body["associations"]
        if entry["cluster"] == (cluster or entry["cluster"])
    ]


def parse_rest_qos(body: Mapping[str, Any]) -> dict[str, Choice]:
    return {
        qos["name"]: _limited_in_json("qos", qos["name"], _at(qos, "limits.max"), "wall_clock.per.job", "jobs.per.user")
        for qos in body["qos"]
    }
