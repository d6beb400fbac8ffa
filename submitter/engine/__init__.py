"""The public interface for engines. An engine builds scheduler commands and parses their output."""

from ..errors import InputError, QueueFull, QueueFullOrRefused, SchedulerError, SchedulerUnreachable
from ..planning.plan import PlannedNode
from ..planning.resources import Resources
from ..ranges import format_ranges, parse_ranges
from ..store.files import replace as replace_file
from ..store.layout import RunFolder
from ..store.ledger import Link, Owner
from .base import Engine, Machine, MachineEngine, Presets
from .scheduler import (
    Capabilities,
    Choice,
    JobRequest,
    Phase,
    Prerequisite,
    SchedulerEngine,
    SchedulerNodeOptions,
    SchedulerOptions,
    Seen,
    SiteFault,
    Submission,
    Target,
    job_number,
)
from .site import UNKNOWN_MEMORY_MB, Host, Site
from .subprocesses import Reply, redact, run_command

__all__ = [
    "UNKNOWN_MEMORY_MB",
    "Capabilities",
    "Choice",
    "Engine",
    "Host",
    "InputError",
    "JobRequest",
    "Link",
    "Machine",
    "MachineEngine",
    "Owner",
    "Phase",
    "PlannedNode",
    "Prerequisite",
    "Presets",
    "QueueFull",
    "QueueFullOrRefused",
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
    "SiteFault",
    "Submission",
    "Target",
    "format_ranges",
    "job_number",
    "parse_ranges",
    "redact",
    "replace_file",
    "run_command",
]
