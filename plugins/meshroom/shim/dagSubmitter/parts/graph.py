"""Describes Meshroom's nodes as a graph for `submit meshroom accept`."""

import logging
import os
import re
import shutil
import sys
from typing import Any, Dict, Iterable, List, Optional

from .commands import NAME, Refused

_LEVELS = {"NONE": "none", "SCRIPT": "none", "NORMAL": "normal", "INTENSIVE": "intensive", "EXTREME": "extreme"}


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


def prerequisites(node: Any) -> List[Any]:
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


def uid_of(node: Any) -> str:
    return str(getattr(node, "_uid", None) or getattr(node, "_uids", {}).get(0) or node.name)


def unfinished_chunks(node: Any) -> Dict[str, str]:
    """Return the status files of the unfinished chunks, by iteration. A node that is not split has the iteration ""."""
    is_split = node.nodeDesc is not None and node.isParallelized
    chunks = (chunk for chunk in node.chunks if chunk.status.status.name != "SUCCESS")
    return {str(chunk.range.iteration) if is_split else "": chunk.statusFile for chunk in chunks}


def _has_failed_postprocess(node: Any) -> bool:
    chunk = getattr(node, "_postprocessChunk", None)
    return chunk is not None and chunk.status.status.name in ("ERROR", "STOPPED", "KILLED")


def _steps(node: Any, project: str, is_wanted: bool) -> List[Dict[str, Any]]:
    """Describe a Meshroom node as a chain of graph nodes. The last one has the Meshroom node's name."""
    if is_wanted and node.nodeDesc is None:
        raise Refused(f"{node.name} is of the unknown type {node.nodeType}. Install its plugin, or upgrade the node.")
    uid, files = uid_of(node), unfinished_chunks(node) if is_wanted else {}
    folder = os.path.join(node.graph.cacheDir, node.internalFolder)
    folder = os.path.dirname(next(iter(files.values()))) if files else folder
    plain = {"uid": uid, "type": node.nodeType, "needs": [other.name for other in prerequisites(node)]}
    computed = [chunk.statusFile for chunk in node.chunks if chunk.status.status.name == "SUCCESS"]
    data = {"node": node.name, "folder": folder, "status_files": {}, "computed": computed}
    # Only newer Meshroom has these stages as chunks, and nodes whose chunks are made at run time.
    stages = [stage for stage in ("preprocess", "postprocess") if getattr(node.nodeDesc, "has" + stage.title(), False)]
    stages = stages if is_wanted else ["postprocess"] * _has_failed_postprocess(node)
    has_no_chunks_yet = is_wanted and not getattr(node, "_chunksCreated", True)
    if not files and not stages and not has_no_chunks_yet:
        return [dict(plain, name=node.name, chunks=[], data=data)]
    command, is_split = _compute_command(node, project), node.isParallelized

    def step(stage: str, argv: List[str], status_files: Dict[str, str]) -> Dict[str, Any]:
        own = {"name": f"{node.name} ({stage})", "uid": f"{uid}:{stage}", "chunks": list(status_files)}
        own_data = dict(data, status_files=status_files, computed=computed if stage == "process" else [])
        return dict(plain, command=argv, data=own_data, **own, **_resources(node, stage))

    if has_no_chunks_yet and not is_split:
        # `--iteration` would fail, and a run of the whole node includes its stages.
        files, stages = {"": os.path.join(folder, "0.status")}, []
    flags = ["--iteration"] if is_split else ["--iteration", "0"] if stages else []
    steps = [dict(step("process", command + flags, files), uid=uid)]
    if has_no_chunks_yet and is_split:
        argv = [*_program("meshroom_createChunks"), "--submitter", NAME, "--node", node.name, project, "--extern"]
        listing = step("chunks", argv, {})
        listing["data"]["lists_chunks"] = True
        steps.insert(0, dict(listing, chunks=[""], cpu="none", ram="normal", gpu="none", licenses=[], type=None))
        steps[1]["chunks_from"] = listing["name"]
    for stage in stages:
        extra = step(stage, [*command, "--" + stage], {"": os.path.join(folder, stage + ".status")})
        steps.insert(0 if stage == "preprocess" else len(steps), extra)
    steps[-1]["name"] = node.name
    for index in range(1, len(steps)):
        steps[index]["needs"] = [steps[index - 1]["name"]]
    return steps


def _registered_types() -> List[str]:
    core = sys.modules["meshroom.core"]
    list_plugins = getattr(getattr(core, "pluginManager", None), "getRegisteredNodePlugins", None)
    return sorted(list_plugins() if list_plugins else getattr(core, "nodesDesc", ()))


def describe(nodes: Iterable[Any], filepath: str) -> Dict[str, Any]:
    """Return the nodes to compute, and all that they depend on, as a graph for `submit meshroom accept`."""
    project, found = os.path.abspath(filepath), list(nodes)
    wanted = {node.name for node in found}
    seen = set(wanted)
    # Walked by hand, because Meshroom's Python has no networkx.
    for node in found:
        for other in prerequisites(node):
            if other.name not in seen:
                seen.add(other.name)
                found.append(other)
    env, root = dict(os.environ), _source_root()
    if root:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    return {
        "project": project,
        "env": env,
        "types": _registered_types(),
        "nodes": [s for node in found for s in _steps(node, project, node.name in wanted)],
    }
