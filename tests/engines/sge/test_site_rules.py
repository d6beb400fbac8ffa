"""Grid Engine sites with strict rules, several users and bad hosts."""

import json
import os
import shutil

import pytest
import yaml

from submitter import InputError, SchedulerError
from submitter.testing import TRACE, after, eventually
from tests.engines.site_faults import CHAIN, EACH_ONCE, FAILS_ONCE

pytestmark = pytest.mark.cluster

GATED = {"a": {"command": f"{TRACE}; {after('gate')}"}}
FORCED_TIME = ("complexes", r"^(h_rt .*<= +)YES", r"\1FORCED")
PROJECT = {"oticket": 0, "fshare": 0, "acl": "NONE", "xacl": "NONE"}


def start_as(sge, user):
    project = sge.project_of(user)
    project.pipeline(GATED)
    project.write("site.json", {"engine": "sge", "options": sge.site().options})
    project.run("--engine", "site.json")
    eventually(project.lines, "the task")
    return project


def work_jobs(sge):
    return [line.split()[0] for line in sge.queue() if ".a." in line]


def test_a_colleague_resumes_a_run_in_a_folder_that_neither_owns(sge):
    project = start_as(sge, "daemon")
    colleague, jobs = sge.project_of("bin", project.folder), work_jobs(sge)
    shutil.chown(project.folder / ".submit/runs/1", "nobody")
    for user in (project, colleague):
        user.cli("resume")
        assert (user.json("status")["state"], work_jobs(sge)) == ("running", jobs)
    project.cli("cancel")
    assert (sge.queue(), project.lines()) == ([], ["a.0"])


def test_a_colleague_who_may_not_cancel_is_told_who_can(sge):
    project = start_as(sge, "daemon")
    assert "daemon" in sge.project_of("bin", project.folder).cli("cancel", code=3).stderr


def test_a_version_that_hides_other_users_jobs(sge):
    project = start_as(sge, "daemon")
    colleague, jobs = sge.project_of("bin", project.folder), work_jobs(sge)
    only_own = 'if [ "$1" = -help ]; then echo "OCS 9.2.0"; else exec %s "${@/#daemon/bin}"; fi'
    project.write("bin/qstat", f"#!/bin/bash\n{only_own % (sge.folder / 'bin/qstat')}\n").chmod(0o755)
    colleague.process_options["env"]["PATH"] = f"{project.folder}/bin:{sge.env['PATH']}"
    for command in ("resume", "cancel"):
        assert "only to managers" in colleague.cli(command, code=3).stderr
    assert (work_jobs(sge), project.json("status")["state"]) == (jobs, "running")


def test_nothing_is_decided_from_another_cluster(on_sge, sge, project, wrap, monkeypatch):
    run = on_sge.submit(GATED)
    eventually(on_sge.lines, "the task")
    project.write("other/default/common/act_qmaster", "elsewhere\n")
    with monkeypatch.context() as patch:
        patch.setenv("SGE_ROOT", str(project.folder / "other"))
        wrappers = wrap("qstat", '[[ $SGE_ROOT != */other ]] || { echo "<job_info></job_info>"; exit; }')
        patch.setenv("PATH", f"{wrappers}:{os.environ['PATH']}")
        assert "whose master is elsewhere" in project.cli("resume", code=3).stderr
    on_sge.open()
    on_sge.finish(run)
    assert on_sge.lines() == ["a.0"]


def test_follow_ups_are_small_and_take_their_own_options(on_sge, sge):
    directives = ["-pe smp 4 -l gpu=1,h_rt=7200,arch=lx-amd64", "-m ea", "-P film"]
    profile = on_sge.profile(directives=directives, follow_up={"account": "ops", "directives": ["-ac own=1"]})
    with sge.added("prj", name="film", **PROJECT):
        on_sge.submit(GATED, engine=profile)
        shown = sge.run("qstat", "-j", "*follow-up*")
    fields = {key: value.strip() for key, _, value in (line.partition(":") for line in shown.splitlines())}
    assert set(fields["hard resource_list"].split(",")) == {"mem_free=500M", "h_rt=630", "arch=lx-amd64"}
    assert (fields["project"], fields["account"], fields["context"]) == ("film", "ops", "own=1")
    assert not fields.keys() & {"parallel environment", "mail_options"}


def test_a_follow_up_gets_a_tasks_directive_if_no_queue_takes_it_otherwise(on_sge, sge):
    with sge.configured("complexes", r"^(h_vmem .*<= +)YES", r"\1FORCED"):
        on_sge.finish(on_sge.submit(FAILS_ONCE, engine=on_sge.profile(directives=["-l h_vmem=8G"])))
    assert on_sge.lines() == ["a.0", "a.0"]


