"""What the HTCondor engine writes and reads, with no pool."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from submitter.engine import QueueFull, RunFolder, SchedulerError, SchedulerUnreachable
from submitter_plugins.engines.htcondor import HTCondorEngine, domains, replies
from submitter_plugins.engines.htcondor.dag import Dag, submit_errors
from submitter_plugins.engines.htcondor.options import HTCondorOptions
from submitter_plugins.engines.htcondor.request import host_regexp
from tests.seeded import seeded


def ad(role="work", job=2, element=0, status=2, code=0, reason=""):
    return replies.Ad(7 if role == "dagman" else 8, job, element, 7, status, code, role, "1-abc", "/jobs", reason)


@seeded(100)
@given(
    st.lists(st.sampled_from(["a", "1", ".", "-", "*", "?", "[a1]", "[!a]", "[0-9]", "[.a]", "$(x)", '"', "\\"])),
    st.text("ab1.-", min_size=1, max_size=4),
)
def test_host_patterns_mean_what_they_do_in_the_core(parts, host):
    expression = host_regexp("".join(parts))
    assert not set(expression) & set('"\\$')
    assert bool(re.fullmatch(expression, host)) == fnmatchcase(host, "".join(parts))


@pytest.mark.parametrize(
    ("code", "reason", "expected"),
    [
        (34, "Job has gone over cgroup memory limit of 128 megabytes", ("parked", "out_of_memory")),
        (34, "Job has exceeded allocated disk", ("parked", "parked")),
        (21, "memory usage exceeded request_memory", ("parked", "out_of_memory")),
        (47, "The job exceeded allowed execute duration", ("parked", "timeout")),
        (14, "Cannot access initial working directory /memory", ("parked", "parked")),
        (1, "via condor_hold: too much memory", ("held", None)),
    ],
)
def test_holds(code, reason, expected):
    assert ad(status=5, code=code, reason=reason).state()[:2] == expected


@pytest.mark.parametrize("status", [2, 3, 4, 6, 7, 99])
def test_no_job_in_the_queue_counts_as_ended(status):
    assert ad(status=status).state()[0] == "running"


def test_queue_lines():
    line = "dag|\t8\t2\t0\t7\t5\t13\twork\t1-abc\t/jobs\tone\ttwo"
    assert replies.parse_queue(f"-- Schedd 1\n{line}\n") == [ad(status=5, code=13, reason="one two")]
    with pytest.raises(ValueError, match="undefined"):
        replies.parse_queue("dag|\t8\tundefined\n")


def test_the_slots_of_a_machine_are_one_host():
    output = "dag|\tn1\t2\t900\t0\t2\tHasVM,Arch\tfalse\ndag|\tn1\t4\t900\t1\t1\t\ttrue\n"
    (host,) = replies.parse_hosts(output, ["fast"])
    assert (host.slots, host.memory_mb, host.gpus, host.free_slots, host.features) == (4, 900, 1, 3, ("HasVM", "fast"))


def test_a_machine_is_down_if_all_its_slots_are_closed():
    slots = [("n1", "true"), ("n1", "false"), ("n2", "true")]
    output = "".join(f"dag|\t{name}\t2\t900\t0\t2\t\ttrue\t{closed}\n" for name, closed in slots)
    assert [host.is_up for host in replies.parse_hosts(output, ["fast"])] == [True, False]


@pytest.mark.parametrize(
    ("machines", "requirements", "expected"),
    [
        ([], [], {}),
        ([("ap", "ap"), ("n1", "n1")], [], {}),
        ([("n1", "ap")], [], {"file system domain": 1}),
        ([("n1", "ap")], ['FileSystemDomain == "n1"'], {}),
        ([("ap", "n1")], [], {"user domain": 0}),
        ([("n1", "n1"), ("n2", "ap")], [], {"file system domain": 1, "user domain": 2}),
    ],
)
def test_domain_faults_and_how_many_directives_cure_them(machines, requirements, expected):
    config = {"FILESYSTEM_DOMAIN": "AP", "UID_DOMAIN": "ap"}
    faults = domains.faults(config, [domains.Domains(*machine) for machine in machines], [], requirements)
    assert {fault.check: len(fault.options.get("directives", ())) for fault in faults} == expected


def test_only_requirements_limit_hosts():
    engine = HTCondorEngine({"directives": ["request_disk = 2G", f"requirements = {domains.ANY_FILE_SYSTEM}"]})
    assert not engine.presets({}).limits_hosts
    assert engine.presets({"directives": ["Requirements = HasDocker"]}).limits_hosts


def test_only_one_clear_id_is_accepted():
    line = "1 job(s) submitted to cluster {}.\n"
    assert replies.accepted_cluster(f"12\n{line.format(5)}3") == "5"
    assert replies.accepted_cluster(line.format(5) + line.format(6)) is None


@pytest.mark.parametrize(
    ("output", "kind"),
    [
        ("Number of submitted jobs would exceed MAX_JOBS_PER_OWNER", QueueFull),
        ("ERROR: Can't find address of local schedd", SchedulerUnreachable),
        ("ERROR: Failed to commit job submission into the queue.\n", SchedulerUnreachable),
        ("ERROR: Failed to commit job submission into the queue.\nERROR: Give a project.", SchedulerError),
    ],
)
def test_refusals(output, kind):
    assert type(replies.to_error("", output)) is kind


def test_elements_that_dagman_has_not_submitted(tmp_path):
    folder = RunFolder(str(tmp_path))
    jobs = Path(folder.jobs)
    jobs.mkdir()
    (jobs / "2.graph").write_text(json.dumps([[2, 4, [], []], [3, 4, [], [2]], [4, 1, [3], []]]))
    (jobs / "2.ends").write_text("0 0\n1 1\n2 ")
    (jobs / "2.dropped").write_text("3\n")
    seen = Dag(folder, 2, [ad("dagman"), ad(element=2)]).seen()
    assert [(row.id, row.elements, row.phase, row.reason) for row in seen] == [
        ("7/2", [0, 1], "ended", None),
        ("7/2", [2], "running", None),
        ("7/2", [3], "ended", "never"),
        ("7/3", [0, 2], "waiting", None),
        ("7/3", [1, 3], "ended", "never"),
        ("7/4", [0], "ended", "never"),
    ]


def test_dagmans_last_error_is_found_in_a_long_log():
    def entry(node, output):
        return f"01/02/26 10:00:00 Submitting HTCondor Node {node} job(s)...\n01/02/26 10:00:00 {output}\n"

    failed = "01/02/26 10:00:01 Job submit try 1/3 failed, will try again in >= 1 second.\n"
    log = "".join(entry(node, f"ERROR: {node}") + failed for node in ("job2_0", "job2_1", "job21_0"))
    log += "".join(entry(f"job2_{element}", "assigned HTCondor ID") for element in range(2, 5000))
    assert (submit_errors(log, 2), submit_errors(log, 3)) == ("ERROR: job2_1", "")


@pytest.mark.parametrize(
    "directive",
    ["Output = x", "+Iwd = x", "MY.DagSubmitterRun = 1", "max_retries=3", "queue 5", "a = b \\", "include : x"],
)
def test_directives_that_would_break_tracking_are_refused_by_name(directive):
    with pytest.raises(ValueError, match=re.escape(re.split("[ =]", directive)[0])):
        HTCondorOptions(directives=[directive])


@pytest.mark.parametrize("resources", [{"features": ["a)||(true"]}, {"licenses": ["$(x)"]}])
def test_a_name_cannot_become_an_expression(project, resources):
    project.pipeline({"a": {"command": "true", "resources": resources}})
    assert "nodes.a" in project.cli("pipeline.json", "--engine", "htcondor", "--dry-run", code=2).stderr


def test_a_dry_run_needs_no_scheduler(project, monkeypatch):
    first = {"command": "true", "chunks": 2, "max_parallel": 1, "resources": {"exclude_hosts": ["rs*"], "gpus": 1}}
    project.pipeline({"a": first, "b": {"command": "true", "needs_each": "a"}})
    project.write("site.json", {"engine": "htcondor", "options": {"drop_directives": ["should_transfer_files"]}})
    monkeypatch.setenv("PATH", "/nowhere")
    shown = project.cli("pipeline.json", "--engine", "site.json", "--dry-run").stdout
    for text in ("PARENT job2_1 CHILD job3_1", "MAXJOBS job2 1", '!regexp("^(rs.*)$"', "request_gpus = 1", "hold ="):
        assert text in shown
    assert "should_transfer_files" not in shown


@pytest.mark.parametrize("work", ["$$(Memory)", "a\\", "a\tb"])
def test_a_work_folder_that_htcondor_would_rewrite_is_refused(project, work):
    project.pipeline({"a": {"command": "true"}})
    assert "--work" in project.cli("pipeline.json", "--engine", "htcondor", "--dry-run", "--work", work, code=3).stderr
