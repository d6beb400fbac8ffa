"""Runs that the release made must carry on after its environment is upgraded in place to the working tree."""

import csv
import json
import shutil
import sysconfig
import warnings
import zipfile
from typing import NamedTuple

import pytest

from submitter.testing import TRACE, after, eventually
from tests.helpers import REPOSITORY, Project
from tests.stored.runs.test_stored_runs import holds

from .conftest import Environment
from .release import RELEASE_MISSING, export_release, has_release

ENGINES = ("local", "slurm")
SLURM_PROFILE = {"engine": "slurm", "options": {"grace_s": 1, "poll_s": 0.5}}
DEFAULTS = {"resources": {"slots": 1, "memory": "200M"}}

# Its chunk render[1] fails until there is a file named `fixed`.
SHORT_PIPELINE = {
    "prepare": {"command": f"{TRACE}; echo hello"},
    "render": {"command": f"{TRACE}; test $SUBMIT_CHUNK = 0 -o -e fixed", "chunks": 2, "needs": ["prepare"]},
    "encode": {"command": TRACE, "needs_each": ["render"]},
}
SHORT_TASKS = ["encode.0", "encode.1", "prepare.0", "render.0", "render.1"]

# During the upgrade, `finished` is over, `running` is running, and the jobs of PENDING_NODES are pending.
# Follow-up jobs that the release queued must then retry packed[1], and submit `fan_out` and `last`.
QUEUED_PIPELINE = {
    "finished": {"command": TRACE},
    "running": {"command": f"{TRACE}; {after('upgraded')}", "needs": ["finished"]},
    "slot_range": {
        "command": TRACE + "; echo {{ slots }} > slots",
        "resources": {"slots": [1, 3]},
        "needs": ["running"],
    },
    "packed": {
        "command": f"{TRACE}; test $SUBMIT_CHUNK.$SUBMIT_ATTEMPT != 1.1",
        "chunks": 4,
        "pack": 2,
        "retries": 1,
        "needs": ["slot_range"],
    },
    "each": {"command": TRACE, "pack": 2, "needs_each": ["packed"]},
    "find": {"command": TRACE + "; seq 2 > {{ out }}/items", "needs": ["slot_range"]},
    "fan_out": {"command": TRACE, "chunks": {"from": "{{ nodes.find.out }}/items"}},
    "last": {"command": TRACE, "needs": ["each", "fan_out"]},
}
PENDING_NODES = {"slot_range", "packed", "each", "find"}
QUEUED_CHUNKS = {"packed": 4, "each": 4, "fan_out": 2}

# By name: the model file, or None for the staged example.
TRAININGS = {
    "staged": None,
    "streamed": "model: gcn\nparams: {network: unused}\nsampler: {epochs: 5}\ntrain: {trainer: 'own:Mine'}",
    "clicks": "model: ctr\nsampler: {generated_rows: 2000, epochs: 1}",
}
OWN_TRAINER = "from submitter_plugins.stages.gcn.trainer import Trainer\nclass Mine(Trainer): ..."


class InstalledProject(Project):
    """A project that is used through the `submit` of a given environment."""

    def __init__(self, environment, name, engine, nodes):
        super().__init__(environment.folder / name)
        self.environment = environment
        self.engine = self.write("profile.json", SLURM_PROFILE) if engine == "slurm" else engine
        self.pipeline(nodes, defaults=DEFAULTS, **{"finally": "echo $SUBMIT_STATE > ended"})

    def cli(self, *args, code=0):
        return self.environment.run("submit", *map(str, args), code=code, cwd=self.folder)

    def run(self, *args, code=0):
        return super().run("--engine", self.engine, *args, code=code)

    def tracebacks(self):
        """The text of each file in the run folders that shows a crash, such as a job's output."""
        texts = [path.read_text() for path in self.folder.glob(".submit/runs/**/*") if path.is_file()]
        return "\n".join(text for text in texts if "Traceback" in text)


class Upgrade(NamedTuple):
    """The release's runs in an upgraded environment. The first dictionaries have an entry for each engine."""

    finished: dict[str, InstalledProject]
    failed: dict[str, InstalledProject]
    queued: InstalledProject
    old_statuses: dict[str, dict]
    old_job_ids: list[str]
    meshroom: InstalledProject
    trainings: dict[str, InstalledProject]


def installed_files(environment):
    packages = next(environment.python.parent.parent.glob("lib/python*/site-packages"))
    paths = [path for path in packages.glob("submitter*/**/*") if path.is_file() and path.parent.name != "__pycache__"]
    return {str(path.relative_to(packages)): path.read_bytes() for path in paths}


