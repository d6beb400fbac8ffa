"""What a job script starts: `RUN_FOLDER JOB name=value ...`, the values being the scheduler's facts.

`enforce_memory=1` is for a scheduler that does not end a job which is over its memory, and `signals=group` for one
that suspends and kills only the job script's process group.
"""

from __future__ import annotations

import os
import signal
import sys

from .. import processes
from ..interpreter import module_command
from ..store import files
from ..store.layout import FORMAT, RunFolder
from .element import Element
from .supervisor import LazyLog, Supervisor
from .task import Grant, TaskRunner

NUDGE_LIMIT_S = 30


def _run_element(folder: RunFolder, job: int, facts: dict[str, str], lifeline: int) -> int:
    supervisor = Supervisor(lifeline)

    def pause(seconds: float) -> bool:
        supervisor.pause(seconds)
        return not supervisor.stopping

    element = Element(folder, job, int(facts["element"]), pause)
    journal = element.claim(facts["id"], facts.get("restart") or "0")
    if journal is None:
        print("This work belongs to another job, so this one does nothing.", file=sys.stderr)
        return 1
    order = element.order
    slots = int(facts.get("slots") or order.slots)
    memory_mb = order.memory_mb or int(facts.get("memory_mb") or 0) or _memory_of_host_mb()
    gpus = int(facts.get("gpus") or order.gpus)
    runner = TaskRunner(folder, order.run_id, order.cwd, supervisor, journal, facts["host"], facts["name"])
    if "launcher" in facts:
        import shlex

        runner.hosts, runner.launcher = int(facts["hosts"]), shlex.split(facts["launcher"])
    enforce_memory = bool(order.memory_mb) and facts.get("enforce_memory") == "1"
    for chunk in element.runnable():
        if supervisor.stopping:
            break
        grant = Grant(element.attempt_number(chunk), slots, gpus, memory_mb, order.time_s, enforce_memory)
        element.results[chunk] = runner.run(element.node, chunk, element.node.chunk_values(chunk), grant)
    journal.close(stopped=supervisor.stopping)
    if supervisor.stopping:
        return 1
    if element.should_nudge():
        nudge = [*module_command(sys.executable, "submitter.cluster.follow_up"), folder.path]
        supervisor.run(nudge, os.environ, LazyLog(folder.driver_log), NUDGE_LIMIT_S, None)
    if (output := facts.get("output")) and os.path.exists(output) and not os.path.getsize(output):
        files.remove(output)
    return element.exit_code()


def _memory_of_host_mb() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20


def _guard(runner: int) -> int:
    """Wait for the runner and, if it was killed, end what it left. Not every scheduler would."""
    for number in processes.STOP_SIGNALS:
        signal.signal(number, lambda received, _: processes.send([runner], received))
    while True:
        status = os.waitpid(runner, os.WUNTRACED | os.WCONTINUED)[1]
        if not os.WIFSTOPPED(status) and not os.WIFCONTINUED(status):
            break
        # Tasks have process groups of their own, so they may have missed the scheduler's signal.
        tasks = set(processes.descendants()) - {runner}
        processes.send(tasks, signal.SIGSTOP if os.WIFSTOPPED(status) else signal.SIGCONT)
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        processes.end_descendants()
    return code if code >= 0 else 128 - code


def main() -> None:
    folder, job = RunFolder(sys.argv[1]), int(sys.argv[2])
    facts = dict(argument.split("=", 1) for argument in sys.argv[3:])
    order = files.read_json(folder.job_order(job))
    if order is None:
        sys.exit(f"{folder.job_order(job)} is missing. The work folder must be on a file system that workers share.")
    if order[0] > FORMAT:
        sys.exit("The workers' dag-submitter is older than the one that submitted this run. Upgrade it, and resume.")
    for number in processes.WARNING_SIGNALS:
        signal.signal(number, lambda *_: None)
    # The guard must outlive a kill of the group, and only a process that does not lead the group can leave it.
    guard_leaves_group = facts.get("signals") == "group"
    if guard_leaves_group and (guard := os.fork()):
        os._exit(_guard(guard))
    processes.become_subreaper()
    lifeline, held_by_guard = os.pipe()
    if runner := os.fork():
        if guard_leaves_group:
            os.setpgid(0, 0)
        os._exit(_guard(runner))
    os.close(held_by_guard)
    try:
        code = _run_element(folder, job, facts, lifeline)
    except OSError as error:
        print(f"The runner cannot go on: {error}", file=sys.stderr)
        code = 1
    os._exit(code)
