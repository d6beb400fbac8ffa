"""Reads sbatch directives, and tells those that are meant for tasks from those that every job needs."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress

Flags = dict[str, str | None]

SWITCHES = ("hold", "requeue", "no-requeue", "exclusive")
_SHORT_FLAGS = {
    "A": "account",
    "C": "constraint",
    "G": "gpus",
    "L": "licenses",
    "N": "nodes",
    "c": "cpus-per-task",
    "n": "ntasks",
    "p": "partition",
    "q": "qos",
    "t": "time",
    "w": "nodelist",
    "x": "exclude",
}
_FOR_TASKS = re.compile(
    r"partition|time(-min)?|begin|deadline|signal|mail-.*|container.*|licenses|bbf?|burst-buffer|tmp"
    r"|exclusive|nodes|nodelist|nodefile|ntasks.*|mincpus|hint|core-spec|(cpus|threads|cores|sockets)-per-.*"
    r"|mem.*|gres.*|gpu.*|tres-.*"
)


def is_for_tasks(flag: str) -> bool:
    """Whether a flag, by its long name, would make a follow-up job large, long or hard to place."""
    return bool(_FOR_TASKS.fullmatch(flag))


def minutes(text: str) -> int:
    """Parse a time in one of sbatch's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    days, _, clock = text.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    hours, whole, seconds = [*([] if days or len(parts) > 2 else [0]), *parts, 0, 0][:3]
    total = math.ceil((int(days or 0) * 24 + hours) * 60 + whole + seconds / 60)
    if len(parts) > 3 or total <= 0:
        raise ValueError(text)
    return total


def parse_directives(lines: Iterable[str]) -> Flags:
    """Parse directives into flags by their long names. As with sbatch, the last value of a flag wins."""
    flags: Flags = {}
    for line in lines:
        words = shlex.split(line.removeprefix("#SBATCH"))
        while words and not (word := words.pop(0)).startswith("#"):
            if word.startswith("--"):
                name, _, value = word[2:].partition("=")
            elif word.startswith("-"):
                name, value = _SHORT_FLAGS.get(word[1:2], word[1:2]), word[2:]
            else:
                raise ValueError(f"{word!r} in {line!r} belongs to no directive. Write it like --qos=high.")
            if not value and name not in SWITCHES and words and not words[0].startswith("-"):
                value = words.pop(0)
            flags[name] = value or None
    return flags


def readable_flags(lines: Iterable[str]) -> Flags:
    """Parse the directives that we understand. It is for sbatch to judge the others."""
    flags: Flags = {}
    for line in lines:
        with suppress(ValueError):
            flags |= parse_directives([line])
    return flags


def script_directives(script: str) -> Iterator[str]:
    """Yield a script's `#SBATCH` lines. Like sbatch, stop at the first command."""
    for line in script.split("\n"):
        if line.startswith("#SBATCH"):
            yield line
        elif line.strip() and not line.lstrip().startswith("#"):
            break


def without_task_flags(directives: Iterable[str]) -> Iterator[str]:
    for directive in directives:
        flags = readable_flags([directive])
        if not any(map(is_for_tasks, flags)):
            yield directive
            continue
        for flag, value in flags.items():
            if not is_for_tasks(flag):
                written, joiner = (f"-{flag}", " ") if len(flag) == 1 else (f"--{flag}", "=")
                yield written if value is None else f"{written}{joiner}{shlex.quote(value)}"
