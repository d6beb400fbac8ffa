"""The public interface for host applications: node-graph programs, like Meshroom, that keep a cache of their own."""

from ..interpreter import module_command
from .graph import HostGraph, HostNode, read_data, read_graph, read_json
from .host_pipeline import HostPipeline
from .live_runs import in_flight, tasks_of
from .project_runs import node_names_by_uid, retry_dependent_runs
from .reports import NodeReport, TaskReport, report_lease, reporting

__all__ = [
    "HostGraph",
    "HostNode",
    "HostPipeline",
    "NodeReport",
    "TaskReport",
    "in_flight",
    "module_command",
    "node_names_by_uid",
    "read_data",
    "read_graph",
    "read_json",
    "report_lease",
    "reporting",
    "retry_dependent_runs",
    "tasks_of",
]
