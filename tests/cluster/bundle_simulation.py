"""Plays the simulation with bundles: their real loop, claims and dispatcher, around workers whose tasks are modelled.

python -m tests.cluster.bundle_simulation FIRST_SEED COUNT

Even seeds play a plain pipeline, and odd ones a pipeline with items.
"""

import contextlib
import itertools
import json
import os
import sys
from collections import Counter
from types import SimpleNamespace

from submitter.bundle import dispatch as bundle_dispatch
from submitter.bundle import job as bundle_job
from submitter.cluster import bundles
from submitter.local import dispatch, file_checks, workers
from submitter.planning.resources import Resources
from submitter.runner.element import Revocation, bind
from submitter.runner.task import SharedJob
from submitter.store import fan_outs
from submitter.store.journal import Attempt, JournalWriter
from submitter.store.run_state import RunState
from submitter.store.task_values import linked_values

from .pipelines import item_pipeline, plain_pipeline
from .simulation import GRACE_S, Crash, World, open_world


class ModelWorker:
    """Stands in for a worker process, and answers as one does."""

    numbers = itertools.count(1)

    def __init__(self, world, element, state, job):
        self.world, self.element, self.state = world, element, state
        self.replies = self.pid = next(self.numbers)
        self.assignment = self.process = self.answer = None
        self.attempts, self.running = {}, {}
        self.revocation = Revocation(job.revocation, job.grace_s)
        state.own_journals.add(name := f"worker.{self.pid}")
        self.journal = JournalWriter.claim(f"{state.folder.journals}/{name}", {"process": {}}, sync=False)

    def start(self, assignment, checks):
        self.assignment, self.attempts = assignment, {}
        self.process = self.work(assignment, {task: checks.before(*task) for task in assignment.tasks})

    def work(self, assignment, checked):
        world, state, tasks = self.world, self.state, assignment.tasks
        assert not any(fault for _, fault in checked.values()), checked
        for process in [tasks] if state.plan.nodes[assignment.node].program.batch else ([task] for task in tasks):
            self.real = real = self.as_element(process[0][0], assignment.grant, checked)
            asked = Resources(memory_mb=assignment.reserved_mb)
            self.running = world.start_tasks(real, self.element, self.journal, [chunk for _, chunk in process], asked)
            self.attempts |= {(real.node.number, chunk): attempt for (_, chunk), attempt in self.running.items()}
            self.note_ends()
            world.delay(self.journal)
            ends_at = world.now + (world.durations_s.get(real.node.name) or world.rng.choice(world.task_times_s))
            yield
            while world.now < ends_at:
                yield
            world.running.difference_update(self.running)
            world.conclude_tasks(real, self.element, self.journal, self.running)
            self.running = {}
            self.note_ends()
            world.delay(self.journal)
            if not all(attempt.succeeded for attempt in self.attempts.values()) or world.rng.random() < 0.3:
                break
        self.answer = [(self.recorded(assignment), False)]

    def as_element(self, position, grant, checked):
        node = self.state.node_manifest(position)
        whole = linked_values(self.state, position, None)
        return SimpleNamespace(
            node=node,
            results={},
            attempt_number=lambda _: grant.attempt,
            values=lambda chunk: node.chunk_values(chunk) | whole | linked_values(self.state, position, chunk),
            checks=lambda chunk: checked[position, chunk][0],
        )

    def note_ends(self):
        self.attempts |= {(self.real.node.number, chunk): attempt for chunk, attempt in self.real.results.items()}

    def move(self):
        """Returns whether the driver has something to hear from it."""
        if self.process and self.revocation.is_there():
            self.stop()
        elif self.running and not self.element.is_hung and self.world.fault("killed worker"):
            self.world.failures.update(list(self.running))
            self.die()
        elif self.process and next(self.process, "ended") == "ended":
            self.process = None
        return self.answer is not None

    def receive(self):
        if (answer := self.answer) is EOFError:
            raise EOFError
        self.answer = None
        return answer

    def recorded(self, assignment):
        ended = [self.attempts[task] for task in assignment.tasks if task in self.attempts]
        return ended or [Attempt(assignment.grant.attempt)]

    def stop(self):
        for task, attempt in self.running.items():
            self.world.end_task(self.real, self.journal, task, attempt, "interrupted")
            self.note_ends()
        if self.answer is not EOFError:
            self.journal.close()
            self.journal = None
        self.die()

    def die(self):
        self.world.running.difference_update(self.running)
        if self.journal:
            os.close(self.journal._descriptor)
        self.running, self.process, self.journal, self.answer = {}, None, None, EOFError

    def reap(self, others):
        self.stop()


