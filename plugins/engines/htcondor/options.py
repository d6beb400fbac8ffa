"""The HTCondor options of a profile and a node, and their checks."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from submitter.engine import SchedulerNodeOptions, SchedulerOptions

_DIRECTIVE = re.compile(r"\s*((?:\+|[Mm][Yy]\.)?[A-Za-z_][A-Za-z0-9_]*)\s*=\s*(.*?)\s*")
_RESERVED = re.compile(
    r"executable|cmd|arguments|args|(job)?universe|initialdir|iwd|output|out|error|err|transferexecutable|queue|hold"
    r"|jobstatus|noopjob|onexitremove|maxretries|retryuntil|successexitcode|leave(job)?inqueue|element"
    r"|dag(submitter|man|node).*"
)
"""The submit commands and job attributes that job tracking depends on, in lower case and without underscores."""


def split_directive(directive: str) -> tuple[str, str]:
    match = _DIRECTIVE.fullmatch(directive)
    # A trailing backslash would join the next line to this one.
    if not match or match[2].endswith("\\"):
        raise ValueError(f"{directive!r} is not a directive. Write it like `request_disk = 2G`.")
    return match[1], match[2]


def is_reserved(name: str) -> bool:
    return bool(_RESERVED.fullmatch(re.sub(r"^\+|^my\.|_", "", name.lower())))


@dataclass(frozen=True)
class HTCondorNodeOptions(SchedulerNodeOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.account and not re.fullmatch(r"[\w.@-]+", self.account):
            raise ValueError(f"{self.account!r} is not an accounting group. Write it like group_physics.cms.")
        for name, _ in map(split_directive, self.directives):
            if is_reserved(name):
                raise ValueError(f"the directive {name} is set by dag-submitter, which tracks jobs by it. Remove it.")


@dataclass(frozen=True)
class HTCondorOptions(SchedulerOptions, HTCondorNodeOptions):
    features: Mapping[str, str] = field(default_factory=dict)
    """Maps a feature's name to a ClassAd expression that is true for the machines that have it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, expression in self.features.items():
            if not expression.strip() or not expression.isprintable():
                raise ValueError(f"the feature {name!r} needs a ClassAd expression on one line, such as `HasDocker`.")
