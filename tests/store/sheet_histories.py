"""Plays random histories of a project with a sample sheet, as `histories` does for one with plain items.

python -m tests.store.sheet_histories FIRST_SEED COUNT

What a task waits for depends on which others fail, so each run is judged after it has ended.
"""

import json
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from submitter import InputError, Pipeline
from submitter.store import fan_outs
from submitter.store.layout import RunFolder
from submitter.store.readiness import Readiness
from submitter.store.run_state import RunState
from tests.helpers import processes_in
from tests.store.histories import DRIVER, BaseHistory, kill_command, main

SAMPLES = "ABCD"
SOURCES = {
    "sheet": [],
    "map": [],
    "call": ["map"],
    "join": ["call"],
    "render": ["map"],
    "movie": ["render"],
    "qc": ["map"],
    "report": ["join", "movie"],
}
"""By node: those whose results it is made from."""
GATHERS = ("join", "movie", "qc", "report")
CELLS = {"lib": "01", "note": "01", "label": "01", "ok": "0111", "team": "st", "range": ["1-2", "1-3", "2-4"]}


class Row(NamedTuple):
    sample: str
    lib: str = "0"
    note: str = "0"
    """Nothing uses it."""
    label: str = "0"
    """Only `publish` uses it."""
    ok: str = "1"
    team: str = "s"
    range: str = "1-3"


class Shape(NamedTuple):
    """What stays the same throughout one history."""

    writes_table: bool
    frames_in_out: bool
    temporary: list[str]


def command(target, text, kill, task=r"$SUBMIT_NODE.${SUBMIT_ITEM:+${SUBMIT_ITEM//\//_}}"):
    """Write half of a file, then fail, kill the run or stop its driver if told to, and only then finish the file."""
    return f"""task={task}
        echo $task >> trace
        printf half > {target}
        if [ -e freeze.$task ]; then kill -STOP {DRIVER}; echo {DRIVER} > frozen; fi
        if [ -e broken.$task -o -e fail.$task ]; then exit 1; fi
        if [ -e kill.$task ]; then {kill}; exit 1; fi
        text="{text}"
        printf %s "$text" > {target}"""


def pipeline(shape, kill):
    own, out, mapped = "{{ chunk.out }}/f", "{{ out }}/f", "$(< {{ nodes.map.chunk.out }}/f)"
    frames = "{{ out }}" if shape.frames_in_out else "frames"
    frame = frames + "/{{ item.sample }}_$frame"
    nodes = {
        "sheet": {"command": command(out, "$(< samples.csv)", kill), "inputs": "samples.csv"},
        "map": {
            "chunks": {"table": "{{ nodes.sheet.out }}/f" if shape.writes_table else "samples.csv"},
            "inputs": "in/{{ item.sample }}",
            "when": "[ {{ item.ok }} = 1 ]",
            "command": command(own, "m{{ item.sample }}{{ item.lib }}$(< in/{{ item.sample }})", kill),
            "allow_failures": 1,
            "publish": {"results/map/{{ item.sample }}{{ item.label }}": "f"},
        },
        "call": {
            "chunks": {"each": "map", "matrix": {"chrom": ["x", "y"]}},
            "command": command(own, "c{{ item.chrom }}{{ params.depth }}" + mapped, kill),
            "allow_failures": "50%",
        },
        "join": {
            "chunks": {"group": "call", "by": "team"},
            "command": "parts=$(cat {{ nodes.call.outs }}/f)\n" + command(own, "j$parts", kill),
            "publish": {"results/{{ item.team }}": "f"},
        },
        "render": {
            "chunks": {"each": "map", "frames": "{{ item.range }}"},
            "batch": 3,
            # Like a renderer, it passes over a frame whose file is there.
            "command": f"""for ((frame = {{{{ batch.first }}}}; frame <= {{{{ batch.last }}}}; frame++)); do
                [ ! -e {frame} ] || continue
                {command(frame, "r$frame" + mapped, kill, "render.{{ item.sample }}_$frame")}
                done""",
            "outputs": frames + "/{{ item.sample }}_{{ item.frame }}",
            "allow_failures": 3,
        },
        "movie": {
            "chunks": {"group": "render", "by": "sample"},
            "command": command(
                own, f"v$(cat {frames.replace('out', 'nodes.render.out')}/{{{{ item.sample }}}}_*)", kill
            ),
        },
        "qc": {
            "when": "{{ params.qc }}",
            "command": command(out, "q$(sed 's,$,/f,' {{ nodes.map.outs_file }} | xargs cat)", kill),
            "publish": {"results/qc": "f"},
        },
        "report": {
            "command": "parts=$(cat {{ nodes.join.outs }}/f {{ nodes.movie.outs }}/f)\n" + command(out, "$parts", kill)
        },
    }
    for name in shape.temporary:
        nodes[name]["temporary"] = True
    if not shape.writes_table:
        del nodes["sheet"]
    return {"params": {"depth": 0, "qc": True}, "defaults": {"cpu": "none", "ram": "none"}, "nodes": nodes}


