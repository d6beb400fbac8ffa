"""Changing what pending jobs wait for, and submitting from work jobs, on real schedulers."""

import json
import re
import shlex
import sys
from dataclasses import replace

import pytest

from submitter.engine import Resources, SchedulerError, Target
from submitter.planning.program import Mpi
from submitter.testing import TRACE, Bench, after, eventually
from submitter_plugins.engines.sge import GridEngine
from submitter_plugins.engines.slurm import SlurmEngine
from submitter_plugins.engines.slurm.options import SlurmNodeOptions
from submitter_plugins.engines.slurm.rest import SlurmRestEngine
from tests.clusters.slurm import Slurm
from tests.engines import jobs as jobs_program
from tests.engines.jobs import Jobs

pytestmark = pytest.mark.cluster

BY_ELEMENT = ["slurm", "v0.0.37", "v0.0.38", "site"]
SLURMS = [*BY_ELEMENT, "v0.0.36", "site-rest"]
NAMES_A_JOB_OR_HOST = re.compile(r"JOB_?(ID|NAME|SCRIPT)|_PID|NODE(NAME|LIST)|_ADDR|HOST|SPOOL|^REQ|^TMP|^PATH$")
ODD_FAIL = "exit $((element % 2))"


def on(names):
    return pytest.mark.parametrize("jobs", names, indirect=True)


def rest_engine(cluster, monkeypatch, token, **options):
    monkeypatch.setenv("SLURM_JWT", token.strip().removeprefix("SLURM_JWT="))
    return SlurmRestEngine({"url": cluster.env["SLURMRESTD_URL"], **options})


@pytest.fixture
def jobs(request, monkeypatch, tmp_path, wrap):
    if request.param == "sge":
        request.getfixturevalue("sge")
        return Jobs(GridEngine({}), tmp_path)
    if request.param.startswith("site"):
        project = request.getfixturevalue("at_site")
        site = project.site.use(monkeypatch)
        if request.param == "site-rest":
            return Jobs(rest_engine(site, monkeypatch, site.token(), account="film"), project.folder)
        for program in SlurmEngine.programs:
            wrap(program, f'exec as-user {site.folder}/bin/{program} "$@"')
        return Jobs(SlurmEngine({"account": "film"}), project.folder)
    slurm = request.getfixturevalue("slurm")
    if request.param == "slurm":
        return Jobs(SlurmEngine({}), tmp_path)
    return Jobs(rest_engine(slurm, monkeypatch, slurm.run("scontrol", "token"), api_version=request.param), tmp_path)


def each(phase, *elements):
    return dict.fromkeys(elements, phase)


@on([*SLURMS, "sge"])
def test_a_relinked_job_waits_for_the_new_jobs_only(jobs):
    old, whole, partner = jobs.gate(2), jobs.gate(), jobs.gate(2)
    job = jobs.submit(2, links=[("each", old)])
    jobs.relink(job, ("ended", whole), ("each", partner))
    jobs.open(whole, 0)
    jobs.open(partner, 1)
    jobs.until(job, {0: "waiting"})
    jobs.relink(job, ("succeeded", old))
    jobs.open(partner, 0)
    jobs.until(partner, {})
    assert jobs.phases(job) == {0: "waiting"}
    jobs.relink(job)
    jobs.until(job, {})
    # Neither a job that has ended nor one that has started is an error.
    jobs.relink(job)
    jobs.relink(old)
    assert jobs.phases(old) == each("running", 0, 1)


@on(SLURMS)
def test_blocked_elements_revive_beside_ended_ones(jobs):
    retry = jobs.gate()
    job = jobs.submit(4, links=[("each", jobs.submit(4, ODD_FAIL))])
    jobs.until(job, each("never", 1, 3))
    jobs.relink(job, ("succeeded", retry))
    assert jobs.phases(job) == each("waiting", 1, 3)
    jobs.open(retry, 0)
    jobs.until(job, {})


@on(BY_ELEMENT)
def test_single_elements_wait_for_single_elements(jobs):
    assert jobs.engine.capabilities.relinks == "elements"
    retry = jobs.gate(3)
    job = jobs.submit(4, links=[("succeeded", jobs.submit(1, "false"))])
    jobs.until(job, each("never", 0, 1, 2, 3))
    jobs.relink(job, ("each", retry), elements=[1])
    jobs.relink(job, ("succeeded", retry, [0, 1]), elements=[0, 3])
    assert jobs.phases(job) == {**each("waiting", 0, 1, 3), 2: "never"}
    jobs.open(retry, 1)
    jobs.until(job, {**each("waiting", 0, 3), 2: "never"})
    jobs.open(retry, 0)
    jobs.until(job, {2: "never"})


@on(["slurm", "site", "site-rest", "sge"])
def test_a_held_job_stays_held(jobs):
    job = jobs.submit(2, links=[("succeeded", jobs.gate())])
    jobs.engine.hold([Target(job)])
    jobs.relink(job)
    assert jobs.phases(job) == each("held", 0, 1)
    jobs.engine.release([Target(job)])
    jobs.until(job, {})


@on([*SLURMS, "sge"])
def test_a_refusal_raises(jobs):
    first = jobs.submit(2, links=[("succeeded", jobs.gate())])
    second = jobs.submit(2, links=[("succeeded", first)])
    with pytest.raises(SchedulerError, match=r"Circular|cycle"):
        jobs.relink(first, ("succeeded", second))