class BundleWorld(World):
    faults_of_its_own = ("killed worker",)
    poll_s = 0.4

    def choose_settings(self):
        """Chooses which nodes are bundled and how long tasks take, and returns the profile's `bundle`."""
        rng = self.rng
        self.task_times_s = rng.choice([[0], [0, 0, 1], [0, 0, 0, 1, 4, 15]])
        self.failure_reasons = ["exit", "exit", "out_of_memory"]
        for node in self.nodes.values():
            node["bundle"] = rng.random() < 0.8
            node.update({"gpu": "normal"} if rng.random() < 0.1 else {})
        settings = {
            "slots": rng.choice([1, 2, 4, 16]),
            "time": rng.choice(["12s", "1h"]),
            "max_jobs": rng.randint(1, 4),
        }
        return settings | ({"memory": "2600M"} if rng.random() < 0.5 else {})

    def prepare(self, folder, patch):
        (folder / "profile.json").write_text(json.dumps({"engine": "slurm", "bundle": self.choose_settings()}))
        clock = SimpleNamespace(monotonic=lambda: self.now, time=lambda: self.now, sleep=self.pass_time)
        for module in (bundle_dispatch, bundle_job, bundles, dispatch, file_checks, workers):
            patch.setattr(module, "time", clock)
        patch.setattr(bundle_job, "lease", lambda _: contextlib.nullcontext())
        patch.setattr(bundle_job, "start_advance", self.start_advance)
        patch.setattr(workers, "Worker", lambda state, job: ModelWorker(self, self.in_bundles[-1], state, job))
        patch.setattr(fan_outs, "_decide", self.with_all_visible(fan_outs._decide))
        self.in_bundles, self.asked_to_advance = [], set()
        return folder / "profile.json"

    def with_all_visible(self, action):
        """For code that reads the journals a second time: a host does not lose sight of what it has seen."""

        def wrapped(*args):
            self.visible_at.clear()
            return action(*args)

        return wrapped

    def start_advance(self, state, job):
        self.asked_to_advance.add(job.number)
        return SimpleNamespace(poll=lambda: None if job.number in self.asked_to_advance else 0, pid=0)

    def tick(self):
        """Between any two of a bundle's writes, it may be killed, and other bundles move on."""
        if not (self.in_runner and self.in_bundles) or self.in_bundles[-1].is_hung:
            return super().tick()
        if self.rng.random() < 0.1 and self.fault("crash"):
            raise Crash
        others = [e for e in self.scheduler.live() if e.process and e.is_bundle and not e.is_moving]
        if others and self.rng.random() < 0.5:
            self.move(self.rng.choice(others))
        return None

    def move(self, element):
        outer, self.in_bundles = self.in_bundles, []
        super().move(element)
        self.in_bundles = outer

    def runner(self, element):
        return self.bundle(element) if element.is_bundle else super().runner(element)

    def bundle(self, element):
        """Does what `bundle.job` does around its loop."""
        number, state = element.request.number, RunState.load(self.folder)
        job = state.jobs[number]
        if self.fault("failed launch") or bind(self.folder, number, element.id) != element.id:
            return 1
        if job.settled or job.fenced:
            return 1
        alike = [other for other in state.open_bundles() if other.bundle == job.bundle]
        assert len(alike) <= state.plan.bundles[job.bundle].max_jobs, "there are too many bundles"
        self.seen["several bundles"] += len(alike) > 1
        facts = {"name": element.id, "host": element.host, "restart": str(element.restarts)}
        if journal := bundle_job.claim_bundle(state, job, facts, GRACE_S):
            shared = SharedJob(element.id, element.host, self.folder.claim_revoked(number, 0, 0), GRACE_S)
            pool = bundle_job.BundlePool(state, job, shared, facts, self.now)
            if (end := (yield from self.supervise(element, pool, journal))) is not None:
                return end
        return 1 if job.calls_advance and not (yield from self.advance_from(element)) else 0

    def supervise(self, element, pool, journal):
        """Runs the loop, with the faults that a scheduler's job can have. Returns None if it ends by itself."""
        loop, is_preempted = self.loop(element, pool, journal), False
        try:
            while next(loop, "ended") != "ended":
                is_busy = any(worker.running for worker in pool._workers.values())
                element.not_before = self.now + (self.poll_s if self.task_times_s != [0] or not is_busy else 0)
                yield
                if element.request.number in self.asked_to_advance and not self.depth:
                    yield from self.advance_from(element)
                    self.asked_to_advance.discard(element.request.number)
                if element.reason:
                    assert self.cancelled or not is_busy, "tasks were stopped although nobody cancelled the run"
                    pool.stop()
                elif is_preempted := is_busy and self.fault("preemption"):
                    pool.stop()
                elif is_busy and self.fault("killed runner"):
                    raise Crash
                elif is_busy and self.fault("hung host"):
                    # It lives on apart from the scheduler's record of it, which may start again.
                    ghost = SimpleNamespace(**{**vars(element), "is_hung": True, "is_bundle": True})
                    for worker in pool._workers.values():
                        worker.element = ghost
                    self.hung.append(self.loop(ghost, pool, journal))
                    element.restarts += 1
                    return self.rng.choice(["requeued", 1])
        except Crash:
            for worker in pool._workers.values():
                worker.die()
            os.close(journal._descriptor)
            return 137
        element.restarts += is_preempted
        return "requeued" if is_preempted else 1 if pool.was_stopped else None

    def loop(self, element, pool, journal):
        def ready(_):
            return [(worker.replies, 0) for worker in list(pool._workers.values()) if worker.move()]

        pool._poll = SimpleNamespace(poll=ready, register=lambda *_: None, unregister=lambda _: None)
        while True:
            self.in_bundles.append(element)
            was_in_runner, self.in_runner = self.in_runner, True
            try:
                if not pool.was_stopped:
                    pool._wait()
                if pool.was_stopped or pool._read_and_step():
                    pool._stop_workers()
                    pool._dispatcher.close()
                    return journal.close(stopped=pool.was_stopped, ended=self.now)
            finally:
                self.in_bundles.pop()
                self.in_runner = was_in_runner
            yield

    def check_host(self, task, element):
        """A bundle retries a task on its own host."""

    def check_start(self, task):
        super().check_start(task)
        limit = self.nodes[task[0]].get("max_parallel")
        if (
            limit
            and self.nodes[task[0]].get("bundle")
            and "batch" not in self.nodes[task[0]]
            and not self.was_meddled_with
        ):
            is_excused = self.faults["hung host"] or self.faults["late arrival"]
            assert is_excused or sum(name == task[0] for name, _ in self.running) < limit, f"{task} broke max_parallel"

    def check_end(self, state):
        super().check_end(state)
        reasons = [
            a.reason for node in state.nodes for tries in node.running_or_failed.values() for a in tries.values()
        ]
        self.seen["cut short"] += "bundle_ended" in reasons
        self.seen["unbundled"] += any(node.unbundled for node in state.nodes)
        self.seen["retired"] += any(job.is_retiring for job in state.jobs.values())


def simulate(seed):
    """Returns how often each fault was injected, and each state that is worth testing was reached."""
    with open_world(seed, item_pipeline if seed % 2 else plain_pipeline, world_class=BundleWorld) as world:
        world.play()
        return world.faults + world.seen


def play_seeds(simulate, what):
    """Plays the seeds that the command line names, and exits with 1 if any has broken a promise."""
    first, count = map(int, sys.argv[1:])
    seen, broken = Counter(), 0
    for seed in range(first, first + count):
        try:
            seen += simulate(seed)
        except AssertionError as error:
            broken += 1
            print(error, flush=True)
    print(f"{count - broken} of {count} seeds kept the promises with {what}. Injected and seen: {dict(seen)}")
    sys.exit(bool(broken))


if __name__ == "__main__":
    play_seeds(simulate, "bundles")
