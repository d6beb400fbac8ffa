"""The public interface for host applications: node-graph programs, like Meshroom, that keep a cache of their own."""

from ..interpreter import module_command
from .graph import HostGraph, HostNode, read_data, read_graph, read_json
from .host_pipeline import HostPipeline
from .live_runs import in_flight, tasks_of
from .project_runs import retry_waits_for, uids_of
from .reports import NodeReport, TaskReport, report_lease, reporting

__all__ = [
    "HostGraph",
    "HostNode",
    "HostPipeline",
    "NodeReport",
    "TaskReport",
    "in_flight",
    "module_command",
    "read_data",
    "read_graph",
    "read_json",
    "report_lease",
    "reporting",
    "retry_waits_for",
    "tasks_of",
    "uids_of",
]
