"""What is written for Grid Engine and read from it, with no scheduler."""

import subprocess

import pytest

from submitter.engine import QueueFull, Reply, SchedulerError, SchedulerUnreachable
from submitter_plugins.engines.sge import replies
from submitter_plugins.engines.sge.options import GridOptions

RUN = "1-abcdef"


def listing(state, tasks="", extra="", name=f"x.a.{RUN}.2"):
    fields = f"<JB_job_number>7</JB_job_number><JB_name>{name}</JB_name><state>{state}</state>{extra}"
    return f"<job_info><job_list>{fields}{tasks and f'<tasks>{tasks}</tasks>'}</job_list></job_info>"


@pytest.mark.parametrize(
    ("output", "job_id"),
    [("23\n", "23"), ("42 users\n23.1-3:1\nquota 7\n", "23"), ("2031\n23\n", None), ("8.1.9\n", None), ("", None)],
)
def test_job_id(output, job_id):
    assert replies.accepted_id(output) == job_id


@pytest.mark.parametrize(
    ("states", "phase"),
    [("qw Rq", "queued"), ("hqw hRq hRqw", "held"), ("Eqw Ehqw ERq", "parked"), ("r t Rr hr s S T dr ?", "running")],
)
def test_states(states, phase):
    assert {replies.parse_queue(listing(state), RUN)[0].phase for state in states.split()} == {phase}


@pytest.mark.parametrize(
    ("tag", "phase"),
    [("predecessor_jobs", "waiting"), ("ad_predecessor_jobs", "waiting"), ("predecessor_jobs_req", "held")],
)
def test_a_hold_is_a_dependency_only_while_the_predecessor_lives(tag, phase):
    assert replies.parse_queue(listing("hqw", extra=f"<{tag}>6</{tag}>"), RUN)[0].phase == phase


def test_elements_count_from_0_and_other_jobs_are_left_out():
    assert replies.parse_queue(listing("qw", "1,2,5-9:2"), RUN)[0].elements == [0, 1, 4, 6, 8]
    assert replies.parse_queue(listing("qw", name="theirs\x1b"), RUN) == []


@pytest.mark.parametrize("output", ["", "maintenance", listing("r")[:-5], listing("qw", "1-...")])
def test_an_unreadable_reply_is_not_an_empty_queue(output):
    with pytest.raises(SchedulerUnreachable):
        Reply(["qstat"], 0, output, "").read(lambda text: replies.parse_queue(text, RUN))


@pytest.mark.parametrize(
    ("output", "kind"),
    [
        ("job rejected: only 1 jobs are allowed per user (current job count: 4)", QueueFull),
        ("job rejected: only 1 jobs are allowed per cluster", QueueFull),
        ("commlib error: got select error (Connection refused)", SchedulerUnreachable),
        ("job rejected: you tried to submit a job with more than 75000 tasks", SchedulerError),
    ],
)
def test_refusals(output, kind):
    assert type(replies.to_error(Reply(["qsub"], 1, "", output))) is kind


def test_units():
    assert list(map(replies.seconds, ("48:00:00", "2:00:00:30", "infinity"))) == [172800, 172830, None]
    assert list(map(replies.megabytes, ("7.500G", "512.000M", "1.000T", "-"))) == [7680, 512, 1 << 20, None]


@pytest.mark.parametrize("directive", ["-N mine", "#$ -m ea -o log", "-cwd", "-clear", "-sync y", "-w v"])
def test_directives_that_break_tracking_are_refused_by_name(directive):
    with pytest.raises(ValueError, match=r"the directive -(N|o|cwd|clear|sync|w) "):
        GridOptions(directives=[directive])


def test_text_cannot_become_a_directive(project):
    with pytest.raises(ValueError, match="account"):
        GridOptions(account='x" -N "mine')
    project.pipeline({"a": {"command": "true", "resources": {"features": "a,h_rt=1"}}})
    assert "a,h_rt=1" in project.cli("pipeline.json", "--engine", "sge", "--dry-run", code=2).stderr


def test_a_dry_run_needs_no_scheduler(project, monkeypatch):
    resources = {"slots": [3, 4], "memory": "1G", "time": "30s", "exclude_hosts": ["rs*"], "features": "x|y"}
    project.pipeline(
        {
            "a": {"command": "true", "chunks": 3, "max_parallel": 2, "resources": resources, "priority": 1},
            "b": {"command": "true", "needs_each": "a"},
        }
    )
    project.write("site.yaml", "{engine: sge, options: {drop_directives: [p, N], directives: [-m n], project: film}}")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(project.folder))
        shown = project.cli("pipeline.json", "--engine", "site.yaml", "--dry-run").stdout
    flags = {line[3:] for line in shown.splitlines() if line.startswith("#$ ")}
    assert flags >= {"-t 1-3", "-tc 2", "-pe smp 3-4", "-hold_jid_ad JOB2", "-P film", "-m n"}
    assert flags >= {"-l mem_free=342M", "-l h_rt=60", "-l hostname=!(rs*)"}
    assert {flag[:2] for flag in flags} >= {"-N"} and "-p -1" not in flags
    subprocess.run(["bash", "-n"], input=shown, text=True, check=True)