class Task(NamedTuple):
    own: str
    """The start of its file, which holds all the fields and inputs that it uses."""
    waits_for: tuple[tuple[str, str], ...] = ()
    says_no: bool = False
    published_as: str | None = None


@dataclass(frozen=True)
class Settings:
    """All that the files of a run from nothing depend on, besides which tasks fail."""

    rows: tuple[Row, ...] = (Row("A"), Row("B", range="1-2"), Row("C", team="t", range="1-2"))
    inputs: str = "0000"
    depth: int = 0
    qc: bool = True

    def table(self):
        return "\n".join(map(",".join, [Row._fields, *self.rows]))

    def key(self, node):
        """What tells one folder of a node from another."""
        by_node = {"sheet": self.table(), "qc": self.qc} | dict.fromkeys(("call", "join", "report"), self.depth)
        return by_node.get(node)

    def entry(self, task):
        return task[0], self.key(task[0]), task[1]

    def tasks(self):
        """The model: each node's tasks by item, in order."""
        tasks = {node: {} for node in SOURCES} | {"sheet": {"": Task(self.table())}}

        def add_member(node, item, empty, member):
            group = tasks[node].get(item, empty)
            tasks[node][item] = group._replace(waits_for=(*group.waits_for, member))

        for row in self.rows:
            sample, mapped = row.sample, (("map", row.sample),)
            own = f"m{sample}{row.lib}{self.inputs[SAMPLES.index(sample)]}"
            tasks["map"][sample] = Task(own, (), row.ok != "1", f"map/{sample}{row.label}")
            add_member("qc", "", Task("q", (), not self.qc, "qc"), *mapped)
            for chrom in "xy":
                tasks["call"][item := f"{sample}/{chrom}"] = Task(f"c{chrom}{self.depth}", mapped)
                add_member("join", row.team, Task("j", published_as=row.team), ("call", item))
            for frame in range(int(row.range[0]), int(row.range[2]) + 1):
                tasks["render"][item := f"{sample}/{frame}"] = Task(f"r{frame}", mapped)
                add_member("movie", sample, Task("v"), ("render", item))
        tasks["report"][""] = Task("", tuple((node, item) for node in SOURCES["report"] for item in tasks[node]))
        return tasks

    def texts(self, nodes, failed):
        """By node and item: the files that a run from nothing writes, if these tasks fail."""
        texts, tasks = {}, self.tasks()
        for node in nodes:
            for item, task in tasks[node].items():
                parts = [other for other in task.waits_for if other in texts]
                if not (task.says_no or (node, item) in failed) and {name for name, _ in parts} == {*SOURCES[node]}:
                    texts[node, item] = task.own + "".join(map(texts.get, parts))
        return texts


class Result(NamedTuple):
    id: int
    made_from: tuple
    text: str


@dataclass
class Submission:
    id: str
    settings: Settings
    nodes: list[str]
    wanted: set[tuple[str, str]] | None
    """The tasks that `--to NODE@ITEMS` needs."""
    redone: set[tuple[str, str]]
    """The tasks that `--redo` names, until they have run."""
    redone_node: str | None
    state: str = ""
    failed: set[tuple[str, str]] = field(default_factory=set)
    """The tasks that failed by a fault of ours."""


class Killed(Exception):
    pass


def state_of(project, run):
    return RunState.load(RunFolder.numbered(f"{project}/.submit", int(run.id.partition("-")[0])))


def frozen_driver(project, run, node, item):
    """Wait until a task has stopped the driver and ended. Returns the driver's pid, or None if the run ends first."""
    marker = project / "frozen"
    while not (status := run.status()).is_final and status.state != "stalled":
        tasks = (task for task in status.nodes[node].tasks if name_in_trace((node, task.item or ""))[1] == item)
        if any(task.state in ("succeeded", "failed") for task in tasks) and marker.exists():
            driver = int(marker.read_text())
            marker.unlink()
            return driver
        time.sleep(0.01)
    return None