def test_a_job_that_no_queue_would_ever_run_is_refused(on_sge, sge):
    with sge.configured(*FORCED_TIME), pytest.raises(SchedulerError, match="default_time"):
        on_sge.submit(CHAIN, engine=on_sge.profile(memory_resource="virtual_free"))


def test_a_request_that_only_the_scheduler_understands_runs(on_sge):
    run = on_sge.submit({"a": {"command": "true", "resources": {"queue": "*@rs01"}}})
    assert on_sge.finish(run).nodes["a"].task(0).host == "rs01"


@pytest.mark.parametrize("requestable", ["YES", "FORCED"])
def test_memory_that_is_only_measured_is_judged_by_the_hosts_total(on_sge, sge, requestable):
    profile = on_sge.profile(memory_resource="vf")
    nodes = {f"on{n}": {"command": "true", "resources": {"memory": "100M", "slots": n}} for n in (1, 2)}
    with sge.configured("complexes", r"^(virtual_free .*<= +)YES", rf"\1{requestable}"):
        on_sge.finish(on_sge.submit(nodes, engine=profile))
        with pytest.raises(InputError, match="would not run it either"):
            on_sge.submit({"a": {"command": "true", "resources": {"memory": "900T"}}}, engine=profile)


def test_hosts_that_may_come_later_are_waited_for(on_sge, sge):
    on_sge.submit({"a": {"command": "true", "resources": {"gpus": 3}}}, engine=on_sge.profile(check_hosts=False))
    assert len(work_jobs(sge)) == 1


def test_init_writes_a_profile_for_a_site_that_forces_a_project_and_a_time(sge):
    project = sge.project_of("daemon")
    project.pipeline(FAILS_ONCE)
    with (
        sge.added("prj", name="closed", **{**PROJECT, "acl": "arusers"}),
        sge.added("prj", name="film", **PROJECT),
        sge.added("prj", name="games", **PROJECT),
        sge.configured("conf", "^enforce_project.*", "enforce_project true"),
        sge.configured(*FORCED_TIME),
    ):
        project.cli("init", "--profile", "--engine", "sge")
        text = (project.folder / "profile.yaml").read_text()
        assert ("project: film    # or games\n" in text, "queues" in yaml.safe_load(text)) == (True, False)
        assert project.run("--engine", "profile.yaml", "--wait")["state"] == "succeeded"


def test_init_finds_a_forced_memory_resource(sge, project):
    project.pipeline(FAILS_ONCE)
    with sge.configured("complexes", r"^(h_vmem .*<= +)YES", r"\1FORCED"):
        project.cli("init", "--profile", "--engine", "sge")
        assert "memory_resource: h_vmem" in (project.folder / "profile.yaml").read_text()
        assert project.run("--engine", "profile.yaml", "--wait")["state"] == "succeeded"


def test_doctors_lines_cure_a_site_with_its_own_names(sge, project):
    shown = dict(line.split(None, 1) for line in sge.run("qconf", "-sp", "smp").splitlines())
    profile = {"engine": "sge", "options": dict(sge.site().options)}
    with (
        sge.added("p", **{**shown, "pe_name": "mpi", "allocation_rule": "$fill_up"}),
        sge.added("p", **{**shown, "pe_name": "threads"}),
        sge.configured("queue", "^pe_list.*", "pe_list mpi threads"),
        sge.configured(*FORCED_TIME),
    ):
        findings = project.json("doctor", "--engine", project.write("site.json", profile), code=1)["checks"]
        for line in (line for finding in findings for line in finding["lines"]):
            (profile[line["under"]] if line["under"] else profile).update(yaml.safe_load(line["line"]))
        assert profile["options"]["parallel_environment"] == "threads"
        findings = project.json("doctor", "--engine", project.write("site.json", profile))["checks"]
    assert {finding["result"] for finding in findings} == {"ok"}, json.dumps(findings, indent=1)


def test_a_limit_on_requests_is_waited_out(on_sge, wrap):
    refusal = """echo 'error: request limit "*:*:*:*:*=2" exceeded' >&2; exit 1"""
    for program in ("qsub", "qstat"):
        once = 'mkdir "$here/$(basename $0).${1#-}.$#" 2> /dev/null'
        wrappers = wrap(program, f"if {once}; then {refusal}; fi")
    on_sge.finish(on_sge.submit(CHAIN))
    assert (sorted(on_sge.lines()), len(list(wrappers.glob("qsub.*")))) == (EACH_ONCE, 2)