@on(["slurm", "v0.0.38"])
def test_relinking_where_there_are_no_arrays(jobs):
    jobs.engine = type(jobs.engine)({**vars(jobs.engine.options), "max_array": 1})
    retry = jobs.gate()
    job = jobs.submit(links=[("each", jobs.submit(1, "false"))])
    jobs.until(job, {0: "never"})
    jobs.relink(job, ("succeeded", retry, [0]), ("each", retry), elements=[0])
    witness = jobs.submit()
    jobs.until(witness, {})
    assert jobs.phases(job) == {0: "waiting"}
    jobs.open(retry, 0)
    jobs.until(job, {})


@on(["slurm"])
def test_a_job_that_will_not_be_relinked_is_removed_when_blocked(jobs):
    jobs.until(jobs.submit(links=[("succeeded", jobs.submit(1, "false"))], may_be_relinked=False), {})


@on(["slurm", "v0.0.38"])
def test_other_commands_work_on_a_split_array(jobs, slurm):
    parent = jobs.gate(14)
    job = jobs.submit(14, f"mkdir alone && sleep 0.2 && rmdir alone && {ODD_FAIL}", [("each", parent)], max_parallel=1)
    assert len({line for line in slurm.queue("%F %A") if line.startswith(f"{job} ")}) == 14
    if_failed, if_ended = (jobs.submit(None, links=[(condition, job)]) for condition in ("failed", "ended"))
    jobs.engine.resize(Target(job, [12, 13]), 2)
    assert [row.slots for _, row in sorted(jobs.rows(job).items())] == [1] * 12 + [2] * 2
    jobs.engine.cancel([Target(job, [*range(4, 12)])])
    jobs.open(parent, 0)
    jobs.until(job, each("waiting", 1, 2, 3, 12, 13))
    if jobs.engine.capabilities.holds:
        jobs.engine.hold([Target(job)])
        assert jobs.phases(job) == each("held", 1, 2, 3, 12, 13)
        jobs.engine.release([Target(job)])
    jobs.open(parent, 1, 2, 3, 12)
    jobs.until(job, {13: "waiting"})
    states = slurm.run("squeue", "--noheader", "--array", "--states=all", f"--jobs={job}", "--format=%K %T")
    assert {"2 COMPLETED", "12 COMPLETED"} <= set(states.splitlines())
    assert jobs.phases(if_ended) == {0: "waiting"}
    jobs.engine.cancel([Target(job)])
    jobs.until(if_ended, {})
    jobs.until(if_failed, {})
    assert {f"{if_failed} COMPLETED", f"{if_ended} COMPLETED"} <= set(
        slurm.run("squeue", "--noheader", "--states=all", "--format=%i %T").splitlines()
    )


@pytest.mark.parametrize("engine", ["slurm", "slurm-rest"])
@pytest.mark.parametrize(("chunks", "slow"), [(20, range(19, 20)), (40, range(10))], ids=["last", "first ten"])
def test_needs_each_waits_for_no_other_chunk_where_jobs_are_soon_purged(project, monkeypatch, engine, chunks, slow):
    with Slurm(MIN_JOB_AGE=3) as slurm:
        site = slurm.use(monkeypatch).site()
        if engine == "slurm-rest":
            monkeypatch.setenv("SLURM_JWT", slurm.run("scontrol", "token").strip().removeprefix("SLURM_JWT="))
            site = replace(slurm.site(url=slurm.env["SLURMRESTD_URL"]), engine=engine)
        bench = Bench(site, project.folder)
        node = {"chunks": chunks, "pack": 1, "resources": {"slots": 1, "memory": "200M"}}
        command = f"if (({slow.start} <= SUBMIT_CHUNK && SUBMIT_CHUNK < {slow.stop})); then {after('gate')}; fi"
        # The dependents cannot start until the quick chunks have been purged.
        nodes = {"a": {**node, "command": command}, "late": {"command": after("purged"), "resources": {"slots": 1}}}
        run = bench.submit({**nodes, "b": {**node, "command": TRACE, "needs_each": "a", "needs": "late"}})
        # An array's own record stays until its end.
        eventually(lambda: sum(".a." in name for name in slurm.history(run)) <= len(slow) + 1, "a purge")
        bench.open("purged")
        quick = {f"b.{chunk}" for chunk in range(chunks) if chunk not in slow}
        eventually(lambda: set(bench.lines()) == quick, "the ready dependents")
        bench.open()
        bench.finish(run)


@on(["slurm", "sge"])
def test_a_work_job_passes_on_no_more_than_a_follow_up_job(jobs, tmp_path):
    def inherited(number, size, prefix="", **fields):
        name = "slurm" if isinstance(jobs.engine, SlurmEngine) else "sge"
        submit = shlex.join([sys.executable, jobs_program.__file__, name, str(tmp_path), str(number)])
        jobs.submit(size, f"[ ${{element:-1}} = 0 ] || {prefix} {submit}", **fields)
        eventually((tmp_path / f"{number}.json").exists, "the job that it submits")
        return json.loads((tmp_path / f"{number}.json").read_text())

    fields = {"resources": Resources(slots=(3, 3), gpus=(1, 1), memory_mb=900, time_s=200)}
    if isinstance(jobs.engine, SlurmEngine):
        fields |= {
            "mpi": Mpi(3, 1),
            "options": SlurmNodeOptions(directives=["--mem-bind=local", "--hint=nomultithread"]),
        }
    # The Grid Engine script sets the variable in this way from a resource map, which the test cluster lacks.
    from_work, from_follow_up = inherited(100, 2, "CUDA_VISIBLE_DEVICES=0", **fields), inherited(101, None)
    assert from_work.keys() == from_follow_up.keys()
    assert from_work["PATH"].split(":")[1:] == from_follow_up["PATH"].split(":")[1:]
    different = {name for name, value in from_work.items() if value != from_follow_up[name]}
    assert {name for name in different if not NAMES_A_JOB_OR_HOST.search(name)} == set()
