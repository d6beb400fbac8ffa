"""Plays random histories of a project, and holds each run to a model that always runs from nothing.

python -m tests.store.histories FIRST_SEED COUNT [--old-keys]

It uses only the public interface, so another installation's Python can run it too. With --old-keys the pipeline has
neither `publish` nor `temporary`, which the first release lacks.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from submitter import InputError, Pipeline, Run, SubmitError
from tests.helpers import processes_in

STEPS = 12
ITEMS = "abc"
NEEDS = {
    "prep": [],
    "list": [],
    "split": ["prep"],
    "render": ["split"],
    "tiles": ["prep"],
    "fan": ["list"],
    "model": ["prep"],
    "movie": ["render", "tiles", "fan", "model"],
    "other": [],
}
HAVE_FOLDERS = ("split", "render", "fan")
# The runner is the task's parent, and on one machine the driver is the runner's.
DRIVER = "$(cut -d' ' -f4 /proc/$PPID/stat)"


def kill_command(is_local):
    return f"kill -9 {DRIVER} $PPID" if is_local else "kill -9 $PPID"


def command(target, text, kill):
    """Write half of a file, then fail or kill the run if told to, and only then finish the file."""
    return f"""task=$SUBMIT_NODE.${{SUBMIT_ITEM:-}}
        echo $task >> trace
        printf half > {target}
        if [ -e fail.$task ]; then exit 1; fi
        if [ -e kill.$task ]; then {kill}; exit 1; fi
        text="{text}"
        printf %s "$text" > {target}"""


def pipelines(temporary, publish, is_local, is_plain):
    kill = kill_command(is_local)
    own, out, prep = "{{ chunk.out }}/f", "{{ out }}/f", "$(cat {{ nodes.prep.out }}/f)"
    part = "$(cat {{ nodes.split.out }}/{{ chunk.item }}-*/f)"
    gathered = "{{ nodes.render.out }}/*/f {{ nodes.tiles.out }}/* {{ nodes.fan.out }}/*/f model.txt"
    items = {"items": "{{ params.items }}"}
    nodes = {
        "prep": {"command": command(out, "p{{ params.x }}$(cat config data/*)", kill), "inputs": ["config", "data"]},
        "list": {"command": command(out, "u\nv{{ params.y }}", kill)},
        "split": {
            "command": command(own, "s$(cat in/{{ chunk.item }})" + prep, kill),
            "chunks": items,
            "inputs": "in/{{ chunk.item }}",
        },
        "render": {"command": command(own, "r{{ chunk.item }}{{ params.y }}" + part, kill), "needs_each": "split"},
        "tiles": {"command": command("{{ out }}/{{ chunk.item }}", "t" + prep, kill), "chunks": ["0", "1"]},
        "fan": {"command": command(own, "f{{ chunk.item }}", kill), "chunks": {"from": "{{ nodes.list.out }}/f"}},
        "model": {
            # Like `make`, it does nothing if its output is there.
            "command": "[ ! -e model.txt ] || exit 0\n" + command("model.txt", "m{{ params.z }}" + prep, kill),
            "outputs": "model.txt",
        },
        "movie": {"command": command(out, f"$(cat {gathered})", kill), "needs": "model"},
    }
    for name in temporary:
        nodes[name]["temporary"] = True
    if publish:
        nodes["render"]["publish"] = {"results/{{ chunk.item }}.txt": "f"}
    elif is_plain:
        nodes["fan"] |= {"chunks": {"items": "{{ params.fan }}"}, "needs": "list"}
    else:
        nodes["model"]["command"] = nodes["model"]["command"].partition("\n")[2]
    other = {"other": {"command": command("model.txt", "o{{ params.z }}", kill), "outputs": "model.txt"}}
    top = {"params": {"x": 0, "y": 0, "z": 0, "items": [], "fan": []}, "defaults": {"cpu": "none", "ram": "none"}}
    return {"p.json": {**top, "nodes": nodes}, "q.json": {**top, "nodes": other}}


@dataclass(frozen=True)
class Settings:
    """All that the files of a run from nothing depend on."""

    x: int = 0
    y: int = 0
    z: int = 0
    items: str = "ab"
    config: str = "0"
    data: str = "0"
    own_inputs: str = "000"
    stamp: int = 0
    """How often the empty file in `data` has counted as touched."""

    def key(self, node):
        """What tells one folder of a node from another."""
        prep = (self.x, self.config, self.data, self.stamp)
        by_node = {"list": self.y, "fan": self.y, "other": self.z, "render": (prep, self.y), "model": (prep, self.z)}
        return (prep, self.y, self.z) if node == "movie" else by_node.get(node, prep)

    def texts(self):
        """The model: each node's files by item, as a run from nothing writes them."""
        prep = f"p{self.x}{self.config}{self.data}"
        split = {item: f"s{self.own_inputs[ITEMS.index(item)]}{prep}" for item in sorted(self.items)}
        texts = {
            "prep": {"": prep},
            "list": {"": f"u\nv{self.y}"},
            "split": split,
            "render": {item: f"r{item}{self.y}{text}" for item, text in split.items()},
            "tiles": dict.fromkeys("01", f"t{prep}"),
            "fan": {item: f"f{item}" for item in ("u", f"v{self.y}")},
            "model": {"": f"m{self.z}{prep}"},
            "other": {"": f"o{self.z}"},
        }
        return texts | {"movie": {"": "".join(text for node in NEEDS["movie"] for text in texts[node].values())}}

    def made_from(self, node, item):
        texts = self.texts()
        chunks = ((other, one) for other in NEEDS[node] for one in texts[other] if node != "render" or one == item)
        sources = {(other, self.key(other), one) for other, one in chunks}
        return frozenset(sources | {("the order of the items", self.items, "")} if node == "movie" else sources)