def test_tasks_get_the_gpus_that_a_resource_map_names(on_sge, wrap):
    wrappers = wrap("qconf", """real "$@" | sed -E 's/^(gpu +gpu +)INT/\\1RSMAP/'; exit""")
    # This stands for a site that shows a job only its own GPUs.
    (wrappers / "nvidia-smi").write_text('#!/bin/sh\n[ "$SGE_HGR_gpu" = "4 6 7" ] && printf "GPU %s\\n" 0 1 2\n')
    (wrappers / "nvidia-smi").chmod(0o755)
    uuid = "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6"
    devices = {"1 3": "1,3", "gpu2 gpu2 gpu10": "2,10", uuid: uuid, "left right": "", "4 6 7": "0,1,2"}
    devices |= {"1,CUDA_VISIBLE_DEVICES=5": "5"}
    node = {"command": "echo $CUDA_VISIBLE_DEVICES", "resources": {"gpus": 1, "slots": 1}}
    nodes = {f"n{i}": {**node, "options": {"directives": [f'-v "SGE_HGR_gpu={ids}"']}} for i, ids in enumerate(devices)}
    run = on_sge.submit(nodes)
    on_sge.finish(run)
    assert [run.log(name).strip() for name in nodes] == list(devices.values())


def fails_until(attempt):
    return {"command": f"hostname >> trace; [ $SUBMIT_ATTEMPT = {attempt} ]", "retries": attempt - 1}


def test_retries_avoid_their_hosts_within_the_users_own_choice(on_sge):
    run = on_sge.submit({"a": {**fails_until(3), "options": {"directives": ["-l h=ws01|rs01"]}}})
    on_sge.finish(run)
    first, second, third = on_sge.lines()
    assert {first, second} == {first, second, third} == {"ws01", "rs01"}


def test_a_retry_goes_back_to_the_only_host_that_the_site_allows(on_sge, sge):
    with sge.configured("queue", "^user_lists.*", "user_lists arusers,[ws01=NONE]"):
        on_sge.finish(on_sge.submit({"a": fails_until(2)}))
    assert on_sge.lines() == ["ws01", "ws01"]


def test_a_bad_host_is_avoided_for_the_rest_of_the_run(on_sge, sge):
    command = f"[ $(hostname) != ws01 ] || {{ {after('gate')}; echo $SUBMIT_NODE >> trace; exit 1; }}"
    node = {"command": command, "chunks": 3, "retries": 1, "resources": {"slots": 1, "memory": "100M"}}
    nodes = {"a": node, "b": {**node, "needs": "a", "retries": 0}}
    sge.run("qmod", "-d", "all.q@rs01", "all.q@gpu01")
    try:
        run = on_sge.submit(nodes)
        on_sge.until(run, lambda status: status.counts["running"] == 3)
    finally:
        sge.run("qmod", "-e", "all.q")
    on_sge.open()
    assert "ws01" in "".join(on_sge.finish(run).notes)
    assert on_sge.lines() == ["a"] * 3


def test_a_project_behind_a_link_that_leads_elsewhere_on_the_workers(on_sge, project):
    (project.folder / "login").mkdir()
    (link := project.folder / "data").symlink_to("login")
    on_sge.folder = link
    run = on_sge.submit(FAILS_ONCE, paused=True)
    (project.folder / "login").rename(project.folder / "worker")
    link.unlink()
    link.symlink_to("worker")
    run.resume()
    on_sge.finish(run)
    assert on_sge.lines() == ["a.0", "a.0"]


def test_init_finds_the_sites_own_names_and_a_time_that_its_queue_allows(sge, project):
    shown = dict(line.split(None, 1) for line in sge.run("qconf", "-sp", "smp").splitlines())
    project.pipeline({"a": {"command": "true", "resources": {"slots": 2}}})
    with (
        sge.added("p", **{**shown, "pe_name": "threads"}),
        sge.configured("queue", "^pe_list.*", "pe_list threads"),
        sge.configured("queue", "^h_rt.*", "h_rt 01:00:00"),
        sge.configured(*FORCED_TIME),
    ):
        project.cli("init", "--profile", "--engine", "sge")
        profile = yaml.safe_load((project.folder / "profile.yaml").read_text())
        assert (profile["options"]["parallel_environment"], profile["default_time"]) == ("threads", "1h")
        assert project.run("--engine", "profile.yaml", "--wait")["state"] == "succeeded"
