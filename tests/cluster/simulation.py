"""Drives the real `advance` and the real runner's checks against the model scheduler, and holds them to the promises.

python -m tests.cluster.simulation FIRST_SEED COUNT
"""

import contextlib
import os
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from submitter import Pipeline, SchedulerError
from submitter.api import run as run_module
from submitter.api.run import Run
from submitter.cluster import advance as advancing
from submitter.cluster import cluster_driver as driving
from submitter.cluster import outcomes
from submitter.runner import element as elements
from submitter.store import files
from submitter.store.creation import draft_run, prepare_work_folder, write_run
from submitter.store.journal import Attempt, JournalReader
from submitter.store.run_state import RunState

from .model_scheduler import HOSTS, ModelScheduler

GRACE_S = 5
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
)


class Crash(BaseException):
    pass


def random_nodes(rng):
    nodes, counts = {}, {}
    for name in (f"n{index}" for index in range(rng.randint(1, 6))):
        count = counts[name] = rng.choice([0, 1, 1, 4, 4, 4])
        parents = rng.sample(sorted(nodes), min(len(nodes), rng.randint(0, 2)))
        each = [parent for parent in parents if counts[parent] == count and rng.random() < 0.7]
        nodes[name] = {
            "command": "x",
            "chunks": {"from": f"list{count}"} if parents and not each and rng.random() < 0.3 else count,
            "needs": [parent for parent in parents if parent not in each],
            "needs_each": each,
            "pack": rng.choice([1, 1, 2, 3]),
            "retries": rng.choice([0, 1, 3]),
            "max_parallel": rng.choice([None, None, None, 1, 2]),
        }
    return nodes, counts


