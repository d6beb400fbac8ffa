"""What a status says of a run's failures: each with its cause, the end of its log and a remedy."""

from __future__ import annotations

import textwrap

from ..api.run import Run
from ..store import files
from ..store.explain import describe_failure, remedy_for
from ..store.status import Status

MAX_FAILURES_SHOWN = 3
LOG_LINES_SHOWN = 12


def describe_failures(run: Run, status: Status) -> list[str]:
    paragraphs = [f"{node.name} failed: {node.error}" for node in status.nodes.values() if node.error]
    failures = status.failures()
    for task in failures[:MAX_FAILURES_SHOWN]:
        where = "".join(
            [
                f" ({task.item})" if task.item not in (None, str(task.chunk)) else "",
                f" on {task.host}" if task.host else "",
            ]
        )
        attempts = f" after {task.attempts} attempts" if task.attempts > 1 else ""
        cause = describe_failure(task.reason, task.exit_code, task.detail)
        lines = [f"{task.node}[{task.chunk}]{where} failed{attempts} ({task.reason}): {cause}"]
        log = run.log_path(task.node, task.chunk)
        if task.reason != "cannot_start" and (tail := files.last_lines(str(log), LOG_LINES_SHOWN)):
            lines += [textwrap.indent(tail, "  | ", lambda _: True), f"  log: {log}"]
        paragraphs.append("\n".join([*lines, *filter(None, [textwrap.indent(remedy_for(task.reason), "  ")])]))
    if len(failures) > MAX_FAILURES_SHOWN:
        paragraphs.append(
            f"{len(failures) - MAX_FAILURES_SHOWN:,} more failed. `submit explain {status.run}` lists them."
        )
    if status.state == "failed":
        paragraphs.append(
            f"`submit resume {status.run}` reruns what failed. After an edit to the pipeline, submit it again."
        )
    return paragraphs
