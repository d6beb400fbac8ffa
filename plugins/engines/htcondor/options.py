"""What a profile and a node may ask of HTCondor."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from submitter.engine import SchedulerNodeOptions, SchedulerOptions

_DIRECTIVE = re.compile(r"\s*((?:\+|[Mm][Yy]\.)?[A-Za-z_][A-Za-z0-9_]*)\s*=\s*(.*?)\s*")
_OURS = re.compile(
    r"executable|cmd|arguments|args|(job)?universe|initialdir|iwd|output|out|error|err|transferexecutable|queue|hold"
    r"|jobstatus|noopjob|onexitremove|maxretries|retryuntil|successexitcode|leave(job)?inqueue|element"
    r"|dag(submitter|man|node).*"
)
"""What tracking depends on, as submit commands and as job attributes, without case or underscores."""


def split_directive(directive: str) -> tuple[str, str]:
    match = _DIRECTIVE.fullmatch(directive)
    # A last backslash would join the next line to this one.
    if not match or match[2].endswith("\\"):
        raise ValueError(f"{directive!r} is not a directive. Write it like `request_disk = 2G`.")
    return match[1], match[2]


def is_ours(name: str) -> bool:
    return bool(_OURS.fullmatch(re.sub(r"^\+|^my\.|_", "", name.lower())))


@dataclass(frozen=True)
class HTCondorNodeOptions(SchedulerNodeOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.account and not re.fullmatch(r"[\w.@-]+", self.account):
            raise ValueError(f"{self.account!r} is not an accounting group. Write it like group_physics.cms.")
        for name, _ in map(split_directive, self.directives):
            if is_ours(name):
                raise ValueError(f"the directive {name} is set by dag-submitter, which tracks jobs by it. Remove it.")


@dataclass(frozen=True)
class HTCondorOptions(SchedulerOptions, HTCondorNodeOptions):
    features: Mapping[str, str] = field(default_factory=dict)
    """By a feature's name, the ClassAd expression that is true of the machines that have it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, expression in self.features.items():
            if not expression.strip() or not expression.isprintable():
                raise ValueError(f"the feature {name!r} needs a ClassAd expression on one line, such as `HasDocker`.")