class World:
    def __init__(self, seed, folder, patch):
        self.rng = rng = random.Random(seed)
        self.now = 0.0
        self.rates = {fault: rng.choice([0, 0, 0.01, 0.05]) for fault in FAULTS}
        self.rates["late file"] *= 8
        self.faults = Counter()
        self.nodes, self.counts = random_nodes(rng)
        options = {"grace_s": GRACE_S, "poll_s": 0, "max_queued": rng.choice([None, None, None, 5, 8])}
        self.scheduler = ModelScheduler(self, options)
        self.depth = 0
        """How many calls of the code under test are in progress."""
        self.in_runner = False
        self.may_stall = self.have_overlapped = False
        self.visible_at = {}
        self.running, self.succeeded, self.failures = set(), set(), Counter()
        self.failure_rate = rng.choice([0, 0.1, 0.3])
        self.cancelled = False
        self.user = "owner"
        """Whose process is acting."""
        self.bad_host = rng.choice([None, None, HOSTS[0]])
        self.last_failed_on = {}
        self.hung = []
        """Runners that live on, although the scheduler has given their jobs up."""
        self._patch(patch)
        for count in (0, 1, 4):
            (folder / f"list{count}").write_text("".join(f"item {index}\n" for index in range(count)))
        plan, work = Pipeline.from_dict({"nodes": self.nodes}, folder=folder)._plan({"engine": "slurm"})
        prepare_work_folder(work)
        self.folder = write_run(draft_run(plan, work, "simulated", {})).folder

    def _patch(self, patch):
        clock = SimpleNamespace(monotonic=lambda: self.now, time=lambda: self.now, sleep=self.sleep)
        for module in (advancing, driving, outcomes, elements):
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
        self.hung = [runner for runner in self.hung if next(runner, "ended") != "ended"]

    def call(self, action, user=None):
        """Runs code under test as a process of its own would. Returns whether it finished."""
        self.depth += 1
        caller, self.user = self.user, user or self.last_submitter()
        self.may_stall |= self.depth > 1
        self.have_overlapped |= self.depth > 1
        try:
            action(RunState.load(self.folder))
        except (Crash, SchedulerError):
            guards = [e for e in self.scheduler.live() if e.phase == "pending" and not e.is_work and not e.after]
            self.may_stall |= not guards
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
        choices = [e for e in scheduler.live() if e.process and (e.is_work or not self.depth)]
        choices += [e for e in startable if e.not_before <= self.now]
        if choices:
            self.move(rng.choice(choices))
        elif startable and not self.depth:
            self.now = min(element.not_before for element in startable)
        return bool(choices or startable or scheduler.in_transit)

    def meddle(self, verb, user=None):
        self.cancelled |= verb == "cancel"
        self.call(lambda state: getattr(Run(state, driving.ClusterDriver(self.scheduler)), verb)(), user)

    def move(self, element):
        if element.phase != "running":
            element.host = self.rng.choice(
                [host for host in HOSTS if host not in element.request.resources.exclude_hosts]
            )
        element.phase = "running"
        element.process = element.process or (self.runner if element.is_work else self.follow_up)(element)
        self.in_runner = element.is_work
        try:
            next(element.process)
        except StopIteration as end:
            element.process, element.succeeded = None, end.value == 0
            element.phase = "pending" if end.value == "requeued" else "ended"
        self.in_runner = False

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
        for chunk in real.runnable():
            if element.reason:
                journal.close(stopped=True)
                return 1
            task, attempt = (name, chunk), Attempt(real.attempt_number(chunk), element.host, started=self.now)
            self.check_start(task)
            self.check_host(task, element)
            self.running.add(task)
            journal.write(real.node.number, chunk, attempt)
            self.delay(journal)
            yield
            assert not real.is_revoked(), f"{task} was told to stop although its job lives"
            if not element.reason and self.fault("hung host"):
                self.hung.append(self.hung_runner(real, journal, task, attempt))
                is_requeued = self.rng.random() < 0.5
                element.restarts += is_requeued
                self.failures[task] += not is_requeued
                return "requeued" if is_requeued else 1
            self.running.remove(task)
            if self.fault("killed runner"):
                self.failures[task] += 1
                os.close(journal._descriptor)
                return 137
            assert self.cancelled or not element.reason, f"{task} was stopped although nobody cancelled the run"
            if element.reason or self.fault("preemption"):
                journal.write(real.node.number, chunk, attempt._replace(ended=2, reason="interrupted"))
                journal.close(stopped=True)
                self.visible_at.pop(journal._path, None)
                element.restarts += 1
                return 1 if element.reason else "requeued"
            self.faults["bad host"] += element.host == self.bad_host
            failed = element.host == self.bad_host or self.rng.random() < self.failure_rate
            self.last_failed_on[task] = failed and (element.host, attempt.number)
            self.failures[task] += failed
            self.succeeded.update([] if failed else [task])
            real.results[chunk] = attempt._replace(ended=2, exit_code=int(failed), reason="exit" if failed else None)
            journal.write(real.node.number, chunk, real.results[chunk])
            self.delay(journal)
            yield
        journal.close()
        return 137 if self.fault("killed runner") else real.exit_code()

    def hung_runner(self, real, journal, task, attempt):
        """Its task runs until the runner sees that its claim is revoked, or now and then to its end."""
        while not real.is_revoked():
            if self.rng.random() < 0.003 and attempt.host != self.bad_host:
                self.succeeded.add(task)
                journal.write(real.node.number, task[1], attempt._replace(ended=2, exit_code=0))
                break
            yield
        else:
            journal.write(real.node.number, task[1], attempt._replace(ended=2, reason="interrupted"))
        self.running.remove(task)
        journal.close(stopped=True)

    def delay(self, journal):
        if self.fault("late file"):
            self.visible_at[journal._path] = self.now + self.rng.uniform(0, GRACE_S - 0.5)

    def prerequisites(self, name, chunk):
        node = self.nodes[name]
        for parent in node["needs"] + (node["needs_each"] if chunk is None else []):
            yield from ((parent, index) for index in range(self.counts[parent]))
            yield from () if self.counts[parent] else self.prerequisites(parent, None)
        if chunk is not None:
            yield from ((parent, other) for parent in node["needs_each"] for other in self.partners(chunk))

    @staticmethod
    def partners(chunk):
        return [chunk]

    def check_start(self, task):
        assert self.succeeded.issuperset(self.prerequisites(*task)), f"{task} started before its prerequisites"
        assert task not in self.running, f"{task} runs twice at once"
        assert task not in self.succeeded, f"{task} was redone"
        if not self.faults["user"] and not self.faults["colleague"]:
            node = self.nodes[task[0]]
            started_and_failed = self.failures[task] - self.faults["failed launch"]
            assert started_and_failed <= node["retries"], f"{task} got too many attempts"

    def check_host(self, task, element):
        state = RunState.load(self.folder, journals=False)
        job, avoided = state.jobs[element.request.number], element.request.resources.exclude_hosts
        if job.pack == 1 and (failed := self.last_failed_on.get(task)) and failed[1] == job.attempt(task[1]) - 1:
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
        everything = len(self.succeeded) == sum(self.counts.values())
        if status.state == "cancelled":
            assert self.cancelled
            return
        assert (status.state == "succeeded") == everything, "the run's state is not that of its tasks"
        for task, word in tasks.items():
            is_reachable = self.succeeded.issuperset(self.prerequisites(*task))
            assert word in (("succeeded", "failed") if is_reachable else ("blocked", "failed")), (task, word)
            assert word != "failed" or self.failures[task] > self.nodes[task[0]]["retries"], f"{task} had retries left"


def simulate(seed):
    """Returns how often each fault was injected."""
    memory = "/dev/shm" if os.path.isdir("/dev/shm") else None
    with tempfile.TemporaryDirectory(dir=memory) as folder, pytest.MonkeyPatch.context() as patch:
        world = World(seed, Path(folder), patch)
        try:
            world.play()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
        return world.faults


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    injected, broken = Counter(), 0
    for seed in range(first, first + count):
        try:
            injected += simulate(seed)
        except AssertionError as error:
            broken += 1
            print(error, flush=True)
    print(f"{count - broken} of {count} seeds kept the promises. Injected: {dict(injected)}")
    sys.exit(bool(broken))