@dataclass
class Submission:
    id: str
    file: str
    settings: Settings
    nodes: list[str]
    done: set[tuple[str, str]]
    state: str


class BaseHistory:
    """The steps that are the same for any pipeline. A subclass adds submit, edit, damage, resume, clean and copy."""

    def __init__(self, seed, folder, engine):
        self.seed, self.rng = seed, random.Random(seed)
        self.folder, self.engine = folder / "project", engine
        self.steps, self.clock, self.submissions = [], 10**9, []
        self.outs = {}
        """By node and key: its folder, from the project's."""
        self.last_success = {}
        """By node: the key that `clean` must keep."""
        self.is_undisturbed = False

    def play(self):
        """Return the steps. A broken promise raises AssertionError, with the steps that led to it."""
        weights = {self.submit: 9, self.edit: 6, self.damage: 3, self.resume: 3, self.clean: 1, self.copy: 1}
        try:
            self.submit()
            for step in self.rng.choices(list(weights), list(weights.values()), k=STEPS):
                step()
                self.is_undisturbed = step == self.submit
            self.submit(plainly=True)
        except (AssertionError, SubmitError) as error:
            raise AssertionError("\n  ".join([f"seed {self.seed}: {error}", *self.steps])) from error
        return self.steps

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        # Two edits can fall into one tick of the file system's clock.
        self.clock += 1
        os.utime(path, (self.clock, self.clock + 0.5))

    def damage_one_of(self, paths):
        if not paths:
            return
        path, how = self.rng.choice(paths), self.rng.choice(["delete", "delete", "overwrite", "touch", "purge"])
        self.steps.append(f"{how} {path.relative_to(self.folder)}")
        if how == "purge":
            for path in paths:
                path.unlink()
        elif how == "delete":
            path.unlink()
        else:
            self.write(path, path.read_text() if how == "touch" else "?" * len(path.read_text()))

    def copy_or_move(self):
        """Go on in another folder, and return the command that made it."""
        how, target = self.rng.choice(["cp -a", "cp -r", "cp -rL", "mv"]), Path(f"{self.folder}+")
        self.steps.append(how)
        subprocess.run([*how.split(), self.folder, target], check=how != "cp -rL", capture_output=True)
        self.folder = target
        return how

    def clean_up(self, arguments):
        """Run `submit clean`, and return the nodes and keys whose folders it has removed."""
        self.steps.append(f"clean {arguments}")
        before = {entry for entry, out in self.outs.items() if (self.folder / out).is_dir()}
        submit = Path(sys.executable).with_name("submit")
        subprocess.run([submit, "clean", *arguments, "--yes"], cwd=self.folder, check=True, capture_output=True)
        removed = {entry for entry in before if not (self.folder / self.outs[entry]).is_dir()}
        assert not removed & self.last_success.items(), f"clean removed a node's last success: {removed}"
        return removed

    def choose_stopped(self):
        stopped = [old for old in self.submissions if old.state != "succeeded" and self.exists(old)]
        return self.rng.choice([stopped[-1], self.rng.choice(stopped)]) if stopped else None

    def exists(self, submission):
        header = self.folder / ".submit/runs" / submission.id.partition("-")[0] / "run.json"
        return header.exists() and submission.id in header.read_text()

    def try_to_resume(self, old, fault):
        """Return the resumed run, or None if that is refused."""
        self.steps.append(f"resume {old.id} {fault or ''}")
        run = Run.open(old.id, work=self.folder / ".submit")
        try:
            run.resume(attach=True)
        except InputError as error:
            assert not (self.is_undisturbed and old is self.submissions[-1]), f"nothing had changed, but {error}"
            self.steps[-1] += f" is refused: {error.cause}"
            return self.remove_faults()
        return run

    def remove_faults(self):
        for path in (*self.folder.glob("fail.*"), *self.folder.glob("kill.*"), *self.folder.glob("freeze.*")):
            path.unlink()

    def wait_for(self, run):
        """Return the run's last status, and the tasks that it ran."""
        status = run.wait()
        if status.state == "stalled":
            # A killed driver's other workers end their tasks and exit.
            while processes_in(self.folder):
                time.sleep(0.01)
            status = run.status()
        self.remove_faults()
        trace = self.folder / "trace"
        ran = Counter(tuple(line.split(".")) for line in (trace.read_text().split() if trace.exists() else ()))
        trace.unlink(missing_ok=True)
        self.steps[-1] += f" -> {run.id} {status.state}, ran {' '.join(map('.'.join, sorted(ran)))}"
        assert max(ran.values(), default=1) == 1, f"a task ran twice: {ran}"
        return status, ran


