"""What is written for Grid Engine and read from it, with no scheduler."""

import subprocess

import pytest

from submitter.engine import Owner, QueueFull, Reply, SchedulerError, SchedulerUnreachable
from submitter_plugins.engines.sge import GridEngine, replies, spellings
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
        ('Unable to run job: request limit "qsub:add:job:*:*=5" exceeded', SchedulerUnreachable),
        ("commlib error: got select error (Connection refused)", SchedulerUnreachable),
        ("job rejected: you tried to submit a job with more than 75000 tasks", SchedulerError),
    ],
)
def test_refusals(output, kind):
    assert type(replies.to_error(Reply(["qsub"], 1, "", output))) is kind


@pytest.mark.parametrize("label", ["error reason          1:     ", "error_reason             1:"])
def test_each_forks_error_reason(label):
    assert replies.parse_error_reasons(f"job_number:      7\n{label} no folder\n") == {"7": "no folder"}


@pytest.mark.parametrize(("states", "is_up"), [("d u au E s c", False), ("a A S D C", True)])
def test_a_host_is_down_only_if_someone_must_act(states, is_up):
    slots = "<name>q@h</name><slots_total>1</slots_total><slots_used>0</slots_used>"
    queues = "".join(f"<Queue-List>{slots}<state>{state}</state></Queue-List>" for state in states.split())
    assert {host.is_up for host in replies.parse_hosts(f"<job_info>{queues}</job_info>", {}, {})} == {is_up}


def test_a_follow_up_keeps_the_directives_that_every_job_needs():
    kept = ["-P film", "#$ -ac 'note=a b'", "-l arch=lx-amd64 -A x", "-p -5"]
    dropped = ["-pe mpi 8", "-q gpu.q", "-m ea -M me@site", "-l h_rt=48:00:00,exclusive", "-soft -l cards=1", "-R y"]
    engine = GridEngine({"directives": [*kept, *dropped, "-l h_vmem=8G,highp -js 2"], "gpu_resource": "cards"})
    assert engine.follow_up_directives() == [*kept, "-l highp -js 2"]


@pytest.mark.parametrize(
    ("recorded", "is_hidden"),
    [
        ("head:6444", False),
        ("head.site.org:6444", False),
        ("spare:6444", False),
        ("", False),
        ("head2:6444", True),
        ("head:536", True),
    ],
)
def test_a_cluster_is_known_by_its_masters(tmp_path, monkeypatch, recorded, is_hidden):
    (common := tmp_path / "cell/common").mkdir(parents=True)
    (common / "act_qmaster").write_text("Head\n")
    (common / "shadow_masters").write_text("head\nspare.site.org\n")
    for name, value in {"SGE_ROOT": str(tmp_path), "SGE_CELL": "cell", "SGE_QMASTER_PORT": "6444"}.items():
        monkeypatch.setenv(name, value)
    engine = GridEngine({})
    assert engine.owner().scheduler == "head:6444"
    assert bool(engine.why_hidden(Owner(engine.owner().user, recorded))) == is_hidden


def test_the_sites_names_for_memory_and_gpus():
    complexes = replies.parse_complexes(
        "mem_free mf MEMORY <= YES NO 0 0\nh_stack h_stack MEMORY <= YES NO 0 0\n"
        "h_vmem h_vmem MEMORY <= FORCED NO 0 0\ngpu_memory gm MEMORY <= YES YES 0 0\n"
        "NVIDIA_GPUS ng RSMAP <= YES HOST 0 0\ngpu_model gt STRING == YES NO NONE 0"
    )
    assert [choice.value for choice in spellings.memory_resources(complexes)] == ["h_vmem", "mem_free"]
    (fault,) = spellings.gpu_resource_faults(GridOptions(), complexes)
    assert fault.options == {"gpu_resource": "NVIDIA_GPUS"}
    assert not list(spellings.gpu_resource_faults(GridOptions(gpu_resource="ng"), complexes))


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