def upgrade_in_place(environment, wheel):
    old_files = installed_files(environment)
    # The version number may be the same, and then pip would do nothing.
    environment.run("pip", "install", "--quiet", "--no-compile", "--force-reinstall", wheel)
    with zipfile.ZipFile(wheel) as archive:
        new_files = {name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}
    assert old_files.keys() - new_files.keys(), "the release has modules that the working tree has not"
    assert installed_files(environment) == new_files


def stop_starting_jobs(slurm, queued):
    """Take the partition down, at a point where the only job that runs is that of the node `running`."""

    def started_nodes():
        return [line.split(".")[1] for line in slurm.queue("%j %T") if not line.endswith(" PENDING")]

    eventually(lambda: "running.0" in queued.lines(), "the task that runs during the upgrade")
    slurm.run("scontrol", "update", "partition=main", "state=down")
    eventually(lambda: started_nodes() == ["running"], "the other jobs to end")
    pending = {line.split(".")[1] for line in slurm.queue("%j %T") if line.endswith(" PENDING")}
    assert pending - {"guard"} == {*PENDING_NODES, "follow-up"}


def paused_meshroom_run(environment):
    """Submit the stand-in's project, in which A is to be computed and Edited will be changed before it starts."""
    project, tests = InstalledProject(environment, "meshroom", "local", {}), REPOSITORY / "tests/meshroom"
    variables = {"PYTHONPATH": "stand_in", "MESHROOM_ROOT": "stand_in", "MESHROOM_NODES_PATH": "toys"}
    settings = [f"{name}={tests / folder}" for name, folder in variables.items()]
    for script, then in (("# submitted", ["submit", "shot.mg", "--paused"]), ("# edited", ["true"])):
        nodes = json.dumps({"A": {"script": "# A"}, "Edited": {"script": script, "needs": ["A"]}})
        for argv in (["python", tests / "build_project.py", "shot.mg", nodes], then):
            environment.run("env", *settings, *argv, cwd=project.folder)
    return project


def train(project):
    if (project.folder / "model.yaml").exists():
        return project.json("train", "--model", "model.yaml", "--engine", "LocalCluster")
    return project.run("--set", "epochs=5", "--set", "passes=1")


def finished_trainings(environment, release_source):
    # PyTorch and Numba are large, so they are borrowed. The environment's own packages come first.
    packages = next(environment.python.parent.parent.glob("lib/python*/site-packages"))
    environment.run("pip", "install", "--quiet", "pyzmq")  # only the release needs it
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    projects = {name: InstalledProject(environment, name, "local", {}) for name in TRAININGS}
    for name, project in projects.items():
        if TRAININGS[name]:
            project.write("model.yaml", TRAININGS[name])
            project.write("own.py", OWN_TRAINER)
        else:
            shutil.copy(release_source / "examples/gnn/pipeline.json", project.folder)
        train(project)
    return projects


@pytest.fixture(scope="module")
def release_source(tmp_path_factory):
    return export_release(tmp_path_factory.mktemp("release") / "source")


