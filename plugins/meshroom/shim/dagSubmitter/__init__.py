"""DagSubmitter, as Meshroom imports it from MESHROOM_NODES_PATH. It hands the graph to the installed `submit`.

Meshroom may bring its own Python, and imports this in every compute process. So it is one module, uses the standard
library only, is valid on Python 3.6, and never raises at import. It tests for features, not for versions.
"""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
from typing import Any, Dict, Iterable, List, Optional

NAME = "DagSubmitter"
_LEVELS = {"NONE": "none", "SCRIPT": "none", "NORMAL": "normal", "INTENSIVE": "intensive", "EXTREME": "extreme"}
_START_SUBMIT = "import sys; sys.path[:] = filter(None, sys.path); from submitter.cli import main; main()"


class Refused(Exception):
    """The submission or command failed. The message says why."""


def call_submit(arguments: List[str], text: str = "") -> str:
    """Run `submit` with `text` as its input, and return its output."""
    python = os.environ.get("SUBMIT_PYTHON")
    argv = ([python, "-c", _START_SUBMIT] if python else ["submit"]) + arguments
    # The PYTHONHOME of Meshroom's bundled Python would break ours. Tasks get it back through the graph's `env`.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
    try:
        done = subprocess.run(argv, input=text.encode(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=env)
    except OSError as error:
        raise Refused(f'cannot run {argv[0]}: {error}. Start Meshroom after eval "$(submit meshroom env)".') from None
    stderr_text = done.stderr.decode(errors="replace").strip()
    if done.returncode:
        raise Refused(stderr_text or f"submit exited with {done.returncode}")
    if stderr_text and "--detach" not in arguments:
        logging.warning("%s: %s", NAME, stderr_text)
    return done.stdout.decode(errors="replace")


def _source_root() -> Optional[str]:
    """Return Meshroom's source folder, or None for a frozen binary."""
    package = getattr(sys.modules.get("meshroom"), "__file__", None)
    return (
        None
        if getattr(sys, "frozen", False) or not package
        else os.path.dirname(os.path.dirname(os.path.abspath(package)))
    )


def _program(name: str) -> List[str]:
    """Return the command for a program of the running Meshroom. Another version would compute other uids."""
    root = _source_root()
    path = os.path.join(root, "bin", name) if root else os.path.join(os.path.dirname(sys.executable), name)
    if not os.path.isfile(path):
        return [shutil.which(name) or name]
    return [sys.executable, path] if root else [path]


def _prerequisites(node: Any) -> List[Any]:
    # The edges that Meshroom passes lack some dependencies, and name nodes that it does not pass.
    return sorted(node.getInputNodes(recursive=False, dependenciesOnly=True), key=lambda other: str(other.name))


def _resources(node: Any, stage: str) -> Dict[str, Any]:
    description = node.nodeDesc
    settings = description.getSubmissionSettings(node) if hasattr(description, "getSubmissionSettings") else None
    settings = _setting(settings, stage)
    licenses = _setting(settings, "licenses") or getattr(description, "_licenses", None) or ()
    resources: Dict[str, Any] = {"licenses": list(licenses)}
    for axis in ("cpu", "ram", "gpu"):
        resolve = getattr(description, "resolved" + axis.title(), None)
        level = _setting(settings, axis)
        if level is None:
            level = resolve(node) if resolve else getattr(description, axis)
        resources[axis] = _LEVELS.get(getattr(level, "name", str(level)).upper(), "normal")
    return resources


def _setting(settings: Any, key: str) -> Any:
    return settings.get(key) if isinstance(settings, dict) else getattr(settings, key, None)


def _compute_command(node: Any, project: str) -> List[str]:
    command = [*_program("meshroom_compute"), "--node", node.name, project, "--extern"]
    # Meshroom 2025 starts a Python node again in its plugin's environment, with the project's path unquoted.
    if hasattr(node, "getMrNodeType") and node.getMrNodeType().name == "NODE" and re.search(r"""[\s'"\\]""", project):
        logging.warning(
            "%s: the project's path has spaces or quotes, so %s runs in Meshroom's environment", NAME, node.name
        )
        command.append("--inCurrentEnv")
    return command


def _unfinished(node: Any) -> Dict[str, str]:
    """Return the status files of the unfinished chunks, by iteration. A node that is not split has the iteration ""."""
    is_split = node.nodeDesc is not None and node.isParallelized
    chunks = (chunk for chunk in node.chunks if chunk.status.status.name != "SUCCESS")
    return {str(chunk.range.iteration) if is_split else "": chunk.statusFile for chunk in chunks}


def _steps(node: Any, project: str, is_wanted: bool) -> List[Dict[str, Any]]:
    """Describe a Meshroom node as a chain of graph nodes. The last one has the Meshroom node's name."""
    uid = getattr(node, "_uid", None) or getattr(node, "_uids", {}).get(0) or node.name
    files = _unfinished(node) if is_wanted else {}
    is_known = node.nodeDesc is not None
    expands = is_wanted and is_known and node.isParallelized and not getattr(node, "_chunksCreated", True)
    if is_wanted and not is_known:
        raise Refused(f"{node.name} is of the unknown type {node.nodeType}. Install its plugin, or upgrade the node.")
    folder = (
        os.path.dirname(next(iter(files.values()))) if files else os.path.join(node.graph.cacheDir, node.internalFolder)
    )
    plain = {"uid": uid, "type": node.nodeType, "needs": [other.name for other in _prerequisites(node)]}
    if not files and not expands:
        return [dict(plain, name=node.name, chunks=[], data={"folder": folder, "status_files": {}})]
    command, is_split = _compute_command(node, project), node.isParallelized

    def step(stage: str, argv: List[str], status_files: Dict[str, str]) -> Dict[str, Any]:
        data = {"folder": folder, "status_files": status_files}
        own = {"name": f"{node.name} ({stage})", "uid": f"{uid}:{stage}", "chunks": list(status_files)}
        return dict(plain, command=argv, data=data, **own, **_resources(node, stage))

    steps = [dict(step("process", command + ["--iteration"] * is_split, files), uid=uid)]
    if expands:
        argv = [*_program("meshroom_createChunks"), "--submitter", NAME, "--node", node.name, project, "--extern"]
        listing = step("chunks", argv, {"": os.path.join(folder, ".listing.status")})
        steps.insert(0, dict(listing, cpu="none", ram="normal", gpu="none", licenses=[], type=None))
        steps[1]["chunks_from"] = listing["name"]
    for stage in ("preprocess", "postprocess") if is_split else ():
        if getattr(node.nodeDesc, "has" + stage.title(), False):
            extra = step(stage, [*command, "--" + stage], {"": os.path.join(folder, stage + ".status")})
            steps.insert(0 if stage == "preprocess" else len(steps), extra)
    steps[-1]["name"] = node.name
    for index in range(1, len(steps)):
        steps[index]["needs"] = [steps[index - 1]["name"]]
    return steps


def describe(nodes: Iterable[Any], filepath: str) -> Dict[str, Any]:
    """Return the nodes to compute, and all that they depend on, as a graph for `submit host`."""
    project, found = os.path.abspath(filepath), list(nodes)
    wanted = {node.name for node in found}
    seen = set(wanted)
    # Walked by hand, because Meshroom's Python has no networkx.
    for node in found:
        for other in _prerequisites(node):
            if other.name not in seen:
                seen.add(other.name)
                found.append(other)
    env = {name: os.environ[name] for name in ("PYTHONHOME", "MESHROOM_NODES_PATH") if name in os.environ}
    root = _source_root()
    if root:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    return {
        "project": project,
        "env": env,
        "nodes": [s for node in found for s in _steps(node, project, node.name in wanted)],
    }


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
        def __init__(self, run: str, submitter: Any) -> None:
            super().__init__(run, submitter)
            self._run = run

        def _control(self, *words: str) -> None:
            try:
                call_submit([*words, self._run])
            except Refused as error:
                logging.error("%s: %s", NAME, error)

        def pauseJob(self) -> None:
            self._control("pause")

        def interruptJob(self) -> None:
            self._control("cancel")

        def resumeJob(self) -> None:
            self._control("resume", "--detach")

        def _whole_job_only(self, node: Any, iteration: int) -> None:
            logging.error("%s controls whole jobs: interrupt the job, or restart its failed tasks.", NAME)

        restartErrorTasks = resumeJob
        stopChunkTask = skipChunkTask = restartChunkTask = _whole_job_only

    return DagJob


def _submitter(api: Any) -> Any:
    job_class = _job_class(api.BaseSubmittedJob) if hasattr(api, "BaseSubmittedJob") else None

    class DagSubmitter(api.BaseSubmitter):  # type: ignore[misc]
        _name = NAME
        if hasattr(api, "SubmitterOptions"):
            _can = api.SubmitterOptionsEnum
            _options = api.SubmitterOptions(_can.RETRIEVE, _can.INTERRUPT_JOB, _can.RESUME_JOB, _can.EDIT_TASKS)

        def submit(self, nodes: Any, edges: Any, filepath: str, submitLabel: str = "{projectName}") -> Any:
            try:
                if not filepath:
                    raise Refused("the project has not been saved.")
                graph = json.dumps(describe(nodes, filepath))
                if os.environ.get("SUBMIT_DESCRIBE_TO"):
                    with open(os.environ["SUBMIT_DESCRIBE_TO"], "w") as file:
                        file.write(graph)
                    return False
                flags = ["--label=" + submitLabel] + ["--already-marked"] * bool(job_class)
                run = json.loads(call_submit(["meshroom", "accept", *flags], graph).splitlines()[-1])["run"]
            except Refused as error:
                logging.error("%s submitted nothing: %s", NAME, error)
                return False
            for node in nodes:
                _keep_statuses(node)
            logging.info("%s: %s", NAME, f"submitted as run {run}" if run else "everything is done or under way")
            return job_class(run, self) if job_class and run else True

        def retrieveJob(self, jobId: str) -> Any:
            return job_class(jobId, self) if job_class else None

        def createChunkTask(self, node: Any, graphFile: str, **_: Any) -> None:
            """Write an expanding node's chunks to SUBMIT_ITEMS, so that the run fans out over them."""
            with open(os.environ["SUBMIT_ITEMS"], "w") as file:
                file.writelines(iteration + "\n" for iteration in _unfinished(node))

        def killRunningJob(self) -> None:
            """Do nothing, because a stopped chunk is not retried anyway."""

    takes_name = "name" in api.BaseSubmitter.__init__.__code__.co_varnames
    return DagSubmitter(NAME) if takes_name else DagSubmitter()


try:
    # A from-import, because in 2023 `meshroom.core` is still being imported.
    from meshroom.core import submitter as _api
    from meshroom.core import submitters as _registered

    _registered[NAME] = _submitter(_api)
except Exception as _error:
    logging.getLogger(NAME).warning("%s is not available: %s", NAME, _error)
