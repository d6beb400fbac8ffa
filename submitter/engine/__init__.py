"""The public interface for engines. An engine builds scheduler commands and parses their output."""

from ..errors import InputError, QueueFull, SchedulerError, SchedulerUnreachable
from ..planning.plan import PlannedNode, Resources
from ..ranges import format_ranges, parse_ranges
from ..store.files import replace as replace_file
from ..store.layout import RunFolder
from ..store.ledger import Link
from .base import Engine, Machine, MachineEngine
from .scheduler import (
    Capabilities,
    JobRequest,
    Phase,
    SchedulerEngine,
    SchedulerNodeOptions,
    SchedulerOptions,
    Seen,
    Submission,
    Target,
    job_number,
)
from .site import Host, Site
from .subprocesses import Reply, redact, run_command

__all__ = [
    "Capabilities",
    "Engine",
    "Host",
    "InputError",
    "JobRequest",
    "Link",
    "Machine",
    "MachineEngine",
    "Phase",
    "PlannedNode",
    "QueueFull",
    "Reply",
    "Resources",
    "RunFolder",
    "SchedulerEngine",
    "SchedulerError",
    "SchedulerNodeOptions",
    "SchedulerOptions",
    "SchedulerUnreachable",
    "Seen",
    "Site",
    "Submission",
    "Target",
    "format_ranges",
    "job_number",
    "parse_ranges",
    "redact",
    "replace_file",
    "run_command",
]