def decide_and_die(project, run):
    """Leave a killed run as if its driver had died just before its decision on deferred nodes was recorded."""

    def die(*_):
        raise Killed

    run.wait()
    while processes_in(project):
        time.sleep(0.01)
    state = state_of(project, run)
    state.commit = die
    if due := Readiness(state).fan_outs_due:
        with suppress(Killed):
            fan_outs.expand(state, due)


def name_in_trace(task):
    return task[0], task[1].replace("/", "_")


class SheetHistory(BaseHistory):
    def __init__(self, seed, folder, engine=None):
        super().__init__(seed, folder, engine)
        rng, self.settings, self.ids = self.rng, Settings(), count()
        writes_table = rng.random() < 0.55
        temporary = [name for name in ("map", "call", "sheet")[: 2 + writes_table] if rng.random() < 0.2]
        self.shape = Shape(writes_table, rng.random() < 0.6, temporary)
        self.nodes = list(SOURCES)[not writes_table :]
        self.steps.append(str(self.shape))
        self.results = {}
        """The finished work that must not run again, by node, key and item."""
        self.left_out = set()
        """The tasks that dependents last went on without, by node, key and item."""
        self.unfinished = set()
        """The tasks that a run was to do and did not, likewise. One that is killed may have written all of its file."""
        self.broken = set()
        """The tasks that fail in every run."""
        self.write("p.json", json.dumps(pipeline(self.shape, kill_command(engine is None))))
        self.write("samples.csv", self.settings.table())
        for sample in SAMPLES:
            self.write(f"in/{sample}", "0")
        (self.folder / "frames").mkdir()
        for _ in range(rng.randrange(3)):
            rng.choice([self.edit, self.break_or_mend])()

    # Steps that change the project

    def edit(self):
        rng, settings, rows = self.rng, self.settings, list(self.settings.rows)
        what = rng.choice(["row"] * 5 + ["order", "input", "depth", "qc", "ok", "broken", "broken", *CELLS])
        sample = value = rng.choice(SAMPLES)
        if what == "broken":
            return self.break_or_mend()
        if what == "row" and (others := [row for row in rows if row.sample != sample]) != rows:
            rows = others or rows
        elif what == "row":
            rows.insert(rng.randint(0, len(rows)), next((r for r in Settings().rows if r[0] == sample), Row(sample)))
        elif what == "order":
            rng.shuffle(rows)
        elif what == "input":
            self.write(f"in/{sample}", content := rng.choice("01"))
            at, value = SAMPLES.index(sample), f"{sample} {content}"
            settings = replace(settings, inputs=settings.inputs[:at] + content + settings.inputs[at + 1 :])
        elif what in ("depth", "qc"):
            settings = replace(
                settings, **{what: (value := 1 - settings.depth if what == "depth" else not settings.qc)}
            )
        # Outputs outside the node's folder stay when their items are gone, so those ranges must not shrink.
        elif what != "range" or self.shape.frames_in_out:
            at = rng.randrange(len(rows))
            rows[at] = rows[at]._replace(**{what: rng.choice([v for v in CELLS[what] if v != getattr(rows[at], what)])})
        self.settings = replace(settings, rows=tuple(rows))
        if self.settings.rows != settings.rows:
            self.write("samples.csv", self.settings.table())
            value = " ".join(map(",".join, rows))
        return self.steps.append(f"edit {what} {value}")

    def break_or_mend(self):
        node = self.rng.choice(["map", "call", "render"])
        task = self.rng.choice([(node, self.rng.choice(list(self.settings.tasks()[node]))), *sorted(self.broken)])
        path = self.folder / ".".join(["broken", *name_in_trace(task)])
        self.steps.append(f"{'mend' if task in self.broken else 'break'} {task}")
        path.unlink() if task in self.broken else path.touch()
        self.broken ^= {task}

    def damage(self):
        patterns = (".submit/results/*/*/**/*", "results/**/*", "frames/*")
        paths = (path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file())
        self.damage_one_of(sorted(path for path in paths if path.read_text() != "half"))

    def copy(self):
        self.copy_or_move()
        # The copy of a run that has not ended may have been made while tasks were writing to the folder they share.
        if self.shape.frames_in_out and any(old.state == "stalled" for old in self.submissions):
            self.forget("render", None)

    def clean(self):
        for node, key in self.clean_up(self.rng.choice([[], ["p.json"], ["--keep", "1"]])):
            self.forget(node, key)

    def forget(self, node, key):
        self.results = {entry: result for entry, result in self.results.items() if entry[:2] != (node, key)}
        self.left_out = {entry for entry in self.left_out if entry[:2] != (node, key)}

    # Steps that run tasks

    def submit(self, plainly=False):
        rng, settings, tasks = self.rng, self.settings, self.settings.tasks()
        nodes, options, wanted, redone, redone_node = self.nodes, {}, None, set(), None
        if not plainly and rng.random() < 0.25:
            target = rng.choice(nodes)
            nodes = [node for node in nodes if node in (*with_sources(target), "sheet")]
            # The rows of a table that a task writes cannot be named before it has run.
            if (item := rng.choice(list(tasks[target]))) and not self.shape.writes_table:
                target, wanted = f"{target}@{item}", with_awaited(tasks, (target, item))
            options["to"] = [target]
        if not plainly and rng.random() < 0.2:
            node = rng.choice(nodes)
            item = rng.choice(["", *tasks[node], *tasks[node]]).partition("/")[0]
            options["redo"], redone_node = [f"{node}@{item}" if item else node], None if item else node
            redone = {(node, one) for one in tasks[node] if item in ("", one.partition("/")[0])}
        if plainly:
            for path in self.folder.glob("broken.*"):
                path.unlink()
            self.broken.clear()
        submission = Submission("", settings, nodes, wanted, redone, redone_node)
        before, fault = self.on_disk(), None if plainly else self.choose_fault(submission)
        self.steps.append(f"submit {options} {fault or ''}")
        run = self.start(**options)
        submission.id = run.id
        self.submissions.append(submission)
        self.finish(run, submission, before, fault)

    def start(self, **options):
        params = {"depth": self.settings.depth, "qc": self.settings.qc}
        loaded = Pipeline.load(self.folder / "p.json")
        return loaded.submit(attach=True, engine=self.engine, params=params, warn=lambda _: None, **options)

    def resume(self):
        # A submission closes a stopped run that it overlaps, as a success if that had no work left.
        if (old := self.choose_stopped()) and state_of(self.folder, old).closed != "succeeded":
            before, fault = self.on_disk(), self.choose_fault(old)
            if run := self.try_to_resume(old, fault):
                self.finish(run, old, before, fault)

    def choose_fault(self, submission):
        """Choose what happens to one of the tasks that are likely to run."""
        settings, rng = submission.settings, self.rng
        texts = settings.texts(submission.nodes, ())
        known = {task: self.results.get(settings.entry(task)) for task in texts}
        due = [task for task, result in known.items() if not result or result.text != texts[task]]
        if not (due := due + sorted(submission.redone)) or rng.random() > 0.5:
            return None
        task = rng.choice([due[0], rng.choice(due)])
        how = rng.choice(["fail", "kill", *["freeze"] * 2 * (self.engine is None and task[0] != "render")])
        self.write(fault := ".".join([how, *name_in_trace(task)]), "")
        return fault

    def act_while_frozen(self, run, submission, task):
        """Use the work folder while the run is live, and then let its driver go on, or kill it."""
        if not (driver := frozen_driver(self.folder, run, *task)):
            return None
        status, step = run.status(), self.steps.pop()
        meanwhile = self.rng.choice(["submit", "submit", "clean", "wait"])
        end = self.rng.choice(["go on", "kill", "cut"])
        try:
            if meanwhile == "clean":
                self.forget_last_successes(status, submission.settings)
                self.clean()
            elif meanwhile == "submit" and status.nodes.get("report") and status.nodes["report"].state == "waiting":
                with suppress(InputError):
                    raise AssertionError(f"run {self.start().id} started beside a live one that it overlaps")
        finally:
            self.steps.append(f"{step}, {meanwhile}, {end}")
            os.kill(driver, signal.SIGCONT if end == "go on" else signal.SIGKILL)
        if end == "cut":
            decide_and_die(self.folder, run)
        return end

    def finish(self, run, submission, before, fault):
        how, *at = (fault or "none").split(".")
        end = self.act_while_frozen(run, submission, at) if how == "freeze" else None
        status, traced = self.wait_for(run)
        settings, tasks = submission.settings, submission.settings.tasks()
        ran = {(node, item) for node in tasks for item in tasks[node] if name_in_trace((node, item)) in traced}
        assert len(ran) == len(traced), "a task ran that the sheet does not have"
        states = {(name, task.item or ""): task.state for name, node in status.nodes.items() for task in node.tasks}
        faulty = {task for task in ran if task in self.broken or (how != "freeze" and at == [*name_in_trace(task)])}
        # The rest of a batch fails with the frame that it died at.
        faulty |= {t for t in states for f in faulty if t[0] == f[0] == "render" and t[1][0] == f[1][0] and t >= f}
        submission.failed = {task for task in submission.failed | faulty if states.get(task) != "succeeded"}
        submission.state = status.state
        if status.state == "stalled":
            assert how == "kill" or end in ("kill", "cut"), run.explain()
        elif self.engine is None or how != "kill":
            assert {task for task in states if states[task] == "failed"} <= submission.failed, run.explain()
            assert status.state == "succeeded" or submission.failed, run.explain()
            assert all(states[task] == "succeeded" for task in ran - faulty), "finished work does not count"
        for name, node in status.nodes.items():
            self.outs[name, settings.key(name)] = Path(node.out).relative_to(self.folder)
        self.check_reasons(submission, state_of(self.folder, run), states, ran, before, is_cut=end == "cut")
        self.forget_last_successes(status, settings)
        if status.state == "succeeded":
            self.check_files(submission, states)
            if submission is self.submissions[-1] and submission.wanted is None:
                self.last_success |= {n: settings.key(n) for (n, _), state in states.items() if state == "succeeded"}

    def forget_last_successes(self, status, settings):
        """Stop expecting `clean` to keep a node's last success, if this run may have another."""
        for name, node in status.nodes.items():
            if self.last_success.get(name) != settings.key(name) and node.state != "skipped":
                self.last_success.pop(name, None)

    # The two checks

    def on_disk(self):
        """The results whose files are whole, in the node's folder or set aside, and what is published."""
        whole = set()
        for (node, key, item), result in self.results.items():
            out = self.folder / self.outs[node, key]
            if result.text in (self.read(node, folder).get(item) for folder in (out, out.with_name("spare"))):
                whole.add((node, key, item))
        return whole, self.published()

    def read(self, node, folder):
        """The files in one of a node's folders, by item."""
        if node == "render":
            paths = (folder if self.shape.frames_in_out else self.folder / "frames").glob("*")
            return {path.name.replace("_", "/"): path.read_text() for path in paths}
        paths = (path for path in folder.rglob("*") if path.is_file())
        names = {path: path.parent.name.rpartition("-")[0] if path.parent != folder else "" for path in paths}
        return {"/".join(name[::2]): path.read_text() for path, name in names.items()}

    def published(self):
        top = self.folder / "results"
        return {str(path.relative_to(top)): path.read_text() for path in top.rglob("*") if path.is_file()}

    def check_reasons(self, submission, state, states, ran, before, is_cut):
        """Check that each task that ran had a reason, and note the results that there are now."""
        settings, tasks, (whole, published) = submission.settings, submission.settings.tasks(), before
        nodes, temporary = {node.planned.name: node for node in state.nodes}, self.shape.temporary
        left_out = {(name, list(tasks[name])[chunk]) for name, node in nodes.items() for chunk in node.left_out}
        left_out |= {(name, item) for name, node in nodes.items() if node.is_left_out for item in tasks[name]}
        # A gather is not held back for a chunk that it did not go on without last time, nor for a temporary one.
        unforeseen = {t for t in left_out if t[0] in temporary or settings.entry(t) not in self.left_out}
        current = {}
        for name, node in nodes.items():
            # A deferred node's folder stays as it was, unless the run was killed while it decided.
            if (is_decided := node.deferred is None) or is_cut:
                self.forget_for_decision(submission, name, is_decided)
            for item, model in tasks[name].items() if is_decided or is_cut else ():
                entry, is_done = settings.entry(task := (name, item)), states.get(task) == "succeeded"
                sources = [current.get(other) for other in model.waits_for if other not in left_out]
                made_from = (model.own, model.says_no, *(source and source.id for source in sources))
                old = self.results.pop(entry, None)
                stands = old and old.made_from == made_from and task not in submission.redone
                may_be_redone = name in GATHERS and not unforeseen.isdisjoint(model.waits_for)
                if (
                    stands
                    and (entry in whole or name in temporary)
                    and not (may_be_redone and (task in ran or not is_done))
                ):
                    is_deleted = name in temporary and (entry not in whole or entry in self.unfinished)
                    is_remade = is_deleted and self.is_needed(task, submission, states, ran, published)
                    assert task not in ran or is_remade, f"{task} ran for no reason"
                    self.results[entry] = current[task] = old
                elif is_done:
                    assert task in ran or task not in submission.redone, f"{task} was not redone"
                    text = model.own + "".join(source.text for source in sources)
                    self.results[entry] = current[task] = Result(next(self.ids), made_from, text)
                if is_done:
                    submission.redone.discard(task)
                    self.left_out.discard(entry)
                    self.unfinished.discard(entry)
                elif task in states:
                    self.unfinished.add(entry)
                    self.left_out.update([entry] if task in left_out else [])

    def forget_for_decision(self, submission, name, is_decided):
        """Drop what a run gives up when it decides what a node reuses."""
        key, items = submission.settings.key(name), submission.settings.tasks()[name]
        if name == submission.redone_node:
            self.forget(name, key)
            submission.redone_node = None if is_decided else name
        self.left_out = {entry for entry in self.left_out if entry[:2] != (name, key) or entry[2] in items}

    def is_needed(self, task, submission, states, ran, published):
        """Whether a temporary task's files are needed: to make chunks, to be published, or by a task that is to do."""
        tasks = submission.settings.tasks()
        users = [node for node in submission.nodes if task[0] in SOURCES[node]]
        destination = tasks[task[0]][task[1]].published_as
        if not users or (destination and published.get(destination) != tasks[task[0]][task[1]].own):
            return True
        waiting = ((node, item) for node in users for item, other in tasks[node].items() if task in other.waits_for)
        return any(other in ran or states.get(other) not in ("succeeded", "skipped") for other in waiting)

    def check_files(self, submission, states):
        settings, tasks, wanted = submission.settings, submission.settings.tasks(), submission.wanted
        failed = {task for task, state in states.items() if state == "failed"}
        texts, published = settings.texts(submission.nodes, failed), self.published()
        for node in submission.nodes:
            found = self.read(node, self.folder / self.outs[node, settings.key(node)])
            expected = {item: texts[node, item] for item in tasks[node] if (node, item) in texts}
            destinations = {tasks[node][item].published_as: text for item, text in expected.items()}
            if node == "render" and not self.shape.frames_in_out:
                # They stay for items that are gone, and when there is no dependent that could read them.
                kept = tasks[node] if expected and "movie" in submission.nodes else expected
                found = {item: text for item, text in found.items() if item in kept}
            if wanted is not None:
                found, expected = ({i: t for i, t in one.items() if (node, i) in wanted} for one in (found, expected))
                destinations = {tasks[node][item].published_as: text for item, text in expected.items()}
            done = {i for i in tasks[node] if states.get((node, i)) == "succeeded" and (node, i) in (wanted or states)}
            assert done == expected.keys(), f"{node} has done {done}, and from nothing it does {list(expected)}"
            if node in self.shape.temporary and node != submission.nodes[-1]:
                # Its files wait for dependents that --to has left out, and for runs that were killed.
                may_stay = submission.nodes != self.nodes or any(old.state == "stalled" for old in self.submissions)
                found = {item: text for item, text in found.items() if "?" not in text}
                assert may_stay or not found, f"the temporary files of {node} are left: {found}"
                expected = {item: expected.get(item) for item in found}
            assert found == expected, f"{node} left {found}, and from nothing it leaves {expected}"
            if node in ("map", "join", "qc"):
                ours = {name: text for name, text in published.items() if publisher_of(name) == node}
                # What the user has changed is not withdrawn, and under `--to NODE@ITEMS` nor is what it passes over.
                ours = {n: text for n, text in ours.items() if n in destinations or not (wanted or "?" in text)}
                assert ours == destinations, f"{ours} is published, and from nothing it is {destinations}"


def publisher_of(destination):
    return "join" if destination in CELLS["team"] else destination.partition("/")[0]


def with_sources(node):
    return {node}.union(*map(with_sources, SOURCES[node]))


def with_awaited(tasks, task):
    return {task}.union(*(with_awaited(tasks, other) for other in tasks[task[0]][task[1]].waits_for))


def play(seed, folder, engine=None):
    return SheetHistory(seed, folder, engine).play()


if __name__ == "__main__":
    main(play)