@pytest.fixture(scope="module")
def upgrade(slurm_cluster, release_source, wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("upgrade")
    own_folders = {"XDG_CONFIG_HOME": str(folder / "config"), "XDG_STATE_HOME": str(folder / "state")}
    environment = Environment(folder, release_source, variables=slurm_cluster.env | own_folders)

    trainings = finished_trainings(environment, release_source)
    queued = InstalledProject(environment, "queued", "slurm", QUEUED_PIPELINE)
    queued.run()
    finished, failed, old_statuses = {}, {}, {}
    for engine in ENGINES:
        finished[engine] = InstalledProject(environment, f"finished-{engine}", engine, SHORT_PIPELINE)
        finished[engine].write("fixed", "")
        old_statuses[engine] = finished[engine].run("--wait")
        failed[engine] = InstalledProject(environment, f"failed-{engine}", engine, SHORT_PIPELINE)
        failed[engine].run("--wait", code=1)

    meshroom = paused_meshroom_run(environment)
    stop_starting_jobs(slurm_cluster, queued)
    upgrade_in_place(environment, wheel)
    assert queued.lines() == ["finished.0", "running.0"]
    old_job_ids = slurm_cluster.queue("%i")
    slurm_cluster.run("scontrol", "update", "partition=main", "state=up")
    return Upgrade(finished, failed, queued, old_statuses, old_job_ids, meshroom, trainings)


class TestUpgradeFromTheRelease:
    # Where the release is missing, the class below is collected instead. A skip would fail in CI.
    __test__ = has_release()

    def test_the_queued_run_finishes_by_itself(self, upgrade, slurm_cluster):
        queued = upgrade.queued
        queued.write("upgraded", "")
        # No `submit` command may run before the end, because it could advance the run.
        slurm_cluster.wait_until_empty()
        assert not queued.tracebacks(), queued.tracebacks()
        assert queued.lines("ended") == ["succeeded"]

        tasks = [f"{node}.{chunk}" for node in QUEUED_PIPELINE for chunk in range(QUEUED_CHUNKS.get(node, 1))]
        assert sorted(queued.lines()) == sorted([*tasks, "packed.1"])
        assert queued.lines()[-1] == "last.0"
        assert queued.lines("slots") == ["3"], "the release's runner starts the new code to enlarge this job"

        status = queued.json("status")
        assert status["counts"] == {"succeeded": len(tasks)}
        # A follow-up job replaces a job that could not start, which would hide that the release's jobs are broken.
        for node in PENDING_NODES:
            assert status["nodes"][node]["tasks"][-1]["job"] in upgrade.old_job_ids, node

    @pytest.mark.parametrize("engine", ENGINES)
    def test_a_failed_run_resumes(self, upgrade, engine):
        failed = upgrade.failed[engine]
        assert failed.take_trace() == ["encode.0", "prepare.0", "render.0", "render.1"]
        assert "render[1] failed" in failed.cli("explain").stdout
        failed.write("fixed", "")
        assert failed.json("resume", "--wait")["counts"] == {"succeeded": len(SHORT_TASKS)}
        assert failed.take_trace() == ["encode.1", "render.1"]
        assert not failed.tracebacks(), failed.tracebacks()

    @pytest.mark.parametrize("engine", ENGINES)
    def test_a_finished_run_opens_and_is_not_redone(self, upgrade, engine):
        finished = upgrade.finished[engine]
        assert holds(finished.json("status", 1), upgrade.old_statuses[engine])
        assert finished.cli("logs", 1, "prepare").stdout == "hello\n"
        assert "succeeded" in finished.cli("explain", 1).stdout
        assert finished.run("--wait")["state"] == "succeeded"
        assert sorted(finished.lines()) == SHORT_TASKS

    @pytest.mark.parametrize("name", TRAININGS)
    def test_a_finished_training_is_predicted_from_and_is_reused(self, upgrade, name):
        project = upgrade.trainings[name]
        project.cli("predict", "--trained", ".submit/latest/train", "--out", "all.csv")
        with (project.folder / "all.csv").open() as file:
            rows = list(csv.DictReader(file))
        assert len(rows) == (2000 if name == "clicks" else 3000)
        if name != "clicks":
            hits = [row["prediction"] == row["label"] for row in rows if row["split"] == "test"]
            metrics = json.loads((project.folder / ".submit/latest/train/metrics.json").read_text())
            assert sum(hits) / len(hits) == pytest.approx(metrics["test_accuracy"])
        assert all(task["reused"] for node in train(project)["nodes"].values() for task in node["tasks"])

    def test_a_meshroom_run_goes_on_and_marks_only_what_was_computed(self, upgrade):
        upgrade.meshroom.cli("resume", "shot.mg")
        records = [json.loads(path.read_text()) for path in upgrade.meshroom.folder.glob("MeshroomCache/*/*/status")]
        # That run has no frozen project, so it computes the edited node, and not the one that was submitted.
        assert sorted(record["status"] for record in records) == ["NONE", "SUCCESS", "SUCCESS"]

    def test_the_interface_has_only_grown(self, release_source):
        listing = "tests/stored/interface.txt"
        released = set((release_source / listing).read_text().splitlines())
        assert released - set((REPOSITORY / listing).read_text().splitlines()) == set()


class TestWithoutTheRelease:
    __test__ = not has_release()

    def test_the_wheel_carries_on_the_runs_that_the_release_stored(self, wheel, source, tmp_path):
        warnings.warn(
            f"{RELEASE_MISSING}, so no upgrade in place was tested, and interface.txt was not compared with the "
            "release's. The wheel was tested on the run folders in tests/stored/runs instead. "
            "For the whole test, use a clone with the full history (git fetch --unshallow).",
            stacklevel=1,
        )
        # The stored job scripts have no quotes around Python's path, so it must have no space.
        environment = Environment(tmp_path, f"{wheel}[test]", name="venv")
        # The source is left behind, so that the tests import the installed package.
        shutil.copytree(source / "tests", tmp_path / "tests")
        shutil.copy(source / "pyproject.toml", tmp_path)
        environment.run("pytest", "tests/stored/runs")
