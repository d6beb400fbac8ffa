"""The Slurm options of a profile and a node, and their checks."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from submitter.engine import SchedulerNodeOptions, SchedulerOptions

TRACKING_FLAGS = {
    "job-name": "J",
    "array": "a",
    "dependency": "d",
    "output": "o",
    "error": "e",
    "chdir": "D",
    "hold": "H",
    "wait": "W",
    "clusters": "M",
    "wrap": None,
    "parsable": None,
    "test-only": None,
}
"""The sbatch flags that users may not set, because job tracking depends on them. The values are their short forms."""


def flag_name(directive: str) -> str:
    """Return `qos` for `#SBATCH --qos=high`."""
    return re.split(r"[=\s]", directive.removeprefix("#SBATCH").strip().lstrip("-"), maxsplit=1)[0]


def _check_directives(directives: Sequence[str]) -> None:
    for directive in directives:
        words = shlex.split(directive.removeprefix("#SBATCH"))
        if not words or not words[0].startswith("-"):
            raise ValueError(f"{directive!r} is not a directive. Write it like --qos=high.")
        for word in words:
            name = flag_name(word)
            for flag, short in TRACKING_FLAGS.items():
                # sbatch takes any clear abbreviation of a long flag.
                if word[:2] == f"-{short}" or (word.startswith("--") and len(name) > 2 and flag.startswith(name)):
                    raise ValueError(
                        f"the directive --{flag} is set by dag-submitter, which tracks jobs by it. Remove it."
                    )


@dataclass(frozen=True)
class SlurmNodeOptions(SchedulerNodeOptions):
    qos: str | None = None
    reservation: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_directives(self.directives)


@dataclass(frozen=True)
class SlurmOptions(SchedulerOptions, SlurmNodeOptions):
    memory_flag: Literal["mem", "mem-per-cpu"] = "mem"
    gpu_flag: Literal["gres", "gpus", "gpus-per-node"] = "gres"
    gpu_type: str | None = None
    kill_on_invalid_dep: bool = True
    cluster: str | None = None
