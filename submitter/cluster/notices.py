"""The program that sends a run's notices, for the local engine too. Its arguments are `RUN_FOLDER [worker]`.

It logs nothing, and words its own errors, because those of `requests` and of a scheduler can hold the address.
"""

from __future__ import annotations

import html
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter, Retry

from ..engine.scheduler import SchedulerEngine
from ..errors import SchedulerError, SchedulerUnreachable
from ..names import slug, some_of
from ..registry import load_plugin
from ..spec.units import format_time
from ..store import files, notices
from ..store.driver import Activity
from ..store.layout import RunFolder
from ..store.ledger import Job
from ..store.notices import Notice
from ..store.run_state import RunState
from ..store.status import Status
from .job_requests import JobRequests
from .routing import refusal_in_short

WEBHOOK_TIMEOUT_S = 5
"""On a cluster, the job that sends a notice stays in the queue for this long at most."""
MAX_NAMED_TASKS = 20
_TEXT_ONLY_HOSTS = ("chat.googleapis.com",)
"""Services that refuse a body with keys which they do not know."""


def webhook_body(state: RunState, notice: Notice) -> dict[str, Any]:
    status, failed = Status(state, Activity(driven=not state.closed)), notices.failed_tasks(state)
    names = [node.planned.name for node in state.nodes if node.error]
    names += [state.nodes[position].name_of(chunk) for position, chunk in failed[:MAX_NAMED_TASKS]]
    counts = ", ".join(f"{count:,} {name}" for name, count in status.counts.most_common())
    if notice.event == "end":
        what = (
            f"{'was cancelled' if state.closed == 'cancelled' else state.closed} after {format_time(status.elapsed_s)}"
        )
    else:
        what = "has its first failure"
    text = f"{status.label} (run {status.run} on {status.engine}) {what}. Tasks: {counts or 'none'}."
    if names:
        shown = some_of(names, 3) if len(failed) <= MAX_NAMED_TASKS else f"{', '.join(names[:3])} and others"
        text += f" Failed: {shown}. `submit explain {status.run}` says why."
    return {
        # Slack reads <!channel> and <URL|text> as markup, and wants just these three characters escaped.
        "text": html.escape(text, quote=False),
        "event": notice.event,
        **{key: getattr(status, key) for key in ("run", "label", "engine", "state", "work", "elapsed_s")},
        "counts": dict(status.counts),
        "failed": names,
    }


def _post(url: str, body: dict[str, Any]) -> str | None:
    """Post once, or again if the server has surely not taken it. Returns what went wrong."""
    retry = Retry(2, read=False, other=0, status_forcelist=(429, 503), allowed_methods=None, backoff_factor=1)
    retry.raise_on_status = False
    with requests.Session() as session:
        session.mount(f"{urlsplit(url).scheme}://", HTTPAdapter(max_retries=retry))
        try:
            reply = session.post(url, json=body, allow_redirects=False, stream=True)
        except requests.exceptions.SSLError:
            return "no secure connection could be made. REQUESTS_CA_BUNDLE names certificates to trust."
        except (OSError, ValueError):
            return f"the server could not be reached from {os.uname().nodename}. HTTPS_PROXY names a proxy."
    return None if reply.status_code < 300 else f"the server answered with HTTP status {reply.status_code}."


def _within(seconds: float, action: Callable[[], str | None]) -> str | None:
    """Give up on a call after some time. A socket's timeout covers neither a name lookup nor a reply that trickles."""
    result: Future[str | None] = Future()
    thread = threading.Thread(target=lambda: result.set_result(action()), daemon=True)
    thread.start()
    thread.join(seconds)
    return result.result() if result.done() else f"the server gave no answer within {seconds:g} s."


def _send_webhook(state: RunState, notice: Notice, url: str) -> str | None:
    body = webhook_body(state, notice)
    sent = {"text": body["text"]} if urlsplit(url).hostname in _TEXT_ONLY_HOSTS else body
    return _within(WEBHOOK_TIMEOUT_S, lambda: _post(url, sent))


def _send_mail(state: RunState, notice: Notice, address: str) -> str | None:
    try:
        _submit_mail_job(state, notice, address)
    except SchedulerError as error:
        if not isinstance(error, SchedulerUnreachable):
            # Nothing was queued, so the next follow-up job may try again.
            files.remove(notice.claim)
        said = refusal_in_short(error)
        for one in filter(None, address.split(",")):
            said = said.replace(one, "[address]")
        return f"the scheduler did not take the job that sends it. {said}"
    return None


def _submit_mail_job(state: RunState, notice: Notice, address: str) -> None:
    """Submit a job that does nothing. The scheduler mails when it ends, and its name and exit code are the news."""
    engine = _engine(state)
    job_requests, refusals = JobRequests(state, engine), []
    news = state.closed if notice.event == "end" else "first-failure"
    # The script holds the address. Neither name ends as those of the run's own jobs do, so the run never waits for it.
    folder, name = RunFolder(f"{notice.folder}/job"), f"{slug(state.header.label, 24)}.run-{state.header.id}.{news}"
    os.makedirs(folder.path, mode=0o700, exist_ok=True)
    os.makedirs(folder.jobs, exist_ok=True)
    for job in job_requests.follow_ups(Job(0, "follow-up")):
        request = job_requests.request(job)
        request = replace(
            request,
            name=name,
            comment="dag-submitter:run=notice.0",
            folder=folder,
            command=["true" if news == "succeeded" else "false"],
            options=replace(
                request.options, directives=[*request.options.directives, *engine.mail_directives(address)]
            ),
            overrides={**request.overrides, "setup": ()},
        )
        try:
            list(engine.submit([request], {}))
        except SchedulerUnreachable:
            raise
        except SchedulerError as refusal:
            refusals.append(refusal)
        else:
            return
    raise refusals[0]


def _send(state: RunState, notice: Notice, on_worker: bool) -> None:
    """Send a notice, unless another process claims it first."""
    os.makedirs(notice.folder, exist_ok=True)
    if notice.channel == "mail" and on_worker and not _engine(state).capabilities.workers_submit:
        return
    address = notices.with_addresses(state.folder, state.plan.notify).addresses.get(notice.channel)
    if address is None:
        files.replace(
            notice.error, "only the user who submitted the run can read the address, and another acted on it."
        )
    elif files.create(notice.claim, ""):
        if error := (_send_mail if notice.channel == "mail" else _send_webhook)(state, notice, address):
            files.replace(notice.error, error)
        else:
            files.remove(notice.error)


def _engine(state: RunState) -> SchedulerEngine:
    engine: SchedulerEngine = load_plugin("engine", state.plan.engine)(state.plan.options)
    return engine


def main() -> None:
    state = RunState.load(RunFolder(sys.argv[1]))
    for notice in notices.due(state):
        with suppress(OSError):
            _send(state, notice, on_worker=sys.argv[2:] == ["worker"])
