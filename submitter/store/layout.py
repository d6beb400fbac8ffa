"""The paths of everything in a work folder."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from ..names import slug
from . import files

VOID = ""
"""Stands for the scheduler id of a job that was abandoned. If such a job starts after all, it exits at once."""
FORMAT = 2
"""Version of everything under the work folder."""


class RunFolder:
    """`WORK/runs/NUMBER`. Paths are plain strings because the runner does not import pathlib."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.work = os.path.dirname(os.path.dirname(path))
        self.header = f"{path}/run.json"
        self.plan = f"{path}/plan.json"
        self.inherited = f"{path}/inherited.json"
        self.inputs = f"{path}/inputs.json"
        self.added_inputs = f"{path}/added-inputs.json"
        self.outputs_found = f"{path}/outputs-found.json"
        self.listing = f"{path}/listing"
        self.records = f"{path}/records.json"
        self.environment = f"{path}/environment.json"
        self.unprepared = f"{path}/unprepared"
        """A marker that the run has its number, but that its nodes' folders are not ready."""
        self.replaced = f"{path}/replaced"
        self.pickles = f"{path}/pickles"
        self.ledger = f"{path}/ledger"
        self.claims = f"{path}/claims"
        self.journals = f"{path}/journals"
        self.jobs = f"{path}/jobs"
        self.notices = f"{path}/notices"
        self.lease = f"{path}/lease"
        self.driver_log = f"{path}/driver.log"
        self.scheduler_log = f"{path}/scheduler.log"
        self.finally_log = f"{path}/finally.log"

    @classmethod
    def numbered(cls, work: str, number: int) -> RunFolder:
        return cls(f"{work}/runs/{number}")

    @classmethod
    def of_run(cls, work: str, run_id: str) -> RunFolder:
        """The folder of the run with this id, which begins with the run's number."""
        return cls.numbered(work, int(run_id.partition("-")[0]))

    def entry(self, number: int) -> str:
        return f"{self.ledger}/{number}.json"

    def claim_entry(self, number: int) -> str:
        return f"{self.claims}/{number}.json"

    def node_manifest(self, node: int) -> str:
        return f"{self.jobs}/node-{node}.json"

    def job_manifest(self, job: int) -> str:
        return f"{self.jobs}/{job}.json"

    def aside(self, node: int, chunk: int | None) -> str:
        """Holds the earlier files of a chunk's outputs or, with None, of those that the node's chunks share."""
        return f"{self.replaced}/{node}.{'all' if chunk is None else chunk}"

    def leftovers(self, node: int, name: str) -> str:
        """Holds what a node's chunks wrote before they failed, if the run has gone on without them."""
        return f"{self.path}/leftovers/{node}-{slug(name)}"

    def edited(self, run_id: str) -> str:
        """Holds the files that the run has replaced, and that were not as any task had left them."""
        return f"{self.work}/edited/{run_id}"

    def job_needs(self, job: int) -> str:
        """The records of the nodes that the whole job waits for, as far as they were known at its submission."""
        return f"{self.jobs}/{job}.needs.json"

    def shared_record(self, node: int, *, is_complete: bool) -> str:
        return f"{self.path}/shared-{node}{'' if is_complete else '.partial'}.json"

    def job_script(self, job: int) -> str:
        return f"{self.jobs}/{job}.sh"

    def job_binding(self, job: int) -> str:
        """Holds the id of the one scheduler job that may do this job's work."""
        return f"{self.jobs}/{job}.id"

    def job_ready(self, job: int) -> str:
        """A marker that the nodes which the whole job waits for have succeeded, and that their files are whole."""
        return f"{self.jobs}/{job}.ready"

    def job_confirmed(self, job: int) -> str:
        """A marker that the scheduler has been asked why the attempts failed which this job retries."""
        return f"{self.jobs}/{job}.confirmed"

    def job_fenced(self, job: int) -> str:
        """A marker that some of the job's elements may be fenced. Without it, a runner need not read the ledger."""
        return f"{self.jobs}/{job}.barred"

    def job_output(self, job: int, index: int | str | None = None) -> str:
        """The job's output, as the scheduler captures it. `index` is an array index, or the pattern for one."""
        return f"{self.jobs}/{job}.out" if index is None else f"{self.jobs}/{job}.{index}.out"

    def element_journal(self, job: int, element: int, claim: int) -> str:
        return f"{self.journals}/{job}.{element}.{claim}"

    def claim_revoked(self, job: int, element: int, claim: int) -> str:
        """A marker that the scheduler has given this start of the element up. If its runner lives on, it must stop."""
        return f"{self.jobs}/{job}.{element}.{claim}.revoked"

    def log(self, node: int, name: str, chunk: int, attempt: int) -> str:
        return f"{self.path}/logs/{node}-{slug(name)}/{chunk}.{attempt}.log"

    def begun_marker(self, node: int, name: str, chunk: int) -> str:
        """Says that the files of a chunk with `checkpoint` are this run's, and not left over from an earlier one."""
        return f"{self.path}/logs/{node}-{slug(name)}/{chunk}.begun"


def rank_log(task_log: str, rank_name: str) -> str:
    return f"{task_log.removesuffix('.log')}.{rank_name}.log"


def outs_file(task_log: str, position_in_uses: int) -> str:
    """The file that `nodes.X.outs_file` names."""
    return f"{task_log.removesuffix('.log')}.outs-{position_in_uses}.txt"


def history_file(work: str, cwd: str) -> str:
    """What is known of the files in one pipeline folder. Pipelines in several folders can share a work folder."""
    from zlib import crc32

    return f"{work}/history-{crc32(os.fsencode(os.path.relpath(cwd, work))):08x}.json"


def read_history(work: str, cwd: str, part: str) -> dict[str, Any]:
    """One part of the history file. It is only a summary, so one that is damaged counts as empty."""
    with suppress(ValueError, TypeError, LookupError):
        return dict(files.read_json(history_file(work, cwd))[part])
    return {}


def out_folder(work: str, name: str, key: str) -> str:
    return f"{work}/results/{slug(name)}-{key}/out"


def spare_folder(out: str) -> str:
    """Holds the files of chunks that the node no longer has, in case they return."""
    return f"{os.path.dirname(out)}/spare"


def superseded_marker(out: str) -> str:
    """Says that a later format has written to the folder, so that results of format 1 there need a record."""
    return f"{os.path.dirname(out)}/superseded"


def reserve_file(work: str) -> str:
    """Takes up a little room, which `cancel` frees for its records when the disk is full."""
    return f"{work}/reserve"
