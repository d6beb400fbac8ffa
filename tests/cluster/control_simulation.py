"""Plays the simulation while two people retry, skip and update tasks, now and then at the same moment.

python -m tests.cluster.control_simulation FIRST_SEED COUNT

The seeds take turns: a plain pipeline or one with items, with or without bundles.
"""

import contextlib
from collections import defaultdict

from submitter import InputError
from submitter.api.run import Run
from submitter.cluster.cluster_driver import ClusterDriver
from submitter.store.ledger import read_events
from submitter.store.run_state import RunState

from .bundle_simulation import BundleWorld, play_seeds
from .pipelines import item_pipeline, plain_pipeline
from .simulation import World, open_world

MAX_CONTROLS = 10


class WithControls:
    def prepare(self, folder, patch):
        self.control_rate, self.controls, self.acting = self.rng.choice([0.03, 0.1, 0.3]), 0, 0
        self.targets = set()
        """The tasks that someone has tried to retry or skip."""
        self.skipped_since, self.updated_since, self.began_at = {}, {}, defaultdict(list)
        """By task: when a command returned that skipped or updated it. By element: each time it started."""
        self.memories_mb, self.retried_attempts = defaultdict(set), {}
        return super().prepare(folder, patch)

    @property
    def was_meddled_with(self):
        return super().was_meddled_with or self.controls

    def step(self):
        # The second person is likeliest to act while the first is at it.
        rate = 0.3 if self.acting else self.control_rate
        if self.depth < 2 and self.controls < MAX_CONTROLS and self.rng.random() < rate:
            self.control()
        return super().step()

    def tasks_for(self, verb):
        """Some tasks that a person might act on: failed or running ones, or those that the other has acted on."""
        pools = [self.out_of_retries(), self.running, self.targets if self.acting else self.running]
        return sorted(set(self.rng.choice(pools + [self.model.tasks] * (verb != "retry"))) - self.succeeded)

    def control(self):
        rng = self.rng
        verb, values = rng.choice(["retry", "retry", "skip", "update"]), {}
        if not (pool := self.tasks_for(verb)):
            return
        name, chunk = rng.choice(pool)
        chunks = rng.choice([None, [chunk], [chunk], [chunk], [chunk, chunk + 1]])
        if verb == "update":
            values = rng.choice([{"memory": f"{rng.choice([70, 900, 3000])}M"}] * 3 + [{"retries": 3}, {"priority": 5}])
            self.memories_mb[name].update([int(values["memory"][:-1])] if "memory" in values else [])
        else:
            self.targets.update((name, c) for c in (range(len(self.model.items[name])) if chunks is None else chunks))

        def act(state):
            with contextlib.suppress(InputError):
                run = Run(state, ClusterDriver(self.scheduler))
                effect = getattr(run, verb)({name: chunks}, warn=lambda _: None, **values)
                self.note(state, verb, [(name, chunk) for chunk in effect.tasks.get(name, ())], values)

        self.controls, self.acting = self.controls + 1, self.acting + 1
        self.seen["two at once"] += self.acting > 1
        self.note_gone_without()
        self.call(act, rng.choice([None, "owner", "colleague"]))
        self.acting -= 1

    def note_gone_without(self):
        for node in RunState.load(self.folder).nodes:
            self.gone_without.update((node.planned.name, c) for c, why in node.left_out.items() if why == "skipped")

    def note(self, state, verb, tasks, values):
        self.seen[f"{verb} command"] += bool(tasks)
        is_live = not state.closed and not state.cancelled
        for task in tasks:
            node = state.nodes[state.plan.positions[task[0]]]
            if verb == "retry":
                restarted = (attempt for chunk, attempt in node.restarted_by if chunk == task[1])
                self.retried_attempts[task] = max([node.resumed_after.get(task[1], 0), *restarted])
            elif verb == "skip" and is_live:
                self.skipped_since.setdefault(task, self.now)
            elif "memory" in values and is_live:
                self.updated_since.setdefault(task, self.now)

    def may_stop(self, real):
        return self.cancelled or any((real.node.name, chunk) in self.targets for chunk in real.chunks)

    def move(self, element):
        if element.phase != "running":
            self.began_at[element.id, element.index].append(self.now)
        super().move(element)

    def start_tasks(self, real, element, journal, chunks, resources):
        first_began, began = min(starts := self.began_at[element.id, element.index]), max(starts)
        for task in ((real.node.name, chunk) for chunk in chunks):
            assert self.skipped_since.get(task, began) >= began, f"{task} started in a job that began after its skip"
            # A job that the scheduler requeues asks for what it did before.
            if self.updated_since.get(task, first_began) < first_began:
                allowed = self.memories_mb[task[0]]
                has_grown = self.seen["out_of_memory"] and resources.memory_mb > min(allowed)
                assert resources.memory_mb in allowed or has_grown, f"{task} did not get its new memory"
                self.seen["new memory"] += 1
        return super().start_tasks(real, element, journal, chunks, resources)

    def check_values(self, task, values, resources):
        if self.memories_mb[task[0]]:
            self.nodes[task[0]].pop("resources", None)
        super().check_values(task, values, resources)

    @contextlib.contextmanager
    def users_skips(self, starting=None):
        """Tells the model of the skips in the ledger. One that came too late for its task is none."""
        by_when, skipped = set(self.told_to_skip), set()
        for node in RunState.load(self.folder, journals=False).nodes:
            name = node.planned.name
            if node.all_skipped_by is not None:
                self.nodes[name]["when"] = False
            skipped.update((name, chunk) for chunk in node.skipped_by)
            skipped -= {starting} if starting in {(name, chunk) for chunk in node.unconfirmed_skips} else set()
        self.told_to_skip |= skipped - self.succeeded - self.running
        yield
        self.told_to_skip = by_when

    def check_start(self, task):
        with self.users_skips(starting=task):
            super().check_start(task)
        node = self.nodes[task[0]]
        has_unseen_jobs = any(self.faults[name] for name in ("hung host", "late arrival", "colleague"))
        if node.get("max_parallel") and "batch" not in node and not has_unseen_jobs:
            assert sum(name == task[0] for name, _ in self.running) < node["max_parallel"], f"{task} broke max_parallel"

    def check_end(self, state):
        with self.users_skips():
            super().check_end(state)
        for (name, chunk), attempt in self.retried_attempts.items() if not self.cancelled else ():
            node = state.nodes[state.plan.positions[name]]
            is_moot = chunk in node.results or chunk in node.left_out or self.faults["failed launch"]
            assert is_moot or node.latest(chunk).number > attempt, f"{name, chunk} was not tried again"
        details = [
            a.detail or "" for n in state.nodes for tries in n.running_or_failed.values() for a in tries.values()
        ]
        self.seen["ended to skip"] += any("to skip it" in detail for detail in details)
        self.seen["ended to retry"] += any("to run it again" in detail for detail in details)
        self.seen["skip too late"] += any(getattr(event, "too_late", None) for event in read_events(self.folder))


class ControlWorld(WithControls, World):
    pass


class BundleControlWorld(WithControls, BundleWorld):
    pass


def simulate(seed):
    """Returns how often each fault was injected, and each state that is worth testing was reached."""
    make_pipeline, world_class = (plain_pipeline, item_pipeline)[seed % 2], (ControlWorld, BundleControlWorld)
    with open_world(seed, make_pipeline, world_class=world_class[seed // 2 % 2]) as world:
        world.play()
        return world.faults + world.seen


if __name__ == "__main__":
    play_seeds(simulate, "controls")
