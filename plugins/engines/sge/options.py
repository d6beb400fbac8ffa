"""The Grid Engine options of a profile and a node, and their checks."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass

from submitter.engine import InputError, PlannedNode, SchedulerNodeOptions, SchedulerOptions

# fmt: off
TRACKING_FLAGS = frozenset({
    "N", "t", "h", "hold_jid", "hold_jid_ad", "o", "e", "j", "wd", "cwd",
    "S", "C", "b", "sync", "now", "terse", "verify", "clear", "@",
})
# fmt: on
"""The qsub flags that users may not set, because job tracking depends on them."""

# Directives have no escaping, so names are limited to the characters that Grid Engine itself allows.
_NAME = re.compile(r"[\w.+][\w.+:/-]*")
_QUEUES = re.compile(r"[\w.*@][\w.*?@,-]*")
_FEATURE = re.compile(rf"{_NAME.pattern}(={_NAME.pattern})?")
_LICENSE = re.compile(r"[\w.+-]+([:=][0-9]+)?")


def _check(what: str, text: str | None, form: re.Pattern[str]) -> None:
    if text is not None and not form.fullmatch(text):
        raise ValueError(f"the {what} {text!r} cannot be written in a Grid Engine directive.")


def _check_directive(directive: str) -> None:
    words = shlex.split(directive.removeprefix("#$"))
    if not words or not words[0].startswith("-"):
        raise ValueError(f"{directive!r} is not a directive. Write it like `-m ea`.")
    for word, value in zip(words, [*words[1:], ""], strict=True):
        only_verifies = word == "-w" and value in ("v", "p")
        if only_verifies or (word.startswith("-") and word[1:] in TRACKING_FLAGS):
            raise ValueError(f"the directive {word} would break how dag-submitter tracks its jobs. Remove it.")


def check_resources(node: PlannedNode) -> None:
    """Refuse a queue, feature or licence whose name cannot be written in a directive."""
    resources = node.resources
    try:
        _check("queue", resources.queue, _QUEUES)
        for choice in (choice for feature in resources.features for choice in feature.split("|")):
            _check("feature", choice, _FEATURE)
        for license in resources.licenses:
            _check("licence", license, _LICENSE)
    except ValueError as error:
        raise InputError(str(error), "Spell it as `qconf` does.", place=f"nodes.{node.name}") from None


@dataclass(frozen=True)
class GridNodeOptions(SchedulerNodeOptions):
    project: str | None = None
    parallel_environment: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check("account", self.account, _NAME)
        _check("project", self.project, _NAME)
        _check("parallel environment", self.parallel_environment, _QUEUES)
        for directive in self.directives:
            _check_directive(directive)


@dataclass(frozen=True)
class GridOptions(SchedulerOptions, GridNodeOptions):
    parallel_environment: str = "smp"
    memory_resource: str = "mem_free"
    gpu_resource: str = "gpu"
    enforce_memory: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _check("queue", self.queue, _QUEUES)
        _check("memory resource", self.memory_resource, _NAME)
        _check("GPU resource", self.gpu_resource, _NAME)
