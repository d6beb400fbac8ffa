"""A scheduler in memory, with Slurm's observed rules and the faults that real ones have."""

from dataclasses import dataclass

from submitter.engine import (
    Capabilities,
    Host,
    Owner,
    QueueFull,
    SchedulerEngine,
    SchedulerError,
    SchedulerUnreachable,
    Seen,
    Site,
    Submission,
)

HOSTS = ("h1", "h2", "h3")
KINDS = {
    "any link": Capabilities(slot_ranges="resize", relinks="elements", workers_submit=True),
    "any link, fixed": Capabilities(slot_ranges="resize"),
    "all links": Capabilities(follow_ups="all", relinks="jobs", workers_submit=True),
    "links within a batch": Capabilities(dependencies="batch"),
    "no links": Capabilities(dependencies="none", follow_ups="timer", holds=False),
}


@dataclass(eq=False)
class Element:
    id: str
    index: int
    request: object
    after: list
    not_before: float
    held: bool
    user: str
    host: str | None = None
    phase: str = "pending"
    succeeded: bool = False
    reason: str | None = None
    restarts: int = 0
    process: object = None
    is_moving: bool = False
    is_hung: bool = False

    @property
    def is_bundle(self):
        return any("submitter.bundle" in word for word in self.request.command)

    @property
    def is_work(self):
        return self.request.size is not None


class ModelScheduler(SchedulerEngine):
    def __init__(self, world, options, calm=None):
        super().__init__(options)
        self.world, rng = world, world.rng
        self.jobs = {}
        self.in_transit = []
        self.hides_jobs = rng.random() < 0.7
        """Whether a user sees only their own jobs."""
        self.last_id, self.refusals = 100, 0
        self.most_elements = 1000 if calm else rng.choice([2, 3, 1000])
        self.cap = None if calm else self.options.max_queued or rng.choice([None, None, 6, 9])
        self.capabilities = calm or rng.choice([KINDS["any link"]] * 2 + list(KINDS.values()))
        releases = self.capabilities.follow_ups == "all"
        self.on_failed_dependency = (
            "release" if releases else rng.choice(["kill", "kill if told to", "pend", "release"])
        )

    def live(self):
        return [element for job in self.jobs.values() for element in job if element.phase != "ended"]

    def site(self):
        return Site([Host(name, 4, 2000, free_slots=self.world.rng.randrange(3)) for name in HOSTS], self.most_elements)

    def owner(self):
        return Owner(self.world.user)

    def why_hidden(self, owner):
        return "they are private" if self._is_hidden(owner.user) else None

    def _is_hidden(self, user):
        return self.hides_jobs and user != self.world.user

    def submit(self, requests, ids):
        for request in (request for request in requests if request.size and self.capabilities.dependencies != "full"):
            reach = [other.number for other in requests if self.capabilities.dependencies == "batch"]
            assert all(link.job in reach for link in request.links)
        return super().submit(requests, ids)

    def prepare(self, request, ids):
        return Submission({}, [(link.condition, ids[link.job], None) for link in request.links])

    def send(self, request, submission):
        self._call()
        if self.cap and len(self.live()) + (request.size or 1) > self.cap:
            self.refusals += 1
            raise QueueFull("over the cap")
        assert (request.size or 1) <= self.most_elements
        self.last_id += 1
        not_before = self.world.now + request.delay_s
        job = [
            Element(str(self.last_id), i, request, submission.command, not_before, request.held, self.world.user)
            for i in range(request.size or 1)
        ]
        if self.world.fault("late arrival"):
            self.in_transit.append(job)
            raise SchedulerUnreachable("timed out")
        self.jobs[job[0].id] = job
        self._call()
        return job[0].id

    def _call(self):
        self.world.tick()
        if self.world.fault("lost reply"):
            raise SchedulerUnreachable("timed out")

    def query(self, run_id, folder):
        self._call()
        return [
            Seen(
                e.request.number,
                e.id,
                [e.index],
                self._phase(e),
                e.reason,
                slots=e.request.resources.slots[0],
                host=e.host,
            )
            for job in self.jobs.values()
            for e in job
            if not self._is_hidden(e.user)
        ]

    def _phase(self, element):
        if element.phase != "pending":
            return element.phase
        return "never" if self.is_released(element) is False else "held" if element.held else "waiting"

    def _each(self, targets):
        self._call()
        for target in targets:
            yield from (
                e for e in self.jobs.get(target.id, ()) if target.elements is None or e.index in target.elements
            )
        self._call()

    def cancel(self, targets):
        for element in self._each(targets):
            if element.phase == "pending":
                element.phase, element.reason = "ended", "cancelled"
            elif element.phase == "running":
                element.reason = "cancelled"

    def hold(self, targets):
        for element in self._each(targets):
            element.held = True

    def release(self, targets):
        for element in self._each(targets):
            element.held = False

    def resize(self, target, slots):
        self._call()

    def relink(self, target, prerequisites):
        assert self.capabilities.relinks == "elements" or not any(
            t.elements for t in (target, *(p[1] for p in prerequisites))
        )
        if self.world.fault("refused relink"):
            raise SchedulerError("not permitted")
        for element in self._each([target]):
            if element.phase == "pending":
                element.after = [(condition, *other) for condition, other in prerequisites]
        self.world.seen["relinked"] += 1

    def element_name(self, job_id, element):
        return f"{job_id}_{element}"

    def is_released(self, element):
        """None while undecided, False if never."""
        answers = [self._answer(element, *dependency) for dependency in element.after]
        if not element.is_work and self.capabilities.follow_ups == "any":
            return True if not answers or any(answers) else None
        if False in answers and self.on_failed_dependency != "release":
            return False
        return None if None in answers else True

    def _answer(self, element, condition, job_id, indices):
        if job_id not in self.jobs:
            return True  # A purged job counts as satisfied.
        indices = [element.index] if condition == "each" else indices
        others = [self.jobs[job_id][index] for index in indices] if indices else self.jobs[job_id]
        if any(other.phase != "ended" for other in others):
            return None
        return condition == "ended" or all(other.succeeded for other in others) != (condition == "failed")

    def startable(self):
        pending = [element for element in self.live() if element.phase == "pending"]
        for element in pending:
            is_told = self.on_failed_dependency == "kill if told to" and element.is_work
            kills = self.on_failed_dependency == "kill" or (is_told and not element.request.may_be_relinked)
            if kills and self.is_released(element) is False:
                element.phase, element.reason = "ended", "never"
        return [e for e in pending if self.is_released(e) and not e.held and not self._throttled(e)]

    def _throttled(self, element):
        limit = element.request.max_parallel
        return limit and sum(other.phase == "running" for other in self.jobs[element.id]) >= limit

    def purge(self):
        """As in Slurm, a dependency that has already failed stays failed."""
        awaited = {job_id for element in self.live() for _, job_id, _ in element.after}
        done = [job_id for job_id, job in self.jobs.items() if all(e.phase == "ended" for e in job)]
        if done and ((job_id := self.world.rng.choice(done)) not in awaited or self.world.rng.random() < 0.5):
            del self.jobs[job_id]
