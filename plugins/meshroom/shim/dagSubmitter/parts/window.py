"""Shows refusals and warnings in Meshroom's window, and keeps its colours up to date. Without a window, it is idle."""

import html
import json
import logging
import os
import re
import sys
import time
from typing import Any, List, Optional, Set

from .commands import NAME, start_submit
from .graph import prerequisites

POLL_INTERVAL_MS = 5000
POLLS_PER_REFRESH = 6
_IDLE = ("NONE", "ERROR", "STOPPED", "KILLED")
_shown_warnings: Set[str] = set()


def _qt() -> Any:
    return sys.modules.get("PySide6.QtCore") or sys.modules.get("PySide2.QtCore")


def _scene() -> Optional[Any]:
    """Return the window's object that holds the graph and opens message boxes."""
    application = _qt() and _qt().QCoreApplication.instance()
    children = application.children() if application else ()
    return next((child for child in children if hasattr(child, "graph") and hasattr(child, "error")), None)


def _open_dialog(kind: str, title: str, text: str) -> None:
    scene = _scene()
    message_class = getattr(sys.modules[type(scene).__module__], "Message", None) if scene is not None else None
    if message_class:
        # The dialog takes text that looks like HTML for HTML.
        detail = "<p>" + html.escape(text).replace("\n", "<br>") + "</p>"
        getattr(scene, kind).emit(message_class(NAME, title, detail))


def show_warnings(text: str) -> None:
    """Log the warnings, and open a dialog with those that this window has not shown yet."""
    new = [line for line in text.splitlines() if line not in _shown_warnings]
    _shown_warnings.update(new)
    if text:
        logging.warning("%s: %s", NAME, text)
    if new:
        _open_dialog("warning", "Submitted, with warnings.", "\n".join(new))


def show_refusal(nodes: List[Any], text: str) -> None:
    """Open a dialog, and put the cause in each idle node's log. Those that it names, or else the first, turn red."""
    logging.error("%s submitted nothing: %s", NAME, text)
    for node in nodes:
        node.updateStatusFromCache()
    idle = [node for node in nodes if any(chunk.status.status.name in _IDLE for chunk in node.chunks)]
    named = [node for node in idle if re.search(rf"(^|: ){re.escape(node.name)}[: ]|'{re.escape(node.name)}'", text)]
    at_fault = named or [node for node in idle if not any(other in idle for other in prerequisites(node))]
    note = "".join(f"[error] {NAME}: {line}\n" for line in f"Nothing was submitted: {text}".splitlines())
    try:
        for node in idle:
            for chunk in node.chunks:
                if chunk.status.status.name in _IDLE:
                    _mark_refused(node, chunk.statusFile, note, node in at_fault)
            node.updateStatusFromCache()
    except OSError as error:
        logging.error("%s cannot write to the cache: %s", NAME, error)
    _open_dialog("error", "Nothing was submitted.", text)


def _mark_refused(node: Any, status_file: str, note: str, is_at_fault: bool) -> None:
    os.makedirs(os.path.dirname(status_file), exist_ok=True)
    with open(status_file[: -len("status")] + "log", "ab") as log:
        log.write((time.strftime("[%H:%M:%S]") + note).encode(errors="replace"))
    if is_at_fault:
        temporary = f"{status_file}.{os.urandom(6).hex()}"
        with open(temporary, "w") as file:
            json.dump({"status": "ERROR", "execMode": "EXTERN", "nodeName": node.name, "nodeType": node.nodeType}, file)
        os.replace(temporary, status_file)


class _Watcher:
    """Looks at the chunks that Meshroom no longer watches, such as those that `submit resume` takes up again."""

    def __init__(self) -> None:
        self._polls = 0
        self._refresh: Any = None

    def poll(self) -> None:
        graph = getattr(_scene(), "graph", None)
        if graph is None or not graph.filepath:
            return
        work, has_pending = os.path.join(os.path.dirname(graph.filepath), ".submit"), False
        for chunk in (chunk for node in graph.nodes for chunk in node.chunks):
            status, seen_time = chunk.status, getattr(chunk, "statusFileLastModTime", -1)
            if status.status.name in ("SUBMITTED", "RUNNING") and status.execMode.name == "EXTERN":
                has_pending = True
            elif status.status.name in _IDLE and seen_time != -1 and _modified(chunk.statusFile) != seen_time:
                chunk.updateStatusFromCache()
                if chunk.status.status.name == "SUCCESS" and hasattr(chunk.node, "loadOutputAttr"):
                    chunk.node.loadOutputAttr()
        self._polls += 1
        is_due = self._polls % POLLS_PER_REFRESH == 0 and (self._refresh is None or self._refresh.poll() is not None)
        # While jobs wait in the queue, nothing of ours runs that could say why.
        if is_due and has_pending and os.path.isdir(work):
            try:
                self._refresh = start_submit(["meshroom", "refresh", work])
            except OSError as error:
                logging.debug("%s cannot refresh: %s", NAME, error)


def _modified(path: str) -> float:
    try:
        return os.path.getmtime(path)
    except OSError:
        return -1


def watch_once_open(owner: Any) -> None:
    """Start a watcher when the window's event loop does. `owner` is a QObject only if there is to be a window."""
    qt = _qt()
    if qt is None or not isinstance(owner, qt.QObject):
        return

    class Starter(qt.QObject):  # type: ignore[misc,name-defined]
        def customEvent(self, _: Any) -> None:
            self.watcher, timer = _Watcher(), qt.QTimer(self)
            timer.timeout.connect(self.watcher.poll)
            timer.start(POLL_INTERVAL_MS)

    # In 2023 the application does not exist yet, so no timer can start. A posted event waits for it.
    owner.starter = Starter(owner)
    qt.QCoreApplication.postEvent(owner.starter, qt.QEvent(qt.QEvent.User))
