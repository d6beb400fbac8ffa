"""Drives the real `advance` and the real runner's checks against the model scheduler, and holds them to the promises.

python -m tests.cluster.simulation FIRST_SEED COUNT

Each seed plays a plain pipeline and one with items.
"""

import contextlib
import os
import random
import sys
import tempfile
import warnings
from collections import Counter
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest

from submitter import Pipeline, SchedulerError
from submitter.api import run as run_module
from submitter.api.run import Run
from submitter.cluster import advance as advancing
from submitter.cluster import cluster_driver as driving
from submitter.cluster import outcomes
from submitter.cluster.follow_up import RUNNER_PATIENCE_S
from submitter.planning.program import OUTS, PARTNER, split_words
from submitter.runner import element as elements
from submitter.runner.job import _processes
from submitter.store import files, grace
from submitter.store.creation import draft_run, prepare_work_folder, write_run
from submitter.store.journal import Attempt, JournalReader
from submitter.store.run_state import RunState

from .model_scheduler import HOSTS, ModelScheduler
from .pipelines import DONE, FILES, LEFT_OUT, Model, item_pipeline, plain_pipeline

GRACE_S = 5
STRAGGLER_S = 1000
MAX_TICKS = 20_000
FAULTS = (
    "lost reply",
    "late arrival",
    "crash",
    "killed runner",
    "failed launch",
    "preemption",
    "late file",
    "purge",
    "duplicate follow-up",
    "user",
    "colleague",
    "hung host",
    "bad host",
    "refused relink",
)
FINAL_STATES = {
    "succeeded": ["succeeded"],
    "skipped": ["skipped"],
    "allowed": ["failed"],
    "ready": ["failed"],
    "waiting": ["blocked", "failed"],
}
"""By a task's state in the model: those that it may have when the run has ended."""


class Crash(BaseException):
    pass