class History(BaseHistory):
    def __init__(self, seed, folder, engine=None, old_keys=False):
        super().__init__(seed, folder, engine)
        rng, self.settings = self.rng, Settings()
        self.temporary = [] if old_keys else [name for name in ("split", "list", "prep") if rng.random() < 0.35]
        # A pipeline with no fan-out that publishes nothing can take the short cut for runs with nothing to do.
        self.is_plain, self.publishes = False, not old_keys
        if not old_keys and rng.random() < 0.3:
            self.is_plain, self.publishes, self.temporary = True, False, []
        self.steps.append(f"temporary: {self.temporary}, plain: {self.is_plain}")
        self.results = {}
        """The finished work that must not run again: by node, key and item, its text and what it was made from."""
        self.unrecorded = set()
        """Shared folders whose run was killed. Damage to them cannot be noticed until a later run has looked."""
        self.unfinished = set()
        """Tasks that started last time and did not succeed. One that is killed may have written all of its file."""
        self.data_seen, self.has_lost_times = set(), False
        for name, pipeline in pipelines(self.temporary, self.publishes, engine is None, self.is_plain).items():
            self.write(name, json.dumps(pipeline))
        for name in ("config", "data/1", *(f"in/{item}" for item in ITEMS)):
            self.write(name, "0")
        self.write("data/empty", "")

    # Steps that change the project

    def edit(self):
        rng, settings = self.rng, self.settings
        what, value = rng.choice(["x", "y", "z", "items", "config", "data", "own", "touch"]), rng.choice("01")
        if what in "xyz":
            settings = replace(settings, **{what: int(value)})
        elif what == "items":
            settings = replace(settings, items=(value := "".join(rng.sample(ITEMS, rng.randint(1, 3)))))
        elif what == "own":
            self.write(f"in/{ITEMS[(at := rng.randrange(3))]}", value)
            settings = replace(settings, own_inputs=settings.own_inputs[:at] + value + settings.own_inputs[at + 1 :])
        elif what == "touch":
            self.write(value := rng.choice(["config", "data/1", "in/a"]), (self.folder / value).read_text())
        else:
            self.write("config" if what == "config" else "data/1", value)
            settings = replace(settings, **{what: value})
        self.settings = settings
        self.steps.append(f"edit {what} {value}")

    def damage(self):
        skipped = [self.folder / self.outs[entry] for entry in self.unrecorded]
        paths = [
            *self.folder.glob(".submit/results/*/*/**/*"),
            *self.folder.glob("results/*"),
            self.folder / "model.txt",
        ]
        paths = sorted(p for p in paths if p.is_file() and p.parent not in skipped and p.read_text() != "half")
        self.damage_one_of(paths)

    def copy(self):
        self.has_lost_times |= self.copy_or_move().startswith("cp -r")
        for node, key in self.unrecorded:
            self.forget({entry for entry in self.results if entry[:2] == (node, key)})

    def clean(self):
        target = self.rng.choice([[], ["p.json"], ["q.json"]])
        removed = self.clean_up(target)
        assert not target or all((node == "other") == (target == ["q.json"]) for node, _ in removed), removed
        self.forget({entry for entry in self.results if entry[:2] in removed})

    # Steps that run tasks

    def submit(self, plainly=False):
        rng, options = self.rng, {}
        file = "q.json" if not plainly and rng.random() < 0.15 else "p.json"
        nodes = ["other"] if file == "q.json" else [node for node in NEEDS if node != "other"]
        if not plainly and file == "p.json" and rng.random() < 0.2:
            options["to"] = [target := rng.choice(nodes)]
            nodes = [node for node in nodes if node in with_prerequisites(target)]
        if "prep" in nodes:
            self.note_stamp()
        settings, texts, redone = self.settings, self.settings.texts(), set()
        if (choice := 1 if plainly else rng.random()) < 0.08:
            options["force"] = True
            redone = {(node, None) for node in nodes}
        elif choice < 0.25:
            node = rng.choice(nodes)
            order = settings.items if node in ("split", "render") else list(texts[node])
            chunk = rng.choice([None, rng.randrange(len(order))])
            options["redo"] = [node if chunk is None else f"{node}:{chunk}"]
            redone = {(node, None if chunk is None else order[chunk])}
        due = self.tasks_with_a_reason(nodes, redone)
        fault = None if plainly else self.choose_fault(due)
        self.steps.append(f"submit {file} {options} {fault or ''}")
        params = {"x": settings.x, "y": settings.y, "z": settings.z, "items": list(settings.items)}
        params["fan"] = list(texts["fan"])
        pipeline = Pipeline.load(self.folder / file)
        run = pipeline.submit(attach=True, engine=self.engine, params=params, warn=lambda _: None, **options)
        self.submissions.append(Submission(run.id, file, settings, nodes, set(), ""))
        self.finish(run, self.submissions[-1], due, fault)
        if self.submissions[-1].state == "succeeded":
            for node in nodes:
                latest = self.folder / ".submit/latest" / node
                assert latest.resolve() == self.folder / self.outs[node, settings.key(node)], f"{latest} is stale"

    def note_stamp(self):
        """After a copy, count the empty input as touched, unless a run has seen the content of the file beside it."""
        if self.has_lost_times and self.settings.data not in self.data_seen:
            self.settings = replace(self.settings, stamp=self.settings.stamp + 1)
        self.data_seen.add(self.settings.data)
        self.has_lost_times = False

    def resume(self):
        if not (old := self.choose_stopped()):
            return
        due = {(node, item) for node in old.nodes for item in old.settings.texts()[node]} - old.done
        fault = self.choose_fault(due)
        if run := self.try_to_resume(old, fault):
            self.finish(run, old, due, fault)

    def choose_fault(self, due):
        if not due or self.rng.random() > 0.35:
            return None
        node, item = self.rng.choice(sorted(due))
        fault = f"{self.rng.choice(['fail', 'fail', 'kill'])}.{node}.{item}"
        self.write(fault, "")
        return fault

    def finish(self, run, submission, due, fault):
        (status, ran), settings = self.wait_for(run), submission.settings
        assert ran.keys() <= due, f"these ran for no reason: {sorted(ran.keys() - due)}"
        assert status.state == "succeeded" or (fault and tuple(fault.split(".")[1:]) in ran), run.explain()
        submission.state, texts = status.state, settings.texts()
        for name, node in status.nodes.items():
            self.outs[name, (key := settings.key(name))] = Path(node.out).relative_to(self.folder)
            self.unfinished.update((name, key, item) for task, item in ran if task == name)
            for item in (task.item or "" for task in node.tasks if task.state == "succeeded"):
                self.unfinished.discard((name, key, item))
                submission.done.add((name, item))
                self.results[name, key, item] = texts[name][item], settings.made_from(name, item)
            if node.state == "succeeded" and submission is self.last_submission_with(name):
                self.last_success[name] = key
            if name == "tiles" and status.state == "stalled" and any(task[0] == name for task in ran):
                self.unrecorded.add((name, key))
            elif status.state == "succeeded":
                self.unrecorded.discard((name, key))
        if status.state == "succeeded":
            self.check_files(submission)

    def last_submission_with(self, name):
        """The latest submission in which every task of the node has succeeded."""
        finished = (s for s in reversed(self.submissions) if {(name, i) for i in s.settings.texts()[name]} <= s.done)
        return next(finished)

    # The two checks

    def tasks_with_a_reason(self, nodes, redone):
        """The tasks that may run: those with no result, or a damaged one, and all that were made from those."""
        settings, texts, due = self.settings, self.settings.texts(), set()
        for node in nodes:
            key = settings.key(node)
            entries = {entry for entry in self.results if entry[:2] == (node, key)}
            damaged = {e for e in entries if node not in self.temporary and self.results[e][0] not in self.read(*e)}
            if (node, None) in redone or (node == "tiles" and damaged):
                self.forget(entries, whole_folder=(node, key))
            for item, text in texts[node].items():
                entry, result = (node, key, item), (text, settings.made_from(node, item))
                if entry in damaged or (node, item) in redone or self.results.get(entry) != result:
                    self.forget({entry})
                    due.add((node, item))
            self.forget(damaged)
        for node in (node for node in reversed(nodes) if node in self.temporary):
            users = {other for other in nodes if node in NEEDS[other]}
            needed = {source for other, item in due if other in users for source in settings.made_from(other, item)}
            for item, text in texts[node].items():
                entry = (node, settings.key(node), item)
                if (entry in needed or not users) and (entry in self.unfinished or text not in self.read(*entry)):
                    due.add((node, item))
        return due

    def forget(self, entries, whole_folder=None):
        """Drop results, and all that were made from them."""
        while entries or whole_folder:
            for entry in entries:
                self.results.pop(entry, None)
            entries = {
                entry
                for entry, (_, sources) in self.results.items()
                if any(source in entries or source[:2] == whole_folder for source in sources)
            }
            whole_folder = None

    def read(self, node, key, item):
        """What a result's file holds, in the node's folder or where it has been set aside."""
        out = self.folder / self.outs.get((node, key), "nowhere/out")
        if node in ("model", "other"):
            paths = [self.folder / "model.txt"] if out.is_dir() else []
        else:
            paths = out.parent.glob(f"*/{item}-*/f") if node in HAVE_FOLDERS else [out / (item or "f")]
        return [path.read_text() for path in paths if path.exists()]

    def check_files(self, submission):
        settings, texts = submission.settings, submission.settings.texts()
        for node in submission.nodes:
            out = self.folder / self.outs[node, settings.key(node)]
            found = {str(p.relative_to(out)).partition("-")[0]: p.read_text() for p in out.rglob("*") if p.is_file()}
            wanted = {item or "f": text for item, text in texts[node].items()}
            users = [other for other in NEEDS if node in NEEDS[other]]
            if node in ("model", "other"):
                found = {**found, "f": (self.folder / "model.txt").read_text()}
            elif node in self.temporary and any(user in submission.nodes for user in users):
                # Its files wait for dependents that --to has left out, and for runs that were killed.
                may_stay = not set(users) <= set(submission.nodes) or any(
                    s.state == "stalled" for s in self.submissions
                )
                assert may_stay or set(found.values()) <= {"half"}, f"the temporary files of {node} are left: {found}"
                continue
            assert found == wanted, f"{node} left {found}, and from nothing it leaves {wanted}"
        if self.publishes and "render" in submission.nodes:
            found = {path.stem: path.read_text() for path in self.folder.glob("results/*")}
            # What the user has changed is not withdrawn.
            found = {item: text for item, text in found.items() if item in settings.items or "?" not in text}
            assert found == texts["render"], f"{found} is published, and from nothing it is {texts['render']}"


def with_prerequisites(node):
    return {node}.union(*map(with_prerequisites, NEEDS[node]))


def play(seed, folder, engine=None, old_keys=False):
    return History(seed, folder, engine, old_keys).play()


def main(play_one):
    """Play the seeds that the command line names, and print those that break the promise."""
    warnings.simplefilter("ignore")
    first, count = map(int, sys.argv[1:3])
    played, broken = Counter(), 0
    for seed in range(first, first + count):
        scratch = Path(tempfile.mkdtemp()).resolve()
        os.environ["XDG_STATE_HOME"] = str(scratch)
        try:
            played.update(step.split()[0] for step in play_one(seed, scratch)[1:])
        except AssertionError as error:
            broken += 1
            print(error, flush=True)
        shutil.rmtree(scratch, ignore_errors=True)
    print(f"{count - broken} of {count} histories kept the promise. Their steps: {dict(played)}")
    sys.exit(bool(broken))


if __name__ == "__main__":
    main(partial(play, old_keys="--old-keys" in sys.argv))
