"""DagSubmitter, as Meshroom imports it from MESHROOM_NODES_PATH. It hands the graph to the installed `submit`.

Meshroom may bring its own Python, and imports this in every compute process. So it uses the standard library only, is
valid on Python 3.6, and never raises at import. It tests for features, not for versions.

`parts` has no `__init__.py`, because Meshroom would search it for node types, and warn of finding none.
"""

import json
import logging
import os
from typing import Any

from .parts import window
from .parts.commands import NAME, Refused, call_submit
from .parts.graph import describe, uid_of, unfinished_chunks


def _keep_statuses(node: Any) -> None:
    """Stop Meshroom from marking the node SUBMITTED after we return, which could overwrite an early result."""
    for name in ("submit", "initStatusOnSubmit"):
        if hasattr(node, name) and name not in vars(node):

            def refresh_instead(*_: Any, _name: str = name, **__: Any) -> None:
                delattr(node, _name)
                node.updateStatusFromCache()

            setattr(node, name, refresh_instead)
    node.updateStatusFromCache()


def _job_class(base: Any) -> Any:
    class DagJob(base):  # type: ignore[misc]
        """Each method raises if it fails, which Meshroom shows. Otherwise it would mark the chunks as if it had not."""

        def __init__(self, run: str, submitter: Any) -> None:
            super().__init__(run, submitter)
            self._run = run

        def pauseJob(self) -> None:
            call_submit(["pause", self._run])

        def interruptJob(self) -> None:
            call_submit(["cancel", self._run])

        def resumeJob(self) -> None:
            call_submit(["resume", "--detach", self._run])

        restartErrorTasks = resumeJob

        def stopChunkTask(self, node: Any, iteration: int) -> None:
            _control("stop", node, iteration)

        def skipChunkTask(self, node: Any, iteration: int) -> None:
            _control("skip", node, iteration)

        def restartChunkTask(self, node: Any, iteration: int) -> None:
            _control("restart", node, iteration)

    return DagJob


def _control(action: str, node: Any, iteration: int) -> None:
    call_submit(["meshroom", "control", "--", action, node.graph.filepath, uid_of(node), str(int(iteration))])


def _submitter(api: Any) -> Any:
    job_class = _job_class(api.BaseSubmittedJob) if hasattr(api, "BaseSubmittedJob") else None

    class DagSubmitter(api.BaseSubmitter):  # type: ignore[misc]
        _name = NAME
        if hasattr(api, "SubmitterOptions"):
            _can = api.SubmitterOptionsEnum
            _options = api.SubmitterOptions(_can.RETRIEVE, _can.INTERRUPT_JOB, _can.RESUME_JOB, _can.EDIT_TASKS)

        def submit(self, nodes: Any, edges: Any, filepath: str, submitLabel: str = "{projectName}") -> Any:
            if os.environ.get("SUBMIT_DESCRIBE_TO"):
                graph = describe(nodes, filepath)
                with open(os.environ["SUBMIT_DESCRIBE_TO"], "w") as file:
                    json.dump(graph, file)
                return False
            try:
                if not filepath:
                    raise Refused("the project has not been saved.")
                flags = ["--label=" + submitLabel] + ["--already-marked"] * bool(job_class)
                output, warnings = call_submit(["meshroom", "accept", *flags], json.dumps(describe(nodes, filepath)))
            except Refused as error:
                text = str(error).replace(os.path.abspath(filepath) + ": ", "")
                window.show_refusal(list(nodes) if filepath else [], text)
                return False
            run = json.loads(output.splitlines()[-1])["run"]
            window.show_warnings(warnings)
            for node in nodes:
                _keep_statuses(node)
            logging.info("%s: %s", NAME, f"submitted as run {run}" if run else "everything is done or under way")
            return job_class(run, self) if job_class and run else True

        def retrieveJob(self, jobId: str) -> Any:
            return job_class(jobId, self) if job_class else None

        def createChunkTask(self, node: Any, graphFile: str, **_: Any) -> None:
            """Write an expanding node's chunks to SUBMIT_ITEMS, so that the run fans out over them."""
            with open(os.environ["SUBMIT_ITEMS"], "w") as file:
                file.writelines(iteration + "\n" for iteration in unfinished_chunks(node))

        def killRunningJob(self) -> None:
            """Do nothing, because a stopped chunk is not retried anyway."""

    takes_name = "name" in api.BaseSubmitter.__init__.__code__.co_varnames
    return DagSubmitter(NAME) if takes_name else DagSubmitter()


def _tell_alicevision(desc: Any) -> None:
    """In a task, pass its memory and cores on to AliceVision. Meshroom itself finds them only under cgroup v1."""
    node_class = getattr(desc, "AVCommandLineNode", None)
    memory_mb, slots = os.environ.get("SUBMIT_MEMORY_MB"), os.environ.get("SUBMIT_SLOTS")
    if node_class and memory_mb and slots:
        node_class.cmdMem = f" --maxMemory={int(memory_mb) << 20}" if int(memory_mb) else ""
        node_class.cmdCore = f" --maxCores={int(slots)}"
        node_class.cgroupParsed = True


try:
    # A from-import, because in 2023 `meshroom.core` is still being imported.
    from meshroom.core import desc as _desc
    from meshroom.core import submitter as _api
    from meshroom.core import submitters as _registered

    _registered[NAME] = _submitter(_api)
    _tell_alicevision(_desc)
    window.watch_once_open(_registered[NAME])
except Exception as _error:
    logging.getLogger(NAME).warning("%s is not available: %s", NAME, _error)
