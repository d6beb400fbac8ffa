"""`checkpoint`, on one machine and on real Slurm."""

import sys

import pytest

from submitter.testing import Bench, SiteUnderTest, eventually
from tests.clusters.slurm import Slurm

COUNTER = """
import pathlib, signal, sys, time
saved, goal = pathlib.Path(sys.argv[1]), int(sys.argv[2])
asked = []
signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))
step = int(saved.read_text()) if saved.exists() else 0
print("from", step, file=open("trace", "a"), flush=True)
while step < goal and not asked:
    time.sleep(0.1)
    step += 1
time.sleep(0.2)
saved.write_text(str(step))
"""


def counting(steps, **keys):
    """A task that needs a tenth of a second for each step. A shell is around it, and a pipe after it."""
    command = (
        f'"{sys.executable}" -c "$COUNTER" {{{{ chunk.out }}}}/step {steps} | cat; cp {{{{ chunk.out }}}}/step end'
    )
    return {"command": command, "env": {"COUNTER": COUNTER}, **keys}


@pytest.fixture
def local(project):
    return Bench(SiteUnderTest("local", list), project.folder)


@pytest.fixture
def on_slurm(slurm, project):
    return Bench(slurm.site(), project.folder)


@pytest.mark.parametrize("where", ["local", pytest.param("on_slurm", marks=pytest.mark.cluster)])
def test_a_task_that_needs_three_of_its_time_limits_uses_no_retry(request, where):
    bench = request.getfixturevalue(where)
    node = counting(150, retries=0, resources={"time": "5s"}, checkpoint={"before": "2s"})
    attempts = (
        bench.finish(bench.submit({"long": node, "next": {"command": "true", "needs": "long"}}))
        .nodes["long"]
        .attempts(0)
    )
    assert ({attempt.reason for attempt in attempts[:-1]}, bench.lines("end")) == ({"checkpointed"}, ["150"])
    assert len(attempts) > 3


def test_past_max_it_fails_as_timeout_and_only_a_resume_goes_on_from_its_files(local):
    command = "echo x >> {{ chunk.out }}/n; wc -l < {{ chunk.out }}/n >> trace; [ -e gate ] || sleep 600"
    nodes = {"a": {"command": command, "resources": {"time": "1m"}, "checkpoint": {"before": "58s", "max": 1}}}
    run = local.submit(nodes)
    assert [attempt.reason for attempt in local.finish(run, "failed").nodes["a"].attempts(0)] == [
        "checkpointed",
        "timeout",
    ]
    local.open()
    run.resume()
    local.finish(run)
    local.finish(local.submit(nodes, force=True))
    assert local.lines() == ["1", "2", "3", "1"]


def test_an_output_elsewhere_is_kept_between_starts(local):
    command = "echo x >> model; [ $(wc -l < model) = 2 ] || sleep 600"
    node = {
        "command": command,
        "outputs": "model",
        "resources": {"time": "1m"},
        "checkpoint": {"before": "58s", "max": 1},
    }
    for _ in range(2):
        local.finish(local.submit({"a": node}, force=True))
        assert local.lines("model") == ["x", "x"]


@pytest.mark.parametrize("where", ["local", pytest.param("on_slurm", marks=pytest.mark.cluster)])
def test_a_cancel_gives_no_notice(request, where):
    bench = request.getfixturevalue(where)
    command = "trap 'echo signalled >> trace' USR1; echo started >> trace; while :; do sleep 0.05; done"
    run = bench.submit({"a": {"command": command, "checkpoint": {"before": "1h"}}})
    eventually(bench.lines)
    assert (run.cancel().state, bench.lines()) == ("cancelled", ["started"])


@pytest.mark.cluster
def test_a_preempted_task_saves_its_work(project, monkeypatch):
    partitions = (
        "PartitionName=low Nodes=ws01 PriorityTier=1 GraceTime=60\nPartitionName=high Nodes=ws01 PriorityTier=9"
    )
    preemption = "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\nSlurmctldParameters=preempt_send_user_signal"
    with Slurm(EXTRA_CONF=f"{preemption}\n{partitions}") as slurm:
        bench = Bench(slurm.use(monkeypatch).site(), project.folder)
        command = (
            'f={{ chunk.out }}/f; trap \'echo saved > "$f"; exit\' USR1; cat "$f" >> trace || { touch on; sleep 600; }'
        )
        run = bench.submit({"a": {"command": command, "checkpoint": True, "resources": {"queue": "low", "slots": 4}}})
        eventually((project.folder / "on").exists)
        slurm.run("sbatch", "--partition=high", "--cpus-per-task=4", "--output=/dev/null", "--wrap=true")
        bench.finish(run)
        assert bench.lines() == ["saved"]
