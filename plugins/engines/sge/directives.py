"""Reads users' qsub directives, and tells those that are meant for tasks from those that every job needs."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Collection, Iterable

_FOR_TASKS = re.compile(
    r"-(pe|par|binding|q|masterq|masterl|tc|a|dl|ar|R|ckpt|c|notify|m|M)"
    r"|(?i:[hsd]_(rt|cpu|data|rss)|mf|mt|vf|vt|virtual_\w+|excl\w*|(.*_)?ram(_.*)?|.*(mem|gpu|cuda|tmp|scratch|disk).*)"
)
"""Flags and resources. Sites name their own resources, so this goes by what such names usually hold."""


def _flags(directive: str) -> list[list[str]]:
    """Split a directive into its flags, each followed by its values."""
    flags: list[list[str]] = []
    for word in shlex.split(directive.removeprefix("#$")):
        if re.match(r"-[A-Za-z]", word) or not flags:
            flags.append([])
        flags[-1].append(word)
    return flags


def _requests(values: Iterable[str]) -> list[tuple[str, str, str]]:
    """Split the values of `-l` into name, equals sign and amount."""
    return [request.partition("=") for value in values for request in value.split(",") if request]


def requested_hosts(directives: Iterable[str]) -> str | None:
    """Return the last hard request for `hostname`, which is the one that qsub keeps."""
    hosts = None
    for directive in directives:
        is_hard = True
        for flag, *values in _flags(directive):
            is_hard = {"-hard": True, "-soft": False}.get(flag, is_hard)
            for name, _, amount in _requests(values) if flag == "-l" and is_hard else ():
                hosts = amount if name in ("h", "hostname") else hosts
    return hosts


def _without(directive: str, is_dropped: Callable[[str], object]) -> str:
    """Leave flags, such as `-pe`, and resources, such as `h_rt`, out of a directive. What is left may be empty."""
    flags, kept = _flags(directive), []
    for flag, *values in flags:
        if flag != "-l":
            kept += [] if is_dropped(flag) else [[flag, *values]]
        elif requests := ["".join(request) for request in _requests(values) if not is_dropped(request[0])]:
            kept.append([flag, ",".join(requests)])
    if kept == flags:
        return directive
    is_empty = all(flag in (["-soft"], ["-hard"]) for flag in kept)
    return "" if is_empty else shlex.join(word for flag in kept for word in flag)


def without_task_flags(directives: Iterable[str], task_resources: Collection[str]) -> list[str]:
    """Leave out what would make a follow-up job large, long, noisy or hard to place."""
    rest = (_without(line, lambda name: name in task_resources or _FOR_TASKS.fullmatch(name)) for line in directives)
    return list(filter(None, rest))


def without_resources(script: str, names: Collection[str]) -> str:
    """Change a job script so that it requests none of these resources."""

    def change(line: re.Match[str]) -> str:
        try:
            rest = _without(line[1], names.__contains__)
        except ValueError:  # A `setup` line or a site's template can hold anything.
            return line[0]
        return rest and f"#$ {rest}"

    return re.sub(r"^#\$ (.*-l .*)", change, script, flags=re.MULTILINE)