class World:
    """With `calm`, a kind of scheduler, nothing fails and nothing is capped."""

    faults_of_its_own = ()

    def __init__(self, seed, folder, patch, make_pipeline, calm=None):
        self.rng = rng = random.Random(seed)
        self.now, self.ticks = 1.0, 0
        self.rates = {fault: 0 if calm else rng.choice([0, 0, 0.01, 0.05]) for fault in FAULTS + self.faults_of_its_own}
        self.rates["refused relink"] *= 8
        self.rates["late file"] *= 8
        self.faults, self.is_calm = Counter(), bool(calm)
        self.nodes = make_pipeline(rng)
        self.model = Model(self.nodes, self.partners)
        options = {"grace_s": GRACE_S, "poll_s": 0, "max_queued": rng.choice([None, None, None, 5, 8])}
        self.scheduler = ModelScheduler(self, {"grace_s": GRACE_S, "poll_s": 10} if calm else options, calm)
        self.depth = 0
        """How many calls of the code under test are in progress."""
        self.in_runner = False
        self.may_stall = self.have_overlapped = False
        self.visible_at = {}
        self.running, self.succeeded, self.failures = set(), set(), Counter()
        self.skip_rate, self.told_to_skip, self.checkpoints = 0.3, set(), Counter()
        self.gone_without = set()
        """Tasks that the run has been seen to go on without."""
        self.seen = Counter()
        """How often the run reached each state that is worth testing."""
        self.folders, self.ended_at = {}, {}
        self.durations_s = {}
        """By task. The others take one step."""
        self.failure_rate = 0 if calm else rng.choice([0, 0.1, 0.3])
        self.cancelled = False
        self.user = "owner"
        """Whose process is acting."""
        self.bad_host = None if calm else rng.choice([None, None, HOSTS[0]])
        self.last_failed_on = {}
        self.hung = []
        """Runners that live on, although the scheduler has given their jobs up."""
        self.failure_reasons = ["exit"]
        self._patch(patch)
        engine = self.prepare(folder, patch)
        for name, text in FILES.items():
            (folder / name).write_text(text)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`needs_each` pairs chunks by position|no task fits a bundle")
            plan, work = Pipeline.from_dict({"nodes": self.nodes}, folder=folder)._plan({"engine": engine})
        prepare_work_folder(work)
        self.folder = write_run(draft_run(plan, work, "simulated", {})).folder

    def prepare(self, folder, patch):
        """Returns the engine or the profile to plan for."""
        return "slurm"

    def _patch(self, patch):
        clock = SimpleNamespace(monotonic=lambda: self.now, time=lambda: self.now, sleep=self.sleep)
        for module in (advancing, driving, outcomes, elements, grace):
            patch.setattr(module, "time", clock)
        # With no lease at all, callers overlap as they would after a lease was wrongly broken.
        for module in (advancing, driving, run_module):
            patch.setattr(module, "lease", lambda _: contextlib.nullcontext())
        patch.setattr(os, "fsync", lambda _: None)
        for name in ("create", "replace"):
            patch.setattr(files, name, self._with_ticks(getattr(files, name)))
        read = JournalReader.read
        patch.setattr(JournalReader, "read", lambda r: [] if self.now < self.visible_at.get(r.path, 0) else read(r))

    def _with_ticks(self, write):
        def wrapped(*args, **options):
            self.tick()
            result = write(*args, **options)
            self.tick()
            return result

        return wrapped

    def fault(self, name):
        happens = self.faults.total() < 60 and self.rng.random() < self.rates[name]
        self.faults[name] += happens
        return happens

    def tick(self):
        """Between any two writes or calls, the caller may die, and the world moves on."""
        self.ticks += not self.in_runner
        assert self.ticks < MAX_TICKS, "a call never returns"
        if self.depth and not self.in_runner:
            if self.rng.random() < 0.2 and self.fault("crash"):
                raise Crash
            if self.rng.random() < 0.3:
                self.step()

    def sleep(self, seconds):
        self.pass_time(seconds)
        for _ in range(3):
            self.step()

    def pass_time(self, seconds):
        self.now += seconds
        for runner in list(self.hung):
            if not runner.gi_running and next(runner, "ended") == "ended" and runner in self.hung:
                self.hung.remove(runner)

    def call(self, action, user=None, *, is_needed=True):
        """Runs code under test as a process of its own would. Returns whether it finished."""
        self.depth += 1
        caller, self.user = self.user, user or self.last_submitter()
        self.may_stall |= self.depth > 1
        self.have_overlapped |= self.depth > 1
        try:
            action(RunState.load(self.folder))
        except (Crash, SchedulerError):
            guards = [e for e in self.scheduler.live() if e.phase == "pending" and not e.is_work and not e.after]
            self.may_stall |= is_needed and not guards
            return False
        finally:
            self.depth -= 1
            self.user = caller
        return True

    def last_submitter(self):
        jobs = [job for job in RunState.load(self.folder, journals=False).jobs.values() if not job.is_void]
        return jobs[-1].owner.user if jobs else "owner"

    def step(self):
        """One event. Returns whether anything could happen."""
        rng, scheduler = self.rng, self.scheduler
        self.pass_time(0.01)
        if self.fault("purge"):
            scheduler.purge()
        if scheduler.in_transit and rng.random() < 0.2:
            job = scheduler.in_transit.pop()
            scheduler.jobs[job[0].id] = job
        if self.depth < 2 and rng.random() < 0.2 and self.fault("duplicate follow-up"):
            self.call(lambda state: advancing.advance(state, scheduler))
        if not self.depth and self.fault("user"):
            self.meddle(rng.choice(["pause", "cancel", "resume"]))
        if not self.depth and self.fault("colleague"):
            self.meddle(rng.choice(["cancel", "resume", "resume"]), rng.choice(["owner", "colleague"]))
        startable = scheduler.startable()
        # A follow-up may start while another caller acts, and then waits for its turn.
        running = [e for e in scheduler.live() if e.process and not e.is_moving]
        movable = [e for e in running if e.is_work or not self.depth] + startable
        if choices := [e for e in movable if e.not_before <= self.now]:
            # With nothing to go wrong, the order of simultaneous tasks does not matter, and large runs are quicker.
            work = [e for e in choices if e.is_work and not e.request.max_parallel] if self.is_calm else []
            for element in work or [rng.choice(choices)]:
                self.move(element)
        elif movable and not self.depth:
            self.now = min(element.not_before for element in movable)
        return bool(movable or scheduler.in_transit)

    def meddle(self, verb, user=None):
        self.cancelled |= verb == "cancel"
        for node in RunState.load(self.folder).nodes:
            self.gone_without.update((node.planned.name, chunk) for chunk in node.left_out)
        self.call(lambda state: getattr(Run(state, driving.ClusterDriver(self.scheduler)), verb)(), user)

    def move(self, element):
        if element.phase != "running":
            element.host = self.rng.choice(
                [host for host in HOSTS if host not in element.request.resources.exclude_hosts]
            )
        element.phase = "running"
        element.process = element.process or (self.runner if element.is_work else self.follow_up)(element)
        was_in_runner, self.in_runner, element.is_moving = self.in_runner, element.is_work, True
        try:
            next(element.process)
        except StopIteration as end:
            element.process, element.succeeded = None, end.value == 0
            element.phase = "pending" if end.value == "requeued" else "ended"
        self.in_runner, element.is_moving = was_in_runner, False

    def advance_from(self, element):
        """Calls `advance` as a runner does, once the caller before it has finished. Returns whether it finished."""
        yield
        while self.depth and not element.reason:
            yield
        if element.reason:
            return False
        # A host sees what it has written itself.
        self.visible_at.pop(self.folder.element_journal(element.request.number, element.index, 0), None)
        self.seen["runner advanced"] += 1
        options = {"runner": element.request.number, "stop_at": self.now + RUNNER_PATIENCE_S}
        self.in_runner = False
        return self.call(
            lambda state: advancing.advance(state, self.scheduler, **options), element.user, is_needed=False
        )

    def follow_up(self, element):
        """It has its place in the queue for a while before it acts, and afterwards."""
        yield
        if element.reason:
            return 1
        number = element.request.number
        finished = self.call(lambda state: advancing.advance(state, self.scheduler, follow_up=number), element.user)
        yield
        return 0 if finished else 1

    def runner(self, element):
        """The real claim and prerequisite check, around tasks that take one step."""

        def pause(seconds):
            self.pass_time(seconds)
            return True

        real = elements.Element(self.folder, element.request.number, element.index, pause)
        name = real.node.name
        if self.fault("failed launch"):
            self.failures.update((name, chunk) for chunk in real.chunks)
            return 1
        if not (journal := real.claim(element.id, str(element.restarts))):
            return 1
        for chunks in _processes(real):
            if element.reason:
                journal.close(stopped=True)
                return 1
            attempts = self.start_tasks(real, element, journal, chunks, element.request.resources)
            element.not_before = self.now + max((self.durations_s.get(task, 0) for task in attempts), default=0)
            self.delay(journal)
            yield
            assert not real.is_revoked(), f"{list(attempts)} was told to stop although its job lives"
            if not element.reason and self.fault("hung host"):
                self.hung.append(self.hung_runner(real, journal, attempts))
                is_requeued = self.rng.random() < 0.5
                element.restarts += is_requeued
                self.failures.update(() if is_requeued else list(attempts))
                return "requeued" if is_requeued else 1
            self.running.difference_update(attempts)
            if self.fault("killed runner"):
                self.failures.update(list(attempts))
                os.close(journal._descriptor)
                return 137
            is_unwanted = element.reason and attempts and not self.may_stop(real)
            assert not is_unwanted, f"{list(attempts)} was stopped although nobody cancelled the run"
            if element.reason or self.fault("preemption"):
                for task, attempt in attempts.items():
                    self.end_task(real, journal, task, attempt, "interrupted")
                journal.close(stopped=True)
                self.visible_at.pop(journal._path, None)
                element.restarts += 1
                return 1 if element.reason else "requeued"
            self.conclude_tasks(real, element, journal, attempts)
            self.delay(journal)
            yield
        journal.close()
        if real.should_advance():
            yield from self.advance_from(element)
        return 137 if self.fault("killed runner") else real.exit_code()

    def may_stop(self, real):
        return self.cancelled

    def conclude_tasks(self, real, element, journal, attempts):
        reason = None
        for task, attempt in attempts.items():
            # Once a batch's process has failed, so have all of its later chunks.
            reason = reason or self.outcome(real, task, element.host)
            self.last_failed_on[task] = reason == "exit" and (element.host, attempt.number)
            self.failures[task] += reason in ("exit", "timeout", "out_of_memory")
            self.end_task(real, journal, task, attempt, reason)

    def start_tasks(self, real, element, journal, chunks, resources):
        """Starts the chunks of one process, and returns the attempts of those that `when` lets run."""
        node, attempts = self.nodes[real.node.name], {}
        assert len(chunks) <= node.get("batch", 1), f"a batch of {real.node.name} is too large"
        self.seen["batch"] += len(chunks) > 1
        for chunk in chunks:
            task, attempt = (real.node.name, chunk), Attempt(real.attempt_number(chunk), element.host, started=self.now)
            self.check_start(task)
            self.check_values(task, real.values(chunk), resources)
            if not self.is_calm:
                self.check_host(task, element)
            journal.write(real.node.number, chunk, attempt, in_batch="batch" in node)
            if node.get("when") and self.rng.random() < self.skip_rate:
                self.told_to_skip.add(task)
                self.end_task(real, journal, task, attempt, "skipped")
            else:
                attempts[task] = attempt
        self.running.update(attempts)
        return attempts

    def outcome(self, real, task, host):
        """Chooses why a task that has run did not succeed, or None."""
        self.faults["bad host"] += host == self.bad_host
        if host == self.bad_host or self.rng.random() < self.failure_rate:
            is_plain = host == self.bad_host or "resources" in self.nodes[task[0]]
            return "exit" if is_plain else self.rng.choice(self.failure_reasons)
        if not (rule := self.nodes[task[0]].get("checkpoint")) or self.rng.random() < 0.5:
            return None
        is_past_max = self.checkpoints[task] >= rule["max"]
        if real.checks(task[1]).has_no_restart_left:
            assert is_past_max, f"{task} had restarts left"
            return "timeout"
        assert not is_past_max or self.was_meddled_with, f"{task} got too many restarts"
        self.checkpoints[task] += 1
        return "checkpointed"

    def end_task(self, real, journal, task, attempt, reason):
        if reason is None:
            self.succeeded.add(task)
            self.folders[task] = real.values(task[1]).get("chunk.out")
            for table in self.model.tables[task[0]]:
                Path(real.node.paths["out"], table).write_text(FILES[table])
        self.seen[reason or "succeeded"] += 1
        self.ended_at[task] = self.now
        real.results[task[1]] = attempt._replace(ended=self.now, exit_code=int(bool(reason)), reason=reason)
        journal.write(real.node.number, task[1], real.results[task[1]])

    def hung_runner(self, real, journal, attempts):
        """Its tasks run until the runner sees that its claim is revoked, or now and then to their end."""
        reason = "interrupted"
        while not real.is_revoked():
            if self.rng.random() < 0.003 and all(attempt.host != self.bad_host for attempt in attempts.values()):
                reason = None
                break
            yield
        for task, attempt in attempts.items():
            self.end_task(real, journal, task, attempt, reason)
        self.running.difference_update(attempts)
        journal.close(stopped=True)

    def delay(self, journal):
        if self.fault("late file"):
            self.visible_at[journal._path] = self.now + self.rng.uniform(0, GRACE_S - 0.5)

    @staticmethod
    def partners(chunk):
        """The chunks that a chunk waits for under `needs_each`."""
        return [chunk]

    @property
    def was_meddled_with(self):
        return self.faults["user"] or self.faults["colleague"]

    def out_of_retries(self):
        """The tasks that may have failed for good. A resume, or a launch that uses no retry, gives one more tries."""
        return {task for task, count in self.failures.items() if count > self.nodes[task[0]].get("retries", 0)}

    def check_start(self, task):
        assert task not in self.running, f"{task} runs twice at once"
        assert task not in self.succeeded, f"{task} was redone"
        is_skipped = task in self.told_to_skip or self.nodes[task[0]].get("when") is False
        awaited = self.model.partners(*task).values()
        if is_skipped or not all(partners and self.succeeded.issuperset(partners) for partners in awaited):
            failed = self.out_of_retries() - self.running - {task}
            states = self.model.states(self.succeeded, self.told_to_skip, failed)
            assert states[task] != "waiting", f"{task} started before its prerequisites"
            assert states[task] != "skipped", f"{task} started although it is skipped"
            self.gone_without.update(other for partners in awaited for other in partners if states[other] in LEFT_OUT)
        assert task not in self.gone_without, f"{task} started after the run had gone on without it"
        if not self.was_meddled_with:
            # A killed worker uses no retry if its bundle dies before it has seen that.
            started_and_failed = self.failures[task] - self.faults["failed launch"] - self.faults["killed worker"]
            assert started_and_failed <= self.nodes[task[0]].get("retries", 0), f"{task} got too many attempts"

    def check_values(self, task, values, resources):
        node, item = self.nodes[task[0]], self.model.items[task[0]][task[1]]
        for other, partners in self.model.partners(*task).items():
            expected = [self.folders[partner] for partner in partners if partner in self.succeeded]
            if f"nodes.{other}.outs" in node["command"]:
                assert split_words(values[OUTS + other]) == expected, f"{task} got the wrong folders of {other}"
                self.seen["shortened outs"] += len(expected) < len(partners)
            if f"nodes.{other}.chunk.out" in node["command"]:
                assert [values[PARTNER + other]] == expected, f"{task} got the wrong folder of {other}"
        if "resources" in node:
            assert f"{resources.memory_mb}M" == item["mem"], f"{task} got the memory of another item"

    def check_host(self, task, element):
        state = RunState.load(self.folder, journals=False)
        job, avoided = state.jobs[element.request.number], element.request.resources.exclude_hosts
        # The chunks of a pack or batch may have failed on all hosts between them.
        is_alone = job.pack == 1 and len(job.elements[element.index]) == 1
        if is_alone and (failed := self.last_failed_on.get(task)) and failed[1] == job.attempt(task[1]) - 1:
            assert failed[0] != element.host or set(state.bad_hosts) - {element.host}, f"{task} went back to its host"
        if len(state.bad_hosts) == 1 and job.number > state.jobs_before_bad_host:
            assert set(state.bad_hosts) <= set(avoided), f"{task} may run on a host that is known to be bad"

    def play(self):
        self.call(lambda state: advancing.advance(state, self.scheduler, raise_refusal=True))
        for _ in range(40):
            for steps in range(20_001):
                assert steps < 20_000, "the run never comes to rest"
                if not self.step():
                    break
            self.pass_time(GRACE_S)
            state = RunState.load(self.folder)
            if state.closed:
                return self.check_end(state)
            assert state.paused or self.may_stall, "the run stalled although nothing had killed its driver"
            self.may_stall = False
            if state.paused:
                self.meddle("resume")
            else:
                self.call(lambda state: advancing.advance(state, self.scheduler))
        raise AssertionError("the run never ends")

    def check_end(self, state):
        assert not self.scheduler.live() or self.faults["late arrival"], "jobs are left in the queue"
        assert not self.running or self.cancelled, "a runner has outlived the run"
        if not (
            self.failure_rate
            or self.faults["killed runner"]
            or self.faults["failed launch"]
            or self.faults["hung host"]
        ):
            assert set(state.bad_hosts) <= {self.bad_host}, "a good host is blamed"
        self.faults["bad host found"] += bool(state.bad_hosts)
        # Only jobs that no query could show may take a run past a cap that it was told of.
        has_unseen_jobs = self.faults["late arrival"] or self.faults["colleague"] or self.have_overlapped
        if self.scheduler.options.max_queued and not has_unseen_jobs:
            assert not self.scheduler.refusals, "the run went past max_queued"
        status = Run(state).status()
        tasks = {(name, chunk): word for name, node in status.nodes.items() for chunk, word in enumerate(node.states)}
        assert {task for task, word in tasks.items() if word == "succeeded"} == self.succeeded, "a result was lost"
        if status.state == "cancelled":
            assert self.cancelled
            return
        out_of_retries = self.out_of_retries()
        expected = self.model.states(self.succeeded, self.told_to_skip, out_of_retries)
        everything = all(word in DONE for word in expected.values())
        assert (status.state == "succeeded") == everything, "the run's state is not that of its tasks"
        assert not any(node.error for node in status.nodes.values()), [node.error for node in status.nodes.values()]
        # A skipped fan-out passes its skip on only once it is due. Behind a failure, it never is.
        has_blocked_skip = any(
            n.total is None and self.nodes[n.name].get("when") is False for n in status.nodes.values()
        )
        for task, word in expected.items():
            if has_blocked_skip and (word, tasks.get(task)) == ("skipped", "blocked"):
                continue
            if task[0] in self.model.late and not status.nodes[task[0]].states:
                assert word in ("waiting", "skipped"), f"{task} was never made"
                continue
            assert tasks.get(task) in FINAL_STATES[word], f"{task} is {tasks.get(task)}, and {word} in the model"
            assert tasks[task] != "failed" or task in out_of_retries, f"{task} had retries left"
        assert tasks.keys() <= expected.keys(), "the run has too many chunks"
        self.seen["allowed"] += "allowed" in expected.values()
        self.seen["written table"] += any(self.model.tables[name] for name, _ in self.succeeded)

    def play_with_straggler(self, slow):
        """Makes one task outlast all the others, and returns those that did not need it but waited for it."""
        self.durations_s = {task: self.rng.uniform(1, 20) for task in self.model.tasks} | {slow: STRAGGLER_S}
        self.play()
        if slow not in self.succeeded:
            return []
        earlier = {task for task, ended in self.ended_at.items() if ended < self.ended_at[slow]}
        states = self.model.states(self.succeeded & earlier, self.told_to_skip & earlier, ())
        return [task for task, word in states.items() if word == "ready" and task != slow]


@contextlib.contextmanager
def open_world(seed, make_pipeline, calm=None, world_class=World):
    memory = "/dev/shm" if os.path.isdir("/dev/shm") else None
    with tempfile.TemporaryDirectory(dir=memory) as folder, pytest.MonkeyPatch.context() as patch:
        try:
            yield world_class(seed, Path(folder), patch, make_pipeline, calm)
        except AssertionError as error:
            raise AssertionError(f"seed {seed} of {make_pipeline.__name__}: {error}") from error


def simulate(seed, make_pipeline=plain_pipeline):
    """Returns how often each fault was injected, and how often each state was reached."""
    with open_world(seed, make_pipeline) as world:
        world.play()
        return world.faults + world.seen


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    injected, broken = Counter(), set()
    for seed, make_pipeline in product(range(first, first + count), (plain_pipeline, item_pipeline)):
        try:
            injected += simulate(seed, make_pipeline)
        except AssertionError as error:
            broken.add(seed)
            print(error, flush=True)
    print(f"{count - len(broken)} of {count} seeds kept the promises. Injected and seen: {dict(injected)}")
    sys.exit(bool(broken))
