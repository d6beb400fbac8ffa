"""Sets up one attempt of a node with roles, and works out how it ended."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping, Sequence

from ..interpreter import module_command, runner_command
from ..planning.program import PYTHON, NodeManifest
from ..store.files import last_lines
from ..store.layout import rank_log
from .meeting import Meeting
from .supervisor import LazyLog, Outcome

LOG_LINES_REPEATED = 20


class RolesAttempt:
    """One attempt of a node with roles. Its `argv` starts a `host_agent` on each host, through srun or the like."""

    def __init__(
        self, node: NodeManifest, values: Mapping[str, str], log: str, hosts: int, launcher: Sequence[str]
    ) -> None:
        roles = {role[0]: role[1] for role in node.program.roles}
        self._log = log
        self._meeting = Meeting.create(f"{log.removesuffix('.log')}.meeting-{os.urandom(4).hex()}", roles)
        self._meeting.publish("order", {"node": node, "values": values, "log": log, "hosts": hosts})
        # The agent ignores a PYTHONHOME or PYTHONPATH that is meant for the roles, if we know where our package is.
        start = runner_command if values[PYTHON] == sys.executable else module_command
        agent = [*start(values[PYTHON], "submitter.runner.host_agent"), self._meeting.folder]
        self.argv = [*launcher, *agent] if hosts > 1 else agent

    def conclude(self, outcome: Outcome, log: LazyLog) -> Outcome:
        """Clean up, and report the role that failed first as the cause of a failure."""
        failure = self._meeting.peek("failure")
        shutil.rmtree(self._meeting.folder, ignore_errors=True)
        if not failure or outcome.reason not in ("exit", "signal"):
            return outcome
        if tail := last_lines(rank_log(self._log, failure["member"]), LOG_LINES_REPEATED):
            log.write(f"The log of {failure['member']} ends:\n{tail}\n".encode(errors="replace"))
        return outcome._replace(exit_code=failure["code"], reason=failure["reason"], detail=failure["detail"])
